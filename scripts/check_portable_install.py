"""Checks that a build made without a compiler trains on the portable kernel, and says so once.

    python scripts/check_portable_install.py FOLDER

FOLDER is the target of a `pip install --no-deps --target`. `make no-compiler` runs this.
"""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

with tempfile.TemporaryDirectory() as folder:
    # With -S, this environment lends its libraries, but not its editable install of partition.
    path = os.pathsep.join([str(Path(sys.argv[1]).resolve()), sysconfig.get_path("purelib")])
    arguments = "train digits --data digits --out run --epochs 4 --strategy downpour --replicas 2"
    done = subprocess.run(
        [sys.executable, "-S", "-m", "partition", *arguments.split()],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path},
        stderr=subprocess.PIPE,
        text=True,
        timeout=600,
    )
    print(done.stderr, end="")
    done.check_returncode()
    summary = json.loads(Path(folder, "run", "summary.json").read_text())

assert summary["kernel"] == "xla" and summary["test_accuracy"] > 0.9, summary
assert done.stderr.count("without a C++ compiler") == 1
