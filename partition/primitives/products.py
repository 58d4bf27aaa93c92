"""Products through a table of connections: along a window or a graph, forwards or transposed."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from partition.ir.boxes import Boxes
from partition.ir.connectivity import Edges, SameSite, Window
from partition.ir.feature_groups import repeat, units_of_a_site
from partition.ir.hubs import units_of
from partition.ir.layouts import Layout, Value
from partition.ir.links import Link
from partition.ir.lowering import Lowering
from partition.ir.nodes import Node, Param
from partition.ir.operations import Compute, Inner, Target
from partition.ir.parts import Parts, lone
from partition.ir.placement import Choice, Placement, Split, Work
from partition.ir.primitive import Primitive
from partition.ir.tables import Recipe, Tables
from partition.kernels.cuda.schedule import window_ends
from partition.kernels.protocol import ProductSizes, Workspace
from partition.primitives.affine import Affine
from partition.primitives.deferred import Array, Context, OnnxContext, jnp, kernels, lax

_SHORT_VALUES, _LONG_VALUES = 256, 1 << 15  # of a window and of its input, for one example


class _Tabled(Affine):
    """Its "kernel" has an array for each connection, or for each tap one that all sites share."""

    @property
    def shares_kernel(self) -> bool:
        return self.params["kernel"].per == "layer"

    def _link(self, compute: Compute) -> tuple[str, Link]:
        """The one through whose table it multiplies, with its key."""
        return ("inner", compute.inner.link) if self.writes else ("0", compute.links[0])  # type: ignore[return-value]

    def _sizes(self, compute: Compute, batch: int) -> ProductSizes:
        place, link = compute.place, self._link(compute)[1]
        features = self.source.features, self.features // place.groups
        on_graph, sites = isinstance(link.connectivity, Edges), link.readers.size
        connections = place.connections.size if on_graph else sites * int(link.selective.size)
        channels, outputs = features[:: -1 if self.writes else 1]
        sizes = sites, link.buffer_size, connections, channels, outputs
        examples = compute.result.examples(batch)
        return ProductSizes(*sizes, examples, on_graph, self.shares_kernel, link.batch_first)

    def _boxes(self, compute: Compute, target: Target) -> Boxes | None:
        """If it is to be XLA's convolution."""
        if not self.shares_kernel or compute.place.split is Split.FEATURES:
            return None
        boxes = Boxes(self._link(compute)[1])
        sizes = self._sizes(compute, target.batch)
        return boxes if target.costs.convolves(sizes, len(self.grid), boxes.spare) else None

    def tables(self, compute: Compute, target: Target, usual: Tables) -> Tables:
        (key, _), sizes = self._link(compute), self._sizes(compute, target.batch)
        own = usual["links"][key]
        if boxes := self._boxes(compute, target):
            usual["links"][key] = boxes.tables()
        elif schedules := target.costs.schedules(sizes):
            ends = (
                (own["graph"]["targets"], own["graph"]["sources"]) if self.edges else (own["taps"],)
            )
            own["schedules"] = {
                name: Recipe((size,), _schedule, (order, ends, sizes.sites, sizes.inputs))
                for name, (size, order) in schedules.items()
            }
        return usual

    def workspace(self, compute: Compute, target: Target) -> Workspace:
        sizes = self._sizes(compute, target.batch)
        if not (boxes := self._boxes(compute, target)):
            return target.costs.workspace(sizes)
        box = boxes.geometry
        values = math.prod(box.inputs) * sizes.channels + math.prod(box.outputs) * sizes.features
        return Workspace(values * sizes.batch, spare=boxes.spare)

    def _table(self, c: Context) -> tuple[Any, Any]:
        """With the geometry of its boxes, if it has any."""
        tables = c.tables["links"][self._link(c.compute)[0]]
        if boxes := self._boxes(c.compute, c.target):
            return (tables.get("into_box"), tables.get("out_of_box")), boxes.geometry
        return kernels.table_of(tables), None


def _schedule(order: Any, ends: tuple[Recipe, ...], sites: int, inputs: int, device: int) -> Any:
    made = [each.make(device) for each in ends]
    return order(*(made if len(made) > 1 else window_ends(made[0])), sites, inputs)


class Product(_Tabled):
    """y[s, f] = activation(bias[s, f] + Σ over connections e and c of kernel[e, c, f] x[e, c])"""

    halo_apart = True

    def __init__(
        self, x: Node, reads: Window | Edges, params: Mapping[str, Param], activation: Any
    ) -> None:
        super().__init__((*reads.grid, params["kernel"].shape[-1]), x, reads, params, activation)

    def splits(self, whole: bool, tied: bool) -> tuple[Split, ...]:
        finer = (Split.FEATURES, Split.CONNECTIONS) if self.edges else (Split.FEATURES,)
        return Split.OUTPUTS, *finer * (self.index.plain and not tied), Split.BATCH

    def divide(self, choice: Choice, homes: Parts, above: Parts | None) -> Work:
        reads: Any = self.connectivity
        if choice.split is Split.CONNECTIONS and choice.work:
            units, reads, targets, _ = units_of(reads, choice.work)
            return Work(units, [reads], adds_to=targets)
        units = choice.work or homes.rows(self.index)
        groups = len(units.owners) // self.sites
        return Work(units, [repeat(reads, self.sites, groups)], groups, batch_first=self._is_long)

    @property
    def _is_long(self) -> bool:
        """Whether it runs along a long input, such as a genome. Laying that out anew would take
        longer than the arithmetic, and a short stretch of it serves many sites."""
        window, source = self.connectivity, self.source
        if isinstance(source, Primitive) or not isinstance(window, Window):
            return False
        axis, *others = window.axes
        short = not (others or axis.wraps) and axis.extent * source.features <= _SHORT_VALUES
        return short and math.prod(source.shape) >= _LONG_VALUES

    def inner(self, place: Placement, result: Value, lowering: Lowering) -> Inner:
        if place.split is not Split.FEATURES:
            return super().inner(place, result, lowering)
        shape = len(place.work.owners), self.features // place.groups
        units = Node(self.name, shape, batched=self.batched, loop=self.loop)
        link = Link(units_of_a_site(self.sites, place.groups), units, place.work, place.parts)
        move = lowering.fetch(link, x := Value.of(units, Layout(place.work), True), "inner")
        return Inner((move,), link, move.result) if move else Inner((), link, x)

    def rectifies(self, place: Placement) -> bool:
        return self.activation == "relu" and place.split in (Split.OUTPUTS, Split.BATCH)

    def run(self, c: Context, *operands: Any) -> Array:
        (x,), place, kernel, inner = operands, c.place, c.weights["kernel"], c.compute.inner
        bias = c.weights.get("bias", jnp.float32(0))
        kernel = kernel.reshape(-1, *kernel.shape[-2:]) if self.shares_kernel else kernel
        (table, boxes), batch_first = self._table(c), c.compute.links[0].batch_first
        alike = bias.ndim < 2 and not (boxes or c.padded)
        bias = jnp.broadcast_to(bias, (1 if alike else place.parts.size, self.features))
        if batch_first and (boxes or c.backend.card):  # once, and not for each product
            x, batch_first = kernels.transpose(c.backend, x.astype(jnp.float32)), False
        product: Any = partial(kernels.local_product, boxes=boxes)
        product = kernels.narrow_product if c.narrow else product
        product = partial(product, c.backend, table, x, batch_first=batch_first)
        if not (c.narrow or inner.link):
            if not self.rectifies(place):
                return c.activate(self.activation, product(kernel, bias))
            # Padding reads nothing, so without a bias it is zero, and the ReLU stops its gradient.
            return product(kernel, c.clear_padding(bias[:, :, None])[:, :, 0], rectify=True)

        if self.shares_kernel:
            by_group = jnp.moveaxis(kernel.reshape(*kernel.shape[:2], place.groups, -1), 2, 0)
            kernel = kernels.take(by_group, c.groups)
        y = product(kernel, jnp.zeros((place.work.size, kernel.shape[-1]), bias.dtype))
        if place.adds_to:  # the units' results go to their sites
            y = c.to_owners(y)
        elif inner.buffer:
            y = lax.collapse(kernels.take(c.move(y), c.tables["links"]["inner"]["taps"]), 1, 3)
        return c.activate(self.activation, c.scaled(y) + bias[:, :, None])

    def export_product(self, c: OnnxContext, x: str) -> str:
        b, reads, kernel = c.b, self.connectivity, c.weights["kernel"]
        if isinstance(reads, Edges):
            return c.at_targets(c.times_each(b("Gather", x, reads.columns, axis=1), kernel))
        assert isinstance(reads, Window)
        if self.shares_kernel and not any(axis.wraps for axis in reads.axes):
            return c.convolve("Conv", x, np.moveaxis(kernel, (-1, -2), (0, 1)), reads)
        rows = reads.size * self.source.features
        patches = b.reshape(c.patches(x, reads), self.sites, rows)
        if self.shares_kernel:
            return b("MatMul", patches, kernel.reshape(rows, self.features))
        return c.times_each(patches, kernel.reshape(self.sites, rows, self.features))


class TransposedProduct(_Tabled):
    """Each site of x adds to a window of the result: the transpose of a `Product`.

    A kernel for each connection is `(out, in)`. A shared one is as in Flax: `(*window, in, out)`,
    with its taps in reverse.
    """

    writes: Window

    def __init__(
        self, x: Node, window: Window, features: int, params: Mapping[str, Param], activation: Any
    ) -> None:
        shape = (*(axis.inputs for axis in window.axes), features)
        super().__init__(shape, x, SameSite(), params, activation)
        self.writes = window

    def splits(self, whole: bool, tied: bool) -> tuple[Split, ...]:
        return Split.INPUTS, Split.BATCH

    def divide(self, choice: Choice, homes: Parts, above: Parts | None) -> Work:
        units = lone(self.source.sites) if choice.split is Split.BATCH else choice.work or above
        if not units:  # each site of a whole input goes to the owner of the output at its place
            sizes = zip(self.source.grid, self.grid, strict=True)
            nearest = np.ix_(*((2 * np.arange(n) + 1) * out // (2 * n) for n, out in sizes))
            units = Parts(
                homes.rows(self.index).owners.reshape(self.grid)[nearest], len(homes.counts)
            )
        return Work(units, [SameSite()], adds_to=self.writes)

    def _kernel(self, kernel: Any) -> Any:
        """As `[..., tap, out, in]`."""
        if not self.shares_kernel:
            return kernel
        return kernel.reshape(-1, *kernel.shape[-2:])[::-1].swapaxes(1, 2)

    def run(self, c: Context, *operands: Array) -> Array:
        (x,), backend, (table, boxes), sums = (
            operands,
            c.backend,
            self._table(c),
            c.compute.inner.buffer,
        )
        assert sums
        if c.narrow:  # which the portable kernel widens a block at a time
            backend, table, x = backend.portable, c.tables["links"]["inner"]["taps"], c.scaled(x)
        kernel = self._kernel(c.weights["kernel"])
        y = c.move(kernels.transposed_product(backend, table, x, kernel, sums.rows, boxes))
        if "bias" in self.params:
            y += c.weights["bias"].reshape(-1, self.features, 1)
        return c.activate(self.activation, y)

    def export_product(self, c: OnnxContext, x: str) -> str:
        b, window, kernel = c.b, self.writes, self._kernel(c.weights["kernel"])
        plain = not any(axis.wraps or min(axis.pads) < 0 for axis in window.axes)
        if self.shares_kernel and plain:
            kernel = kernel.transpose(2, 1, 0).reshape(-1, self.features, *window.shape)
            return c.convolve("ConvTranspose", x, kernel, window)
        taps = c.taps(window).ravel()
        kernel = kernel.reshape(-1, window.size * self.features, self.source.features)
        shares = b("MatMul", kernel, b("Transpose", x, perm=[1, 2, 0]))
        shares = b.reshape(b("Transpose", shares, perm=[2, 0, 1]), len(taps), self.features)
        sums = c.collect(shares, taps % (self.sites + 1), np.zeros(self.sites + 1))
        return b("Slice", sums, [0], [self.sites], [1])  # the last row has taken the padding
