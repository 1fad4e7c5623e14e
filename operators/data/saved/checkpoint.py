"""A saved workspace: one minidb like Save's, whose first record holds everything but the tensors and strings."""

import os
from collections.abc import Mapping, MutableSequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from google.protobuf.message import DecodeError, Message

from blobflow.operators.data.saved.reading import SavedBlobs
from blobflow.operators.data.saved.writing import save_blobs
from blobflow.proto.errors import DataError
from blobflow.proto.file_types import MINIDB, head_of, wrong_type
from blobflow.proto.files import PathLike
from blobflow.proto.saved_pb2 import WorkspaceProto
from blobflow.readers.formats.databases.minidb import MiniDB
from blobflow.readers.formats.identification.db_types import file_type
from blobflow.readers.io.byte_source import LocalFile
from blobflow.runtime.ir.values import Value
from blobflow.runtime.system.sandbox import PathSandbox

VERSION = 1
FILE_NAME = "checkpoint.minidb"  # used when the given path is a directory
STATE = "!!WORKSPACE"


@dataclass
class Checkpoint:
    values: dict[str, Value]  # tensors and strings
    state: WorkspaceProto

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """Reads a checkpoint. Every record is verified before anything is returned."""
        file = checkpoint_file(path)
        if not os.path.isfile(file):
            raise DataError(f"there is no checkpoint {file}")
        if (head := head_of(file)) and not MINIDB.starts(head) and (found := file_type(LocalFile(file))) is not MINIDB:
            raise wrong_type(DataError, file, found, "a checkpoint")
        saved, sandbox = SavedBlobs(MiniDB(LocalFile(file))), PathSandbox(sealed=True)
        if STATE not in saved.names:
            raise DataError(
                f"{file} holds blobs, but is not a saved workspace",
                "read what Save wrote with a Load operator, and a model with bf.load",
            )
        try:
            state = WorkspaceProto.FromString(saved.load(STATE, sandbox))
        except (DecodeError, TypeError):
            raise DataError(f"{file} is damaged: its {STATE} is not a WorkspaceProto") from None
        if not _is_text(state):
            raise DataError(f"{file} is damaged: a name in its {STATE} is not UTF-8")
        if state.version != VERSION:
            raise DataError(
                f"{file} is a checkpoint of version {state.version}, and this blobflow reads version {VERSION}",
                "upgrade blobflow",
            )
        return cls({name: saved.load(name, sandbox) for name in saved.names if name != STATE}, state)

    def write(self, path: PathLike) -> None:
        """Writes the checkpoint atomically. It has been synced to the disk when this returns."""
        file = checkpoint_file(path)
        self.state.version = VERSION
        values = {name: value for name, value in self.values.items() if name != STATE}
        try:
            target = Path(os.path.realpath(file))
            if target.exists() and not target.is_file():
                raise DataError(f"cannot write {file}: it is not a plain file")
            target.parent.mkdir(parents=True, exist_ok=True)
            save_blobs(file, "minidb", {STATE: self.state.SerializeToString(deterministic=True), **values})
        except (OSError, ValueError) as error:
            raise DataError(f"cannot write {file}: {getattr(error, 'strerror', error)}") from error


def _is_text(message: Message) -> bool:
    """Whether all string fields in a message are valid UTF-8. Protobuf returns an invalid one as bytes."""
    for field, value in message.ListFields():
        if isinstance(value, Mapping):
            sound = all(isinstance(key, str) and not isinstance(value[key], bytes) for key in value)
        else:
            items = value if isinstance(value, MutableSequence) else [value]
            sound = all(
                _is_text(item) if field.message_type else field.type != field.TYPE_STRING or isinstance(item, str)
                for item in items
            )
        if not sound:
            return False
    return True


def checkpoint_file(path: PathLike) -> Path:
    """Returns the path itself, or the checkpoint file in it if it is a directory."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise DataError(f"a checkpoint needs a path, not {path!r:.60}")
    return Path(path, FILE_NAME) if os.path.isdir(path) or os.fspath(path).endswith(os.sep) else Path(path)
