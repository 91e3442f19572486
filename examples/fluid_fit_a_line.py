"""A linear regression in Fluid's style, on made-up houses: train, save, load in a new scope, predict."""

import tempfile

import numpy as np

import holdall.fluid as fluid


def houses():
    rng = np.random.default_rng(0)
    slopes = rng.normal(size=13)
    for features in rng.normal(size=(400, 13)):
        yield features, [features @ slopes + 5]


def network():
    x = fluid.layers.data(name="x", shape=[13], dtype="float32")
    y = fluid.layers.data(name="y", shape=[1], dtype="float32")
    y_predict = fluid.layers.fc(input=x, size=1, act=None)
    avg_cost = fluid.layers.mean(fluid.layers.square_error_cost(input=y_predict, label=y))
    fluid.optimizer.SGD(learning_rate=0.01).minimize(avg_cost)
    return [x, y], y_predict, avg_cost


def main(folder):
    feed_list, y_predict, avg_cost = network()
    place = fluid.CPUPlace()
    exe, feeder = fluid.Executor(place), fluid.DataFeeder(place=place, feed_list=feed_list)
    exe.run(fluid.default_startup_program())
    train_reader = fluid.io.batch(fluid.io.shuffle(houses, buf_size=500), batch_size=20)
    for epoch in range(10):
        for data in train_reader():
            (loss,) = exe.run(fluid.default_main_program(), feed=feeder.feed(data), fetch_list=[avg_cost])
        print(f"epoch {epoch}: loss {loss[0]:.4f}")
    fluid.io.save_inference_model(folder, ["x"], [y_predict], exe)

    with fluid.scope_guard(fluid.Scope()):
        program, feed_names, fetch_targets = fluid.io.load_inference_model(folder, exe)
        test = feeder.feed(list(houses())[:3])
        (prices,) = exe.run(program, feed={feed_names[0]: test["x"]}, fetch_list=fetch_targets)
    print("predicted", prices.ravel(), "for", test["y"].ravel())
    return prices, test["y"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
