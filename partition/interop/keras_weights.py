"""The orders in which Keras stores a layer's weights."""

import math

import numpy as np

from partition.dsl import BatchNorm, Conv, ConvTranspose, GroupNorm, LayerNorm, Local
from partition.errors import UsageError
from partition.ir.connectivity import Window
from partition.ir.dataflow import LayerNode

_NAMES = {"gamma": "scale", "beta": "bias", "moving_mean": "mean", "moving_variance": "var"}


def convert(
    node: LayerNode, stored: dict[str, np.ndarray], channels_first: bool
) -> dict[str, np.ndarray]:
    """One layer's arrays, by Keras's names, as ours."""
    arrays = {_NAMES.get(name, name): array for name, array in stored.items()}
    if isinstance(node.layer, LayerNorm) and node.weights["scale"] != node.shape:
        raise UsageError(
            "Keras normalises only the axes that its scale has, and pt.LayerNorm all of them; give "
            "per_site=True if Keras's had all axes, and otherwise write it as a pt.Custom layer"
        )
    if isinstance(node.layer, BatchNorm | GroupNorm):
        shape = node.weights["scale"]  # Keras leaves these out with scale=False or center=False
        arrays = {"scale": np.ones(shape, np.float32), "bias": np.zeros(shape, np.float32)} | arrays
    if arrays.keys() != node.weights.keys():
        raise UsageError(
            f"the file has the weights {sorted(stored)}, but the layer needs {sorted(node.weights)}"
        )
    if isinstance(node.layer, Local):
        arrays["kernel"] = _local_kernel(node, arrays["kernel"], channels_first)
        if channels_first and "bias" in arrays:  # Keras reshapes it, and does not transpose it
            arrays["bias"] = np.moveaxis(arrays["bias"].reshape(-1, *node.grid), 0, -1)
    elif isinstance(node.layer, ConvTranspose):  # Keras has the kernel of the opposite convolution
        arrays["kernel"] = np.flip(arrays["kernel"], tuple(range(len(node.grid)))).swapaxes(-1, -2)
    elif isinstance(node.layer, Conv) and arrays["kernel"].ndim == 2:  # a Dense on a grid
        arrays["kernel"] = np.expand_dims(arrays["kernel"], tuple(range(len(node.grid))))
    return arrays


def _local_kernel(node: LayerNode, stored: np.ndarray, channels_first: bool) -> np.ndarray:
    """The shape tells which of Keras's three implementations stored it."""
    window, shape = node.connectivity, node.weights["kernel"]
    assert isinstance(window, Window)
    sites, size, (channels, features) = node.sites, window.size, shape[-2:]
    grid = tuple(axis.inputs for axis in window.axes)
    taps = window.taps(np.arange(sites))
    patches, flat = (sites, size * channels, features), ((taps >= 0).sum() * channels * features,)
    dense = (*grid, channels, *node.shape)
    if channels_first:
        dense = (channels, *grid, features, *node.grid)

    kernel = np.zeros((sites, size, channels, features), np.float32)
    if stored.shape == patches:
        view = kernel.swapaxes(1, 2) if channels_first else kernel
        view[:] = stored.reshape(view.shape)
    elif stored.shape == dense:  # of every input by every output, with junk outside the windows
        if channels_first:
            pairs = stored.reshape(channels, math.prod(grid), features, sites).transpose(1, 3, 0, 2)
        else:
            pairs = stored.reshape(math.prod(grid), channels, sites, features).swapaxes(1, 2)
        site, tap = np.nonzero(taps >= 0)
        kernel[site, tap] = pairs[taps[site, tap], site]
    elif stored.shape == flat:  # by output and then by input, without the taps in the padding
        order = (3, 0, 2, 1) if channels_first else (0, 3, 1, 2)
        real = np.broadcast_to((taps >= 0)[:, :, None, None], kernel.shape)
        kernel.transpose(order)[real.transpose(order)] = stored
    else:
        raise UsageError(
            f"its kernel has shape {stored.shape}, but Keras stores such a layer as {patches}, "
            f"{dense} or ({flat[0]},); give the layer the arguments that it had in Keras"
        )
    return kernel.reshape(shape)
