"""Reads a saved program and its weights, and translates them."""

from collections.abc import Sequence
from pathlib import Path

from google.protobuf.message import DecodeError

from blobflow.importers.imported_model import ImportedModel, MissingWeights, chosen_inputs
from blobflow.importers.paddle.blocks import check_blocks, names_in
from blobflow.importers.paddle.finding import PaddleFiles, is_json_program
from blobflow.importers.paddle.pir.conversion import as_program_desc
from blobflow.importers.paddle.pir.parsing import parse_program
from blobflow.importers.paddle.translator import Translator
from blobflow.importers.paddle.variables import is_saved
from blobflow.importers.paddle.weights import read_weights
from blobflow.proto.errors import DataError, within
from blobflow.proto.files import read_message
from blobflow.proto.limits import check_operator_count
from blobflow.proto.paddle_pb2 import ProgramDesc
from blobflow.runtime.threads import gc_pause


def import_paddle(files: PaddleFiles, inputs: Sequence[str] | None, outputs: Sequence[str] | None) -> ImportedModel:
    translator = Translator(files.program, _read_program(files.program), outputs)
    net, examples = translator.net, translator.examples
    for name in chosen_inputs(inputs or (), net.net.external_input):
        examples.setdefault(name, None)
    model = ImportedModel(net.net, {}, examples, list(net.net.external_output), files.program.parent.absolute())
    saved = {name: net.weights.get(name) for name, variable in net.variables.items() if is_saved(variable)}
    try:
        model.params = {name: value for name, value in read_weights(files, saved).items() if name not in examples}
    except MissingWeights as error:
        error.model = model
        raise
    return model


def _read_program(path: Path) -> ProgramDesc:
    if is_json_program(path):
        with within(path), gc_pause.paused_for(path.stat().st_size):
            program = as_program_desc(*parse_program(path))
    else:
        try:
            program = ProgramDesc.FromString(read_message(path))
        except DecodeError:
            raise DataError(f"{path} is cut short, damaged or not a Paddle program") from None
    if not program.blocks or not program.blocks[0].ops:
        raise DataError(f"{path} has no operators: it is empty, cut short or not a Paddle program")
    with within(path):
        check_operator_count(sum(len(block.ops) for block in program.blocks))
        check_blocks(program)
    if not all(isinstance(name, str) for name in names_in(program)):
        raise DataError(f"{path} is damaged: it has a name that is not UTF-8")
    return program
