"""Two networks, one copy of the weights: python examples/shared_weights.py MODEL INPUT.npy

The model's first input gets the array, and any other gets ones of the same shape, as an attention mask would.
"""

import sys

import numpy as np

from holdall import lite


def fill(network, data):
    for index in range(len(network.get_all_input_name())):
        tensor = network.get_input_tensor(index)
        tensor.set_layout(lite.Layout(data.shape))
        source = (np.ones_like(data) if index else data).astype(tensor.get_layout().dtype)
        tensor.get_memory_ptr()[: tensor.get_tensor_total_size_in_byte()] = source.tobytes()


def main(model_path, input_path):
    first = lite.Network()
    first.load_model(model_path)

    config = lite.Config()
    config.options.const_shape = True
    second = lite.Network(config, lite.NetworkIO())
    lite.Runtime.shared_weight_with_network(second, first)

    data = np.load(input_path)
    for network in (first, second):
        fill(network, data)
        network.forward()
    for network in (first, second):
        network.wait()

    for index, name in enumerate(first.get_all_output_name()):
        ours, theirs = first.get_output_tensor(index), second.get_output_tensor(index)
        if ours.get_memory_ptr() != theirs.get_memory_ptr():
            sys.exit(f"{name} differs between the two networks")
        count = ours.get_tensor_total_size_in_byte() // ours.get_layout().get_elem_size()
        values = ours.to_numpy()
        print(f"{name}: {count} numbers, equal to the bit; max={values.max():.6f} sum={values.sum():.6f}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
