"""The commands that time this machine."""

import json
import math
import sys
from typing import Annotated

from typer import Argument, Option

import partition as pt
from partition.cli import options
from partition.cli.imports import import_jax
from partition.cli.options import given_or
from partition.errors import UsageError, whole_number


def bench(
    *,
    model: Annotated[
        str | None,
        Argument(metavar="MODEL", help="[default: deepface, or the zoo's model for the data]"),
    ] = None,
    devices: Annotated[
        int | None, Option(help="The most devices.  [default: all, or one for each core]")
    ] = None,
    batch_size: options.BatchSize = None,
    dtype: options.Dtype = None,
    seconds: Annotated[float, Option(help="To time each count of devices for.")] = 5.0,
    data: Annotated[
        str | None, Option(metavar="SOURCE", help="Train on this too, for the time to accuracy.")
    ] = None,
    accuracy: Annotated[
        float | None, Option(help="The test accuracy to reach, as in 0.9.  [default: the best]")
    ] = None,
    epochs: Annotated[int | None, Option(help="The most passes over the data.")] = None,
    as_json: options.AsJson = False,
    kernel: options.KernelName = "auto",
    building: options.Building,
    own: options.OwnModel = None,
) -> None:
    """Time training on this machine, beside its limit.

    Without --graph or --set, a zoo model is sized to the machine. A saved plan is planned anew.
    """
    import_jax()
    from partition.benchmark import BenchOptions, all_devices, bench
    from partition.cli.models import find_model, own_model, zoo_names
    from partition.cli.strategies import optimizer_and_epochs
    from partition.report import bench_view, show

    if not 0 <= seconds < math.inf:
        raise UsageError(f"--seconds is {seconds}; give a number, 0 or more")
    if accuracy is not None and not 0 < accuracy <= 1:
        raise UsageError(f"--accuracy is {accuracy}; give a share from 0 to 1, such as 0.9")
    if data is None and (accuracy, epochs) != (None, None):
        raise UsageError("--accuracy and --epochs are for training on data; give --data too")
    most = all_devices(None if devices is None else whole_number("--devices", devices))
    name = model or ("deepface" if data is None else _model_for(data))
    building = building._replace(data=data)
    found, usual = find_model(name, own_model(own), building)
    if isinstance(found, pt.Plan):
        usual = {"batch_size": found.batch_size, "dtype": found.dtype}
        found = found.model
    optimizer, usual_epochs = optimizer_and_epochs(pt.Sync(), None, None, usual)
    training = {"epochs": given_or(epochs, usual_epochs), "optimizer": optimizer, "kernel": kernel}
    training["loss"] = usual.get("loss", "cross_entropy")
    batch = given_or(batch_size, usual.get("batch_size", 128))
    dtype = given_or(dtype, usual.get("dtype", "float32"))
    chosen = BenchOptions(most, batch, dtype, seconds, data, accuracy, training, kernel)
    sized = name in zoo_names() and data is None and not building.flag
    scores = bench(name, None if sized else found, chosen, lambda x: print(x, file=sys.stderr))
    if as_json:
        print(json.dumps(scores, indent=2))
    else:
        show(bench_view(scores))


def calibrate(
    *, seconds: Annotated[float, Option(min=0, max=60, help="To time each small model for.")] = 1.0
) -> None:
    """Measure this machine's CPU, for predicted times.

    It takes about a minute. Run it once, while nothing else runs.
    """
    import_jax()
    from partition.benchmark.calibration import calibrate
    from partition.hardware.measured import figures_file, remember
    from partition.runtime.mesh.devices import keep_to_cpu

    keep_to_cpu(2)
    print(hardware := calibrate(seconds))
    remember(hardware)
    print(f'Saved in {figures_file()}. Plans for the "cpu" now predict this machine\'s times.')


def _model_for(data: str) -> str:
    """The name of the zoo's model whose input the data has."""
    import numpy as np

    from partition.cli.models import zoo
    from partition.data import open_data

    first = next(iter(open_data(data, "--data").values()))[np.arange(1)]
    shapes = [array.shape[1:] for name, array in first.items() if name.lower() != "y"]
    for name, module in zoo().items():
        wanted = module.model.dataflow.inputs[0].shape
        if any(wanted in (shape, (*shape, 1)) for shape in shapes):
            return name
    raise UsageError(
        f"no zoo model reads examples of the shapes {shapes} in {data}; give MODEL too"
    )
