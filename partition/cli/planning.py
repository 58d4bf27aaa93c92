"""The commands on a plan, which need none of its hardware."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from partition.cli.imports import import_jax
from partition.cli.options import (
    AsJson,
    BatchSize,
    BuildArguments,
    Columns,
    Devices,
    DropUnlisted,
    Dtype,
    GraphFile,
    HardwareName,
    KernelName,
    MatrixRows,
    ModelName,
    OwnModel,
    Sites,
    Undirected,
    given_or,
)
from partition.cli.outputs import PAGE, check_output
from partition.errors import whole_number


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
    graph: GraphFile = None,
    columns: Columns = None,
    rows: MatrixRows = None,
    sites: Sites = None,
    drop_unlisted: DropUnlisted = False,
    undirected: Undirected = False,
    settings: BuildArguments = None,
    own: OwnModel = None,
) -> None:
    """Show how a model splits. This needs no devices."""
    from partition.cli.building import Building
    from partition.cli.models import file_of, find_plan
    from partition.report import plan_view, show

    read = {"MODEL": file_of(model), "--model": file_of(own)}
    check_output("--save", save, (".json",), read)
    check_output("--html", html, PAGE, read | {"--save": save})
    building = Building(
        graph, columns, sites, undirected, settings, rows=rows, drop_unlisted=drop_unlisted
    )
    chosen = find_plan(model, own, devices, batch_size, hardware, dtype, building)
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
    model: ModelName,
    devices: Devices = None,
    batch_size: BatchSize = None,
    hardware: HardwareName = None,
    dtype: Dtype = None,
    kernel: KernelName = "auto",
    graph: GraphFile = None,
    columns: Columns = None,
    rows: MatrixRows = None,
    sites: Sites = None,
    drop_unlisted: DropUnlisted = False,
    undirected: Undirected = False,
    settings: BuildArguments = None,
    own: OwnModel = None,
) -> None:
    """Check a plan's results and its predicted costs.

    Results are compared with one device's, and costs with the compiled step's. A GPU's or a TPU's
    step is compiled without one, if the extra "cuda" or "tpu" is installed.
    """
    import_jax()
    from partition.cli.building import Building
    from partition.cli.models import find_plan
    from partition.runtime.mesh.devices import MOST_CPU_DEVICES, divide_cpu, keep_to_cpu
    from partition.verification import checks

    # The user's file may start JAX, after which no CPU device can be added.
    count = whole_number("--devices", given_or(devices, 1))
    keep_to_cpu(count if count <= MOST_CPU_DEVICES else 1)
    building = Building(
        graph, columns, sites, undirected, settings, rows=rows, drop_unlisted=drop_unlisted
    )
    chosen = find_plan(model, own, devices, batch_size, hardware, dtype, building)
    if chosen.hardware.name == "cpu" or chosen.devices <= MOST_CPU_DEVICES:
        divide_cpu(chosen.devices)
    failed = False
    for check in checks(chosen, kernel):
        verdict = {True: "ok", False: "FAILED", None: "not run"}[check.passed]
        print(f"{check.name:<10} {verdict:<8} {check.finding}", flush=True)
        failed |= check.passed is False
    raise typer.Exit(int(failed))
