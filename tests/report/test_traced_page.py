"""The page of a plan of ordinary JAX code, in each browser."""

import pytest
from as_jit import graph, graph_step, normal
from pages import Page

import partition as pt

pytestmark = pytest.mark.browser


def test_it_fits_a_phone_and_its_title_is_text(browser, tmp_path):
    plan = pt.split(graph_step, 4).plan(normal(200, 4), *graph(200))
    plan.save_html(tmp_path / "split.html", title="<i>step</i>")
    page = Page(browser, tmp_path, (tmp_path / "split.html").read_text("utf-8"), width=390)
    assert page.text("h1") == ["<i>step</i>"] and page.text("dt")[0] == "Fits"
    assert len(page.all("figure svg")) == 2
    assert page.run("return document.documentElement.scrollWidth") <= 390
