"""What a new shape goes through on a card: its tiles are timed, and the quickest is checked."""

import logging
import math
import re
import threading
import timeit
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from partition.hardware.chips import CHIPS
from partition.kernels.buffers import Haloed, joined, pieces
from partition.kernels.cuda import launch
from partition.kernels.cuda.card import Card
from partition.kernels.cuda.nvrtc import CompileError
from partition.kernels.cuda.schedule import GROUP, schedule
from partition.kernels.cuda.tiles import Tile, Workload, tiles
from partition.kernels.order import after
from partition.kernels.portable.backend import Portable
from partition.kernels.ragged import Ragged

SECONDS = 300
_CHECKED_VALUES, _TIMED_VALUES = 1 << 20, 1 << 27  # in one array. The latter fills a card
_CALLS, _TURNS = 8, 3
_FATAL = re.compile(r"illegal|misaligned.address|launch.fail", re.IGNORECASE)

_Found = TypeVar("_Found")

_one_at_a_time = threading.Lock()  # or replicas would time each other


@cache
def tile_for(card: Card, workload: Workload) -> Tile | None:
    return tried(card, str(workload), partial(_choose, card, workload))


def tried(card: Card, workload: str, trial: Callable[[], _Found]) -> _Found | None:
    """None, after a warning, if the kernel cannot be trusted with this workload."""
    # In a thread, since this one is tracing a program, and these must run now.
    result: Future[_Found] = Future()

    def work() -> None:
        try:
            with _one_at_a_time, jax.default_device(card.device):
                result.set_result(trial())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=work, name="the CUDA kernel's trial", daemon=True).start()
    try:
        return result.result(SECONDS)
    except TimeoutError:
        raise TimeoutError(
            f"the CUDA kernel's trial took over {SECONDS} s for {workload}; use kernel='auto'"
        ) from None
    except (CompileError, _Mismatch, jax.errors.JaxRuntimeError) as error:
        if _FATAL.search(str(error)):  # the process can no longer use the card at all
            error.add_note(
                f"This came in the CUDA kernel's trial for {workload}; use kernel='auto'."
            )
            raise
        logging.getLogger("partition").warning(
            "The CUDA kernel failed its trial for %s, so the portable kernel computes that: %s",
            workload,
            error,
        )
        return None


class _Mismatch(Exception):
    pass


def _choose(card: Card, workload: Workload) -> Tile:
    best, *others = tiles(workload)
    card.compile(best)
    if card.device is None:
        return best
    if others and card.timed:
        with suppress(jax.errors.JaxRuntimeError):  # as for lack of memory. The check still decides
            best = min([best, *others], key=partial(_Problem.like(workload).seconds, card))
    _check(card, workload, best)
    return best


class _Problem:
    """Small whole numbers, whose products and sums are exact in any precision and order."""

    def __init__(
        self, workload: Workload, row: np.ndarray, read: np.ndarray, rows: int, sites: int
    ) -> None:
        rng = np.random.default_rng(0)

        def draw(*shape: int) -> np.ndarray:
            return rng.integers(-2, 3, shape, np.int8).astype(np.float32)

        matrix = (workload.channels, workload.features)[:: -1 if workload.transposed else 1]
        self.workload, self.ends = workload, (row, read)
        x = draw(sites, workload.channels, workload.batch)
        self.operands = jax.device_put(
            (
                schedule(row, read, rows, sites),
                Haloed(*jnp.split(x, [sites // 2])),
                draw(workload.shared_taps or len(row), *matrix),
                draw(rows, workload.features) * (not workload.transposed),
                draw(rows, workload.features, workload.batch),
            )
        )

    @classmethod
    def like(cls, workload: Workload) -> "_Problem":
        """A sliding window with as many connections to a row, on as many rows as are quick."""
        taps = math.ceil(workload.connections / workload.rows)
        weights = workload.channels * workload.features
        site = max(workload.channels, workload.features) * workload.batch
        taps = max(1, min(taps, _TIMED_VALUES // max(weights, site)))
        rows = max(1, min(workload.rows, _TIMED_VALUES // max(taps * weights, site, 16 * taps)))
        row = np.arange(rows).repeat(taps)
        return cls(workload, row, row + np.arange(rows * taps) % taps, rows, rows + taps)

    def run(self, card: Card, tile: Tile, table: Any, x: Any, w: Any, bias: Any, dy: Any) -> Any:
        if tile.entry == "outer":
            return launch.outer(card, tile, table, x, dy, w.shape)
        rows = (1, len(dy) - 1) if len(dy) > 1 else (1,)
        return launch.sums(card, tile, table, x, w, bias, rows)

    def expected(self, _: Any, x: Any, w: Any, bias: Any, dy: Any) -> Any:
        workload, portable, (row, read) = self.workload, Portable(CHIPS["gpu"]), self.ends
        unused = jnp.zeros(0, np.int32)
        table = Ragged(unused, jnp.asarray(read), jnp.asarray(row), unused, unused, unused)
        if workload.entry == "outer":
            return portable.weight_gradient(table, x, dy, shape=w.shape, batch_first=False)[0]
        w = (w.mT if workload.transposed else w)[np.arange(len(row)) % len(w)]
        return portable.forward(table, x, w, bias, batch_first=False, rectify=workload.rectify)

    def seconds(self, card: Card, tile: Tile) -> float:
        """Of several calls in one program, since Python takes longer to start one than it runs."""

        @jax.jit
        def program(table: Any, *arrays: Any) -> Any:
            for _ in range(_CALLS):  # each waits for the last, so that none can be left out
                table = after(pieces(self.run(card, tile, table, *arrays))[0], table)
            return table

        def run() -> None:
            program(*self.operands).block_until_ready()

        return min(timeit.repeat(run, number=1, repeat=1 + _TURNS))  # the first compiles


def _check(card: Card, workload: Workload, tile: Tile) -> None:
    """On two groups, with a hub and a halo, and over two stages where that is small enough."""
    fewer, more = sorted((workload.channels, workload.features))
    largest = more * max(workload.batch, fewer)
    sites = max(2, min(tile.sites + 3, _CHECKED_VALUES // largest))
    mask = np.random.default_rng(0).random((GROUP + 1, sites)) < 0.2
    mask[1] = True
    row, read = np.nonzero(mask)
    read[-1] = -1
    problem = _Problem(workload, row, read, *mask.shape)
    found = jax.jit(lambda *x: joined(problem.run(card, tile, *x)))(*problem.operands)
    check_same(found, jax.jit(problem.expected)(*problem.operands))


def check_same(found: Any, expected: Any, tolerance: float = 0) -> None:
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        if wrong := np.sum(~np.isclose(a, b, rtol=tolerance, atol=0)):
            raise _Mismatch(f"{wrong:,} of {a.size:,} results differ from the portable kernel's")
