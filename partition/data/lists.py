"""Examples that each have their own graph. Their values are checked as one array of rows."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from partition.data.arrays import Arrays
from partition.dsl.listed import Listed, cleaned, fits, is_square_csr, read_graphs, read_rows
from partition.errors import UsageError
from partition.ir.connectivity import On
from partition.ir.dataflow import Dataflow

Numbers = Callable[[str], np.ndarray]  # given an array's name, the example of each of its rows
Check = Callable[[Mapping[str, Any], Numbers], dict[str, np.ndarray]]


def with_clean_graphs(source: Any, flow: Dataflow, place: str) -> Any:
    """Matrices in memory are converted once, and not for each batch."""
    if not isinstance(source, Arrays):
        return source
    converted = {
        name: [
            x if is_square_csr(x) else cleaned(x, f"{place}: {name!r} of example {number}")
            for number, x in enumerate(given)
        ]
        for name, given in source.arrays.items()
        if name in flow.graphs and given.dtype == object
    }
    return Arrays(source.arrays | converted, source.place) if converted else source


class Lists:
    """Inputs and `known` arrays lie where they must. Any other lies where it fits in all of a
    `sample`: like the output of its name, or like another output, or on sites or connections."""

    def __init__(
        self,
        flow: Dataflow,
        place: str,
        known: Mapping[str, On | None],
        sample: Mapping[str, Any],
        indices: np.ndarray,
    ) -> None:
        self._flow, self._place = flow, place
        self.places = {**known, **{x.name: x.on for x in flow.inputs}}
        graphs = self._graphs(sample, indices)
        outputs = {"y": flow.outputs} if isinstance(flow.outputs, str) else flow.outputs
        every = [flow.nodes[name].on for name in outputs.values()]
        every += [On(x, connections) for connections in (False, True) for x in flow.graphs.values()]
        for name in sample.keys() - self.places.keys() - graphs.keys():
            own, given = flow.nodes.get(outputs.get(name, "")), sample[name]
            fitting = (
                x
                for x in [own.on if own else None, *every]
                if x and fits(x, graphs[x.graph.name], given)
            )
            self.places[name] = on = next(fitting, None)
            if on and own and not own.on and all(np.shape(x) == own.shape for x in given):
                self.places[name] = None
        self._empty: dict[
            str, np.ndarray
        ] = {}  # for examples without rows, which may be given as []
        self._empty = {
            k: x.values[:0].copy() for k, x in self._listed(sample, graphs, indices).items()
        }

    def _listed(
        self, given: Mapping[str, Any], graphs: Mapping[str, Any], indices: np.ndarray
    ) -> dict[str, Listed]:
        found = {}
        for name, x in given.items():
            if on := self.places.get(name):
                place = f"{self._place}: {name!r}"
                if isinstance(x, np.ndarray) and x.ndim == 1 and not x.dtype.hasobject:
                    raise UsageError(
                        f"{place} has one number for each example, but must lie on {on}; give a "
                        "list of arrays, or end the model with GlobalPool and Dense"
                    )
                own = read_rows(on, graphs[on.graph.name], x, place, indices)
                values = own.values if len(own.values) else self._empty.get(name, own.values)
                found[name] = Listed(values, own.counts, on)
        return found

    def _graphs(self, given: Mapping[str, Any], indices: np.ndarray) -> dict[str, Any]:
        if missing := [name for name in self._flow.graphs if name not in given]:
            raise UsageError(
                f"{self._place} has the arrays {list(given)}; add {missing[0]!r}, a list with a "
                "SciPy sparse matrix for each example"
            )
        graphs = self._flow.graphs.items()
        return {k: read_graphs(x, given[k], f"{self._place}: {k!r}", indices) for k, x in graphs}

    def checked(
        self, given: Mapping[str, Any], indices: np.ndarray, check: Check
    ) -> dict[str, Any]:
        listed = self._listed(given, graphs := self._graphs(given, indices), indices)
        arrays = {
            name: listed[name].values if name in listed else _stacked(x, f"{self._place}: {name!r}")
            for name, x in given.items()
            if name not in graphs
        }

        def rows_of(name: str) -> Listed | None:
            return listed.get(name) or listed.get(name.removesuffix(" counted"))

        def numbers(name: str) -> np.ndarray:
            return indices.repeat(own.counts) if (own := rows_of(name)) else indices

        found = check(arrays, numbers).items()
        return graphs | {k: Listed(x, y.counts, y.on) if (y := rows_of(k)) else x for k, x in found}


def _stacked(x: Any, place: str) -> np.ndarray:
    try:
        return np.asarray([*x] if isinstance(x, np.ndarray) and x.dtype.hasobject else x)
    except ValueError:
        raise UsageError(
            f"{place} has arrays of unequal shapes; give all examples one shape, or give a row for "
            "each site or each connection of an example's graph"
        ) from None
