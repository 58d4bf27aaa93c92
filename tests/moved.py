"""What a compiled step really moves, counted from its text."""

import math
import re

import jax
import numpy as np
from flax import nnx

import partition as pt

COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-\w+)(?:-start)?\((.*)"
)
WIDTHS = {"f32": 4, "u16": 2}


def compiled_step(plan):
    net = nnx.eval_shape(lambda: pt.Network(plan, rngs=nnx.Rngs(0)))
    structure, weights, tables = nnx.split(net, nnx.Param, ...)

    def loss(weights, tables, x):
        outputs = nnx.merge(structure, weights, tables, copy=True)(x)
        return sum((y**2).mean() for y in jax.tree.leaves(outputs))

    x = {
        node.name: jax.ShapeDtypeStruct((plan.batch_size, *node.shape), np.float32)
        for node in plan.dataflow.inputs
    }
    return jax.jit(jax.value_and_grad(loss)).lower(weights, tables, x).compile().as_text()


def moved_bytes(plan):
    """A permute counts its size times its pairs; any other, its result's size times the devices."""
    text = compiled_step(plan)
    trips = dict(re.findall(r'body=(%[\w.-]+).*known_trip_count":\{"n":"(\d+)"', text))
    blocks = filter(str.strip, text.split("\n\n"))
    return sum(int(trips.get(block.split()[0], 1)) * _moved(plan, block) for block in blocks)


def _moved(plan, text):
    total = 0
    for result, kind, rest in COLLECTIVE.findall(text):
        shapes = re.findall(r"(\w+)\[([\d,]*)\]", result)
        size = sum(
            WIDTHS[dtype] * math.prod(map(int, filter(None, dims.split(","))))
            for dtype, dims in shapes
        )
        if kind == "collective-permute":
            total += size * re.search(r"source_target_pairs=\{(.*?\})\}", rest)[1].count("{")
        else:
            total += size * plan.devices
    return total
