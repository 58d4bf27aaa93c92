"""What `partition bench` counts and chooses. No test depends on a time."""

import os

import pytest
from partition.models import deepface

import partition as pt
from partition.benchmark import sizes
from partition.benchmark.cores import only_cores
from partition.benchmark.limits import Limits, StepWork, step_work
from partition.hardware.machine import cores


def test_arithmetic_leaves_out_the_inputs_gradient():
    layers = pt.Rescale(2), pt.Local(4, 3, padding="VALID"), pt.MaxPool(2), pt.Dense(5)
    plan = pt.plan(pt.sequential((10, 10, 2), *layers), 2, 7)
    local, dense = 8 * 8 * 4 * (3 * 3 * 2), 4 * 4 * 4 * 5
    assert step_work(plan).flops == 2 * 7 * (2 * local + 3 * dense)


def test_the_slower_of_arithmetic_and_memory_is_the_limit():
    assert [Limits(10, 2).seconds(StepWork(*work)) for work in ((50, 4), (50, 40))] == [5, 20]


def test_a_model_is_sized_to_the_speed_and_to_the_memory(monkeypatch):
    def size(flops, memory):
        monkeypatch.setattr(sizes, "device_memory", lambda: memory)
        return sizes.fitting_build("deepface", 128, Limits(flops, 1e12))[0].num_parameters

    full = deepface.model.num_parameters
    assert size(1e13, 1e11) == full
    assert size(1e3, 1e11) < size(1e13, 3e9) < full


@pytest.mark.parametrize("name", sizes._SMALLER)
def test_each_build_is_smaller_than_the_last(name):
    counts = [model.num_parameters for model, _ in sizes._builds(name)]
    assert counts == sorted(set(counts), reverse=True)


def test_cores_are_given_back_after_an_error():
    before = os.sched_getaffinity(0)
    with pytest.raises(KeyError), only_cores(1):
        assert cores() == 1
        raise KeyError
    assert os.sched_getaffinity(0) == before
