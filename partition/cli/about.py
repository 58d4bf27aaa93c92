"""What this installation has."""

from importlib import import_module
from importlib.metadata import version

from partition.cli.models import zoo_names


def versions() -> str:
    import jax

    from partition.kernels import choose_kernel
    from partition.kernels.choice import cores

    devices = jax.devices()
    kernel = choose_kernel("auto", jax.sharding.Mesh(devices[:1], "part")).name
    found = f"{len(devices)} × {devices[0].device_kind}"
    if devices[0].platform == "cpu":
        found = f"cpu, with {cores()} core{'s' * (cores() > 1)} to divide"
    lines = f"partition {version('jax-partition')}", f"JAX {jax.__version__}"
    return "\n".join([*lines, f"devices: {found}", f"kernel: {kernel}"])


def zoo() -> str:
    lines = [f"{'model':<18} {'input':<12} {'parameters':>14}"]
    for name in zoo_names():
        module = import_module(f"partition.models.{name}")
        shape = "×".join(map(str, module.model._graph.inputs[0].shape))
        about = str(module.__doc__).splitlines()[0]
        lines.append(f"{name:<18} {shape:<12} {module.model.num_parameters:>14,}  {about}")
    return "\n".join(lines)
