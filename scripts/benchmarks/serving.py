"""Times one example through DeepFace's three local layers, with kernels in each type.

    python scripts/benchmarks/serving.py [FASHION_MNIST]

A new process measures how far loading raises its peak memory. With the folder of Fashion-MNIST, it
also trains the zoo's model for that, and tests it in each type. The exit status is 1 if a figure
misses its target.
"""

import argparse
import multiprocessing
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from flax import nnx
from partition.models import fashion
from timing import in_turns, meets

import partition as pt
from partition.data import open_data

DTYPES = "float32", "bfloat16", "int8"
MODEL = pt.sequential(
    (63, 63, 16),
    pt.Local(16, 9, padding="VALID", activation="relu"),
    pt.Local(16, 7, strides=2, padding="VALID", activation="relu"),
    pt.Local(16, 5, padding="VALID", activation="relu"),
)


def peak_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def bytes_a_weight(folder: str, dtype: str) -> float:
    pt.Network(pt.plan(pt.sequential((4, 1), pt.Local(1, 3)), 1, 1), rngs=nnx.Rngs(0))  # starts JAX
    before = peak_bytes()
    pt.load(folder, dtype=dtype)
    return (peak_bytes() - before) / MODEL.num_parameters


def accuracies(data: str, folder: str) -> list[float]:
    pt.train(fashion.model, data, epochs=3, out=folder)
    source = open_data(data, "FASHION_MNIST")["test"]
    test = source[np.arange(len(source))]
    logits = (pt.load(folder, dtype=dtype).predict(test["x"]) for dtype in DTYPES)
    return [100 * np.mean(y.argmax(1) == test["y"]) for y in logits]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="?", metavar="FASHION_MNIST")
    data = parser.parse_args().data
    x = np.random.default_rng(0).standard_normal((1, 63, 63, 16), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        pt.Network(pt.plan(MODEL, 1, 1), rngs=nnx.Rngs(0)).save(folder)
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            sizes = [pool.apply_async(bytes_a_weight, (folder, each)).get(600) for each in DTYPES]
        times = in_turns([partial(pt.load(folder, dtype=each).predict, x) for each in DTYPES])
        scores = accuracies(data, f"{folder}/run") if data else []
    for dtype, seconds, size in zip(DTYPES, times, sizes, strict=True):
        print(f"{dtype:9}{seconds * 1e3:6.2f} ms, {size:.2f} bytes a weight at the peak of loading")
    met = [
        meets("bfloat16's speed-up", times[0] / times[1], 1.6),
        meets("int8's speed-up", times[0] / times[2], 2.5),
        meets("weights in 1.3 bytes of int8", 1.3 / sizes[2], 1),
    ]
    if scores:
        print("test accuracy:", ", ".join(map("{} {:.2f}%".format, DTYPES, scores)))
        met.append(meets("points gained by int8", scores[2] - scores[0], -0.3))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
