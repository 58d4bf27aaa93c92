"""Works out on the host what follows from constants and from integer arguments."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import jax
import numpy as np

from partition.runtime.mesh.devices import own_cpu_devices
from partition.tracing.reading.code import Var


@contextmanager
def on_host() -> Iterator[None]:
    with jax.core.eval_context(), jax.default_device(own_cpu_devices("host", 1)[0]):
        yield


class Folder:
    def __init__(self, arguments: Mapping[Var, np.ndarray] = {}) -> None:
        self._known = dict(arguments)
        self.derived: dict[object, np.ndarray] = {}  # for what its users make of the results

    def __call__(self, wanted: Var) -> np.ndarray:
        known, waiting = self._known, [wanted]
        with on_host():
            while waiting:
                if (x := waiting.pop()) in known:
                    continue
                if x.equation is None:
                    known[x] = _plain(x.constant, x)
                elif missing := [y for y in x.equation.inputs if y not in known]:
                    waiting += [x, *missing]
                else:
                    results = x.equation.bind(*map(known.__getitem__, x.equation.inputs))
                    pairs = zip(x.equation.outputs, results, strict=True)
                    known |= {y: _plain(result, y) for y, result in pairs}
        return known[wanted]


def _plain(array: object, like: Var) -> np.ndarray:
    return np.asarray(array, like.dtype)
