"""Functions of single rows, and of whole examples."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from partition.ir.connectivity import Everything, SameSite
from partition.ir.nodes import Node, Param, Shape
from partition.ir.placement import Split
from partition.ir.primitive import Keeps, Primitive
from partition.primitives.deferred import Array, Context, OnnxContext, jax, jnp, kernels, lax


class Rows(Primitive):
    """`function(*operands, **weights)`, on arrays `[row, feature, example]`. It may mix neither
    rows nor examples. An axis is of size 1 where its values are the same for all.

    The operands at the positions `vectors` are plain vectors, which every row reads as its own
    features. A `random` function also gets `bits`, which are random in training mode and otherwise
    None. A function is `finite` if it and its derivatives are finite on rows of zeros. Any other
    is shielded from the padding, which takes a little longer.
    """

    packs = True

    def __init__(
        self,
        function: Callable[..., Any],
        *operands: Node,
        shape: Shape | None = None,
        params: Mapping[str, Param] | None = None,
        vectors: Sequence[int] = (),
        finite: bool = False,
        keeps: Keeps | None = None,
        adds: bool = False,
        random: bool = False,
    ) -> None:
        reads = [Everything() if i in vectors else SameSite() for i in range(len(operands))]
        super().__init__(shape or operands[0].shape, operands, reads, params)
        self.function, self.vectors, self.finite = function, tuple(vectors), finite
        self.pointwise, self.adds, self.random = not (params or vectors), adds, random
        self.in_chain = None if vectors or random else "rows"
        # The compiler merges a pointwise function with its neighbours, and works it out again.
        self.keeps = keeps or ("nothing" if self.pointwise else "inputs")

    @property
    def fuses(self) -> bool:  # type: ignore[override]
        return self.inside is not None

    @property
    def connectivity(self) -> SameSite:
        return SameSite()

    def repeats(self, position: int) -> bool:
        return self.batched and position not in self.vectors

    def run(self, c: Context, *operands: Array) -> Array:
        rows, _, examples = c.shape
        bits = {"bits": c.random_bits()} if self.random else {}
        if c.place.split is Split.NONE:  # batch-first, so each example's rows count as more rows
            arrays = [
                x.reshape(examples * rows, node.features, 1)
                for x, node in zip(operands, self.operands, strict=True)
            ]
            bits = jax.tree.map(lambda x: jnp.moveaxis(x, 2, 0).reshape(-1, self.features, 1), bits)
            shape = (rows, self.features) if c.compute.result.layout.cover else self.shape
            return self.apply(c, *arrays, **bits).reshape(examples, *shape)
        arrays = [
            c.for_rows(c.whole(i, x).swapaxes(0, 1), self.operands[i].batched)
            if i in self.vectors
            else x
            for i, x in enumerate(operands)
        ]
        weights = {name: x.reshape(-1, self.features, 1) for name, x in c.weights.items()}
        if not self.finite:  # so that no gradient comes from the padding
            arrays, weights = jax.tree.map(c.clear_padding, (arrays, weights))
        y = self.apply(c, *arrays, **weights, **bits)
        return c.clear_padding(jnp.broadcast_to(y, (rows, self.features, examples)))

    def apply(self, c: Context, *arrays: Array, **named: Any) -> Array:
        return self.function(*arrays, **named)

    def export(self, c: OnnxContext, *operands: str) -> str:
        def row(*rows: Array) -> Array:
            arrays = [x.reshape(1, -1, 1) for x in rows]
            named = dict(zip(self.params, arrays[len(operands) :], strict=True))
            return self.function(*arrays[: len(operands)], **named, **bits)

        bits, weights = {"bits": None} if self.random else {}, [*map(c.weight, self.params)]
        return self._export(c, row, operands, weights)

    def _export(
        self, c: OnnxContext, row: Callable[..., Any], operands: Sequence[str], weights: list[Any]
    ) -> str:
        names, features = [*operands], [x.features for x in self.operands]
        for i in self.vectors:
            features[i] = self.operands[i].sites
            names[i] = c.b.reshape(names[i], 1, features[i])
        if 0 in self.vectors:  # the first gives the number of rows
            names[0] = c.b("Expand", names[0], [1, self.sites, 1])
        names += map(c.b.constant, weights)
        return c.rows(row, names, features + [self.features] * len(weights))


def alike(*arrays: Array) -> list[Array]:
    """The operands of `Rows`, each with all rows and all examples."""
    rows, examples = jnp.broadcast_shapes(*(x.shape[::2] for x in arrays))
    return [jnp.broadcast_to(x, (rows, x.shape[1], examples)) for x in arrays]


class EachRow(Rows):
    """The same with a function of one vector of features from each operand."""

    def apply(self, c: Context, *arrays: Array, **named: Any) -> Array:
        def row(*rows: Array) -> Array:
            return jnp.asarray(self.function(*rows), jnp.float32).reshape(-1)

        return jax.vmap(jax.vmap(row, 1, 1))(*alike(*arrays))

    def export(self, c: OnnxContext, *operands: str) -> str:
        return self._export(c, self.function, operands, [])


class Activate(Rows):
    """An elementwise function, or the name of one in `jax.nn`."""

    def __init__(self, x: Node, activation: Any) -> None:
        super().__init__(activation, x)

    def apply(self, c: Context, *arrays: Array, **named: Any) -> Array:
        if self.function == "relu" and isinstance(self.source, Primitive) and self.source.adds:
            return kernels.rectified(c.backend, *arrays)  # or XLA keeps every term
        return c.call_activation(self.function, *arrays)

    def export(self, c: OnnxContext, *operands: str) -> str:
        return c.activate(self.function, *operands)


class RowNorm(Primitive):
    """Each row less its mean and over its deviation, times "scale" plus "bias". It has a kernel."""

    packs, in_chain = True, "rows"

    def __init__(self, x: Node, epsilon: float, params: Mapping[str, Param]) -> None:
        super().__init__(x.shape, [x], [SameSite()], params)
        self.epsilon = epsilon

    def run(self, c: Context, *operands: Array) -> Array:
        (x,), scale, bias = operands, c.weights["scale"], c.weights["bias"]
        sites, features, batch = x.shape
        if c.padded:  # a row of zeros has no variance to divide by
            x = jnp.where(c.real, x, lax.iota(x.dtype, features)[None, :, None])
        per_site = self.params["scale"].per == "site"
        weights = (jnp.ones(features), jnp.zeros(features)) if per_site else (scale, bias)
        y = kernels.row_norm(
            c.backend, self.epsilon, x.mT.reshape(sites * batch, features), *weights
        )
        y = y.reshape(sites, batch, features).mT
        return c.clear_padding(y * scale[:, :, None] + bias[:, :, None] if per_site else y)

    def export(self, c: OnnxContext, *operands: str) -> str:
        b, (x,) = c.b, operands
        centred = b("Sub", x, b("ReduceMean", x, [2]))
        variance = b("ReduceMean", b("Mul", centred, centred), [2])
        y = b("Div", centred, b("Sqrt", b("Add", variance, self.epsilon)))
        return b("Add", b("Mul", y, c.weight("scale")), c.weight("bias"))


class Whole(Primitive):
    """`function(x)`, which may mix the rows of an example `[row, feature, example]` in any way.
    Every device gets all of x, computes all of the result, and keeps its own rows."""

    def __init__(self, function: Callable[..., Any], x: Node) -> None:
        super().__init__(x.shape, [x], [Everything()])
        self.function = function

    def run(self, c: Context, *operands: Array) -> Array:
        return kernels.take(self.function(c.whole(0, *operands)), c.tables["sites"])

    def export(self, c: OnnxContext, *operands: str) -> str:
        def example(x: Array) -> Array:
            return self.function(x.reshape(self.sites, self.features, 1))

        size = self.sites * self.features
        y = c.rows(example, [c.b.reshape(operands[0], 1, size)], [size])
        return c.b.reshape(y, self.sites, self.features)
