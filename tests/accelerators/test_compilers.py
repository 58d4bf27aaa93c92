"""Training steps through XLA's own compiler for a GPU or a TPU. See `make compile-cuda`."""

import math
import os
import re
import subprocess
import sys
from importlib import import_module

import flax.linen as nn
import jax
import pytest
from as_jit import graph, graph_step, normal
from batched_graphs import ring
from graphs import every_kind
from partition.models import meshgraphnet

import partition as pt
from partition.hardware.presets import platform_of, usable_share
from partition.planning.making import changed
from partition.runtime.mesh.absent import absent_mesh
from partition.verification.compiled import compile_step, memory_bytes, sent_bytes, trained_bytes

pytestmark = pytest.mark.compiler
HARDWARE = os.environ.get("PARTITION_TEST_HARDWARE")

KERNELS = ["auto", "cuda"] if HARDWARE == "h100" else ["auto"]


def compiled(plan, kernel="auto"):
    mesh = absent_mesh(plan.hardware, plan.devices)
    assert mesh is not None, "the compiler is not installed"
    assert mesh.devices.flat[0].platform == platform_of(plan.hardware) != "cpu"
    return compile_step(plan, mesh, kernel)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("share", range(3))
def test_every_kind_of_layer(share, dtype, kernel, caplog):
    plan = changed(every_kind(share, 3).plan(4, 8, 0.3), 4, 8, pt.Hardware(HARDWARE), dtype)
    assert sent_bytes(compiled(plan, kernel), 4) == plan.summary()["sent_bytes"]
    assert "trial" not in caplog.text


def test_work_on_connections_that_fits_only_in_blocks():
    model = meshgraphnet.build(ring(200_000, degree=8), blocks=2)
    whole = pt.plan(model, 1, 1, hardware=HARDWARE)
    memory = whole.summary()["memory_bytes"][0] / usable_share(whole.hardware)
    plan = pt.plan(model, 1, 1, hardware=pt.Hardware(HARDWARE, memory=0.9 * memory))
    assert plan.step.chains and not (whole.step.chains or plan.step.segments)
    assert memory_bytes(compiled(plan)) < 0.7 * memory_bytes(compiled(whole))


@pytest.mark.parametrize(("name", "devices"), [("deepface", 8), ("distbelief_image", 128)])
def test_the_papers_models(name, devices):
    zoo = import_module(f"partition.models.{name}")
    plan = pt.plan(zoo.model, devices, zoo.training["batch_size"], hardware=HARDWARE)
    step, summary = compiled(plan), plan.summary()
    assert sent_bytes(step, devices) == summary["sent_bytes"]
    assert "collective-permute" in step.as_text()
    # Only dense layers' results are gathered, or the gradients of their scattered sums.
    dense = [x["output_shape"][0] for x in summary["layers"] if x["type"] == "dense"]
    longest = (max(dense) + devices) * plan.batch_size
    for result in re.findall(r"= (.*) all-gather(?:-start)?\(", step.as_text()):
        shapes = re.findall(r"\[([\d,]+)\]", result)
        assert max(math.prod(map(int, shape.split(","))) for shape in shapes) <= longest
    assert 1 <= trained_bytes(step) * devices / (4 * zoo.model.num_parameters) <= 1.3
    assert summary["memory_bytes"][0] == pytest.approx(memory_bytes(step), rel=0.25)


def test_ordinary_code():
    def both(field, *on_graph):
        return jax.grad(pooled)(field), graph_step(*on_graph)

    def pooled(u):
        return nn.max_pool(
            jax.lax.conv(u[None, None], normal(4, 1, 3, 3), (1, 1), "SAME").T, (3, 3)
        ).sum()

    split, arguments = (
        pt.split(both, 16, hardware=HARDWARE),
        (normal(256, 256), normal(2000, 8), *graph(2000)),
    )
    step = split.lower(*arguments).compile()
    assert step.output_shardings[0].mesh.devices.flat[0].platform != "cpu"
    assert sent_bytes(step, 16) == split.plan(*arguments).summary()["sent_bytes"]


def test_patches_are_not_kept_for_the_backward_pass():
    """Each layer is a single block, so there is no loop that would hide its patches."""
    model = pt.sequential((16, 16, 8), *[pt.Local(8, 7, activation="relu")] * 12)
    step = compiled(pt.plan(model, 1, 128, hardware=HARDWARE))
    patches = 256 * 49 * 8 * 128 * 4
    assert step.memory_analysis().temp_size_in_bytes < 6 * patches


@pytest.mark.parametrize(
    ("figures", "verdict"), [(f" --kernel {KERNELS[-1]}", "ok"), (",memory=1e5", "FAILED")]
)
def test_verify(figures, verdict):
    line = f"-m partition verify digits --devices 3 --hardware {HARDWARE}{figures}"
    done = subprocess.run([sys.executable, *line.split()], capture_output=True, timeout=600)
    rows = [row.split()[:2] for row in done.stdout.decode().splitlines()]
    others = ["bytes", "memory", "weights", "outputs", "gradients"]
    assert rows == [["compile", verdict], *([name, "ok"] for name in others)], done.stderr
    assert done.returncode == (verdict != "ok")
