"""The `blobflow` command. It exits with 0, 1 for a bad net or bad data, 2 for bad usage, or 130 on Ctrl-C."""

import os
import sys
import traceback
import warnings
from typing import Any

import click

from blobflow import __version__
from blobflow.proto.errors import Error, printable
from blobflow.tools.bench.command import bench
from blobflow.tools.check import check
from blobflow.tools.convert import convert
from blobflow.tools.db.command import db
from blobflow.tools.options import debug_option
from blobflow.tools.run import run
from blobflow.tools.terminal import note


@click.group(
    commands=[run, check, convert, db, bench],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="blobflow")
@debug_option
def command() -> None:
    """Runs nets written as protobuf, and streams data sets through them on the CPU or the GPU."""


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    note(f"warning: {message}")


def main() -> None:
    warnings.showwarning = _show_warning
    try:
        sys.exit(command.main(prog_name="blobflow", standalone_mode=False))
    except click.ClickException as error:
        error.message = printable(error.message)
        error.show()
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        note("interrupted")
        sys.stdout.flush()
        os._exit(130)  # without waiting for a worker that is compiling a kernel
    except Exception as error:
        if "--debug" in sys.argv:
            note(traceback.format_exc().rstrip())
        elif isinstance(error, Error):
            note(f"error: {error}")
        else:
            note(
                "\n  ".join(
                    [
                        f"error: {type(error).__name__}: {error}",
                        *getattr(error, "__notes__", ()),
                        "hint: --debug shows the traceback",
                    ]
                )
            )
        sys.exit(1)
