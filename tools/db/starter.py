"""A net that reads a data set, as text to paste."""

import io
from dataclasses import replace
from typing import Any

import numpy as np
from google.protobuf import text_encoding, text_format
from google.protobuf.message import Message

from blobflow.proto import FieldDef, NetDef, VarDef
from blobflow.runtime.op.declarations import field_def, is_nameable
from blobflow.runtime.workspace import Workspace
from blobflow.streaming.nets.prepare import ROW_FIELDS
from blobflow.streaming.nets.preprocessing import add_preprocessing
from blobflow.streaming.nets.unsigned import add_widening
from blobflow.tools.db.opening import OpenedDataSet
from blobflow.workspace.pipeline import set_arguments, unused_name


def starter_net(opened: OpenedDataSet) -> str:
    """Returns a net that reads the data set and decodes its images, as text. It is "" if no field can be declared."""
    fields = list(filter(is_nameable, opened.parsed_fields))
    if not fields:
        return ""
    names, location = [field.name for field in fields], opened.location
    blobs = {name: unused_name(name, ROW_FIELDS, names) if name in ROW_FIELDS else name for name in names}
    db, reader = unused_name("db", names), unused_name("reader", names)
    net = NetDef(name="starter")
    if location.wanted and location.is_columnar():  # the others may have other lengths
        net.var.add(name=db, kind=VarDef.DB, field=[FieldDef(name=name) for name in blobs])
    unsigned = [field.name for field in opened.raw_fields if field.dtype == np.uint32]
    stored = [replace(field, dtype=np.dtype(np.int32)) if field.name in unsigned else field for field in fields]
    net.var.add(name=reader, kind=VarDef.READER, field=map(field_def, stored))
    opening = {"db": location.name, "db_type": location.db_type or None, "raw": opened.raw or None}
    set_arguments(net.op.add(type="CreateDB", output=[db]), opening)
    set_arguments(net.op.add(type="CreateReader", input=[db], output=[reader]), {"batch_size": 64, "shuffle": 1})
    net.op.add(type="Read", input=[reader], output=blobs.values())
    add_widening(net, [blobs[name] for name in unsigned])
    specs = {blobs[field.name]: field.batched("N") for field in opened.fields if field.name in blobs}
    images = [blobs[f.name] for f in fields if f.name in opened.image_files and all(dim == 1 for dim in f.dims)]
    with Workspace("cpu") as workspace:
        options = {"image": "eval", "image_field": images[0]} if images else {}
        add_preprocessing(net, workspace, specs, options, (None, None))
    lines = [f'name: "{net.name}"']
    for var in net.var:
        head = f"  name: {_quoted(var.name)}  kind: {VarDef.Kind.Name(var.kind)}"
        lines += ["var {", head, *(f"  field {{ {_members(field)} }}" for field in var.field), "}"]
    for op in net.op:
        ends = ("input", op.input), ("output", op.output)
        ports = [f"{port}: {_listed(list(map(_quoted, names)))}" for port, names in ends if names]
        arguments = [f"\n     arg {{ {_members(argument)} }}" for argument in op.arg]
        lines.append(f'op {{ type: "{op.type}"  {"  ".join(ports)}{"".join(arguments)} }}')
    return "\n".join([*lines, f"external_output: {_listed(list(map(_quoted, net.external_output)))}"])


def _members(message: Message) -> str:
    """Prints a message on one line. protobuf's printer gives each number a line, and escapes non-ASCII paths."""
    members = []
    for member, value in message.ListFields():
        if isinstance(value, Message):
            members.append(f"{member.name} {{ {_members(value)} }}")
            continue
        items = [value] if isinstance(value, str | bytes | int | float) else list(value)
        texts = [_quoted(item) if isinstance(item, str | bytes) else _number(member, item) for item in items]
        members.append(f"{member.name}: {texts[0] if items[0] is value else '[' + ', '.join(texts) + ']'}")
    return "  ".join(members)


def _number(member: Any, number: Any) -> str:
    text_format.PrintFieldValue(member, number, text := io.StringIO())
    return text.getvalue()


def _listed(texts: list[str]) -> str:
    return texts[0] if len(texts) == 1 else f"[{', '.join(texts)}]"


def _quoted(text: str | bytes) -> str:
    """Quotes a string, and escapes what a terminal would not show, so that the net survives being pasted."""
    data = text.encode() if isinstance(text, str) else text
    shown: Any = data.decode(errors="surrogateescape")
    return f'"{text_encoding.CEscape(shown if shown.isprintable() else data, as_utf8=shown.isprintable())}"'
