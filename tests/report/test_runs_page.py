"""The runs' report, in each browser."""

import pytest
from pages import Page

from partition.report import runs_page
from partition.storage import SavedRun

pytestmark = pytest.mark.browser

HISTORY = [{"epoch": i, "step": i, "seconds": 2 * i, "loss": 9.0**-i} for i in (1, 2, 3)]


def test_names_are_text_and_curves_lie_within_their_charts(browser, tmp_path):
    name = "<img src=x onerror=alert(1)>"
    history = [line | {name: line["epoch"]} for line in HISTORY]
    page = Page(browser, tmp_path, runs_page([SavedRun(name, history, None)]))
    assert page.text("h1, h2, img") == [name, "training loss (log scale)", name]
    for chart in page.all("svg"):
        outer, inner = page.box(chart), page.box(chart.find_element("tag name", "g"))
        assert outer["left"] < inner["left"] < inner["right"] < outer["right"]
        assert inner["height"] > outer["height"] / 3


def test_on_a_phone_each_of_many_runs_has_its_own_colour_beside_its_name(browser, tmp_path):
    runs = [SavedRun(f"runs/{'long-' * (n % 9)}{n}", HISTORY, None) for n in range(20)]
    page = Page(browser, tmp_path, runs_page(runs), width=390)
    dots, names = page.all(".key i"), page.all(".key span")
    colours = "return arguments[0].map((x) => getComputedStyle(x)[arguments[1]])"
    keys = page.run(colours, dots, "backgroundColor")
    assert keys == page.run(colours, page.all("#chart-0 g"), "stroke") and len({*keys}) == 20
    for dot, name in zip(map(page.box, dots), map(page.box, names), strict=True):
        assert 0 < name["left"] - dot["right"] < 10 and name["top"] <= dot["top"] < name["bottom"]
    page.run("arguments[0].scrollLeft = 200", wide := page.one(".wide"))
    assert page.box(page.one("tr + tr th"))["left"] == pytest.approx(page.box(wide)["left"], abs=1)


def test_a_point_has_a_tooltip_with_its_values(browser, tmp_path):
    page = Page(browser, tmp_path, runs_page([SavedRun("runs/a", HISTORY, None)]))
    dot = page.box(page.all("#chart-0 circle")[1])
    under = "return document.elementFromPoint(...arguments).querySelector('title').textContent"
    assert page.run(under, dot["x"] - 2, dot["y"]) == "runs/a: training loss 0.012346 at 4.0 s"
