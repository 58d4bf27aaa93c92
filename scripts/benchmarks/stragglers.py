"""Throughput with one of four replicas slowed tenfold, against what their speeds add up to.

The replicas wait on their devices in every step, so that the machine's cores are not the limit. A
replica's speed is that of a run with it alone. The exit status is 1 if Downpour or Sandblaster
keeps less than 80%.
"""

import sys
import threading
import time
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

import partition as pt

FAST, SLOW, BATCH, TARGET = 0.02, 0.2, 8, 0.8
MODEL = pt.sequential((16, 1), pt.Local(4, 3, activation="tanh"), pt.Dense(1))


def speed(kind: Any, waits: list[float], batches: int) -> float:
    """Examples a second, after the epoch that compiles."""

    def wait(replica: np.ndarray, y: np.ndarray) -> np.ndarray:
        time.sleep(waits[int(replica)])
        return y

    def delayed(y: jax.Array, replica: Any) -> jax.Array:
        return jax.pure_callback(wait, jax.ShapeDtypeStruct(y.shape, y.dtype), replica, y)

    def loss(net: pt.Network, batch: dict[str, jax.Array]) -> jax.Array:
        if kind is pt.Sync:  # one program, in which each device is a replica
            y = jax.shard_map(
                lambda y: delayed(y, jax.lax.axis_index("replica")),
                mesh=net.program.mesh,
                in_specs=PartitionSpec("replica"),
                out_specs=PartitionSpec("replica"),
            )(batch["y"])
        else:  # each replica's thread compiles its own
            y = delayed(batch["y"], int(threading.current_thread().name.split()[-1]))
        return (net(batch["x"])[:, 0] - y) ** 2

    x = np.random.default_rng(0).standard_normal((batches * BATCH, 16, 1), np.float32)
    options: dict[str, Any] = {"strategy": kind(len(waits)), "batch_size": BATCH, "loss": loss}
    first, *_, last = pt.train(MODEL, (x, x[:, 3, 0]), epochs=4, verbose=False, **options).history
    return (last["examples"] - first["examples"]) / (last["seconds"] - first["seconds"])


def main() -> int:
    pt.use_cpu_devices(4)
    print(
        f"{'examples/s':12}{'fast':>6}{'slow':>6}{'sum':>7}{'4 fast':>8}{'3 + slow':>10}{'kept':>6}"
    )
    missed = False
    for kind in (pt.Downpour, pt.Sandblaster, pt.Sync):
        fast, slow = speed(kind, [FAST], 50), speed(kind, [SLOW], 5)
        even, uneven = speed(kind, [FAST] * 4, 200), speed(kind, [FAST] * 3 + [SLOW], 200)
        total = 3 * fast + slow
        figures = (
            f"{fast:6.0f}{slow:6.0f}{total:7.0f}{even:8.0f}{uneven:10.0f}{uneven / total:6.0%}"
        )
        print(f"{kind.__name__:12}{figures}", flush=True)
        missed |= kind is not pt.Sync and uneven < TARGET * total
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
