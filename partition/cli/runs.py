"""The commands on what training has saved."""

import json
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import partition as pt
from partition.cli import options
from partition.cli.imports import import_jax
from partition.cli.options import listed
from partition.cli.outputs import PAGE, check_output
from partition.errors import UsageError, whole_number

if TYPE_CHECKING:
    from partition.runtime import Network

StoredType = Annotated[str, Option(help="Of the kernels: float32, bfloat16 or int8.")]


def predict(
    run: options.RunPath,
    data: Annotated[
        Path, Option(metavar="X.npy", help="The examples, or a source that evaluate takes.")
    ],
    out: Annotated[
        Path, Option(metavar="Y.npy", help="Where to write the outputs; an .npz file for several.")
    ],
    outputs: Annotated[
        list[str] | None,
        Option(metavar="LAYERS", help="Whose results to write, with commas between them."),
    ] = None,
    datasets: options.Datasets = None,
    devices: Annotated[int, Option(help="Devices to run on.")] = 1,
    kernel: options.KernelName = "auto",
    dtype: StoredType = "float32",
    own: options.OwnModel = None,
) -> None:
    """Write a trained model's raw outputs, or a layer's."""
    import_jax()
    import numpy as np

    from partition.cli.data import named_half, source
    from partition.data import Examples, held_out, is_libsvm, read_array
    from partition.formats import writing

    bare = data.suffix.lower() == ".npy" or (
        data.is_file() and not data.suffix and not is_libsvm(data)
    )
    x = read_array(data) if bare else source(str(data), datasets)
    names, archive = listed(outputs), out.suffix.lower() == ".npz"
    check_output("--out", out, (".npz" if archive else ".npy",), {"--data": data})
    if out.suffix.lower() not in ("", ".npy", ".npz"):
        raise UsageError(f"--out is {out}, but the outputs are in NumPy's format; end it in .npy")
    wanted = names[0] if len(names) == 1 else names or None
    network = _load(run, devices, own, kernel=kernel, dtype=dtype, outputs=wanted)
    flow = network.plan.model.dataflow
    if not (archive or isinstance(flow.outputs, str)):
        raise UsageError(
            f"--out is {out}, which holds one array, but the outputs are {[*flow.outputs]}; end "
            "it in .npz, or choose one layer with --outputs"
        )
    half, found = held_out(x, str(data), network.plan.model.numbering, named_half(datasets))
    examples = Examples(found, flow, str(data), None)
    examples.check_all()
    batches = [*map(network.predict, examples.in_order(network.plan.batch_size))]
    batches = [y if isinstance(y, dict) else {flow.outputs: y} for y in batches]
    results = {name: np.concatenate([y[name] for y in batches]) for name in batches[0]}
    with writing(out) as file:
        if archive:
            _save_archive(file, results)
        else:
            np.save(file, next(iter(results.values())))
    for name, y in results.items():
        what = f"{name!r}" if archive else "outputs"
        print(
            f"wrote {what} of shape {y.shape} to {out}"
            + f", for the {half} examples" * (half != "train")
        )


def _save_archive(file: Any, arrays: dict[str, Any]) -> None:
    """np.savez would take a layer named "file" for its own argument."""
    import numpy as np

    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def evaluate(
    run: options.RunPath,
    data: options.Source,
    metrics: options.Metrics = None,
    ignore_label: options.IgnoreLabel = None,
    datasets: options.Datasets = None,
    devices: Annotated[int, Option(help="Devices to run on.")] = 1,
    dtype: StoredType = "float32",
    as_json: options.AsJson = False,
    own: options.OwnModel = None,
) -> None:
    """Measure a trained model's accuracy, or other metrics.

    That is on the data's test examples, or on all if it has none.
    """
    import_jax()
    from partition.cli.data import named_half, source
    from partition.data import held_out
    from partition.report.text import count, scores
    from partition.training.examples.outputs import Labelled
    from partition.training.scoring.losses import labels_for, outputs_of
    from partition.training.scoring.metrics import Asked, checked_metrics, measure

    names = checked_metrics(listed(metrics) or "accuracy")
    network = _load(run, devices, own, dtype=dtype)
    model = network.plan.model
    kind: Any = "values" if "r2" in names else "probabilities"
    labels = {
        output: replace(labels_for("evaluate", model, kind, output), ignored=ignore_label)
        for output in outputs_of(model)
    }
    half, found = held_out(
        source(data, datasets), "--data", network.plan.model.numbering, named_half(datasets)
    )
    try:
        examples = Labelled(found, model.dataflow, f"{data} ({half})", labels)
    except UsageError as error:
        hint = ". For a regression, give --metrics r2" * (not metrics and "'y'" in str(error))
        raise UsageError(f"{error}{hint}") from None
    measured = measure(network, examples, [Asked(output, names) for output in labels])
    results = {f"{half}_{name}": value for name, value in measured.items()}
    if as_json:
        print(json.dumps(results | {"examples": len(examples)}))
    else:
        sets = (half if output is None else f"{half}_{output}" for output in labels)
        text = "; ".join(filter(None, (scores(results, x) for x in sets))) or "no metric is defined"
        if datasets or examples.numbering is not None:  # such examples need not be for training
            text = text.removeprefix("train ")
        print(f"{text} on {count(len(examples), 'example')}")


def export(
    run: options.RunPath,
    out: Annotated[Path, Option(metavar="FILE", help="The file to write: .onnx or .jax.")],
    own: options.OwnModel = None,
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


def _load(run: Path, devices: int, own: str | None, **loading: Any) -> "Network":
    from partition.cli.models import own_model
    from partition.runtime.mesh.devices import divide_cpu

    divide_cpu(whole_number("--devices", devices))
    return pt.load(run, devices, model=own_model(own), **loading)
