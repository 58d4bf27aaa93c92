"""The values that enter and leave a loop. They are computed before it and after it.

In a part of a sequence, the steps follow each other and the padding comes last. In a stack
`[step, site, feature, batch]`, each step has its own padding.
"""

from typing import Any

from partition.ir.connectivity import IndexSet, SameSite
from partition.ir.nodes import Node, Repetition, Shape
from partition.ir.parts import Parts
from partition.ir.placement import Choice, Work
from partition.ir.primitive import Primitive
from partition.primitives.deferred import Array, Context, jnp, kernels, lax


class EnterLoop(Primitive):
    """The start of a "state", which is zero without an operand. Or a value that is "fixed" for all
    steps, or a "sequence" with a value for each."""

    keeps = "nothing"
    border: Repetition

    def __init__(self, loop: Repetition, crosses: Any, shape: Shape, *operands: Node) -> None:
        super().__init__(shape, operands, [SameSite()] * len(operands))
        self.border = self.loop = loop
        self.crosses, self.packs = crosses, crosses != "sequence"
        self.batched |= crosses == "state"

    def divide(self, choice: Choice, homes: Parts, above: Parts | None) -> Work:
        steps = self.border.steps if self.crosses == "sequence" else self.index.steps
        return Work(homes.rows(self.index._replace(steps=steps)), [SameSite()] * len(self.operands))

    def run(self, c: Context, *operands: Array) -> Array:
        steps, shape = self.border.steps, (c.place.parts.size, self.features)
        if not operands:
            return jnp.zeros((*shape, c.batch.size), jnp.float32)
        (x,) = operands
        if self.crosses != "sequence":
            return c.clear_padding(x)
        if not c.place.parts.padded:
            return x.reshape(steps, *shape, x.shape[2])
        real = c.tables["sites"] >= 0
        starts = lax.iota(jnp.int32, steps) * real.sum(dtype=jnp.int32)
        rows = starts[:, None] + lax.iota(jnp.int32, shape[0])[None]
        return kernels.take(x, jnp.where(real[None], rows, -1))


class LeaveLoop(Primitive):
    """The last step's value, or if it is `stacked` those of all. It is the next value of the
    `state` of that name, if there is one."""

    keeps = "nothing"
    border: Repetition

    def __init__(
        self, loop: Repetition, shape: Shape, x: Node, stacked: bool, state: str | None
    ) -> None:
        super().__init__(shape, [x], [SameSite()])
        self.border, self.loop, self.batched, self.follows = loop, None, True, state
        self.crosses = "all" if stacked else "last"
        self.packs = not stacked
        self.index = IndexSet(steps=loop.steps if stacked else 1)

    def divide(self, choice: Choice, homes: Parts, above: Parts | None) -> Work:
        steps = 1 if self.crosses == "all" else self.index.steps
        return Work(homes.rows(self.index._replace(steps=steps)), [SameSite()])

    def run(self, c: Context, *operands: Array) -> Array:
        (x,) = operands
        if self.crosses == "last":
            return c.clear_padding(x)
        rows = lax.collapse(x, 0, 2)
        if not c.place.parts.padded:
            return rows
        real = c.tables["sites"] >= 0
        each = jnp.maximum(real.sum(dtype=jnp.int32) // self.border.steps, 1)
        step, slot = divmod(lax.iota(jnp.int32, len(rows)), each)
        return kernels.take(rows, jnp.where(real, step * x.shape[1] + slot, -1))
