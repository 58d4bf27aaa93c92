"""A U-Net (Ronneberger et al. 2015): a class for each pixel of an image.

It differs from the paper as most later ones do: convolutions keep their size, and each is followed
by a group normalisation. It also has half the paper's features, and one level less.
"""

from typing import Any

import partition as pt


def block(x: Any, features: int, name: str) -> Any:
    for n in (1, 2):
        x = pt.Conv(features, 3, use_bias=False, name=f"{name}_conv_{n}")(x)
        x = pt.GroupNorm(8, name=f"{name}_norm_{n}")(x)
        x = pt.Activation("relu")(x)
    return x


def build(
    size: int = 1024, channels: int = 3, classes: int = 2, width: int = 32, levels: int = 3
) -> pt.Model:
    """Each level halves the image's side, and doubles the features from `width`."""
    if size % 2**levels or width % 8:
        raise ValueError(
            f"unet: size is {size} and width {width}; give multiples of {2**levels} and of 8"
        )
    image = pt.Input((size, size, channels))
    x: Any = image
    skips = []
    for level in range(levels):
        skips.append(block(x, width << level, f"down_{level}"))
        x = pt.MaxPool(2)(skips[-1])
    x = block(x, width << levels, "bottom")
    for level in reversed(range(levels)):
        x = pt.ConvTranspose(width << level, 2, strides=2, name=f"widen_{level}")(x)
        x = block(pt.Concat()(skips[level], x), width << level, f"up_{level}")
    return pt.Model(image, pt.Linear(classes, name="logits")(x))


model = build()

training = {"epochs": 50, "batch_size": 1, "optimizer": "adam", "learning_rate": 0.001}
