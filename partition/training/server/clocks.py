"""The stale synchronous rule, which keeps replicas near each other."""

from collections.abc import Collection


class Clocks:
    """A replica's step number c is computed on weights that hold at least the first c − `bound`
    steps of every live replica. A task has up to `size` steps, at most `bound` + 1."""

    def __init__(self, replicas: int, bound: int, size: int) -> None:
        self._bound, self._size = bound, size
        self._begun = [0] * replicas
        self._pushed = [0] * replicas
        self._fetched = [0] * replicas  # the floor, when it was last told to fetch
        self._live: Collection[int] = range(replicas)

    def follow(self, live: Collection[int]) -> None:
        """A replica that joins, after a warm start or a stall, owes none of the steps it missed."""
        floor = self._floor()
        for replica in live:
            missed = max(floor - self._pushed[replica], 0)
            self._begun[replica] += missed
            self._pushed[replica] += missed
        self._live = live or self._live

    def allow(self, replica: int) -> bool:
        return self._begun[replica] + self._size - 1 - self._floor() <= self._bound

    def begin(self, replica: int, steps: int) -> bool:
        """Gives whether the replica's weights may be too old for these steps."""
        self._begun[replica] += steps
        old = self._fetched[replica] < self._begun[replica] - 1 - self._bound
        if old:
            self._fetched[replica] = self._floor()
        return old

    def settle(self, replica: int, unpushed: int) -> None:
        """All of the replica's steps have arrived, but for the last `unpushed`."""
        self._pushed[replica] = self._begun[replica] - unpushed

    def _floor(self) -> int:
        return min(self._pushed[replica] for replica in self._live)
