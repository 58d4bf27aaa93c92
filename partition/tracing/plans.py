"""The plan of a call of ordinary JAX code."""

import re
from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from partition.errors import check_name
from partition.formats import PathLike, writing
from partition.hardware.presets import Hardware, share_of_a_host, usable_share
from partition.ir.moves import Transfer
from partition.planning.advice import fastest
from partition.planning.cost.seconds import Seconds
from partition.report import traced as views
from partition.report.terminal import as_html, as_text, call_view
from partition.tracing import costs
from partition.tracing.calling import Flat
from partition.tracing.lowering.operations import Operation

Call = tuple[Flat, Sequence[Any], Sequence[bool]]  # with its arguments, and which are donated

_OBSTACLE = (
    "it has a side effect or uses devices itself, so the whole function runs as under jax.jit",
    "move it out of the function",
)


class SplitPlan:
    """How one call is split, and what it costs. `pt.split(function).plan(*args)` makes one."""

    def __init__(self, name: str, calls: Sequence[Call], devices: int, hardware: Hardware) -> None:
        self.name, self._calls, self.devices, self.hardware = name, calls, devices, hardware
        self._obstacle = devices > 1 and calls[0][0].obstacle
        self._programs = [
            flat.function(xs, 1 if self._obstacle else devices, hardware)
            .cut(xs)
            .program(xs, len(calls) > 1)
            for flat, xs, _ in calls
        ]
        self._program = self._programs[-1]
        self._operations = [each for x in self._programs for each in x.block.walk()]

    @property
    def transfers(self) -> list[Transfer]:
        return _transfers(self._operations)

    @property
    def seconds(self) -> Seconds:
        groups = self._summary["groups"]
        return Seconds(*(sum(x["seconds"][k] for x in groups) for k in Seconds._fields))

    @property
    def fits(self) -> bool:
        """Whether the predicted memory of a call is within that of `hardware`."""
        return self._summary["fits"]

    def owners(self, length: int) -> np.ndarray:
        """The device of each row of the divided axes that have this length, such as the atoms'."""
        layouts = self._program.layouts
        if self._program.devices == 1:
            return np.zeros(length, np.int32)
        check_name("plan.owners: lengths of divided axes", str(length), map(str, sorted(layouts)))
        return layouts[length].owners.copy()

    def summary(self) -> dict[str, Any]:
        """The costs of one call, in total and by group, and what could not be split."""
        return deepcopy(self._summary)

    @cached_property
    def _summary(self) -> dict[str, Any]:
        memory, groups = costs.memory(self._program, self._calls[-1][2]), self._groups()
        share = usable_share(self.hardware) * share_of_a_host(self.hardware, self.devices)
        capacity, layouts = int(self.hardware.memory * share), self._program.layouts
        totals = "needed_bytes", "sent_bytes", "step_seconds"
        return {
            "devices": self.devices,
            "hardware": str(self.hardware),
            **{key: sum(group[key] for group in groups) for key in totals},
            "memory_bytes": [sum(memory.values())] * self.devices,
            "memory": memory,
            "capacity_bytes": capacity,
            "fits": sum(memory.values()) <= capacity,
            "whole": self._whole(),
            "block_rows": self._program.blocks and self._program.blocks.rows,
            "copied_bytes": self._program.copied_bytes,
            "axes": [
                {"length": n, "slabs": x.in_slabs, "imbalance": x.table.size / n}
                for n, x in sorted(layouts.items(), reverse=True)
            ],
            "groups": groups,
        }

    def _groups(self) -> list[dict[str, Any]]:
        """The costliest first. Modules whose names differ only in numbers are one group."""
        timed = (costs.seconds(x.block, x.devices, self.hardware) for x in self._programs)
        seconds = dict(chain(*timed))
        members = defaultdict(list)
        for op, times in self._operations:
            members[re.sub(r"(?<=[_.\[/])\d+\b", "*", _scope(op))].append((op, times))
        groups = []
        for name, ops in members.items():
            scopes = {_scope(op) for op, _ in ops}
            moved = _transfers(ops)
            own = Seconds(*np.sum([seconds.get(op, [0.0] * 5) for op, _ in ops], 0).tolist())
            groups.append(
                {
                    "name": name if len(scopes) > 1 else min(scopes),
                    "repeats": len(scopes),
                    "operations": len({op.equation for op, _ in ops}),
                    "needed_bytes": sum(x.needed for x in moved),
                    "sent_bytes": sum(x.sent for x in moved),
                    "step_seconds": sum(own),
                    "seconds": own._asdict(),
                }
            )
        return sorted(groups, key=lambda group: -group["step_seconds"])

    def _whole(self) -> list[dict[str, Any]]:
        found = [(op.equation, *x) for op, _ in self._program.block.walk() for x in op.unsplit]
        if self._obstacle:
            found = [(self._obstacle, sum(x.nbytes for x in self._program.body.inputs), *_OBSTACLE)]
        return [
            {"operation": e.name, "source": e.source, "bytes": size, "reason": reason, "fix": fix}
            | {"within": e.within}
            for e, size, reason, fix in sorted(found, key=lambda each: -each[1])
            if e
        ]

    def advice(self) -> dict[str, Any]:
        """What fewer devices would give, and how many are worth having. It plans for each count."""
        return deepcopy(self._advice)

    @cached_property
    def _advice(self) -> dict[str, Any]:
        counts = sorted({self.devices, *(2**n for n in range(self.devices.bit_length()))})
        plans = (
            self if n == self.devices else SplitPlan("", self._calls, n, self.hardware)
            for n in counts
        )
        summaries = [plan._summary for plan in plans]
        options = [
            {
                "devices": x["devices"],
                "memory_bytes": x["memory_bytes"][0],
                "fits": x["fits"],
                "step_seconds": x["step_seconds"],
                "speedup": summaries[0]["step_seconds"] / x["step_seconds"] if x["groups"] else 1.0,
            }
            for x in summaries
        ]
        best = fastest(options)
        return {"options": options, "recommended": best, "useful_devices": best and best["devices"]}

    def save_html(self, path: PathLike, *, title: str = "") -> None:
        """Writes one page, which needs no other file, with the costs and the advice."""
        page = self.page(title, self._summary, views.verdict(self._summary, self._advice))
        with writing(Path(path)) as file:
            file.write(page.encode())

    def page(self, title: str, summary: dict[str, Any], verdict: dict[str, str]) -> str:
        owners = {n: x.owners for n, x in self._program.layouts.items()}
        return views.page(title or self.name, summary, verdict, self._advice, owners)

    def __rich__(self) -> Any:
        return call_view(self.name, self._summary)

    def __str__(self) -> str:
        return as_text(self.__rich__())

    def _repr_html_(self) -> str:
        return as_html(self.__rich__())

    def __repr__(self) -> str:
        return f"<SplitPlan: {self.name}, devices={self.devices}>"


def _transfers(ops: Sequence[tuple[Operation, int]]) -> list[Transfer]:
    return [
        x._replace(needed=x.needed * n, sent=x.sent * n, times=n)
        for op, n in ops
        for x in op.transfers
    ]


def _scope(op: Operation) -> str:
    if not op.equation:
        return "arguments and results"
    return op.equation.scope or op.equation.function or "the function itself"
