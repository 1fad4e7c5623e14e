"""Finds the files of a Paddle model."""

import os
from pathlib import Path
from typing import NamedTuple

from blobflow.proto.file_types import PADDLE_PROGRAM, head_of

_OLD_PROGRAM = "__model__"
GENERIC_STEMS = ("model", "inference", _OLD_PROGRAM)  # program names that say nothing about the model
_GENERIC_WEIGHTS = ("__params__", "params", "params.pdiparams", "params.pdparams", "weights")


class PaddleFiles(NamedTuple):
    program: Path

    @property
    def weights(self) -> Path | None:
        """The combined weights file, or None if each weight has its own file or there are none.

        Paddle 1 let users name both files. The names mostly differ in one word, as in model and params, or a.model and
        a.params.
        """
        program = self.program
        before, word, after = program.name.rpartition("model")
        names = [f"{before}params{after}", f"{before}weights{after}"] if word else []
        names += _GENERIC_WEIGHTS if program.stem in GENERIC_STEMS else ()
        for file in (program.with_suffix(".pdiparams"), *map(program.with_name, names)):
            # A .pdparams is mostly a pickled training checkpoint. A file of tensors starts with their version, 0.
            if os.path.isfile(file) and (file.suffix != ".pdparams" or head_of(file).startswith(bytes(4))):
                return file
        return None


def programs_among(files: list[Path]) -> list[PaddleFiles]:
    programs = (
        [file for file in files if _is_program(file)]
        or [file for file in files if "model" in file.name and _starts_as_program(file)]
        or [file for file in files if is_json_program(file)]
    )
    return list(map(PaddleFiles, programs))


def program_at(path: Path) -> PaddleFiles | None:
    """Finds a model from the path of its program, of its weights, or their shared stem, as Paddle names models."""
    if _is_program(path) or _starts_as_program(path) or is_json_program(path):
        return PaddleFiles(path)
    if path.suffix == ".pdiparams" or not os.path.exists(path):
        stem = str(path).removesuffix(".pdiparams")
        if programs := programs_among([Path(stem + suffix) for suffix in (".pdmodel", ".model", ".json")]):
            return programs[0]
    before, word, after = path.name.rpartition("params")
    names = [f"{before}model{after}", _OLD_PROGRAM, "model", "model.pdmodel"] if word else []
    return next((files for files in programs_among(list(map(path.with_name, names))) if files.weights == path), None)


def _is_program(path: Path) -> bool:
    return (path.suffix == ".pdmodel" or path.name == _OLD_PROGRAM) and os.path.isfile(path)


def _starts_as_program(path: Path) -> bool:
    return PADDLE_PROGRAM.starts(head_of(path))


def is_json_program(path: Path) -> bool:
    if not (_is_program(path) or path.suffix == ".json"):
        return False
    head = head_of(path)
    # A ProgramDesc starts with a line feed and its block's length, which may be that of a brace.
    if not head.lstrip().startswith(b"{") or b"\0" in head:
        return False
    return _is_program(path) or b'"base_code"' in head or os.path.isfile(path.with_suffix(".pdiparams"))
