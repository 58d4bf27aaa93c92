"""A small classifier for scikit-learn's 8×8 digits, whose pixels run from 0 to 16."""

import partition as pt

model = pt.sequential(
    (8, 8, 1),
    pt.Rescale(1 / 16),
    pt.Local(16, (3, 3), activation="relu", name="strokes"),
    pt.Local(16, (3, 3), strides=2, activation="relu", name="shapes"),
    pt.Dense(10, name="logits"),
)

training = {"epochs": 20, "batch_size": 32}
