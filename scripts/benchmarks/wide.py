"""Times logistic regression on 10⁶ and 10⁸ inputs, beside PyTorch and Vowpal Wabbit.

    python scripts/benchmarks/wide.py

An example has 40 ids, drawn evenly, and a batch has 1,024 examples. Each side runs in a process of
its own, and its quickest epoch after the first counts. Vowpal Wabbit, if it is installed, updates
after every example, and reads its own cache file. The exit status is 1 if a figure misses
its target.
"""

import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np

IDS, BATCH, EXAMPLES, EPOCHS = 40, 1024, 100 * 1024, 6


def data(inputs: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.integers(inputs, size=(EXAMPLES, IDS), dtype=np.int32), rng.integers(
        2, size=EXAMPLES
    )


def ours(inputs: int) -> float:
    from scipy import sparse

    import partition as pt

    ids, y = data(inputs)
    arrays = (
        np.ones(ids.size, np.float32),
        ids.ravel(),
        np.arange(0, ids.size + 1, IDS, dtype=np.int32),
    )
    x, given = (
        pt.Input((inputs,), sparse=True),
        (sparse.csr_array(arrays, (EXAMPLES, inputs)), y > 0),
    )
    model = pt.Model(x, pt.Dense(1)(x))
    run = pt.train(
        model, given, epochs=EPOCHS, loss="binary_cross_entropy", batch_size=BATCH, verbose=False
    )
    return max(line["examples_per_second"] for line in run.history[1:])


def pytorch(inputs: int) -> float:
    import torch

    torch.sparse.check_sparse_tensor_invariants.disable()
    ids, y = map(torch.from_numpy, data(inputs))
    bag, bias = torch.nn.EmbeddingBag(inputs, 1, mode="sum", sparse=True), torch.zeros(1)
    optimizer, seconds = torch.optim.Adagrad([bag.weight, bias.requires_grad_()], 0.02), []
    for _ in range(EPOCHS):
        start = time.perf_counter()
        for rows in torch.randperm(EXAMPLES).split(BATCH):
            optimizer.zero_grad()
            logits = bag(ids[rows])[:, 0] + bias
            torch.nn.functional.binary_cross_entropy_with_logits(logits, y[rows].float()).backward()
            optimizer.step()
        seconds.append(time.perf_counter() - start)
    return EXAMPLES / min(seconds[1:])


def vowpal_wabbit(inputs: int) -> float:
    """By the difference between many passes and one, so that parsing does not count."""
    with tempfile.TemporaryDirectory() as folder:
        lines = (
            f"{2 * y - 1} | {' '.join(map(str, x))}\n" for x, y in zip(*data(inputs), strict=True)
        )
        Path(folder, "data").write_text("".join(lines))
        options = f"-d {folder}/data -c -b {inputs.bit_length()} --adaptive --holdout_off --quiet"

        def seconds(passes: int) -> float:
            start, workspace = time.perf_counter(), import_module("vowpalwabbit").Workspace
            workspace(f"{options} --loss_function logistic --passes {passes}").finish()
            return time.perf_counter() - start

        _, few, many = map(seconds, (2, 2, 10))
    return 8 * EXAMPLES / (many - few)


def measured(side: Callable[[int], float], inputs: int) -> tuple[float, int]:
    """With the process's peak memory."""
    rate = side(inputs)
    return rate, 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def main() -> int:
    from timing import meets

    found = {}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for side in [ours, pytorch, *[vowpal_wabbit] * bool(find_spec("vowpalwabbit"))]:
            for inputs in 10**6, 10**8:
                rate, peak = found[side, inputs] = pool.apply_async(measured, (side, inputs)).get(
                    900
                )
                print(
                    f"{side.__name__:14}{inputs:>12,}{rate:>11,.0f} examples/s{peak / 1e6:7,.0f} MB"
                )
    (rate, peak), small = found[ours, 10**8], found[ours, 10**6][0]
    met = [
        meets("speed-up on 10⁸ inputs", rate / found[pytorch, 10**8][0], 2),
        meets("speed there, over that on 10⁶", rate / small, 0.5),
        meets("weights in 12 bytes", 12e8 / peak, 1),
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
