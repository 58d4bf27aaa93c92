"""A private Ray for one run, as a program. It prints its address, and lasts until its input ends,
so it goes with the process that started it, however that ends."""

import os
import re
import shutil
import sys
from contextlib import suppress
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any

import psutil
import ray


def unusable() -> dict[str, Any]:
    """Options that hide from Ray the accelerators that JAX would not use, such as Apple's GPUs."""
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu"
    plugins = " ".join(plugin.name for plugin in entry_points(group="jax_plugins"))
    gpus = {} if re.search("cuda|rocm", plugins) and not on_cpu else {"num_gpus": 0}
    return gpus | ({} if find_spec("libtpu") and not on_cpu else {"resources": {"TPU": 0}})


def main(folder: str) -> None:
    try:
        context = ray.init(
            address="local",
            include_dashboard=False,
            log_to_driver=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
            **unusable(),
        )
        print(context.address_info["gcs_address"], flush=True)
        sys.stdin.read()
    finally:
        # Ray's own way out leaves agents and stopped workers, and nothing here needs saving.
        started = psutil.Process().children(recursive=True)
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.suspend()  # so that none starts another
        started = psutil.Process().children(recursive=True)
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(started, timeout=5)
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # Ray's handler would wait for what is gone


if __name__ == "__main__":
    main(sys.argv[1])
