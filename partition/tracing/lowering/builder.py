"""Collects a device's operations, and brings each value to the rows that its reader wants."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from partition.ir.halos import Halo, Rounds, find_halo, messages_for
from partition.ir.moves import Transfer
from partition.ir.slots import Slots, slabs
from partition.kernels.varying import vary_alike
from partition.tracing.lowering import moves
from partition.tracing.lowering.operations import Held, Local, Operation, Unsplit, replaced
from partition.tracing.lowering.room import Room
from partition.tracing.reading.code import Equation, Var
from partition.tracing.reading.folding import Folder

# So few rows, such as the edge of a grid, are not worth splitting.
FEW_ROWS = 4


class Builder:
    def __init__(
        self, devices: int, layouts: Mapping[int, Slots], fold: Folder, room: Room
    ) -> None:
        self.devices, self._layouts, self.fold, self.room = devices, layouts, fold, room
        self.held: dict[Var, Held] = {}
        self.tables: dict[Local, np.ndarray] = {}  # with a first axis for the devices
        self.operations: list[Operation] = []
        self.equation: Equation | None = None
        self.gathered: list[Var] = []  # for the present equation
        self._asked = Counter[Equation | None]()  # for halos that change
        self.known: dict[Any, Any] = {}  # what the host has worked out, for equations to share
        self._made: dict[Any, Local] = {}  # the results of moves, likewise

    def slots(self, length: int) -> Slots:
        """All axes of one length have the same owners."""
        return self._layouts.get(length) or slabs(length, self.devices)

    def halo_of(self, held: Slots, wanted: Slots) -> Halo:
        self._asked[self.equation] += (changes := held.changes or wanted.changes)
        if (key := (held, wanted)) not in self.known:
            messages = messages_for(held, wanted)
            if changes:
                place = self.equation, self._asked[self.equation], held.length, wanted.length
                rounds = self.room.rounds(place, messages, held)
            else:
                rounds = Rounds.of(messages, self.devices)
            self.known[key] = find_halo(held, wanted, messages, rounds)
        return self.known[key]

    @contextmanager
    def inside(self) -> Iterator[list[Operation]]:
        """For the operations of a loop's body or of a branch."""
        around = self.operations, self._made, self.equation, self.gathered
        self.operations, self._made = [], dict(self._made)
        yield self.operations
        self.operations, self._made, self.equation, self.gathered = around

    @contextmanager
    def rows_as(self, block: Slots, real: Local) -> Iterator[None]:
        """For the body of a loop over blocks of one axis, of which those rows are `real`."""
        layouts, self._layouts = self._layouts, {**self._layouts, block.length: block}
        self.known[id(block.real)] = real, block.real
        yield
        self._layouts = layouts

    def full(self, like: Var, fill: Any) -> Local:
        run = partial(jnp.full, like.shape, fill, like.dtype)
        return self.emit("broadcast_in_dim", run, [], Local(like.shape, like.dtype))

    def emit(
        self,
        kind: str,
        run: Callable[..., Any],
        inputs: Sequence[Local],
        *outputs: Local,
        **more: Any,
    ) -> Local:
        """`run` gives a list, or the one result. Unless it is a `partial`, it may hold only what
        follows from the equation and the shapes, or else what is `static`."""

        def listed(*operands: Any) -> Sequence[Any]:
            results = run(*operands)
            return results if isinstance(results, list | tuple) else [results]

        if isinstance(run, partial):
            more["static"] = run.func, repr((run.args, run.keywords))
        self.operations.append(Operation(listed, inputs, outputs, self.equation, kind, **more))
        return outputs[0]

    def bind(
        self, inputs: Sequence[Local], outputs: Sequence[Local], flops: float = 0, **changed: Any
    ) -> None:
        """The present equation on local arrays, with some parameters `changed`."""
        e = self.equation
        assert e is not None

        def run(*operands: Any) -> Any:
            return e.bind(*vary_alike(*operands), **changed)

        self.emit(e.name, run, inputs, *outputs, flops=flops, static=repr(changed))

    def define(self, x: Var, axis: int | None = None, slots: Slots | None = None) -> Local:
        """A new array that stands for x."""
        slots = None if axis is None else slots or self.slots(x.shape[axis])
        shape = x.shape if axis is None or slots is None else replaced(x.shape, axis, slots.size)
        self.held[x] = Held(Local(shape, x.dtype), axis, slots)
        return self.held[x].local

    def table(self, array: np.ndarray) -> Local:
        if id(array) not in self.known:
            plain = np.ascontiguousarray(array)
            key = plain.shape, plain.dtype, hashlib.sha1(plain.view(np.uint8).data).digest()
            local = self.known.setdefault(key, Local(plain.shape[1:], plain.dtype))
            self.tables[local], self.known[id(array)] = plain, (local, array)
        return self.known[id(array)][0]

    def report(self, nbytes: int, reason: str, fix: str) -> None:
        self.operations[-1].unsplit.append(Unsplit(nbytes, reason, fix))

    def get(self, x: Var, axis: int | None, slots: Slots | None = None, fill: Any = None) -> Local:
        """x whole, or with the rows that `slots` ask for, and `fill` in their padding."""
        if axis is None:
            return self.whole(x)
        slots = slots or self.slots(x.shape[axis])
        if self.held[x][1:] == (axis, slots):
            local = self.held[x].local
        else:
            local = self.take(axis, *self.buffer(x, axis, slots), self.changes(x, slots))
        return local if fill is None else self.mask(local, axis, slots, fill)

    def changes(self, x: Var, wanted: Slots) -> bool:
        return wanted.changes or bool((slots := self.held[x].slots) and slots.changes)

    def mask(self, x: Local, axis: int, slots: Slots, fill: Any) -> Local:
        if not slots.padded:
            return x
        inputs, result = [self.table(slots.real), x], Local(x.shape, x.dtype)
        if isinstance(fill, Local):
            return self.emit("mask", partial(moves.mask, axis), [*inputs, fill], result)
        return self.emit("mask", partial(moves.mask, axis, fill=fill), inputs, result)

    def buffer(self, x: Var, axis: int, wanted: Slots) -> tuple[np.ndarray, list[Local]]:
        """Where the wanted rows are in some pieces, once those are put end to end."""
        local, own_axis, slots = self.held[x]
        if slots is None or own_axis is None:
            return wanted.table, [local]
        if own_axis != axis:
            if wanted.table.size > 2 * wanted.length or slots.length <= FEW_ROWS:
                return wanted.table, [self.whole(x)]
            if (turn := (local, axis, wanted)) not in self._made:
                self._made[turn] = self._turned(self.held[x], axis, wanted)
            return np.where(wanted.real, np.arange(wanted.size), -1), [self._made[turn]]
        halo = self.halo_of(slots, wanted)
        if not halo.messages:
            return halo.positions, [local]
        if (key := (local, axis, self.table(halo.send), halo.rounds)) not in self._made:
            sent = self.take(axis, halo.send, [local], halo.changes)
            self._made[key] = self.exchange(halo, axis, sent)
        return halo.positions, [local, self._made[key]]

    def _turned(self, x: Held, axis: int, wanted: Slots) -> Local:
        """Divided along another axis, by an all-to-all."""
        local, before, slots = x
        assert before is not None and slots is not None

        def picked(axis: int, rows: np.ndarray, x: Local, changes: bool) -> Local:
            return self.take(axis, np.broadcast_to(rows, (self.devices, len(rows))), [x], changes)

        sent = picked(axis, wanted.table.ravel(), local, wanted.changes)
        result = sent.resized(axis, wanted.size).resized(before, slots.table.size)
        sizes = sent.nbytes * (self.devices - 1), sent.nbytes * self.devices, sent.nbytes
        run, moved = partial(moves.all_to_all, axis, before), Transfer(*sizes, personal=True)
        self.emit("exchange", run, [sent], result, transfers=[moved])
        return picked(before, slots.places, result, slots.changes)

    def take(
        self, axis: int, positions: np.ndarray, pieces: Sequence[Local], changes: bool = False
    ) -> Local:
        lengths = [x.shape[axis] for x in pieces]
        if runs := not changes and moves.runs_of(positions, lengths):
            return self.joined(axis, pieces, runs)
        result = pieces[0].resized(axis, positions.shape[1])
        inputs = [self.table(positions.astype(np.int32, copy=False)), *pieces]
        return self.emit("take", partial(moves.take, axis), inputs, result)

    def joined(self, axis: int, pieces: Sequence[Local], runs: Sequence[moves.Run] = ()) -> Local:
        """Some slices of the pieces, by default all of each, end to end."""
        runs = tuple(runs or ((i, 0, x.shape[axis]) for i, x in enumerate(pieces)))
        if runs == ((0, 0, pieces[0].shape[axis]),):
            return pieces[0]
        result = pieces[0].resized(axis, sum(end - start for _, start, end in runs))
        return self.emit("join", partial(moves.join, axis, runs), pieces, result)

    def exchange(self, halo: Halo, axis: int, x: Local, backwards: bool = False) -> Local:
        row = x.nbytes // x.shape[axis]
        transfers = [
            Transfer(int(r.sizes.sum()) * row, r.size * len(r.sizes) * row, r.size * row, r)
            for r in halo.messages
        ]
        if halo.rounds.together:
            transfers = [
                Transfer(transfers[0].needed, x.nbytes * self.devices, x.nbytes, personal=True)
            ]
        run = partial(moves.exchange, halo.rounds, axis, backwards)
        return self.emit("exchange", run, [x], Local(x.shape, x.dtype), transfers=transfers)

    def send_back(self, how: str, halo: Halo, axis: int, part: Local, sums: Local) -> Local:
        """The transpose of `buffer`: the halo's `sums` are combined with their owners' rows."""
        inputs = [self.table(halo.send), part, self.exchange(halo, axis, sums, backwards=True)]
        run = partial(moves.combine_at, how, axis)
        return self.emit("scatter", run, inputs, Local(part.shape, part.dtype))

    def whole(self, x: Var) -> Local:
        local, axis, slots = self.held[x]
        if axis is None or slots is None:
            return local
        self.gathered += [x] * (slots.length > FEW_ROWS)
        if (key := self.held[x]) not in self._made:
            self._made[key] = self._gather(local, axis, slots)
        return self._made[key]

    def _gather(self, x: Local, axis: int, slots: Slots) -> Local:
        result = x.resized(axis, slots.length)
        if slots.changes or slots.table.size > 2 * slots.length:
            run = partial(moves.gather_by_sum, axis, slots.length)
            inputs = [self.table(slots.table), x]
            return self.emit("sum", run, inputs, result, transfers=[self._summed(result)])
        every = x.resized(axis, slots.table.size)
        sizes = result.nbytes * self.devices, every.nbytes * self.devices, every.nbytes
        run = partial(moves.all_gather, axis)
        self.emit("all_gather", run, [x], every, transfers=[Transfer(*sizes)])
        if np.array_equal(slots.places, np.arange(slots.length)):
            return self.take(axis, slots.places[None], [every])
        places = slots.places  # a constant, since a table would make the result vary by device
        return self.emit(
            "take",
            lambda y: moves.take(axis, jnp.asarray(places), y),
            [every],
            result,
            static=slots,
        )

    def total(self, x: Local) -> Local:
        result = Local(x.shape, x.dtype)
        return self.emit("sum", moves.total, [x], result, transfers=[self._summed(x)])

    def combine(self, reduce: Callable[..., Any], inputs: Sequence[Local], result: Local) -> None:
        size = self.devices * sum(x.nbytes for x in inputs)
        each = [Transfer(size * self.devices, size * self.devices, size)]
        self.emit(
            "all_gather", lambda *xs: moves.combined(reduce, *xs), inputs, result, transfers=each
        )

    def _summed(self, x: Local) -> Transfer:
        return Transfer(x.nbytes * self.devices, x.nbytes * self.devices, 2 * x.nbytes, phases=2)
