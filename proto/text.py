"""The text format: older spellings, syntax errors, and the line on which an operator stands."""

import re
from typing import TypeVar

from google.protobuf import text_format
from google.protobuf.message import Message

from blobflow.proto.errors import NetError, did_you_mean, within
from blobflow.proto.limits import MAX_NESTING, MAX_OPERATORS, check_operator_count

M = TypeVar("M", bound=Message)

# No current field has one of these names, so they can be renamed without knowing the message.
_RENAMED = {
    "cuda_gpu_id": "device_id",
    "net_type": "type",
    "inputs": "input",
    "outputs": "output",
    "args": "arg",
    "operators": "op",
    "substeps": "substep",
    "networks": "network",
    "iterations": "num_iter",
    "execution_steps": "execution_step",
}
_DEEPER_THAN_ANY_NET = 1000
_DEVICE_TYPES = {"CPU": 0, "CUDA": 1, "CUDNN": 1}

# A string that is never closed matches too, or the scan would start again at each quote in it.
_STRING_OR_COMMENT = r""""[^"\\\n]*(?:\\.[^"\\\n]*)*+"?|'[^'\\\n]*(?:\\.[^'\\\n]*)*+'?|\#.*"""
_OLD_SPELLING = re.compile(
    rf"""{_STRING_OR_COMMENT}
    | \b(?P<name>{"|".join(_RENAMED)})\b
    | \b(?P<lead>device_type\s*:\s*)(?:PROTO_)?(?P<device>{"|".join(_DEVICE_TYPES)})\b
    | \b(?P<removed>uuid[ ]*:[ ]*\d+ | custom_data_type[ ]*:[ ]*"[^"\n]*")[,;]?""",
    re.VERBOSE,
)
_STRUCTURE = re.compile(rf"{_STRING_OR_COMMENT}|(?P<word>\w+)|(?P<open>[{{<])|(?P<close>[}}>])|(?P<newline>\n)")
_OPERATOR = re.compile(rf"{_STRING_OR_COMMENT}|\b(op|operators)\b")
_LONG_STRING = re.compile(r'^( *\w+: ")(.{8192,})"$', re.MULTILINE)
_PIECE = re.compile(r"(?:[^\\]|\\[0-7]{3}|\\.){1,4096}")
# By what the parser says.
_SLIPS = {
    r'"(OpDef|Argument|VarDef|FieldDef)" has no field named "(op|var|external_\w+)"': 'a "}" is missing before this',
    r'"Argument" has no field named "(arg|input|output)"|"FieldDef" has no field named "field"': (
        'a "}" is missing before this'
    ),
    r'^Expected "}"': 'a "}" is missing',
    r'"Argument" has no field named "value"': "a value goes in the field of its type: i, f, s, ints, floats or strings",
    r"^Expected string": 'write it in straight quotes, "like this"',
    r"^Expected identifier or number, got /": "a comment starts with #",
    r"(?i)^Couldn't parse integer: (true|false)": "write 1 or 0",
}


def _respell(match: re.Match[str]) -> str:
    if match["name"]:
        return _RENAMED[match["name"]]
    if match["device"]:
        return f"{match['lead']}{_DEVICE_TYPES[match['device']]}"
    return "" if match["removed"] else match[0]


def parse_text(text: str, kind: type[M], source: str) -> M:
    if text.count("op") > MAX_OPERATORS:  # parsing that many would take a minute
        with within(source):
            check_operator_count(sum(bool(match[1]) for match in _OPERATOR.finditer(text)))
    try:
        return text_format.Parse(_OLD_SPELLING.sub(_respell, text), kind())
    except text_format.ParseError as error:
        raise _explain(error, text, kind, source) from None
    except RecursionError:
        raise NetError(f"{source}: messages are nested too deeply: the limit is {MAX_NESTING} nets or steps") from None


def _explain(error: text_format.ParseError, text: str, kind: type[Message], source: str) -> NetError:
    cause = re.sub(r"^\d+(:\d+)? : ('.*': )?", "", str(error)).replace('"blobflow.', '"')
    hint = next((hint for pattern, hint in _SLIPS.items() if re.search(pattern, cause)), "")
    if not hint and (unknown := re.search(r'"(\w+)" has no field named "(.*)"', cause)):
        message = kind.DESCRIPTOR.file.pool.FindMessageTypeByName(f"blobflow.{unknown[1]}")
        hint = did_you_mean(unknown[2], message.fields_by_name, f"its fields are {', '.join(message.fields_by_name)}")
    elif unknown := re.search(r'Enum type "([\w.]+)" has no value named (\w+)', cause):
        values = kind.DESCRIPTOR.file.pool.FindEnumTypeByName(f"blobflow.{unknown[1]}").values_by_name
        hint = did_you_mean(unknown[2], values, f"its values are {', '.join(values)}")
    explained = NetError(f"syntax error: {cause[:300]}", hint)
    explained.place = source
    if line := error.GetLine():
        explained.place = f"{source}, line {line}"
        explained.details = [shown.strip()[:200] for shown in text.split("\n")[line - 1 : line] if shown.strip()]
    return explained


def message_lines(text: str) -> dict[tuple[str | int, ...], int]:
    """The line of each nested message, by its path: ("op", 2), or ("network", 0, "op", 2)."""
    lines: dict[tuple[str | int, ...], int] = {}
    counts: dict[tuple[str | int, ...], int] = {}
    path: tuple[str | int, ...] = ()
    line, word = 1, ""
    for token in _STRUCTURE.finditer(text):
        if token["newline"]:
            line += 1
        elif token["word"]:
            word = _RENAMED.get(token["word"], token["word"])
        elif token["open"]:
            field = (*path, word)
            counts[field] = counts.get(field, -1) + 1
            path = (*field, counts[field])
            lines[path] = line
            if len(path) > _DEEPER_THAN_ANY_NET:
                break
        elif token["close"]:
            word, path = str(path[-2]), path[:-2]  # in `op: [{...}, {...}]` the name is not repeated
    return lines


def to_text(message: Message, as_utf8: bool = True) -> str:
    """Returns a message as text. Long strings are wrapped, since parsing one takes 100 times its size in memory."""
    text = text_format.MessageToString(message, as_utf8=as_utf8)
    return _LONG_STRING.sub(lambda line: line[1] + '"\n"'.join(_PIECE.findall(line[2])) + '"', text)
