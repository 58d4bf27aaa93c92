"""A saved model knows a user's functions by what they compute."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import tiered
from scipy import sparse

import partition as pt

OTHER = "saved for another model: the (activation|function) of layer 'own' is not the saved"


def activated(function):
    return pt.sequential(3, pt.Dense(2, activation=function, name="own"))


def mapped(function):
    x = pt.Input((4, 3))
    return pt.Model(x, pt.Map(function, name="own")(x, pt.Dense(2)(x)))


def custom(function, reads=3):
    weights = {"w": pt.Weight((2,), per="connection"), "b": (2,)}
    return pt.sequential((4, 2), pt.Custom(2, reads, function, weights=weights, name="own"))


def on_graph(function):
    return custom(function, sparse.csr_array(np.tri(4)))


def times(factor):
    return lambda v: factor * v


def reopened(path, first, second):
    pt.plan(first, 1, 2).save(path / "plan.json")
    return pt.Plan.load(path / "plan.json", second)


DIFFERENT = {
    "body": (activated, lambda v: v, lambda v: 2 * v),
    "closure": (activated, times(1.0), times(1.01)),
    "array": (activated, times(jnp.ones(())), times(jnp.full((), 2.0))),
    "tiny results": (activated, times(1e-12), times(2e-12)),
    "negative": (activated, lambda v: v, lambda v: abs(v)),
    "large": (activated, lambda v: v, lambda v: jnp.minimum(v, 1000)),
    "small": (activated, lambda v: v / (abs(v) + 1e-6), lambda v: v / (abs(v) + 1e-8)),
    "gelu": (activated, lambda v: jax.nn.gelu(v), lambda v: jax.nn.gelu(v, approximate=False)),
    "nan": (activated, lambda v: jnp.sqrt(v), lambda v: jnp.sqrt(jnp.maximum(v, 0))),
    "fails": (activated, lambda v: v, lambda v: v.nothing),
    "beside nan": (mapped, lambda a, b: jnp.log(a).sum(), lambda a, b: jnp.log2(a).sum()),
    "order": (mapped, lambda a, b: a * b[0], lambda a, b: a[::-1] * b[0]),
    "vector": (mapped, lambda a, b: a * b[0], lambda a, b: a * b[1]),
    "weights": (custom, lambda w, x, m: x[0] + w["b"], lambda w, x, m: x[0] + w["w"][0]),
    "mask": (on_graph, lambda w, x, m: x.sum(0) / m.sum(), lambda w, x, m: x.sum(0) / len(m)),
}


@pytest.mark.parametrize("case", tiered(DIFFERENT, ["closure", "array", "nan", "vector", "mask"]))
def test_another_function_is_refused(case, tmp_path):
    build, first, second = DIFFERENT[case]
    assert reopened(tmp_path, build(first), build(first)).model == build(first)
    with pytest.raises(ValueError, match=OTHER):
        pt.Plan.load(tmp_path / "plan.json", build(second))


def doubled(v):
    return v + v


def lower_cos(v):
    """As on a CPU that rounds it the other way."""
    return jnp.where(v == 0, 1, jnp.nextafter(jnp.cos(v), -1))


SAME = {
    "renamed": (doubled, partial(jnp.multiply, 2)),
    "rounded": (lambda v: jnp.tanh(v), lambda v: 2 * jax.nn.sigmoid(2 * v) - 1),
    "nan": (lambda v: jnp.log(v), lambda v: jnp.log2(v) * np.float32(np.log(2))),
    "cancels": (lambda v: (1 - jnp.cos(v)) / v**2, lambda v: (1 - lower_cos(v)) / v**2),
    "phase": (lambda v: jnp.sin(v / 3 * 7), lambda v: jnp.sin(v * 7 / 3)),
}


@pytest.mark.parametrize("case", tiered(SAME, ["renamed", "phase"]))
def test_an_equal_function_is_taken(case, tmp_path):
    first, second = map(activated, SAME[case])
    assert reopened(tmp_path, first, second).model is second


def test_the_saved_numbers_never_change():
    """A file of version 3, which is never made again."""
    path = Path(__file__).parent / "version_3/plan.json"
    assert pt.Plan.load(path, of_each_kind(0.5)).devices == 1
    with pytest.raises(ValueError, match="is not the saved"):
        pt.Plan.load(path, of_each_kind(0.6))


def of_each_kind(slope):
    return pt.sequential(
        (4, 2),
        custom(lambda w, x, m: (w["w"] * x).sum(0) / m.sum() + w["b"]).dataflow.layers[0].layer,
        pt.Map(lambda a: a[0] * a),
        pt.Activation(lambda v: jnp.maximum(v, slope * v)),
    )


def test_an_older_file_goes_by_name(tmp_path):
    pt.plan(activated(doubled), 1, 2).save(path := tmp_path / "plan.json")
    saved = json.loads(path.read_text())
    assert saved["version"] == 3
    del saved["model"]["layers"][0]["arguments"]["activation"]["behaviour"]
    path.write_text(json.dumps(saved | {"version": 2}))
    assert pt.Plan.load(path, activated(doubled)).model == activated(doubled)
    with pytest.raises(ValueError, match="'doubled'"):
        pt.Plan.load(path, activated(lambda v: v))


def test_a_network_and_a_run_know_their_functions(tmp_path):
    data = np.ones((4, 3)), np.arange(4) % 2
    train = partial(pt.train, data=data, batch_size=2, out=tmp_path, resume=True)
    train(activated(lambda v: v), epochs=1)
    with pytest.raises(ValueError, match=OTHER + ".*inputs of about 1; pass"):
        pt.load(tmp_path, model=activated(lambda v: 2 * v))
    (tmp_path / "plan.json").unlink()  # so that only the checkpoint can tell
    with pytest.raises(ValueError, match=f"resume: .*{OTHER}"):
        train(activated(lambda v: 2 * v), epochs=2)
    assert pt.load(tmp_path, model=activated(jnp.positive)).predict(data[0]).shape == (4, 2)


def test_saving_and_opening_while_jax_traces(tmp_path):
    def running_sum(a, b):
        return jax.lax.scan(lambda total, x: (total + x, total), b[0], a)[1]

    def traced(x):
        reopened(tmp_path, mapped(running_sum), mapped(running_sum))
        return x

    jax.eval_shape(jax.vmap(traced), np.ones(2))
    with pytest.raises(ValueError, match=OTHER):
        pt.Plan.load(tmp_path / "plan.json", mapped(lambda a, b: a))


@pytest.mark.slow
def test_saving_a_plan_starts_no_devices(tmp_path):
    script = """
import sys, partition as pt
def reopened(activation):
    model = pt.sequential(3, pt.Dense(2, activation=activation))
    pt.plan(model, 3, 2).save("plan.json")
    pt.Plan.load("plan.json", model)
reopened("gelu")
assert "jax" not in sys.modules
reopened(lambda v: 2 * v)
assert '"behaviour": [[' in open("plan.json").read()
pt.use_cpu_devices(3)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
