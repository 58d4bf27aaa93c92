"""`pt.trace`: a function and its parameters as a `Model`."""

import reprlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from partition.dsl.calls import Input
from partition.dsl.layers import Module, Traced
from partition.dsl.models import Model
from partition.errors import UsageError
from partition.tracing.applying import Code
from partition.tracing.examples import check_independent

_USUAL_DEVICES = 8  # for finding the sites, which then hold for any number


def trace(apply: Callable[[Any, Any], Any], params: Any, x: Any) -> Model:
    """A model for `pt.plan` and `pt.train`, from ordinary JAX code.

    `apply(params, x)` maps a batch, which is an array or a dict of arrays, to the same. `x` is one
    such batch. Training starts from `params`, and `Network.get_params` gives the weights in that
    tree. Each example's result must depend on that example alone.
    """
    if not callable(apply):
        raise UsageError(f"trace: apply is {reprlib.repr(apply)}; give a function apply(params, x)")
    inputs = _arrays("x", x)
    if len({len(each) for each in inputs.values()}) > 1:
        lengths = {name: len(each) for name, each in inputs.items()}
        raise UsageError(f"trace: x has the lengths {lengths}; give equally many examples")
    first = {name: np.array(each[:2]) for name, each in inputs.items()}
    code = Code(apply, params, _names(params), first, isinstance(x, Mapping))
    sizes = len(next(iter(inputs.values()))), len(next(iter(inputs.values()))) + 1
    results = [code.shapes(size) for size in sizes]
    outputs, larger = (_arrays("the result of apply", each) for each in results)
    for name, y in outputs.items():
        if [y.shape, larger[name].shape] != [(size, *y.shape[1:]) for size in sizes]:
            raise UsageError(
                f"trace: apply gives the shape {y.shape} for {sizes[0]} examples, and "
                f"{larger[name].shape} for {sizes[1]}; give one row for each example, and leave "
                "the mean over them to the loss"
            )
    check_independent(code)
    starts = [Input(each.shape[1:] or (1,), name) for name, each in inputs.items()]
    modules = _modules(code)
    taken = {*inputs, *(str(each.name) for each in modules)}
    ends = {
        key: Traced(code, y.shape[1:] or (1,), name=_unused(name, taken))(*starts, *modules)
        for key, y in sorted(outputs.items())
        for name in [key if isinstance(results[0], Mapping) else "output"]
    }
    return Model(starts, ends if isinstance(results[0], Mapping) else ends["x"])


def _unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _arrays(place: str, given: Any) -> dict[str, Any]:
    arrays = dict(given) if isinstance(given, Mapping) else {"x": given}
    for name, each in arrays.items() or [(None, given)]:
        shape = getattr(each, "shape", ())
        if not (isinstance(name, str) and shape and all(shape)) or _unreal(each.dtype):
            found = (
                f"{each.dtype} of shape {shape}" if hasattr(each, "dtype") else reprlib.repr(each)
            )
            raise UsageError(
                f"trace: {place} holds {found}; give a batch of real numbers, as an array or as a "
                "dict of arrays by name"
            )
    return arrays


def _unreal(dtype: Any) -> bool:
    return not any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool))


def _names(params: Any) -> dict[int, tuple[str, str]]:
    """A layer and a name for each leaf that is trained. The layer is the path to its module."""
    names, taken = {}, set[tuple[str, str]]()
    for i, (path, leaf) in enumerate(jax.tree.leaves_with_path(params)):
        dtype, keys = (
            getattr(leaf, "dtype", type(leaf)),
            [jax.tree_util.keystr((k,), simple=True) for k in path],
        )
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | float):
            continue
        if jnp.issubdtype(dtype, jnp.inexact) and np.size(leaf):
            if jax.dtypes.canonicalize_dtype(dtype).itemsize > 4:
                raise UsageError(
                    f"trace: params{jax.tree_util.keystr(path)} is {jnp.dtype(dtype)}, but weights "
                    "are trained in float32; convert it, or give the whole step to pt.split"
                )
            # Flax wraps all weights in "params", and with NNX each one in a variable.
            keys = keys[: -1 if keys[-1:] == ["value"] and hasattr(path[-1], "name") else None]
            *module, name = keys[keys[:1] == ["params"] and len(keys) > 2 :] or ["value"]
            layer = ".".join(module).replace("/", ".") or "params"
            while (layer, name) in taken:
                name += "_"
            names[i] = layer, name
            taken.add(names[i])
    if not names:
        raise UsageError("trace: params has no array of floats; give the tree that apply trains")
    return names


def _modules(code: Code) -> list[Module]:
    function = code.flat(1).function(code.types(1), _USUAL_DEVICES)
    members = defaultdict(list)
    for (layer, name), x in zip(code.names.values(), function.body.inputs, strict=False):
        members[layer].append((name, x.shape, function.choice.axes.get(x) == 0))
    modules = []
    for layer, own in members.items():
        sites = next((shape[0] for _, shape, divided in own if divided), None)
        divided = tuple(name for name, shape, divided in own if divided and shape[0] == sites)
        modules.append(Module(tuple(x[:2] for x in own), divided, name=layer))
    return modules
