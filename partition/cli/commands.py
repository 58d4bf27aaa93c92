"""The commands. Each imports what it needs when it runs, so that `--help` and `plan` are quick."""

import json
import logging
import math
import os
import signal
import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import partition as pt
from partition.cli.options import (
    AsJson,
    BatchSize,
    Devices,
    Dtype,
    HardwareName,
    ModelName,
    OwnModel,
    RunPath,
    Source,
)
from partition.errors import TrainingError, UsageError, whole_number

if TYPE_CHECKING:
    from partition.runtime import Network

app = typer.Typer(
    help="Train locally connected networks fast, on one device or many.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        _import_jax()
        print(import_module("partition.cli.about").versions())
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        Option(
            "--version",
            callback=_show_version,
            help="Show the versions, devices and kernel in use.",
        ),
    ] = False,
) -> None:
    pass


@app.command()
def models() -> None:
    """List the zoo."""
    print(import_module("partition.cli.about").zoo())


@app.command()
def plan(
    model: ModelName,
    devices: Devices = None,
    batch_size: BatchSize = None,
    hardware: HardwareName = None,
    dtype: Dtype = None,
    as_json: AsJson = False,
    advice: Annotated[
        bool | None,
        Option(help="Compare the ways to use these devices.  [default: unless --json]"),
    ] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write the plan as a page.")] = None,
    save: Annotated[Path | None, Option(metavar="FILE", help="Save the plan here.")] = None,
    own: OwnModel = None,
) -> None:
    """Show how a model splits. This needs no devices."""
    from partition.cli.models import check_distinct, find_plan
    from partition.report import advice_view, plan_view, show

    check_distinct({"MODEL": model, "--model": own, "--save": save, "--html": html})
    chosen = find_plan(model, own, devices, batch_size, hardware, dtype)
    if save:
        chosen.save(save)
    if as_json:
        extra = {"advice": chosen.advice()} if advice else {}
        print(json.dumps(chosen.summary() | extra, indent=2))
    else:
        show(plan_view(chosen))
        if _or(advice, chosen.devices > 1):
            show(advice_view(chosen))
    if html:
        chosen.save_html(html)


@app.command()
def verify(
    model: ModelName,
    devices: Devices = None,
    batch_size: BatchSize = None,
    hardware: HardwareName = None,
    dtype: Dtype = None,
    own: OwnModel = None,
) -> None:
    """Check a plan's results against one device's, and its costs against the compiled step's.

    A GPU's or a TPU's step is compiled without one, if the extra "cuda" or "tpu" is installed.
    """
    _import_jax()
    from partition.cli.models import find_plan
    from partition.runtime.devices import MOST_CPU_DEVICES, keep_to_cpu
    from partition.verification import checks

    # The user's file may start JAX, after which no CPU device can be added.
    count = whole_number("--devices", _or(devices, 1))
    keep_to_cpu(count if count <= MOST_CPU_DEVICES else 1)
    chosen = find_plan(model, own, devices, batch_size, hardware, dtype)
    if chosen.hardware.name == "cpu" or chosen.devices <= MOST_CPU_DEVICES:
        pt.use_cpu_devices(chosen.devices)
    failed = False
    for check in checks(chosen):
        verdict = {True: "ok", False: "FAILED", None: "not run"}[check.passed]
        print(f"{check.name:<10} {verdict:<8} {check.finding}", flush=True)
        failed |= check.passed is False
    raise typer.Exit(int(failed))


@app.command()
def train(
    model: ModelName,
    data: Source,
    out: Annotated[Path, Option(metavar="RUN", help="A new folder for the run, or one to resume.")],
    strategy: Annotated[str, Option(help="sync, downpour or sandblaster.")] = "sync",
    devices: Devices = None,
    replicas: Annotated[int, Option(help="Copies of the model that train together.")] = 1,
    epochs: Annotated[
        int | None, Option(help="Passes over the data, or L-BFGS iterations.")
    ] = None,
    batch_size: BatchSize = None,
    optimizer: Annotated[
        str | None, Option(help="adagrad (the default), adam, adamw, momentum, rmsprop or sgd.")
    ] = None,
    learning_rate: Annotated[float | None, Option(help="[default: the optimiser's]")] = None,
    loss: Annotated[
        str | None,
        Option(help="cross_entropy (the default), binary_cross_entropy or squared_error."),
    ] = None,
    seed: Annotated[int, Option(help="Of the first weights and the data's order.")] = 0,
    hardware: HardwareName = None,
    dtype: Dtype = None,
    backend: Annotated[str, Option(help="Where replicas run: threads or ray.")] = "threads",
    address: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="ray: the cluster.  [default: RAY_ADDRESS, or a new one]"),
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on from RUN's newest checkpoint, if it has one.")
    ] = False,
    checkpoint_every: Annotated[
        int | None, Option(metavar="STEPS", help="[default: each epoch, and every 10 minutes]")
    ] = None,
    all_reduce: Annotated[
        str | None,
        Option(help="sync: native (the default), ring, halving_doubling, shuffle or hierarchical."),
    ] = None,
    n_fetch: Annotated[int | None, Option(help="downpour: steps a fetch.  [default: 1]")] = None,
    n_push: Annotated[int | None, Option(help="downpour: steps a push.  [default: 1]")] = None,
    local_learning_rate: Annotated[
        float | None, Option(help="downpour: of a replica's own copy.  [default: 0]")
    ] = None,
    warmup_steps: Annotated[
        int | None, Option(help="downpour: steps that one replica takes alone.  [default: 0]")
    ] = None,
    max_staleness: Annotated[
        int | None, Option(help="downpour: steps that a replica may be ahead.  [default: any]")
    ] = None,
    overlap: Annotated[
        bool | None, Option(help="downpour: compute during fetches and pushes.  [default: overlap]")
    ] = None,
    history: Annotated[
        int | None, Option(help="sandblaster: pairs of vectors to keep.  [default: 10]")
    ] = None,
    own: OwnModel = None,
) -> None:
    """Train a model, and keep the run in a folder. A zoo model brings its own defaults."""
    _import_jax()
    from partition.cli.models import find_model, own_model
    from partition.cli.strategies import choose_strategy, optimizer_and_epochs
    from partition.planning.planner import choose_plan
    from partition.runtime.devices import keep_to_cpu

    chosen_strategy = choose_strategy(
        strategy,
        whole_number("--replicas", replicas),
        all_reduce=all_reduce,
        n_fetch=n_fetch,
        n_push=n_push,
        local_learning_rate=local_learning_rate,
        warmup_steps=warmup_steps,
        max_staleness=max_staleness,
        overlap=overlap,
        history=history,
    )
    # The user's file may start JAX, after which no CPU device can be added.
    start = keep_to_cpu if backend == "ray" else lambda each: pt.use_cpu_devices(replicas * each)
    start(whole_number("--devices", _or(devices, 1)))
    found, usual = find_model(model, own_model(own))
    chosen = choose_plan(found, devices, _or(batch_size, usual.get("batch_size")), hardware, dtype)
    start(chosen.devices)
    updates, usual_epochs = optimizer_and_epochs(chosen_strategy, optimizer, learning_rate, usual)
    summary = pt.train(
        chosen,
        data,
        epochs=_or(epochs, usual_epochs),
        loss=_or(loss, usual.get("loss", "cross_entropy")),
        optimizer=updates,
        strategy=chosen_strategy,
        seed=seed,
        backend=backend,
        address=address,
        out=out,
        resume=resume,
        checkpoint_every=checkpoint_every,
    ).summary
    accuracy = summary["test_accuracy"]
    result = f"loss {summary['loss']:#.4g}" if accuracy is None else f"test accuracy {accuracy:.2%}"
    result = f"converged with {result}" if summary.get("ended") == "converged" else result
    print(f"{result} at step {summary['steps']:,}, on the {summary['kernel']} kernel")
    print(f"saved in {out}")


@app.command()
def predict(
    run: RunPath,
    data: Annotated[Path, Option(metavar="X.npy", help="The examples.")],
    out: Annotated[Path, Option(metavar="Y.npy", help="Where to write the outputs.")],
    devices: Annotated[int, Option(help="Devices to run on.")] = 1,
    own: OwnModel = None,
) -> None:
    """Write a trained model's raw outputs."""
    _import_jax()
    import numpy as np

    from partition.data import read_array
    from partition.dsl.inputs import conform
    from partition.formats import writing

    x = read_array(data)
    if out.exists() and out.samefile(data):
        raise UsageError(f"--out {out} would overwrite the data; name another file")
    network = _load(run, devices, own)
    graph = network.plan._graph
    if len(graph.inputs) > 1 or not isinstance(graph.outputs, str):
        raise UsageError(f"{run} has named inputs or outputs; use pt.load(run).predict in Python")
    with writing(out) as file:
        y = network.predict(conform(graph.inputs[0], x, str(data)))
        np.save(file, y)
    print(f"wrote outputs of shape {y.shape} to {out}")


@app.command()
def evaluate(
    run: RunPath,
    data: Source,
    devices: Annotated[int, Option(help="Devices to run on.")] = 1,
    as_json: AsJson = False,
    own: OwnModel = None,
) -> None:
    """Measure a trained classifier on the data's test examples, or on all if it has none."""
    _import_jax()
    from partition.data import Examples, open_data
    from partition.training.accuracy import accuracy
    from partition.training.losses import labels_for

    network = _load(run, devices, own)
    model = network.plan.model
    labels = labels_for("evaluate", model, "probabilities")
    if labels.shape[-1] > 1:  # one-hot rows must not pass for binary labels
        labels = labels_for("evaluate", model, "classes")
    sources = open_data(data, "--data")
    half = "test" if "test" in sources else "train"
    examples = Examples(sources[half], network.plan._graph, f"{data} ({half})", labels)
    share = accuracy(network, examples)
    if as_json:
        print(json.dumps({f"{half}_accuracy": share, "examples": len(examples)}))
    else:
        print(f"{half} accuracy {share:.2%} on {len(examples):,} examples")


@app.command()
def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders, finished or not.")],
    html: Annotated[Path | None, Option(metavar="FILE", help="Write the report as a page.")] = None,
) -> None:
    """Draw loss, accuracy, throughput and staleness against time, for one run or several."""
    from partition.formats import writing
    from partition.report import runs_page, runs_view, show
    from partition.storage import read_run

    saved = [read_run(run) for run in runs]
    if html and html.suffix.lower() not in (".html", ".htm") and html.is_file():
        raise UsageError(f"--html {html} would overwrite a file that is no page; name another")
    show(runs_view(saved))
    if html:
        with writing(html) as file:
            file.write(runs_page(saved).encode())


@app.command()
def bench(
    model: Annotated[
        str | None,
        Argument(metavar="MODEL", help="[default: deepface, or the zoo's model for the data]"),
    ] = None,
    devices: Annotated[
        int | None, Option(help="The most devices.  [default: all, or one for each core]")
    ] = None,
    batch_size: BatchSize = None,
    dtype: Dtype = None,
    seconds: Annotated[float, Option(help="To time each count of devices for.")] = 5.0,
    data: Annotated[
        str | None, Option(metavar="SOURCE", help="Train on this too, for the time to accuracy.")
    ] = None,
    accuracy: Annotated[
        float | None, Option(help="The test accuracy to reach, as in 0.9.  [default: the best]")
    ] = None,
    epochs: Annotated[int | None, Option(help="The most passes over the data.")] = None,
    as_json: AsJson = False,
    own: OwnModel = None,
) -> None:
    """Time training on this machine, beside its limit. A zoo model is sized to it."""
    _import_jax()
    from partition.benchmark import Wishes, bench
    from partition.cli.models import find_model, model_for, own_model, zoo_names
    from partition.cli.strategies import optimizer_and_epochs
    from partition.report import bench_view, show
    from partition.runtime.devices import all_devices

    if not 0 <= seconds < math.inf:
        raise UsageError(f"--seconds is {seconds}; give a number, 0 or more")
    if accuracy is not None and not 0 < accuracy <= 1:
        raise UsageError(f"--accuracy is {accuracy}; give a share from 0 to 1, such as 0.9")
    if data is None and (accuracy, epochs) != (None, None):
        raise UsageError("--accuracy and --epochs are for training on data; give --data too")
    most = all_devices(None if devices is None else whole_number("--devices", devices))
    name = model or ("deepface" if data is None else model_for(data))
    found, usual = find_model(name, own_model(own))
    if isinstance(found, pt.Plan):
        usual = {"batch_size": found.batch_size, "dtype": found.dtype}
        found = found.model
    optimizer, usual_epochs = optimizer_and_epochs(pt.Sync(), None, None, usual)
    training = {"epochs": _or(epochs, usual_epochs), "optimizer": optimizer}
    training["loss"] = usual.get("loss", "cross_entropy")
    batch = _or(batch_size, usual.get("batch_size", 128))
    dtype = _or(dtype, usual.get("dtype", "float32"))
    wishes = Wishes(most, batch, dtype, seconds, data, accuracy, training)
    sized = name in zoo_names() and data is None
    scores = bench(name, None if sized else found, wishes, lambda x: print(x, file=sys.stderr))
    if as_json:
        print(json.dumps(scores, indent=2))
    else:
        show(bench_view(scores))


def _or(given: Any, usual: Any) -> Any:
    return usual if given is None else given


def _import_jax() -> None:
    """An exception inside these imports is lost or crashes them, so Ctrl-C exits on the spot."""
    previous = signal.getsignal(signal.SIGINT)
    if previous is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    try:
        import_module("partition.training")
    finally:
        signal.signal(signal.SIGINT, previous)


def _load(run: Path, devices: int, own: str | None) -> "Network":
    from partition.cli.models import own_model

    pt.use_cpu_devices(whole_number("--devices", devices))
    return pt.load(run, devices, model=own_model(own))


def main() -> None:
    logging.basicConfig(format="%(message)s")  # before Orbax sets a format of its own
    try:
        app(prog_name="partition")
    except (UsageError, OSError, TrainingError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, TrainingError) else 2)
