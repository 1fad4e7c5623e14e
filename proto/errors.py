"""The errors for bad input. They live in the lowest layer so that every layer can raise them."""

import bisect
import contextlib
import difflib
from collections.abc import Iterable, Iterator, Sequence

MAX_MISTAKES = 100  # that one check reports
_CANDIDATES = 400  # names that a misspelt one is compared with
_LONGEST_NAME = 200  # comparing takes the square of the length


def printable(text: str, keep: str = "\n") -> str:
    """Names come from users' files, and must not steer the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


class Error(Exception):
    """Base of every error for bad input. Whoever finds it gives the cause; the runtime adds the place."""

    while_taking = False  # raised by an operator that takes records, which makes the run one that can be repeated

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.place = ""
        self.details: list[str] = []

    def __str__(self) -> str:
        lines = [f"{self.place}: {self.message}" if self.place else self.message, *self.details]
        return printable("\n  ".join([*lines, f"hint: {self.hint}"] if self.hint else lines))


class NetError(Error):
    """A net or plan is malformed, or does not fit its inputs."""


class ShapeError(NetError):
    """An operator's inputs have shapes that it cannot take."""


class DTypeError(NetError):
    """An operator's inputs are of a kind or dtype that it cannot take."""


class Mistakes(NetError):
    """Several independent mistakes in one net."""

    errors: Sequence[Error] = ()


class DataError(Error):
    """A file, a record or a value is missing, damaged or not what was declared."""


class DeviceError(Error):
    """A device is unknown or unavailable."""


class Unsupported(Error, TypeError):
    """This source cannot answer. It is a TypeError so that `list()` accepts a stream with no length."""


class Closed(Error):
    """A closed queue, reader or workspace was used."""


class EndOfData(Error):
    """A reader or queue has delivered everything."""


class Timeout(Error):
    """A wait ran out. Nothing was lost, and the call can be made again."""


class NetWarning(UserWarning):
    """Something in a net has no effect."""

    def __str__(self) -> str:
        return printable(super().__str__())


@contextlib.contextmanager
def within(place: object) -> Iterator[None]:
    """Puts a file's or a blob's name before the place of any error."""
    try:
        yield
    except Error as error:
        error.place = f"{place}, {error.place}" if error.place else str(place)
        raise


def raise_all(errors: Sequence[Error]) -> None:
    """Raises the errors as one, if there are any."""
    if len(errors) == 1:
        raise errors[0]
    if errors:
        heading = f"{len(errors)} mistakes" if len(errors) < MAX_MISTAKES else f"the first {MAX_MISTAKES} mistakes"
        joined = Mistakes("\n\n".join([heading, *map(str, errors[:MAX_MISTAKES])]))
        joined.errors = errors
        raise joined


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known name that `name` is most likely a misspelling of."""
    if len(name) > _LONGEST_NAME:
        return None
    by_lower = {candidate.lower(): candidate for candidate in known}
    candidates = sorted(by_lower)
    if len(candidates) > _CANDIDATES:  # its neighbours in that order
        start = max(0, bisect.bisect(candidates, name.lower()) - _CANDIDATES // 2)
        candidates = candidates[start : start + _CANDIDATES]
    matches = difflib.get_close_matches(name.lower(), candidates, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def did_you_mean(name: str, known: Iterable[str], otherwise: str = "") -> str:
    match = nearest(name, known)
    return f'did you mean "{match}"?' if match else otherwise


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count:,} {noun}s"
