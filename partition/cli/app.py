"""Gathers the commands, and turns an error into a message and an exit status."""

import atexit
import logging
import signal
import sys
from typing import Annotated

import typer

from partition.cli import about, benchmark, planning, runs, training
from partition.cli.options import with_flag_groups
from partition.errors import TrainingError, UsageError

app = typer.Typer(
    help="Train locally connected networks fast, on one device or many.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_VERSION = typer.Option(
    "--version", callback=about.versions, help="Show the versions, devices and kernel in use."
)


@app.callback()
def _options(_: Annotated[bool, _VERSION] = False) -> None:
    pass


for _command in (
    about.models,
    planning.plan,
    planning.verify,
    training.train,
    runs.predict,
    runs.evaluate,
    runs.export,
    runs.report,
    benchmark.bench,
    benchmark.calibrate,
):
    app.command()(with_flag_groups(_command))


def main() -> None:
    logging.basicConfig(format="%(message)s")  # before Orbax sets a format of its own
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="partition")
    except (UsageError, OSError, TrainingError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, TrainingError) else 2)
    except KeyboardInterrupt:  # a second one, while Typer deals with the first
        sys.exit(130)
    finally:
        # Python would print a traceback for a Ctrl-C during JAX's clean-up, which follows this.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            atexit.register(signal.signal, signal.SIGINT, signal.SIG_DFL)
