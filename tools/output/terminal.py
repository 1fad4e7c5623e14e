"""What the commands print. Results go to standard output, and everything else to standard error."""

import click

from blobflow.proto.errors import printable


def one_line(text: str) -> str:
    return printable(text, keep="")


def say(text: str) -> None:
    click.echo(printable(text))


def note(text: str) -> None:
    click.echo(printable(text), err=True)


def scaled(number: int, unit: str = "") -> str:
    """Three digits, with a decimal prefix."""
    power = min((len(str(round(number, 3 - len(str(number))))) - 1) // 3, 6)
    digits = f"{number / 1000**power:#.3g}".rstrip(".") if power and number < 1000**7 else f"{number // 1000**power}"
    return f"{digits} {' kMGTPE'[power].strip()}{unit}".rstrip()
