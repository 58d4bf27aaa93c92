"""The arguments and flags that several commands have."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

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


def given_or(given: Any, usual: Any) -> Any:
    return usual if given is None else given
