"""The sizes of whatever depends on a call's indices. Each has spare room and only grows, so that
other indices seldom need another program."""

from typing import Any

from partition.ir.halos import Rounds
from partition.ir.messages import Messages
from partition.ir.slots import Slots


class Room:
    """A `generous` one follows one that was `outgrown`, and makes everything larger at once."""

    def __init__(self, before: "Room | None" = None, generous: bool = False) -> None:
        self._known: dict[Any, Any] = dict(before._known) if before else {}
        self._generous, self.outgrown = generous, False

    def slots(self, key: Any, needed: Slots) -> Slots:
        size, known = needed.size, self._known.get(key, 0)
        self.outgrown |= 0 < known < size
        if self._generous or 0 < known < size:
            known = max(known, size + size // 20 + 16, most_rows(needed.real.sum(), needed.devices))
        self._known[key] = known or size + size // 50 + 2
        return needed.widened(self._known[key])

    def rounds(self, key: Any, messages: Messages, held: Slots) -> Rounds:
        known = self._known.get(key)
        self.outgrown |= (lacks := known is not None and not known.hold(messages))
        if known is None or lacks or self._generous:
            known = (known or Rounds()).grown([messages], held, lacks or self._generous)
        self._known[key] = known
        return known


def most_rows(rows: Any, devices: int) -> int:
    """That one device may own of an axis, if its owners can be chosen freely."""
    return int(1.1 * rows / devices) + 1
