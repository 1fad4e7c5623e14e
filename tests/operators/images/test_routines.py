"""Per-sample operators after a Read run in the reader, in one pass, and change no bit of a result."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blobflow as bf
from blobflow.operators.images.codecs import codec_kernels
from blobflow.readers.formats.caffe2.tensor_protos import encode
from support.databases import declare, drain, labels, reading, write
from support.images import decoded, encoded, levels, picture
from support.nets import host, net, op

DECODE = op("DecodeImage", "x", "x")
TRAIN = [
    DECODE,
    op("RandomResizedCrop", "x", "x", size=16),
    op("CoinFlip", "", "coin"),
    op("CropMirrorNormalize", "x coin", "x", mean=128, std=64),
]
STEPS = [
    [op("Resize", "x", "x", size=[21, 30])],
    [op("Resize", "x", "x", shorter=33, interp_type="area")],
    [op("RandomResizedCrop", "x", "x", size=[25, 19])],
    [op("CoinFlip", "", "h"), op("CoinFlip", "label", "v"), op("Flip", "x h v", "x")],
    [op("CropMirrorNormalize", "x", "x", crop=[17, 18], crop_pos_x=0.2, mirror=1, std=[2, 3, 4])],
    [op("CropMirrorNormalize", "x one", "x", crop=50, out_of_bounds_policy="pad", dtype="uint8", output_layout="HWC")],
]


def record(data, label):
    return encode(np.array(data, object), np.array(label, np.int32))


def database(path, count, changed=None, **options):
    return write(path / "db", [record((changed or {}).get(i, encoded(picture(i), **options)), i) for i in range(count)])


def by_label(batches, name="x"):
    return {
        label: image.tobytes()
        for batch in batches
        for label, image in zip(host(batch["label"]).tolist(), host(batch[name]), strict=True)
    }


@pytest.fixture
def decodes(monkeypatch):
    """The files that the host has decoded."""
    files, decode = [], codec_kernels.decode
    monkeypatch.setattr(codec_kernels, "decode", lambda data, *more: (files.append(data), decode(data, *more)))
    return files


@settings(max_examples=40)
@given(steps=st.lists(st.sampled_from(STEPS), max_size=4), batch_size=st.sampled_from([0, 3]), raw=st.booleans())
def test_any_chain_gives_the_interpreters_bits(tmp_path_factory, device, steps, batch_size, raw):
    folder, results = tmp_path_factory.mktemp("routine"), []
    path = (
        write(folder / "db", [encode(picture(i, 41, 47), np.int32(i)) for i in range(5)])
        if raw
        else database(folder, 5)
    )
    ops = [DECODE] * (not raw) + [each for step in steps for each in step]
    source = reading(path, *ops, batch_size=batch_size, shuffle=1, epochs=2)
    for optimize in (False, True):
        with bf.Workspace(device, optimize=optimize) as ws:
            ws.feed("one", np.int32(1))
            runs = [list(batch.values()) for batch in bf.stream(source, workspace=ws, fields=["x"])]
            results.append(
                [(type(x), [(s.shape, host(s).tobytes()) for s in (host(x) if batch_size else [x])]) for (x,) in runs]
            )
    assert results[0] == results[1] and len(results[0]) == (4 if batch_size else 10)


@pytest.mark.parametrize(
    "options", [{"subsampling": 0}, {"subsampling": 2}, {"restart_marker_blocks": 3}, {"progressive": True}]
)
def test_a_jpeg_decoded_only_as_far_as_its_crop_has_the_same_pixels(tmp_path, options, capfd):
    path, whole = database(tmp_path, 40, **options), [decoded(encoded(picture(i), **options)) for i in range(40)]
    for height in (1, 12, 16, 29):
        crop = op("CropMirrorNormalize", "x", "x", crop=[height, 40], crop_pos_x=0, crop_pos_y=0, output_layout="")
        (batch,) = bf.stream(reading(path, DECODE, crop))
        assert np.array_equal(batch["x"], [image[:height, :40] for image in whole])
    assert capfd.readouterr().err == ""


def test_the_chain_is_one_launch_and_nothing_comes_back(tmp_path, simulated, cuda_as_plain_cpp):
    if not simulated.runs_cuda:
        pytest.skip("needs a C++ compiler")
    assert len(list(bf.stream(reading(database(tmp_path, 9), *TRAIN, batch_size=5, prefetch=0), "gpu"))) == 2
    assert cuda_as_plain_cpp == ["warp_uint8_float32"] * 2 and simulated.downloads == 0


def test_two_branches_share_one_decoding(tmp_path, decodes):
    crops = [
        op("RandomResizedCrop", "x", name, size=8, **more)
        for name, more in zip("abcd", [{}, {}, {"seed": 1}, {"seed": 1}], strict=True)
    ]
    (batch,) = bf.stream(reading(database(tmp_path, 6), DECODE, *crops, outputs="a b c d", prefetch=0))
    assert len(decodes) == 6 and not np.array_equal(batch["a"], batch["b"]) and np.array_equal(batch["c"], batch["d"])


def test_crops_follow_from_the_seed_the_epoch_and_the_record_alone(tmp_path, device):
    path = database(tmp_path, 20)

    def epochs(**arguments):
        stream = bf.stream(reading(path, *TRAIN, **arguments), device)
        return by_label(stream), by_label(stream)

    first, second = epochs(batch_size=20, threads=1)
    assert epochs(batch_size=3, threads=4, shuffle=1, last_batch="pad") == epochs(prefetch=0) == (first, second)
    assert epochs(num_shards=2, shard_id=1)[1].items() <= second.items()
    for other in (second, epochs(seed=1)[0]):
        assert not first.items() & other.items()


def test_both_devices_draw_the_same_crops(tmp_path, device):
    source = reading(database(tmp_path, 20), *TRAIN, shuffle=1)
    ((on_cpu,), (there,)) = bf.stream(source, "cpu"), bf.stream(source, device)
    assert levels(host(there["x"]) * 64, on_cpu["x"] * 64) <= 2


def test_sources_survive_and_the_encoded_field_can_be_kept(tmp_path, device):
    ops = [
        op("PeekImageShape", "file", "shape"),
        op("DecodeImage", "file", "x"),
        *TRAIN[1:],
        op("SourceInfo", "x", "source"),
    ]
    (batch,) = bf.stream(reading(database(tmp_path, 2), *ops, fields="file label", outputs="file shape source"), device)
    assert batch["source"][1].endswith(b"db at key 00000001") and batch["file"][1] == encoded(picture(1))
    assert tuple(batch["shape"][1]) == picture(1).shape


def test_a_decoder_on_the_gpu_is_staged_into_a_reader_on_the_host(tmp_path, device):
    source = reading(database(tmp_path, 5, {2: b"junk"}), *TRAIN, op("Relu", "x", "x"), on_error="skip")
    want = next(iter(bf.stream(source)))
    for each in source.op[3:]:
        each.device_option.device_type = int(device == "gpu")
    (batch,) = bf.stream(source)
    assert batch["label"].tolist() == [0, 1, 3, 4] and levels(host(batch["x"]) * 64, want["x"] * 64) <= 2


# The first is caught by its header, and the second only by the decoder.
BAD = {7: encoded(picture(7))[:-99], 9: encoded(picture(9)).replace(b"\xff\xdb", b"\xff\xfe")}


@pytest.mark.parametrize("optimize", [True, False], ids=["program", "interpreter"])
@pytest.mark.parametrize("bad", BAD)
def test_a_bad_image_is_named_after_the_good_batches(tmp_path, device, bad, optimize):
    source, seen = reading(database(tmp_path, 12, {bad: BAD[bad]}), *TRAIN, batch_size=3), []
    with pytest.raises(bf.DataError, match=f"db at key 0000000{bad}: the JPEG is cut short"):
        seen.extend(bf.stream(source, workspace=bf.Workspace(device, optimize=optimize)))
    assert labels(seen) == list(range(bad // 3 * 3))


@pytest.mark.parametrize("cache", [0, 1])
@pytest.mark.parametrize("batch_size", [1, 5])
def test_skipping_loses_only_the_bad_records(tmp_path_factory, device, batch_size, cache):
    sound, damaged = (
        bf.stream(
            reading(database(tmp_path_factory.mktemp("skip"), 12, changed), *TRAIN),
            device,
            batch_size=batch_size,
            on_error="skip",
            shuffle=True,
            cache=cache,
        )
        for changed in (None, BAD)
    )
    for _ in range(2):
        batches = list(damaged)
        assert by_label(batches) == {i: image for i, image in by_label(sound).items() if i not in BAD}
        assert len(batches) == len(damaged) and {batch["x"].shape[1:] for batch in batches} == {(3, 16, 16)}
    assert sorted(int(source[-2:]) for source in damaged.skipped) == [7, 9]


def test_a_queue_skips_and_draws_anew_for_each_record(device):
    with bf.Workspace(device) as ws:
        opening = [
            op("CreateBlobsQueue", "", "queue", capacity=9, num_blobs=1),
            op("CreateBlobsQueueDB", "queue", "db"),
        ]
        fields = declare('name: "x" dtype: STRING', 'name: "label" dtype: INT32')
        ws.run(net(*opening, op("CreateReader", "db", "reader", batch_size=3, on_error="skip"), var=fields))
        ws.queue("queue").put([record(BAD[7] if i == 1 else encoded(picture(0)), i) for i in range(6)])
        ws.queue("queue").close()
        images = by_label(drain(ws, net(op("Read", "reader", "x label"), *TRAIN), "x", "label"))
    assert list(images) == [0, 2, 3, 4, 5] and len(set(images.values())) == 5


def test_read_ahead_follows_another_net(tmp_path, device):
    with bf.Workspace(device) as ws:
        ws.run(
            net(op("CreateDB", "", "db", db=database(tmp_path, 6)), op("CreateReader", "db", "reader", batch_size=1))
        )
        for i, size in enumerate([4, 4, 5, 0, 5, 5]):
            ops = [DECODE, op("Resize", "x", "x", size=size)] if size else []
            got = ws.run(net(op("Read", "reader", "x label"), *ops), fetch=["x", "label"])
            assert got["label"] == [i] and got["x"].shape == ((1, size, size, 3) if size else (1,))
