"""Finds the work on a graph's connections that can run on one block of them at a time.

A chain goes from gathers, through functions of single rows, to sums. Of the values on the way, only
those that something else reads ever exist whole.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from partition.ir.layouts import FLOAT_BYTES, Value
from partition.ir.operations import Compute, Instruction, Operation
from partition.ir.placement import Split

_LEAST_BLOCKS = 4


class Blocks(NamedTuple):
    size: int  # in bytes, of a block of a chain's widest value
    batch: int


class Chain(NamedTuple):
    gathers: list[Compute]
    rows: list[Compute]
    sums: list[Compute]
    given: list[Value]  # on the connections, by other operations
    results: list[Value]  # on the connections, for other operations
    size: int  # the connections in a block

    @property
    def computes(self) -> list[Compute]:
        return [*self.gathers, *self.rows, *self.sums]

    @property
    def operands(self) -> list[Value]:
        return [*self.given, *(op.inputs[0] for op in self.gathers)]


def operands(op: Operation) -> tuple[Value, ...]:
    return op.inputs if isinstance(op, Compute) else (op.source,)


def chained(items: Sequence[Any], blocks: Blocks, readers: Mapping[Value, int]) -> list[Any]:
    """A schedule with chains for some of its instructions. `readers` counts those of each value.

    A chain grows until a link needs a value that must wait for the chain's end.
    """
    done: list[Any] = []
    links: list[Instruction] = []
    waiting: list[Instruction] = []
    inside, later = set[Value](), set[Value]()
    item: Any
    for item in (*items, None):
        op: Any = item.operation if isinstance(item, Instruction) else None
        place = op and _connections(op)
        unlike = place and links and place != _connections(links[0].operation)
        early = place and any(
            x in later or (x in inside and op.node.in_chain == "gather") for x in operands(op)
        )
        if op is None or unlike or early:
            done += [*_closed(links, blocks, readers), *waiting]
            links, waiting, inside, later = [], [], set(), set()
        if isinstance(op, Compute) and place:
            links.append(item)
            (later if op.node.in_chain == "sum" else inside).add(op.result)
        elif op and any(x in inside or x in later for x in operands(op)):
            waiting.append(item)
            later.add(op.result)
        elif item:
            done.append(item)
    return done


def _connections(op: Operation) -> Any:
    """How those lie that it works on, if it can be a link of a chain."""
    if not isinstance(op, Compute) or not op.node.in_chain or op.place.split is Split.NONE:
        return None
    node, by_batch = op.node, op.place.split is Split.BATCH
    if node.in_chain != "gather" and any(x.reorders for x in op.links):
        return None
    if node.along:
        return op.place.connections, by_batch
    shared = all(x.per == "layer" for x in node.params.values())
    alone = node.index.edges and node.index.steps == 1
    return (op.place.parts, by_batch) if shared and alone else None


def _closed(
    links: list[Instruction], blocks: Blocks, readers: Mapping[Value, int]
) -> Iterator[Chain | Instruction]:
    """As a chain, if it is long and ends in sums, or spares a value that would be kept."""
    ops = [x.operation for x in links if isinstance(x.operation, Compute)]
    gathers, rows, sums = (
        [op for op in ops if op.node.in_chain == role] for role in ("gather", "rows", "sum")
    )
    made = [op.result for op in (*gathers, *rows)]
    read = Counter(x for op in (*rows, *sums) for x in op.inputs)
    results = [x for x in made if readers.get(x, 0) > read[x]]
    spared = {*made} - {*results}
    if rows and spared and (sums or any(x in spared for op in rows for x in op.kept)):
        widest = max(x.size(blocks.batch) for x in made) * FLOAT_BYTES
        if widest >= _LEAST_BLOCKS * blocks.size:
            count = made[0].rows * (blocks.batch if made[0].node.on else 1)
            size = max(count * blocks.size // widest, 1)
            yield Chain(gathers, rows, sums, [x for x in read if x not in made], results, size)
            return
    yield from links
