"""Trains a locally connected classifier on Fashion-MNIST. Copy it, and change the model.

    python scripts/train_fashion.py DATA OUT

DATA is a folder of IDX files, such as /usr/share/datasets/fashion-mnist from Debian's package
dataset-fashion-mnist, or an .npz file with x_train, y_train, x_test and y_test.
"""

import argparse

import optax

import partition as pt

DEVICES = 2  # that each replica is split across
REPLICAS = 2

parser = argparse.ArgumentParser(description="Train a locally connected net on Fashion-MNIST.")
parser.add_argument("data")
parser.add_argument("out", help="a new folder for the run")
parser.add_argument("--epochs", type=int, default=10)
options = parser.parse_args()

pt.use_cpu_devices(DEVICES * REPLICAS)  # accelerators, if there are any, are used instead

model = pt.sequential(
    (28, 28, 1),
    pt.Rescale(1 / 255),
    pt.Local(16, (5, 5), padding="VALID", activation="relu", name="edges"),
    pt.MaxPool((2, 2)),
    pt.Local(32, (3, 3), padding="VALID", activation="relu"),
    pt.Dense(10),
)
plan = pt.plan(model, devices=DEVICES, batch_size=128)
print(plan)

# The rate starts low, since the replicas' first steps are large and stale, and ends low to settle.
steps = options.epochs * 60_000 // plan.batch_size
rate = optax.warmup_cosine_decay_schedule(0.004, 0.05, steps // 20, steps, 0.002)
run = pt.train(
    plan,
    options.data,
    epochs=options.epochs,
    # Unshared weights have small gradients, which Optax's default accumulator would swamp.
    optimizer=optax.adagrad(rate, initial_accumulator_value=1e-6),
    strategy=pt.Downpour(REPLICAS),
    out=options.out,
)
print(f"test accuracy: {run.summary['test_accuracy']}")

filters = pt.load(options.out).get_weights()["edges"]["kernel"]
print(f"the first layer's filters, by site, window, input and output: {filters.shape}")
