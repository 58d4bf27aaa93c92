"""Joins a Ray cluster for the length of a run, or starts a private one."""

import logging
import os
import secrets
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from partition.errors import ClusterError, UsageError

JOIN_SECONDS, _REACH_SECONDS, _START_SECONDS = 20.0, 5.0, 120.0
_LONGEST_FOLDER = 103 - len(
    "/pt-12345678/session_2000-01-01_00-00-00_000000_1234567/sockets/plasma_store"
)
_SLACK = 7  # more may do, on Linux and with short process numbers

# Without these, Ray looks up its address through a public server, binds that, and reports usage.
LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """A connection that the caller has made is used, and left as it is."""
    if ray.is_initialized():
        if address not in (None, "auto", now := ray.get_runtime_context().gcs_address):
            raise UsageError(
                f"address is {address!r}, but this process has joined the Ray cluster at {now}; "
                "leave it out, or call ray.shutdown() first"
            )
        yield
        return
    place = "RAY_ADDRESS" if address is None else "address"
    address = os.environ.get("RAY_ADDRESS") or "local" if address is None else address
    with ExitStack() as stack:
        private = address == "local"
        if private:
            address, token = stack.enter_context(private_cluster())
            secret = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
            stack.enter_context(mock.patch.dict(os.environ, secret))
        if address != "auto" and _reach(place, address):
            stack.enter_context(mock.patch.dict(os.environ, LOOPBACK))
            for read_on_import in ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"):
                stack.enter_context(mock.patch.object(ray_constants, read_on_import, False))
        if not private:
            _try_joining(place, address)
        stack.callback(forget_token := AuthenticationTokenLoader.instance().reset_cache)
        forget_token()
        stack.callback(ray.shutdown)
        _join(address)
        yield


@contextmanager
def private_cluster() -> Iterator[tuple[str, str]]:
    """Gives its address and its token."""
    token = secrets.token_hex(32)
    with ExitStack() as stack:
        folder = tempfile.mkdtemp(prefix="pt-", dir=short_temporary_folder())
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        errors = stack.enter_context(tempfile.TemporaryFile("w+"))
        head = stack.enter_context(
            subprocess.Popen(
                [sys.executable, "-m", "partition.workers.ray.head", folder],
                env=private_environment(Path(folder), token),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                start_new_session=True,  # Ctrl-C is for the run, which has a checkpoint to write
            )
        )
        stack.callback(_end, head)
        assert head.stdout is not None
        ready, _, _ = select.select([head.stdout], [], [], _START_SECONDS)
        if not (address := ready and head.stdout.readline().strip()):
            errors.seek(0)
            why = _last_line(errors.read()) if ready else f"it took over {_START_SECONDS:g} s"
            raise ClusterError(f"a local Ray could not be started: {why}")
        yield address, token


def short_temporary_folder() -> str:
    """Ray's sockets lie beneath it, and a socket's whole path has room for 103 bytes."""
    chosen = os.environ.get("RAY_TMPDIR")
    folder = os.path.abspath(chosen or tempfile.gettempdir())
    if len(os.fsencode(folder)) <= _LONGEST_FOLDER:
        return folder
    if chosen and len(os.fsencode(folder)) > _LONGEST_FOLDER + _SLACK:
        raise UsageError(
            f"RAY_TMPDIR is {chosen!r}, which is too long for the paths of Ray's sockets; name a "
            f"folder whose path has at most {_LONGEST_FOLDER} characters"
        )
    return folder if chosen else "/tmp"


def private_environment(home: Path, token: str) -> dict[str, str]:
    """For a Ray that keeps to loopback and to that folder, and imports what this process can."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # or it asks clouds' metadata servers
    inherited = {k: v for k, v in os.environ.items() if k not in ("RAY_ADDRESS", "PJRT_NPROC")}
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    own = {"HOME": str(home), "PYTHONPATH": paths, "PARTITION_HOME": os.path.expanduser("~")}
    return inherited | LOOPBACK | own | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}


def _end(head: subprocess.Popen[str]) -> None:
    head.terminate()  # a forked process may hold its input open
    with suppress(subprocess.TimeoutExpired):
        head.wait(JOIN_SECONDS)
    head.kill()


def _reach(place: str, address: Any) -> bool:
    """Checks that something listens there, and gives whether that is on loopback."""
    host, _, port = str(address).rpartition(":")
    if not (host and port.isdecimal() and int(port) < 1 << 16) or "/" in host:
        raise UsageError(
            f"{place} is {address!r}; give the head's HOST:PORT as `ray start` printed it, or "
            "'auto', and start the run on a node of the cluster"
        )
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _REACH_SECONDS) as connection:
            return connection.getpeername()[0] in ("127.0.0.1", "::1")
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"{place} is {address!r}, where no Ray cluster answers ({error}); give the address "
            "that `ray start --head` printed"
        ) from None


def _try_joining(place: str, address: str) -> None:
    """In another process first, since Ray may retry for minutes, and cannot be broken off."""
    command = [sys.executable, "-c", "import ray, sys; ray.init(sys.argv[1])", address]
    try:
        trial = subprocess.run(command, capture_output=True, text=True, timeout=JOIN_SECONDS)
    except subprocess.TimeoutExpired:
        raise UsageError(
            f"{place} is {address!r}, but no Ray cluster could be joined there in "
            f"{JOIN_SECONDS:g} s; give the address that `ray start --head` printed, and start the "
            "run on a node of that cluster"
        ) from None
    if trial.returncode and "AuthenticationError" in trial.stderr:
        raise UsageError(
            f"{place} is {address!r}, but this process's token is missing or is not that Ray "
            "cluster's; set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH, as on "
            "its head, or RAY_AUTH_MODE=disabled if it has none"
        )
    if trial.returncode:
        raise UsageError(
            f"{place} is {address!r}, but no Ray cluster could be joined there "
            f"({_last_line(trial.stderr)}); start the run on one of its nodes, with the same "
            "versions of Ray and Python"
        )


def _join(address: str) -> None:
    """Ray's handler of SIGTERM would take the place of the caller's."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    finally:
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGTERM, handler)


def _last_line(text: str) -> str:
    lines = [line for line in text.splitlines() if line.strip()]
    errors = [line for line in lines if "Error: " in line]
    return (errors or lines or ["it gave no reason"])[-1].strip()
