"""The commands on a plan, which need none of its hardware."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from partition.cli import options
from partition.cli.imports import import_jax
from partition.cli.options import given_or
from partition.cli.outputs import PAGE, check_output
from partition.errors import whole_number


def plan(
    model: options.ModelName,
    flags: options.PlanFlags,
    *,
    as_json: options.AsJson = False,
    advice: Annotated[
        bool | None,
        Option(help="Compare the ways to use these devices.  [default: unless --json]"),
    ] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write the plan as a page.")] = None,
    save: Annotated[Path | None, Option(metavar="FILE", help="Save the plan here.")] = None,
    building: options.Building,
    own: options.OwnModel = None,
) -> None:
    """Show how a model splits. This needs no devices."""
    from partition.cli.models import file_of, find_plan
    from partition.report import plan_view, show

    read = {"MODEL": file_of(model), "--model": file_of(own)}
    check_output("--save", save, (".json",), read)
    check_output("--html", html, PAGE, read | {"--save": save})
    chosen = find_plan(model, own, flags, building)
    name = model if read["MODEL"] is None or ".py" in model else ""  # a saved plan has none
    if save:
        chosen.save(save)
    if as_json:
        extra = {"advice": chosen.advice()} if advice else {}
        print(json.dumps(chosen.summary() | extra, indent=2))
    else:
        show(plan_view(chosen, name, given_or(advice, chosen.devices > 1)))
    if html:
        chosen.save_html(html, title=name)


def verify(
    model: options.ModelName,
    flags: options.PlanFlags,
    *,
    kernel: options.KernelName = "auto",
    building: options.Building,
    own: options.OwnModel = None,
) -> None:
    """Check a plan's results and its predicted costs.

    Results are compared with one device's, and costs with the compiled step's. A GPU's or a TPU's
    step is compiled without one, if the extra "cuda" or "tpu" is installed.
    """
    import_jax()
    from partition.cli.models import find_plan
    from partition.runtime.mesh.devices import MOST_CPU_DEVICES, divide_cpu, keep_to_cpu
    from partition.verification import checks

    # The user's file may start JAX, after which no CPU device can be added.
    count = whole_number("--devices", given_or(flags.devices, 1))
    keep_to_cpu(count if count <= MOST_CPU_DEVICES else 1)
    chosen = find_plan(model, own, flags, building)
    if chosen.hardware.name == "cpu" or chosen.devices <= MOST_CPU_DEVICES:
        divide_cpu(chosen.devices)
    failed = False
    for check in checks(chosen, kernel):
        verdict = {True: "ok", False: "FAILED", None: "not run"}[check.passed]
        print(f"{check.name:<10} {verdict:<8} {check.finding}", flush=True)
        failed |= check.passed is False
    raise typer.Exit(int(failed))
