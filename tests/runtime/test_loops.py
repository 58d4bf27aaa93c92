"""What a `Scan` and a stack of blocks share, keep and send."""

import jax
import numpy as np
import pytest
from cases import assert_close, network, output_and_gradients, random_weights
from flax import nnx
from moved import moved_bytes
from partition.models import connectome, meshgraphnet
from scipy import sparse

import partition as pt
from partition.verification.compiled import compile_step, memory_bytes, sent_bytes, trace_step


def ring(sites):
    return sparse.diags_array([1.0, -2.0, 0.5], offsets=[-2, 1, 3], shape=(sites, sites)).tocsr()


def test_the_program_does_not_grow_with_the_steps():
    plans = [pt.plan(connectome.build(ring(30), steps), 3, 2) for steps in (10, 1000)]
    short, long = (trace_step(plan).lower().as_text().count("\n") for plan in plans)
    assert short == long
    assert sent_bytes(compile_step(plans[1]), 3) == plans[1].summary()["sent_bytes"]


@pytest.mark.optimised
def test_only_the_state_of_each_step_is_kept():
    v, x = pt.Input((1000, 2), "v"), pt.Input((1000, 2))
    wide = pt.Linear(64, activation="tanh")(pt.Gather(ring(1000))(pt.Add()(v, x)))
    cell = pt.Model([v, x], {"v": pt.Linear(2)(pt.Aggregate(ring(1000))(wide))})
    plans = [pt.plan(pt.Model(x, pt.Scan(cell, steps=n)(x=x)), 1, 4) for n in (10, 110)]
    state = 1000 * 2 * 4 * 4
    for short, long in (
        [memory_bytes(compile_step(plan)) for plan in plans],
        [max(plan.summary()["memory_bytes"]) for plan in plans],
    ):
        assert state <= (long - short) / 100 <= 1.1 * state


def test_layers_on_one_graph_share_their_tables_and_a_values_halo():
    def plan(readers):
        x, graph = pt.Input((40, 2)), ring(40)
        y = pt.Linear(2, name="y")(x)
        results = [pt.Propagate(graph)(y), pt.Aggregate(graph)(pt.Gather(graph)(y))]
        return pt.plan(pt.Model(x, pt.Add()(*(results * 2)[: 4 : 3 - readers])), 4, 1)

    one, two = plan(1), plan(2)
    assert two.summary()["sent_bytes"] == one.summary()["sent_bytes"] == moved_bytes(two)
    models = (meshgraphnet.build(ring(40), blocks=n, width=2) for n in (1, 4))
    nets = (nnx.eval_shape(lambda m=m: network(pt.plan(m, 4, 1))) for m in models)
    assert len({len(jax.tree.leaves(nnx.split(net, nnx.Param, ...)[2])) for net in nets}) == 1


@pytest.mark.parametrize("devices", [1, 3])
def test_each_step_has_a_mask_of_its_own(devices):
    x = pt.Input((200, 1))
    cell = pt.Model(x, {"y": pt.Propagate(ring(200))(pt.Dropout(0.5)(pt.Linear(1)(x)))})
    model = pt.Model(x, pt.Scan(cell, steps=3, return_sequences=True)(x=x)["y"])
    owners = {"propagate_0": np.arange(200) % devices}
    plan, ones = pt.plan(model, devices, 2, owners=owners), np.ones((2, 200, 1), np.float32)
    y = np.asarray(network(plan)(ones))
    assert len({each.tobytes() for each in y.reshape(6, 200)}) == 6
    assert_close(y, network(pt.plan(model, 1, 2))(ones))


def test_a_sequence_of_vectors():
    h, x, sequence = pt.Input((5,), "h"), pt.Input((3,)), pt.Input((4, 3))
    cell = pt.Model([h, x], {"h": pt.Dense(5, activation="tanh", name="a")(pt.Concat()(h, x))})
    model = pt.Model(sequence, pt.Scan(cell, steps=4, return_sequences=True)(x=sequence)["h"])
    rng = np.random.default_rng(0)
    weights, given = random_weights(rng, model), rng.standard_normal((2, 4, 3), np.float32)
    states = [np.zeros((2, 5))]
    for t in range(4):
        joined = np.hstack([states[-1], given[:, t]])
        states.append(np.tanh(joined @ weights["a"]["kernel"] + weights["a"]["bias"]))
    for devices in (1, 3):
        assert_close(network(pt.plan(model, devices, 2), weights)(given), np.stack(states[1:], 1))


def tight(model, devices, share):
    """A plan with that share of the memory that it would like, and the plan that has enough."""
    roomy = pt.plan(model, devices, 1, hardware="cpu")
    share *= max(roomy.summary()["memory_bytes"]) / roomy.costs.capacity()
    hardware = pt.Hardware("cpu", memory=share * roomy.hardware.memory)
    return pt.plan(model, devices, 1, hardware=hardware), roomy


@pytest.mark.slow
def test_recomputing_changes_no_result_and_sends_no_more():
    rng, model = np.random.default_rng(0), meshgraphnet.build(ring(3000), blocks=6, width=4)
    plans = tight(model, 2, 0.7)
    assert [bool(plan.step.recomputed) for plan in plans] == [True, False]
    assert "recomputes" in str(plans[0])
    weights, (x, dy) = random_weights(rng, model), rng.standard_normal((2, 1, 3000, 1), np.float32)
    assert_close(*(output_and_gradients(network(plan, weights), x, dy) for plan in plans))
    assert moved_bytes(plans[0]) == plans[0].summary()["sent_bytes"]


@pytest.mark.slow
@pytest.mark.optimised
def test_recomputing_saves_the_memory_that_is_predicted():
    for plan in tight(meshgraphnet.build(ring(5000), blocks=8, width=32), 1, 0.5):
        predicted = max(plan.summary()["memory_bytes"])
        assert memory_bytes(compile_step(plan)) == pytest.approx(predicted, rel=0.2)
