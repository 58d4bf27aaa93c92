"""`pt.split` stands where `jax.jit` does."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from as_jit import assert_same, check, graph, normal

import partition as pt
from partition.errors import UsageError
from partition.verification.compiled import sent_bytes

N = 200
X, (SENDERS, RECEIVERS) = normal(N, 3), graph(N)


def passed(x, s=SENDERS, r=RECEIVERS):
    return jax.ops.segment_sum(jnp.tanh(x[s]), r, N)


def test_other_indices_give_another_graph_even_if_changed_in_place():
    split, senders = pt.split(passed, 4), SENDERS.copy()
    for _ in range(2):
        assert_same(split(X, senders, RECEIVERS), passed(X, senders, RECEIVERS))
        senders[::3] = senders[::-1][::3]


def test_labels_and_counters_stay_data(caplog):
    def function(x, labels, step):
        return jnp.take_along_axis(passed(x), labels[:, None], 1) * step, x[step]

    split = pt.split(function, 4)
    split(X, np.zeros(N, np.int32), 1)
    with jax.log_compiles():
        found = split(X, np.arange(N) % 3, 7)
    assert "Compiling" not in caplog.text
    assert_same(found, function(X, np.arange(N) % 3, 7))


def test_static_and_named_arguments_and_odd_results():
    class Field:
        @pt.split(devices=3, static_argnums=(0, 2))
        def run(self, x, times, *, scale=1.0, key=None):
            """Its text."""
            for _ in range(times):
                x = passed(x) * scale
            return {"x": x, "same": key, "none": None, "weak": 2 * scale, "empty": x[:0], "one": 1}

    key, field = jax.random.key(0), Field()
    expected = jax.jit(Field.run.__wrapped__, static_argnums=(0, 2))(
        field, X, 2, scale=3.0, key=key
    )
    for found in field.run(X, 2, scale=3.0, key=key), field.run(X, key=key, times=2, scale=3.0):
        assert_same(found, expected)
        assert found["weak"].weak_type and not found["x"].weak_type
    assert Field.run.__doc__ == "Its text."
    assert pt.split(lambda: None, 2)() is None


@jax.custom_vjp
def halved(x):
    return x


halved.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))


def loss_of(function):
    return lambda x: jnp.sin(function(x, SENDERS, RECEIVERS)).sum()


AROUND = {
    "grad": lambda f: jax.grad(loss_of(f))(X),
    "jit of grad": lambda f: jax.jit(jax.grad(loss_of(f)))(X),
    "gradient alone": lambda f: jax.jit(jax.grad(lambda x: f(x).sum()))(X),
    "jvp": lambda f: jax.jvp(f, (X,), (X[::-1].copy(),)),
    "vmap": lambda f: jax.vmap(f)(normal(2, N, 3)),
    "vmap of indices": lambda f: jax.vmap(f, (None, 0))(X, np.stack([SENDERS, RECEIVERS])),
    "traced indices": lambda f: jax.jit(f)(X, SENDERS, RECEIVERS),
    "second derivative": lambda f: jax.jvp(jax.grad(loss_of(f)), (X,), (X,)),
    "vmap of grad": lambda f: jax.vmap(jax.grad(loss_of(f)))(normal(2, N, 3)),
    "scan": lambda f: jax.lax.scan(lambda x, _: (f(x), None), X, length=2)[0],
}


@pytest.mark.parametrize("name", AROUND)
def test_transformations_around_it(name):
    assert_same(AROUND[name](pt.split(passed, 3)), AROUND[name](jax.jit(passed)))


def test_a_gradient_around_it_follows_custom_rules_and_closures():
    def loss(wrap, scale):
        y, count = wrap(lambda x: (passed(halved(x * scale)), (x > 0).sum()))(X)
        return y.sum() / count

    found = jax.grad(loss, 1)(lambda f: pt.split(f, 4), 0.7)
    assert_same(found, jax.grad(loss, 1)(jax.jit, 0.7))


def test_an_effect_happens_once():
    heard = []

    def function(x):
        jax.debug.callback(heard.append, x.sum())
        return passed(x)

    split = pt.split(function, 4)
    assert_same(split(X), passed(X))
    jax.effects_barrier()
    assert len(heard) == 1
    (whole,) = split.plan(X).summary()["whole"]
    assert "side effect" in whole["reason"]


def test_a_pure_callback_runs_whole():
    check(lambda x: passed(jax.pure_callback(np.sin, x, passed(x))), X, whole=["pure_callback"])


def test_under_a_mesh_of_the_users_own():
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))):
        assert_same(pt.split(passed, 4)(X), passed(X))


def test_host_arrays_go_straight_to_their_owners():
    def function(on_edges, s, r):
        return jax.ops.segment_sum(on_edges, r, N)[s].sum()

    arguments = normal(4 * N, 64), SENDERS, RECEIVERS
    split = pt.split(function, 4)
    compiled, summary = split.lower(*arguments).compile(), split.plan(*arguments).summary()
    assert compiled.memory_analysis().argument_size_in_bytes < 0.3 * arguments[0].nbytes
    assert sent_bytes(compiled, 4) == summary["sent_bytes"] < 0.1 * arguments[0].nbytes


def test_many_peers_share_one_all_to_all(monkeypatch):
    monkeypatch.setattr("partition.ir.halos._MANY_ROUNDS", 2)
    indices = np.random.default_rng(0).integers(0, N, (2, 4 * N))
    function = jax.grad(lambda x, s, r: jnp.sin(passed(x, s, r)).sum())
    check(function, X, *indices, devices=[7])
    assert "all_to_all" in pt.split(function, 7).lower(X, *indices).as_text()


def test_a_plan_needs_no_devices_and_no_values():
    def step(u):
        for i in range(40):
            with jax.named_scope(f"block_{i}"):
                u = u + jnp.roll(u, 1, (0, 1))
        with jax.named_scope("<b>"):
            return jnp.fft.fft2(u)

    split, u = pt.split(step, 64, hardware="h100"), jax.ShapeDtypeStruct((2**15, 2**15), "f4")
    plan = split.plan(u)
    summary = plan.summary()
    (whole,) = summary["whole"]
    assert (whole["operation"], whole["bytes"]) == ("fft", 8 * 2**30)
    assert [(x["name"], x["repeats"]) for x in summary["groups"][:2]] == [
        ("<b>", 1),
        ("block_*", 40),
    ]
    assert summary["groups"][1]["needed_bytes"] == 40 * 64 * 4 * 2**15
    assert plan.fits and (plan.owners(2**15) == np.arange(2**15) // 2**9).all()
    assert len(str(plan).splitlines()) < 25 and "reads only nearby sites" in str(plan)
    assert [x["devices"] for x in plan.advice()["options"]] == [1, 2, 4, 8, 16, 32, 64]
    assert "collective_permute" in split.lower(u).as_text()


def test_what_runs_whole_is_named_by_the_users_line(tmp_path):
    functions = [
        lambda x: jnp.sort(passed(x), 0),
        lambda x: jnp.sort(passed(x), 0),
    ]
    for function in functions:
        plan = pt.split(function, 2).plan(X)
        (whole,) = plan.summary()["whole"]
        assert whole["source"] == f"{os.path.abspath(__file__)}:{function.__code__.co_firstlineno}"
    plan.save_html(tmp_path / "plan.html", title="<script>")
    page = (tmp_path / "plan.html").read_text("utf-8")
    assert "<script>" not in page and "&lt;script&gt;" in page and whole["reason"] in page


def test_mistakes():
    with pytest.raises(UsageError, match=r"function is 8.*@pt\.split\(devices=8\)"):
        pt.split(8)
    with pytest.raises(UsageError, match="devices is 0"):
        pt.split(passed, 0)
    with pytest.raises(UsageError, match="needs 99 devices"):
        pt.split(passed, 99)(X)
    with pytest.raises(TypeError, match="static_argnums"):
        pt.split(passed, 2)("text")
    with pytest.raises(UsageError, match=r"'7' is unknown.*'200'"):
        pt.split(passed, 2).plan(X).owners(7)


def test_a_mask_of_the_indices_changes_no_split():
    def energy(x, ends):
        s, r = ends
        return (jnp.exp(-((x[s] - x[r]) ** 2).sum(1)) * (s < len(x))).sum()

    def masked(x, s, r):
        return jax.ops.segment_sum(x[s] * (r < len(x))[:, None], r, len(x))

    x, targets = normal(2000, 3), np.arange(2000).repeat(4)
    ends = np.stack([(targets + np.tile([-2, -1, 1, 2], 2000)) % 2000, targets])
    for function, given in (
        (jax.grad(energy), [ends]),
        (jax.grad(energy), [[*ends]]),
        (masked, ends),
    ):
        assert check(function, x, *given, devices=[4])["needed_bytes"] < x.nbytes


def test_operations_that_need_different_axes_meet_in_an_all_to_all():
    def spectral(x, w):
        x = jax.lax.conv(x[None], w, (1, 1), "SAME")[0]
        return x + jnp.fft.irfft2(jnp.fft.rfft2(x) * 2)

    x, w = normal(8, 90, 96), normal(8, 8, 3, 3)
    assert check(spectral, x, w, devices=[4])["needed_bytes"] < 2.5 * x.nbytes
    split = pt.split(spectral, 4)
    assert sent_bytes(split.lower(x, w).compile(), 4) == split.plan(x, w).summary()["sent_bytes"]


def test_the_plan_names_what_keeps_all_axes_whole_and_results_that_are_copied():
    (whole,) = pt.split(jnp.fft.fft2, 4).plan(jnp.zeros((64, 64))).summary()["whole"]
    assert whole["operation"] == "fft"
    shifted = pt.split(lambda u: u[1:] - u[:-1], 4)
    assert "Every device gets 4.0 kB of results" in " ".join(
        str(shifted.plan(jnp.zeros(1002))).split()
    )
    assert not shifted.plan(jnp.zeros(1001)).summary()["copied_bytes"]
