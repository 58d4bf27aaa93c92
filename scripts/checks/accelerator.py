"""Checks results and speed on the accelerator that JAX finds, and prints each row when it is known.

    python scripts/checks/accelerator.py [--cpu] [--build FOLDER] [--minutes N] [PART ...]

A PART is a row, such as graphs-speed, or a word of several, such as graphs or speed. It needs the
extra "dev", and "cuda", "cuda13" or "tpu". On a GPU it uses the CUDA kernels. The exit status is 1
if a row fails or runs out of time, or 2 with no accelerator.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PYTHON = [sys.executable, "-P"]  # which imports the installed package, and not this folder's
FIND = "import jax; print(jax.default_backend(), jax.device_count(), jax.devices()[0].device_kind)"
PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}  # shards live on the CPU
LEAST_ACCURACY = {"digits": 0.95, "fashion": 0.85}
GRACE_SECONDS = 10  # for a command that is stopped to report what it has found
CHECKS_SHARE = 0.5  # of the time, if anything is timed after them


class Row(NamedTuple):
    verdict: str  # "ok", "not run", "FAILED" or "TOO SLOW"
    finding: str


@dataclass
class Session:
    logs: Path
    fashion: Path | None
    platform: str = ""
    over: threading.Event = field(default_factory=threading.Event)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def write(self, name: str, verdict: str, text: str) -> None:
        with self.lock, (self.logs / "table.txt").open("a", encoding="utf-8") as table:
            for file in sys.stdout, table:
                print(f"{name:<19} {verdict:<9} {text}".rstrip(), file=file, flush=True)


class Job(NamedTuple):
    session: Session
    name: str
    end: float

    def log(self, kind: str) -> Path:
        return self.session.logs / f"{self.name}.{kind}"

    def lines(self, kind: str) -> list[str]:
        return self.log(kind).read_text("utf-8", "replace").split("\n")

    def run(self, command: Sequence[str | Path], shown: bool = False, **settings: str) -> Row:
        """The finding is the command's last line, unless all its lines are `shown` as they come."""
        if self.session.over.is_set() or time.monotonic() > self.end - GRACE_SECONDS:
            return Row("TOO SLOW", "no time was left; run this part alone")
        usual = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1"}
        environment, done, stopped = os.environ | usual | settings, 0, None
        with self.log("out").open("w") as out, self.log("err").open("w") as errors:
            child = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=out, stderr=errors, process_group=0
            )
        try:
            while child.poll() is None and time.monotonic() < (stopped or self.end):
                time.sleep(0.2)
                late = self.session.over.is_set() or time.monotonic() > self.end - GRACE_SECONDS
                if late and not stopped:
                    stopped = time.monotonic() + GRACE_SECONDS
                    with suppress(ProcessLookupError):  # pytest then reports its failures so far
                        os.killpg(child.pid, signal.SIGINT)
                done = self._show(done, -1) if shown else 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # a stuck driver can keep even a killed one
                child.wait(1)
        verdict = "TOO SLOW" if stopped else "FAILED" if child.poll() != 0 else "ok"
        if shown:
            self._show(done, None)
        said = [] if shown else [*filter(None, self.lines("out"))]
        said = said or [*filter(None, self.lines("err"))] * (verdict == "FAILED")
        return Row(verdict, said[-1] if said else "")

    def _show(self, start: int, stop: int | None) -> int:
        for line in filter(None, new := self.lines("out")[start:stop]):
            self.session.write(self.name, "", line)
        return start + len(new)


class Tests(NamedTuple):
    files: list[str]
    on_tpu: str | None = None  # which of them, where there is no CUDA
    chosen: str = "cuda"
    sanitized: str = "not sweep"  # their marks, since a sanitizer makes them much slower

    def command(self, marks: str, chosen: str) -> list[str]:
        files = [f"tests/{file}" for file in self.files]
        return [*PYTHON, "-m", "pytest", "-q", "-m", marks, "-k", chosen, *files]


def results(tests: Tests, job: Job) -> Row:
    platform = job.session.platform
    if not (chosen := tests.on_tpu if platform == "tpu" else tests.chosen):
        return Row("not run", "it is for the CUDA kernels")
    workers = [f"-n{max(1, min((os.cpu_count() or 1) // 4, 4))}"] * (platform == "gpu")
    command = [*tests.command("", chosen), *workers]
    return job.run(command, PARTITION_TEST_PLATFORMS=PLATFORMS[platform])


def sanitizer(tool: str, tests: Tests, job: Job) -> Row:
    if job.session.platform != "gpu" or not shutil.which("compute-sanitizer"):
        return Row("not run", "it needs a GPU, and compute-sanitizer on the PATH")
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    command += ["--report-api-errors", "no", *tests.command(tests.sanitized, tests.chosen)]
    # With an allocation for each array, so that its bounds are known.
    settings = {"PARTITION_TEST_PLATFORMS": "cuda,cpu", "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    row = job.run(command, False, **settings)
    if row.verdict == "FAILED" and "Device not supported" in "".join(job.lines("out")):
        return Row("not run", "compute-sanitizer does not support this device")
    return row


def training(job: Job) -> Row:
    fashion, kernel = job.session.fashion, "cuda" if job.session.platform == "gpu" else "xla"
    model = "fashion" if fashion else "digits"
    data = [str(fashion.absolute()), "--epochs", "3"] if fashion else ["digits"]
    with tempfile.TemporaryDirectory() as out:
        command = [*PYTHON, "-m", "partition", "train", model, "--kernel", kernel, "--out", out]
        if (row := job.run([*command, "--data", *data])).verdict != "ok":
            return row
        accuracy = json.loads(Path(out, "summary.json").read_text())["test_accuracy"]
    if "failed its trial" in "".join(job.lines("err")):
        return Row("FAILED", "the portable kernel had to take over")
    least = LEAST_ACCURACY[model]
    finding = f"{model}: test accuracy {accuracy:.1%} on the {kernel} kernel (target {least:.0%})"
    return Row("ok" if accuracy >= least else "FAILED", finding)


def speed(script: str, *arguments: str) -> Callable[[Job], Row]:
    return lambda job: job.run([sys.executable, f"scripts/benchmarks/{script}", *arguments], True)


# A new row is one more entry in these tables.
KERNELS = {
    "products": Tests(  # sums.cu and outer.cu. The portable kernel's sums have no fixed order
        ["kernels/test_cuda.py", "kernels/test_operations.py"],
        on_tpu="xla and not thread_count",
        sanitized="not slow",
    ),
    "graphs": Tests(["kernels/test_on_graphs.py", "runtime/test_graph_nets.py"]),  # graph.cu
    "narrow": Tests(["runtime/test_narrow.py"]),  # narrow.cu
}
NETWORKS = Tests(
    ["accelerators/test_devices.py", "accelerators/test_cuda_networks.py"],
    on_tpu="test_devices",
    chosen="test_devices or cuda",
)
SPLIT = Tests(["accelerators/test_split.py"], on_tpu="split", chosen="split")
# On a GPU these run side by side.
CHECKS: dict[str, Callable[[Job], Row]] = {
    **{f"{name}-results": partial(results, tests) for name, tests in KERNELS.items()},
    "networks-results": partial(results, NETWORKS),
    "split-results": partial(results, SPLIT),
    "training": training,
    **{
        f"{name}-{tool}": partial(sanitizer, tool, tests)
        for tool in ("memcheck", "racecheck")
        for name, tests in KERNELS.items()
    },
}
# Each has the device to itself, and passes on the time that it does not need. The longest is last.
TIMINGS: dict[str, Callable[[Job], Row]] = {
    "narrow-speed": speed("beside_portable.py", "narrow"),
    "graphs-speed": speed("beside_portable.py", "graphs"),
    "products-speed": speed("on_accelerator.py"),
}


def build(folder: Path, job: Job) -> Row:
    """With this Python's own packages, so that it needs no network."""
    flags = "--no-index", "--no-deps", "--no-build-isolation", "--upgrade", "--target", folder
    row = job.run([sys.executable, "-m", "pip", "install", *flags, "."])
    paths = str(folder), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return row if row.verdict == "ok" else row._replace(finding=f"see {job.log('err')}")


def passes(session: Session, name: str, part: Callable[[Job], Row], end: float) -> bool:
    start = time.monotonic()
    verdict, finding = part(Job(session, name, end))
    session.write(name, verdict, f"{time.monotonic() - start:3.0f} s  {finding}")
    return verdict in ("ok", "not run")


def run_parts(session: Session, names: list[str], end: float) -> bool:
    def share(part: float) -> float:
        return time.monotonic() + part * (end - time.monotonic())

    timed, checks_end = [name for name in TIMINGS if name in names], share(CHECKS_SHARE)
    # Only one process can hold a TPU.
    with ThreadPoolExecutor(len(CHECKS) if session.platform == "gpu" else 1) as pool:
        try:
            started = [
                pool.submit(passes, session, name, part, checks_end if timed else end)
                for name, part in CHECKS.items()
                if name in names
            ]
            passed = [each.result() for each in started]
        except BaseException:
            session.over.set()
            raise
    for number, name in enumerate(timed):
        passed.append(passes(session, name, TIMINGS[name], share(1 / (len(timed) - number))))
    return all(passed)


def main() -> int:
    start, rows = time.monotonic(), [*CHECKS, *TIMINGS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(rows))
    parser.add_argument("--cpu", action="store_true", help="go on without an accelerator")
    parser.add_argument("--build", type=Path, help="first build the package into this folder")
    parser.add_argument("--minutes", type=float, default=9, help="for everything (default: 9)")
    parser.add_argument("--fashion", type=Path, help="Fashion-MNIST's files, in place of digits")
    parser.add_argument("--logs", type=Path, default=ROOT / "build" / "accelerator")
    options = parser.parse_args()
    named = {x: [row for row in rows if x in (row, *row.split("-"))] for x in options.parts}
    if unknown := [part for part, own in named.items() if not own]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(rows)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its commands end with it
    session, end = Session(options.logs.absolute(), options.fashion), start + 60 * options.minutes
    session.logs.mkdir(parents=True, exist_ok=True)

    verdict, found = Job(session, "device", min(end, start + 120)).run([*PYTHON, "-c", FIND])
    if verdict != "ok":
        session.write("device", verdict, found)
        return 1
    session.platform, count, kind = found.split(maxsplit=2)
    if session.platform == "cpu" and not options.cpu:
        parser.error('JAX finds no accelerator; install the extra "cuda" or "tpu", or give --cpu')
    session.write("device", "ok", f"{count} × {kind}. All output is in {session.logs}")
    if options.build and not passes(
        session, "build", partial(build, options.build.absolute()), end
    ):
        return 1
    return int(not run_parts(session, [x for own in named.values() for x in own] or rows, end))


if __name__ == "__main__":
    sys.exit(main())
