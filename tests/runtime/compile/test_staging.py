"""Elementwise chains after a Read run in the reader, as one kernel, and change no bit of a result."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blobflow as bf
from blobflow.readers.transforms import fused_kernels
from blobflow.runtime.compile.passes.pushdown import PushdownPass
from blobflow.runtime.devices import CPU
from blobflow.runtime.devices.cuda_source import OPTIONS, cuda_source
from blobflow.runtime.execute.steps import Step
from blobflow.runtime.ir.formula import PRIMITIVES, Formula, Tracer
from support.databases import drain, pixels, reading, record, write
from support.nets import host, net, op

NORMALISE = [
    op("Cast", "x", "y", to="float"),
    op("Sub", "y mean", "y"),
    op("Mul", "y scale", "y"),
    op("Relu", "y", "z"),
]


@pytest.fixture
def steps_run(monkeypatch):
    """The types of the operators that ran on their own."""
    types, run = [], Step.run
    monkeypatch.setattr(Step, "run", lambda step, *more: (types.append(step.node.type), run(step, *more)))
    return types


@pytest.fixture
def staged_types(monkeypatch):
    """The types of the operators that were moved into a reader."""
    types, stage = set(), PushdownPass.run

    def noting(*arguments):
        result = stage(*arguments)
        types.update(node.type for node in result[0])
        return result

    monkeypatch.setattr(PushdownPass, "run", noting)
    return types


def both_ways(source, feeds, device, *names):
    results = []
    for optimize in (False, True):
        with bf.Workspace(device, optimize=optimize) as ws:
            for name, value in feeds.items():
                ws.feed(name, value)
            results.append([[run[name].tobytes() for name in names] for run in drain(ws, source, *names)])
    return results


@settings(max_examples=25)
@given(data=st.data(), dims=st.lists(st.sampled_from([1, 2, 3, 70]), max_size=3), batch_size=st.sampled_from([0, 3]))
def test_any_broadcast_gives_the_interpreters_bits(tmp_path_factory, device, data, dims, batch_size):
    path = write(tmp_path_factory.mktemp("staging") / "db", [record(i, dims) for i in range(5)])
    feeds = {}
    for name in ("mean", "scale"):
        shape = [data.draw(st.sampled_from([1, dim])) for dim in dims][data.draw(st.integers(0, len(dims))) :]
        feeds[name] = np.random.default_rng(len(name)).uniform(-99, 99, shape).astype(np.float32)
    plain, staged = both_ways(reading(path, *NORMALISE, batch_size=batch_size), feeds, device, "x", "y", "z")
    assert staged == plain and len(plain) == (2 if batch_size else 5)


def test_the_chain_is_one_kernel_launch(tmp_path, simulated, steps_run):
    constants = [op("ConstantFill", "", "mean", shape=[3], value=2.0), op("ConstantFill", "", "scale", value=0.5)]
    chain = [
        op("Cast", "x", "x", to="float"),
        *constants,
        op("Sub", "x mean", "x", broadcast=1, axis=1),
        op("Mul", "scale x", "x"),
    ]
    (batch,) = bf.stream(reading(write(tmp_path / "db", 9), *chain, prefetch=0), "gpu")
    assert np.array_equal(host(batch["x"]), [(pixels(i) - 2.0) / 2 for i in range(9)])
    assert simulated.fused_launches == 1 and not {"Cast", "Sub", "Mul"} & set(steps_run)


def test_what_differs_by_record_or_cannot_be_fused_is_left_alone(tmp_path, device, staged_types):
    ops = [
        op("Cast", "x", "y", to="float"),
        op("Add", "y per_row", "z"),
        op("Cast", "y", "half", to="float16"),
        op("Div", "label two", "d"),
    ]
    feeds = {"per_row": np.arange(4, dtype=np.float32).reshape(4, 1, 1, 1), "two": np.array(2, np.int32)}
    plain, staged = both_ways(reading(write(tmp_path / "db", 8), *ops, batch_size=4), feeds, device, "z", "half", "d")
    assert staged == plain and staged_types == {"Cast"}


def test_a_field_that_only_the_chain_needs_is_read_from_the_records_in_any_form(tmp_path):
    values = np.arange(6 * 5000, dtype=np.float32).reshape(6, 5000) % 256
    forms = [
        lambda row: {"float_data": row},
        lambda row: {"storage_type": "RAW", "raw_data": row.tobytes()},
        lambda row: {"data_format": 1, "raw_data": row.view(np.uint16)[1::2].tobytes()},
    ]
    records = [bf.TensorProtos(protos=[{"dims": [5000], **forms[i % 3](row)}]) for i, row in enumerate(values)]
    path = write(tmp_path / "db", [message.SerializeToString() for message in records])
    (batch,) = bf.stream(reading(path, op("Scale", "x", "x", scale=2.0), fields="x"))
    assert np.array_equal(batch["x"], values * 2)


def test_large_results_are_streamed_past_the_cache_at_any_alignment(tmp_path):
    path = write(tmp_path / "db", [record(i, (3, 1111)) for i in range(700)])
    feeds = {"mean": np.arange(3, dtype=np.float32)[:, None], "scale": np.float32(3)}
    source = reading(path, *NORMALISE, op("Cast", "z", "b", to="bool"), batch_size=350)
    plain, staged = both_ways(source, feeds, "cpu", "y", "b")
    assert staged == plain
    assert [[batch[n].tobytes() for n in "yb"] for batch in bf.stream(source, fields=["y", "b"], feeds=feeds)] == plain


@pytest.mark.parametrize("fetch", [None, ["y"]])
def test_read_ahead_follows_a_new_operand_and_another_net(tmp_path, device, fetch):
    path = write(tmp_path / "db", 12)
    with bf.Workspace(device) as ws:
        ws.run(net(op("CreateDB", "", "db", db=path), op("CreateReader", "db", "reader", batch_size=1)))
        ws.feed("scale", np.float32(1))
        for i, mean in enumerate([1, 1, 2, 2, 2, 3, 4, 4, 4, 4, 4, 4]):
            if "mean" not in ws or ws.fetch("mean") != mean:
                ws.feed("mean", np.float32(mean))
            sign = -1.0 if i in (8, 10) else 1.0
            ws.run(net(op("Read", "reader", "x label"), *NORMALISE[:3], op("Scale", "y", "y", scale=sign)), fetch=fetch)
            assert np.array_equal(ws.fetch("y")[0], (pixels(i).astype(int) - mean) * sign)


EDGES = np.array([[0.0, -0.0, 1.5, -2.5, np.inf, np.nan, 1e-3, 200.7]], np.float32).repeat(8, axis=0)


def every_primitive():
    """A formula with an output for each, and what NumPy gives."""

    def expressions(x, by_column, by_row):
        for name in PRIMITIVES.keys() - {"where", "cast"}:
            ufunc = getattr(np, name)
            yield ufunc(*(x, by_row)[: ufunc.nin])
        yield np.where(x > 1, by_column, 7)
        yield np.where(abs(x) < 300, x, 0).astype(np.int32).astype(np.uint8) * 3
        yield x.astype(np.float64) * 0.1 + by_row

    operands = [EDGES[:1] + 1, EDGES.T[:, :1].copy()]
    tracer = Tracer(EDGES.dtype)
    terms = list(expressions(tracer.input, *(tracer.operand(operand, EDGES.dtype) for operand in operands)))
    matrices = [np.atleast_2d(operand) for operand in tracer.operands]
    formula = Formula(tuple(tracer.steps), tuple(m.shape[1] > 1 for m in matrices), tuple(term.step for term in terms))
    with np.errstate(all="ignore"):
        return formula, matrices, list(expressions(EDGES, *operands))


def assert_all_equal(outputs, expected):
    for got, want in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_every_primitive_agrees_with_numpy(device):
    formula, operands, expected = every_primitive()
    on = CPU if device == "cpu" else bf.runtime.devices.get_device("gpu:0")
    with on.computing():
        outputs = [on.xp.empty(want.shape, want.dtype) for want in expected]
        if on is CPU:
            fused_kernels.apply(formula, EDGES, False, operands, outputs)
        else:
            on.fuse(formula)(on.upload(EDGES), [on.upload(operand) for operand in operands], outputs)
    assert_all_equal(map(on.download, outputs), expected)


@pytest.mark.parametrize("streamed", [0, 1 << 30])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16, bool])
def test_scattered_records_of_any_length_reach_outputs_at_any_alignment(dtype, streamed, monkeypatch):
    monkeypatch.setattr(fused_kernels, "_STREAMED_BYTES", streamed)
    rng, tracer = np.random.default_rng(0), Tracer(np.dtype(np.uint8))
    y = (tracer.input.astype(np.int32) - tracer.operand(None, np.dtype(np.int32))).astype(dtype)
    formula = Formula(tuple(tracer.steps), (False,), (y.step, 0))
    for columns in (1, 15, 64, 257, 1001):
        x, means = rng.integers(0, 9, (5, 3, columns), np.uint8), np.int32([[1], [2], [3]])
        order, memory = rng.permutation(5), np.ones(x.size + 4, dtype)
        outputs = [memory[3:-1].reshape(-1, columns), np.empty((15, columns), np.uint8)]
        fused_kernels.apply(formula, x.ctypes.data + order * x[0].nbytes, True, [means], outputs)
        assert_all_equal(outputs, [(x[order] - means).astype(dtype).reshape(15, -1), x[order].reshape(15, -1)])
        assert memory[[0, 1, 2, -1]].all()


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_the_cuda_source_agrees_with_numpy_as_plain_cpp(tmp_path):
    formula, operands, expected = every_primitive()
    prelude = (
        "#include <math.h>\n#define __global__\nstruct { int x; } gridDim{1}, blockDim{1}, blockIdx{0}, threadIdx{0};\n"
    )
    (tmp_path / "fused.cpp").write_text(prelude + cuda_source(formula))
    subprocess.run(
        ["g++", "-shared", "-fPIC", "-ffp-contract=off", "fused.cpp", "-o", "fused.so"], cwd=tmp_path, check=True
    )
    outputs = [np.empty_like(want) for want in expected]
    arguments = [EDGES, EDGES.size, EDGES.shape[1], *(item for p in operands for item in (p, len(p))), *outputs]
    ctypes.CDLL(tmp_path / "fused.so").fused(
        *(ctypes.c_int64(a if isinstance(a, int) else a.ctypes.data) for a in arguments)
    )
    assert_all_equal(outputs, expected)


def test_the_cuda_source_compiles_with_nvrtc():
    core = pytest.importorskip("cuda.core")
    assert OPTIONS == ("--fmad=false",)
    program = core.Program(cuda_source(every_primitive()[0]), "c++", core.ProgramOptions(arch="sm_90", fma=False))
    assert b"fused" in program.compile("cubin").code
