"""What one device holds during a training step. Parts are padded to one size, so all hold alike.

It follows the backward pass layer by layer, and takes the largest sum of the values that are kept
for earlier layers, those in use, and the gradients that are not yet applied.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from partition.hardware.chips import CHIPS, Chip, padded
from partition.hardware.presets import Hardware, platform_of
from partition.ir.dataflow import Dataflow
from partition.ir.layouts import FLOAT_BYTES, Value
from partition.ir.links import Route
from partition.ir.moves import Move, Scatter
from partition.ir.operations import Compute, Target
from partition.ir.placement import Placement, Split
from partition.ir.steps import Step
from partition.ir.tables import each_recipe, recipes
from partition.kernels.costs import costs_on


class Memory(NamedTuple):
    """In bytes."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    tables: int


def weight_bytes(place: Placement, trained: bool = False) -> int:
    """Of a primitive on one device, with padding: all weights, or only the `trained` ones."""
    held = 0
    for name, shape in place.node.weights.items():
        if not (trained and name in place.node.running):
            size, parts = math.prod(shape), place.parts_of(name)
            held += size * parts.size // max(len(parts.owners), 1) if parts else size
    return held * FLOAT_BYTES


def untouched_bytes(place: Placement, batch: int) -> int:
    """Of one device's weights: the rows of a kernel that a sparse batch does not read."""
    if not place.source.sparse:
        return 0
    rows = max(place.source.shape[0] - batch * place.source.features, 0)
    return rows * place.node.sites // place.devices * FLOAT_BYTES


def input_bytes(step: Step, batch: int) -> int:
    return sum(x.size(batch) for x in step.inputs.values()) * FLOAT_BYTES


def memory(
    flow: Dataflow,
    step: Step,
    batch: int,
    hardware: Hardware,
    slots: float = 1,
    frozen: Collection[str] = (),
    in_step: bool = True,
    kernel: str = "auto",
) -> Memory:
    """At a step's fullest, with `slots` values of optimiser state for each weight not `frozen`.

    A replica `in_step` applies each gradient soon after it is made. Any other holds them all.
    A GPU's compiler also holds, all through the step, those that are made in several blocks.
    """
    target = Target(costs_on(platform_of(hardware), kernel), batch)
    chip = CHIPS[platform_of(hardware)]
    size, computes = _Sizes(chip, batch), step.computes
    trained = {
        n: weight_bytes(op.place, True) * (op.node.scope not in frozen)
        for n, op in computes.items()
    }
    state = int(slots * sum(trained.values()))
    trained = {n: max(x - untouched_bytes(computes[n].place, batch), 0) for n, x in trained.items()}
    kept = _held(step, size)
    spaces = {name: op.node.workspace(op, target) for name, op in computes.items()}
    # A kernel that is used again has two gradients: the newest, and the sum of those before.
    uses = {n: 1 + bool(n in flow.tied or op.node.loop) for n, op in computes.items()}
    held = sum(trained[name] * uses[name] for name in trained if spaces[name].looped)
    peak = held + kept[-1] + _outputs(step, size)
    gradients = made = largest = 0
    for name, before in zip(reversed(computes), reversed(kept), strict=True):
        own = 0 if spaces[name].looped else trained[name]
        # A tied kernel is also copied for its update.
        made, largest = made + own * uses[name], max(largest, own * (2 * uses[name] - 1))
        gradients = held + (min(made, largest) if in_step else made)
        passing = _passing(step, name, size) + spaces[name].values * FLOAT_BYTES
        peak = max(peak, gradients + before + passing)
    tables = {*each_recipe(recipes(step, target))}
    if flow.code:
        devices, gradients = next(iter(computes.values())).place.devices, sum(trained.values())
        used = flow.code.plan(devices, batch, hardware).summary()["memory"]
        peak = gradients + used["temporary"] + used["tables"] + 2 * _outputs(step, size)
    return Memory(
        weights=sum(weight_bytes(op.place) for op in computes.values()),
        gradients=gradients,
        optimizer=state,
        activations=peak - gradients + input_bytes(step, batch),
        tables=sum(chip.values(*x.shape) * np.dtype(x.dtype).itemsize for x in tables),
    )


class _Sizes(NamedTuple):
    chip: Chip
    batch: int

    def of(self, value: Value) -> int:
        """With the padding of tiles. The compiler does not pad an axis of size 1."""
        features, (down, across) = value.node.features, self.chip.tile
        features = features if features == 1 or value.layout.batch_first else padded(features, down)
        examples = padded(value.examples(self.batch), across)
        return value.rows * features * examples * FLOAT_BYTES

    def of_all(self, values: Iterable[Value]) -> int:
        return sum(map(self.of, values))


def kept_bytes(step: Step, batch: int, hardware: Hardware) -> list[int]:
    """What each primitive adds to the values that wait for the backward pass."""
    size = _Sizes(CHIPS[platform_of(hardware)], batch)
    return _newly_kept(step, size, step.operations, set(step.inputs.values()))


def crossing_bytes(step: Step, batch: int, hardware: Hardware) -> np.ndarray:
    """For each primitive, the values that are made before it, and read by it or by a later one."""
    size, changes = _Sizes(CHIPS[platform_of(hardware)], batch), np.zeros(len(step.operations) + 1)
    for value, (made, read) in _lives(step).items():
        np.add.at(changes, [made + 1, read + 1], [size.of(value), -size.of(value)])
    return np.cumsum(changes)[:-1]


def _lives(step: Step) -> dict[Value, tuple[int, int]]:
    """The positions of the primitive that makes each value, and of the last that reads it."""
    lives: dict[Value, tuple[int, int]] = {}
    for i, own in enumerate(step.operations.values()):
        for op in own:
            read = op.inputs if isinstance(op, Compute) else (op.source,)
            lives |= {x: (lives[x][0], i) for x in _pieces(read) if x in lives}
            new = (x for x in _pieces([op.result]) if x not in step.inputs.values())
            lives |= {x: (i, i) for x in new if x not in lives}
    return lives


def _pieces(values: Iterable[Value]) -> Iterator[Value]:
    return (piece for x in values for piece in x.pieces or (x,))


def _held(step: Step, size: _Sizes) -> list[int]:
    """The bytes that are still kept when the backward pass reaches each primitive."""
    held: list[int] = []
    known, lives, before = set(step.inputs.values()), _lives(step) if step.segments else {}, 0
    for segment in step.segments:
        start, end = len(held), len(held) + len(segment)
        held += [before + x for x in accumulate(_newly_kept(step, size, segment, {*known}))]
        crossing = {x for x, (made, read) in lives.items() if start <= made < end <= read}
        before += size.of_all(crossing) + sum(_received(step, name, size) for name in segment)
        known |= crossing
    rest = [*step.operations][len(held) :]
    return held + [before + x for x in accumulate(_newly_kept(step, size, rest, known))]


def _newly_kept(step: Step, size: _Sizes, names: Iterable[str], known: set[Value]) -> list[int]:
    """A loop keeps the values of one step, and of each step the state and what it has received."""
    added = []
    for name in names:
        compute = step.computes[name]
        node, new = compute.node, set(compute.kept) - known
        if chain := step.chains.get(name):
            new = {*_pieces(chain.operands)} - known
        if node.crosses in ("sequence", "fixed"):
            new = set(compute.inputs) - known
        states = node.times * size.of(compute.result) * (node.crosses == "state")
        added.append(size.of_all(new) + states + _received(step, name, size, looped=True))
        known |= new
    return added


def _received(step: Step, name: str, size: _Sizes, looped: bool = False) -> int:
    moves = (
        x for x in (*step.operations[name], *step.computes[name].inner.moves) if isinstance(x, Move)
    )
    chosen = (x for x in moves if x.source.node.loop or not looped)
    return sum(x.received(size.batch) * x.times for x in chosen) * FLOAT_BYTES


def _passing(step: Step, name: str, size: _Sizes) -> int:
    """What a primitive holds only while it runs: the gradients of its result and of its buffers."""
    compute = step.computes[name]
    if chain := step.chains.get(name):
        made = [op.result for op in (*chain.gathers, *chain.rows)]
        block = size.of_all(made) * chain.size // made[0].rows
        sums = [op.inner.buffer or op.result for op in chain.sums]
        return block + size.of_all(x for x in (*chain.operands, *chain.results, *sums) if x.learned)
    if compute.place.split is Split.NONE or compute.node.fuses:
        return 0
    passing = size.of(compute.result)
    for x, link in zip(compute.inputs, compute.links, strict=True):
        if x.learned:
            passing += size.of(x)
        elif link.route is Route.TAKE and (link.devices > 1 or x.node.name not in step.inputs):
            passing = max(passing, size.of(x))  # taken first, and then transposed
    # All sites' sums, and their copy in the order of their owners.
    passing += sum(2 * size.of(x.source) for x in compute.inner.moves if isinstance(x, Scatter))
    return passing + size.of_all(filter(None, [compute.inner.buffer]))


def _outputs(step: Step, size: _Sizes) -> int:
    """Each output, its messages and their buffer, and one's gradient at a time."""
    sizes = [size.of(output.result) for output in step.outputs.values()]
    moved = [size.of(op.result) for op in step if isinstance(op, Move) and op.key == "output"]
    return sum(sizes) + max(sizes) + 2 * max(moved, default=0)
