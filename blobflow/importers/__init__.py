"""Imports a model's files, in any supported format, as an ImportedModel."""

from collections.abc import Sequence
from pathlib import Path

from blobflow.importers.finding import SingleNet, find_model, is_model
from blobflow.importers.imported_model import ImportedModel
from blobflow.importers.net_files import NetPair, import_pair, import_single_net
from blobflow.importers.predictor import import_predictor
from blobflow.proto.errors import NetError

__all__ = ["ImportedModel", "import_model", "is_model"]


def import_model(path: Path, inputs: Sequence[str] | None, name: str | None) -> ImportedModel:
    found = find_model(path)
    if isinstance(found, Path):
        return import_predictor(found, inputs, name)
    if name is not None:
        kind = "a pair of nets" if isinstance(found, NetPair) else "a single model"
        raise NetError(f"name= picks an export in a predictor database, but {path} is {kind}")
    if isinstance(found, NetPair):
        return import_pair(found, inputs)
    if isinstance(found, SingleNet):
        return import_single_net(*found, inputs)
    # Imported late, because its rules and protobuf messages are slow to import.
    from blobflow.importers.paddle.program import import_paddle

    return import_paddle(found, inputs)
