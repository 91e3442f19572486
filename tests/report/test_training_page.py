"""The report of a fine-tuning, in a real browser."""

from pathlib import Path

import numpy as np
import pytest
import small_data
import small_models as small

import holdall as ha
from holdall.jobs.findings import MOST_MISTAKES, MOST_POINTS, Curve

MARKUP = "</script><img src=x onerror=alert(1)> $title <!--"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch, quick_collections):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def opened(browser, model, data, **settings):
    done = ha.finetune(model, data, report="report.html", **settings)
    browser.open(Path("report.html").absolute())
    assert len(browser.heard("Network.requestWillBeSent")) == 1
    assert not {"NaN", "undefined", "null"} & set(browser.text("body").split())
    return done


def shown(browser):
    return browser.evaluate("[...document.querySelectorAll('section:not([hidden])')].map((each) => each.id)")


def cells(browser, section):
    rows = f"[...document.querySelectorAll('#{section} tr')]"
    return browser.evaluate(f"{rows}.map((row) => [...row.cells].map((cell) => cell.textContent))")


def points(browser, section):
    return browser.evaluate(f"[...document.querySelectorAll('#{section} polyline')].map((x) => x.points.length)")


def test_a_classifiers_page_has_the_figures_and_the_mistakes_of_the_weights_that_were_kept(browser):
    x = small.labelled(144)["x"]
    labels = x[:, :3].argmax(1)
    noisy = {"x": x[:24], "labels": (labels[:24] + (np.arange(24) % 4 == 0)) % 3}
    clean = {"x": x[24:], "labels": labels[24:]}
    done = opened(browser, small.classifier(), noisy, eval=clean, lr=0.1, epochs=12, keep_best="loss", budget="1MiB")
    found = ha.evaluate(done.model, clean, output="out.csv")
    assert shown(browser) == ["loss", "measures", "classes", "confusion", "mistakes", "memory", "settings"]
    assert 0 < done.figures["best_step"] < 36 and f"step {done.figures['best_step']}" in browser.text("#choice")
    assert (points(browser, "loss"), points(browser, "measures")) == ([36, 13], [13, 13])
    assert [[*map(int, row[1:])] for row in cells(browser, "confusion")[1:]] == found["confusion"]
    assert [row[3] for row in cells(browser, "classes")[1:]] == [f"{x['f1']:.3f}" for x in found["by_class"].values()]
    rows = np.genfromtxt("out.csv", delimiter=",", names=True)
    wrong = np.sort(rows[rows["label"] != rows["prediction"]], order="loss")[::-1]
    assert [row[0] for row in cells(browser, "mistakes")[1:]] == [f"row {x:g}" for x in wrong["row"][:MOST_MISTAKES]]
    assert f"wrong on {len(wrong)} of 120" in browser.text("#mistakes")
    browser.mouse("Moved", *browser.centre("#loss svg"))
    assert "training" in browser.text("#tooltip")


def test_the_users_words_stay_text(browser):
    rows = [{"text": f"{MARKUP} good", "label": label} for label in (MARKUP, "plain") * 3]
    opened(browser, small_data.text_model("<b>model", ()), rows, eval=rows, steps=1, process_budget="auto")
    assert browser.text(".subject strong") == "<b>model"
    assert MARKUP in browser.text("#classes") and MARKUP in browser.text("#confusion")
    assert cells(browser, "mistakes")[1][1] == f"{MARKUP} good"
    assert browser.evaluate("[document.images.length, document.scripts.length]") == [0, 2]


def test_a_language_models_page_has_its_hardest_texts_and_no_classes(browser):
    Path("prose.txt").write_text(small_data.PROSE * 8)
    opened(browser, small_data.language_model("writer"), "prose.txt", eval="25%", steps=2, max_length=32)
    assert shown(browser) == ["loss", "mistakes", "memory", "settings"]
    assert "perplexity" in browser.text("#figures")
    assert cells(browser, "mistakes")[1][1].strip("\ufffd") in small_data.PROSE * 2


def test_a_taggers_mistakes_are_the_entities_that_it_missed(browser):
    rows = [{"tokens": ["good", "film", "fine"], "ner_tags": tags} for tags in [["O"] * 3] * 9 + [["B-X", "I-X", "O"]]]
    opened(browser, small_data.text_model("encoder", ()), rows, eval=rows, lr=0.3, steps=10, batch_size=10)
    assert [row[1:4] for row in cells(browser, "mistakes")] == [
        ["example", "missed", "wrongly found"],
        ["good film fine", "good film (X)", ""],
    ]
    assert "held-out f1" in browser.text("h1")


def test_a_mistaken_picture_is_shown(browser):
    for name in ("red/a.png", "blue/b.png"):
        Path("pictures", name).parent.mkdir(parents=True)
        small_data.write_picture(Path("pictures", name))
    opened(browser, small_data.image_model("eyes"), "pictures", eval="pictures", steps=1)
    pixel = "document.querySelector('.thumbnail').getContext('2d').getImageData(16, 16, 1, 1).data"
    red, green, blue, _ = browser.evaluate(f"[...{pixel}]")
    assert red > max(green, blue) + 50


def test_a_resumed_run_with_nothing_held_out_draws_all_its_steps(browser):
    ha.finetune(small.classifier(), small.labelled(8), steps=3, checkpoint="run")
    opened(browser, small.classifier(), small.labelled(8), steps=5, checkpoint="run")
    assert (shown(browser), points(browser, "loss")) == (["loss", "memory", "settings"], [5])
    assert "--eval" in browser.text("#loss") and "took at most" in browser.text("#memory")


def test_a_curve_of_any_length_has_few_points_which_are_means():
    curve = Curve()
    for step in range(5 * MOST_POINTS + 3):
        curve.add(step, 2 * step)
    steps, values = np.transpose(curve.points)
    assert MOST_POINTS // 2 <= len(steps) <= MOST_POINTS and (values == 2 * steps).all()
    assert set(np.diff(steps[:-1])) == {8}
