"""Paddle programs: the recorded ones, and small ones written here."""

import contextlib
import functools
import json
import lzma
import struct

import numpy as np
import pytest

from blobflow.proto.paddle_pb2 import OpDesc, ProgramDesc, TensorDesc, VarDesc
from support import conformance

DATA = conformance.DATA.with_name("paddle")
PUBLIC = conformance.PUBLIC.with_name("paddle")
TYPES = {"bool": 0, "int32": 2, "int64": 3, "float32": 5, "float64": 6}
RECORDED = [
    *(pytest.param(folder, id=folder.name) for folder in sorted(DATA.iterdir())),
    *(
        pytest.param(PUBLIC / name, id=name, marks=pytest.mark.skipif(not PUBLIC.is_dir(), reason="no public models"))
        for name in ("ch_ppocr_mobile_v2.0_cls", "ch_PP-OCRv3_det")
    ),
]


@functools.cache
def recorded_programs(release):
    """Returns the cases that data/record_paddle_programs.py wrote under Paddle 2 or 3, by name."""
    cases = json.loads(lzma.decompress(DATA.with_name(f"paddle{release}_programs.json.xz").read_bytes()))
    return {case["name"]: case for case in cases}


def seeded(name, shape, seed):
    """Returns the input that record_paddle_programs.py gave a feed."""
    random = np.random.RandomState([seed, ord(name)])
    return random.randint(0, 4, shape).astype("int64") if name in "ik" else random.randn(*shape).astype("float32")


def unpacked(release, name, folder):
    for file, text in recorded_programs(release)[name]["files"].items():
        (folder / file).write_bytes(text.encode("latin-1"))
    return folder


class Recorded:
    def __init__(self, folder):
        with np.load(folder / "case.npz") as file:
            arrays = dict(file)
        self.inputs = {key[3:]: value for key, value in arrays.items() if key.startswith("in/")}
        self.outputs = [arrays[f"out/{col}"] for col in range(sum(key.startswith("out/") for key in arrays))]
        self.tolerances, self.lod = json.loads(arrays["meta"].tobytes()), {}
        for key in sorted(key for key in arrays if key.startswith("lod/")):
            self.lod.setdefault(key[4:].rpartition("/")[0], []).append(arrays[key])

    def run(self, model):
        if model.inputs:
            return model.run(self.inputs, self.lod or None)
        model.queue().put(*self.inputs.values())
        return model.run({})

    def assert_matches(self, results):
        for got, want in zip(results.values(), self.outputs, strict=True):
            np.testing.assert_allclose(got, want, **self.tolerances, strict=True)


def attribute(name, value):
    if isinstance(value, OpDesc.Attr):
        return value
    if isinstance(value, list):
        kind, field = (4, "floats") if value and isinstance(value[0], float) else (3, "ints")
    else:
        kind, field = {int: (0, "i"), float: (1, "f"), str: (2, "s"), bool: (6, "b")}[type(value)]
    return OpDesc.Attr(name=name, type=kind, **{field: value})


def described(dims, dtype="float32", lod_level=0):
    return {"tensor": {"data_type": TYPES[str(dtype)], "dims": dims}, "lod_level": lod_level}


def serialized(array):
    header = TensorDesc(data_type=TYPES[array.dtype.name], dims=array.shape).SerializeToString()
    return struct.pack("<IQIi", 0, 0, 0, len(header)) + header + array.tobytes()


class Program:
    """Slots are written as "X=a,b Y=c"."""

    def __init__(self):
        self.desc, self.weights = ProgramDesc(), {}
        self.block = self.desc.blocks.add(idx=0, parent_idx=-1)

    def op(self, type, inputs, outputs, /, **attributes):
        op = self.block.ops.add(type=type, attrs=[attribute(*pair) for pair in attributes.items()])
        for slots, text in ((op.inputs, inputs), (op.outputs, outputs)):
            for slot, _, names in (part.partition("=") for part in text.split()):
                slots.add(parameter=slot, arguments=names.split(","))
        return self

    @contextlib.contextmanager
    def nested(self, type, inputs, outputs, /, **attributes):
        """Adds an operator, whose block takes the operators that are added inside."""
        index, outer = len(self.desc.blocks), self.block
        self.op(type, inputs, outputs, sub_block=OpDesc.Attr(name="sub_block", type=8, block_idx=index), **attributes)
        self.block = self.desc.blocks.add(idx=index, parent_idx=outer.idx)
        yield
        self.block = outer

    def var(self, name, dims, dtype="float32", lod_level=0, **flags):
        self.block.vars.append(
            VarDesc(name=name, type={"type": 7, "lod_tensor": described(dims, dtype, lod_level)}, **flags)
        )
        return self

    def feed(self, name, dims, dtype="float32", lod_level=0, checked=True):
        col = sum(op.type == "feed" for op in self.block.ops)
        return self.var(name, dims, dtype, lod_level, need_check_feed=checked).op(
            "feed", "X=feed", f"Out={name}", col=col
        )

    def weight(self, name, array):
        self.weights[name] = array
        return self.var(name, array.shape, array.dtype, persistable=True)

    def reader(self, name, *fields, checked=True):
        self.block.vars.add(name=name, persistable=True, type={"type": 15, "reader": {"lod_tensor": fields}})
        return self.op(
            "create_py_reader", "blocking_queue=queue", f"Out={name}", need_check_feed=[int(checked)] * len(fields)
        )

    def save(self, folder, *fetches):
        for col, name in enumerate(fetches):
            self.op("fetch", f"X={name}", "Out=fetch", col=col)
        (folder / "model.pdmodel").write_bytes(self.desc.SerializeToString())
        if self.weights:
            (folder / "model.pdiparams").write_bytes(
                b"".join(serialized(self.weights[n]) for n in sorted(self.weights))
            )
        return folder
