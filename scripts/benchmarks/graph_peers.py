"""The networks of on_graphs.py in PyTorch, each in the forms that could be its fastest.

A form takes our weights and arrays, and gives a step: the output, and the gradients by our names.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from timing import Step
from torch import nn
from torch_geometric.nn import GATConv, GCNConv, MessagePassing

Forms = dict[str, Step]


def peak_bytes(step: Step) -> int:
    """The most that a step has allocated at once, its results included."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    return np.cumsum([x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())]).max()


def csr(matrix: Any, index: type = np.int32) -> Any:
    parts = matrix.indptr.astype(index), matrix.indices.astype(index), matrix.data.astype("f4")
    return torch.sparse_csr_tensor(*map(torch.from_numpy, parts), matrix.shape)


def leaves(weights: Any) -> dict[str, dict[str, Any]]:
    return {
        layer: {name: torch.tensor(w, requires_grad=True) for name, w in own.items()}
        for layer, own in weights.items()
    }


def stepped(forward: Callable[[], Any], w: Any, dy: np.ndarray) -> Step:
    def step() -> Any:
        y = forward()
        found = iter(torch.autograd.grad(y, [x for own in w.values() for x in own.values()], back))
        return y.detach()[None], {layer: {k: next(found) for k in own} for layer, own in w.items()}

    back = torch.from_numpy(dy[0])
    return step


class Fixed(torch.autograd.Function):
    """A product with a matrix whose transpose was made beforehand."""

    @staticmethod
    def forward(context: Any, x: Any, matrix: Any, transposed: Any) -> Any:
        context.transposed = transposed
        return matrix @ x

    @staticmethod
    def backward(context: Any, dy: Any) -> Any:
        return context.transposed @ dy.contiguous(), None, None


def gcn(matrix: Any, weights: Any, x: np.ndarray, dy: np.ndarray) -> Forms:
    w, wide, both = leaves(weights), csr(matrix, np.int64), (csr(matrix), csr(matrix.T.tocsr()))

    def form(product: Callable[[Any], Any]) -> Step:
        def forward() -> Any:
            y = torch.from_numpy(x[0])
            for n, own in enumerate(w.values(), 1):
                y = product(y @ own["kernel"])
                y = y.relu_() if n < len(w) else y
            return y

        return stepped(forward, w, dy)

    def layered(graph: Any, values: Any) -> Step:
        convs = [GCNConv(*own["kernel"].shape, normalize=False, bias=False) for own in w.values()]

        def forward() -> Any:
            y = given
            for n, (conv, own) in enumerate(zip(convs, w.values(), strict=True), 1):
                y = conv.propagate(graph, x=y @ own["kernel"], edge_weight=values)
                y = y.relu() if n < len(w) else y
            return y

        return stepped(torch.compile(forward), w, dy)

    given, entries = torch.from_numpy(x[0]), matrix.tocoo()
    edges = torch.from_numpy(np.stack([entries.col, entries.row]).astype(np.int64))
    return {
        "GCNConv, compiled": layered(edges, torch.from_numpy(entries.data.astype("f4"))),
        "CSR": form(lambda y: wide @ y),
        "CSR, summed": form(lambda y: torch.sparse.mm(wide, y, "sum")),
        "CSR, with its transpose": form(lambda y: Fixed.apply(y, *both)),
    }


def gat(matrix: Any, weights: Any, x: np.ndarray, dy: np.ndarray) -> Forms:
    """Our kernels of scores must be zero between heads, as they are in `GATConv`."""
    edges, layers = torch.from_numpy(np.stack(matrix.nonzero()[::-1]).astype(np.int64)), {}
    for name in ("hidden", "logits"):
        kernel, heads = weights[name]["kernel"], weights[f"{name}_source"]["kernel"].shape[1]
        sizes = len(kernel), kernel.shape[1] // heads, heads
        layers[name] = conv = GATConv(*sizes, negative_slope=0.01, add_self_loops=False, bias=False)
        conv.lin.weight.data = torch.tensor(kernel.T.copy())
        for end, own in {"source": conv.att_src, "target": conv.att_dst}.items():
            own.data = torch.tensor(weights[f"{name}_{end}"]["kernel"].sum(1)).view(own.shape)
    w = {name: dict(conv.named_parameters()) for name, conv in layers.items()}

    def forward() -> Any:
        hidden = layers["hidden"](torch.from_numpy(x[0]), edges)
        return layers["logits"](nn.functional.elu(hidden), edges)

    def form(inner: Step) -> Step:
        def step() -> Any:
            y, gradients = inner()
            return y, {name: {"kernel": own["lin.weight"].T} for name, own in gradients.items()}

        return step

    forms = {"GATConv": forward, "GATConv, compiled": torch.compile(forward)}
    return {name: form(stepped(each, w, dy)) for name, each in forms.items()}


class Block(MessagePassing):
    """If `early`, the first matrix is applied at the sites, as in our zoo."""

    def __init__(self, w: Any, early: bool) -> None:
        super().__init__(aggr="add")
        self.w, self.early = w, early

    def linear(self, name: str, x: Any) -> Any:
        own = self.w[f"block_{name}"]
        return nn.functional.linear(x, own["kernel"].T, own.get("bias"))

    def finish(self, name: str, y: Any) -> Any:
        y = self.linear(f"{name}_3", self.linear(f"{name}_2", y.relu_()).relu_())
        norm = self.w[f"block_{name}_norm"]
        return nn.functional.layer_norm(y, y.shape[1:], norm["scale"], norm["bias"], 1e-6)

    def edge_update(self, a_j: Any, b_i: Any, e: Any) -> Any:
        if self.early:
            return self.finish("edge", self.linear("edge_1", e).add_(a_j).add_(b_i))
        kernels = [self.w[f"block_{name}"]["kernel"] for name in ("edge_1", "source", "target")]
        bias = self.w["block_edge_1"]["bias"]
        return self.finish("edge", bias.addmm(torch.cat([e, a_j, b_i], 1), torch.cat(kernels)))

    def message(self, messages: Any) -> Any:
        return messages

    def forward(self, x: Any, e: Any, edges: Any) -> Any:
        a, b = (self.linear(end, x) if self.early else x for end in ("source", "target"))
        messages = self.edge_updater(edges, a=a, b=b, e=e)
        sums = self.propagate(edges, messages=messages, size=(len(x), len(x)))
        return x + self.finish("site", self.linear("site_1", torch.cat([x, sums], 1))), e + messages


def block(matrix: Any, weights: Any, inputs: Any, dy: Any) -> Forms:
    edges, w = torch.from_numpy(np.stack(matrix.nonzero()[::-1]).astype(np.int64)), leaves(weights)
    given = {name: torch.from_numpy(inputs[name][0]).requires_grad_() for name in ("x", "e")}
    wanted = [*(x for own in w.values() for x in own.values()), *given.values()]
    back = [torch.from_numpy(dy[name][0]) for name in given]

    def form(module: Any) -> Step:
        def step() -> Any:
            results = module(*given.values(), edges)
            found = iter(torch.autograd.grad(results, wanted, back))
            y = {name: each.detach()[None] for name, each in zip(given, results, strict=True)}
            return y, {layer: {k: next(found) for k in own} for layer, own in w.items()}

        return step

    modules = {"joined rows": Block(w, False), "at the sites": Block(w, True)}
    compiled = {f"{name}, compiled": torch.compile(x) for name, x in modules.items()}
    return {name: form(x) for name, x in (modules | compiled).items()}


class Synapses(torch.autograd.Function):
    """A product with a CSR matrix whose values are trained."""

    @staticmethod
    def forward(context: Any, x: Any, values: Any, matrix: Any, transposed: Any) -> Any:
        context.kept = x, matrix, transposed
        return matrix @ x

    @staticmethod
    def backward(context: Any, dy: Any) -> Any:
        (x, matrix, transposed), dy = context.kept, dy.contiguous()
        dw = torch.sparse.sampled_addmm(matrix, dy, x.T, beta=0).values()
        return transposed @ dy, dw, None, None


def fly(matrix: Any, pair: np.ndarray, weights: Any, x: np.ndarray, dy: np.ndarray) -> Forms:
    w, counts = leaves(weights), torch.from_numpy(matrix.data.astype("f4"))
    target, source = (torch.from_numpy(end.astype(np.int64)) for end in matrix.nonzero())
    order = torch.from_numpy(np.argsort(matrix.indices, kind="stable"))
    there, back = csr(matrix), csr(matrix.T.tocsr())

    def by_csr(values: Any) -> Callable[[Any], Any]:
        there.values().copy_(values.detach()), back.values().copy_(values.detach()[order])
        return lambda v: Synapses.apply(v, values, there, back)

    def by_scatter(values: Any) -> Callable[[Any], Any]:
        def product(v: Any) -> Any:
            sent = v.T.index_select(1, source) * values
            return torch.zeros(v.shape[::-1]).scatter_add_(1, target.expand_as(sent), sent).T

        return product

    def form(synapses: Callable[[Any], Any]) -> Step:
        def forward() -> Any:
            strengths = w["strength"]["value"][:, 0].index_select(0, torch.from_numpy(pair))
            product, v, found = synapses(strengths * counts), 0 * drives[0], []
            for drive in drives:
                found.append(v := v + 0.4 * (product(v.relu()) + drive - v))
            return torch.stack(found)

        def step() -> Any:
            y, gradients = inner()
            return y[0].permute(2, 0, 1)[..., None], gradients

        inner = stepped(forward, w, np.moveaxis(dy[..., 0], 0, 2).copy()[None])
        return step

    drives = torch.from_numpy(np.moveaxis(x[..., 0], 0, 2).copy())
    return {"CSR, by hand": form(by_csr), "gather and scatter_add_": form(by_scatter)}
