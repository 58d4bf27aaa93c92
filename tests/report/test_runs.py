import json
import re
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from partition.report import runs_page, runs_view, show
from partition.report.curves import charts
from partition.storage import SavedRun, read_run

LINES = [
    {"epoch": i, "step": 10 * i, "seconds": 2.0 * i, "loss": 4.0 - i, "test_accuracy": None}
    for i in (1, 2, 3)
]
TEXT = "".join(json.dumps(line) + "\n" for line in LINES)


def folder(path, text):
    path.mkdir(exist_ok=True)
    (path / "metrics.jsonl").write_bytes(text.encode())
    return read_run(path)


@pytest.mark.parametrize(
    "text", [TEXT, TEXT[:-1], TEXT + '{"epoch": 4, "st', "\ufeff" + TEXT.replace("\n", "\r\n\r\n")]
)
def test_metrics_are_read_while_they_are_written_or_after_an_editor(tmp_path, text):
    assert folder(tmp_path, text) == (tmp_path, LINES, None)


@pytest.mark.parametrize(
    "line", ["[1]", '{"epoch": 0}', "oops", json.dumps(LINES[0] | {"loss": "1"})]
)
def test_a_bad_line_is_named(tmp_path, line):
    with pytest.raises(ValueError, match=r"metrics\.jsonl, line 4: "):
        folder(tmp_path, f"{TEXT}{line}\n")


def test_points_lie_where_the_axes_say(tmp_path, capsys):
    runs = [folder(tmp_path, TEXT)]
    svg = ElementTree.fromstring(re.search(r"<svg.*?</svg>", runs_page(runs))[0])
    labels = {text.text: (float(text.get("x")), float(text.get("y"))) for text in svg.iter("text")}
    dots = [(float(dot.get("cx")), float(dot.get("cy"))) for dot in svg.iter("circle")][:3]
    assert dots == [(labels[f"{2 * i} s"][0], labels[str(4 - i)][1] - 4) for i in (1, 2, 3)]

    show(runs_view(runs))
    rows = capsys.readouterr().out.splitlines()
    for i in (1, 2, 3):
        row = next(row for row in rows if row.lstrip().startswith(f"{4 - i} ┤"))
        assert row.index("A") == rows[-1].index(f"{2 * i} s") + 1


def test_names_stay_text_and_runs_need_not_have_the_same_numbers(tmp_path, capsys):
    logged = json.dumps(LINES[0] | {"<i>[red]auc": 0.5, "staleness": 2}) + "\n"
    runs = [folder(tmp_path / "<script>[bold]$x", logged), folder(tmp_path / "b", TEXT)]
    runs.append(folder(tmp_path / "new", ""))
    page = runs_page(runs)
    assert ("<script>" in page, "<i>" in page, page.count("<svg")) == (False, False, 3)
    show(runs_view(runs))
    out = capsys.readouterr().out
    assert ("<script>[bold]$x" in out, "<i>[red]auc" in out, out.count("unfinished")) == (1, 1, 3)


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=5))
def test_any_numbers_fit_their_chart(values):
    history = [{"seconds": i + 0.5, "loss": value} for i, value in enumerate(values)]
    (chart,) = charts([SavedRun(None, history, None)])
    assert all(-1e-6 <= share <= 1 + 1e-6 for point in chart.lines[0] for share in point)
    assert 2 <= len(set(chart.y.ticks.values())) == len(chart.y.ticks) <= 7
