import threading

import pytest

from partition.training import threads


def test_every_task_is_done_once():
    results = []
    threads.share_out(range(2000), [lambda task: task] * 8, results.append)
    assert sorted(results) == list(range(2000))


def test_a_stuck_worker_is_named_at_the_deadline(monkeypatch):
    monkeypatch.setattr(threads, "STALL_SECONDS", 0.3)
    monkeypatch.setattr(threads, "_GRACE_SECONDS", 0.1)
    release = threading.Event()
    with pytest.raises(RuntimeError, match=r"replica 0 finished no step in 0\.3 s"):
        threads.share_out([1], [lambda _: release.wait(60)], print)
    release.set()


def test_an_error_arrives_while_another_worker_is_stuck(monkeypatch):
    monkeypatch.setattr(threads, "_GRACE_SECONDS", 0.1)
    release, returned = threading.Event(), []
    workers = [lambda _: returned.append(release.wait(60)), lambda _: 1 / 0]
    with pytest.raises(ZeroDivisionError, match="raised in replica 1"):
        threads.share_out([1, 2], workers, print)
    assert not returned
    release.set()
