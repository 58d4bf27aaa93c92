"""Other people's models, as their own libraries write them, for `pt.split`.

Each function gives `(apply, params, *inputs)`. It imports its own library, which the package does
not need: pip install equinox jraph dm-haiku e3nn-jax ase matscipy; pip install --no-deps nequix
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.spatial import KDTree

Case = tuple[Any, ...]


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def _drawn(init: Callable[..., Any], *inputs: Any) -> Any:
    """Random weights in a model's shapes. Its own initialisers take long to compile."""
    random = np.random.default_rng(1)

    def draw(x: Any) -> np.ndarray:
        fan_in = max(np.prod(x.shape[:-1][-3:]), 4)
        return (random.normal(size=x.shape) / fan_in**0.5).astype(x.dtype)

    return jax.tree.map(draw, jax.eval_shape(init, jax.random.key(0), *inputs))


def adam_step(apply: Callable[..., Any], params: Any) -> tuple[Callable[..., Any], Any]:
    """A whole training step, and the optimiser's first state."""
    optimizer = optax.adam(1e-3, eps=1e-4)

    def step(params: Any, state: Any, *inputs: Any) -> Any:
        def loss(params: Any) -> Any:
            return sum(jnp.mean((y - 1) ** 2) for y in jax.tree.leaves(apply(params, *inputs)))

        value, gradients = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    shapes = jax.eval_shape(optimizer.init, params)
    return step, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)


class UNet(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def block(x: jax.Array, width: int) -> jax.Array:
            for _ in range(2):
                x = nn.relu(nn.GroupNorm(2)(nn.Conv(width, (3, 3))(x)))
            return x

        skips = []
        for width in self.widths[:-1]:
            skips.append(block(x, width))
            x = nn.max_pool(skips[-1], (2, 2), (2, 2))
        x = block(x, self.widths[-1])
        for skip in reversed(skips):
            x = nn.ConvTranspose(skip.shape[-1], (2, 2), (2, 2))(x)
            x = block(jnp.concatenate([x, skip], -1), skip.shape[-1])
        return nn.Conv(2, (1, 1))(x)


def unet(side: int = 512, widths: tuple[int, ...] = (32, 64, 128, 256)) -> Case:
    model, x = UNet(widths), _normal(1, side, side, 3)
    return model.apply, _drawn(model.init, x), x


def local_net(side: int = 48, batch: int = 8) -> Case:
    model = nn.Sequential(
        [
            nn.ConvLocal(8, (3, 3)),
            nn.relu,
            nn.ConvLocal(8, (3, 3), strides=2),
            nn.relu,
            lambda x: x.reshape(len(x), -1),
            nn.Dense(10),
        ]
    )
    x = _normal(batch, side, side, 3)
    return model.apply, _drawn(model.init, x), x


def volume_net(side: int = 48) -> Case:
    import equinox as eqx

    def make(key: jax.Array) -> Any:
        keys = jax.random.split(key, 4)
        layers = [
            eqx.nn.Conv3d(2, 8, 3, padding="SAME", padding_mode="CIRCULAR", key=keys[0]),
            eqx.nn.GroupNorm(2, 8),
            eqx.nn.Lambda(jax.nn.gelu),
            eqx.nn.Conv3d(8, 8, 3, padding=2, dilation=2, groups=2, key=keys[1]),
            eqx.nn.AvgPool3d(2, 2),
            eqx.nn.ConvTranspose3d(8, 4, 3, 2, key=keys[2]),
            eqx.nn.Conv3d(4, 1, 3, 2, key=keys[3]),
        ]
        return eqx.nn.Sequential(layers)

    params, rest = eqx.partition(make(jax.random.key(0)), eqx.is_array)
    return lambda params, x: eqx.combine(params, rest)(x), params, _normal(2, side, side, side)


def wave(side: int = 512, steps: int = 50) -> Case:
    """The field that a source makes in a medium, and what four receivers hear of it."""

    def apply(speed: jax.Array, pulse: jax.Array) -> Any:
        def step(fields: Any, source: jax.Array) -> Any:
            before, u = fields
            around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
            after = (2 * u - before).at[1:-1, 1:-1].add(speed[1:-1, 1:-1] ** 2 * around)
            after = after.at[side // 2, side // 2].add(source)
            return (u, after), after[side // 2 + np.arange(-2, 2), side // 2 + 1]

        (_, u), heard = jax.lax.scan(step, (jnp.zeros_like(speed),) * 2, pulse)
        return u, heard

    return apply, 0.5 + _normal(side, side) / 50, np.sin(np.arange(steps, dtype=np.float32) / 2)


def _graphs(sites: int, features: int) -> Any:
    """Three clouds of points with their nearest neighbours, and jraph's padding."""
    import jraph

    def cloud(count: int) -> Any:
        points = np.random.default_rng(count).random((count, 2))
        senders = KDTree(points).query(points, 6)[1].ravel().astype(np.int32)
        arrays = _normal(count, features), _normal(len(senders), features)
        receivers = np.arange(count, dtype=np.int32).repeat(6)
        counts = np.array([count]), np.array([len(senders)])
        return jraph.GraphsTuple(*arrays, receivers, senders, _normal(1, features), *counts)

    batch = jraph.batch_np([cloud(sites // 2), cloud(sites // 3), cloud(sites // 6)])
    return jraph.pad_with_graphs(batch, sites + 8, 7 * sites, 4)


def graph_network(sites: int = 10_000, width: int = 64, blocks: int = 3) -> Case:
    import haiku as hk
    import jraph

    def net(graph: Any) -> Any:
        for _ in range(blocks):
            mlps = (hk.nets.MLP([width, width], activation=jnp.tanh) for _ in range(3))
            updates = (jraph.concatenated_args(mlp) for mlp in mlps)
            means = dict.fromkeys(("nodes_for_globals", "edges_for_globals"), jraph.segment_mean)
            graph = jraph.GraphNetwork(
                *updates, **{f"aggregate_{k}_fn": x for k, x in means.items()}
            )(graph)
        return graph.nodes, graph.globals

    model, graph = hk.without_apply_rng(hk.transform(net)), _graphs(sites, width)
    return model.apply, _drawn(model.init, graph), graph


def attention_network(sites: int = 10_000, width: int = 64) -> Case:
    import haiku as hk
    import jraph

    def logits(senders: Any, receivers: Any, edges: Any) -> Any:
        return jax.nn.leaky_relu(
            hk.Linear(1, with_bias=False)(jnp.concatenate([senders, receivers], -1))
        )

    def net(graph: Any) -> Any:
        for _ in range(2):
            graph = jraph.GAT(hk.Linear(width), logits, jax.nn.elu)(graph)
        return graph.nodes

    model, graph = hk.without_apply_rng(hk.transform(net)), _graphs(sites, width)
    return model.apply, _drawn(model.init, graph), graph


def silicon(cells: int | tuple[int, int, int], cutoff: float, species: int = 0) -> Any:
    """A slightly shaken crystal with eight atoms in a cell, as Nequix takes it."""
    import jraph
    from ase.build import bulk
    from matscipy.neighbours import neighbour_list

    atoms = bulk("Si", cubic=True).repeat(cells)
    atoms.rattle(0.05, seed=0)
    receivers, senders, shifts = neighbour_list("ijS", atoms, cutoff)
    nodes = {"species": np.full(len(atoms), species), "positions": atoms.positions}
    cell, counts = {"cell": atoms.cell.array[None]}, np.array([[len(atoms)], [len(senders)]])
    graph = jraph.GraphsTuple(nodes, {"shifts": 1.0 * shifts}, receivers, senders, cell, *counts)
    graph = jraph.pad_with_graphs(graph, len(atoms) + 8, len(senders) + 64)
    return jax.tree.map(lambda x: np.asarray(x, f"{x.dtype.kind}4"), graph)


def nequix(cells: int | tuple[int, int, int] = 3, weights: str | None = None) -> Case:
    """Energies, forces and stresses: with the published `weights`, or a small random model."""
    from nequix.model import Nequix, load_model

    if weights:
        model, settings = load_model(weights)
        graph = silicon(cells, model.cutoff, sorted(settings["atomic_numbers"]).index(14))
    else:
        sizes = {"lmax": 1, "hidden_irreps": "4x0e + 4x1o", "n_layers": 2, "radial_mlp_size": 8}
        model = Nequix(
            jax.random.key(0), 3, cutoff=4.0, radial_mlp_layers=1, layer_norm=True, **sizes
        )
        graph = silicon(cells, model.cutoff)
    return lambda model, graph: model(graph), model, graph
