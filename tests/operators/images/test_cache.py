"""`cache`: later epochs read and decode only what did not fit, and give what they would have given anyway."""

import threading
from collections import Counter

import numpy as np
import pytest

import blobflow as bf
from blobflow.operators.images.encoded import Encoded
from blobflow.readers.formats.caffe2.tensor_protos import encode
from blobflow.readers.formats.images.image_folder import ImageFiles
from support.databases import declare, reading, write
from support.images import encoded, folder, picture
from support.nets import host, net, op

WHERE = [1, "cpu", "gpu"]


def epochs(stream, count=3):
    def plain(value):
        return (
            [plain(item) for item in value] if isinstance(value, bf.TensorList | bf.LoDTensor) else host(value).tolist()
        )

    return [[{name: plain(value) for name, value in batch.items()} for batch in stream] for _ in range(count)]


@pytest.fixture
def counts(monkeypatch):
    """How many files have been looked for, and how many taken up for decoding."""
    counted, ranges, start = [], ImageFiles.ranges, Encoded.__init__
    leftover = set(threading.enumerate()) - {threading.current_thread()}  # an earlier stream may be ending a batch

    def count(what, items):
        if threading.current_thread() not in leftover:
            counted.extend([what] * len(items))

    monkeypatch.setattr(ImageFiles, "ranges", lambda s, ids: count("read", ids) or ranges(s, ids))
    monkeypatch.setattr(Encoded, "__init__", lambda e, files, *more: count("decoded", files) or start(e, files, *more))
    return counted


@pytest.mark.parametrize("cache", WHERE)
@pytest.mark.parametrize("image", ["train", "decode"])
def test_each_image_is_read_and_decoded_once(tmp_path, device, counts, image, cache):
    options = {
        "image": image,
        "batch_size": 4,
        "shuffle": True,
        "threads": 4,
        **({"size": 8} if image == "train" else {}),
    }
    with bf.stream(folder(tmp_path, 10), device, cache=cache, **options) as stream:
        got = epochs(stream, 1)
        assert Counter(counts)["decoded"] == 10
        counts.clear()
        got += epochs(stream, 2)
        assert not counts
    assert got == epochs(bf.stream(tmp_path, device, **options))


@pytest.mark.parametrize("cache", WHERE)
@pytest.mark.parametrize("megabytes, kept", [(0, 0), (1, 8)])
def test_the_budget_holds_and_the_rest_is_decoded_again(tmp_path, device, counts, cache, megabytes, kept):
    folder(tmp_path, 12, changed={i: encoded(picture(i, 200, 200)) for i in range(12)})
    options = {"image": "train", "size": 8, "batch_size": 5, "shuffle": True, "prefetch": 0}
    got = epochs(bf.stream(tmp_path, device, cache=cache, cache_mb=megabytes, **options))
    assert Counter(counts)["decoded"] == 3 * 12 - 2 * kept and got == epochs(bf.stream(tmp_path, device, **options))


@pytest.mark.parametrize("cache", WHERE)
@pytest.mark.parametrize("megabytes", [None, 1])
@pytest.mark.parametrize("last_batch", ["partial", "pad"])
def test_parsed_fields_of_every_kind(tmp_path, device, cache, megabytes, last_batch):
    def record(i):
        words = np.array([b"w%d" % i] * (i % 3), object)
        return encode(
            np.full(3, i, np.uint8), np.arange(i), np.arange(i % 4), np.array(bytes([i]) * 90_000, object), words
        )

    var = declare(
        'name: "x" dtype: UINT8 dims: 3',
        'name: "ragged" dtype: INT64 dims: -1',
        'name: "rows" dtype: INT64 lod_level: 1',
        'name: "text" dtype: STRING',
        'name: "words" dtype: STRING dims: -1',
    )
    path, fields = write(tmp_path / "db", list(map(record, range(17)))), "x ragged rows text words"
    source = reading(
        path, op("Cast", "x", "x", to="float"), fields=fields, var=var, batch_size=5, shuffle=1, last_batch=last_batch
    )
    assert epochs(bf.stream(source, device, cache=cache, cache_mb=megabytes)) == epochs(bf.stream(source, device))


def test_changing_a_batch_does_not_reach_the_cache(tmp_path):
    stream = bf.stream(folder(tmp_path, 4), image="decode", cache=1, prefetch=0)
    want = epochs(bf.stream(tmp_path, image="decode"), 1)
    for _ in range(2):
        for batch in stream:
            batch["image"].data[:], batch["label"][:] = 0, 9
    assert epochs(stream, 1) == want


def test_a_queue_has_nothing_to_cache():
    with pytest.raises(bf.NetError, match="nothing to cache"):
        bf.Workspace().run(net(op("CreateBlobsQueue", "", "queue"), op("CreateReader", "queue", "reader", cache=1)))
