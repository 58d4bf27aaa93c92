"""Any optimiser, on any input, plan and strategy, against Optax itself on `get_weights()`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import assert_close, random_weights, tiered
from optax import contrib
from scipy import sparse

import partition as pt

WIDTH, SIZE, RNG = 23, 3, np.random.default_rng(0)
IDS = RNG.standard_normal((4 * SIZE, WIDTH), np.float32) * (RNG.random((4 * SIZE, WIDTH)) < 0.12)
SITES, Y = RNG.standard_normal((4 * SIZE, 7, 1), np.float32), RNG.standard_normal((4 * SIZE, 2))
ALONE = pt.Downpour(1, overlap=False)


def model(is_sparse):
    ids, sites = pt.Input((WIDTH,), "ids", sparse=is_sparse), pt.Input((7, 1), "sites")
    local = pt.Local(2, 1, activation="tanh", name="local")(sites)
    ends = pt.Dense(2, name="wide")(ids), pt.Dense(2, use_bias=False, name="deep")(local)
    return pt.Model([ids, sites], pt.Add()(*ends))


WEIGHTS = random_weights(RNG, model(False))


@jax.jit
@jax.value_and_grad
def loss_and_gradient(w, rows):
    ids, sites, y = (jnp.asarray(x)[rows] for x in (IDS, SITES, Y))
    local = jnp.tanh(sites * w["local"]["kernel"].reshape(1, 7, 2) + w["local"]["bias"][None])
    wide = ids @ w["wide"]["kernel"] + w["wide"]["bias"][None]
    return ((wide + local.reshape(SIZE, 14) @ w["deep"]["kernel"] - y) ** 2).mean()


def by_optax(optimizer, lazy=False):
    """With `lazy`, the rows that a batch does not touch are put back after each step."""
    weights, state, update = WEIGHTS, optimizer.init(WEIGHTS), jax.jit(optimizer.update)
    plain = not isinstance(optimizer, optax.GradientTransformationExtraArgs | optax.MultiSteps)
    for epoch in range(2):
        for rows in np.random.default_rng([0, epoch]).permutation(len(Y)).reshape(-1, SIZE):
            loss, gradient = loss_and_gradient(weights, rows)
            updates, after = update(gradient, state, weights, **{} if plain else {"value": loss})
            after, touched = (jax.tree.map(np.add, weights, updates), after), IDS[rows].any(0)

            def kept(path, new, old, touched=touched):
                own = lazy and jax.tree_util.keystr(path).endswith("['wide']['kernel']")
                return np.where(touched[:, None], new, old) if own else new

            weights, state = jax.tree.map_with_path(kept, after, (weights, state))
    return weights


def train(optimizer, is_sparse=True, strategy=None, devices=1, epochs=2, **options):
    strategy = strategy or pt.Sync()
    data = {"ids": sparse.csr_array(IDS) if is_sparse else IDS, "sites": SITES, "y": Y}
    options |= {"loss": "squared_error", "weights": WEIGHTS, "strategy": strategy}
    # Seven sites on several devices leave padding.
    owners = {"local": np.arange(7) % devices}
    plan = pt.plan(model(is_sparse), devices, SIZE // strategy.replicas, owners=owners)
    return pt.train(plan, data, epochs=epochs, optimizer=optimizer, **options).network.get_weights()


def by_layer(wide, others):
    return optax.multi_transform({0: wide, 1: others}, {"wide": 0, "local": 1, "deep": 1})


def late_constant(updates, count, weights=None):
    """A trial of a few steps would not show what this does."""
    return jax.tree.map(lambda x: x + 0.1 * (count > 4), updates), count + 1


def listed_momentum(updates, state, weights=None):
    leaves, structure = jax.tree.flatten(updates)
    state = [0.9 * old + new for old, new in zip(state, leaves, strict=True)]
    return structure.unflatten(state), state


CLIP, SGD, ADAM = optax.clip_by_global_norm(0.3), optax.sgd(0.1), optax.adam(0.05, eps=1e-3)
LATE = optax.GradientTransformation(lambda _: jnp.int32(0), late_constant)
LISTED = optax.GradientTransformation(
    lambda weights: [*map(jnp.zeros_like, jax.tree.leaves(weights))], listed_momentum
)
FTRL = pt.ftrl(0.1, l1=0.01, l2=0.1)
# Those that need only the touched rows of the sparse input's kernel.
QUICK = {
    "sgd": optax.sgd(optax.linear_schedule(0.2, 0.1, 5)),
    "adagrad": optax.adagrad(0.1),
    "ftrl": FTRL,
    "clipped": optax.chain(CLIP, SGD),
    "guarded": optax.apply_if_finite(optax.chain(optax.clip(0.2), SGD), 1),
    "wide and deep": by_layer(FTRL, optax.lamb(0.05)),
    "injected ftrl": optax.inject_hyperparams(pt.ftrl)(0.1, l1=0.01),
    "plateau": optax.chain(SGD, contrib.reduce_on_plateau(0.5, patience=1)),
    "polyak": optax.polyak_sgd(0.5),
}
OPTIMISERS = QUICK | {
    "momentum": optax.sgd(0.1, 0.9),
    "accumulated": optax.MultiSteps(optax.chain(CLIP, SGD), 2),
    "adamw by axes": optax.adamw(
        0.05, eps=1e-3, mask=lambda w: jax.tree.map(lambda x: x.ndim > 2, w)
    ),
    "decay by size": optax.chain(
        optax.add_decayed_weights(1, lambda w: jax.tree.map(lambda x: x.size > 30, w)), SGD
    ),
    "rmsprop": optax.rmsprop(0.01, eps=1e-3),
    "constant, then norm": optax.chain(LATE, CLIP, SGD),
    "listed": optax.chain(LISTED, SGD),
    "lamb": optax.lamb(0.05, eps=1e-3),
    "novograd": optax.novograd(0.05),
    "adafactor": optax.adafactor(0.05, min_dim_size_to_factor=2),
    "noise": optax.noisy_sgd(0.1, key=0),
    "lbfgs without a search": optax.lbfgs(0.05, memory_size=2, linesearch=None),
}
WAYS = [*itertools.product([True, False], [pt.Sync(), pt.Sync(3), ALONE], [1, 2, 3])]
FIRST_TIER = {
    "momentum": (True, pt.Sync(), 1),
    "accumulated": (True, ALONE, 2),
    "constant, then norm": (False, pt.Sync(), 3),
    "polyak": (True, ALONE, 3),
    "wide and deep": (True, pt.Sync(), 1),
}


@pytest.mark.parametrize("name", FIRST_TIER)
def test_known_hard_cases(name):
    assert_close(train(OPTIMISERS[name], *FIRST_TIER[name]), by_optax(OPTIMISERS[name]))


@pytest.mark.parametrize("seed", tiered(range(6 * len(OPTIMISERS)), [9], range(21)))
def test_random_inputs_plans_and_strategies_with_a_resume(seed, tmp_path):
    optimizer = [*OPTIMISERS.values()][seed % len(OPTIMISERS)]
    rng = np.random.default_rng(seed)
    (is_sparse, *first), (_, *second) = (WAYS[i] for i in rng.integers(len(WAYS), size=2))
    train(optimizer, is_sparse, *first, epochs=1, out=tmp_path)
    found = train(optimizer, is_sparse, *second, out=tmp_path, resume=True)
    assert_close(found, by_optax(optimizer))


class Pulled(Exception):
    pass


@pytest.mark.parametrize("name", OPTIMISERS)
def test_only_touched_rows_are_updated_wherever_that_is_exact(name, monkeypatch):
    def stop(self, job, backend):
        raise Pulled(job.pulled)

    monkeypatch.setattr(pt.Sync, "_start", stop)
    with pytest.raises(Pulled) as caught:
        train(OPTIMISERS[name], devices=2)
    assert caught.value.args[0] == ("wide",) * (name in QUICK)


LAZY = {
    "inside": (optax.chain(CLIP, pt.lazy(ADAM)), optax.chain(CLIP, ADAM), ALONE, 2),
    "outside": (
        pt.lazy(optax.adamw(0.05, weight_decay=1)),
        optax.adamw(0.05, weight_decay=1),
        None,
        3,
    ),
    "by layer": (by_layer(pt.lazy(ADAM), SGD), by_layer(ADAM, SGD), ALONE, 1),
}


@pytest.mark.parametrize("name", tiered(LAZY, ["inside"]))
def test_lazy_leaves_untouched_rows_and_their_state(name):
    lazy, plain, *way = LAZY[name]
    assert_close(train(lazy, True, *way), by_optax(plain, lazy=True))


@pytest.mark.slow
def test_lazy_changes_nothing_for_a_dense_input():
    assert_close(train(pt.lazy(ADAM), False), by_optax(ADAM))


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (pt.lazy(optax.MultiSteps(ADAM, 2)), "saves up gradients.*leave out pt.lazy"),
        (pt.lazy(optax.chain(optax.apply_every(2), SGD)), "saves up gradients"),
        (optax.MultiSteps(pt.lazy(ADAM), 2), "cannot keep to the touched rows of 'wide'"),
        (optax.chain(optax.add_decayed_weights(1), pt.lazy(SGD), optax.trace(0.9)), "cannot keep"),
        (pt.lazy(OPTIMISERS["lamb"]), "takes its norm"),
        (pt.lazy(OPTIMISERS["adafactor"]), "uses the weights' shapes"),
        (optax.lbfgs(), r"value_fn.*use strategy=pt\.Sandblaster"),
        (optax.lookahead(SGD, 2, 0.5), "lookahead needs two sets of weights"),
        (optax.multi_transform({0: SGD}, {"other": 0}), "labels follow get_weights"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_work(optimizer, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(optimizer, out=tmp_path / "run")
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(("optimizer", "told"), [(ADAM, True), (pt.lazy(ADAM), False)])
def test_a_user_with_a_wide_input_is_told_of_lazy(optimizer, told, caplog):
    x = pt.Input((20_000,), sparse=True)
    data = sparse.eye_array(4, 20_000, format="csr"), Y[:4]
    pt.train(pt.Model(x, pt.Dense(2)(x)), data, epochs=1, loss="squared_error", optimizer=optimizer)
    assert ("pt.lazy(optimizer) (--lazy)" in caplog.text) == told


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (SGD, {"n_fetch": 3, "n_push": 2, "local_learning_rate": 0.2}),
        pytest.param(QUICK["clipped"], {"n_fetch": 4}, marks=pytest.mark.slow),
    ],
)
def test_a_replica_keeps_pulled_rows_between_fetches_as_it_does_dense_ones(optimizer, options):
    strategy = pt.Downpour(1, overlap=False, **options)
    assert_close(train(optimizer, True, strategy, 2), train(optimizer, False, strategy))
