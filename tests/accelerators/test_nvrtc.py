"""The CUDA kernels through NVIDIA's own compiler, without a card. See `make compile-cuda`."""

import math
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

import partition as pt
from partition.kernels.cuda.nvrtc import CompileError, compile_tile
from partition.kernels.cuda.tiles import BFLOAT16, FLOAT32, TF32, Untiled, Workload, tiles
from partition.runtime.mesh.absent import absent_mesh

pytestmark = pytest.mark.compiler
BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "scripts/benchmarks/shapes.py"))
SHAPES = BENCHMARK["SHAPES"] | BENCHMARK["OTHER_SHAPES"]


def tasks(shape, precision):
    *grid, channels = shape.input
    sites = math.prod((n - shape.window) // shape.stride + 1 for n in grid)
    count, rest = sites * shape.window ** len(grid), (shape.batch, precision)
    return [
        Workload("sums", sites, count, channels, shape.features, *rest, rectify=True),
        Workload("sums", math.prod(grid), count, shape.features, channels, *rest, transposed=True),
        Workload("outer", sites, count, channels, shape.features, *rest),
    ]


@pytest.mark.parametrize("architecture", [80, 90, 100])
@pytest.mark.parametrize("name", SHAPES)
def test_the_benchmarks_shapes_compile_without_spills(name, architecture):
    assert len(SHAPES) == 11
    for precision in [TF32, BFLOAT16, FLOAT32]:
        for task in tasks(SHAPES[name], precision):
            compiled = compile_tile(tiles(task)[0], architecture)
            assert (compiled.cubin[:4], compiled.spilled) == (b"\x7fELF", 0), task


@pytest.mark.parametrize("architecture", [80, 90, 100])
@pytest.mark.parametrize("source", ["graph", "narrow"])
def test_the_untiled_kernels_compile_without_spills(source, architecture):
    compiled = compile_tile(Untiled(source, f"{source}_sums"), architecture)
    assert (compiled.cubin[:4], compiled.spilled) == (b"\x7fELF", 0)


def test_a_tile_that_would_spill_gets_more_registers():
    tile = tiles(tasks(SHAPES["deepface"], TF32)[2])[0]
    assert compile_tile(tile._replace(width=128, span=32, precision=FLOAT32), 90).blocks < 3


def test_an_error_has_the_compilers_words():
    with pytest.raises(CompileError, match="gpu-architecture"):
        compile_tile(tiles(tasks(SHAPES["small"], TF32)[0])[0], 7)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_deepfaces_largest_layer_needs_no_patches(dtype):
    model = pt.sequential((63, 63, 16), pt.Local(16, 9, padding="VALID", activation="relu"))
    plan = pt.plan(model, 1, 64, hardware="h100", dtype=dtype)
    mesh = absent_mesh(plan.hardware, plan.devices)
    net = nnx.eval_shape(lambda: pt.Network(plan, rngs=nnx.Rngs(0), mesh=mesh, kernel="cuda"))
    structure, weights, tables = nnx.split(net, nnx.Param, ...)

    def step(weights, tables, x, dy):
        y, back = jax.vjp(lambda w, x: nnx.merge(structure, w, tables, copy=True)(x), weights, x)
        return y, back(dy)

    arrays = [np.empty((64, *shape), np.float32) for shape in ((63, 63, 16), model.output_shape)]
    whole = NamedSharding(mesh, PartitionSpec())
    given = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), (weights, tables, *arrays)
    )
    compiled = jax.jit(step).lower(*given).compile()
    assert compiled.as_text().count('custom_call_target="partition_cuda"') == 3
    assert compiled.memory_analysis().temp_size_in_bytes <= 80e6
