"""The scheduler and real shards, with many quick replicas that compute nothing."""

import random
import threading
import time
from collections import Counter
from contextlib import ExitStack

import pytest

from partition.training.server import Clocks, Receipt, Scheduler, by_home, in_order
from partition.training.server.shards import Holding, Push, Shard
from partition.workers import actors
from partition.workers.actors import answers
from partition.workers.threads import Threaded


class Counting(Shard):
    """Its weights are the pushes that it has taken."""

    def _take(self, push):
        held = self._holding
        self._holding = held._replace(weights=(*held.weights, push.gradient))


class Fake:
    """`before_push(number, order, shard)` may wait or fail. Receipts come a call late."""

    def __init__(self, number, shards, before_push):
        self.number, self.shards, self.before_push = number, shards, before_push
        self.held, self.steps, self.seen, self.views = [], 0, (), []

    def abandon(self, generation):
        pass

    def work(self, order):
        receipts, self.held = self.held, []
        if order:
            if order.fetch:
                self.seen = answers([self.shards[-1].call("fetch")])[0].weights
            self.steps += len(order.batches)
            self.views.append((self.steps - 1, self.seen))
            gradient = self.number, order.generation, tuple(order.batches)
            for part, shard in enumerate(self.shards):
                self.before_push(self.number, order, part)
                answers(
                    [shard.call("push", Push(order.generation, order.task, gradient, 0, {}, {}, 1))]
                )
            self.held = [Receipt(order.generation, order.task, [])]
        return receipts


@pytest.fixture
def start():
    with ExitStack() as stack:

        def actor(name, target):
            stack.callback((made := Threaded(name, target)).thread.join, 60)
            stack.callback(made.stop)
            return made

        def start(replicas, before_push, patience=lambda _: 60, clocks=None):
            kept = [Counting(Holding((), {}, {})) for _ in range(3)]
            shards = [actor("shard", shard) for shard in kept]
            fakes = [Fake(number, shards, before_push) for number in range(replicas)]
            members = [actor(f"replica {fake.number}", fake) for fake in fakes]
            return Scheduler(members, shards, patience, clocks), kept, fakes

        yield start


def run(scheduler, batches, size=1, deal=in_order, halted=lambda: False, **options):
    tasks, receipts = [range(i, min(i + size, batches)) for i in range(0, batches, size)], []
    scheduler.run(tasks, deal(len(tasks)), receipts.append, halted, **options)
    return sorted(receipt.task for receipt in receipts)


def taken(shard):
    return Counter((r, batch) for _, r, batches in shard.fetch().weights for batch in batches)


@pytest.mark.parametrize("seed", range(8))
def test_every_task_counts_once_on_every_shard_whatever_fails_or_is_done_twice(start, seed):
    rng, begun = random.Random(seed), []
    doomed = dict(zip(rng.sample(range(32), 6), rng.choices(range(3), k=6), strict=True))

    def before_push(number, order, part):
        begun.append(part == 0)
        if doomed.get(number) == part:  # after some shards have its push
            raise OSError("gone")
        time.sleep(rng.choice([0] * 30 + [0.02]))

    scheduler, shards, _ = start(32, before_push, patience=lambda usual: usual)
    deal = in_order if seed % 2 else lambda tasks: by_home(tasks, 32)
    for _ in range(3):
        assert run(scheduler, 301, 2, deal) == [*range(151)]
    assert scheduler.failures == 6
    assert sum(begun) > 3 * 151 + 6  # so there were copies
    once = Counter((generation, batch) for generation in range(3) for batch in range(301))
    assert [taken(shard) for shard in shards] == [once] * 3


@pytest.mark.parametrize(("bound", "size"), [(0, 1), (1, 1), (1, 2), (4, 2), (5, 3)])
def test_the_staleness_bound_always_holds(start, bound, size):
    def before_push(number, order, part):
        time.sleep(0.003 * (number == 2))

    scheduler, _, fakes = start(6, before_push, clocks=Clocks(6, bound, size))
    for _ in range(4):
        run(scheduler, 47, size)
    lags = []
    for step, seen in (view for fake in fakes for view in fake.views):
        steps = Counter(number for number, _, batches in seen for _ in batches)
        lags.append(step - min(steps[number] for number in range(6)))
    assert bound - size < max(lags) <= bound


def test_the_bound_waits_for_no_replica_that_has_failed_or_stalled(start):
    release = threading.Event()

    def before_push(number, order, part):
        if number == 0:
            raise OSError("gone")
        assert number != 1 or release.wait(60)

    scheduler, shards, _ = start(4, before_push, lambda _: 0.2, Clocks(4, 0, 1))
    assert run(scheduler, 40) == [*range(40)]
    release.set()
    assert run(scheduler, 40) == [*range(40)]
    assert set(taken(shards[0]).values()) == {1}


def test_short_tasks_make_no_long_one_late(start):
    begun = []

    def before_push(number, order, part):
        begun.append(part == 0)
        time.sleep(0.004 * len(order.batches) * (1 + number))

    scheduler, _, _ = start(2, before_push, lambda usual: 4 * usual)
    for size, tasks in [(1, 8), (20, 2), (1, 40), (20, 2)]:
        begun.clear()
        run(scheduler, size * tasks, size)
        assert size == 1 or sum(begun) == tasks  # so there was no copy


def test_after_a_warm_start_the_others_owe_no_steps(start):
    scheduler, _, fakes = start(3, lambda *_: None, clocks=Clocks(3, 0, 1))
    run(scheduler, 20, alone=True)
    assert [fake.steps for fake in fakes] == [20, 0, 0]
    run(scheduler, 30)
    assert [fake.steps for fake in fakes] == [30, 10, 10]


def test_a_halt_leaves_no_gap(start):
    pushes = []
    scheduler, shards, _ = start(8, lambda *_: pushes.append(time.sleep(0.001)))
    done = run(scheduler, 1000, halted=lambda: len(pushes) > 100)
    assert 33 < len(done) < 1000
    assert done == [*range(len(done))] == sorted(batch for _, batch in taken(shards[2]).elements())


def test_a_replica_reads_its_own_run_of_tasks_and_then_the_far_half_of_another():
    deal = by_home(12, 2)
    assert [deal(1), deal(0)] == [6, 0]
    assert [deal(1) for _ in range(11)] == [7, 8, 9, 10, 11, 3, 4, 5, 2, 1, None]


def test_a_stuck_replica_is_named_at_the_deadline_with_what_else_went_wrong(start, monkeypatch):
    monkeypatch.setattr(actors, "STALL_SECONDS", 1.0)
    release = threading.Event()
    scheduler, _, _ = start(2, lambda number, *_: 1 / 0 if number else release.wait(60))
    with pytest.raises(RuntimeError, match="replica 0 finished no step in 1 s") as error:
        run(scheduler, 2)
    release.set()
    assert error.value.__cause__.__notes__ == ["raised in replica 1"]


def test_a_shard_that_gives_no_answer_is_given_up(monkeypatch):
    monkeypatch.setattr(actors, "STALL_SECONDS", 0.2)
    shard = Threaded("shard 0", release := threading.Event())
    with pytest.raises(RuntimeError, match=r"a parameter shard gave no answer in 0\.2 s"):
        answers([shard.call("wait", 60)])
    release.set()
    shard.stop()
    shard.thread.join(60)
