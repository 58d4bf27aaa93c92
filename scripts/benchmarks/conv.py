"""Times shared convolutions on one CPU device, beside PyTorch with oneDNN.

    python scripts/benchmarks/conv.py [unet large deep batched c1 c3]

Each is a whole Adam step: of the zoo's U-Net on one image of 512×512, or of a few layers. PyTorch
runs with its channels last and first, with and without `torch.compile`, and the fastest counts.
The losses of the first three steps are checked against each other.
"""

import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
import torch
from flax import nnx
from partition.models import unet
from timing import Step, in_turns, meets, seconds, tune_allocator
from torch.nn import functional

import partition as pt


def stack(shape: tuple[int, ...], features: int, window: int, depth: int) -> pt.Model:
    return pt.sequential(shape, *[pt.Conv(features, window, activation="relu")] * depth)


# With their batch sizes. The last two are DeepFace's.
MODELS = {
    "unet": (unet.build(512), 1),
    "large": (stack((256, 256, 32), 32, 3, 3), 1),
    "deep": (stack((32, 32, 256), 256, 3, 3), 2),
    "batched": (stack((64, 64, 64), 64, 3, 3), 8),
    "c1": (stack((152, 152, 3), 32, 11, 1), 32),
    "c3": (stack((71, 71, 32), 16, 9, 1), 32),
}


def in_torch(layer: Any, w: dict[str, Any], *x: Any) -> Any:
    match layer:
        case pt.Conv():
            y = functional.conv2d(x[0], w["kernel"], w.get("bias"), padding="same")
            return y.relu_() if layer.activation else y
        case pt.Linear():
            return functional.conv2d(x[0], w["kernel"], w["bias"])
        case pt.ConvTranspose():
            return functional.conv_transpose2d(x[0], w["kernel"], w["bias"], stride=2)
        case pt.GroupNorm():
            return functional.group_norm(x[0], layer.num_groups, w["scale"], w["bias"], 1e-6)
        case pt.MaxPool():
            return functional.max_pool2d(x[0], 2)
        case pt.Activation():
            return x[0].relu_()
    return torch.cat(x, 1)


def torch_step(net: pt.Network, x: np.ndarray, y: np.ndarray, order: Any, wrap: Any) -> Step:
    def tensor(name: str, w: np.ndarray) -> Any:
        if w.ndim > 1:
            transposed = isinstance(flow.nodes[name].layer, pt.ConvTranspose)  # type: ignore[attr-defined]
            w = w.reshape((1,) * (4 - w.ndim) + w.shape)
            w = w[::-1, ::-1].transpose(2, 3, 0, 1) if transposed else w.transpose(3, 2, 0, 1)
            return torch.tensor(w.copy()).contiguous(memory_format=order).requires_grad_()
        return torch.tensor(w, requires_grad=True)

    flow = net.plan.dataflow
    weights = {n: {k: tensor(n, w) for k, w in own.items()} for n, own in net.get_weights().items()}
    layers = [(node.name, node.layer, node.inputs) for node in flow.layers]
    given, wanted = (
        torch.tensor(a).permute(0, 3, 1, 2).contiguous(memory_format=order) for a in (x, y)
    )
    adam = torch.optim.Adam([w for own in weights.values() for w in own.values()], 1e-4, fused=True)

    @wrap
    def loss(values: dict[str, Any]) -> Any:
        for name, layer, inputs in layers:
            values[name] = in_torch(layer, weights.get(name, {}), *(values[k] for k in inputs))
        return functional.mse_loss(values[name], wanted)

    def step() -> float:
        adam.zero_grad()
        (found := loss({flow.inputs[0].name: given})).backward()
        adam.step()
        return found.item()

    return step


def our_step(net: pt.Network, x: np.ndarray, y: np.ndarray) -> Step:
    structure, weights, tables = nnx.split(net, nnx.Param, ...)  # type: ignore[misc]
    adam, fixed = optax.adam(1e-4), jax.device_put((tables, x, y))

    @jax.jit(donate_argnums=(0, 1))
    def run(weights: Any, state: Any, tables: Any, x: Any, y: Any) -> Any:
        def loss(weights: Any) -> Any:
            return ((nnx.merge(structure, weights, tables)(x) - y) ** 2).mean()

        found, gradient = jax.value_and_grad(loss)(weights)
        updates, state = adam.update(gradient, state)
        return optax.apply_updates(weights, updates), state, found

    held = [weights, adam.init(weights)]

    def step() -> float:
        *held[:], found = jax.block_until_ready(run(*held, *fixed))
        return float(found)

    return step


def compare(name: str) -> float:
    (model, batch), rng = MODELS[name], np.random.default_rng(0)
    net = pt.Network(pt.plan(model, 1, batch), rngs=nnx.Rngs(0))
    shapes: Any = model.dataflow.inputs[0].shape, model.output_shape
    x, y = (rng.standard_normal((batch, *shape), np.float32) for shape in shapes)
    orders = {"channels last": torch.channels_last, "channels first": torch.contiguous_format}
    wraps: dict[str, Callable[..., Any]] = {"eager": lambda f: f, "compiled": torch.compile}
    torch.compiler.reset()
    forms = {
        f"{order}, {how}": torch_step(net, x, y, orders[order], wraps[how])
        for order in orders
        for how in wraps
    }
    step = our_step(net, x, y)
    losses = [step() for _ in range(3)]
    for form, peer in forms.items():
        np.testing.assert_allclose(losses, [peer() for _ in losses], 1e-3, err_msg=form)
    first = {form: seconds(peer) for form, peer in forms.items()}
    ours, theirs = in_turns([step, forms[best := min(first, key=first.__getitem__)]])
    print(f"{name}: {ours * 1e3:.0f} ms against {theirs * 1e3:.0f} ({best}), {theirs / ours:.2f}")
    return theirs / ours


if __name__ == "__main__":
    tune_allocator()
    if unknown := {*sys.argv[1:]} - {*MODELS}:
        sys.exit(f"cannot time {sorted(unknown)}; choose from {[*MODELS]}")
    ratios = {name: compare(name) for name in sys.argv[1:] or MODELS}
    sys.exit("unet" in ratios and not meets("the U-Net, times PyTorch", ratios["unet"], 1))
