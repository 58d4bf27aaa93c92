import html
import re

import numpy as np

import partition as pt
from partition.plans import inside
from partition.report import advice_view, plan_view, show
from partition.report.page import plan_page


def test_the_table_has_a_row_for_each_layer_and_keeps_names_as_text(capsys):
    name = "[bold]:smile:[/x] " + "long" * 30
    model = pt.sequential((1000, 1), pt.Local(2, 3, name=name), pt.Local(1, 3, name="b"))
    plan = pt.plan(model, 2, 10)
    lines = str(plan).splitlines()
    assert lines[0] == "15,000 parameters on 2 devices (cpu), batch size 10"
    assert lines[4].split()[:-2] == [*name.split(), "1000×2", "outputs", "8,000", "-", "1.00"]
    # One site each way, of 2 features and 10 examples, forward and backward; then the loss.
    assert lines[5].split()[:-2] == ["b", "1000×1", "outputs", "7,000", "328", "bytes", "1.00"]
    assert f"Owners of '{name}' (a line, in rows):" in lines
    show(plan_view(inside(plan)))
    assert capsys.readouterr().out == f"{plan}\n"


def test_the_map_shows_the_owners_and_a_terminal_gets_a_colour_for_each(capsys, monkeypatch):
    owners = np.array([[0, 0, 1], [2, 11, 1]])
    model = pt.sequential((2, 3, 1), pt.Local(1, 1, name="a"))
    plan = pt.plan(model, 12, 1, owners={"a": owners})
    assert "Owners of 'a':\n 0 0 1\n 2 b 1\n" in str(plan)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)
    show(plan_view(inside(plan)))
    cells = re.findall(r"48;5;(\d+)m(\w) ", capsys.readouterr().out)
    assert len(cells) == 6
    assert len({*cells}) == len({colour for colour, _ in cells}) == 4


def test_advice_says_when_fewer_devices_are_as_fast(capsys):
    model = pt.sequential((8, 1), pt.Local(1, 3), pt.Local(1, 3))
    show(advice_view(inside(pt.plan(model, 4, 1, hardware="h100,link_latency=1"))))
    assert "Use only 1 device, as 1 replica of 1 part: 4 would gain" in capsys.readouterr().out


def test_a_notebook_gets_the_same_text_in_colour():
    plan = pt.plan(pt.sequential((4, 4, 1), pt.Local(1, 3, name="<b>{a}&")), 2, 1)
    page = plan._repr_html_()
    text = html.unescape(re.sub(r"</?(pre|span)[^>]*>", "", page))
    assert [line.rstrip() for line in text.splitlines()] == str(plan).splitlines()
    assert "<b>" not in page
    assert len({*re.findall(r"background-color: (#\w+)", page)}) == 2


def test_a_network_on_a_graph_and_in_time_is_drawn():
    from partition.models import connectome, meshgraphnet

    assert "outputs, 20 steps" in str(pt.plan(connectome.model, 4, 1))
    page = plan_page(inside(pt.plan(meshgraphnet.model, 4, 1)))
    assert 2 <= page.count("<figcaption>") <= 6
    assert "a graph, part by part" in page
