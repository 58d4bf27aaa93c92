"""The data of the page's owner maps: each layer's owners and halos, as small pictures."""

import base64
import zlib
from typing import Any, NamedTuple

import numpy as np

from partition.ir.links import Link, Route
from partition.ir.placement import Placement
from partition.planning.plans import Plan
from partition.report.drawings import Drawing, distinct, draw
from partition.report.maps import Maps, drawn
from partition.report.traffic import halo_links

# Pictures get coarser until all of them fit in this many bytes.
_MOST_BYTES, _SIDES = 2_500_000, (512, 256, 128, 64, 32, 16, 8, 4)
_FEW_MAPS = 24


class Panel(NamedTuple):
    place: Placement
    note: str
    picture: dict[str, Any]  # an array is given as its number among the packed ones


def pack(values: np.ndarray) -> str:
    """Whole numbers as their differences, in int32, deflated, in base64. Others go as the bits of
    their float32."""
    whole = values.astype(np.float32).view(np.int32) if values.dtype.kind == "f" else values
    differences = np.diff(whole.ravel(), prepend=0).astype("<i4")
    return base64.b64encode(zlib.compress(differences.tobytes())).decode()


def panels(plan: Plan) -> tuple[list[Panel], list[str]]:
    """With the packed arrays, of which layers often have the same."""
    maps, links = Maps(plan), halo_links(plan)
    places = _unlike(links, drawn(plan))
    arrays: dict[str, int] = {}
    for side in _SIDES:
        arrays.clear()
        found = []
        for place in places:
            drawing = draw(plan, maps, place, side)
            picture = drawing.picture | _halos(plan, place, links[place.node.name], drawing)
            for key, value in picture.items():
                if isinstance(value, np.ndarray):
                    picture[key] = arrays.setdefault(pack(value), len(arrays))
            found.append(Panel(place, maps.note(place, drawing.note), picture))
            if sum(map(len, arrays)) > _MOST_BYTES:
                break
        else:
            break
    return found, list(arrays)


def _unlike(links: dict[str, list[Link]], places: list[Placement]) -> list[Placement]:
    """Of a deep model, one of the layers that have the same owners and are read in the same way."""
    if len(places) <= _FEW_MAPS:
        return places
    first: dict[Any, Placement] = {}
    for place in places:
        own = frozenset(x for x in links[place.node.name] if x.route is not Route.STAY)
        first.setdefault((place.node.grid, place.owners.digest, place.work.digest, own), place)
    return [*first.values()]


def _halos(plan: Plan, place: Placement, links: list[Link], drawing: Drawing) -> dict[str, Any]:
    """Each device's, as the drawing's marks."""
    sites, devices, marks = place.node.sites, plan.devices, int(drawing.mark_of.max()) + 1
    keys = [np.zeros(0, int)]
    for messages in (link.messages for link in links if link.rounds):
        keys.append(np.repeat(messages.targets, messages.sizes) * sites + messages.sites)
    readers, read = divmod(distinct(np.concatenate(keys)), sites)
    shown = drawing.mark_of[read] >= 0
    pairs = distinct(readers[shown] * marks + drawing.mark_of[read[shown]])
    return {
        "owned": np.bincount(place.unit_owners.ravel(), minlength=devices),
        "groups": place.unit_owners.shape[1],
        "haloMarks": pairs % marks,
        "haloStarts": np.searchsorted(pairs, np.arange(devices + 1) * marks),
        "haloSites": np.bincount(readers, minlength=devices),
        "gathered": devices > 1 and any(link.route is Route.GATHER for link in links),
    }
