"""`make gpu`, as far as it can be tried without a card."""

import re
import sys
import time
from importlib import import_module
from pathlib import Path

import pytest
import stand_in

ROOT = Path(__file__).parents[2]


@pytest.fixture
def script(monkeypatch):
    for folder in "checks", "benchmarks":
        monkeypatch.syspath_prepend(ROOT / "scripts" / folder)
    return import_module


def test_rows_come_at_once_and_one_that_hangs_leaves_time_for_the_next(
    script, tmp_path, monkeypatch
):
    check, table = script("accelerator"), tmp_path / "table.txt"
    # It prints its second line only once its first is in the table, and then cannot be interrupted.
    hanging = (
        "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); print('one')\n"
        f"while 'one' not in open({str(table)!r}).read(): time.sleep(0.01)\n"
        "print('two'); time.sleep(60)"
    )

    def part(code, shown):
        return lambda job: job.run([sys.executable, "-S", "-c", code], shown)

    monkeypatch.setattr(check, "GRACE_SECONDS", 0.2)
    monkeypatch.setattr(check, "CHECKS", {"a": part("print(1); 1 / 0", False), "unwanted": None})
    monkeypatch.setattr(check, "TIMINGS", {"b": part(hanging, True), "c": part("print(3)", True)})
    end = time.monotonic() + 5
    assert not check.run_parts(check.Session(tmp_path, None, "cpu"), [*"abc"], end)
    assert time.monotonic() < end
    found = [" ".join(re.sub(r"\d+ s", "", x).split()) for x in table.read_text().splitlines()]
    assert found == ["a FAILED 1", "b one", "b two", "b TOO SLOW", "c 3", "c ok"]


def test_the_rows_name_tests_that_exist(script):
    check = script("accelerator")
    for tests in *check.KERNELS.values(), check.NETWORKS:
        assert all("cuda" in (ROOT / "tests" / file).read_text("utf-8") for file in tests.files)


@pytest.mark.slow
def test_the_benchmarks_run_every_cuda_kernel(script, with_card, monkeypatch):
    entries, compile_ = set(), stand_in.HostCard.compile

    def noting(card, tile):
        entries.add(tile.entry)
        return compile_(card, tile)

    monkeypatch.setattr(stand_in.HostCard, "compile", noting)
    beside, shapes, timing = map(script, ("beside_portable", "shapes", "timing"))
    for family in beside.FAMILIES.values():
        for case in family(40):
            assert beside.compare(case, "cuda")[1] == "", case[0]
    net = shapes.network(shape := shapes.Shape(4, (6, 6, 2), 2, 3), "cuda")
    x, *_, dy = shapes.operands(shape, net)
    timing.network_step(net, x, dy)[0]()
    source = "".join(file.read_text("utf-8") for file in stand_in.SOURCES.glob("*.cu"))
    assert entries == {*re.findall(r"__global__ void (?:__launch_bounds__\(.*\)\s+)?(\w+)", source)}
