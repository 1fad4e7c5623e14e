"""Reads the names of a model's classes."""

import ast
import contextlib
import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from blobflow.proto.errors import DataError
from blobflow.proto.file_types import JSON, NET, by_signature, head_of

_MOST_CHARACTERS = 16 << 20
# Numbered lines, such as "7 cat", "7: cat" or "7,cat", and "cat,7" or "cat 7".
_NUMBER_FIRST = re.compile(r'"?(?P<number>[0-9]{1,9})(?:\.0)?"?(?:\s*[,;:=|]\s*|[.)]?\s+)(?P<name>\S.*)')
_NUMBER_LAST = re.compile(r'(?P<name>.*?[^\s,;:=|])\s?[\s,;:=|]\s*"?(?P<number>[0-9]{1,9})"?')
_HEADING = re.compile(
    r"(?!no\Z)(?:(?:class|label|category|categorie|name|id|index|idx|number|no|display|synset|description)e?s?[\W_]*)+",
    re.I,
)
# Matches the headings that are unlikely to be the name of a class.
_LIKELY_HEADING = re.compile(r"class|label|categor|synset|[a-z]+[\W_]+[a-z]", re.I)
_QUOTED = re.compile(r"""'(?:[^']|'')*'|"(?:[^"]|"")*\"""")
_NAME_HEADING = re.compile(r"(?:(?:class|label|category|display)[ _]?)?name|class|label|category", re.I)
_NUMBER_HEADING = re.compile(r"(?:(?:class|label|category)[ _]?)?(?:id|index|idx|number)|class|label", re.I)
_TITLE_ROWS = 5


def read_class_names(path: Path, count: int) -> list[str]:
    """Reads `count` class names from a file.

    It has a name on each line, with or without its number, or a table with a header, or a JSON or Python list, or a
    mapping between names and numbers.
    """
    found = by_signature(path.name, head_of(path))
    if found and found not in (JSON, NET):
        raise DataError(f"{path} looks like {found.description}", "give the names as text, one a line, or as JSON")
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS + 1)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text", "save it as UTF-8") from None
    if len(text) > _MOST_CHARACTERS:
        raise DataError(f"{path} has more than {_MOST_CHARACTERS:,} characters, too many for the names of classes")
    names = _structured(path, text.strip())
    if names is None:
        lines = text.strip("\n").split("\n")
        names = _from_columns(path, text.strip())
        # If there is a line for each class, the supposed table header is really a name with a comma in it.
        if not names or len(names) != count == sum(map(bool, lines)):
            names = _listed(path, lines, count)
    # Spreadsheets and web pages leave no-break spaces and line breaks, which nobody typed as part of a name.
    names = [re.sub(r"(?<=\S)[\xa0\n](?=\S)", " ", name).replace("\0", "") or name for name in names]
    if len(names) != count:
        raise DataError(
            f"{path} names {len(names):,} classes, but the model has {count:,}",
            f'its first is "{names[0][:60]}", and its last "{names[-1][:60]}"' if names else "",
        )
    return names


def _structured(path: Path, text: str) -> list[str] | None:
    """The names in a JSON or Python literal, or None if the text is not meant as one."""
    is_json = path.suffix.lower() == ".json"
    if not is_json and text[:1] + text[-1:] not in ("[]", "{}"):
        return None
    value: Any = None
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        try:
            value = json.loads(text, parse_float=str)
        except ValueError:
            value = ast.literal_eval(text)  # ImageNet's names are often shared as a Python dict
    if value is None and not is_json and "\n" in text and text.partition("\n")[0].rstrip().endswith(("]", "}")):
        return None  # names such as [PAD] and [UNK]
    if isinstance(value, dict):
        value = value.get("id2label", value)  # a Hugging Face config
    if isinstance(value, dict):
        if all(type(item) is int for item in value.values()):
            return _in_order(path, [(number, str(name)) for name, number in value.items()])
        if all(re.fullmatch("[0-9]{1,9}", str(key)) for key in value):
            return _in_order(path, [(int(key), _name(path, item)) for key, item in value.items()])
    if not isinstance(value, list):
        raise DataError(f"{path} is not a JSON list of names, or an object that pairs names with numbers")
    return [_name(path, item) for item in value]


def _name(path: Path, item: Any) -> str:
    parts = item if isinstance(item, list) else [item]  # Keras has a WordNet id and a name
    if not all(isinstance(part, str | int) for part in parts):
        raise DataError(f"{path} has {item!r:.60} where a name should be")
    words = (json.dumps(part) if isinstance(part, bool) else str(part) for part in parts)
    return " ".join(words).encode(errors="replace").decode()


def _from_columns(path: Path, text: str) -> list[str]:
    """Returns the names from a table of two or more columns with a header, or [] for any other text."""
    for separator in ",;\t|":
        try:
            rows = [[cell.strip() for cell in row] for row in csv.reader(io.StringIO(text), delimiter=separator)]
        except csv.Error:
            continue
        for start, heading in enumerate(rows[:_TITLE_ROWS], 1):
            named = [i for i, cell in enumerate(heading) if _NAME_HEADING.fullmatch(cell)]
            body = [row + [""] * len(heading) for row in rows[start:] if any(row)]
            if not named or sum(map(bool, heading)) < 2 or not body:
                continue
            numbers = {
                i: [int(row[i].removesuffix(".0")) for row in body]
                for i, cell in enumerate(heading)
                if _NUMBER_HEADING.fullmatch(cell) and all(re.fullmatch(r"[0-9]{1,9}(\.0)?", row[i]) for row in body)
            }
            if not (columns := [i for i in named if i not in numbers]):
                continue
            names = [row[max(columns, key=lambda i: "name" in heading[i].lower())] for row in body]
            if not any(names):
                raise DataError(f"the column of names in {path} is empty")
            return _in_order(path, list(zip(numbers[min(numbers)], names, strict=True))) if numbers else names
    return []


def _listed(path: Path, lines: list[str], count: int) -> list[str]:
    """Parses one name a line. The expected `count` decides whether headings, comments and blank lines are names."""
    lines = [line.strip() or line for line in lines]  # in an alphabet, a space is a name
    if len(lines) != count:
        lines = [line for line in lines if line.strip().strip(",;")]
    if len(lines) != count:
        lines = [line for line in lines if not line.startswith("#")]
    if _end_in_separators(lines):
        lines = [line.rstrip(",;\t ") or line for line in lines]
    if lines and _HEADING.fullmatch(heading := lines[0].strip('",;')):
        if len(lines) != count:
            lines = lines[1:]
        elif _LIKELY_HEADING.match(heading):
            raise DataError(
                f'{path} names {count - 1:,} classes under the heading "{heading[:60]}", but the model has {count:,}',
                'if that is the name of the first class, put the line "name" above it',
            )
    if len(lines) == 1 < count:
        return [name.strip() for name in next(csv.reader([lines[0][: csv.field_size_limit()]], skipinitialspace=True))]
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST):
        matches = [match for line in lines if len(line) < 1000 and (match := pattern.fullmatch(line))]
        numbers, names = [int(match["number"]) for match in matches], _unquoted([match["name"] for match in matches])
        if len(matches) == len(lines) and _counts_up(numbers) and not _need_their_numbers(names):
            return _in_order(path, list(zip(numbers, names, strict=True)))
    return _unquoted(lines)


def _end_in_separators(lines: list[str]) -> bool:
    """Whether lines end in commas or semicolons throughout, as from a spreadsheet's empty columns or a pasted list."""
    return all(line.endswith((",", ";")) for line in lines[: max(2, len(lines) - 1)])


def _need_their_numbers(names: list[str]) -> bool:
    """Whether numbers are part of the names, as in "1 star", "2 stars" or "class 1": without them, most are alike."""
    stems = {re.sub(r"e?s?\Z", "", name.casefold()) for name in names}
    return len(stems) <= (len(names) + 1) // 2 < len(names)


def _unquoted(names: list[str]) -> list[str]:
    """Takes off the quotes that a CSV writer adds: around every name, or around those that hold a separator."""
    every = all(map(_QUOTED.fullmatch, names))

    def is_quoted(name: str) -> bool:
        return every or bool(name[:1] == '"' and _QUOTED.fullmatch(name) and re.search('[,;\t"]', name[1:-1]))

    return [name[1:-1].replace(name[0] * 2, name[0]).strip() if is_quoted(name) else name for name in names]


def _counts_up(numbers: list[int]) -> bool:
    first = min(numbers, default=0)
    return first in (0, 1) and sorted(numbers) == list(range(first, first + len(numbers)))


def _in_order(path: Path, pairs: list[tuple[int, str]]) -> list[str]:
    if not _counts_up([number for number, _ in pairs]):
        raise DataError(f"the numbers in {path} do not count up from 0 or 1 without a gap or a repeat")
    return [name for _, name in sorted(pairs)]
