"""Writes a network's inference into a file that runs without this package."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from partition.dsl.models import Model, with_dense_inputs
from partition.errors import UsageError
from partition.formats import check_exportable, writing
from partition.kernels.choice import choose_kernel
from partition.planning.planner import partition
from partition.planning.plans import Plan
from partition.planning.settings import Settings
from partition.runtime.execution.program import Mode, Program
from partition.runtime.mesh.devices import cpu_mesh

GetLayer = Callable[[str], dict[str, np.ndarray]]

_CHUNK = 16  # examples that a .jax file computes at once


def exporter(path: Path, model: Model) -> Callable[[GetLayer], None]:
    convert: Any = {".jax": _to_jax, ".onnx": _to_onnx}.get(path.suffix.lower())
    if not convert:
        raise UsageError(f"export: {path} has no known format; end its name in .onnx or .jax")
    if model.dataflow.graphs:
        raise UsageError(
            "export: a model with a GraphInput has no fixed shapes; build it with one matrix in "
            "its place, give that these weights with set_weights, and export it"
        )
    if convert is _to_onnx and model.dataflow.code:
        raise UsageError("export: a model from pt.trace has no ONNX form; end the name in .jax")
    if convert is _to_onnx and not find_spec("onnx"):
        raise UsageError("export: the package onnx is missing; install partition's extra [onnx]")
    check_exportable(4 * model.num_parameters)

    def write(get_layer: GetLayer) -> None:
        dense = with_dense_inputs(model) if model.dataflow.lookups else model
        plan = partition(dense, Settings.checked(dense, 1, 1, None, "float32"), None, {})
        content = convert(plan, get_layer)
        with writing(path) as file:
            file.write(content)

    return write


def _to_onnx(plan: Plan, get_layer: GetLayer) -> bytes:
    from partition.to_onnx import to_onnx

    return to_onnx(plan.dataflow, plan.plain_step, get_layer)


def _to_jax(plan: Plan, get_layer: GetLayer) -> bytearray:
    mesh, flow = cpu_mesh(1), plan.dataflow
    program = Program(plan, mesh, choose_kernel("xla", mesh))
    weights = {
        layer: {name: own[name].scatter(mesh, array) for name, array in get_layer(layer).items()}
        for layer, own in program.layouts.items()
    }
    fixed = jax.tree.map(np.asarray, (weights, program.make_tables(traced=False)))
    check_exportable(sum(x.nbytes for x in jax.tree.leaves(fixed)))

    def run(fixed: Any, inputs: dict[str, Any]) -> dict[str, Array]:
        return program.run(fixed[0], fixed[1], inputs, None, Mode(outputs="whole"))[0]

    def predict(x: Any) -> Any:
        inputs = x if isinstance(x, dict) else {flow.inputs[0].name: x}
        # The barrier keeps the compiler from working through the weights as constants.
        outputs = _for_any_batch(partial(run, lax.optimization_barrier(fixed)), inputs)
        return flow.map_outputs(outputs.__getitem__)

    (batch,) = jax.export.symbolic_shape("batch")
    given: Any = {x.name: jax.ShapeDtypeStruct((batch, *x.shape), np.float32) for x in flow.inputs}
    given = given if len(given) > 1 else given[flow.inputs[0].name]
    return jax.export.export(jax.jit(predict), platforms=("cpu", "cuda", "tpu"))(given).serialize()


def _for_any_batch(run: Callable[[Any], Any], inputs: dict[str, Array]) -> dict[str, Array]:
    """The kernels need a fixed size. So it takes whole chunks, and then single examples."""
    total = next(iter(inputs.values())).shape[0]
    inputs = {k: jnp.pad(x, [(0, _CHUNK)] + [(0, 0)] * (x.ndim - 1)) for k, x in inputs.items()}

    def compute(size: int, first: Any) -> dict[str, Array]:
        return run({k: lax.dynamic_slice_in_dim(x, first, size) for k, x in inputs.items()})

    def step(size: int, number: Array, outputs: dict[str, Array]) -> dict[str, Array]:
        put = partial(lax.dynamic_update_slice_in_dim, start_index=number * size, axis=0)
        return jax.tree.map(put, outputs, compute(size, number * size))

    shapes = jax.eval_shape(partial(compute, 1, 0))
    outputs = {k: jnp.zeros((total + _CHUNK, *y.shape[1:]), y.dtype) for k, y in shapes.items()}
    count = jnp.asarray(total, jnp.int32)
    outputs = lax.fori_loop(0, count // _CHUNK, partial(step, _CHUNK), outputs)
    outputs = lax.fori_loop(count - count % _CHUNK, count, partial(step, 1), outputs)
    return {name: y[:total] for name, y in outputs.items()}
