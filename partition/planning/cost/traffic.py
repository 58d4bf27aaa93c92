"""The collectives of one training step. They are counted, and equal the compiled program's."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from partition.ir.moves import Move, Transfer
from partition.ir.operations import Operation


def transfers(operations: Iterable[Operation], batch: int) -> list[Transfer]:
    """In training mode."""
    every = (op.transfers(batch) * (op.times if isinstance(op, Move) else 1) for op in operations)
    return [transfer for own in every for transfer in own]


def traffic_matrix(every: list[Transfer], devices: int, bins: int) -> np.ndarray:
    """[from, to]: the needed bytes between ranges of devices. A collective's are spread evenly."""
    of = np.arange(devices) * bins // devices
    counts, matrix = np.bincount(of), np.zeros((bins, bins))
    pairs = (np.outer(counts, counts) - np.diag(counts)) / max(devices * (devices - 1), 1)
    for transfer, times in Counter(every).items():
        if (round := transfer.round) is not None:
            shares = times * transfer.needed * round.sizes / round.sizes.sum()
            np.add.at(matrix, (of[round.sources], of[round.targets]), shares)
    return matrix + pairs * sum(each.needed for each in every if each.round is None)
