"""Word embeddings in Fluid's style: four words that share one table predict the fifth."""

import tempfile

import holdall.fluid as fluid

TEXT = """a budget is a number of bytes and a plan says where each value lives so that the run stays under it
while every bit of the result is the same as with no budget at all"""
WORDS = sorted(set(TEXT.split()))
CONTEXT = ["firstw", "secondw", "thirdw", "fourthw"]


def five_grams():
    ids = [WORDS.index(word) for word in TEXT.split()]
    return (ids[start : start + 5] for start in range(len(ids) - 4))


def network():
    words = [fluid.layers.data(name=name, shape=[1], dtype="int64") for name in [*CONTEXT, "nextw"]]
    embedded = [fluid.layers.embedding(input=word, size=[len(WORDS), 32], param_attr="shared_w") for word in words[:4]]
    hidden = fluid.layers.fc(input=fluid.layers.concat(input=embedded, axis=1), size=256, act="sigmoid")
    predict_word = fluid.layers.fc(input=hidden, size=len(WORDS), act="softmax")
    avg_cost = fluid.layers.mean(fluid.layers.cross_entropy(input=predict_word, label=words[4]))
    fluid.optimizer.SGD(learning_rate=0.3).minimize(avg_cost)
    return words, predict_word, avg_cost


def main(folder):
    feed_list, predict_word, avg_cost = network()
    place = fluid.CPUPlace()
    exe, feeder = fluid.Executor(place), fluid.DataFeeder(feed_list=feed_list, place=place)
    exe.run(fluid.default_startup_program())
    for epoch in range(400):
        for data in fluid.io.batch(five_grams, 32)():
            (loss,) = exe.run(fluid.default_main_program(), feed=feeder.feed(data), fetch_list=[avg_cost])
        if epoch % 100 == 99:
            print(f"epoch {epoch}: loss {loss[0]:.4f}")
    fluid.io.save_inference_model(folder, CONTEXT, [predict_word], exe)

    with fluid.scope_guard(fluid.Scope()):
        program, feed_names, fetch_targets = fluid.io.load_inference_model(folder, exe)
        test = feeder.feed(five_grams())
        (chances,) = exe.run(program, feed={name: test[name] for name in feed_names}, fetch_list=fetch_targets)
    print("predicted:", *(WORDS[word] for word in chances.argmax(1)))
    return chances.argmax(1), test["nextw"].ravel()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
