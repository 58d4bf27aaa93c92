"""`pt.split` on the devices that JAX has, which `make gpu` makes accelerators."""

import flax.linen as nn
import jax
from as_jit import check, graph, graph_step, normal, with_gradients


def test_split_graphs_and_grids():
    def pooled(u, kernel):
        y = jax.lax.conv(u, kernel, (2, 1), "SAME", "highest")
        return nn.max_pool(y.transpose(0, 2, 3, 1), (3, 3), (2, 2))

    devices = [min(jax.device_count(), 4)]
    check(graph_step, normal(300, 8), *graph(300), devices=devices)
    check(with_gradients(pooled), normal(1, 4, 50, 20), normal(6, 4, 3, 3), devices=devices)
