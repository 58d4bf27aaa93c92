import re
from types import SimpleNamespace

import numpy as np
import optax
import pytest
from scipy import sparse

import partition as pt
from partition.hardware import machine
from partition.planning.cost.memory import memory
from partition.runtime.mesh.devices import hardware_here
from partition.training import capacity

MODEL = pt.sequential((40, 40, 4), pt.Local(4, 5, name="a"), pt.Dense(2, name="b"))
DATA = np.zeros((2, 40, 40, 4), np.float32), np.arange(2)


def test_a_model_too_large_for_this_machine_is_refused_before_its_data_or_folder(tmp_path):
    huge = pt.sequential((512, 512, 256), pt.Local(256, 9), pt.Dense(2))  # 1.4 trillion weights
    with pytest.raises(
        ValueError, match=r"does not fit.*this machine has.*devices with .* their own"
    ):
        pt.train(huge, "nowhere", epochs=1, batch_size=1, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_devices_that_are_suggested_do_train():
    def train(devices):
        return pt.train(pt.plan(MODEL, devices, 2, hardware="h100,memory=3e6"), DATA, epochs=1)

    with pytest.raises(
        ValueError, match=r"each device of 'h100,memory=3e\+06' has 2.2 MB for JAX"
    ) as error:
        train(1)
    assert train(int(re.search(r"(\d+) devices of", str(error.value))[1])).step == 1


def test_downpour_counts_its_two_more_copies_of_the_weights(monkeypatch):
    plan = pt.plan(MODEL, 1, 2)
    weights = plan.summary()["memory"]["weights"]
    monkeypatch.setattr(capacity, "device_memory", lambda: 4.9 * weights)
    with pytest.raises(ValueError, match="does not fit"):
        pt.train(plan, DATA, epochs=1, strategy=pt.Downpour(1))
    assert pt.train(plan, DATA, epochs=1).step == 1


def test_a_sparse_inputs_whole_gradient_counts_if_the_optimiser_needs_it(monkeypatch):
    x = pt.Input((10**5,), sparse=True)
    plan = pt.plan(pt.Model(x, pt.Dense(2)(x)), 1, 2)
    monkeypatch.setattr(capacity, "device_memory", lambda: 1.2 * plan.summary()["memory_bytes"][0])
    data, momentum = (sparse.eye_array(2, 10**5), np.arange(2)), optax.sgd(0.1, 0.9)
    with pytest.raises(ValueError, match="does not fit"):
        pt.train(plan, data, epochs=1, optimizer=momentum)
    assert pt.train(plan, data, epochs=1, optimizer=pt.lazy(momentum)).step == 1


def test_the_optimiser_the_frozen_layers_and_the_replicas_count(monkeypatch):
    plan = pt.plan(MODEL, 1, 2)
    monkeypatch.setattr(capacity, "device_memory", lambda: plan.summary()["memory_bytes"][0] + 99)
    adam = {"optimizer": optax.adam(0.1)}
    for options in (adam, *({"strategy": x} for x in (pt.Sync(2), pt.Downpour(2), pt.DiLoCo(1)))):
        with pytest.raises(ValueError, match="does not fit"):
            pt.train(plan, DATA, epochs=1, **options)
    assert pt.train(plan, DATA, epochs=1).step == 1
    assert pt.train(plan, DATA, epochs=1, trainable=["b"], **adam).step == 1


def test_a_gpu_gives_jax_three_quarters_of_its_memory_unless_it_is_told_otherwise(monkeypatch):
    needed = pt.plan(MODEL, 1, 2, hardware="h100").summary()["memory_bytes"][0]
    plan = pt.plan(MODEL, 1, 2, hardware=pt.Hardware("h100", memory=needed / 0.8))
    assert not plan.fits
    assert pt.plan(MODEL, 1, 2, hardware=pt.Hardware("h100", memory=needed / 0.7)).fits
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".9")
    assert pt.train(plan, DATA, epochs=1).step == 1


@pytest.mark.parametrize(
    ("listing", "limits"),
    [
        ("0::/slurm/job/task", {"slurm/job/task/memory.max": "max", "slurm/job/memory.max": 77}),
        ("5:cpu:/a\n4:memory:/slurm/job\n0::/", {"memory/slurm/job/memory.limit_in_bytes": 77}),
        ("0::/outside/the/container", {"memory.max": 77}),
    ],
)
def test_the_limit_of_a_control_group_above_the_process_counts(listing, limits, tmp_path):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, text in (files | {"proc/self/cgroup": listing}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert [*machine._memory_limits(tmp_path)] == [77]


@pytest.mark.parametrize(
    ("platform", "kind", "name", "size"),
    [
        ("gpu", "NVIDIA H100 80GB HBM3", "h100", 8e9),
        ("gpu", "NVIDIA GeForce RTX 4060", "a100", 8e9),
        ("tpu", "TPU v5 lite", "tpu-v5e", 6e9),
    ],
)
def test_the_hardware_here_has_the_devices_own_memory(platform, kind, name, size, monkeypatch):
    device = SimpleNamespace(platform=platform, device_kind=kind)
    device.memory_stats = lambda: {"bytes_limit": 6e9}
    monkeypatch.setattr("jax.local_devices", lambda: [device])
    assert (hardware_here().name, hardware_here().memory) == (name, size)


def test_a_model_is_trained_and_loaded_for_the_hardware_here(monkeypatch, tmp_path):
    card = pt.Hardware("h100", memory=8e9)
    for module in ("training.loop", "runtime.loading"):
        monkeypatch.setattr(f"partition.{module}.hardware_here", lambda: card)
    data = np.ones((4, 2)), np.arange(4) % 2
    run = pt.train(pt.sequential(2, pt.Dense(2)), data, epochs=1, out=tmp_path)
    assert run.network.plan.hardware == pt.load(tmp_path).plan.hardware == card


def test_the_portable_kernel_is_costed_with_its_patches():
    plan = pt.plan(pt.sequential((32, 32, 8), pt.Local(8, 5)), 1, 64)
    native, portable = (
        sum(memory(plan.dataflow, plan.step, 64, plan.hardware, kernel=x)) for x in ("auto", "xla")
    )
    assert portable > native + 3e6
