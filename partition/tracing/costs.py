"""What a call of traced code costs. Bytes are counted; memory and time are predicted."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from partition.hardware.measured import as_measured
from partition.hardware.presets import Hardware, share_of_a_host
from partition.planning.cost.seconds import Seconds, transfer_seconds
from partition.tracing.blocks import block_bytes
from partition.tracing.lowering.operations import Block, Local, Operation
from partition.tracing.lowering.program import Program
from partition.tracing.ways.rows import ELEMENTWISE

# The compiler computes these within their readers, if those are of these kinds or reductions.
_VIEWS = {"broadcast_in_dim", "iota", "reshape", "squeeze", "slice", "transpose", "rev"}
_FUSED = ELEMENTWISE | _VIEWS | {"join", "mask", "pad", "concatenate", "take", "gather"}
_FREE = {"reshape", "squeeze", "barrier", "leave"}  # their results are their operands' memory


class _Kernel(NamedTuple):
    """An operation that stores its results, and the arrays that it and its fused ones read."""

    op: Operation
    reads: set[Local]


def _kernels(block: Block) -> Iterator[_Kernel]:
    readers: dict[Local, list[str]] = defaultdict(list)
    for op in reversed(block.operations):
        for x in op.inputs:
            free = op.kind in _FREE and op.outputs[0] not in block.outputs
            readers[x] += readers[op.outputs[0]] if free else [op.kind]
    behind: dict[Local, set[Local]] = {}
    for op in block.operations:
        reads = set().union(*(behind.get(x, {x}) for x in op.inputs))
        kinds = readers[op.outputs[0]]
        fuses = all(kind in _FUSED or kind.startswith("reduce_") for kind in kinds)
        bias = 1.1 if op.kind == "add" else 1  # each reader adds a bias again
        small = sum(x.nbytes for x in reads) <= bias * op.outputs[0].nbytes
        fuses = fuses and op.kind in _FUSED and (len(kinds) == 1 or small)
        if op.kind == "barrier":
            behind |= {y: behind.get(x, {x}) for x, y in zip(op.inputs, op.outputs, strict=False)}
        elif (fuses or op.kind in _FREE) and op.outputs[0] not in block.outputs:
            behind |= dict.fromkeys(op.outputs, reads)
        else:
            yield _Kernel(op, reads)


def _temporary(block: Block) -> int:
    """The most bytes at any moment, besides the block's inputs and outputs."""
    kernels = [*_kernels(block)]
    left = Counter(x for kernel in kernels for x in kernel.reads)
    live, most, made, ends = 0, 0, set[Local](), set(block.outputs)
    for op, reads in kernels:
        own = [y for y in op.outputs if y not in ends]
        ends_too = op.kind != "blocks"  # whose sums grow where they lie
        inner = max(
            (_temporary(x) + ends_too * sum(y.nbytes for y in x.outputs) for x in op.blocks),
            default=0,
        )
        live += sum(y.nbytes for y in own)
        last = (x for x in reads if x in made and left[x] == 1)  # which the result may overwrite
        reused = op.kind in ELEMENTWISE and any(x.nbytes == op.outputs[0].nbytes for x in last)
        most = max(most, live + inner - reused * sum(y.nbytes for y in own))
        made.update(own)
        left.subtract(reads)
        live -= sum(x.nbytes for x in (*reads, *own) if x in made and not left[x])
    return most


def memory(program: Program, donated: Sequence[bool]) -> dict[str, int]:
    given = Counter(
        (x.local.shape, x.local.dtype)
        for i, x in program.inputs.items()
        if i < len(donated) and donated[i]
    )
    results = 0
    for y in (x.local for x in program.results):
        given[y.shape, y.dtype] -= 1
        results += y.nbytes * (given[y.shape, y.dtype] < 0)
    return {
        "arguments": sum(x.local.nbytes for x in program.inputs.values()),
        "results": results,
        "temporary": _temporary(program.block),
        "tables": sum(x.nbytes for x in program.tables),
    }


def seconds(
    block: Block, devices: int, hardware: Hardware, times: int = 1, most: float = math.inf
) -> Iterator[tuple[Operation, Seconds]]:
    """Of each operation that is not fused into another. Nothing overlaps. In a loop over blocks,
    it touches at `most` a block's bytes of any array."""
    hardware = as_measured(hardware)
    share = share_of_a_host(hardware, devices)
    for op, reads in _kernels(block):
        for inner in op.blocks:
            limit = block_bytes(hardware) if op.kind == "blocks" else most
            yield from seconds(inner, devices, hardware, times * op.times, limit)
        touched = sum(min(x.nbytes, most) for x in (*reads, *op.outputs)) * (not op.blocks)
        waits = [transfer_seconds(x, devices, hardware) for x in op.transfers]
        once = (
            op.flops / (share * hardware.flops),
            touched / (share * hardware.memory_bandwidth),
            sum(links for links, _ in waits),
            sum(latency for _, latency in waits),
            hardware.layer_latency / _KERNELS_A_LAYER,
        )
        yield op, Seconds(*(times * x for x in once))


_KERNELS_A_LAYER = 6  # forward and backward, for which a preset gives the fixed cost
