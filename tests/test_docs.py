"""The examples in the README, the manual and the docstrings run, and print what they show."""

import doctest
import re
import shlex
import shutil
import subprocess
import sys
import time
from importlib import import_module
from itertools import pairwise
from pathlib import Path

import pytest
from cases import assert_close
from distributed import hosts
from fresh import python

import partition as pt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


GRAPH_FILES = {
    "edges.csv": "\ufeffSource\tTarget\tN\r\nAVAL  \tNA\t3\r\nNA\t AVAL\t1\r\nNA\tRIM\t1\r\n",
    "mesh.graph": "% a path, and a node by itself\n5 3\n2\n1 3\n2 5\n\n3\n",
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def examples(page):
    """Each Python block, with the text block that follows it, or else nothing."""
    fenced = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    pairs = pairwise([*fenced, ("", "")])
    return [(a, b if then == "text" else "") for (kind, a), (then, b) in pairs if kind == "python"]


def commands(page):
    """Each line after a `$`, with the lines that follow it."""
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", "".join(blocks(page, "console")), re.M)


def assert_shows(shown, printed):
    """A page leaves out what varies, or is long, with `...`."""
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(shown, printed, flags), printed
    assert not printed or re.search(r"\w", shown), "the page shows nothing of it"


def with_examples():
    for page in filter(examples, PAGES):
        on_ray = any('backend="ray"' in code for code, _ in examples(page))
        yield pytest.param(page, id=page.name, marks=[pytest.mark.slow] * on_ray)


@pytest.mark.parametrize("page", [*with_examples()])
def test_a_pages_examples_run_and_print_what_it_shows(page, tmp_path):
    shutil.copy(ROOT / "tests/interop/keras/face.h5", tmp_path)
    for name, text in GRAPH_FILES.items():
        (tmp_path / name).write_bytes(text.encode())
    code, shown = zip(*examples(page), strict=True)
    assert any(shown) or "assert " in "".join(code), "its examples check nothing"
    printed = python(tmp_path, "-c", "print(end='\\f')\n".join(code)).split("\f")
    for pair in zip(shown, printed, strict=True):
        assert_shows(*pair)
    for line, lines in commands(page):
        assert_shows(lines, python(tmp_path, "-m", *shlex.split(line)))


@pytest.mark.parametrize(
    "module",
    [
        "partition.hardware.chips",
        "partition.dsl.edges",
        "partition.dsl.models",
        "partition.hardware.presets",
        "partition.planning.making",
        "partition.tracing.split",
    ],
)
def test_docstrings(module):
    failed, attempted = doctest.testmod(import_module(module))
    assert attempted and not failed


def test_contributing_shows_a_whole_layer():
    layer = (ROOT / "partition/dsl/layers/upsample.py").read_text("utf-8")
    assert blocks(ROOT / "CONTRIBUTING.md", "python") == [layer]


def test_the_reference_names_every_export():
    named = re.findall(r"^\| (.*?) \|", (ROOT / "docs/reference.md").read_text("utf-8"), re.M)
    assert sorted(re.findall(r"`(\w+)", " ".join(named))) == sorted(pt.__all__)


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in titles]


@pytest.mark.slow
def test_the_recipe_for_two_processes(tmp_path):
    (block,) = blocks(ROOT / "docs/recipes.md", "sh")
    plan, train = (["-m", *line.split()] for line in block.splitlines())
    python(tmp_path, *plan)
    metrics, deadline = tmp_path / "runs/two/metrics.jsonl", time.monotonic() + 300
    with subprocess.Popen([sys.executable, *train], cwd=tmp_path) as first:
        try:
            while not (metrics.exists() and metrics.read_text()):
                assert first.poll() is None and time.monotonic() < deadline
                time.sleep(0.02)
            assert len(hosts(first.pid, "Replica")) == 2
        finally:
            first.terminate()
            assert first.wait(200) == 143
    assert "test accuracy" in python(tmp_path, *train)
    unbroken = pt.train(pt.Plan.load(tmp_path / "two.json"), "digits", epochs=12).network
    assert_close(pt.load(metrics.parent).get_weights(), unbroken.get_weights())
