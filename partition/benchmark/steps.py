"""Times whole training steps, with Adagrad, on random bytes."""

import statistics
import time
from dataclasses import replace
from functools import partial

import numpy as np

from partition.data import Examples, Position
from partition.planning.plans import Plan
from partition.training.capacity import check_capacity
from partition.training.stepping.touched import with_pulled
from partition.training.strategies.sync import Sync
from partition.verification.probe import probe_batch, probe_job
from partition.workers.threads import Threads

_WARM_STEPS, _LEAST_STEPS, _MOST_STEPS = 1, 3, 5000


class _OneBatch:
    """The same examples whatever is asked for, so that a long run takes no more memory."""

    def __init__(self, plan: Plan) -> None:
        bits = partial(np.random.default_rng(0).integers, 0, 2, dtype=np.uint8)
        self._arrays = probe_batch(plan, plan.batch_size, bits).arrays
        self._length = plan.batch_size * _MOST_STEPS

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        return {name: array[: len(indices)] for name, array in self._arrays.items()}


def time_steps(plan: Plan, seconds: float, kernel: str = "auto") -> tuple[float, str]:
    """The median step of `Sync`, over about that long and after compiling, and the kernel."""
    examples = Examples(_OneBatch(plan), plan.dataflow, "", None)
    job = with_pulled(replace(probe_job(plan, kernel), examples=examples))
    check_capacity(plan, Sync(), job.optimizer, ())
    trainer, ends = Sync()._start(job, Threads(1, plan.devices)), list[float]()

    def enough() -> bool:
        return len(ends) > _WARM_STEPS + _LEAST_STEPS and ends[-1] - ends[_WARM_STEPS] >= seconds

    trainer.advance(Position(), None, lambda _: ends.append(time.perf_counter()), enough)
    return statistics.median(np.diff(ends[_WARM_STEPS:])), trainer.network.program.backend.name
