"""A product as a list of connections, for one CUDA kernel at a time and for a float64 loop."""

from typing import NamedTuple

import numpy as np
import stand_in

from partition.kernels.cuda import launch
from partition.kernels.cuda.schedule import schedule
from partition.kernels.cuda.tiles import TF32, Workload


class Case(NamedTuple):
    targets: np.ndarray
    sources: np.ndarray
    x: np.ndarray
    w: np.ndarray
    bias: np.ndarray
    dy: np.ndarray

    @classmethod
    def of(cls, rng, targets, sources, channels, features, batch):
        sites, inputs = targets.max() + 1, sources.max() + 1
        x, w = (inputs, channels, batch), (len(targets), channels, features)
        shapes = x, w, (sites, features), (sites, features, batch)
        drawn = (rng.standard_normal(shape, np.float32).view(np.int32) for shape in shapes)
        # With the last bit set there are no ties, which cards round in different ways.
        return cls(targets, sources, *((bits | 1).view(np.float32) for bits in drawn))

    @classmethod
    def random(cls, rng, sites, inputs, *sizes, density=0.3):
        """The last site of either end is a hub."""
        mask = rng.random((sites, inputs)) < density
        mask[-1] = mask[:, -1] = True
        return cls.of(rng, *np.nonzero(mask), *sizes)

    def task(self, product, precision=TF32):
        count, channels, features = self.w.shape
        batch = self.x.shape[2]
        if product == "input_gradient":
            sizes = len(self.x), count, features, channels, batch
            return Workload("sums", *sizes, precision, transposed=True)
        entry = "sums" if product == "forward" else "outer"
        return Workload(entry, len(self.dy), count, channels, features, batch, precision)

    def schedule(self, product):
        if product == "input_gradient":
            return schedule(self.sources, self.targets, len(self.x), len(self.dy))
        return schedule(self.targets, self.sources, len(self.dy), len(self.x))

    def run(self, product, tile):
        given = stand_in.card(), tile, self.schedule(product)
        if product == "weight_gradient":
            return np.asarray(launch.outer(*given, self.x, self.dy, self.w.shape))
        read, result = (self.x, self.dy) if product == "forward" else (self.dy, self.x)
        return np.asarray(launch.sums(*given, read, self.w, self.bias, (len(result),)))

    def expected(self, product, rounded=np.float64):
        x, w, dy = map(rounded, (self.x, self.w, self.dy))
        y, dx, dw = np.zeros(dy.shape) + self.bias[:, :, None], np.zeros(x.shape), np.zeros(w.shape)
        for i, (target, source) in enumerate(zip(self.targets, self.sources, strict=True)):
            y[target] += w[i].T @ x[source]
            dx[source] += w[i] @ dy[target]
            dw[i] = x[source] @ dy[target].T
        return {"forward": y, "input_gradient": dx, "weight_gradient": dw}[product]
