"""Targets for the record parsers. Each must take and refuse just what the protobuf library's reading does."""

import functools
import math
from dataclasses import replace

import numpy as np

from blobflow.proto import TensorProto
from blobflow.proto.errors import DataError
from blobflow.proto.tensors import DTYPES, STRING, from_array, string_array
from blobflow.readers.formats.caffe2 import tensor_protos
from blobflow.readers.formats.caffe2.datums import DatumFormat
from blobflow.readers.formats.parsing.base import check_fields
from blobflow.readers.formats.tfrecord.examples import ExampleFormat
from blobflow.readers.stores.store import Ranges
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.transforms.sample_context import BadRecord
from support.data_sets import assert_same, chunk, entry, framed, number, varint

from .choices import spoil_message
from .guards import GUARDED, refusal

INTEGER_TYPES = [np.dtype(name) for name in ("int64", "int32", "int16", "int8", "uint16", "uint8", "bool")]


def assert_parser_agrees(rng, format, fields, records, read):
    """Returns each record's arrays, or None for a bad one."""
    expected = []
    for record in records:
        expected.append(None)
        with refusal():
            expected[-1] = read(record)
    parser, rows = format.parser(fields), list(range(len(records)))
    in_place = [i for i, field in enumerate(fields) if not field.varies and field.dtype != STRING and rng.one_in(4)]
    while rows:  # as a reader that skips does
        held = [GUARDED.holding(records[row]) for row in rows]
        ranges = Ranges(np.array([h.ctypes.data for h in held]), np.array([len(h) for h in held]), [])
        try:
            parse = parser.begin(ranges, GUARDED.empty, in_place)
            middle = rng.randrange(len(rows))
            parse.fill(0, middle)
            parse.fill(middle, len(rows))
            parse.finish()
        except BadRecord as bad:
            assert expected[rows.pop(bad.row)] is None, f"a sound record is refused: {bad.error}"
            continue
        for i, places in parse.addresses.items():
            like = parse.columns[i]
            values = Ranges(places, np.full(len(rows), like.nbytes // len(rows)), [])
            whole = b"".join(values[at] for at in range(len(rows)))
            parse.columns[i] = np.frombuffer(whole, like.dtype).reshape(like.shape)
        for at, row in enumerate(rows):
            assert expected[row] is not None, "a bad record is accepted"
            assert_same(parse.columns, at, expected[row])
        break
    return expected


def any_array(rng, dtype, shape):
    count = int(np.prod(shape))
    if dtype == STRING:
        return string_array([rng.noise(rng.randrange(4)) for _ in range(min(count, 4))] * count)[:count].reshape(shape)
    values = np.frombuffer(rng.noise(count), np.int8).astype(np.int64) << rng.choice([0, 0, 7, 24, 56])
    return (values % 1000 if dtype.kind == "f" else values).astype(dtype).reshape(shape)


def any_shape(rng):
    return tuple(rng.choice([1, 2, 3, 3, 0, 9]) for _ in range(rng.randrange(4)))


def loosened(rng, field):
    """With some of its sizes left open."""
    return replace(field, dims=tuple(None if rng.one_in(3) else dim for dim in field.dims))


def spoilt(rng, make):
    """A few records, of which at least one is spoilt."""
    records = [make() for _ in range(rng.choice([1, 1, 2, 4]))]
    for at in {rng.randrange(len(records)) for _ in records}:
        records[at] = rng.several(spoil_message, records[at])
    return records


def any_tensor(rng, array):
    """In any of the forms that a TensorProto has."""
    tensor, form = from_array(array, compact=rng.one_in(2)), rng.randrange(6)
    head = {"dims": tensor.dims, "data_type": tensor.data_type}
    if form == 0 and array.dtype != STRING:
        tensor = TensorProto(**head, storage_type=TensorProto.RAW, raw_data=array.tobytes())
    elif form == 1 and array.dtype == np.float32:
        tensor = TensorProto(**head, data_format=1, raw_data=array.tobytes()[: 2 * array.size])
    elif form == 2:
        tensor.name, tensor.segment.begin, tensor.segment.end = "a", 0, array.size
        tensor.device_detail.device_id, tensor.device_detail.node_name = 1, "node"
    elif form == 3 and array.size < 50:
        tags = {"float32": b"\x1d", "float64": b"\x49"}
        if array.dtype.name in tags:
            return TensorProto(**head).SerializeToString() + b"".join(
                tags[array.dtype.name] + x.tobytes() for x in array.flat
            )
        if array.dtype.kind in "ib":
            field = 10 if array.dtype == np.int64 else 4
            return TensorProto(**head).SerializeToString() + b"".join(number(field, int(x)) for x in array.flat)
    return tensor.SerializeToString()


def fuzz_tensor_protos(rng, folder):
    format = tensor_protos.TensorProtosFormat()
    kinds = [(rng.choice(list(DTYPES.values())), any_shape(rng)) for _ in range(rng.choice([1, 1, 2, 3]))]
    if rng.one_in(400):  # so large that it is copied past the cache
        kinds[0] = np.dtype(np.float32), ((1 << 19) + rng.randrange(64),)
    records = spoilt(rng, lambda: b"".join(chunk(1, any_tensor(rng, any_array(rng, *kind))) for kind in kinds))
    fields = tuple(Field(f"field{i}", *kind) for i, kind in enumerate(kinds))
    with refusal():
        fields = format.describe(records[0]) if rng.one_in(2) else fields
    fields = tuple(loosened(rng, field) if rng.one_in(2) else field for field in fields)

    def read(record):
        found, arrays = tensor_protos.decode(record)
        check_fields(found, fields)
        if any(math.prod(filter(None, field.dims)) >= 1 << 31 for field in found):  # which takes a zero beside it
            raise DataError("it is past the parser's limit")
        return arrays

    assert_parser_agrees(rng, format, fields, records, read)


def assert_named_parser_agrees(rng, format, fields, records):
    with refusal():
        fields = (format.describe(records[0]) if rng.one_in(4) else ()) or fields
    return assert_parser_agrees(rng, format, fields, records, functools.partial(format.read, fields=fields))


def fuzz_datum(rng, folder):
    shape, form = tuple(rng.randint(1, 3) for _ in range(3)), rng.randrange(4)
    dtype = [STRING, np.dtype(np.uint8), np.dtype(np.float32), np.dtype(np.float32)][form]

    def datum():
        pixels = any_array(rng, np.dtype(np.float32) if form > 1 else np.dtype(np.uint8), shape)
        body = [
            chunk(4, pixels.tobytes()) + number(7, 1),
            chunk(4, pixels.tobytes()) + number(7, 0) * rng.randrange(2),
            chunk(6, pixels.tobytes()),
            b"".join(b"\x35" + value.tobytes() for value in pixels.flat),
        ][form]
        body += chunk(6, rng.noise(4 * rng.randrange(3))) if form < 2 and rng.one_in(2) else b""
        head, label = b"".join(map(number, (1, 2, 3), shape)), number(5, rng.number())
        return head + (body + label if rng.one_in(2) else label + body)

    image = loosened(rng, Field("image", dtype, shape if form else ()))
    label = Field("label", rng.choice([np.dtype(np.int32), *INTEGER_TYPES]), rng.choice([(), (), (1,), (None,)]))
    floats = Field("float_data", np.dtype(np.float32), rng.choice([(None,), (2,), ()]))
    fields = rng.choice([(image, label), (image, label, floats), (label, image), (image,), (label,), (floats, image)])
    assert_named_parser_agrees(rng, DatumFormat(), fields, spoilt(rng, datum))


def _feature(rng, field, count):
    if field.dtype == STRING:
        return chunk(1, b"".join(chunk(1, value) for value in any_array(rng, STRING, (count,))))
    if rng.one_in(2 if field.dtype == np.uint8 else 6):
        return chunk(1, chunk(1, any_array(rng, field.dtype, (count,)).tobytes()))
    values, packed = any_array(rng, field.dtype, (count,)), not rng.one_in(3)
    if field.dtype == np.float32:
        return chunk(2, chunk(1, values.tobytes()) if packed else b"".join(b"\x0d" + v.tobytes() for v in values))
    numbers = [varint(int(value)) for value in values]
    return chunk(3, chunk(1, b"".join(numbers)) if packed else b"".join(b"\x08" + n for n in numbers))


def fuzz_example(rng, folder):
    fields, counts = [], []
    for name in rng.sample(["a", "b", "ab", "image/é", ""], rng.randint(1, 3)):
        dtype = rng.choice([STRING, np.dtype(np.float32), np.dtype(np.int64), rng.choice(INTEGER_TYPES)])
        dims = rng.choice([(), (), (3,), (None,), (None,), (None, 2), (2, 2), (0,), (None, 0), (70,)])
        default = (b"-" if dtype == STRING else 1,) if rng.one_in(4) else None
        fields.append(Field(name, dtype, dims, default=default))
        counts.append(int(np.prod([rng.randrange(4) if dim is None else dim for dim in dims])))

    lists = {field.name for field in fields if rng.one_in(3)}

    def steps(field):
        width = int(np.prod([2 if dim is None else dim for dim in field.dims[1:]]))
        count = field.dims[0] if field.dims and field.dims[0] is not None else rng.randrange(4)
        return b"".join(chunk(1, _feature(rng, field, width + rng.one_in(12))) for _ in range(count))

    def example():
        named = zip(fields, counts, strict=True)
        context = b"".join(entry(f.name, _feature(rng, f, n)) for f, n in named if f.name not in lists or rng.one_in(8))
        sequences = b"".join(entry(f.name, steps(f)) for f in fields if f.name in lists)
        return chunk(1, context) + (chunk(2, sequences) if lists else b"")

    records = list(map(framed, spoilt(rng, example)))
    if lists and rng.one_in(6):
        fields.append(Field(min(lists) + rng.choice([".values", ".lengths"]), np.dtype(np.int64), (None,)))
    assert_named_parser_agrees(rng, ExampleFormat(), tuple(rng.sample(fields, rng.randint(1, len(fields)))), records)
