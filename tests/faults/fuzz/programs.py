"""Paddle 3's JSON programs and ONNX models: sound ones, with changes to their structure or their bytes."""

import functools
import json
from unittest import mock

import blobflow as bf
from blobflow.importers import import_model
from support.paddle import recorded_programs, seeded

from .choices import spoil_bytes, spoil_json, spoil_message
from .files import written
from .guards import refusal

_ITERATIONS = "blobflow.runtime.op.context.MAX_ITERATIONS"  # a change may make a loop endless


def _blocks(owner):
    for region in owner.get("regions", ()):
        for block in region["blocks"]:
            yield block
            for op in block["ops"]:
                yield from _blocks(op)


def fuzz_paddle_json(rng, folder):
    cases = list(recorded_programs(3).values())
    case = rng.choice(cases[:20] if rng.one_in(2) else cases)  # the first have control flow
    document = json.loads(case["files"]["model.json"])
    blocks = list(_blocks(document["program"]))
    ops = [op for block in blocks for op in block["ops"]]
    for _ in range(rng.randint(1, 2)):
        op, other, listed = rng.choice(ops), rng.choice(ops), rng.choice(blocks)["ops"]
        if rng.one_in(2):  # well-formed changes, which reach the translation
            key = rng.choice(["#", "I", "A"])
            op[key] = other.get(key)
        else:
            at = rng.randint(0, len(listed) - 1)
            listed[at] = spoil_json(rng, listed[at])
    data = json.dumps(spoil_json(rng, document) if rng.one_in(16) else document).encode()
    written(folder / "model.json", spoil_bytes(rng, data) if rng.one_in(16) else data)
    written(folder / "model.pdiparams", case["files"].get("model.pdiparams", "").encode("latin-1"))
    with refusal("model.") as refused:
        model = bf.load(folder / "model.json")
    if refused.error is None:
        run = rng.choice(case["runs"])
        with refusal(), bf.Workspace(optimize=False) as ws, mock.patch(_ITERATIONS, 50):
            model.feed_into(ws)
            for feed, shape in run["shapes"].items():
                ws.feed(feed, seeded(feed, shape, run["seed"]))
            ws.run(model.net, fetch=list(model.outputs))


def fuzz_onnx(rng, folder):
    from support.onnx_models import FREE, feeds_for, onnx, parsed

    text, opset, weights = rng.choice(list(FREE.values()))
    model = parsed(text, opset, **weights)
    for _ in range(rng.randint(0, 2)):  # well-formed changes, which reach the rules
        node, names = rng.choice(model.graph.node), ["", "x", *weights, *(n.output[0] for n in model.graph.node)]
        schema = onnx.defs.get_schema(rng.choice(_onnx_operators()))
        if rng.one_in(2):
            node.op_type, model.opset_import[0].version = schema.name, schema.since_version
            node.input[:] = [rng.choice(names) for _ in range(rng.randint(schema.min_input, min(schema.max_input, 9)))]
            del node.attribute[:]
        for name, declared in onnx.defs.get_schema(node.op_type).attributes.items() if not node.domain else ():
            numbers = [rng.choice([0, 1, 2, 3, -1, -5, 1 << 40]) for _ in range(rng.choice([1, 2, 2, 4]))]
            value = {"INT": numbers[0], "INTS": numbers, "FLOAT": float(numbers[0]), "STRING": "VALID"}
            if declared.type.name in value and (declared.required or rng.one_in(4)):
                node.attribute.append(onnx.helper.make_attribute(name, value[declared.type.name]))
    data = model.SerializeToString()
    written(folder / "model.onnx", spoil_message(rng, data) if rng.one_in(3) else data)
    with refusal("model.onnx") as refused:
        imported = import_model(folder / "model.onnx", None, None)
    if refused.error is None:
        with refusal(), bf.Workspace(optimize=False) as ws, mock.patch(_ITERATIONS, 50):
            bf.Model(imported).feed_into(ws)
            ws.feed("x", feeds_for(text, 0)["x"])
            given = {name: ws.fetch(name) for name in imported.net.external_input if name in ws}
            if all(
                spec.has_at_most(1 << 20) or not spec.is_concrete for spec in bf.infer(imported.net, given).values()
            ):
                ws.run(imported.net, fetch=imported.outputs)


@functools.cache
def _onnx_operators():
    from onnx import defs

    return sorted(schema.name for schema in defs.get_all_schemas() if not schema.domain)
