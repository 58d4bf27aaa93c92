"""A classifier for Fashion-MNIST: the usual two-layer convolutional net, with unshared weights."""

import partition as pt

model = pt.sequential(
    (28, 28, 1),
    pt.Rescale(1 / 255),
    pt.Local(16, (5, 5), padding="VALID", activation="relu", name="edges"),
    pt.MaxPool((2, 2), name="pool"),
    pt.Local(32, (3, 3), padding="VALID", activation="relu", name="shapes"),
    pt.Dense(10, name="logits"),
)

training = {"epochs": 12, "batch_size": 128}
