"""Hive's partitions: folders such as year=2024, which hold a column's value for all the files below them."""

import itertools
import re
from urllib.parse import unquote

PARTITION = re.compile(r"([^\W_][\w .-]*)=(.*)", re.DOTALL)
_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def partitions_of(path: str) -> dict[str, int | str | None]:
    """Returns the values that the folders right above a file give. Whole numbers like 07 stay text."""
    path = unquote(path) if path.lower().startswith(("http://", "https://")) else path
    matches = itertools.takewhile(bool, map(PARTITION.fullmatch, reversed(path.split("/")[:-1])))
    texts = {match[1]: unquote(match[2]) for match in reversed(list(matches)) if match}
    return {
        key: None if text == _NULL else int(text) if _INTEGER.fullmatch(text) else text for key, text in texts.items()
    }
