"""The page in a real browser, used as a person would: by pointer and keyboard."""

import numpy as np
import pytest
from stacked_model import WIDTH, stack, step_plan

import holdall as ha
from holdall.base.units import format_size
from holdall.report.page import page_data, render
from holdall.report.plan import PlanReport

BUDGET = 768 << 10
MARKUP = "</script><!--<img src=x onerror=alert(1)>\"'&amp;$data${1}`"


@pytest.fixture(scope="module")
def plan():
    return step_plan(BUDGET)


@pytest.fixture(scope="module")
def page(plan, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "plan.html"
    plan.save_html(path)
    return path


def place_of(browser, step, offset, step_count, arena_bytes):
    """Where a point of the whole arena is in the window."""
    left, bottom, width, height = browser.evaluate(
        "(({x, y}) => [x + arena.left, y + arena.bottom, arena.width, arena.height])"
        "(arena.canvas.getBoundingClientRect())"
    )
    return left + width * step / step_count, bottom - height * offset / arena_bytes


def colours_in(browser, canvas):
    return set(
        browser.evaluate(
            f"[...new Set(new Uint32Array({canvas}.pen.getImageData(0, 0, {canvas}.canvas.width, "
            f"{canvas}.canvas.height).data.buffer))].map((n) => n & 0xffffff)"
        )
    )


def colour_of(browser, kind):
    return int.from_bytes(bytes.fromhex(browser.evaluate(f"colour('{kind}')")[1:]), "little")


def test_it_gives_the_answers_and_fetches_nothing(browser, plan, page):
    browser.open(page)
    free = step_plan()
    assert f"takes {format_size(plan.peak_bytes)} instead of {format_size(free.peak_bytes)}" in browser.text("h1")
    assert format_size(plan.plain_bytes) in browser.text("#peaks")
    assert format_size(step_plan("min").peak_bytes) in browser.text("#verdict")
    assert "blocks." in browser.text("#alive")
    assert [each["request"]["url"] for each in browser.heard("Network.requestWillBeSent")] == [page.as_uri()]


def test_both_charts_are_drawn_in_both_schemes(browser, page):
    backgrounds = []
    for scheme in ("light", "dark"):
        browser.open(page, scheme)
        wanted = {colour_of(browser, kind) for kind in ("activations", "gradients")}
        assert wanted <= colours_in(browser, "timeline") & colours_in(browser, "arena")
        backgrounds.append(colour_of(browser, "card"))
    assert backgrounds[0] > backgrounds[1]
    browser.click(*browser.centre("#theme"))
    assert backgrounds[0] in colours_in(browser, "arena")


def test_hovering_names_a_buffer_and_a_click_lists_its_step(browser, plan, page):
    browser.open(page)
    buffer = max((each for each in plan.buffers if each.name != "scratch"), key=lambda each: each.size)
    step_count = max(each.upper for each in plan.buffers)
    place = place_of(browser, buffer.lower + 0.5, buffer.offset + buffer.size / 2, step_count, plan.arena_bytes)
    browser.mouse("Moved", *place)
    assert browser.text("#tooltip strong") == buffer.name
    for expected in (format_size(buffer.size), "float32[", "layer", ", then "):
        assert expected in browser.text("#tooltip")
    browser.click(*place_of(browser, 0.5, 1, step_count, plan.arena_bytes))
    assert browser.text("#alive-title") == "Alive at call 0"
    browser.click(*browser.centre("#to-peak"))
    browser.click(*browser.centre("#alive summary"))
    assert "float32[" in browser.text("#alive details")


def test_zoom_drag_and_search(browser, page):
    browser.open(page)
    in_view = "[view.steps.start, view.steps.length, view.offsets.length]"
    whole, (x, y) = browser.evaluate(in_view), browser.centre("#arena")
    browser.mouse("Wheel", x, y, deltaX=0, deltaY=-100, modifiers=2)
    zoomed = browser.evaluate(in_view)
    assert zoomed[1] < whole[1] and zoomed[2] < whole[2]
    browser.mouse("Pressed", x, y, button="left")
    browser.mouse("Moved", x - 50, y, button="left", buttons=1)
    browser.mouse("Released", x - 50, y, button="left")
    assert browser.evaluate(in_view)[0] > zoomed[0]
    browser.click(*browser.centre("#zoom-reset"))
    assert browser.evaluate(in_view) == whole

    browser.click(*browser.centre("#search"))
    browser.send("Input.insertText", text="Activations blocks.2")
    assert browser.text("#matches").endswith("found")
    assert colour_of(browser, "gradients") not in colours_in(browser, "arena")
    browser.send("Input.dispatchKeyEvent", type="keyDown", key="Enter")
    assert "blocks.2" in browser.text("#tooltip")


def test_names_stay_text(browser, tmp_path):
    page = tmp_path / "plan.html"
    page.write_text(render(page_data(PlanReport(step_plan(model=stack(MARKUP))._summary), MARKUP)), encoding="utf-8")
    browser.open(page)
    browser.evaluate(
        "Promise.all([...document.querySelectorAll('details:not([open])')].map((each) =>"
        "new Promise((done) => { each.addEventListener('toggle', () => done()); each.open = true; })))"
    )
    assert browser.text(".subject strong") == MARKUP
    assert f"{MARKUP}.0.dense.weight" in browser.text("#alive")
    assert browser.evaluate("[document.images.length, document.scripts.length]") == [0, 2]


def test_a_notebook_gets_the_page_in_a_sandboxed_frame(browser, tmp_path):
    plan, notebook = step_plan(model=stack(MARKUP)), tmp_path / "notebook.html"
    plan.save_html(tmp_path / "plan.html")
    notebook.write_text(f"<!doctype html><meta charset=utf-8>{plan._repr_html_()}", encoding="utf-8")
    browser.open(notebook)
    frames = browser.evaluate("[...document.body.children].map((each) => [each.sandbox.value, each.srcdoc])")
    assert frames == [["allow-scripts", (tmp_path / "plan.html").read_text(encoding="utf-8")]]


@pytest.mark.parametrize(
    "plan_of",
    [
        lambda: ha.compile(stack()).plan({"x": (0, WIDTH)}),
        lambda: ha.compile(stack(batch=2), budget="min").plan({"x": (2, WIDTH)}),
        lambda: ha.function(lambda x: x + 1).plan(np.zeros(3, "f")),
        lambda: step_plan(optimize=False),
    ],
    ids=["empty batch", "fixed batch", "no arena", "plain"],
)
def test_odd_plans_are_shown(browser, tmp_path, plan_of):
    plan = plan_of()
    plan.save_html(tmp_path / "plan.html")
    browser.open(tmp_path / "plan.html")
    assert format_size(plan.peak_bytes) in browser.text("h1")
    assert not any(word in browser.text("body") for word in ("NaN", "undefined", "null", "Infinity"))


def test_fifty_thousand_buffers_make_few_elements_and_each_can_be_found(browser, plan, tmp_path):
    columns, rows, size = 500, 100, 4096
    data = page_data(PlanReport(plan._summary), "grid")
    numbers = range(columns * rows)
    data["steps"] = {field: ["forward"] * columns for field in data["steps"]}
    data["buffers"] = {
        **{field: ["activations"] * len(numbers) for field in data["buffers"]},
        "name": [f"cell_{number}_" for number in numbers],
        "lower": [number // rows for number in numbers],
        "upper": [number // rows + 1 for number in numbers],
        "size": [size] * len(numbers),
        "offset": [number % rows * size for number in numbers],
    }
    data["figures"]["arena_bytes"] = rows * size
    (tmp_path / "grid.html").write_text(render(data), encoding="utf-8")
    browser.open(tmp_path / "grid.html")
    assert browser.evaluate("document.querySelectorAll('*').length") < 500
    browser.mouse("Moved", *place_of(browser, 321.5, 45.5 * size, columns, rows * size))
    assert browser.text("#tooltip strong") == "cell_32145_"
    browser.click(*browser.centre("#search"))
    browser.send("Input.insertText", text="cell_4999")
    assert browser.text("#matches") == "11 buffers found"
