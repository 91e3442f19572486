"""Short ways to declare, run and look at the default Fluid programs."""

import numpy as np

import holdall.fluid as fluid


def start():
    exe = fluid.Executor(fluid.CPUPlace())
    exe.run(fluid.default_startup_program())
    return exe


def declared(name, array):
    """An input for arrays like this one, with any batch size. Gradients reach it."""
    return fluid.layers.data(name, array.shape[1:], dtype=array.dtype, stop_gradient=False)


def value(variable):
    return np.array(fluid.global_scope().find_var(getattr(variable, "name", variable)).get_tensor())


def starting_as(numbers, **fields):
    return fluid.ParamAttr(initializer=fluid.initializer.NumpyArrayInitializer(np.float32(numbers)), **fields)


def bits(arrays):
    return [(array.shape, array.dtype, array.tobytes()) for array in arrays]
