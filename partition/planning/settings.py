"""What a plan is made for, besides its model."""

import reprlib
from typing import Any, NamedTuple

from partition.dsl.models import Model
from partition.errors import UsageError, check_name, whole_number
from partition.hardware.presets import Hardware, as_hardware
from partition.ir.connectivity import MOST_SITES
from partition.ir.layouts import DTYPE_BYTES

MOST_DEVICES = 65_536
MOST_SITES_IN_ALL = 1_000_000_000


class Settings(NamedTuple):
    devices: int
    batch_size: int
    hardware: Hardware
    dtype: str

    @classmethod
    def checked(
        cls, model: Model, devices: Any, batch_size: Any, hardware: Any, dtype: Any
    ) -> "Settings":
        """The model's sizes are checked too, before anything is allocated for it."""
        if not isinstance(model, Model):
            raise UsageError(
                f"model is {reprlib.repr(model)}; build one with pt.sequential or pt.Model, or "
                "give the first result of pt.from_keras"
            )
        nodes = model.dataflow.nodes.values()
        for node in nodes:
            whole_number(f"the number of sites in {node.name!r}", node.sites, most=MOST_SITES)
        sites = sum(node.homes for node in nodes)
        whole_number("the number of sites in all layers", sites, most=MOST_SITES_IN_ALL)
        check_name("dtype", dtype, DTYPE_BYTES)
        if model.dataflow.code and dtype != "float32":
            raise UsageError(
                f"dtype is {dtype!r}, but a model from pt.trace computes in the types that its "
                "function does; leave dtype out, and convert within the function"
            )
        devices = whole_number("devices", devices, most=MOST_DEVICES)
        return cls(devices, whole_number("batch_size", batch_size), as_hardware(hardware), dtype)

    def written(self) -> dict[str, Any]:
        return self._asdict() | {"hardware": str(self.hardware)}
