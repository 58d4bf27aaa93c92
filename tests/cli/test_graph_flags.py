"""--rows and --drop-unlisted, and a benchmark on a graph."""

import json
from pathlib import Path

import numpy as np
import pytest
from partition.models import gcn

from partition.benchmark import limits
from partition.cli.building import build
from partition.cli.options import Building


def built(tmp_path, **flags):
    (path := tmp_path / "m.csv").write_text(",a,b,c\na,,1,1\nb,,,1\nc,,,\n")
    return build("gcn", gcn, Building(path, **flags))


def test_rows_gives_the_direction(tmp_path):
    as_written = np.array([[0, 1, 1], [0, 0, 1], [0, 0, 0]])
    assert built(tmp_path, rows="targets") == gcn.build(as_written)
    assert built(tmp_path, rows="sources") == gcn.build(as_written.T) != gcn.build(as_written)
    with pytest.raises(ValueError, match="--rows sources"):
        built(tmp_path)


def test_unlisted_sites_are_dropped_on_request(tmp_path):
    (sites := tmp_path / "sites.txt").write_text("c\na\n")
    model = built(tmp_path, rows="sources", sites=sites, drop_unlisted=True)
    assert model == gcn.build(np.array([[0, 1], [0, 0]]))
    with pytest.raises(ValueError, match=r"'b'.*--drop-unlisted"):
        built(tmp_path, rows="sources", sites=sites)
    with pytest.raises(ValueError, match="add --sites"):
        built(tmp_path, rows="sources", drop_unlisted=True)


@pytest.mark.slow
def test_bench_builds_on_the_graph(partition, monkeypatch):
    for name, value in {"_TRIES": 2, "_SPIN": 1 << 24, "_STREAMED": 1 << 20}.items():
        monkeypatch.setattr(limits, name, value)
    Path("m.csv").write_text(",a,b,c\na,,1,1\nb,,,1\nc,,,\n")
    Path("sites.txt").write_text("c\na\n")
    graph = "--graph m.csv --rows sources --sites sites.txt --drop-unlisted --set hidden=[5]"
    status, out, err = partition(f"bench gcn {graph} --devices 1 --seconds 0 --json")
    assert status == 0, err
    assert json.loads(out)["parameters"] == gcn.build(np.eye(2), hidden=[5]).num_parameters
