"""`dot_general`. A constant matrix that is mostly zeros, as in a resize, is a connectivity."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from partition.ir.slots import of_lists
from partition.tracing.lowering.builder import Builder
from partition.tracing.reading.code import Equation, Var
from partition.tracing.reading.folding import Folder
from partition.tracing.ways.way import Link, Sign, Total, Way, flops

_MOST_FILLED, _MOST_VALUES = 0.5, 2**27


def product_ways(e: Equation, fold: Folder) -> Iterator[Way]:
    summed, batch = e.params["dimension_numbers"]
    yield from (Way(e, [*pair, a]) for a, pair in enumerate(zip(*batch, strict=True)))
    result = len(batch[0])
    for side, x in enumerate(e.inputs):
        for a in range(len(x.shape)):
            if a in (*summed[side], *batch[side]):
                continue
            if len(summed[0]) == 1 and not batch[0] and _is_banded(x, fold):
                axes = [None, summed[1][0]] if side == 0 else [summed[0][0], None]
                yield _Banded(e, [*axes, result], folded=side, sign=Sign.SHIFT)
            yield Way(e, [None, a, result] if side else [a, None, result])
            result += 1
    yield from (Total(e, [*pair, None]) for pair in zip(*summed, strict=True))


def _is_banded(x: Var, fold: Folder) -> bool:
    if x.origin != 0 or len(x.shape) != 2 or min(x.shape) < 4 or x.size > _MOST_VALUES:
        return False
    return _from_scalars(x) and int(np.count_nonzero(fold(x))) <= _MOST_FILLED * x.size


def _from_scalars(x: Var) -> bool:
    """Or given as it is. So it is not a weight that the function closes over and then changes."""
    seen, waiting = {x}, [x]
    while waiting:
        if e := waiting.pop().equation:
            waiting += [y for y in e.inputs if y not in seen]
            seen.update(e.inputs)
    return all(y is x or y.equation or len(y.shape) < 2 for y in seen)


@dataclass
class _Banded(Way):
    @property
    def _side(self) -> int:
        return self.folded or 0

    def _matrix(self, fold: Folder) -> np.ndarray:
        """[row of the result, row of the other operand]"""
        matrix = fold(self.e.inputs[self._side])
        return matrix if self.e.params["dimension_numbers"][0][self._side][0] else matrix.T

    def links(self, fold: Folder) -> Iterator[Link]:
        matrix = self._matrix(fold)
        rows, columns = np.nonzero(matrix)
        yield Link(len(matrix), matrix.shape[1], rows, columns, graph=True)

    def lower(self, b: Builder) -> None:
        e, side, matrix = self.e, self._side, self._matrix(b.fold)
        work = b.slots(len(matrix))
        read = [np.flatnonzero(matrix[rows[rows >= 0]].any(0)) for rows in work.table]
        wanted = of_lists(read, matrix.shape[1])
        blocks = matrix[work.table[:, :, None], wanted.table[:, None]] * wanted.real[:, None]
        own = b.table(blocks if e.params["dimension_numbers"][0][side][0] else blocks.mT)
        other = b.get(e.inputs[1 - side], self.axes[1 - side], wanted, 0)
        inputs, result = (
            [other, own] if side else [own, other],
            b.define(e.outputs[0], self.axes[2]),
        )
        b.bind(inputs, [result], flops(e, inputs, result))
