"""Seeded random models with branches, from every kind of layer."""

import functools
from dataclasses import replace

import numpy as np
from cases import pick, random_window
from graph_reference import Step, attend
from scipy import sparse

import partition as pt
from partition.ir.parts import Parts, cut_line
from partition.ir.placement import Choice, Split, possible_splits
from partition.planning.settings import Settings

KINDS = [
    "conv",
    "transposed",
    "tied",
    "sparse",
    "l2_pool",
    "contrast",
    "layer_norm",
    "batch_norm",
    "batch_norm_per_site",
    "custom_window",
    "custom_graph",
    "add",
    "concat",
    "concat_vectors",
    "activation",
    "dropout",
    "upsample",
    "conv_transpose",
    "group_norm",
    "excitation",
    "reshape",
]


def random_mask(rng, outputs, inputs):
    """With a hub on each side, a site without inputs, and an input that nobody reads."""
    mask = rng.random((outputs, inputs)) < pick(rng, 0.05, 0.2, 0.5)
    mask[rng.integers(outputs)] = mask[:, rng.integers(inputs)] = True
    if outputs > 2 and inputs > 2:
        mask[rng.integers(outputs)] = mask[:, rng.integers(inputs)] = False
    return mask


class RandomGraph:
    """Grows a model by layers of given kinds, each on the value that was made last."""

    def __init__(self, rng, kinds):
        self.rng, self.steps, self.shapes, self._values = rng, [], {}, {}
        rank = pick(rng, 1, 2, 2, 3)
        grid = (int(n) for n in rng.integers(2, [20, 8, 5][rank - 1], rank))
        last = self._input((*grid, pick(rng, 1, 2, 3)))
        for kind in kinds:
            last = getattr(self, f"_{kind}")(last)
        self.inputs = [name for name, value in self._values.items() if isinstance(value, pt.Input)]
        outputs = {last, pick(rng, *(k for k in self._values if k not in self.inputs))}
        self.model = pt.Model(
            [self._values[name] for name in self.inputs],
            {name: self._values[name] for name in sorted(outputs, key=lambda name: name != last)},
        )

    def plan(self, devices, batch, pinned=0.6):
        owners = {
            name: self.rng.integers(devices, size=shape[:-1] or shape)
            for name, shape in self.shapes.items()
            if name not in self.inputs and self.rng.random() < pinned
        }
        return pt.plan(self.model, devices, batch, owners=owners)

    def arrays(self, names, batch):
        return {n: self.rng.standard_normal((batch, *self.shapes[n]), np.float32) for n in names}

    def _input(self, shape):
        name = f"input{len(self.shapes)}"
        self._values[name], self.shapes[name] = pt.Input(shape, name), shape
        return name

    def _put(self, layer, *inputs, mask=None):
        layer = replace(layer, name=f"{type(layer).__name__}{len(self.shapes)}")
        self._values[layer.name] = layer(*(self._values[name] for name in inputs))
        self.steps.append(Step(layer, inputs, mask))
        read = {name for step in self.steps for name in step.inputs}
        starts = [x for k, x in self._values.items() if isinstance(x, pt.Input) and k in read]
        results = {step.layer.name: self._values[step.layer.name] for step in self.steps}
        self.shapes[layer.name] = pt.Model(starts, results).output_shape[layer.name]
        return layer.name

    def _options(self):
        activation = pick(self.rng, None, "tanh", "sigmoid")
        return {"use_bias": self.rng.random() < 0.8, "activation": activation}

    def _grid(self, x):
        return x if len(self.shapes[x]) > 1 else self._sparse(x)

    def _window(self, x):
        size, strides, padding, dilation = random_window(self.rng, self.shapes[x][:-1])
        return size, {"strides": strides, "padding": padding, "kernel_dilation": dilation}

    def _filters(self, kind, x):
        size, window = self._window(x := self._grid(x))
        return self._put(kind(pick(self.rng, 1, 2, 5, 9), size, **window, **self._options()), x)

    def _local(self, x):
        return self._filters(pt.Local, x)

    def _conv(self, x):
        return self._filters(pt.Conv, x)

    def _dense(self, x):
        return self._put(pt.Dense(pick(self.rng, 3, 11), **self._options()), x)

    def _transposed(self, x):
        """Back to the grid of `x`, or to another that leads to the same one."""
        code = self._local(x := self._grid(x))
        local = self.steps[-1].layer
        window = {k: getattr(local, k) for k in ("strides", "padding", "kernel_dilation")}
        window["output_grid"] = self.shapes[x][:-1]
        if self.rng.random() < 0.4:  # on a value that every device has
            code = self._put(pt.Rescale(0.5), self._input(self.shapes[code]))
            side = self._put(pt.LocalTranspose(2, local.kernel_size, **window), code)
            return self._put(
                pt.Concat(), side, self._put(pt.LocalTranspose(tied_to=local.name), local.name)
            )
        layer = pt.LocalTranspose(3, local.kernel_size, **window, **self._options())
        return self._put(layer, code)

    def _tied(self, x):
        local = self._local(x)
        code = self._activation(local) if self.rng.random() < 0.5 else local
        return self._put(pt.LocalTranspose(tied_to=local, **self._options()), code)

    def _mask(self, x):
        shape = self.shapes[x]
        return random_mask(self.rng, int(self.rng.integers(2, 24)), np.prod(shape[:-1] or shape))

    def _sparse(self, x):
        mask = self._mask(x)
        layer = pt.Sparse(pick(self.rng, 1, 2, 8), sparse.coo_array(mask), **self._options())
        return self._put(layer, x, mask=mask)

    def _pool(self, kind, x, **options):
        size, strides, padding, _ = random_window(self.rng, self.shapes[x := self._grid(x)][:-1], 1)
        return self._put(kind(size, strides=strides, padding=padding, **options), x)

    def _l2_pool(self, x):
        return self._pool(pt.L2Pool, x, epsilon=0.01)

    def _max_pool(self, x):
        return self._pool(pt.MaxPool, x)

    def _avg_pool(self, x):
        return self._pool(pt.AvgPool, x)

    def _rescale(self, x):
        return self._put(pt.Rescale(-0.7, 0.3), x)

    def _contrast(self, x):
        x = self._grid(x)
        size = tuple(pick(self.rng, 2, 3, 5) for _ in self.shapes[x][:-1])
        return self._put(pt.LocalContrastNorm(size, threshold=pick(self.rng, 0.1, 0.7)), x)

    def _layer_norm(self, x):
        return self._put(pt.LayerNorm(per_site=self.rng.random() < 0.5, epsilon=0.01), x)

    def _batch_norm(self, x):
        return self._put(pt.BatchNorm(epsilon=0.01), x)

    def _batch_norm_per_site(self, x):
        return self._put(pt.BatchNorm(per_site=True, epsilon=0.01), x)

    def _custom(self, x, connectivity, mask=None, **window):
        channels = self.shapes[x][-1] if len(self.shapes[x]) > 1 else 1
        weights = {
            "edge": pt.Weight(channels, per="connection"),
            "mix": pt.Weight((channels, 3), per="layer"),
            "own": (3,),
        }
        return self._put(
            pt.Custom(3, connectivity, attend, weights=weights, **window), x, mask=mask
        )

    def _custom_window(self, x):
        size, window = self._window(x := self._grid(x))
        return self._custom(x, size, **window)

    def _custom_graph(self, x):
        mask = self._mask(x)
        return self._custom(x, sparse.csr_array(mask), mask)

    def _beside(self, x, features):
        """Another value on the grid of `x`."""
        if len(self.shapes[x]) == 1:
            return self._put(pt.Dense(features, activation="tanh"), x)
        return self._put(pt.Local(features, (3,) * (len(self.shapes[x]) - 1), activation="tanh"), x)

    def _add(self, x):
        others = [self._beside(x, self.shapes[x][-1])]
        others += [self._input(self.shapes[x]) for _ in range(pick(self.rng, 0, 1))]
        return self._put(pt.Add(), *self.rng.permutation([x, *others]).tolist())

    def _concat(self, x):
        others = [self._beside(x, 2)]
        others += [self._input((*self.shapes[x][:-1], 3)) for _ in range(pick(self.rng, 0, 1))]
        return self._put(pt.Concat(), *self.rng.permutation([x, *others]).tolist())

    def _concat_vectors(self, x):
        vectors = [self._put(pt.Flatten(), x), self._dense(x), self._input((4,))]
        return self._put(pt.Concat(), *self.rng.permutation(vectors).tolist())

    def _upsample(self, x):
        x = self._avg_pool(x)
        factor = tuple(pick(self.rng, 1, 2, 3) for _ in self.shapes[x][:-1])
        return self._put(pt.Upsample(factor, method=pick(self.rng, "nearest", "linear")), x)

    def _conv_transpose(self, x):
        x = self._avg_pool(x)
        size, strides = (
            [pick(self.rng, *n) for _ in self.shapes[x][:-1]] for n in ((1, 2, 3), (1, 2))
        )
        window = {"strides": strides, "padding": pick(self.rng, "SAME", "VALID", "CIRCULAR", 2)}
        return self._put(pt.ConvTranspose(2, size, **window, **self._options()), x)

    def _group_norm(self, x):
        x = self._beside(x, 6)
        return self._put(pt.GroupNorm(pick(self.rng, 1, 2, 3), epsilon=0.01), x)

    def _excitation(self, x):
        """A vector that sums up all sites is brought back to each."""
        x = self._beside(x, 3) if len(self.shapes[x]) > 1 else self._sparse(x)
        vector = self._put(pt.GlobalPool(pick(self.rng, "sum", "mean", "max")), x)
        if self.rng.random() < 0.5:
            vector = self._put(pt.Dense(self.shapes[x][-1], activation="tanh"), vector)
        join = pick(self.rng, pt.Add(), pt.Multiply(vector="features"), pt.Concat())
        return self._put(join, *self.rng.permutation([x, vector]).tolist())

    def _reshape(self, x):
        *grid, features = self.shapes[x]
        shapes = (*grid[::-1], 1, features)[-4:], (features, int(np.prod(grid)))
        return self._put(pt.Reshape(shapes[int(len(grid) == 3) or self.rng.integers(2)]), x)

    def _activation(self, x):
        return self._put(pt.Activation("tanh"), x)

    def _dropout(self, x):
        return self._put(pt.Dropout(0.0), x)  # real masks have tests of their own


def random_graph(rng, kinds):
    """Those kinds of layer, in any order: on the model's input, on parts, or on sums."""
    before = pick(rng, [], [], ["local"], ["local", "dense"])
    return RandomGraph(rng, [*before, *rng.permutation(kinds)])


def some_kinds(seed, share, shares):
    """Over the `shares`, each kind comes once."""
    return np.random.default_rng(seed).permutation(KINDS)[share::shares]


def every_kind(share, shares):
    """Over the `shares`, models that hold every class of layer, but for those of graph_nets.py."""
    kinds = [*KINDS, "local", "dense", "max_pool", "avg_pool", "rescale"]
    kinds = np.random.default_rng(0).permutation(kinds)[share::shares]
    return RandomGraph(np.random.default_rng(share), ["local", *kinds])


def with_random_splits(rng, model, devices, batch, prefer=(), dtype="float32"):
    """Takes the first of `prefer` that a layer allows, or else any split. A third of the parts are
    very uneven."""
    graph = model.dataflow

    def parts(count):
        return Parts(rng.integers(devices if rng.random() < 0.67 else 2, size=count), devices)

    @functools.cache
    def usual_connections(edges):
        return parts(len(edges.columns))

    def connections(edges):
        """Mostly the same for all layers on a graph, which can then form chains."""
        return usual_connections(edges) if rng.random() < 0.8 else parts(len(edges.columns))

    def units(value):
        divisors = [n for n in range(2, value.features + 1) if value.features % n == 0]
        return parts(value.sites * rng.choice(divisors or [1]))

    def decide(node, above):
        splits = possible_splits(graph, node, not any(above))
        split = next((Split(x) for x in prefer if x in splits), None) or pick(rng, *splits)
        choice = Choice(split, parts(node.homes))
        if split is Split.FEATURES:
            return choice._replace(work=units(node))
        if split is Split.CONNECTIONS:
            return choice._replace(work=connections(node.edges or node.index.edges))
        if split is Split.INPUTS and node.kind in ("dense", "linear"):
            return choice._replace(work=units(graph.sources(node)[0]), scatter=rng.random() < 0.5)
        return choice

    return _decided(model, devices, batch, dtype, decide)


def with_splits(model, devices, batch, splits, dtype="float32"):
    """One split for each layer, whose sites are cut like a line."""
    splits = iter(splits)

    def decide(node, _):
        return Choice(Split(next(splits)), Parts(cut_line(node.sites, devices), devices))

    return _decided(model, devices, batch, dtype, decide)


def _decided(model, devices, batch, dtype, decide):
    settings = Settings.checked(model, devices, batch, None, dtype)
    return pt.Plan(model, settings, decide)
