"""Seeded random networks on graphs and in time."""

import copy
import itertools
from dataclasses import replace

import graph_reference
import jax.numpy as jnp
import numpy as np
from cases import network, output_and_gradients, pick, random_weights
from graph_reference import Cell, Step
from graphs import RandomGraph, random_mask
from scipy import sparse

import partition as pt

KINDS = ["linear", "propagate", "attention", "messages", "synapses", "gate", "twins", "scan"]


def mixing(a, b):
    return jnp.concatenate([jnp.tanh(a) * b.sum(), b[:1] / jnp.sqrt(1 + a @ a)])


class RandomGraphNet(RandomGraph):
    def __init__(self, rng, kinds):
        self._numbers, self._square = itertools.count(), False
        super().__init__(rng, kinds)

    def plan(self, devices, batch, pinned=0.6):
        owners = {
            node.name: node.index.of_rows(self.rng.integers(devices, size=node.homes)).reshape(
                node.grid
            )
            for node in self.model.dataflow.layers
            if not node.follows and self.rng.random() < pinned
        }
        return pt.plan(self.model, devices, batch, owners=owners)

    def _input(self, shape, name=None):
        name = name or f"input{next(self._numbers)}"
        self._values[name], self.shapes[name] = pt.Input(shape, name), shape
        return name

    def _put(self, layer, *inputs, mask=None):
        layer = replace(layer, name=f"{type(layer).__name__}{next(self._numbers)}")
        self.steps.append(Step(layer, inputs, mask))
        if not inputs:
            shape = (layer.array if isinstance(layer, pt.Constant) else layer.init).shape
            self._values[layer.name] = layer
            self.shapes[layer.name] = shape if mask is None else (len(mask), *shape[1:])
            return layer.name
        return self._keep(layer.name, layer(*(self._values[name] for name in inputs)))

    def _keep(self, name, value):
        self._values[name] = value
        inputs = {k: x for k, x in self._values.items() if isinstance(x, pt.Input)}
        results = {k: x for k, x in self._values.items() if k not in inputs}
        results |= {k: pt.Rescale(1)(x) for k, x in inputs.items()}
        self.shapes[name] = pt.Model([*inputs.values()], results).output_shape[name]
        return name

    def _options(self):
        return super()._options() | pick(self.rng, {}, {}, {"activation": "relu"})

    def _size(self, x):
        """Its sites and features."""
        shape = self.shapes[x]
        return (int(np.prod(shape[:-1])), shape[-1]) if len(shape) > 1 else (shape[0], 1)

    def _matrix(self, x):
        sites = self._size(x)[0]
        targets = (
            sites if self._square or self.rng.random() < 0.5 else int(self.rng.integers(2, 14))
        )
        while not (mask := random_mask(self.rng, targets, sites)).any():
            pass
        return mask * self.rng.uniform(-1, 1, mask.shape).astype(np.float32)

    def _along(self, kind, matrix, *inputs, **options):
        given = pick(self.rng, sparse.csr_array, sparse.coo_matrix, np.asarray)(matrix)
        return self._put(kind(given, **options), *inputs, mask=matrix)

    def _fixed(self, rows, features):
        """A value that is the same for all examples."""
        array = self.rng.standard_normal((rows, features), np.float32)
        groups = self.rng.integers(3, size=rows)
        grouped = pt.Parameter(np.ones((3, features)), groups=groups), groups
        layer, mask = pick(
            self.rng, (pt.Constant(array), array), (pt.Parameter(array), None), grouped
        )
        return self._put(layer, mask=mask)

    def _beside_it(self, rows, features):
        fixed = self._square or self.rng.random() < 0.5
        return self._fixed(rows, features) if fixed else self._input((rows, features))

    def _linear(self, x, features=None):
        return self._put(pt.Linear(features or pick(self.rng, 1, 3, 8, 20), **self._options()), x)

    def _propagate(self, x):
        return self._along(pt.Propagate, self._matrix(x), x)

    def _attention(self, x):
        heads, x = pick(self.rng, 1, 2, 3), self._propagate(x)
        matrix, x = self._matrix(x), self._linear(x, heads * pick(self.rng, 1, 2, 8))
        scores = self._along(pt.Gather, matrix, self._linear(x, heads))
        own = self._along(pt.Gather, matrix, self._along(pt.Propagate, matrix, x), end="target")
        scores = self._put(pt.Add(), scores, self._linear(own, heads))
        return self._along(pt.Propagate, matrix, x, self._along(pt.EdgeSoftmax, matrix, scores))

    def _messages(self, x):
        matrix = self._matrix(x)
        e = self._along(pt.Gather, matrix, x)
        e = self._linear(self._put(pt.Concat(), self._beside_it(self.shapes[e][0], 2), e), 5)
        norm = pt.LayerNorm(over="features", per_site=self.rng.random() < 0.3, epsilon=0.01)
        e = self._put(pick(self.rng, norm, norm, pt.BatchNorm(epsilon=0.01), pt.Local(2, 1)), e)
        return self._along(pt.Aggregate, matrix, e, reduce=pick(self.rng, "sum", "mean", "max"))

    def _chain(self, x):
        """Functions of rows between gathers and sums, of which something else reads one."""
        matrix = self._matrix(x)
        own = self._along(pt.Gather, matrix, self._along(pt.Propagate, matrix, x), end="target")
        given = self._beside_it(self.shapes[own][0], 2)
        e = self._put(pt.Concat(), self._along(pt.Gather, matrix, x), own, given)
        first = self._put(pt.Linear(4, activation="tanh"), e)
        e = self._put(pt.LayerNorm(over="features", epsilon=0.01), self._linear(first, 5))
        e = self._linear(self._put(pt.Map(mixing), e, given), 3)
        sums = [self._along(pt.Aggregate, matrix, e, reduce=how) for how in ("sum", "mean")]
        how = pick(self.rng, "sum", "max")
        return self._put(pt.Concat(), *sums, self._along(pt.Aggregate, matrix, first, reduce=how))

    def _synapses(self, x):
        matrix = self._matrix(x)
        count = np.count_nonzero(matrix)
        w = self._put(pt.Multiply(), self._fixed(count, 1), self._beside_it(count, 1))
        return self._along(pt.Propagate, matrix, x, w)

    def _gate(self, x):
        rows, features = self._size(x := self._propagate(x))
        side = self._put(pt.Map(mixing), self._beside_it(rows, 2), self._beside_it(rows, 1))
        y = self._put(pt.Multiply(), self._linear(side, pick(self.rng, 1, features)), x)
        return self._put(pt.Map(mixing), y, self._beside_it(rows, 2))

    def _twins(self, x):
        """A layer, and another that is tied to it."""
        first = pick(self.rng, self._local, self._conv, self._sparse, self._dense, self._linear)(x)
        layer, (source,), mask = self.steps[-1]
        other = self._linear(source, self.shapes[source][-1])
        return self._put(
            pt.Add(), first, self._put(replace(layer, tied_to=first), other, mask=mask)
        )

    def _scan(self, x):
        shape, steps, name = (
            self.shapes[x := self._propagate(x)],
            pick(self.rng, 1, 2, 3),
            f"scan{next(self._numbers)}",
        )
        cell = copy.copy(self)
        cell.steps, cell._values, cell._square = [], {}, True
        state, drive, fixed = (cell._input(shape) for _ in range(3))
        y = cell._put(pt.Concat(), state, cell._put(pt.Multiply(), drive, fixed))
        y = getattr(cell, pick(self.rng, "_propagate", "_attention", "_messages", "_synapses"))(y)
        y = cell._put(
            pt.Linear(shape[-1], activation="tanh"),
            pick(self.rng, cell._batch_norm, cell._layer_norm)(y),
        )
        outputs = {state: y, "seen": cell._put(pt.Sparse(2, mask := cell._mask(y)), y, mask=mask)}
        values = cell._values
        model = pt.Model(
            [values[k] for k in (state, drive, fixed)], {k: values[y] for k, y in outputs.items()}
        )
        given = {drive: self._input((steps, *shape)), fixed: self._beside_it(*shape)}
        given[state] = x
        if self.rng.random() < 0.7:  # the state starts at zero, or as a constant
            given[fixed] = self._put(pt.Add(), given.pop(state), given[fixed])
            given |= {state: self._fixed(*shape)} if self.rng.random() < 0.5 else {}
        scan = pt.Scan(model, steps=steps, return_sequences=self.rng.random() < 0.5, name=name)
        results = scan(**{key: self._values[source] for key, source in given.items()})
        self.steps.append(
            Step(
                scan, (*given.values(),), Cell(cell.steps, [*given], [state, drive, fixed], outputs)
            )
        )
        key = pick(self.rng, *outputs)
        return self._linear(self._keep(f"{name}.{key}", results[key]))


def check_against_float64(graph, plan, kernel):
    weights, batch = random_weights(graph.rng, graph.model), plan.batch_size
    x, dy = graph.arrays(graph.inputs, batch), graph.arrays(graph.model.output_shape, batch)
    expected = graph_reference.output_and_gradients(graph.steps, graph.shapes, weights, x, dy, True)
    found = output_and_gradients(network(plan, weights, kernel=kernel), x, dy)
    graph_reference.assert_agrees(found, expected)


def random_graph_net(rng, kinds):
    return RandomGraphNet(rng, [*pick(rng, [], [], ["local"], ["dense"]), *rng.permutation(kinds)])
