"""DecodeImage and PeekImageShape, on ordinary, odd and bad files."""

import io
import struct
import zlib

import numpy as np
import pytest
import simplejpeg
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import blobflow as bf
from blobflow.operators.images.codecs.headers import jpeg_segments
from support.images import CONFORMANCE, decoded, decoder_levels, encoded, levels, picture, run
from support.nets import net, op

DECODE, PEEK = op("DecodeImage", "files", "x"), op("PeekImageShape", "files", "shape")
JPEG, PNG = encoded(picture(0)), encoded(picture(0), "PNG")


def test_the_recorded_files_decode_as_in_dali(device, capfd):
    expected = np.load(CONFORMANCE / "expected.npz")
    files = [(CONFORMANCE / "root" / name).read_bytes() for name in expected["source_info"]]
    images, shapes = run(device, [DECODE, PEEK], "x", "shape", files=files)
    assert np.array_equal(shapes, expected["shape"])
    assert max(levels(image, expected[f"rgb/{i}"]) for i, image in enumerate(images)) <= decoder_levels(device)
    assert capfd.readouterr().err == ""


def test_the_turn_can_be_left_out(device):
    data = (CONFORMANCE / "root" / "Bee" / "exif_6.jpg").read_bytes()
    ops = [
        op("DecodeImage", "files", "x", adjust_orientation=0),
        op("PeekImageShape", "files", "shape", adjust_orientation=0),
    ]
    image, shape = run(device, ops, "x", "shape", files=data)
    assert levels(image, decoded(data)) <= decoder_levels(device) and tuple(shape) == image.shape


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_exif_turn(format, device):
    files = []
    for orientation in range(10):  # 0 and 9 mean nothing
        exif = Image.Exif()
        exif[274] = orientation if format != "TIFF" else min(max(orientation, 1), 8)
        files.append(encoded(picture(1), format, exif=exif))
    images, shapes = run(device, [DECODE, PEEK], "x", "shape", files=files)
    for data, image, shape in zip(files, images, shapes, strict=True):
        assert levels(image, np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))) <= decoder_levels(
            device
        )
        assert image.shape == tuple(shape)


@pytest.mark.parametrize(
    "format, options",
    [("BMP", {}), ("GIF", {}), ("PPM", {}), ("JPEG2000", {}), ("WEBP", {}), ("WEBP", {"lossless": True})],
)
def test_the_other_formats(format, options, capfd):
    data = encoded(picture(2), format, **options)
    (image,), (shape,) = run("cpu", [DECODE, PEEK], "x", "shape", files=[data])
    assert np.array_equal(image, decoded(data)) and tuple(shape) == image.shape and capfd.readouterr().err == ""


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize("color", ["rgb", "bgr", "gray"])
def test_colors(color, subsampling, device):
    files = [encoded(picture(i), subsampling=subsampling, quality=90) for i in range(12)] + [PNG]
    images = run(device, [op("DecodeImage", "files", "x", color=color)], "x", files=files)
    for data, image in zip(files, images, strict=True):
        opened = Image.open(io.BytesIO(data))
        if color == "gray":
            opened.draft("L", opened.size)  # a JPEG's own luminance
            assert levels(image, np.asarray(opened.convert("L"))[..., None]) <= max(1, decoder_levels(device))
        else:
            assert levels(image, np.asarray(opened)[..., :: 1 if color == "rgb" else -1]) <= decoder_levels(device)


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


ROWS = zlib.compress(b"\0\1\2" * 2)


def png(pixels=ROWS, kind=(8, 0, 0, 0, 0), size=(2, 2), before=b""):
    """`kind` is the depth, the colour type, and the methods of compression, filtering and interlace."""
    head = chunk(b"IHDR", struct.pack(">II5B", *size, *kind))
    return PNG[:8] + head + before + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


ODD = {
    "a PNG with rows to spare": (png(zlib.compress(b"\0\1\2" * 9)), png()),
    "a PNG with bytes after its pixels": (png(ROWS + b"junk"), png()),
    "a grey PNG with a palette": (png(before=chunk(b"PLTE", b"ab")), png()),
    "an interlaced PNG": (png(zlib.compress(b"\0\1\0\2\0\1\2"), (8, 0, 0, 0, 1)), png()),
    "a PNG of several chunks": (encoded(picture(0, 700, 600), "PNG", compress_level=0),) * 2,
    "bytes before the end marker": (JPEG[:-2] + b"stray bytes" * 3 + JPEG[-2:], JPEG),
    "bytes between segments": (JPEG[:20] + b"ab" + JPEG[20:], JPEG),
    "stray bytes in both places": (JPEG[:20] + b"ab" + JPEG[20:-2] + b"stray bytes" * 3 + JPEG[-2:], JPEG),
    "a piece of a colour profile": (JPEG[:20] + b"\xff\xe2\x00\x11ICC_PROFILE\0\x05\x02x" + JPEG[20:], JPEG),
    "stored as RGB": (encoded(picture(0), keep_rgb=True),) * 2,
    "sampled 4:1:1": (simplejpeg.encode_jpeg(picture(0), colorsubsampling="411"),) * 2,
    "bytes after the end": (JPEG + bytes(999), JPEG),
    "damaged EXIF": (JPEG[:2] + b"\xff\xe1\x00\x10Exif\0\0II*\0\xff\xff\xff\x7f" + JPEG[2:], JPEG),
    "a bad colour profile": (PNG[:33] + chunk(b"iCCP", b"x\0\0" + zlib.compress(b"junk")) + PNG[33:], PNG),
}


@pytest.mark.parametrize("data, sound", ODD.values(), ids=list(ODD))
def test_an_odd_file_decodes_in_silence(data, sound, device, capfd):
    (image,) = run(device, [DECODE], "x", files=[data])
    assert levels(image, decoded(sound)) <= decoder_levels(device) and capfd.readouterr().err == ""


def claiming(height, width):
    at = JPEG.index(b"\xff\xc0") + 5
    return JPEG[:at] + struct.pack(">HH", height, width) + JPEG[at + 4 :]


PROGRESSIVE = encoded(picture(0), progressive=True)
LAST_SCAN = PROGRESSIVE.rindex(b"\xff\xda")
WITH_THUMBNAIL = JPEG[:2] + b"\xff\xe2" + struct.pack(">H", len(JPEG) + 2) + JPEG + JPEG[2:]
BAD = {
    "empty": (b"", "0 bytes"),
    "text": (b"<html>404</html>", "not an image.*<html>"),
    "cut JPEG": (JPEG[:-200], "JPEG is cut short"),
    "cut JPEG with a whole thumbnail": (WITH_THUMBNAIL[:-200], "JPEG is cut short"),
    "cut JPEG header": (JPEG[:100], "JPEG is cut short"),
    "JPEG without tables": (JPEG.replace(b"\xff\xdb", b"\xff\xfe"), "cannot be decoded"),
    "a warning, and then a failure": (
        PROGRESSIVE[:LAST_SCAN] + b"stray bytes" * 3 + b"\xff\xc2" + PROGRESSIVE[LAST_SCAN + 2 :],
        "damaged",
    ),
    "huge JPEG": (claiming(60000, 60000), "60000 x 60000 pixels, and the limit is 134,217,728"),
    "hollow JPEG": (claiming(9000, 9000), "cannot hold 9000 x 9000"),
    "flat JPEG": (claiming(0, 9), "claims 9 x 0"),
    "cut PNG": (PNG[:-99], "PNG is cut short"),
    "flipped bit in a PNG": (PNG[:99] + bytes([PNG[99] ^ 1]) + PNG[100:], "checksum"),
    "bad deflate in a PNG": (png(ROWS[:2] + b"\xff" + ROWS[3:]), "cannot be decompressed"),
    "wrong sum of a PNG's pixels": (png(ROWS[:-1] + b"?"), "cannot be decompressed"),
    "a PNG that lacks a row": (png(size=(2, 3)), "take 9 bytes, and it holds 6"),
    "a PNG's unknown filter": (png(zlib.compress(b"\0\1\2\5\1\2")), "unknown filter"),
    "a PNG of no known kind": (png(kind=(3, 0, 0, 0, 0)), "no known kind"),
    "a PNG without its palette": (png(kind=(8, 3, 0, 0, 0)), "one palette"),
    "a long PNG": (png(bytes(200), size=(10**6 + 1, 1)), "a side has at most"),
    "huge PNG": (PNG[:8] + chunk(b"IHDR", struct.pack(">II", 10**5, 10**5) + PNG[24:29]) + PNG[33:], "the limit"),
    "hollow PNG": (PNG[:8] + chunk(b"IHDR", struct.pack(">II", 11500, 11500) + PNG[24:29]) + PNG[33:], "cannot hold"),
    "huge PNM": (b"P6 99999 99999 255 ", "the limit"),
    "cut BMP": (encoded(picture(0), "BMP")[:999], "BMP is cut short"),
    "cut TIFF": (encoded(picture(0), "TIFF")[:999], "TIFF is cut short"),
    "cut WebP": (encoded(picture(0), "WEBP")[:99], "WebP is cut short"),
}


@pytest.mark.parametrize("data, cause", BAD.values(), ids=list(BAD))
def test_a_bad_file_is_named_with_its_cause(data, cause, device, capfd):
    with pytest.raises(bf.DataError, match=f"sample 1: .*{cause}"):
        run(device, [DECODE], "x", files=[JPEG, data, JPEG])
    assert capfd.readouterr().err == ""


def test_the_pixel_limit_can_be_set_and_does_not_hinder_a_peek():
    with pytest.raises(bf.DataError, match="the limit is 99"):
        run("cpu", [op("DecodeImage", "files", "x", max_pixels=99)], "x", files=[JPEG])
    assert run("cpu", [PEEK], "shape", files=[BAD["huge PNM"][0]]).tolist() == [[99999, 99999, 3]]


@given(
    st.sampled_from(["JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM"]), st.integers(0, 700), st.binary(max_size=4)
)
def test_any_damage_gives_an_image_or_an_error(format, at, junk):
    data = encoded(picture(3, 9, 11), format)
    data = data[: at % len(data)] + junk + data[at % len(data) + 2 :]
    try:
        (image,), (shape,) = run("cpu", [DECODE, PEEK], "x", "shape", files=[data])
    except bf.DataError as error:
        assert "sample 0: " in str(error)
    else:
        assert image.shape == tuple(shape)


def test_a_file_may_be_one_string_or_a_row_of_bytes(device):
    want, row = decoded(PNG), np.frombuffer(PNG, np.uint8)
    assert np.array_equal(run(device, [DECODE], "x", files=PNG), want)
    assert np.array_equal(run(device, [DECODE], "x", files=row), want)
    for batch in ([row, np.append(row, row[:5])], np.stack([row, row]), np.array([[PNG], [PNG]], object)):
        assert np.array_equal(list(run(device, [DECODE], "x", files=batch)), [want, want])
    with pytest.raises(bf.ShapeError, match="stored raw need no decoding"):
        run(device, [DECODE], "x", files=want)


def test_the_decoder_is_mixed_and_the_shape_stays_on_the_host(simulated):
    built = net(DECODE, PEEK)
    built.device_option.device_type = 1
    specs = bf.infer(built, {"files": [JPEG, PNG]})
    assert specs["x"] == bf.Spec((2, None, None, 3), np.uint8, layout="HWC", device="gpu:0", ragged=True)
    assert specs["shape"] == bf.Spec((2, 3), np.int64)


def test_a_jpeg_with_a_damaged_header_fares_alike_on_both_devices(device, capfd):
    def outcome(on, data):
        try:
            return run(on, [DECODE], "x", files=[JPEG, data])[1]
        except bf.DataError as error:
            return str(error).splitlines()[0]

    # Markers, lengths and table numbers. A wrong value in a sound table gives noise, on which decoders need not agree.
    for marker, start, end in jpeg_segments(JPEG):
        for at in range(start + 1, end if marker in (0xC0, 0xDA) else start + 5):
            data = JPEG[:at] + bytes([0xFE if at == start + 1 else JPEG[at] ^ 4]) + JPEG[at + 1 :]
            if isinstance(refusal := outcome("cpu", data), str):
                assert outcome(device, data) == refusal
    assert capfd.readouterr().err == ""


def test_a_tiny_jpeg_has_the_hosts_pixels(device):
    rng = np.random.default_rng(0)
    files = [
        encoded(rng.integers(0, 256, (h, w, 3), np.uint8), subsampling=2) for h in (1, 3, 8, 9) for w in (2, 4, 8, 9)
    ]
    for image, data in zip(run(device, [DECODE], "x", files=files), files, strict=True):
        assert levels(image, decoded(data)) <= decoder_levels(device)


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_a_tiffs_alpha_is_dropped_and_not_blended(compression):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 13, 4), np.uint8)
    (image,) = bf.ops.DecodeImage()([encoded(pixels, "TIFF", compression=compression)])
    assert np.array_equal(image, pixels[..., :3])


@pytest.mark.parametrize("white", [15, 255, 1023, 65535])
def test_a_pnm_is_scaled_by_its_own_white(white):
    values = np.array([0, white // 3, white], "u1" if white < 256 else ">u2")
    files = [b"P5 3 1 %d\n%b" % (white, values.tobytes()), b"P2\n# text\n3 1\n%d\n%d %d %d\n" % (white, *values)]
    assert [image[0, :, 0].tolist() for image in bf.ops.DecodeImage()(files)] == [[0, 85, 255]] * 2
