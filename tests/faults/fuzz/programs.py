"""Paddle 3's JSON programs: recorded ones, with changes to their structure or their bytes."""

import json
from unittest import mock

import blobflow as bf
from support.paddle import recorded_programs, seeded

from .choices import spoil_bytes, spoil_json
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
