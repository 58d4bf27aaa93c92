"""Which input sites each output site reads. Sites are numbered row-major over their grid.

A connectivity that reads some of its input answers two questions: `sources`, all that a set of
sites reads, for planning; and `taps`, what each site reads, for the kernels. `connections`
is the leading axes of a weight that has one entry for each connection.
"""

import hashlib
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Padding = str | tuple[int, int]

MOST_SITES = 100_000_000
SPARE = 1.2  # the room for the rows of a batch of graphs, over what it needs


@dataclass(frozen=True)
class Axis:
    """A window along one axis: tap t of output o reads position `o * stride + t * dilation - low`
    of the input, in which each site stands `repeat` times."""

    inputs: int
    size: int
    stride: int
    dilation: int
    padding: Padding
    repeat: int = 1
    shift: int = 0  # by which a circular window is turned

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def wraps(self) -> bool:
        return self.padding == "CIRCULAR"

    @property
    def pads(self) -> tuple[int, int]:
        if not isinstance(self.padding, str):
            return self.padding
        beyond = max((self.inputs - 1) // self.stride * self.stride + self.extent - self.inputs, 0)
        total = {"VALID": 0, "SAME": beyond, "CIRCULAR": self.extent - 1}[self.padding]
        return total // 2, total - total // 2

    @property
    def outputs(self) -> int:
        return (self.inputs * self.repeat + sum(self.pads) - self.extent) // self.stride + 1

    def locate(self, padded: np.ndarray) -> np.ndarray:
        """The input at each position of the padded axis, or -1 in the padding."""
        position = (padded - self.pads[0] + self.shift) // self.repeat
        if self.wraps:
            return position % self.inputs
        return np.where((position >= 0) & (position < self.inputs), position, -1)


@dataclass(frozen=True)
class Window:
    """A window that slides over a grid. It is a rule, so planning never lists its connections."""

    axes: tuple[Axis, ...]

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(axis.outputs for axis in self.axes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def connections(self) -> tuple[int, ...]:
        return (*self.grid, *self.shape)

    def sources(self, sites: np.ndarray) -> np.ndarray:
        """The input sites that any of `sites` reads, in order."""
        if not len(sites):
            return sites
        coordinates = np.unravel_index(sites, self.grid)
        corner = [int(c.min()) for c in coordinates]
        within = tuple(c - low for c, low in zip(coordinates, corner, strict=True))
        read = np.zeros([c.max() + 1 for c in within], bool)
        read[within] = True
        # A window is separable, so the sites' bounding box is widened one axis at a time.
        positions = []
        for a, axis in enumerate(self.axes):
            short = np.moveaxis(read, a, 0)
            span = (len(short) - 1) * axis.stride + 1
            wide = np.zeros((span + axis.extent - 1, *short.shape[1:]), bool)
            for start in range(0, axis.extent, axis.dilation):
                wide[start : start + span : axis.stride] |= short
            read = np.moveaxis(wide, 0, a)
            positions.append(axis.locate(corner[a] * axis.stride + np.arange(len(wide))))
        found = self.number([p[i] for p, i in zip(positions, np.nonzero(read), strict=True)])
        found = found[found >= 0]
        return (
            np.unique(found) if any(axis.wraps or axis.repeat > 1 for axis in self.axes) else found
        )

    def taps(self, sites: np.ndarray) -> np.ndarray:
        """[sites, taps]: the input site under each tap, or -1 in the padding."""
        coordinates = np.unravel_index(sites, self.grid)
        offsets = np.indices(self.shape, sparse=True)
        positions = [
            axis.locate(np.add.outer(c * axis.stride, offset * axis.dilation))
            for axis, c, offset in zip(self.axes, coordinates, offsets, strict=True)
        ]
        return self.number(positions).reshape(len(sites), self.size)

    def number(self, positions: list[np.ndarray]) -> np.ndarray:
        """The input sites at those positions along each axis, or -1 if any is."""
        number = positions[0]
        for axis, position in zip(self.axes[1:], positions[1:], strict=True):
            number = np.where((number < 0) | (position < 0), -1, number * axis.inputs + position)
        return number


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """That many consecutive numbers from each start, end to end."""
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


class Edges:
    """Any graph: output site s reads `columns[starts[s] : starts[s + 1]]`, which ascend."""

    def __init__(self, starts: np.ndarray, columns: np.ndarray, inputs: int) -> None:
        self.starts, self.columns = np.array(starts, "<i4"), np.array(columns, "<i4")
        self.inputs, self.degrees = int(inputs), np.diff(self.starts)
        self.grid, self.connections = (len(self.degrees),), (len(self.columns),)
        content = hashlib.sha256(self.starts.data)
        content.update(self.columns.data)
        self.digest = content.hexdigest()[:32]

    @property
    def size(self) -> float:
        """The mean number of connections of a site."""
        return len(self.columns) / len(self.degrees)

    def rows(self) -> np.ndarray:
        """The output site of each connection."""
        return np.repeat(np.arange(len(self.degrees), dtype=np.int32), self.degrees)

    def sources(self, sites: np.ndarray) -> np.ndarray:
        return np.unique(self.taps(sites))

    def taps(self, sites: np.ndarray) -> np.ndarray:
        """[connections]: the inputs of the first site, then those of the second, and so on."""
        return self.columns[ranges(self.starts[sites], self.degrees[sites])]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Edges) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        shape = f"{self.grid[0]}×{self.inputs}"
        return f"<{shape} matrix of {len(self.columns)} connections, {self.digest}>"


class Changing(Edges):
    """Stands for each example's own graph. Its own connections are a typical one's, for plans."""

    def __init__(self, starts: np.ndarray, columns: np.ndarray, inputs: int, name: str) -> None:
        super().__init__(starts, columns, inputs)
        self.name = name

    def is_cut(self, batch: int, devices: int) -> bool:
        """Whether a batch of such graphs has a halo."""
        return devices > 1 and self.inputs > 2 * reach_of_cut(batch * self.inputs, devices)

    def __repr__(self) -> str:
        return f"<graph {self.name!r}, typically a {super().__repr__()[1:]}"


def reach_of_cut(sites: int, devices: int) -> int:
    """A device takes this many sites more or fewer than its share, to keep an example whole."""
    return max(32, sites // devices // 20)


class On(NamedTuple):
    """Where a value lies that has other rows in each example."""

    graph: Changing
    connections: bool

    @property
    def rows(self) -> int:
        """Of the typical graph."""
        return len(self.graph.columns) if self.connections else self.graph.inputs

    def __str__(self) -> str:
        return f"the {'connections' if self.connections else 'sites'} of {self.graph.name!r}"


@dataclass(frozen=True)
class Flat:
    """The values from `start` to `end` are the input's, row-major. A site has `size` of them."""

    start: int
    end: int
    features: int  # of the input
    size: int = 1

    connections = ()

    def sources(self, sites: np.ndarray) -> np.ndarray:
        taps = self.taps(sites)
        return np.unique(taps[taps >= 0])

    def taps(self, sites: np.ndarray) -> np.ndarray:
        values = np.add.outer(sites * self.size, np.arange(self.size))
        inside = (values >= self.start) & (values < self.end)
        return np.where(inside, (values - self.start) // self.features, -1)


@dataclass(frozen=True)
class SameSite:
    """Each site reads the input at its own position."""

    size = 1
    connections = ()

    def sources(self, sites: np.ndarray) -> np.ndarray:
        return sites

    def taps(self, sites: np.ndarray) -> np.ndarray:
        return sites[:, None]


@dataclass(frozen=True)
class Everything:
    """Each site reads the whole input."""

    connections = ()


@dataclass(frozen=True)
class Incoming:
    """Each target reads its own connections, of a value that lies on those."""

    edges: Edges
    connections = ()

    @property
    def size(self) -> float:
        return self.edges.size


Selective = Window | Edges | Flat | SameSite
Connectivity = Selective | Everything | Incoming


class IndexSet(NamedTuple):
    """What a value's rows are: sites, or a graph's connections; once, or at each of some steps.

    A row lies with the owner of its home, which is its site or its connection's target.
    """

    edges: Edges | None = None
    steps: int = 1

    @property
    def plain(self) -> bool:
        return self == IndexSet()

    def of_rows(self, of_homes: np.ndarray) -> np.ndarray:
        return np.tile(of_homes.repeat(self.edges.degrees if self.edges else 1), self.steps)
