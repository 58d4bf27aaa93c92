"""Which implementation runs: by what the user asks for, what was built, and the platform."""

import logging
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from jax import lax
from jax.sharding import AbstractMesh, Mesh

from partition.errors import check_name
from partition.hardware.chips import CHIPS, Chip
from partition.hardware.machine import cores
from partition.kernels.costs import costs_on
from partition.kernels.cpu import backend as native
from partition.kernels.cpu.backend import Native
from partition.kernels.cuda.backend import Cuda
from partition.kernels.cuda.card import Card, find_card
from partition.kernels.portable.backend import Portable
from partition.kernels.protocol import KernelCosts


@dataclass(frozen=True)
class KernelBackend:
    """One implementation for CPUs and one for the rest. Lowering keeps the one for its target."""

    cpu: Portable
    name: str  # of the one that the mesh's own devices run
    dtype: str = "float32"  # in which values are kept. Accelerators also multiply in it
    accelerator: Chip = CHIPS["tpu"]  # whose blocks fit any other, unless the mesh is of GPUs
    card: Card | None = None  # for the CUDA kernel, which runs nowhere else
    on_cpus: bool = False  # whether the mesh is of CPU devices

    def shared_by(self, networks: int) -> "KernelBackend":
        """For one of that many that compute on this machine at once."""
        if not isinstance(self.cpu, Native):
            return self
        return replace(self, cpu=replace(self.cpu, threads=max(1, self.cpu.threads // networks)))

    @property
    def costs(self) -> KernelCosts:
        """Of the implementation that the mesh's own devices run."""
        return costs_on("cpu" if self.on_cpus else "gpu", self.name)

    @property
    def portable(self) -> "KernelBackend":
        return replace(self, cpu=Portable(CHIPS["cpu"]), card=None)

    def run(self, call: str, *operands: Any, **options: Any) -> Any:
        if self.card:
            cuda = Cuda(self.accelerator, self.dtype, card=self.card)
            return getattr(cuda, call)(*operands, **options)
        return lax.platform_dependent(
            *operands,
            cpu=partial(getattr(self.cpu, call), **options),
            default=partial(getattr(Portable(self.accelerator, self.dtype), call), **options),
        )


def choose_kernel(name: str, mesh: Mesh | AbstractMesh, dtype: str = "float32") -> KernelBackend:
    """The kernel called `name`. CPU devices share the machine's cores, so each gets its share."""
    builds = {f"native-{build}": build for build in native.builds()}
    check_name("kernel", name, ["auto", "xla", "cuda", *builds])
    cpu = Portable(CHIPS["cpu"])
    if name == "cuda":
        return KernelBackend(cpu, name, dtype, CHIPS["gpu"], find_card(mesh))
    platform = mesh.devices.flat[0].platform if isinstance(mesh, Mesh) else None
    on_cpu, accelerator = platform == "cpu", CHIPS["gpu" if platform == "gpu" else "tpu"]
    if name == "auto":
        name = next(iter(builds), "xla")
        if on_cpu and not builds:
            _say_portable()
    if name != "xla":
        spans = isinstance(mesh, Mesh) and mesh.is_multi_process
        sharing = len(mesh.local_devices) if spans else mesh.size
        cpu = Native(cpu.chip, build=builds[name], threads=max(1, cores() // sharing))
    return KernelBackend(cpu, name if on_cpu else "xla", dtype, accelerator, on_cpus=on_cpu)


def kernel_for_cpu(name: str) -> str:
    """For a copy on CPU devices of a network that otherwise runs with the kernel `name`."""
    return "auto" if name == "cuda" else name


@cache
def _say_portable() -> None:
    logging.getLogger("partition").warning(
        "partition was installed without a C++ compiler, so it uses its slower portable kernel. "
        "For the native kernel, install GCC or Clang and then reinstall jax-partition."
    )
