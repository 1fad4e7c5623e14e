"""Turns a model's files into its parts."""

from collections.abc import Sequence
from pathlib import Path

from blobflow.importers.finding import Pair, find_model, is_model
from blobflow.importers.pair import import_pair
from blobflow.importers.parts import Parts
from blobflow.importers.predictor import import_predictor
from blobflow.proto.errors import NetError

__all__ = ["Parts", "import_model", "is_model"]


def import_model(path: Path, inputs: Sequence[str] | None, name: str | None) -> Parts:
    found = find_model(path)
    if not isinstance(found, Pair):
        return import_predictor(found, inputs, name)
    if name is not None:
        raise NetError(f"name= picks an export in a predictor database, but {path} is a pair of nets")
    return import_pair(found, inputs)
