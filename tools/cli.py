"""The `blobflow` command. It exits with 0, 1 for a bad net or bad data, 2 for bad usage, or 130 on Ctrl-C."""

import functools
import gc
import importlib
import os
import signal
import sys
import traceback
import warnings
from typing import Any

import click
from click.shell_completion import get_completion_class

from blobflow import __version__
from blobflow.proto.errors import Error, printable
from blobflow.tools.arguments.options import debug_option
from blobflow.tools.output.terminal import note

# Each subcommand's module and summary. The module has a function of that name, and is imported only to run it.
_COMMANDS = {
    "run": ("run.command", "Run a net, a plan or a model, or score a data set with a model."),
    "check": ("check.command", "Show every blob's kind, dtype, shape and device, or the mistakes."),
    "inspect": ("inspect.command", "Count parameters, FLOPs and memory, or draw the graph."),
    "convert": ("convert.command", "Write a net, a plan or a model in another form."),
    "db": ("db.command", "Look into a data set, check it, or convert it."),
    "ops": ("ops.command", "List the operators, or describe one."),
    "bench": ("bench.command", "Measure blobflow beside the peers that are installed."),
}


@functools.cache
def _imported(name: str) -> Any:
    module = importlib.import_module(f"blobflow.tools.{_COMMANDS[name][0]}")
    gc.freeze()  # or walking the modules' objects would take a tenth of a short command's time
    return getattr(module, name)


class _Commands(click.Group):
    def resolve_command(
        self, context: click.Context, words: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, listed, rest = super().resolve_command(context, words)
        if name and listed:
            listed = _imported(name)
        return name, listed, rest

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:  # as after `| head`. Click would exit with 1, which here means a bad net
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it ends
            sys.exit(128 + signal.SIGPIPE)


def _print_completion(context: click.Context, parameter: click.Parameter, shell: str | None) -> None:
    if shell and not context.resilient_parsing and (completion := get_completion_class(shell)):
        click.echo(completion(context.command, {}, "blobflow", "_BLOBFLOW_COMPLETE").source())
        context.exit()


@click.group(
    cls=_Commands,
    commands=[click.Command(name, short_help=summary) for name, (_, summary) in _COMMANDS.items()],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="blobflow")
@click.option(
    "--completion",
    type=click.Choice(["bash", "zsh", "fish"]),
    is_eager=True,
    expose_value=False,
    callback=_print_completion,
    help="Print the script that makes Tab complete this command.",
)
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
        vars(error)["message"] = printable(error.message)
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
            details = [*getattr(error, "__notes__", ()), "hint: --debug shows the traceback"]
            note("\n  ".join([f"error: {type(error).__name__}: {error}", *details]))
        sys.exit(1)
