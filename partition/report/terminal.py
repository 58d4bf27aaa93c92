"""A plan as a table of plain text."""

import io

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from partition.planning import Plan


def plan_text(plan: Plan) -> str:
    summary = plan.summary()
    numbers = [Column(title, justify="right") for title in ("parameters", "traffic", "imbalance")]
    table = Table("layer", "output", "split by", *numbers, box=box.SIMPLE_HEAD, show_edge=False)
    for layer in summary["layers"]:
        table.add_row(
            layer["name"],
            "×".join(map(str, layer["output_shape"])),
            "-" if layer["split"] == "none" else layer["split"],
            f"{layer['parameters']:,}" if layer["parameters"] else "-",
            decimal(layer["needed_bytes"]) if layer["needed_bytes"] else "-",
            f"{layer['imbalance']:.2f}",
        )
    # Without markup or emoji codes, so that layers' names stay as they were written.
    page = io.StringIO()
    Console(
        file=page, width=1000, markup=False, emoji=False, force_jupyter=False, color_system=None
    ).print(table)
    devices = f"{plan.devices:,} device{'s' * (plan.devices > 1)}"
    lines = [
        f"{summary['parameters']:,} parameters on {devices}, batch size {plan.batch_size}",
        "",
        *(line.rstrip() for line in page.getvalue().splitlines()),
        "",
        f"Traffic a step: {decimal(summary['needed_bytes'])} needed, "
        f"{decimal(summary['sent_bytes'])} sent with padding.",
        f"Predicted: {decimal(max(summary['memory_bytes']))} a device, and roughly "
        f"{summary['step_seconds'] * 1000:,.2f} ms a step on {summary['hardware']} devices.",
    ]
    return "\n".join(lines)
