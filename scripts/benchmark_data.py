"""Trains on 5 GB of examples from memory, from an .npy file and from HDF5, each in its own process.

    python scripts/benchmark_data.py

It also times `partition --help`. It needs Linux, and 10 GB in the temporary folder. The exit status
is 1 if a figure misses its target.
"""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import h5py
import numpy as np
from timing import meets, seconds

import partition as pt

EXAMPLES, SHAPE = 100_000, (128, 128, 3)
MODEL = pt.sequential(
    SHAPE, pt.Rescale(1 / 255), pt.Local(8, 8, strides=4, activation="relu"), pt.Dense(10)
)


def write(folder: Path) -> None:
    rng, shape = np.random.default_rng(0), (EXAMPLES, *SHAPE)
    mapped = np.lib.format.open_memmap(folder / "x_train.npy", "w+", np.uint8, shape)
    np.save(folder / "y_train.npy", y := rng.integers(10, size=EXAMPLES))
    with h5py.File(folder / "set.h5", "w") as file:
        file["y_train"], stored = y, file.create_dataset("x_train", shape, np.uint8)
        for start in range(0, EXAMPLES, 1000):
            some = rng.integers(256, size=(1000, *SHAPE), dtype=np.uint8)
            mapped[start : start + 1000] = stored[start : start + 1000] = some


def train(source: str, folder: Path) -> None:
    """Prints the examples a second, and the process's peak memory."""
    data: object = folder / "set.h5" if source == "HDF5" else folder
    if source == "memory":
        data = np.load(folder / "x_train.npy"), np.load(folder / "y_train.npy")
    rate = pt.train(MODEL, data, epochs=2).history[-1]["examples_per_second"]
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    print(json.dumps([rate, 1024 * int(peak)]))


def python(*arguments: str) -> bytes:
    return subprocess.check_output([sys.executable, *arguments], timeout=3600)


def main() -> bool:
    helped = seconds(partial(python, "-m", "partition", "--help"))
    met = [meets("answers to --help in a second", 1 / helped, 2)]
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        found = {x: json.loads(python(__file__, x, folder)) for x in ("memory", ".npy", "HDF5")}
    for source, (rate, peak) in found.items():
        print(f"{source}: {rate:,.0f} examples a second, in {peak / 1e9:.2f} GB")
        if source != "memory":
            met.append(meets("  of the speed from memory", rate / found["memory"][0], 0.8))
            met.append(meets("  data over memory", EXAMPLES * np.prod(SHAPE) / peak, 10))
    return all(met)


if __name__ == "__main__":
    if sys.argv[1:]:
        train(sys.argv[1], Path(sys.argv[2]))
    else:
        sys.exit(not main())
