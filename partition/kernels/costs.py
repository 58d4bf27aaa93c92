"""Which back end's costs apply."""

from partition.hardware.chips import CHIPS
from partition.kernels.cpu.costs import NativeCosts
from partition.kernels.cuda.costs import CudaCosts
from partition.kernels.portable.costs import PortableCosts
from partition.kernels.protocol import KernelCosts


def costs_on(platform: str, kernel: str = "auto") -> KernelCosts:
    if kernel == "cuda":
        return CudaCosts(CHIPS["gpu"])
    native = platform == "cpu" and kernel != "xla"
    return (NativeCosts if native else PortableCosts)(CHIPS[platform])
