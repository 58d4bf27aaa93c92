import json
from functools import partial

import jax
import numpy as np
import pytest
from cases import random_chain, random_plan

import partition as pt


def model(features=2, **options):
    return pt.sequential((6, 1), pt.Local(features, 3, name="a", **options))


@pytest.mark.parametrize("seed", range(20))
def test_a_saved_plan_loads_as_an_equal(seed, tmp_path):
    rng = np.random.default_rng(seed)
    plan = random_plan(rng, *random_chain(rng), seed % 5 + 1, 7, pinned=0.4)
    plan.save(tmp_path / "plan.json")
    loaded = pt.Plan.load(tmp_path / "plan.json")
    assert len({plan, loaded}) == 1
    assert json.loads(json.dumps(plan.summary())) == loaded.summary()


def test_branches_are_saved_in_any_order(tmp_path):
    a, b = pt.Input((4, 1), name="a"), pt.Input(3, name="b")
    shared = pt.Local(2, 3)(a)
    outputs = {"z": pt.Dense(2)(b), "m": pt.Dense(1)(shared), "b": shared}
    plan = pt.plan(pt.Model([b, a], outputs), 2, 1)
    plan.save(tmp_path / "plan.json")
    assert pt.Plan.load(tmp_path / "plan.json") == plan


def test_plans_differ_by_any_of_their_content():
    plans = [
        pt.plan(model(), 2, 1),
        pt.plan(model(), 3, 1),
        pt.plan(model(), 2, 2),
        pt.plan(model(3), 2, 1),
        pt.plan(model(), 2, 1, owners={"a": [0, 1] * 3}),
        pt.plan(model(activation=lambda z: z), 2, 1),
        pt.plan(model(activation=lambda z: -z), 2, 1),
    ]
    assert len({*plans, pt.plan(model(), 2, 1)}) == len(plans)


def test_the_users_functions_need_the_model_which_is_checked(tmp_path):
    own, path = model(activation=lambda z: z), tmp_path / "plan.json"
    pt.plan(own, 2, 1).save(path)
    with pytest.raises(ValueError, match=r"activation of layer 'a' is your own function.*model="):
        pt.Plan.load(path)
    assert pt.Plan.load(path, own) == pt.plan(own, 2, 1)
    with pytest.raises(ValueError, match=r"another model: it has features=2 in layer 'a' where"):
        pt.Plan.load(path, model(3, activation=lambda z: z))


def test_partial_functions_are_told_apart(tmp_path):
    def sloped(slope):
        return model(activation=partial(jax.nn.leaky_relu, negative_slope=slope))

    pt.plan(sloped(0.2), 2, 1).save(tmp_path / "plan.json")
    assert pt.Plan.load(tmp_path / "plan.json", sloped(0.2)).devices == 2
    with pytest.raises(ValueError, match=r"leaky_relu\(negative_slope=0\.2\)"):
        pt.Plan.load(tmp_path / "plan.json", sloped(0.3))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-20], "cannot be read as a saved plan"),
        (lambda text: "", "cannot be read as a saved plan"),
        (lambda text: "[]", "is not a saved plan"),
        (lambda text: text.replace('"version": ', '"version": 9'), "version 9.*upgrade"),
        (lambda text: text.replace("[3, 3]", "[3, 3000000000000]"), "do not fit layer 'a'"),
        (lambda text: text.replace('"split": "outputs"', '"split": "none"'), "do not fit"),
        (lambda text: text.replace("[0, 1]", "[0, 5]"), "names device 5"),
        (lambda text: text.replace('"local"', '"eval"'), "'eval' is unknown"),
    ],
)
def test_a_damaged_file_is_named(damage, message, tmp_path):
    path = tmp_path / "plan.json"
    pt.plan(model(), 2, 1).save(path)
    path.write_text(damage(path.read_text()))
    with pytest.raises(ValueError, match=rf"plan\.json.*{message}"):
        pt.Plan.load(path)
