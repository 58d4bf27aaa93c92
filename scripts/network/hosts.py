"""Hosts on one machine, joined by a bridge that reaches nothing else, for tests and benchmarks.

Each host has its own network, processes and name. They need Linux, and Debian's packages iproute2,
nftables, vde-switch and vde-wirefilter. Everything ends with the process that made them.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from partition.workers.ray.connection import private_environment

_SECONDS = 120  # for any command
_PIPES: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
# The first process of its namespaces. When its input ends, it takes all the others with it.
_HOLD = ["--pid", "--fork", "--kill-child", "--mount-proc", "bash", "-c", "echo; cat; true"]
PORT = 6379


class Host:
    """Namespaces, within those of `outer` if that is given."""

    def __init__(self, folder: Path, name: str, outer: "Host | None" = None) -> None:
        self.name, self.folder, self._started = name, folder, list[subprocess.Popen[str]]()
        kinds = ["--net", "--uts", *([] if outer else ["--map-root-user"])]
        within = outer._enter("--user") if outer else []
        self._holder = subprocess.Popen([*within, "unshare", *kinds, *_HOLD], **_PIPES)
        assert self._holder.stdout and self._holder.stdout.readline(), "unshare has failed"
        pid = self._holder.pid
        self.pid = int(Path(f"/proc/{pid}/task/{pid}/children").read_text())
        self.environment = private_environment(folder, "secret") | {"JAX_PLATFORMS": "cpu"}
        self.environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        self.environment |= {"RAY_TMPDIR": str(folder / "t")}
        self.environment["PATH"] += f":/usr/sbin:{Path(sys.executable).parent}"
        self.address, self.cores = "", os.sched_getaffinity(0)
        self.niceness = 15 if outer else 0  # the wires come first, or they would drop packets

    def run(self, script: str, kinds: str = "--all") -> str:
        command = [*self._enter(kinds), "bash", "-ec", script]
        done = subprocess.run(
            command, env=self.environment, capture_output=True, text=True, timeout=_SECONDS
        )
        if done.returncode:
            raise RuntimeError(f"{self.name}: {script}\n{done.stdout}{done.stderr}")
        return done.stdout

    def start(self, command: Sequence[Any], log: Path | None = None) -> "subprocess.Popen[str]":
        cores = ",".join(map(str, self.cores))
        pinned = ["nice", f"-{self.niceness}", "taskset", "-c", cores, *map(str, command)]
        with (log or self.folder / f"{self.name}.log").open("a") as file:
            output: dict[str, Any] = {"stdout": file, "stderr": file, "text": True}
            process = subprocess.Popen(
                [*self._enter(), *pinned], env=self.environment, stdin=subprocess.DEVNULL, **output
            )
        self._started.append(process)
        return process

    def cut_off(self, off: bool = True) -> None:
        """Its packets vanish, so nobody is told."""
        rules = ["add rule inet f {} {}ifname eth0 drop".format(*x) for x in ("ii", "oo")]
        script = "; ".join(["flush chain inet f i; flush chain inet f o", *rules * off])
        self.run(f"nft {shlex.quote(script)}")

    def sent_bytes(self) -> int:
        return json.loads(self.run("ip -json -stats link show eth0"))[0]["stats64"]["tx"]["bytes"]

    def kill(self) -> None:
        if self._holder.returncode is None:
            self._holder.kill()
            self._holder.communicate(timeout=_SECONDS)
        for process in self._started:
            process.wait(_SECONDS)

    def _enter(self, kinds: str = "--all") -> list[str]:
        here = [f"--wd={os.getcwd()}"] * (kinds == "--all")
        return [
            "nsenter",
            "--target",
            str(self.pid),
            "--preserve-credentials",
            *kinds.split(),
            *here,
        ]


class Hosts(list[Host]):
    """A packet between two of them takes `delay` seconds, and is lost with the chance `loss`.

    Each but the first computes on one core.
    """

    def __init__(self, folder: Path, stack: ExitStack, delay: float, loss: float) -> None:
        self.folder, self._stack, self._delay, self._loss = folder, stack, delay, loss
        self._switch = Host(folder, "switch")
        stack.callback(self._switch.kill)
        self._switch.run("ip link add br0 type bridge; ip link set br0 up")
        self._switch.run("echo 10000 >/proc/sys/net/unix/max_dgram_qlen")  # or bursts are dropped

    def add(self) -> Host:
        n = len(self) + 1
        host = Host(self.folder, f"host{n}", self._switch)
        self._stack.callback(host.kill)
        self.append(host)
        host.address = f"10.77.0.{n}"
        link = f"ip link add v{n} type veth peer eth0 netns {host.pid}"
        self._switch.run(link, "--user --net")
        self._switch.run(f"ip link set v{n} master {self._delayed(n) if self._delay else 'br0'} up")
        cores = sorted(host.cores)
        host.cores = host.cores if n == 1 else {cores[n % len(cores)]}
        hook = "chain inet f {} {{ type filter hook {} priority 0; }}"
        chains = (hook.format(*x) for x in (("i", "input"), ("o", "output"), ("l", "prerouting")))
        lose = f"iifname eth0 numgen random mod 1000000 < {round(self._loss * 1e6)} drop"
        rules = ["table inet f", *chains, *[f"rule inet f l {lose}"] * bool(self._loss)]
        # Debian gives a host's own name this address, at which no other host reaches it.
        names = self.folder / f"{host.name}.hosts"
        earlier = "".join(f"{other.address} {other.name}\n" for other in self[:-1])
        names.write_text(f"127.0.0.1 localhost\n127.0.1.1 {host.name}\n{earlier}")
        host.run(
            f"""hostname {host.name}; mount --bind {names} /etc/hosts
            mkdir -p $RAY_TMPDIR; mount -t tmpfs none $RAY_TMPDIR
            ip link set lo up; ip address add {host.address}/24 dev eth0; ip link set eth0 up
            nft {shlex.quote("; ".join(f"add {rule}" for rule in rules))}"""
        )
        return host

    def start_ray(self) -> None:
        """The first host is the head, which has no room for a replica. Each other has for one."""
        self.join_ray(self[:1])
        self.join_ray(self[1:])

    def join_ray(self, hosts: Sequence[Host]) -> None:
        """As under a supervisor, a node starts again once the head has given it up."""
        head = f"--head --port {PORT} --include-dashboard false --disable-usage-stats --num-cpus 0"
        for host in hosts:
            role = head if host is self[0] else f"--address {self.head} --num-cpus 1"
            own = f"--node-ip-address {host.address} --object-store-memory {1 << 29}"
            loop = (
                f"while true; do PYTHONUNBUFFERED=1 ray start --block {role} {own}; sleep 1; done"
            )
            host.start(["sh", "-c", loop])
        for host in hosts:
            log = self.folder / f"{host.name}.log"
            wait_until(partial(_holds, log, "Ray runtime started"), f"no Ray on {host.name}")

    @property
    def head(self) -> str:
        return f"{self[0].address}:{PORT}"

    def _delayed(self, n: int) -> str:
        """A bridge from which packets reach the network's after half of the delay."""
        self._switch.run(
            f"""ip link add b{n} type bridge; ip link set b{n} up
            ip tuntap add near{n} mode tap; ip link set near{n} master b{n} txqueuelen 10000 up
            ip tuntap add far{n} mode tap; ip link set far{n} master br0 txqueuelen 10000 up"""
        )
        plug = self.folder / f"plug{n}"
        self._switch.run(
            f"vde_switch --daemon --hub --tap near{n} --sock {plug} </dev/null &>{plug}.log"
        )
        wire = f"sleep infinity | wirefilter -v {plug}:tap://far{n} -d {self._delay * 500:g}"
        self._switch.start(["sh", "-c", wire])
        wait_until(lambda: "LOWER_UP" in self._switch.run(f"ip link show far{n}"), "no wirefilter")
        return f"b{n}"


def _holds(log: Path, text: str) -> bool:
    return text in log.read_text()


def wait_until(ready: Callable[[], object], fault: str) -> None:
    deadline = time.monotonic() + _SECONDS
    while not ready():
        if time.monotonic() > deadline:
            raise TimeoutError(fault)
        time.sleep(0.1)


@contextmanager
def hosts_of(count: int, delay: float = 0, loss: float = 0) -> Iterator[Hosts]:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="pt-", dir="/tmp"))
        hosts = Hosts(Path(folder), stack, delay, loss)
        for _ in range(count):
            hosts.add()
        yield hosts
