"""The errors for bad input. They live in the lowest layer so that every layer can raise them."""

import bisect
import contextlib
import difflib
import re
from collections.abc import Iterable, Iterator, Sequence

MAX_MISTAKES = 100  # that one check reports
# The text of an error fits a terminal, with room left for the name that a traceback or the command puts before it.
SCREEN_LINES, SCREEN_CHARACTERS = 23, 1900
_LINE_CHARACTERS = 500  # in a text that does not fit. Three such lines always do
_CANDIDATES = 400  # names that a misspelt one is compared with
_LONGEST_NAME = 200  # comparing takes the square of the length
# A URL's user and password, also one with a slash that should have been encoded; and a web address's query.
# A URL that has been taken for a Path has only one slash after its scheme.
_USERINFO = re.compile(
    r"(?:(?<=://)|(?<=http:/)(?!/)|(?<=https:/)(?!/))(?:[^/\s]{0,4096}|[^/\s:@]{0,256}:(?!\d{1,5}/)[^@\s]{0,4096})@"
)
_QUERY = re.compile(r"""(https?:/[^\s?]{0,16384})\?[^\s"]*[^\s"'),.:;]""", re.IGNORECASE)


def without_secrets(text: str) -> str:
    """Takes the user, password and query out of every URL in a text."""
    return _QUERY.sub(r"\1", _USERINFO.sub("", text)) if ":/" in text else text


def printable(text: str, keep: str = "\n") -> str:
    """Escapes unprintable characters, so that a name from a user's file cannot control the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def listed(items: Iterable[object], most: int = 12) -> str:
    """The first `most` items with commas between them, and a count of the others: "a, b and 3 more"."""
    texts = list(map(str, items))
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "") or "none"


def _fits(lines: Sequence[str]) -> bool:
    return len(lines) <= SCREEN_LINES and sum(len(line) + 1 for line in lines) <= SCREEN_CHARACTERS


def _shortened(line: str) -> str:
    """Cuts the middle out of a long line. Its start names the place, and its end often has the cause."""
    if len(line) <= _LINE_CHARACTERS:
        return line
    kept = _LINE_CHARACTERS // 2 - 20
    return f"{line[:kept]} [{len(line) - 2 * kept:,} more characters] {line[-kept:]}"


def _on_one_screen(text: str) -> str:
    """Makes a text printable, and cuts it to a screen. The first lines stay, and the last, which has any hint."""
    lines = printable(without_secrets(text)).split("\n")
    if not _fits(lines):
        lines = list(map(_shortened, lines))
    shown, kept = lines, min(len(lines) - 1, SCREEN_LINES)
    while not _fits(shown):
        kept -= 1
        shown = [*lines[:kept], f"  and {counted(len(lines) - kept - 1, 'more line')}", lines[-1]]
    return "\n".join(shown)


class Error(Exception):
    """Base of every error for bad input. Whoever finds it gives the cause; the runtime adds the place.

    Its text is cut to a screen. `message`, `details` and `hint` hold the whole of it.
    """

    while_taking = False  # raised by an operator that takes records, which makes the run one that can be repeated

    def __init__(self, message: str, hint: str = "") -> None:
        self.message, self.hint = without_secrets(str(message)), without_secrets(hint)
        super().__init__(self.message)
        self.place = ""
        self.details: list[str] = []

    def __str__(self) -> str:
        lines = [f"{self.place}: {self.message}" if self.place else self.message, *self.details]
        text = "\n  ".join([*lines, f"hint: {self.hint}"] if self.hint else lines)
        # PyTorch's DataLoader raises a worker's error again with its traceback as the message, the cause last.
        is_traceback = "Traceback (most recent call last):\n" in text
        return printable(without_secrets(text)) if is_traceback else _on_one_screen(text)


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
        return _on_one_screen(super().__str__())


@contextlib.contextmanager
def within(place: object) -> Iterator[None]:
    """Puts a file's or a blob's name before the place of any error."""
    try:
        yield
    except Error as error:
        error.place = f"{place}, {error.place}" if error.place else str(place)
        raise


def named(error: DataError, subject: str) -> DataError:
    """Returns a copy of the error whose message starts with what it is about, such as a record or a field."""
    return DataError(f"{subject}: {error.message}", error.hint)


def raise_all(errors: Sequence[Error]) -> None:
    """Raises the errors as one, if there are any."""
    if len(errors) == 1:
        raise errors[0]
    if errors:
        joined = Mistakes(_summary(errors))
        joined.errors = errors
        raise joined


def _summary(errors: Sequence[Error]) -> str:
    """The errors on one screen: as many as fit in full, then the first line of the others, then a count of the rest."""
    heading = f"{len(errors)} mistakes" if len(errors) < MAX_MISTAKES else f"the first {MAX_MISTAKES} mistakes"
    texts = [str(error) for error in errors[:SCREEN_LINES]]
    first_lines = [_shortened(text.partition("\n")[0]) for text in texts]
    for named in range(len(texts), 0, -1):
        rest = [f"and {len(errors) - named:,} more"] if named < len(errors) else []
        for whole in range(named, 0, -1):
            brief = "\n".join([*first_lines[whole:named], *rest])
            summary = "\n\n".join(filter(None, [heading, *texts[:whole], brief]))
            if _fits(summary.split("\n")):
                return summary
    return f"{heading}, starting with:\n{texts[0]}"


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
