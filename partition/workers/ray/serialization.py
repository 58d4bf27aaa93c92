"""Sends a job, with the user's own functions and data, to the cluster's processes."""

import pickle
import sys
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import numpy as np
import ray
from ray import cloudpickle
from ray.exceptions import GetTimeoutError

from partition.errors import ClusterError, UsageError

_FETCH_SECONDS = 600.0


def pack(value: Any) -> Any:
    """Arrays are not copied on the way, and the processes of one node share them."""
    buffers: list[pickle.PickleBuffer] = []
    with ExitStack() as stack:
        for module in _loaded_by_path():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            pickled = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        except (TypeError, pickle.PicklingError) as error:
            raise UsageError(
                f"the data, loss, optimiser or model cannot be sent to the cluster ({error}); have "
                "it open files and make locks when it is first used, or leave them out of its "
                "__getstate__"
            ) from error
    return ray.put((pickled, [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]))


def unpack(reference: Any) -> Any:
    """Not by Ray itself, which would hide an error, such as a missing file, in one of its own."""
    try:
        pickled, buffers = ray.get(reference, timeout=_FETCH_SECONDS)
        return pickle.loads(pickled, buffers=buffers)
    except GetTimeoutError as error:
        raise ClusterError(
            f"the node {ray.util.get_node_ip_address()} did not get the job from the driver's in "
            f"{_FETCH_SECONDS:g} s; let the nodes reach each other on all of Ray's ports"
        ) from error
    except ModuleNotFoundError as error:
        raise UsageError(
            f"the node {ray.util.get_node_ip_address()} cannot import {error.name!r}, which the "
            "data, loss, optimiser or model needs; install it on every node"
        ) from error


class Shared:
    """Arrives as the value, which is sent only once."""

    def __init__(self, value: Any) -> None:
        self._reference = pack(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return unpack, (self._reference,)


def _loaded_by_path() -> list[ModuleType]:
    """Modules that no other process could import by their names, such as a model's file."""
    sources = {
        name: module
        for name, module in sys.modules.copy().items()
        if isinstance(module, ModuleType) and str(vars(module).get("__file__")).endswith(".py")
    }
    tops = {name.partition(".")[0] for name in sources} - {"__main__"}
    missing = {t for t in tops if not any(finder.find_spec(t, None) for finder in sys.meta_path)}
    sent = cloudpickle.list_registry_pickle_by_value()
    return [
        module
        for name, module in sources.items()
        if name.partition(".")[0] in missing and module.__name__ == name and name not in sent
    ]
