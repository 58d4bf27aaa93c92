"""Cuts hosts off, or kills them, at random moments of runs on Ray, and checks what each run counts.

    python scripts/network/outages.py [--runs 30] [--at-once 3] [--first 0]

Each example has a weight of its own, which every update that includes the example lowers by 1. So
at the end all must be minus the number of epochs. A run must finish, or else end with an error that
says how to resume, and then finish. See hosts.py for what the machine needs.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optax
from hosts import Hosts, hosts_of, wait_until

import partition as pt

EXAMPLES, BATCH, REPLICAS, STEP_SECONDS = 120, 4, 2, 0.15
DEADLINE = 600  # seconds, after which a run counts as hung
STRATEGIES = "diloco", "quorum", "diloco", "downpour", "sync"


class Trial(NamedTuple):
    strategy: str
    parts: int
    host: int  # the first is the head and the driver's, and has the first shard
    killed: bool  # if so, a new host comes after the outage
    start: float  # seconds after the first epoch
    seconds: float
    delay: float = 0.0
    silent: float | None = None  # in place of the seconds after which a process counts as lost

    def __str__(self) -> str:
        what = "killed, and replaced after" if self.killed else "cut off for"
        return (
            f"{self.strategy}, {self.parts} parts, {1e3 * self.delay:g} ms: host {self.host + 1} "
            f"{what} {self.seconds:.0f} s"
        )


def draw(seed: int) -> Trial:
    rng, strategy = random.Random(seed), STRATEGIES[seed % len(STRATEGIES)]
    host, killed = rng.choice([0, 1, 1, 2, 2]), rng.random() < 1 / 3
    when = rng.uniform(0, 6), rng.uniform(5, 60)
    return Trial(strategy, rng.choice([1, 2]), host, killed, *when, rng.choice([0, 0.05]))


class Slow:
    def __len__(self) -> int:
        return EXAMPLES

    def __getitem__(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        time.sleep(STEP_SECONDS)
        return {"x": np.eye(EXAMPLES, dtype=np.float32)[indices, :, None]}


def train(trial: Trial, folder: Path, address: str) -> None:
    """Until a few epochs after the network is whole again."""
    from partition.workers.ray import processes

    processes.SILENT_SECONDS = trial.silent or processes.SILENT_SECONDS
    sign, after = optax.sign_sgd(1.0), []
    strategy = {
        "diloco": pt.DiLoCo(REPLICAS, inner_steps=4, outer_optimizer=sign),
        "quorum": pt.DiLoCo(REPLICAS, inner_steps=4, outer_optimizer=sign, quorum=1),
        "downpour": pt.Downpour(REPLICAS),
        "sync": pt.Sync(REPLICAS),
    }[trial.strategy]

    def on_epoch(run: Any) -> None:
        (folder / "begun").touch()
        after.append((folder / "whole").exists())
        if sum(after) >= 4:
            run.stop()

    model = pt.sequential((EXAMPLES, 1), pt.Local(1, 1, use_bias=False, name="counts"))
    run = pt.train(
        pt.plan(model, trial.parts, BATCH),
        Slow(),
        epochs=10_000,
        loss=lambda net, batch: net(batch["x"]).sum((1, 2)),
        optimizer=sign,
        weights={"counts": {"kernel": np.zeros((EXAMPLES, 1, 1, 1))}},
        strategy=strategy,  # type: ignore[arg-type]
        on_epoch=on_epoch,
        backend="ray",
        address=address,
        out=folder / "run",
        resume=True,
    )
    counts = np.unique(-run.network.get_weights()["counts"]["kernel"]).tolist()
    (folder / "result.json").write_text(json.dumps(run.summary | {"counts": counts}))


def drive(hosts: Hosts, trial: Trial, folder: Path) -> "subprocess.Popen[str]":
    given = json.dumps([trial, str(folder), hosts.head])
    return hosts[0].start([sys.executable, __file__, "--train", given], folder / "driver.log")


def disturb(hosts: Hosts, trial: Trial, driver: "subprocess.Popen[str]") -> None:
    begun, victim = hosts.folder / "begun", hosts[trial.host]
    wait_until(lambda: begun.exists() or driver.poll() is not None, "no epoch has ended")
    time.sleep(trial.start)
    if not trial.killed:
        victim.cut_off()
        time.sleep(trial.seconds)
        return victim.cut_off(False)
    victim.kill()
    if trial.host:
        time.sleep(trial.seconds)
        hosts.join_ray([hosts.add()])


def check(trial: Trial) -> dict[str, Any]:
    """Gives the run's summary, with how it `went`. Raises an error if it went wrong."""
    with hosts_of(REPLICAS + 1, trial.delay, 0.001 * bool(trial.delay)) as hosts:
        folder, went = hosts.folder, "finished"
        try:
            hosts.start_ray()
            disturb(hosts, trial, driver := drive(hosts, trial, folder))
            (folder / "whole").touch()
            if driver.wait(DEADLINE):
                said = (folder / "driver.log").read_text().strip().splitlines()[-1]
                went = "resumed after " + ("its driver's death" if trial.killed else repr(said))
                assert "resume=True" in said or (trial.killed and not trial.host), "no clear error"
                with hosts_of(REPLICAS + 1) as others:
                    others.start_ray()
                    assert not drive(others, trial, folder).wait(DEADLINE), "it did not resume"
            result = json.loads((folder / "result.json").read_text())
            assert result["counts"] == [result["epochs"]], f"it has miscounted: {result}"
        except Exception as error:
            error.add_note("".join(path.read_text()[-5000:] for path in folder.glob("driver.log")))
            raise
        history = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
        return result | {"went": went, "longest": np.diff([x["seconds"] for x in history]).max()}


def report(seed: int) -> bool:
    try:
        found = check(trial := draw(seed))
    except Exception as error:
        print(f"{seed}. {trial}: FAILED, {error!r}", *getattr(error, "__notes__", ()), flush=True)
        return False
    print(
        f"{seed}. {trial}: {found['went']}, with {found['failed_replicas']} replicas and "
        f"{found['lost_updates']} updates lost; its longest epoch took {found['longest']:.0f} s",
        flush=True,
    )
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description="Cut hosts off and kill them at random.")
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--first", type=int, default=0, help="the first run's seed")
    parser.add_argument("--at-once", type=int, default=3)
    parser.add_argument("--train", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        trial, folder, address = options.train
        train(Trial(*trial), Path(folder), address)
        return 0
    with ThreadPoolExecutor(options.at_once) as pool:
        passed = [*pool.map(report, range(options.first, options.first + options.runs))]
    print(f"{sum(passed)} of {len(passed)} runs passed")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
