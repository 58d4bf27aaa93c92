"""The command that trains."""

import sys
from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Option

import partition as pt
from partition.cli import options
from partition.cli.imports import import_jax
from partition.cli.options import given_or, listed
from partition.errors import whole_number


class StrategyFlags(NamedTuple):
    """Each is named after an argument of one strategy, or of DiLoCo's outer optimiser."""

    all_reduce: Annotated[
        str | None,
        Option(help="sync: native (the default), ring, halving_doubling, shuffle or hierarchical."),
    ] = None
    n_fetch: Annotated[int | None, Option(help="downpour: steps a fetch.  [default: 1]")] = None
    n_push: Annotated[int | None, Option(help="downpour: steps a push.  [default: 1]")] = None
    local_learning_rate: Annotated[
        float | None, Option(help="downpour: of a replica's own copy.  [default: 0]")
    ] = None
    warmup_steps: Annotated[
        int | None, Option(help="downpour: steps that one replica takes alone.  [default: 0]")
    ] = None
    max_staleness: Annotated[
        int | None, Option(help="downpour: steps that a replica may be ahead.  [default: any]")
    ] = None
    overlap: Annotated[
        bool | None, Option(help="downpour: compute during fetches and pushes.  [default: overlap]")
    ] = None
    inner_steps: Annotated[
        int | None, Option(help="diloco: a replica's steps in a round.  [default: 50]")
    ] = None
    quorum: Annotated[
        int | None, Option(help="diloco: replicas that a round waits for.  [default: all]")
    ] = None
    outer_learning_rate: Annotated[
        float | None, Option(help="diloco: of the outer optimiser.  [default: 0.7]")
    ] = None
    outer_momentum: Annotated[
        float | None, Option(help="diloco: the outer optimiser's, by Nesterov.  [default: 0.9]")
    ] = None
    history: Annotated[
        int | None, Option(help="sandblaster: pairs of vectors to keep.  [default: 10]")
    ] = None


def train(
    *,
    model: options.ModelName,
    data: options.Source,
    out: Annotated[Path, Option(metavar="RUN", help="A new folder for the run, or one to resume.")],
    strategy: Annotated[str, Option(help="sync, downpour, diloco or sandblaster.")] = "sync",
    devices: options.Devices = None,
    replicas: Annotated[int, Option(help="Copies of the model that train together.")] = 1,
    epochs: Annotated[
        int | None, Option(help="Passes over the data, or L-BFGS iterations.")
    ] = None,
    batch_size: options.BatchSize = None,
    optimizer: Annotated[
        str | None,
        Option(help="adagrad (the default), adam, adamw, ftrl, momentum, rmsprop or sgd."),
    ] = None,
    learning_rate: Annotated[float | None, Option(help="[default: the optimiser's]")] = None,
    l1: Annotated[float | None, Option(help="ftrl: the L1 penalty.  [default: 0]")] = None,
    l2: Annotated[float | None, Option(help="ftrl: the L2 penalty.  [default: 0]")] = None,
    lazy: Annotated[
        bool, Option("--lazy", help="Update only the rows that a sparse input's batch touches.")
    ] = False,
    loss: Annotated[
        str | None,
        Option(help="cross_entropy (the default), binary_cross_entropy or squared_error."),
    ] = None,
    datasets: options.Datasets = None,
    validation_data: Annotated[
        str | None, Option(metavar="SOURCE", help="[default: the data's x_val and y_val]")
    ] = None,
    test_data: Annotated[
        str | None, Option(metavar="SOURCE", help="[default: the data's x_test and y_test]")
    ] = None,
    metrics: options.Metrics = None,
    patience: Annotated[
        int | None,
        Option(metavar="EPOCHS", help="Stop after so many without a lower validation loss."),
    ] = None,
    class_weight: Annotated[
        str | None, Option(metavar="W", help="balanced, or a number for each class, as in 1,5.")
    ] = None,
    ignore_label: options.IgnoreLabel = None,
    verbose: Annotated[bool, Option(help="Show the run's progress.")] = True,
    building: options.Building,
    seed: Annotated[int, Option(help="Of the first weights and the data's order.")] = 0,
    hardware: options.HardwareName = None,
    dtype: options.Dtype = None,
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
    strategy_flags: StrategyFlags,
    kernel: options.KernelName = "auto",
    own: options.OwnModel = None,
) -> None:
    """Train a model, and keep the run in a folder.

    A zoo model brings its own defaults.
    """
    import_jax()
    from partition.cli.data import class_weights, source
    from partition.cli.models import find_model, own_model
    from partition.cli.strategies import choose_strategy, optimizer_and_epochs
    from partition.planning.making import choose_plan, saved_choices
    from partition.report.text import scores
    from partition.runtime.mesh.devices import divide_cpu, hardware_here, keep_to_cpu

    replicas = whole_number("--replicas", replicas)
    chosen_strategy = choose_strategy(strategy, replicas, **strategy_flags._asdict())
    # The user's file may start JAX, after which no CPU device can be added.
    start = keep_to_cpu if backend == "ray" else lambda each: divide_cpu(replicas * each)
    start(whole_number("--devices", given_or(devices, 1)))
    examples = source(data, datasets)
    building = building._replace(data=examples, ignore_label=ignore_label)
    found, usual = find_model(model, own_model(own), building)
    batch_size = given_or(batch_size, usual.get("batch_size"))
    saved = saved_choices(found, out if resume else None)
    present = None if isinstance(found, pt.Plan) else hardware or hardware_here()
    chosen = choose_plan(found, devices, batch_size, present or hardware, dtype, saved)
    start(chosen.devices)
    updates, usual_epochs = optimizer_and_epochs(
        chosen_strategy, optimizer, learning_rate, usual, is_lazy=lazy, l1=l1, l2=l2
    )
    if unused := usual.get("unused"):
        print(
            f"only the model is taken from {model}, and not its {' or '.join(unused)}; for more, "
            "call pt.train in Python",
            file=sys.stderr,
        )
    summary = pt.train(
        chosen,
        examples,
        epochs=given_or(epochs, usual_epochs),
        loss=given_or(loss, usual.get("loss", "cross_entropy")),
        optimizer=updates,
        strategy=chosen_strategy,
        validation_data=source(validation_data, datasets, own=False),
        test_data=source(test_data, datasets, own=False),
        metrics=listed(metrics),
        patience=patience,
        class_weight=class_weights(class_weight),
        ignore_label=ignore_label,
        verbose=verbose,
        seed=seed,
        backend=backend,
        address=address,
        out=out,
        resume=resume,
        checkpoint_every=checkpoint_every,
        kernel=kernel,
    ).summary
    result = scores(summary, "test") or scores(summary, "validation")
    result = result or f"loss {summary['loss']:#.4g}"
    if summary.get("ended") in ("converged", "stalled"):
        result = f"{summary['ended']} with {result}"
    when = f"at step {summary['steps']:,}"
    if "best_epoch" in summary:
        when = f"at epoch {summary['best_epoch']:,} of {summary['epochs']:,}"
    print(f"{result} {when}, on the {summary['kernel']} kernel")
    print(f"saved in {out}")
