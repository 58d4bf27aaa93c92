"""The collectives of one training step. They are counted, and equal the compiled program's."""

from collections.abc import Iterable

from partition.ir.moves import Move, Transfer
from partition.ir.operations import Operation


def transfers(operations: Iterable[Operation], batch: int) -> list[Transfer]:
    """In training mode."""
    every = (op.transfers(batch) * (op.times if isinstance(op, Move) else 1) for op in operations)
    return [transfer for own in every for transfer in own]
