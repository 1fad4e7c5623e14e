"""The hardware JPEG decoder: how nvJPEG is driven, which files it gets, and what happens when it fails."""

import json

import numpy as np
import pytest
import simplejpeg
from PIL import Image

import blobflow as bf
from blobflow.operators.images.gpu import decoder_choice, hardware
from blobflow.operators.images.gpu import nvjpeg as bindings
from blobflow.operators.images.gpu.batches import decoders_for
from blobflow.runtime.devices import get_device
from blobflow.runtime.profile import profiling
from blobflow.tools.run.profile_report import reported
from support.images import decoded, encoded, folder, levels, picture, run
from support.nets import host, op
from support.nvjpeg import ALLOCATOR_FAILURE, ARCH_MISMATCH, BAD_JPEG, EXECUTION_FAILED, INTERNAL_ERROR

DECODE = op("DecodeImage", "files", "x")
FILES = [encoded(picture(i), subsampling=i % 3) for i in range(40)]


def in_hardware(files):
    """Decodes the files, checks their pixels, and says which of them the stubbed hardware took."""
    took = []
    for image, data in zip(run("gpu", [DECODE], "x", files=files), files, strict=True):
        want = bf.ops.DecodeImage()(data)
        took.append(not np.array_equal(image, want))
        assert np.array_equal(image, want ^ took[-1])
    return took


def reasons(files):
    with profiling() as profile:
        in_hardware(files)
    return {reason or decoder: count for (decoder, reason), (count, _) in profile.decoded.items()}


def opened(nvjpeg):
    """Opens the decoder, and forgets the calls that this took."""
    assert not decoders_for(get_device("gpu:0")).hardware.unusable
    for record in (nvjpeg.calls, nvjpeg.batches, nvjpeg.preallocations):
        record.clear()


def test_a_batch_is_one_ordered_submission_of_whole_steps(simulated, nvjpeg):
    opened(nvjpeg)
    assert all(in_hardware(FILES))
    (batch,) = nvjpeg.batches
    assert len(batch) == 42 and sorted(batch[:40]) == sorted(FILES)
    keys = [(FILES.index(data) % 3, -decoded(data).size) for data in batch[:40]]
    assert keys == sorted(keys)
    assert nvjpeg.preallocations == [(42, 128, 128)]
    assert nvjpeg.calls["JpegStreamParseHeader"] == nvjpeg.calls["DecodeBatchedSupported"] == 40


@pytest.mark.parametrize("engines, cores", [(7, 1), (1, 5), (2, 2)])
def test_every_run_is_a_multiple_of_the_cores_and_the_decoders_take_turns(simulated, nvjpeg, engines, cores):
    simulated.memory_bytes, nvjpeg.engines, nvjpeg.cores_per_engine = 48 << 20, engines, cores
    opened(nvjpeg)
    assert all(in_hardware(FILES))
    assert len(nvjpeg.batches) > 2 and {len(batch) % (engines * cores) for batch in nvjpeg.batches} == {0}
    assert len(nvjpeg.preallocations) == 2


def test_the_host_waits_for_a_run_only_before_that_decoders_next(simulated, nvjpeg, monkeypatch):
    simulated.memory_bytes = 48 << 20
    opened(nvjpeg)
    others_busy, submit = [], nvjpeg.DecodeBatched

    def noting(*arguments):
        others_busy.append(sum(getattr(each, "is_busy", 0) for each in nvjpeg.objects.values()))
        return submit(*arguments)

    monkeypatch.setattr(nvjpeg, "DecodeBatched", noting)
    in_hardware(FILES)
    assert len(others_busy) > 2 and others_busy == [0] + [1] * (len(others_busy) - 1)


@pytest.mark.parametrize("color", ["bgr", "gray"])
def test_the_other_colors(simulated, nvjpeg, color):
    images = run("gpu", [op("DecodeImage", "files", "x", color=color)], "x", files=FILES[:5])
    for image, data in zip(images, FILES, strict=False):
        assert np.array_equal(image, simplejpeg.decode_jpeg(data, color.upper()) ^ 1)


def several_scans():
    """A baseline JPEG with a scan for each component. Its blocks are all gray, and so need no entropy coder."""
    data = simplejpeg.encode_jpeg(np.full((8, 8, 3), 128, np.uint8), colorsubsampling="444")
    scans = [(1, 0x00, 0x2B), (2, 0x11, 0x0F), (3, 0x11, 0x0F)]  # the component, its tables, and one empty block
    return (
        data[: data.index(b"\xff\xda")]
        + b"".join(b"\xff\xda\0\x08\x01%c%c\0\x3f\0%c" % scan for scan in scans)
        + b"\xff\xd9"
    )


def test_the_profile_counts_the_files_that_the_host_takes_by_reason(simulated, nvjpeg):
    simulated.memory_bytes, exif = 48 << 20, Image.Exif()
    exif[274], nvjpeg.unsupported = 6, {FILES[0]}
    odd = [
        *[encoded(picture(0), "PNG")] * 2,
        encoded(picture(0), progressive=True),
        encoded(picture(0), exif=exif),
        encoded(picture(0, 300, 300)),
        encoded(picture(0, 4, 40)),
        encoded(picture(0)[..., 0]),
        several_scans(),
    ]
    assert reasons(FILES[:9] + odd) == {
        "hardware": 8,
        "nvJPEG does not take it": 1,
        "not a JPEG": 2,
        "progressive, or otherwise not baseline": 1,
        "rotated or mirrored by its EXIF": 1,
        "too large": 1,
        "too small": 1,
        "not one scan of YCbCr in 4:4:4, 4:2:2 or 4:2:0": 2,
    }
    assert not any(FILES[0] in batch for batch in nvjpeg.batches)


@pytest.mark.parametrize("as_json", [False, True])
def test_the_report_of_a_profile_names_the_reason(simulated, nvjpeg, tmp_path, capsys, as_json):
    with reported(tmp_path / "trace.json", as_json):
        in_hardware([*FILES[:3], encoded(picture(0), "PNG")])
    printed = capsys.readouterr().err
    if as_json:
        rows = json.loads(printed)["image_decoders"]
        assert [(row["decoder"], row["files"], row["reason"]) for row in rows] == [
            ("hardware", 3, ""),
            ("host", 1, "not a JPEG"),
        ]
    else:
        assert [line.split()[:2] for line in printed.splitlines() if "not a JPEG" in line] == [["host", "1"]]


@pytest.mark.parametrize(
    "capability, has_libnvcuvid, statuses, reason",
    [
        (75, True, {"CreateExV2": ARCH_MISMATCH}, "this GPU has no hardware JPEG decoder"),
        (86, False, {"CreateExV2": ARCH_MISMATCH}, "this GPU has no hardware JPEG decoder"),
        (90, False, {"CreateExV2": ARCH_MISMATCH}, "libnvcuvid is missing"),
        (80, False, {"DecodeBatched": INTERNAL_ERROR}, "libnvcuvid is missing"),
        (90, True, {"JpegStateCreate": INTERNAL_ERROR}, "nvjpegJpegStateCreate returned INTERNAL_ERROR"),
        (90, True, {"DecodeBatchedPreAllocate": ALLOCATOR_FAILURE}, "PreAllocate returned ALLOCATOR_FAILURE"),
    ],
)
def test_why_a_decoder_cannot_be_opened(simulated, nvjpeg, monkeypatch, capability, has_libnvcuvid, statuses, reason):
    simulated.compute_capability, nvjpeg.statuses = capability, statuses
    monkeypatch.setattr(bindings, "has_libnvcuvid", lambda: has_libnvcuvid)
    ((given, count),) = reasons(FILES[:5]).items()
    assert reason in given and count == 5 and not nvjpeg.objects


def test_a_missing_nvjpeg_is_named(driver):
    (given,) = reasons(FILES[:2])
    assert "nvJPEG is not installed" in given


@pytest.mark.parametrize(
    "function, status, submissions",
    [
        ("DecodeBatched", EXECUTION_FAILED, 1),
        ("DecodeBatched", ALLOCATOR_FAILURE, 1),
        ("DecodeBatched", INTERNAL_ERROR, 1),
        ("DecodeBatched", BAD_JPEG, 2),  # for the sample too, so no file is to blame
        ("DecodeBatchedInitialize", INTERNAL_ERROR, 0),
        ("DecodeBatchedPreAllocate", ALLOCATOR_FAILURE, 0),
    ],
)
def test_a_failure_of_the_library_is_met_once(driver, nvjpeg, function, status, submissions):
    driver.memory_bytes = 48 << 20
    opened(nvjpeg)
    nvjpeg.statuses[function], waits = status, driver.waits
    ((reason, count),) = reasons(FILES).items()
    assert f"nvJPEG failed: nvjpeg{function} returned" in reason and count == 40
    assert nvjpeg.calls["DecodeBatched"] == submissions and driver.waits - waits < 20 and not nvjpeg.objects
    nvjpeg.calls.clear()
    assert reasons(FILES) == {reason: 40} and not nvjpeg.calls


def test_an_allocation_that_fails_inside_nvjpeg_leaves_the_files_to_the_host(simulated, nvjpeg, monkeypatch, capfd):
    def no_memory(lane, size):
        raise MemoryError

    opened(nvjpeg)
    monkeypatch.setattr(hardware._DecoderLane, "_device_bytes", no_memory)
    assert reasons(FILES) == {"nvJPEG failed: nvjpegDecodeBatchedPreAllocate returned ALLOCATOR_FAILURE": 40}
    assert capfd.readouterr().err == ""


def test_a_file_that_fails_a_run_changes_no_other_files_pixels(simulated, nvjpeg):
    nvjpeg.bad = {FILES[11]}
    assert in_hardware(FILES) == [i != 11 for i in range(40)]
    assert all(in_hardware(FILES[:11]))


@pytest.mark.parametrize(
    "capability, decoder_cores, cores, ranks, share",
    [(90, 7, 16, 1, 0.28), (80, 5, 16, 1, 0.46), (90, 7, 16, 2, 0.11), (90, 7, 16, 4, 0), (90, 1, 16, 1, 0.73)],
)
def test_the_hosts_share_follows_the_gpu_and_the_ranks_cores(
    simulated, monkeypatch, capability, decoder_cores, cores, ranks, share
):
    monkeypatch.setattr(decoder_choice, "default_threads", lambda processes: cores // processes)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    simulated.compute_capability = capability
    assert round(decoder_choice.host_share(simulated, decoder_cores), 2) == share


@pytest.mark.parametrize("image", ["train", "decode"])
def test_pixels_depend_on_neither_the_batch_nor_the_runs(simulated, nvjpeg, monkeypatch, tmp_path, image):
    def on_host(batch):
        return list(map(host, batch)) if image == "decode" else host(batch)

    def images(memory, **options):
        simulated.memory_bytes = memory
        options |= {"size": 12} if image == "train" else {}
        with bf.stream(tmp_path, "gpu", image=image, **options) as stream:
            return [[x.tobytes() for batch in stream for x in on_host(batch["image"])] for _ in range(2)]

    monkeypatch.setattr(decoder_choice, "default_threads", lambda processes: 16)
    folder(tmp_path, 30, changed=dict(enumerate(FILES)))
    with profiling() as profile:
        want = images(1 << 32, batch_size=30)
    assert set(profile.decoded) == {("hardware", ""), ("host", "the host's share")}
    assert images(8 << 20, batch_size=30, threads=4) == want
    assert images(1 << 32, batch_size=7, threads=1) == want
    assert images(8 << 20, batch_size=11, cache="cpu") == want
    assert images(8 << 20, batch_size=11, cache="gpu") == want


def real_hardware():
    found = decoders_for(get_device("gpu:0")).hardware
    if found.unusable and "nvJPEG failed" not in found.unusable:
        pytest.skip(found.unusable)
    assert not found.unusable
    return found


@pytest.mark.gpu
@pytest.mark.parametrize("color", ["rgb", "bgr", "gray"])
def test_real_hardware_takes_ordinary_jpegs(color):
    assert color in real_hardware().colors
    with profiling() as profile:
        images = run("gpu", [op("DecodeImage", "files", "x", color=color)], "x", files=[*FILES, several_scans()])
    for image, data in zip(images, [*FILES, several_scans()], strict=True):
        assert levels(image, simplejpeg.decode_jpeg(data, color.upper())) <= 2
    assert {reason for _, reason in profile.decoded} - {"the host's share"} == {
        "",
        "not one scan of YCbCr in 4:4:4, 4:2:2 or 4:2:0",
    }


@pytest.mark.gpu
def test_real_hardware_gives_the_same_pixels_in_any_batch_and_survives_damage():
    found, rng = real_hardware(), np.random.default_rng(0)
    alone = [run("gpu", [DECODE], "x", files=[data])[0] for data in FILES]
    noise = FILES[0][:-300] + bytes(rng.integers(0, 255, 298, np.uint8)) + b"\xff\xd9"
    together = run("gpu", [DECODE], "x", files=[*FILES, noise, encoded(picture(0, 1500, 2000))])
    assert all(map(np.array_equal, alone, together)) and not found.unusable
