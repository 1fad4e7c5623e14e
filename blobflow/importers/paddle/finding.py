"""Finds the files of a Paddle model."""

import os
from pathlib import Path
from typing import NamedTuple

from blobflow.proto.errors import DataError

_OLD_PROGRAM = "__model__"
_OLD_WEIGHTS = ("__params__", "params")
_JSON_HEAD = 4096  # bytes in which a JSON program names its format


class PaddleFiles(NamedTuple):
    program: Path

    @property
    def weights(self) -> Path | None:
        """The one file of all the weights. None where each has its own, or there are none."""
        names = _OLD_WEIGHTS if self.program.name == _OLD_PROGRAM else ()
        options = [self.program.with_suffix(".pdiparams"), *map(self.program.with_name, names)]
        return next(filter(os.path.isfile, options), None)


def programs_among(files: list[Path]) -> list[PaddleFiles]:
    programs = [file for file in files if _is_program(file)] or [file for file in files if _is_json_program(file)]
    return list(map(PaddleFiles, programs))


def program_at(path: Path) -> PaddleFiles | None:
    """For the path of a program, of its weights, or the stem that they share, which is how Paddle names a model."""
    if _is_program(path) or _is_json_program(path):
        return PaddleFiles(path)
    if path.suffix == ".pdiparams" or not os.path.exists(path):
        stem = str(path).removesuffix(".pdiparams")
        return next(iter(programs_among([Path(f"{stem}.pdmodel"), Path(f"{stem}.json")])), None)
    return None


def refuse_json(path: Path) -> None:
    if _is_json_program(path):
        raise DataError(
            f"{path} is a Paddle 3 JSON program, which blobflow does not read",
            "export the model as a .pdmodel: with Paddle 2, or with FLAGS_enable_pir_api=0 in Paddle 3",
        )


def _is_program(path: Path) -> bool:
    return (path.suffix == ".pdmodel" or path.name == _OLD_PROGRAM) and os.path.isfile(path)


def _is_json_program(path: Path) -> bool:
    if not (_is_program(path) or (path.suffix == ".json" and os.path.isfile(path))):
        return False
    try:
        with open(path, "rb") as file:
            head = file.read(_JSON_HEAD)
    except OSError:
        return False
    # A ProgramDesc starts with a line feed and its block's length, which may be that of a brace.
    if not head.lstrip().startswith(b"{") or b"\0" in head:
        return False
    return _is_program(path) or b'"base_code"' in head or os.path.isfile(path.with_suffix(".pdiparams"))
