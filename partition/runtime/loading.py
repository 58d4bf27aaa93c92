"""Opens a saved network, with its kernels in float32 or in a narrower type."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import jax
import numpy as np

from partition.dsl.models import Model, with_outputs
from partition.errors import UsageError, check_name
from partition.formats import PathLike, local_path
from partition.kernels.protocol import NARROW
from partition.planning.planner import partition
from partition.planning.settings import Settings
from partition.runtime.mesh.devices import hardware_here
from partition.runtime.network import Network, without_weights
from partition.runtime.weights.narrow import SCALE, Narrow, Reader, reader
from partition.storage import SavedNetwork


class NarrowNetwork(Network):
    """Its weights are given and taken in float32, as any network's."""

    def weights(self, name: str) -> dict[str, jax.Array]:
        check_name("weights: layers with weights", name, self.program.layouts)
        return jax.tree.map(jax.numpy.asarray, self._get_layer(name))

    def as_weights(self, state: Mapping[str, Any]) -> Any:
        raise UsageError(
            f"as_weights: a network that was loaded with dtype={self.program.stored!r} is for "
            "inference; use get_weights(), or load it with dtype='float32'"
        )

    def _narrow(self, layer: str) -> Narrow | None:
        layout: Any = self.program.layouts[layer].get("kernel")
        return layout if isinstance(layout, Narrow) else None

    def _set_kernel(self, layout: Narrow, read: Reader) -> None:
        for name, leaf in layout.scatter(self.program.mesh, read).items():
            self.layers[layout.layer][name].set_value(leaf)

    def _set_layer(self, layer: str, arrays: Mapping[str, np.ndarray]) -> None:
        rest = dict(arrays)
        if (layout := self._narrow(layer)) and "kernel" in rest:
            self._set_kernel(layout, reader(np.asarray(rest.pop("kernel"), np.float32)))
        super()._set_layer(layer, rest)

    def _get_layer(self, layer: str) -> dict[str, np.ndarray]:
        leaves = {name: variable.get_value() for name, variable in self.layers[layer].items()}
        return {
            name: layout.gather(leaves if isinstance(layout, Narrow) else leaves[name])
            for name, layout in dict[str, Any](self.program.layouts[layer]).items()
            if name != SCALE
        }


def load(
    path: PathLike,
    devices: int = 1,
    *,
    outputs: str | Sequence[str] | None = None,
    model: Model | None = None,
    kernel: str = "auto",
    dtype: str = "float32",
) -> Network:
    """Opens what `Network.save` wrote, or a run folder, in inference mode on any devices.

    `outputs` names a layer whose result the network gives, or a list of them for a dict; only the
    layers that those need are loaded. Loading runs no code: pass `model` if it holds functions of
    your own. With `dtype` "bfloat16" or "int8", kernels are held in that type, for inference.
    """
    check_name("dtype", dtype, ("float32", *NARROW))
    with closing(SavedNetwork(local_path(path), model)) as saved:
        wanted = saved.model if outputs is None else with_outputs(saved.model, outputs)
        settings = Settings.checked(wanted, devices, saved.batch_size, hardware_here(), "float32")
        plan = partition(wanted, settings, None, saved.owners(settings.devices))
        kind: Any = partial(NarrowNetwork, _stored=dtype) if dtype in NARROW else Network
        network = without_weights(plan, None, kernel, kind)
        for layer in network.layers:
            streamed = []
            if isinstance(network, NarrowNetwork) and (layout := network._narrow(layer)):
                network._set_kernel(layout, partial(saved.rows, layer, "kernel"))
                streamed.append("kernel")
            network.set_weights({layer: saved.weights(layer, streamed)})
    network.eval()
    return network
