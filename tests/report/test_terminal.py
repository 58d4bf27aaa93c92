import base64
import html
import re
import zlib
from importlib import import_module

import numpy as np
import pytest

import partition as pt
from partition.report import plan_view, show, traffic
from partition.report.page import plan_page
from partition.report.panels import panels


def test_the_table_has_a_row_for_each_layer_and_keeps_names_as_text(capsys):
    name = "[bold]:smile:[/x] " + "long" * 30
    model = pt.sequential((1000, 1), pt.Local(2, 3, name=name), pt.Local(1, 3, name="b"))
    plan = pt.plan(model, 2, 10)
    lines = str(plan).splitlines()
    assert lines[0] == "15,000 parameters on 2 devices (cpu), batch size 10"
    assert lines[2].startswith("Fits ") and lines[3].startswith("Speed ")
    # One site each way, of 2 features and 10 examples, forward and backward; then the loss.
    first, second = (" ".join(line.split()) for line in lines[7:9])
    assert first.startswith(f"{name} 1000×2 outputs 8,000 320 bytes - 1.00")
    assert second.startswith("b 1000×1 outputs 7,000 - sums 8 bytes 1.00")
    assert f"{first} {second}".count("slowest") == 1
    assert f"Owners of '{name}' (a line, in rows):" in lines
    show(plan_view(plan))
    assert capsys.readouterr().out == f"{plan}\n"


def test_the_map_shows_the_owners_and_a_terminal_gets_a_colour_for_each(capsys, monkeypatch):
    owners = np.array([[0, 0, 1], [2, 11, 1]])
    model = pt.sequential((2, 3, 1), pt.Local(1, 1, name="a"))
    plan = pt.plan(model, 12, 1, owners={"a": owners})
    assert "Owners of 'a':\n 0 0 1\n 2 b 1\n" in str(plan)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)
    show(plan_view(plan))
    cells = re.findall(r"48;5;(\d+)m(\w) ", capsys.readouterr().out)
    assert len(cells) == 6
    assert len({*cells}) == len({colour for colour, _ in cells}) == 4


def test_the_verdict_comes_first_and_the_table_marks_what_it_advises(capsys):
    model = pt.sequential((8, 1), pt.Local(1, 3), pt.Local(1, 3))
    show(plan_view(pt.plan(model, 4, 1, hardware="h100,link_latency=1"), "m.py", True))
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("m.py: 64 parameters")
    assert re.fullmatch(r"Advice +Use only 1 device .*: 4 would be 99% slower.", lines[4])
    marked = [line.split()[:4] for line in lines if "recommended" in line]
    assert marked == [["1", "×", "1", "1"], ["Sync", "1", "×", "1"]]


@pytest.mark.parametrize("name", ["deepface", "le_autoencoder", "gat", "connectome"])
def test_halos_and_other_traffic_add_up_and_agree_with_the_maps(name):
    plan = pt.plan(import_module(f"partition.models.{name}").model, 6, 8, hardware="h100")
    moved = traffic.by_layer(plan)
    every = [x for own in moved.values() for x in own.halo + own.other]
    assert traffic.needed(every) == plan.summary()["needed_bytes"]
    matrix = traffic.matrix(traffic.pairs(every, 6), 6, 4)
    assert matrix.sum() == pytest.approx(traffic.needed(every))
    found, arrays = panels(plan)
    for place, _, picture in found:
        fetched = any(zlib.decompress(base64.b64decode(arrays[picture["haloSites"]])))
        assert (fetched or picture["gathered"]) == bool(moved[place.node.name].halo)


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
    page = plan_page(pt.plan(meshgraphnet.model, 4, 1))
    assert 2 <= page.count("<figcaption>") <= 6
    assert "(a graph)" in page
