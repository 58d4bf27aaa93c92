"""What the kernels' tests share."""

import numpy as np
import stand_in

from partition.hardware.chips import CHIPS, Chip
from partition.kernels.choice import KernelBackend
from partition.kernels.cpu.backend import Native
from partition.kernels.portable.backend import Portable


def kernel(name, threads=3, block_bytes=5000):
    """More threads and smaller blocks than usual, so that work is divided at small sizes."""
    portable = Portable(Chip(block_bytes))
    if name == "cuda":
        return KernelBackend(portable, name, accelerator=CHIPS["gpu"], card=stand_in.card())
    build = name.removeprefix("native-")
    cpu = portable if name == "xla" else Native(portable.chip, build=build, threads=threads)
    return KernelBackend(cpu, name)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)
