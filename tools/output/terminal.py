"""Terminal output. `say` prints results to standard output, and `note` prints all else to standard error."""

import shutil
import sys
import textwrap

import click

from blobflow.proto.errors import printable


def one_line(text: str) -> str:
    return printable(text, keep="")


def room() -> int:
    """Returns the width of standard output in columns, which is unlimited for a pipe."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def wrapped(text: str, first: str = "", indent: int = 0) -> str:
    """Returns `first` and then `text`, wrapped between words to fit the terminal."""
    if len(first + text) <= room():
        return (first + text).rstrip()
    lines = textwrap.wrap(text, max(room() - indent, 1), break_long_words=False, break_on_hyphens=False)
    return (first + ("\n" + " " * indent).join(lines)).rstrip()


def say(text: str) -> None:
    click.echo(printable(text))


def note(text: str) -> None:
    click.echo(printable(text), err=True)


def scaled(number: int, unit: str = "") -> str:
    """Formats a number with three significant digits and an SI prefix, such as "1.23 MB"."""
    power = min((len(str(round(number, 3 - len(str(number))))) - 1) // 3, 6)
    digits = f"{number / 1000**power:#.3g}".rstrip(".") if power and number < 1000**7 else f"{number // 1000**power}"
    return f"{digits} {' kMGTPE'[power].strip()}{unit}".rstrip()
