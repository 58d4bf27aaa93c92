"""Runs across hosts that are network namespaces. scripts/network has the long versions."""

import sys
import time
from pathlib import Path

import pytest
from cases import assert_close
from distributed import train
from hosts import hosts_of, wait_until
from outages import Trial, check

import partition as pt

pytestmark = pytest.mark.slow


def test_diloco_counts_each_batch_once_though_a_replica_and_a_shard_come_back_replaced():
    found = check(Trial("diloco", 2, host=1, killed=False, start=1, seconds=12, silent=8))
    assert (found["went"], found["failed_replicas"]) == ("finished", 1)


def test_sync_on_ray_outlives_a_host():
    found = check(Trial("sync", 1, host=2, killed=True, start=1, seconds=0))
    assert found["went"] == "finished" and found["failed_replicas"]


def test_sync_under_jax_distributed_waits_out_a_cut_and_resumes_after_a_death(tmp_path):
    def start(hosts):
        script = Path(__file__).with_name("on_each_host.py")
        return [x.start([sys.executable, script, n, out], log) for n, x in enumerate(hosts)]

    def reached(epoch):
        return any(out.glob(f"checkpoints/step-*-epoch-{epoch}")) or first.poll() is not None

    out, log = tmp_path / "run", tmp_path / "log"
    with hosts_of(2, delay=0.01, loss=0.001) as hosts:
        first, _ = start(hosts)
        wait_until(lambda: reached(1), "no checkpoint")
        hosts[1].cut_off()
        time.sleep(3)
        hosts[1].cut_off(False)
        wait_until(lambda: reached(2), "no checkpoint after the cut")
        assert first.poll() is None, log.read_text()
        hosts[1].cut_off()
        hosts[1].kill()
        assert first.wait(120) and not (out / "summary.json").exists()
    with hosts_of(2) as hosts:
        assert [process.wait(120) for process in start(hosts)] == [0, 0], log.read_text()
    assert "resuming after" in log.read_text()
    expected = train(devices=1, epochs=4, strategy=pt.Sync(2)).network
    assert_close(pt.load(out).get_weights(), expected.get_weights(), 1e-5)
