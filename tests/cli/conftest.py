import sys

import pytest

from partition.cli import main


@pytest.fixture
def partition(monkeypatch, capsys, tmp_path):
    """Runs a command in this process, in an empty folder. Gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        monkeypatch.setattr(sys, "argv", ["partition", *line.split()])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run
