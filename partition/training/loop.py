"""`train`: checks its arguments, opens the data and the run's folder, and starts the strategy."""

import copy
import logging
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import fields, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import numpy as np
import optax

from partition.dsl import BatchNorm, Model
from partition.dsl.inputs import check_weights
from partition.errors import UsageError, check_name, whole_number
from partition.formats import PathLike, local_path
from partition.planning.making import choose_plan, saved_choices
from partition.planning.plans import Plan
from partition.runtime import Network
from partition.runtime.mesh.devices import hardware_here, keep_to_cpu
from partition.runtime.mesh.processes import everywhere, is_first, on_first, several
from partition.storage import RunFolder
from partition.training.capacity import check_capacity
from partition.training.checkpoint.recovery import Recovering
from partition.training.checkpoint.resuming import Resumption
from partition.training.driver.epochs import Epochs, RunOptions
from partition.training.driver.interrupts import repeating_lost_interrupts
from partition.training.driver.run import Run
from partition.training.examples.datasets import DataOptions, open_datasets
from partition.training.job import Job
from partition.training.optimizer.adapters import Adapters
from partition.training.optimizer.calling import check_optimizer
from partition.training.optimizer.named import named_optimizer
from partition.training.scoring.evaluation import Evaluation
from partition.training.scoring.losses import Loss
from partition.training.stepping.touched import with_pulled
from partition.training.strategies import Strategy
from partition.training.strategies.diloco import DiLoCo
from partition.training.strategies.sandblaster import Sandblaster
from partition.training.strategies.sync import Sync
from partition.workers.actors import Backend, Remote
from partition.workers.threads import Threads


@repeating_lost_interrupts()
def train(
    model_or_plan: Model | Plan,
    data: Any,
    *,
    epochs: int,
    loss: str | Mapping[str, str] | Loss = "cross_entropy",
    optimizer: optax.GradientTransformation | None = None,
    strategy: Strategy = Sync(),  # noqa: B008 (it is immutable)
    devices: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    weights: Mapping[str, Mapping[str, Any]] | None = None,
    trainable: str | Collection[str] | None = None,
    test_data: Any = None,
    validation_data: Any = None,
    metrics: str | Collection[str] | Mapping[str, str | Collection[str]] = (),
    patience: int | None = None,
    class_weight: str | Sequence[float] | Mapping[Any, Any] | None = None,
    ignore_label: float | None = None,
    verbose: bool = True,
    on_epoch: Callable[[Run], object] | None = None,
    backend: str = "threads",
    address: str | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    checkpoint_every: int | None = None,
    kernel: str = "auto",
) -> Run:
    """Trains a model, and returns the run with its `network`.

    `devices` (1) and `batch_size` (128) are per replica; a plan brings its own. `data` is a path,
    "digits", `(x, y)`, a dict of arrays, or an object with `len(data)` and `data[indices] -> dict`.
    `loss` is a name, or `f(net, batch)` with one value for each example. The default optimiser is
    Adagrad. `weights` starts some or all layers from given values, and `trainable` names the layers
    that may change. `on_epoch(run)` is called after each epoch. `kernel` is as for `Network`.

    Each epoch measures the loss on `validation_data`, and the `metrics` ("accuracy", "auc", "r2")
    on that and on `test_data`. After `patience` epochs without a lower validation loss, the run
    ends with its best weights. `class_weight` is "balanced" or a number for each class, and labels
    equal to `ignore_label` count nowhere. `verbose=False` shows no progress. With several
    outputs, `loss`, `metrics` and `class_weight` may be dicts by output, and an output's labels are
    the array of its name.

    `backend="ray"` runs replicas and shards on the Ray cluster at `address` or RAY_ADDRESS, or else
    on a private local one. After `jax.distributed.initialize()`, `Sync` spans all processes.

    With `out`, the run is kept in that folder, which `pt.load` opens. It gets a checkpoint after
    each epoch, or else every `checkpoint_every` steps, and on Ctrl-C or SIGTERM. `resume` goes on
    from the newest, on any devices, or starts afresh if there is none.
    """
    if isinstance(model_or_plan, Network):
        raise UsageError(
            "train was given a Network; give its model or plan, and weights=net.get_weights() to "
            "go on from its weights"
        )
    checkpoint_every = _check_saving(out, resume, checkpoint_every)
    saved = on_first(lambda _: saved_choices(model_or_plan, out if resume else None))
    # On Ray, this process must leave the accelerators alone.
    present = None if isinstance(model_or_plan, Plan) or backend == "ray" else hardware_here()
    plan = copy.copy(choose_plan(model_or_plan, devices, batch_size, present, saved=saved))
    epochs = whole_number("epochs", epochs)
    seed = whole_number("seed", seed, 0, most=2**32 - 1)
    if not isinstance(strategy, Strategy):
        raise UsageError(
            f"strategy is {strategy!r}; give pt.Sync(replicas), pt.Downpour(replicas), "
            "pt.DiLoCo(replicas) or pt.Sandblaster(replicas)"
        )
    _check_backend(backend, address, strategy, plan.devices)
    if not (on_epoch is None or callable(on_epoch)):
        raise UsageError(f"on_epoch is {on_epoch!r}; give a function that takes the run")
    if not isinstance(verbose, numbers.Integral):
        raise UsageError(f"verbose is {verbose!r}; give True or False")
    patience = None if patience is None else whole_number("patience", patience)
    wanted = DataOptions(
        loss, validation_data, test_data, metrics, class_weight, ignore_label, bool(patience)
    )
    optimizer = _choose_optimizer(optimizer, strategy)
    if isinstance(strategy, Sandblaster) and plan.dtype != "float32":
        raise UsageError(
            f"the plan's dtype is {plan.dtype!r}, which is too coarse for Sandblaster's line "
            "search; plan in float32, or use another strategy"
        )
    frozen = _frozen(plan.model, trainable)
    start = {} if weights is None else check_weights("weights", plan.dataflow, weights)
    path = None if out is None else local_path(out).absolute()
    adapters = Adapters(optimizer, plan, frozen) if optimizer else None
    optimizer, here = adapters.optimizer if adapters else None, backend == "threads"
    check_fit = partial(check_capacity, plan, strategy, optimizer, frozen, here, kernel)
    with everywhere():
        check_fit()
        folder = RunFolder(path, plan, resume) if path and is_first() else None
        examples, loss, validation, test = open_datasets(plan.model, data, wanted, start)
        if examples.numbering is not None:  # every file that the run writes must have it
            plan.model = plan.model.with_numbering(examples.numbering)
        job = with_pulled(Job(plan, examples, loss, optimizer, seed, start, frozen, kernel))
        if unpulled := plan.dataflow.lookups.keys() - job.pulled:
            check_fit(unpulled)
    job = replace(job, elementwise=not adapters or adapters.elementwise)
    outer = None
    if adapters and isinstance(strategy, DiLoCo):
        strategy._check(job, adapters)
        outer = strategy._outer(job)
    facts: dict[str, Any] = {"strategy": type(strategy).__name__.lower()}
    facts |= {x.name: getattr(strategy, x.name) for x in fields(strategy) if x.repr}
    facts |= {"devices": plan.devices, "batch_size": plan.batch_size, "seed": seed}
    facts |= {"backend": backend, "dtype": plan.dtype}
    texts = {"class_weight": class_weight, "ignore_label": ignore_label}  # JSON has no NaN
    facts |= {"patience": patience} | {k: x if x is None else str(x) for k, x in texts.items()}
    firsts = () if examples.numbering is None else np.ravel(examples.numbering).tolist()
    facts |= dict(zip(("first_id", "first_label"), firsts, strict=False))

    with ExitStack() as stack:
        with everywhere():
            if folder:
                stack.enter_context(folder)
        resumption = Resumption(folder, job, adapters if path else None, outer)
        # An accelerator's usual products are too coarse for a line search.
        exact = isinstance(strategy, Sandblaster)
        with jax.default_matmul_precision("highest") if exact else nullcontext():
            actors = stack.enter_context(_start_backend(backend, address, plan, strategy))
        trainer, theirs = strategy._start(job, actors), None
        if isinstance(actors, Remote):
            trainer = Recovering(job, trainer)
            theirs = kernel if kernel == "cuda" else actors.kernel
        resumption.load_into(trainer)
        evaluate = Evaluation(job, trainer.network, validation, test)
        options = RunOptions(
            epochs, patience, evaluate, on_epoch, path, checkpoint_every, facts, verbose, theirs
        )
        run = Epochs(job, trainer, options, folder, resumption).go()
    if is_first():
        steps = run.step // (strategy.replicas if outer else 1)  # DiLoCo's each keep their own
        _warn_of_lagging_statistics(plan.model, steps, {*frozen, *start})
    return run


def _check_backend(backend: str, address: Any, strategy: Strategy, devices: int) -> None:
    check_name("backend", backend, ["threads", "ray"])
    if address is not None and backend != "ray":
        raise UsageError(f"address is {address!r}, but the backend is not 'ray'; change either")
    if several() and (backend == "ray" or not isinstance(strategy, Sync)):
        raise UsageError(
            f"under jax.distributed only pt.Sync runs, on the default backend, and not {strategy} "
            f"on {backend!r}; for that, start one process, with backend='ray'"
        )
    if backend == "ray":
        if not find_spec("ray"):
            raise UsageError("the backend 'ray' needs Ray; pip install 'jax-partition[ray]'")
        keep_to_cpu(devices)


def _start_backend(
    name: str, address: str | None, plan: Plan, strategy: Strategy
) -> AbstractContextManager[Backend]:
    if name == "threads":
        return closing(Threads(strategy.replicas, plan.devices))
    together = isinstance(strategy, Sync)
    from partition.workers.ray.backend import RayBackend  # which needs the extra

    return closing(RayBackend(address, plan, strategy.replicas, together, __name__))


def _check_saving(out: PathLike | None, resume: Any, every: Any) -> int | None:
    if not isinstance(resume, bool):
        raise UsageError(f"resume is {resume!r}; give True or False, and the run's folder as out")
    if out is None and (resume or every is not None):
        given = "resume" if resume else "checkpoint_every"
        raise UsageError(f"{given} needs the run's folder; give it as out")
    return None if every is None else whole_number("checkpoint_every", every)


def _choose_optimizer(optimizer: Any, strategy: Strategy) -> optax.GradientTransformation | None:
    if isinstance(strategy, Sandblaster):
        if optimizer is not None:
            raise UsageError("Sandblaster takes no optimizer, since it runs L-BFGS; leave that out")
        return None
    optimizer = named_optimizer() if optimizer is None else optimizer
    check_optimizer("optimizer", optimizer)
    return optimizer


def _frozen(model: Model, trainable: Any) -> tuple[str, ...]:
    """The layers with weights that `trainable` leaves out, or else the model's frozen ones."""
    weighted = [node.name for node in model.dataflow.layers if node.weights]
    if not weighted:
        raise UsageError("the model has no weights to train; add a Local or a Dense layer")
    if trainable is None:
        if len(model.frozen) == len(weighted):
            raise UsageError(f"all layers are frozen; give some of {weighted} as trainable")
        return model.frozen
    names = [trainable] if isinstance(trainable, str) else trainable
    if not isinstance(names, Collection) or isinstance(names, Mapping):
        raise UsageError(f"trainable is {trainable!r}; give a list of layers' names")
    for name in names:
        check_name("trainable", name, model.layer_names)
    if not set(names) & set(weighted):
        raise UsageError(
            f"trainable is {trainable!r}, which has no weights; name some of {weighted}"
        )
    return tuple(name for name in weighted if name not in names)


def _warn_of_lagging_statistics(model: Model, steps: int, settled: set[str]) -> None:
    for node in model.dataflow.layers:
        fresh = node.name not in settled
        if isinstance(node.layer, BatchNorm) and fresh and node.layer.momentum**steps > 0.05:
            logging.getLogger("partition").warning(
                "After %d steps, the running statistics of %r are still %.0f%% their starting "
                "values, so inference may be poor. Lower its momentum, or train for longer.",
                steps,
                node.name,
                100 * node.layer.momentum**steps,
            )
            return
