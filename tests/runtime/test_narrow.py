"""Kernels in int8 and bfloat16, against weights that NumPy rounds and float64 formulas."""

import tracemalloc
from functools import partial

import graph_reference
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import KERNELS, assert_close, network, pick, random_weights, tiered
from flax import nnx
from graph_nets import random_graph_net
from graphs import random_graph, with_random_splits
from scipy import sparse

import partition as pt
from partition.runtime.loading import NarrowNetwork
from partition.runtime.network import without_weights
from partition.runtime.weights import narrow

DTYPES = ["int8", "bfloat16"]


def rounded(model, weights, dtype):
    def kernel(node, w):
        if dtype == "bfloat16":
            return w.astype(jnp.bfloat16).astype(np.float32)
        if isinstance(node.layer, pt.Sparse):
            sites = np.split(w, node.edges.starts[1:-1])
        else:
            grid = node.connectivity.grid if w.ndim > 2 else ()
            sites = w.reshape(np.prod(grid, dtype=int), -1, 1, w.shape[-1])
        scales = [abs(own).max((0, 1), initial=1e-30) / np.float32(127) for own in sites]
        pairs = zip(sites, scales, strict=True)
        return np.concatenate([np.rint(own / s) * s for own, s in pairs]).reshape(w.shape)

    found = {layer: dict(own) for layer, own in weights.items()}
    for node in model.dataflow.layers:
        shared = isinstance(node.layer, pt.Conv | pt.Custom) or (
            node.kind == "linear" and not node.is_vector
        )
        if "kernel" in node.weights and not shared:
            found[node.name]["kernel"] = kernel(node, weights[node.name]["kernel"])
    return found


def served(plan, weights, dtype, kernel):
    net = without_weights(plan, None, kernel, partial(NarrowNetwork, _stored=dtype))
    net.set_weights(weights)
    return net


def check(graph, devices, batch, dtype, kernel):
    planner = partial(with_random_splits, graph.rng) if devices > 1 else pt.plan
    plan = planner(graph.model, devices, batch)
    weights, x = random_weights(graph.rng, graph.model), graph.arrays(graph.inputs, batch)
    net, weights = served(plan, weights, dtype, kernel), rounded(graph.model, weights, dtype)
    assert_close(net.get_weights(), weights, 1e-6)
    dy = graph.arrays(graph.model.output_shape, batch)
    expected = graph_reference.output_and_gradients(
        graph.steps, graph.shapes, weights, x, dy, False
    )
    assert_close(net.predict(x), expected[0])


KINDS = ["local", "sparse", "dense", "transposed", "tied", "twins"]


def some(seed):
    rng, kind = np.random.default_rng([24, seed]), KINDS[seed % len(KINDS)]
    if kind == "twins":
        return random_graph_net(rng, [kind, "twins"])
    return random_graph(rng, [kind, pick(rng, *KINDS[:3]), "dense"])


@pytest.mark.parametrize("seed", tiered(range(24), range(5), range(12)))
def test_any_splits(seed, monkeypatch):
    monkeypatch.setattr(narrow, "_CHUNK_VALUES", 56)
    dtype = DTYPES[seed % 4 == 1]
    check(some(seed), 1 + seed % 5, (1, 3, 9)[seed // 2 % 3], dtype, KERNELS[-seed % len(KERNELS)])


@pytest.mark.parametrize("seed", tiered(range(6), []))
def test_the_cuda_kernel(seed, with_card):
    devices = min(1 + seed % 3, jax.device_count())  # a machine may have one card
    check(some(seed), devices, (1, 5, 17)[seed // 2], DTYPES[seed % 2], "cuda")


MODEL = pt.sequential(
    (40, 40, 8),
    pt.Local(16, 5, activation="relu", name="a"),
    pt.Sparse(32, sparse.random_array((200, 1600), density=0.02, rng=0), name="b"),
    pt.Dense(300, name="c"),
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    weights = random_weights(np.random.default_rng(0), MODEL)
    network(pt.plan(MODEL, 1, 2), weights).save(folder := tmp_path_factory.mktemp("saved"))
    return folder, weights


@pytest.mark.parametrize(("dtype", "size", "devices"), [("int8", 1, 2), ("bfloat16", 2, 1)])
def test_loading_makes_no_wide_copy(saved, dtype, size, devices, monkeypatch):
    monkeypatch.setattr(narrow, "_CHUNK_VALUES", 1 << 16)
    tracemalloc.start()
    net = pt.load(saved[0], devices, dtype=dtype)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    held = sum(x.nbytes for x in jax.tree.leaves(nnx.state(net)) if x.ndim)
    assert size < held / MODEL.num_parameters < size + 0.3
    assert peak < (size + 0.6) * MODEL.num_parameters
    assert_close(net.get_weights(), rounded(MODEL, saved[1], dtype), 1e-6)
    assert_close(net.weights("c"), net.get_weights()["c"], 0)


def test_it_is_for_inference(saved):
    net, x = pt.load(saved[0], outputs="a", dtype="bfloat16"), np.ones((1, 40, 40, 8), np.float32)
    with pytest.raises(ValueError, match="dtype='bfloat16' is for inference"):
        nnx.grad(lambda net: net(x).sum())(net)
    with pytest.raises(ValueError, match="dtype='bfloat16' is for inference"):
        jax.grad(lambda x: net(x).sum())(x)
    with pytest.raises(ValueError, match="dtype: 'int4' is unknown"):
        pt.load(saved[0], dtype="int4")


def test_int8_has_zeros_and_no_nan():
    plan, kernel = pt.plan(pt.sequential((3,), pt.Dense(2, name="a")), 1, 1), np.zeros((3, 2))
    net = served(plan, {"a": {"kernel": kernel, "bias": np.ones(2)}}, "int8", "auto")
    assert net.predict(np.ones((1, 3))).tolist() == [[1, 1]]
    with pytest.raises(ValueError, match="layer 'a': its kernel holds nan"):
        net.set_weights({"a": {"kernel": kernel + np.nan}})
