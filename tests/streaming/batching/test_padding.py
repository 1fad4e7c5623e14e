"""`pad=` and PadBatch."""

import numpy as np
import pytest

import blobflow as bf
from support.databases import declare
from support.nets import host, net, op


def sequences(count, dtype=np.int32, row=(), longest=9):
    rng = np.random.default_rng(count)
    return [rng.integers(1, 99, (length, *row)).astype(dtype) for length in rng.integers(0, longest, count)]


def check(batch, samples, value, name="ids", axes=(0,)):
    """Compares a padded batch with what `np.pad` makes of its records."""
    ours = [samples[i] for i in batch["_index"]]
    shape = np.max([sample.shape for sample in ours], axis=0)
    widths = [[(0, extra) for extra in shape - sample.shape] for sample in ours]
    expected = np.stack([np.pad(x, width, constant_values=value) for x, width in zip(ours, widths, strict=True)])
    masks = [
        np.pad(np.ones([x.shape[axis] for axis in axes], bool), [width[axis] for axis in axes])
        for x, width in zip(ours, widths, strict=True)
    ]
    np.testing.assert_array_equal(host(batch[name]), expected, strict=True)
    np.testing.assert_array_equal(host(batch[f"{name}_mask"]), np.stack(masks), strict=True)


@pytest.mark.parametrize(
    "dtype, row, value, more",
    [
        (np.int32, (), -100, {}),
        (np.int32, (), 0, {"prefetch": 0, "last_batch": "pad"}),
        (np.float32, (3,), -np.inf, {"cache": 1}),
        (np.float64, (), 0.1, {"shuffle": True}),
    ],
)
def test_each_batch_is_padded_to_its_own_longest(device, dtype, row, value, more):
    samples = sequences(103, dtype, row)
    with bf.stream({"ids": samples}, device, fields=["ids", "_index"], pad={"ids": value}, batch_size=2, **more) as s:
        for _ in range(2):
            batches = list(s)
            assert len(batches) == 52 and list(batches[0])[:3] == ["ids", "ids_mask", "_index"]
            for batch in batches:
                check(batch, samples, value)


def test_the_mask_has_the_axes_that_vary(device):
    images = [np.full((3, 1 + i % 4, 2 + i % 3), i, np.uint8) for i in range(20)]
    for batch in bf.stream({"x": images}, device, fields=["x", "x_mask", "_index"], pad={"x": 255}, batch_size=3):
        check(batch, images, 255, "x", (1, 2))


def test_results_of_map_and_late_lengths_of_objects_are_padded():
    samples = [np.arange(2 + (i == 37)) for i in range(100)]  # the records that are peeked at are all alike
    for source, more in [
        ([{"ids": sample} for sample in samples], {}),
        ({"i": np.arange(100)}, {"map": lambda sample, rng: {"ids": samples[sample["i"]]}}),
    ]:
        batches = list(bf.stream(source, fields=["ids", "_index"], pad={"ids": -1}, batch_size=8, **more))
        assert len(batches) == 13
        for batch in batches:
            check(batch, samples, -1)


def test_strings_are_padded():
    (batch,) = bf.stream({"words": [["a"], ["b", "é"]]}, pad={"words": "<pad>"})
    assert batch["words"].tolist() == [["a", "<pad>"], ["b", "é"]]


def test_tensors_keep_one_dtype_whatever_the_length():
    pytest.importorskip("torch")
    data = {"x": [np.ones(length, np.int32) for length in (1, 2)]}
    assert len({batch["x"].dtype for batch in bf.stream(data, pad="x", batch_size=1, output="torch")}) == 1


@pytest.mark.parametrize("lod", ["", "lod_level: 1"])
@pytest.mark.parametrize("optimize", [False, True])
def test_a_net_pads_and_computes_on(tmp_path, device, lod, optimize):
    samples = sequences(30, np.float32, (2,))
    bf.write_db({"ids": samples}, tmp_path / "a.minidb")
    padding = net(
        op("CreateDB", "", "db", db=tmp_path / "a.minidb"),
        op("CreateReader", "db", "reader", batch_size=4),
        op("Read", "reader", "ids"),
        op("PadBatch", "ids", "ids ids_mask", value=-1),
        op("Relu", "ids", "y"),
        var=declare(f'name: "ids" dtype: FLOAT dims: [-1, 2] {lod}'),
    )
    with bf.Workspace(device, optimize=optimize) as ws:
        for batch in bf.stream(padding, workspace=ws, fields=["ids", "ids_mask", "y", "_index"]):
            check(batch, samples, -1)
            assert np.array_equal(host(batch["y"]), host(batch["ids"]).clip(0))


@pytest.mark.parametrize(
    "keywords, message",
    [
        ({"pad": 0}, "must be a dict"),
        ({"pad": {"ids": None}}, "one number or string"),
        ({"pad": {"idz": 0}}, 'no field(?s:.*)"ids"'),
        ({"pad": {"ids": -1}}, "uint8 cannot be padded with -1"),
        ({"pad": {"ids": 0.5}}, "cannot be padded with 0.5"),
        ({"pad": {"label": 0}}, "not a sequence"),
        ({"pad": {"x": 0}}, '"x_mask", but there is such a field'),
        ({"pad": {"ids": 0}, "batch_size": 0}, "batch_size above 0"),
    ],
)
def test_mistakes_are_named(keywords, message):
    data = {"ids": sequences(5, np.uint8), "label": np.arange(5), "x": sequences(5), "x_mask": np.arange(5)}
    with pytest.raises(bf.NetError, match=message):
        list(bf.stream(data, **keywords))
