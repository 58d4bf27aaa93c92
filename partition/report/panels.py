"""The data of the page's owner maps: each layer's owners and halos, as small pictures."""

import base64
import zlib
from typing import Any, NamedTuple

import numpy as np

from partition.ir.links import Link, Route
from partition.ir.placement import Placement, Split
from partition.planning.partitioning import Partitioning
from partition.report.maps import Maps, drawn, shrink

# Pictures get coarser until all of them fit in this many bytes.
_MOST_BYTES, _SIDES = 3_500_000, (512, 256, 128, 64, 32, 16, 8, 4)
_FEW_MAPS = 24


class Panels(NamedTuple):
    places: list[Placement]
    pictures: list[dict[str, Any]]  # for each place. An array is given as its number in `arrays`
    arrays: list[str]


def pack(values: np.ndarray) -> str:
    """Whole numbers as their differences, in int32, deflated, in base64."""
    differences = np.diff(values.ravel(), prepend=0).astype("<i4")
    return base64.b64encode(zlib.compress(differences.tobytes())).decode()


def panels(plan: Partitioning, maps: Maps) -> Panels:
    places = _unlike(plan, drawn(plan))
    arrays: dict[str, int] = {}  # layers often have the same
    for side in _SIDES:
        arrays.clear()
        pictures = []
        for place in places:
            picture = _picture(plan, maps, place, side)
            for key, value in picture.items():
                if isinstance(value, np.ndarray):
                    picture[key] = arrays.setdefault(pack(value), len(arrays))
            pictures.append(picture)
            if sum(map(len, arrays)) > _MOST_BYTES:
                break
        else:
            break
    return Panels(places[: len(pictures)], pictures, list(arrays))


def _unlike(plan: Partitioning, places: list[Placement]) -> list[Placement]:
    """Of a deep model, one of the layers that have the same owners and are read in the same way."""
    if len(places) <= _FEW_MAPS:
        return places
    first: dict[Any, Placement] = {}
    for place in places:
        links = frozenset(x for x in _links(plan, place) if x.route is not Route.STAY)
        first.setdefault((place.node.grid, place.owners.digest, place.work.digest, links), place)
    return [*first.values()]


def _links(plan: Partitioning, place: Placement) -> list[Link]:
    name, computes = place.node.name, plan.step.computes
    links = [x for op in computes.values() for x in op.links if x.source.name == name]
    inner = computes[name].inner
    return [*links, inner] if inner and place.split is not Split.FEATURES else links


def _picture(plan: Partitioning, maps: Maps, place: Placement, side: int) -> dict[str, Any]:
    """A halo is given in cells of `haloShape`, in which a site's groups of features are one."""
    node, devices = place.node, plan.devices
    owners = maps.owners(place)
    sites = maps.arrange(node, np.arange(node.sites, dtype=np.int32))
    rows, columns = (min(n, side) for n in sites.shape)
    down, across = (np.arange(n) * min(n, side) // n for n in sites.shape)
    cell_of = np.full(node.sites + 1, -1)
    cell_of[sites] = down[:, None] * columns + across

    readers, read, gathered = _halo(plan, place)
    shown = cell_of[read] >= 0
    pairs = _distinct(readers[shown] * (rows * columns) + cell_of[read[shown]])
    small = shrink(owners, *(min(n, side) for n in owners.shape))
    groups = place.unit_owners.shape[1]
    return {
        "shape": small.shape,
        "aspect": owners.shape[1] / len(owners),
        "owners": small,
        "owned": np.bincount(place.unit_owners.ravel(), minlength=devices),
        "groups": groups,
        "haloShape": (rows, columns),
        "haloCells": pairs % (rows * columns),
        "haloStarts": np.searchsorted(pairs, np.arange(devices + 1) * rows * columns),
        "haloSites": np.bincount(readers, minlength=devices),
        "gathered": gathered,
    }


def _halo(plan: Partitioning, place: Placement) -> tuple[np.ndarray, np.ndarray, bool]:
    """Each device with each site of the layer that it fetches, and whether all fetch them all."""
    node, links = place.node, _links(plan, place)
    pairs = [np.zeros(0, int)]
    for messages in (link.messages for link in links if link.rounds):
        pairs.append(np.repeat(messages.targets, messages.sizes) * node.sites + messages.sites)
    gathered = plan.devices > 1 and any(link.route is Route.GATHER for link in links)
    return *divmod(_distinct(np.concatenate(pairs)), node.sites), gathered


def _distinct(values: np.ndarray) -> np.ndarray:
    values = np.sort(values)  # several times as fast as np.unique, which hashes
    return values[np.diff(values, prepend=-1) != 0]
