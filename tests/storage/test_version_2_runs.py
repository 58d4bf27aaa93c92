"""Runs whose checkpoints have format 2, which every release must resume. They are never made again.

Each is two epochs of `train` below on 3 devices. Those named `*_shards` ran under Downpour, whose
shards then each ran the optimiser on their own part. `lazy` ran as `pt.lazy` does now.
"""

import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from cases import assert_close, tiered
from flax import nnx
from scipy import sparse

import partition as pt
from partition.storage import Checkpoints, read_run

FILES = Path(__file__).parent / "version_2" / "runs"
X, Y = np.sin(np.arange(168.0) ** 2).reshape(12, 7, 2), np.arange(12) % 3
IDS = sparse.csr_array(X.reshape(12, 14) * (abs(X.reshape(12, 14)) > 0.97))
LAYERS = pt.Conv(2, 2, name="c"), pt.Local(2, 3, activation="tanh", name="a"), pt.Dense(3, name="b")
LOCAL, WORDS = pt.sequential((7, 2), *LAYERS), pt.Input((14,), sparse=True)
WIDE = pt.Model(WORDS, pt.Dense(3, name="b")(WORDS))
FACTORED = optax.adafactor(0.1, min_dim_size_to_factor=2)
OPTIMISERS = {
    "public": FACTORED,
    "factored_shards": FACTORED,
    "clipped_shards": optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.5, 0.9)),
    "novograd_shards": optax.novograd(0.1),
    "muon_shards": optax.contrib.muon(0.1),
    "lazy": pt.lazy(optax.adam(0.05, eps=1e-3)),
    "best": optax.inject_hyperparams(optax.sgd)(0.5, 0.9),  # with a patience of 5
}


def train(name, folder, epochs=3, devices=3, **options):
    model, x, size = (WIDE, IDS, 4) if name == "lazy" else (LOCAL, X, 12)
    usual = {"optimizer": OPTIMISERS[name], "batch_size": size, "resume": bool(folder)}
    usual |= {"strategy": pt.Downpour(1, overlap=False)} if name.endswith("_shards") else {}
    return pt.train(model, (x, Y), epochs=epochs, devices=devices, out=folder, **usual | options)


def copied(name, tmp_path):
    return Path(shutil.copytree(FILES / name, tmp_path / name))


def saved_state(folder):
    return dict(Checkpoints(folder / "checkpoints").newest().group("state"))


def gradient(net):
    def loss(net):
        return optax.softmax_cross_entropy_with_integer_labels(net(X), Y).mean()

    return net.as_weights(nnx.jit(nnx.grad(loss))(net))


@pytest.mark.parametrize("name", tiered(["public", "lazy", "best"], ["lazy"]))
def test_it_ends_as_an_unbroken_run(name, tmp_path):
    run = train(name, folder := copied(name, tmp_path), devices=2)
    assert run.history[:2] == read_run(FILES / name).history
    assert_close(pt.load(folder).get_weights(), train(name, None).network.get_weights())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["clipped_shards", "novograd_shards"])
def test_the_shards_states_become_one(name, tmp_path):
    """NovoGrad's shards each have the squared norm of their part."""
    folder, optimizer = copied(name, tmp_path), OPTIMISERS[name]
    net, saved = pt.load(folder), saved_state(folder)

    def leaf(path, like):
        own = saved[jax.tree_util.keystr(path)]
        return own if own.shape == like.shape else own.sum()

    state = jax.tree.map_with_path(leaf, optimizer.init(weights := net.get_weights()))
    updates, _ = jax.jit(optimizer.update)(gradient(net), state, weights)
    found = train(name, folder, devices=2).network.get_weights()
    assert_close(found, jax.tree.map(np.add, weights, updates))


@pytest.mark.slow
def test_every_replica_of_diloco_goes_on_from_the_converted_state(tmp_path, caplog):
    folder = copied("novograd_shards", tmp_path)
    train("novograd_shards", folder, batch_size=6, strategy=pt.DiLoCo(2, inner_steps=1))
    counts = [x for name, x in saved_state(folder).items() if name.endswith(".count")]
    assert counts == [3, 3] and "starts anew" not in caplog.text


def test_the_first_releases_network_opens_whole():
    folder = FILES.parents[2] / "training/released/after"
    with np.load(folder / "network.npz") as saved:
        for number, weights in enumerate(pt.load(folder).get_weights().values()):
            np.testing.assert_equal(
                weights, {k: saved[f"{number}.{k}"] for k in ("kernel", "bias")}
            )


@pytest.mark.slow
def test_a_state_that_was_never_kept_starts_anew_and_is_named(tmp_path, caplog):
    """Muon took the stored kernel of "a" for a matrix. For its public shape it runs Adam."""
    run = train("muon_shards", copied("muon_shards", tmp_path))
    assert "nu['a']['kernel']. That starts anew" in caplog.text and "['b']" not in caplog.text
    assert run.history[2]["loss"] < run.history[1]["loss"]


@pytest.mark.slow
def test_the_best_weights_outlive_a_resume_without_patience(tmp_path, capsys):
    folder = copied("best", tmp_path)
    train("best", folder, optimizer=optax.inject_hyperparams(optax.sgd)(0.25, 0.9))
    assert "learning_rate is now 0.25, and was 0.5" in capsys.readouterr().err
    best = pt.load(FILES / "best").get_weights()
    assert_close(pt.load(folder / "best_network").get_weights(), best, 0)


@pytest.mark.parametrize("version", tiered([1, 2], [2]))
def test_adafactors_estimates_are_put_in_the_public_order(version, tmp_path, caplog):
    """After a step at rest, each factor is its old value times Adafactor's decay.

    `released/factored` has format 1, and ran for one step under `Sync`.
    """
    source = FILES / "factored_shards"
    source = FILES.parents[2] / "training/released/factored" if version == 1 else source
    folder = Path(shutil.copytree(source, tmp_path / "run"))
    old, model, steps = saved_state(folder), pt.load(folder).plan.model, version
    options = {"loss": lambda net, batch: 0 * net(batch["x"]).sum(1), "optimizer": FACTORED}
    options |= {"epochs": steps + 1, "batch_size": 6 * version, "out": folder, "resume": True}
    with pytest.raises(ValueError, match="resume it once with devices=3"):
        pt.train(model, X[: 6 * version], devices=2, **options)
    pt.train(model, X[: 6 * version], devices=3, **options)
    new, decay = saved_state(folder), 1 - (steps + 1) ** -0.8
    assert "starts anew" not in caplog.text and new["[0].count"] == steps + 1
    # The bias of "a" has 7 sites of 2 features, which lay in 9 rows, with zeros in the padding.
    by_feature, by_site = (f"[0].{factor}['a']['bias']" for factor in ("v_row", "v_col"))
    assert_close(new[by_site] / decay / old[by_site][old[by_site] > 1e-20], np.ones(7))
    total = old[by_feature].reshape(-1, 2).mean(0) * 9 / 7
    assert_close(new[by_feature] / decay / total, np.ones(2))
    if version == 2:  # one kernel was on one shard alone, and another was not factored
        shared, plain = "[0].v_row['c']['kernel']", old["[0].v['b']['kernel']"]
        assert_close(new[shared].ravel() / decay / old[shared][old[shared] > 1e-20], np.ones(4))
        assert_close(new["[0].v_col['b']['kernel']"] / decay / plain.mean(1), np.ones(14))
