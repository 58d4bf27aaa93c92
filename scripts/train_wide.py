"""Trains wide logistic regression with an L1 penalty, by FTRL.

    python scripts/train_wide.py [FILE.svm]

Without a file it simulates clicks. Each example has 40 of ten million ids, drawn by Zipf's law, and
a few hundred of the common ids matter. The last fifth of the examples is held out. It needs the
extra `demo`.
"""

import argparse
from typing import Any

import jax
import numpy as np
from scipy import sparse
from sklearn.datasets import load_svmlight_file
from sklearn.metrics import roc_auc_score

import partition as pt

parser = argparse.ArgumentParser(description="Train wide logistic regression with L1.")
parser.add_argument("file", nargs="?", metavar="FILE.svm")
parser.add_argument("--examples", type=int, default=500_000, help="to simulate")
parser.add_argument("--l1", type=float, default=0.005)
parser.add_argument("--epochs", type=int, default=2)
options = parser.parse_args()
pt.use_cpu_devices(2)


def clicks(examples: int, inputs: int = 10_000_000, each: int = 40) -> tuple[Any, np.ndarray]:
    rng = np.random.default_rng(0)
    ids = (rng.zipf(1.2, examples * each) - 1) % inputs
    starts = np.arange(examples + 1) * each
    x = sparse.csr_array((np.ones(len(ids), np.float32), ids, starts), (examples, inputs))
    effects = np.zeros(inputs)
    effects[rng.choice(np.arange(10, 2000), 400, replace=False)] = rng.normal(0, 1.5, 400)
    return x, x @ effects + rng.logistic(size=examples) > 1


x, y = load_svmlight_file(options.file) if options.file else clicks(options.examples)
y, split = y > 0, x.shape[0] * 4 // 5

ids = pt.Input((x.shape[1],), sparse=True)
model = pt.Model(ids, pt.Dense(1, kernel_init=jax.nn.initializers.zeros, name="logit")(ids))
network = pt.train(
    model,
    (x[:split], y[:split]),
    epochs=options.epochs,
    loss="binary_cross_entropy",
    optimizer=pt.ftrl(0.2, l1=options.l1),
    devices=2,
    batch_size=1024,
).network

print(f"test AUC {roc_auc_score(y[split:], network.predict(x[split:])[:, 0]):.3f}")
weights, seen = network.get_weights()["logit"]["kernel"][:, 0], np.unique(x[:split].indices)
print(
    f"{np.count_nonzero(weights):,} of {len(weights):,} weights are not zero; "
    f"{np.mean(weights[seen] == 0):.1%} are zero of the {len(seen):,} whose ids were seen"
)
