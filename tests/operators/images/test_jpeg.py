"""blobflow's decoder of ordinary JPEGs gives libjpeg-turbo's bits, or leaves the file to it."""

import io

import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageOps

import blobflow as bf
from blobflow.operators.images.codecs.codec_kernels import decode
from blobflow.operators.images.codecs.headers import read_header, stripped_jpeg
from blobflow.operators.images.codecs.jpeg import decoder
from support.images import encoded, picture
from support.nets import host

_GUARD = 256


def photo(seed, height, width, noise=30):
    rng = np.random.default_rng(seed)
    return (picture(seed, height, width) + rng.normal(0, noise, (height, width, 3))).clip(0, 255).astype(np.uint8)


def decoded(data, window=None, is_bgr=False):
    """Returns the window's pixels, or None if the file is declined. Nothing may be written outside the image."""
    header = read_header(data)
    top, left, height, width = window = window or (0, 0, header.height, header.width)
    memory = np.full(header.height * header.width * 3 + 2 * _GUARD, 77, np.uint8)
    image = memory[_GUARD:-_GUARD].reshape(header.height, header.width, 3)
    is_done = decoder.decode_window(data, header, is_bgr, image, window)
    assert (memory[:_GUARD] == 77).all() and (memory[-_GUARD:] == 77).all()
    return image[top : top + height, left : left + width] if is_done else None


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
def test_any_window_has_libjpegs_bits(subsampling):
    rng = np.random.default_rng(0)
    for seed in range(150):
        height, width = rng.integers(1, 90).item(), rng.integers(5, 90).item()
        options = {
            "quality": rng.choice([3, 50, 75, 90, 98, 100]).item(),
            "optimize": bool(seed % 2),
            "restart_marker_blocks": rng.choice([0, 0, 1, 7]).item(),
        }
        data = encoded(photo(seed, height, width, rng.choice([0, 5, 200])), "JPEG", subsampling=subsampling, **options)
        expected = simplejpeg.decode_jpeg(data)
        assert np.array_equal(decoded(data, is_bgr=True), expected[..., ::-1]), (seed, options)
        for _ in range(6):
            top, bottom, left, right = (end for side in (height, width) for end in sorted(rng.integers(side, size=2)))
            window = [int(number) for number in (top, left, bottom + 1 - top, right + 1 - left)]
            assert np.array_equal(decoded(data, window), expected[top : bottom + 1, left : right + 1]), (seed, window)


@pytest.mark.parametrize("options", [{"progressive": True}, {"keep_rgb": True}, {"qtables": [[300] * 64]}])
def test_other_kinds_are_declined(options):
    assert decoded(encoded(photo(0, 20, 20), "JPEG", **options)) is None


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("least_bytes", [0, 1 << 30])
def test_a_window_of_a_turned_photo(orientation, least_bytes, monkeypatch):
    monkeypatch.setattr(decoder, "LEAST_BYTES", least_bytes)
    exif = Image.Exif()
    exif[274] = orientation
    data = encoded(photo(orientation, 90, 130), "JPEG", exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    decode(data, read_header(data), "rgb", image := np.zeros_like(expected), (3, 50, 20, 30))
    assert np.array_equal(image[3:23, 50:80], expected[3:23, 50:80])


@pytest.mark.parametrize("options", [{}, {"optimize": True, "restart_marker_blocks": 3}])
def test_a_damaged_file_is_declined_unless_libjpeg_gives_the_same(options):
    rng, whole = np.random.default_rng(0), encoded(photo(0, 40, 56), "JPEG", quality=90, **options)
    taken = 0
    for _ in range(1500):
        data, at = bytearray(whole), rng.integers(2, len(whole) - 2)
        data[at : at + rng.choice([0, 1, 1, 1, 40])] = rng.choice([b"\xff", b"\xfe", rng.bytes(1), rng.bytes(2)])
        try:
            ours = decoded(bytes(data))
        except bf.DataError:
            continue
        if ours is not None:
            assert np.array_equal(ours, simplejpeg.decode_jpeg(stripped_jpeg(bytes(data)), strict=False))
            taken += 1
    assert 100 < taken < 1400


def test_a_stream_takes_it_for_crops_and_falls_back(monkeypatch, device):
    files = [encoded(photo(i, 120, 150), "JPEG", quality=95, progressive=i == 2) for i in range(4)]
    files[3] = files[3][: len(files[3]) * 2 // 3] + b"\xff\xd9"
    runs, real, results = [], decoder.decode_window, []
    monkeypatch.setattr(decoder, "decode_window", lambda *given: results.append(real(*given)) or results[-1])
    for least in 0, 1 << 30:
        monkeypatch.setattr(decoder, "LEAST_BYTES", least)
        with bf.stream({"image": files}, device, image="train", size=32, epochs=4) as stream:
            runs.append([host(batch["image"]) for batch in stream])
    assert np.array_equal(*runs) and set(results) == {True, False}
