"""The arguments and flags that several commands have."""

from collections.abc import Callable
from functools import update_wrapper
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_origin

from typer import Argument, Option

from partition.errors import UsageError

ModelName = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A zoo name (such as digits or deepface), file.py[:name] or a saved plan.",
    ),
]
RunPath = Annotated[Path, Argument(metavar="RUN", help="A run folder, or a saved network.")]
Source = Annotated[
    str, Option(metavar="SOURCE", help="digits, an .npz, .h5 or .svm file, or a folder.")
]
Devices = Annotated[int | None, Option(help="Devices for each replica.  [default: 1]")]
BatchSize = Annotated[int | None, Option(help="Examples for each replica and step.")]
OwnModel = Annotated[
    str | None,
    Option(
        "--model", metavar="FILE.py", help="The model's file, if a saved one has your functions."
    ),
]
HardwareName = Annotated[
    str | None,
    Option(
        metavar="H",
        help="cpu (the default), a100, h100, h200, tpu-v4, tpu-v5e or tpu-v5p, and any changes to "
        "it, as in h100,devices_per_host=4.",
    ),
]
KernelName = Annotated[
    str, Option(metavar="K", help="auto, xla (portable), cuda, or a build such as native-avx2.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Dtype = Annotated[
    str | None, Option(help="Of values and messages: float32 (the default) or bfloat16.")
]
Datasets = Annotated[
    list[str] | None,
    Option(
        "--dataset",
        metavar="ROLE=NAME",
        help="An array's name in an HDF5 or .npz file, as in x_train=images. Repeat it for each.",
    ),
]
Metrics = Annotated[
    list[str] | None, Option(metavar="NAMES", help="accuracy, auc or r2, with commas between them.")
]
IgnoreLabel = Annotated[
    float | None, Option(metavar="Y", help="The value that stands for no label, such as -1 or nan.")
]


class PlanFlags(NamedTuple):
    """Those that are given replace a plan's own settings, or a zoo model's."""

    devices: Devices = None
    batch_size: BatchSize = None
    hardware: HardwareName = None
    dtype: Dtype = None


class Building(NamedTuple):
    """The flags that build a zoo model at another size or on a graph, and the data it is for."""

    graph: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="For gcn, gat, meshgraphnet or connectome: the graph to build on."
        ),
    ] = None
    columns: Annotated[
        str | None,
        Option(
            metavar="SOURCE,TARGET[,VALUE]",
            help="--graph: a table's columns, by name or from 0.  [default: source,target]",
        ),
    ] = None
    rows: Annotated[
        str | None,
        Option(metavar="sources|targets", help="--graph: what an adjacency matrix's rows are."),
    ] = None
    sites: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="--graph: the sites' names, one a line, in the data's order.  [default: sorted]",
        ),
    ] = None
    drop_unlisted: Annotated[
        bool, Option("--drop-unlisted", help="--graph: leave out edges of sites not in --sites.")
    ] = False
    undirected: Annotated[
        bool, Option("--undirected", help="--graph: each edge also goes the other way.")
    ] = False
    settings: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="NAME=VALUE",
            help="An argument of a zoo model's build, as in blocks=3 or places=xy.npy. Repeatable.",
        ),
    ] = None
    data: Any = None  # whose shapes give the sizes that are not set
    ignore_label: float | None = None

    @property
    def flag(self) -> str | None:
        """The first that was given, if any was."""
        flags: dict[str, Any]
        flags = {"--graph": self.graph, "--columns": self.columns, "--sites": self.sites}
        flags |= {"--undirected": self.undirected, "--rows": self.rows}
        flags |= {"--drop-unlisted": self.drop_unlisted, "--set": self.settings}
        return next((flag for flag, given in flags.items() if given), None)


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer a parameter that is a NamedTuple as one flag for each of its Annotated fields."""
    parameters, groups = list[Parameter](), {}
    for name, parameter in signature(command).parameters.items():
        if hasattr(group := parameter.annotation, "_fields"):
            fields = signature(group).parameters.values()
            flags = [field for field in fields if get_origin(field.annotation) is Annotated]
            groups[name] = group, [flag.name for flag in flags]
            parameters += flags
        else:
            parameters.append(parameter)

    def run(**given: Any) -> None:
        for name, (group, flags) in groups.items():
            given[name] = group(**{flag: given.pop(flag) for flag in flags})
        command(**given)

    flat = Signature([parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in parameters])
    run.__signature__ = flat  # type: ignore[attr-defined]
    return update_wrapper(run, command, ("__name__", "__doc__"))


def listed(given: list[str] | None) -> list[str]:
    """The names given to a flag that may be repeated, or have commas."""
    return [name.strip() for text in given or () for name in text.split(",")]


def pairs(flag: str, given: list[str] | None, example: str) -> dict[str, str]:
    found = {}
    for text in given or ():
        name, _, value = map(str.strip, text.partition("="))
        if not (name and value) or name in found:
            raise UsageError(f"{flag} is {text!r}; give each name once, as in {flag} {example}")
        found[name] = value
    return found


def given_or(given: Any, usual: Any) -> Any:
    return usual if given is None else given
