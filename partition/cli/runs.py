"""The commands on what training has saved."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import partition as pt
from partition.cli.imports import import_jax
from partition.cli.options import (
    AsJson,
    KernelName,
    OwnModel,
    RunPath,
    Source,
)
from partition.cli.outputs import PAGE, check_output
from partition.errors import UsageError, whole_number

if TYPE_CHECKING:
    from partition.runtime import Network

StoredType = Annotated[str, Option(help="Of the kernels: float32, bfloat16 or int8.")]


def predict(
    run: RunPath,
    data: Annotated[Path, Option(metavar="X.npy", help="The examples, or a LIBSVM file.")],
    out: Annotated[Path, Option(metavar="Y.npy", help="Where to write the outputs.")],
    devices: Annotated[int, Option(help="Devices to run on.")] = 1,
    kernel: KernelName = "auto",
    dtype: StoredType = "float32",
    own: OwnModel = None,
) -> None:
    """Write a trained model's raw outputs."""
    import_jax()
    import numpy as np

    from partition.data import Examples, open_data, read_array
    from partition.data.libsvm import SUFFIXES
    from partition.dsl.graph import graph_of
    from partition.formats import writing

    x = data if data.suffix.lower() in SUFFIXES else read_array(data)
    check_output("--out", out, (".npy",), {"--data": data})
    if out.suffix.lower() not in ("", ".npy"):
        raise UsageError(f"--out is {out}, but the outputs are in NumPy's format; end it in .npy")
    network = _load(run, devices, own, kernel=kernel, dtype=dtype)
    graph = graph_of(network.plan.model)
    if len(graph.inputs) > 1 or not isinstance(graph.outputs, str):
        raise UsageError(f"{run} has named inputs or outputs; use pt.load(run).predict in Python")
    examples = Examples(open_data(x, str(data), _first_id(run))["train"], graph, str(data), None)
    examples.check_all()
    y = np.concatenate([*map(network.predict, examples.in_order(network.plan.batch_size))])
    with writing(out) as file:
        np.save(file, y)
    print(f"wrote outputs of shape {y.shape} to {out}")


def evaluate(
    run: RunPath,
    data: Source,
    devices: Annotated[int, Option(help="Devices to run on.")] = 1,
    dtype: StoredType = "float32",
    as_json: AsJson = False,
    own: OwnModel = None,
) -> None:
    """Measure a trained classifier's accuracy.

    That is on the data's test examples, or on all if it has none.
    """
    import_jax()
    from partition.data import Examples, open_data
    from partition.dsl.graph import graph_of
    from partition.training.accuracy import accuracy
    from partition.training.losses import labels_for

    network = _load(run, devices, own, dtype=dtype)
    labels = labels_for("evaluate", network.plan.model, "probabilities")
    sources = open_data(data, "--data", _first_id(run))
    half = "test" if "test" in sources else "train"
    examples = Examples(sources[half], graph_of(network.plan.model), f"{data} ({half})", labels)
    share = accuracy(network, examples)
    if as_json:
        print(json.dumps({f"{half}_accuracy": share, "examples": len(examples)}))
    else:
        print(f"{half} accuracy {share:.2%} on {len(examples):,} examples")


def export(
    run: RunPath,
    out: Annotated[Path, Option(metavar="FILE", help="The file to write: .onnx or .jax.")],
    own: OwnModel = None,
) -> None:
    """Write a trained model as a file that runs without partition."""
    import_jax()
    check_output("--out", out, (".onnx", ".jax"), {})
    _load(run, 1, own).export(out)
    print(f"wrote {out}")


def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders, finished or not.")],
    html: Annotated[Path | None, Option(metavar="FILE", help="Write the report as a page.")] = None,
) -> None:
    """Draw the course of one run, or of several.

    It shows loss, accuracy, throughput and staleness against time.
    """
    from partition.formats import writing
    from partition.report import runs_page, runs_view, show
    from partition.storage import read_run

    saved = [read_run(run) for run in runs]
    check_output("--html", html, PAGE, {})
    show(runs_view(saved))
    if html:
        with writing(html) as file:
            file.write(runs_page(saved).encode())


def _first_id(run: Path) -> int | None:
    from partition.formats import SUMMARY_FILE
    from partition.storage import read_run

    return (read_run(run).summary or {}).get("first_id") if (run / SUMMARY_FILE).exists() else None


def _load(run: Path, devices: int, own: str | None, **options: Any) -> "Network":
    from partition.cli.models import own_model
    from partition.runtime.devices import divide_cpu

    divide_cpu(whole_number("--devices", devices))
    return pt.load(run, devices, model=own_model(own), **options)
