"""The commands that say what this installation has."""

import typer

from partition.cli.imports import import_jax
from partition.hardware.machine import cores


def versions(wanted: bool) -> None:
    if not wanted:
        return
    import_jax()
    from importlib.metadata import version

    import jax

    from partition.kernels.choice import choose_kernel
    from partition.runtime.mesh.devices import part_mesh

    devices, kernel = jax.devices(), choose_kernel("auto", part_mesh(1)).name
    found = f"{len(devices)} × {devices[0].device_kind}"
    if devices[0].platform == "cpu":
        found = f"cpu, with {cores()} core{'s' * (cores() > 1)} to divide"
    print(f"partition {version('jax-partition')}\nJAX {jax.__version__}")
    print(f"devices: {found}\nkernel: {kernel}")
    raise typer.Exit


def models() -> None:
    """List the zoo."""
    from partition.cli.models import zoo

    print(f"{'model':<18} {'input':<12} {'parameters':>14}")
    for name, module in zoo().items():
        shape = "×".join(map(str, module.model.dataflow.inputs[0].shape))
        about = str(module.__doc__).splitlines()[0]
        print(f"{name:<18} {shape:<12} {module.model.num_parameters:>14,}  {about}")
