"""What is decided before and while a cluster's processes start. No Ray is started."""

import tempfile
from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

import jax
import pytest
import ray

from partition.workers.ray import backend, connection, head, hosts, processes
from partition.workers.ray.placement import Demand


def test_a_long_temporary_folder_leaves_room_for_rays_sockets(monkeypatch):
    long = "/var/folders/zz/zyxvpxvq6csfxvn_n0000000000000/T"
    monkeypatch.setattr(tempfile, "tempdir", long)
    monkeypatch.delenv("RAY_TMPDIR", raising=False)
    assert connection.short_temporary_folder() == "/tmp"
    monkeypatch.setenv("RAY_TMPDIR", "/scratch")
    assert connection.short_temporary_folder() == "/scratch"
    monkeypatch.setenv("RAY_TMPDIR", long)
    with pytest.raises(ValueError, match=r"RAY_TMPDIR is .* too long"):
        connection.short_temporary_folder()


@pytest.mark.parametrize(("plugins", "gpus"), [([], 0), (["metal"], 0), (["xla_cuda12"], None)])
def test_a_private_ray_counts_only_gpus_that_jax_can_use(plugins, gpus, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setattr(
        head, "entry_points", lambda **_: [SimpleNamespace(name=x) for x in plugins]
    )
    assert head.unusable().get("num_gpus") == gpus


def test_a_replica_with_an_accelerators_seat_does_not_train_on_the_cpu(monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setattr(hosts, "start_jax", lambda *_: None)
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    (host := hosts.Host()).build(hosts.Seat(0, 1, 1, False, {}), None, [None])
    with pytest.raises(ValueError, match=r"JAX finds only the CPU there; install the extra"):
        host.run("work")


def test_a_process_counts_as_started_only_after_its_imports(monkeypatch):
    host = mock.Mock()
    host.load.remote().future.return_value = Future()
    monkeypatch.setattr(processes, "_start", lambda _: (None, [host]))
    monkeypatch.setattr(processes, "pack", lambda _: None)
    host.ping.remote().future.side_effect = [mock.Mock(exception=lambda: None), Future()]
    actor = processes.Processes("shard 0", Demand(), {}, object, "json")
    for _ in range(int(processes.START_SECONDS)):
        assert actor.fate is None
        actor.watch(1)
    assert "did not start in 90 s" in str(actor.fate)


def test_a_driver_that_holds_the_gpus_is_told_so(monkeypatch, caplog):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for setting, warned in (("false", False), ("", True)):
        monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", setting)
        backend._warn_if_held_by_driver()
        assert ("most of its GPUs' memory" in caplog.text) == warned


@pytest.mark.parametrize(("answers", "fate"), [(True, "a bug"), (False, "no sign of life")])
def test_a_process_is_blamed_for_its_error_only_if_the_others_live(answers, fate, monkeypatch):
    group, answered = [mock.Mock(), mock.Mock()], Future()
    answered.set_result(None)
    for host, ping in zip(group, [answered, answered if answers else Future()], strict=True):
        host.load.remote().future.return_value = answered
        host.ping.remote().future.return_value = ping
    monkeypatch.setattr(processes, "_start", lambda _: (None, group))
    monkeypatch.setattr(processes, "pack", lambda _: None)
    monkeypatch.setattr(processes, "_result", mock.Mock(side_effect=ValueError("a bug")))
    group[0].run.remote().future.return_value = answered
    actor = processes.Processes("replica 0", Demand(2), {}, object, "json")
    call = actor.call("work")
    for _ in range(60):
        actor.watch(0.5)
    assert fate in str(call.exception(0))
