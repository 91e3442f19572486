"""A convolutional classifier in Fluid's style, on noisy digits of seven segments, trained inside 8 MiB."""

import tempfile

import numpy as np

import holdall.fluid as fluid

SEGMENTS = np.s_[3:6, 8:20], np.s_[3:15, 17:20], np.s_[13:25, 17:20], np.s_[22:25, 8:20]
SEGMENTS += np.s_[13:25, 8:11], np.s_[3:15, 8:11], np.s_[13:16, 8:20]
LIT = ["012345", "12", "01346", "01236", "1256", "02356", "023456", "012", "0123456", "012356"]


def digits(count=640, seed=0):
    rng = np.random.default_rng(seed)
    for label in rng.integers(10, size=count):
        image = rng.normal(0, 0.2, (28, 28))
        for segment in LIT[label]:
            image[SEGMENTS[int(segment)]] += 1
        yield np.roll(image, rng.integers(-1, 2, 2), (0, 1)).ravel(), label


def network():
    img = fluid.layers.data(name="img", shape=[1, 28, 28], dtype="float32")
    label = fluid.layers.data(name="label", shape=[1], dtype="int64")
    pooling = {"filter_size": 5, "pool_size": 2, "pool_stride": 2, "act": "relu"}
    conv_pool_1 = fluid.layers.batch_norm(fluid.nets.simple_img_conv_pool(input=img, num_filters=20, **pooling))
    conv_pool_2 = fluid.nets.simple_img_conv_pool(input=conv_pool_1, num_filters=50, **pooling)
    prediction = fluid.layers.fc(input=conv_pool_2, size=10, act="softmax")
    avg_loss = fluid.layers.mean(fluid.layers.cross_entropy(input=prediction, label=label))
    fluid.optimizer.Adam(learning_rate=0.001).minimize(avg_loss)
    return [img, label], prediction, avg_loss


def main(folder):
    feed_list, prediction, avg_loss = network()
    test_program = fluid.default_main_program().clone(for_test=True)
    with fluid.program_guard(test_program):
        acc = fluid.layers.accuracy(input=prediction, label=feed_list[1])
    fluid.memory_optimize(fluid.default_main_program(), budget="8MiB")

    place = fluid.CPUPlace()
    exe, feeder = fluid.Executor(place), fluid.DataFeeder(feed_list=feed_list, place=place)
    exe.run(fluid.default_startup_program())
    test = feeder.feed(digits(50, seed=1))
    for epoch in range(3):
        for data in fluid.io.batch(digits, batch_size=64)():
            (loss,) = exe.run(feed=feeder.feed(data), fetch_list=[avg_loss])
        (accuracy,) = exe.run(program=test_program, feed=test, fetch_list=[acc])
        print(f"epoch {epoch}: loss {loss[0]:.4f}, test accuracy {accuracy[0]:.2f}")
    fluid.io.save_inference_model(folder, ["img"], [prediction], exe)

    with fluid.scope_guard(fluid.Scope()):
        program, feed_names, fetch_targets = fluid.io.load_inference_model(folder, exe)
        (chances,) = exe.run(program, feed={feed_names[0]: test["img"]}, fetch_list=fetch_targets)
    print("predicted", chances.argmax(1)[:10], "for", test["label"].ravel()[:10])
    return chances.argmax(1), test["label"].ravel()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
