"""Names for the sites of a model's values, such as genes or cells."""

from collections.abc import Mapping
from typing import Any

from partition.dsl.edges import checked_names
from partition.errors import UsageError, check_name
from partition.ir.connectivity import MOST_SITES
from partition.ir.nodes import Node

SiteNames = dict[str, tuple[str | int, ...]]


def checked_site_names(nodes: Mapping[str, Node], given: Any) -> SiteNames:
    if not isinstance(given, Mapping):
        raise UsageError(
            f"with_site_names got a {type(given).__name__}; give a dict of lists, by the names of "
            "inputs and layers"
        )
    checked: SiteNames = {}
    for key, column in given.items():
        check_name("with_site_names: inputs and layers", key, nodes)
        names = checked_names(f"[{key!r}]", column, MOST_SITES, "with_site_names")
        if len(names) != (sites := nodes[key].sites // nodes[key].index.steps):
            raise UsageError(
                f"with_site_names: {key!r} has {sites} sites, but got {len(names)} names; give one "
                "for each site, in order"
            )
        checked[key] = tuple(str(x) if isinstance(x, str) else int(x) for x in names)
    return checked
