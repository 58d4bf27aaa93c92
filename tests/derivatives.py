"""Compares a network's higher derivatives with those of float64 formulas."""

import graph_reference
import jax
import jax.numpy as jnp
import numpy as np
from cases import network, random_weights
from flax import nnx


def derivatives(outputs, weights, x, dw, dx):
    """Of `outputs(weights, x)`. Each of the last three is a tree like the weights."""

    def loss(weights, x):
        return sum(jnp.sin(y).mean() for y in outputs(weights, x).values())

    def penalty(weights):
        return sum((g**2).sum() for g in jax.grad(loss, 1)(weights, x).values())

    def one(x):
        return jax.grad(loss)(weights, jax.tree.map(lambda x: x[None], x))

    forward = jax.jvp(outputs, (weights, x), (dw, dx))[1]
    hessian = jax.jvp(jax.grad(loss), (weights, x), (dw, dx))[1]
    return forward, hessian, jax.grad(penalty)(weights), jax.vmap(one)(x)


def check(graph, plan, kernel, training):
    weights, direction = (random_weights(graph.rng, graph.model) for _ in range(2))
    x, dx = (graph.arrays(graph.inputs, 3) for _ in range(2))
    net = network(plan, weights, kernel=kernel)
    net.train() if training else net.eval()
    structure, state, rest = nnx.split(net, nnx.Param, ...)

    @jax.jit
    def run(state, rest, *others):
        def outputs(state, x):
            return nnx.merge(structure, state, rest, copy=True)(x)

        forward, *trees = derivatives(outputs, state, *others)
        return forward, *map(nnx.merge(structure, state, rest).as_weights, trees)

    found = run(state, rest, x, nnx.state(network(plan, direction, kernel=kernel), nnx.Param), dx)

    def trained(tree):
        return {n: {k: own[k] for k in own.keys() - {"mean", "var"}} for n, own in tree.items()}

    def formulas(own, x):
        whole = {name: weights[name] | own[name] for name in own}
        values = graph_reference.forward(graph.steps, graph.shapes, whole, x, training)
        return {name: values[name] for name in graph.model.output_shape}

    with jax.enable_x64(), jax.numpy_rank_promotion("allow"):
        given = jax.tree.map(np.float64, (trained(weights), x, trained(direction), dx))
        expected = jax.device_get(jax.jit(derivatives, static_argnums=0)(formulas, *given))
    for kind in zip(found, expected, strict=True):
        scale = max(np.abs(leaf).max(initial=0) for leaf in jax.tree.leaves(kind[1]))
        scale = scale or 1e-3  # where a random model makes all of them zero, so must ours be
        graph_reference.assert_agrees(*jax.tree.map(lambda x, s=scale: np.asarray(x) / s, kind))
