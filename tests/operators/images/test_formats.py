"""Decoding of every mode and option that Pillow writes, of rarer files, and in a program that uses Pillow too."""

import contextlib
import io
import itertools
import re
import struct
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import GifImagePlugin, Image, ImageFile, ImageOps

import blobflow as bf
from blobflow.operators.images.encoded import Encoded
from blobflow.runtime.devices import CPU
from blobflow.runtime.transforms.sample_context import BadRecord
from support.images import decoder_levels, encoded, folder, levels, picture, resized, run
from support.nets import host, net, op

RARE = Path(__file__).parents[2] / "data" / "rare_images"
RGBA = Image.fromarray(np.dstack([picture(0, 18, 21), picture(1, 18, 21)[..., 0]]))
TURNED = Image.Exif()
TURNED[274] = 6


def decode(data, color="rgb", dtype=np.uint8):
    """As DecodeImage does, without the cost of a net for each file."""
    try:
        image = Encoded([data], color, 1 << 20, CPU, dtype=np.dtype(dtype))
        image.decode(0, (pixels := np.empty(image.shapes[0], dtype)).reshape(-1))
    except BadRecord as bad:
        raise bad.error from None
    return pixels


def in_mode(mode):
    if mode.startswith("I;16"):
        values = np.asarray(RGBA.convert("L")).astype(">u2" if mode == "I;16B" else "<u2")
        return Image.fromarray((values * 255 + 99).astype(values.dtype))
    return RGBA.convert(mode) if mode in ("RGBA", "LA") else RGBA.convert("RGB").convert(mode)


def written(image, format, **options):
    file = io.BytesIO()
    image = image.copy()  # `save` leaves its options on the image
    if options.get("save_all"):
        options["append_images"] = [image.rotate(180)]
    image.save(file, format, **options)
    return file.getvalue()


def each(name, *values):
    return [{name: value} for value in values]


ANIMATED, EXIF = {"save_all": True}, {"exif": TURNED}
TIFF_MODES = "1 L LA P PA I I;16 I;16B F RGB RGBA RGBX CMYK YCbCr LAB"
TIFF_COMPRESSIONS = each("compression", "tiff_lzw", "tiff_adobe_deflate", "packbits", "lzma", "zstd")
JPEG_OPTIONS = [*each("subsampling", 0, 1, 2), *each("quality", 5, 100), {"progressive": True}, {"optimize": True}]
# A format, its modes, and the options to try with each of them.
WRITTEN = [
    ("JPEG", "1 L RGB RGBX CMYK YCbCr", [EXIF, *JPEG_OPTIONS, {"restart_marker_blocks": 1}, {"icc_profile": b"x"}]),
    ("JPEG", "RGB", [{"keep_rgb": True}, {"smooth": 50}, {"comment": "text"}, {"qtables": "web_low"}]),
    ("MPO", "L RGB", [ANIMATED]),
    ("PNG", "1 L LA P I;16 I;16B RGB RGBA", [EXIF, ANIMATED, {"optimize": True}, {"compress_level": 0}]),
    ("PNG", "1 L P I;16", [{"transparency": 1}]),
    ("PNG", "P", [*each("bits", 1, 2, 4), {"transparency": bytes(range(99))}]),
    ("PNG", "RGB", [{"transparency": (1, 2, 3)}, {**ANIMATED, "default_image": True}]),
    ("TIFF", TIFF_MODES, [EXIF, ANIMATED, *TIFF_COMPRESSIONS, {"big_tiff": True}, {"tiffinfo": {278: 4}}]),
    ("TIFF", "L LA I I;16 F RGB RGBA CMYK", [{"compression": "tiff_lzw", "tiffinfo": {317: 2}, "strip_size": 200}]),
    ("TIFF", "F", [{"compression": "tiff_adobe_deflate", "tiffinfo": {317: 3}}]),
    ("TIFF", "L LA RGB RGBA CMYK YCbCr", [{"compression": "jpeg"}, {"compression": "jpeg", **EXIF}]),
    ("TIFF", "1", each("compression", "group3", "group4", "tiff_ccitt")),
    ("TIFF", "1 L", [{"tiffinfo": {262: 0}}]),
    ("BMP", "1 L P RGB RGBA", []),
    ("DIB", "1 L P RGB RGBA", []),
    ("WEBP", "L P RGB RGBA", [EXIF, ANIMATED, {"lossless": True, "method": 0}, {"alpha_quality": 9, "exact": True}]),
    (
        "GIF",
        "1 L P RGB RGBA",
        [ANIMATED, {"interlace": False}, {"transparency": 3, "disposal": 2}, {"optimize": False}],
    ),
    ("JPEG2000", "L LA I;16 RGB RGBA CMYK YCbCr", [{"no_jp2": True}, {"irreversible": True}, {"tile_size": (16, 16)}]),
    (
        "JPEG2000",
        "RGB",
        [{"mct": 1}, {"signed": True}, {"quality_layers": [9, 3]}, {"progression": "CPRL", "plt": True}],
    ),
    ("PPM", "1 L I;16 F RGB RGBA", []),
    (
        "AVIF",
        "L RGB RGBA",
        [EXIF, ANIMATED, {"subsampling": "4:4:4", "range": "limited"}, {"alpha_premultiplied": True}],
    ),
    ("QOI", "RGB RGBA", []),
    ("TGA", "1 L LA P RGB RGBA", [{"orientation": 1}, {"id_section": b"text"}]),
    ("TGA", "L LA P RGB RGBA", [{"rle": True}]),
]


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("format, modes, options", WRITTEN, ids=[f"{format} {modes}" for format, modes, _ in WRITTEN])
def test_whatever_pillow_writes(format, modes, options, capfd):
    for mode, option in itertools.product(modes.split(), [{}, *options]):
        data, case = written(in_mode(mode), format, **option), f"{mode} {option}"
        data_for_pillow = data
        if data.startswith(b"MM\0+"):  # a big-endian BigTIFF, whose offsets Pillow 12 writes wrongly
            if Image.__version__.startswith("12."):
                with pytest.raises(bf.DataError, match="does not say where"):
                    decode(data)
                continue
            data_for_pillow = written(in_mode(mode), format)
        if (format, mode) == ("TIFF", "YCbCr") and "compression" not in option:  # which it reads only through libtiff
            data_for_pillow = written(in_mode(mode), format, **option, compression="packbits")
        want = ImageOps.exif_transpose(Image.open(io.BytesIO(data_for_pillow)))
        stored = np.atleast_3d(np.asarray(want).astype(np.float32))
        if mode.startswith("I;16"):  # which `convert` would clip
            want = Image.fromarray(np.rint(stored[..., 0] / 257).astype(np.uint8))
        rgb = np.asarray(want.convert("RGB"))
        rounding = mode == "F" or (format, mode) == ("JPEG", "CMYK")  # Pillow rounds the other way
        assert levels(decode(data), rgb) <= rounding, case
        assert levels(decode(data, "bgr", np.uint16), rgb[..., ::-1] * 257.0) <= 257 * rounding + 128 * ("16" in mode)
        assert levels(decode(data, "rgb", np.float32) * 255, rgb) <= rounding + 0.5 * ("16" in mode) + 1e-4, case
        if format not in ("JPEG", "MPO"):  # a JPEG's gray is its own luminance
            assert levels(decode(data, "gray")[..., 0], np.asarray(Image.fromarray(rgb).convert("L"))) <= 1, case
        unchanged = decode(data, "unchanged", np.float32)
        if option.get("signed"):
            unchanged += 128  # which Pillow adds
        assert np.array_equal(unchanged[..., : 3 if mode == "RGBX" else None], stored), case
    assert capfd.readouterr().err == ""


def ramp(channels):
    """From 0 to 1. Each rare file holds it, scaled to its own range."""
    y, x, channel = np.indices((18, 20, channels))
    return (y * 20 + x + channel * 97) % 360 / 359


@pytest.mark.parametrize(
    "name",
    sorted(path.name for path in RARE.iterdir() if re.match("gray|rgb|cmyk", path.name) and path.name != "gray12.jpg"),
)
def test_a_rare_file(name, capfd):
    data, (model, bits) = (RARE / name).read_bytes(), re.match(r"([a-z]+)(\d+)", name).groups()
    white = 1 if "float" in name else 2 ** int(bits) - 1
    stored = ramp({"gray": 1, "graya": 2, "rgb": 3, "rgba": 4, "cmyk": 4}[model]) * white
    stored = stored if "float" in name else np.rint(stored)
    rgb = stored / white
    rgb = (
        (1 - rgb[..., :3]) * (1 - rgb[..., 3:])
        if model == "cmyk"
        else rgb[..., [0] * 3 if "gray" in model else [0, 1, 2]]
    )
    if re.match(r"rgb1\d.*(jp2|avif)", name):  # Pillow has 8 bits of these
        assert levels(decode(data), rgb * 255) < 1.5
        with pytest.raises(bf.DataError, match=f"the lowest {int(bits) - 8} bits"):
            decode(data, "unchanged", np.uint16)
        return
    assert levels(decode(data), rgb * 255) < 0.501 and levels(decode(data, "rgb", np.uint16), rgb * 65535) < 0.51
    offset = (white + 1) // 2 * ("signed" in name)
    dtype = np.float32 if offset or "float" in name else np.uint16
    assert np.array_equal(decode(data, "unchanged", dtype), (stored - offset).astype(dtype))
    assert capfd.readouterr().err == ""


def test_bands_premultiplied_alpha_and_a_12_bit_jpeg():
    bands = (RARE / "bands16.tif").read_bytes()
    assert np.array_equal(decode(bands, "unchanged", np.uint16), np.rint(ramp(7) * 65535))
    with pytest.raises(bf.DataError, match="7 bands, and does not say which are colours"):
        decode(bands)
    with pytest.raises(bf.DataError, match="20 x 18 pixels of 7 channels, and the limit is 400 of 4"):
        bf.ops.DecodeImage(color="unchanged", max_pixels=400)([bands])
    assert levels(decode((RARE / "premultiplied16.tif").read_bytes()), ramp(3) * 255) < 0.51
    with pytest.raises(bf.DataError, match="12 bits a value"):
        decode((RARE / "gray12.jpg").read_bytes())


def bmp(bits, palette, row):
    """Two rows of two pixels."""
    head = struct.pack("<IiiHH16xII", 40, 2, 2, 1, bits, len(palette), 0) + b"".join(bytes([v] * 4) for v in palette)
    return b"BM" + struct.pack("<III", 22 + len(head), 0, 14 + len(head)) + head + row.ljust(4, b"\0") * 2


@pytest.mark.parametrize(
    "data, gray, stored",
    [
        (bmp(16, [], b"\0\0\xff\x7f"), [0, 255], [0, 255]),
        (bmp(8, [0, 255], b"\1\0"), [255, 0], [1, 0]),
        (bmp(4, range(16), b"\x3f"), [3, 15], [3, 15]),
        (b"P6 2 1 1023\n" + struct.pack(">6H", *[341] * 3, *[1023] * 3), [85, 255], [341, 1023]),
        (b"P3 2 1 15\n5 5 5 # a comment\n15 15 15", [85, 255], [5, 15]),
        (b"P1 2 1\n10", [0, 255], [0, 1]),
    ],
)
def test_small_files_written_by_hand(data, gray, stored):
    assert decode(data)[0].tolist() == [[value] * 3 for value in gray]
    assert decode(data, "unchanged", np.uint16)[0, :, 0].tolist() == stored


@pytest.mark.parametrize(
    "values, color, message",
    [
        (np.uint16([[0, 300]]), "unchanged", 'from 0 to 300, which uint8 cannot hold(?s:.*)dtype="uint16"'),
        (np.float32([[0, 0.5]]), "unchanged", 'dtype="float32"'),
        (np.int32([[-1, 5]]), "unchanged", 'dtype="float32"'),
        (np.float32([[0, 1.5]]), "rgb", 'does not say which is white(?s:.*)color="unchanged" and dtype="float32"'),
        (np.float32([[0, np.nan]]), "rgb", "does not say which is white"),
        (np.int32([[0, 999]]), "rgb", "does not say which is white"),
    ],
)
def test_numbers_are_never_clipped_or_guessed_at(values, color, message):
    data = encoded(values, "TIFF")
    with pytest.raises(bf.DataError, match=message):
        bf.ops.DecodeImage(color=color)([data])
    (stored,) = bf.ops.DecodeImage(color="unchanged", dtype="float32")([data])
    np.testing.assert_array_equal(stored[..., 0], values)


MIXED = [
    written(in_mode(mode), format)
    for mode, format in [("P", "PNG"), ("RGBA", "PNG"), ("I;16", "PNG"), ("L", "JPEG"), ("RGB", "JPEG")]
]


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_unchanged_images_in_a_net(device, dtype):
    ops = [
        op("DecodeImage", "files", "x", color="unchanged", dtype=dtype),
        op("PeekImageShape", "files", "shape", color="unchanged"),
        op("Flip", "x", "flipped", horizontal=1),
    ]
    spec = bf.infer(net(*ops), {"files": MIXED})["x"]
    assert (spec.shape, spec.dtype, spec.ragged) == ((5, None, None, None), dtype, True)
    images, shapes, flipped = run(device, ops, "x", "shape", "flipped", files=MIXED)
    for data, image, shape, mirrored in zip(MIXED, images, shapes, flipped, strict=True):
        assert np.array_equal(image, np.atleast_3d(Image.open(io.BytesIO(data)))) and image.dtype == dtype
        assert tuple(shape) == image.shape and np.array_equal(mirrored, image[:, ::-1])


@pytest.mark.parametrize("cache", [None, 1])
def test_a_stream_of_masks_and_depths(tmp_path, device, cache):
    source = folder(tmp_path, 5, changed=dict(enumerate(MIXED)))
    with bf.stream(source, device, image="decode", color="unchanged", dtype=np.uint16, cache=cache) as stream:
        for (batch,) in (stream, stream):
            for data, image in zip(MIXED, batch["image"], strict=True):
                assert np.array_equal(host(image), np.atleast_3d(Image.open(io.BytesIO(data))))


def test_decoding_and_resizing_in_one_pass(tmp_path, device):
    def result(files, **arguments):
        source = net(
            op(
                "CreateDB",
                "",
                "db",
                db=str(folder(tmp_path / str(len(files)), len(files), changed=dict(enumerate(files)))),
            ),
            op("CreateReader", "db", "reader", batch_size=9),
            op("Read", "reader", "image label"),
            op("DecodeImage", "image", "x", color="unchanged", **arguments),
            op("Resize", "x", "y", size=[9, 7]),
            outputs="y",
        )
        with bf.stream(source, device) as stream:
            return host(next(iter(stream))["y"])

    assert levels(result([MIXED[2]], dtype="float")[0, ..., 0], resized(np.float32(in_mode("I;16")), 9, 7)) < 0.1
    assert levels(result([MIXED[4]] * 3)[2], resized(decode(MIXED[4]), 9, 7)) <= 1 + decoder_levels(device)
    with pytest.raises(bf.DataError, match="it has 4 channels, and the first has 1"):
        result(MIXED[:2])


WHOLE = {
    f"{format} {mode} {options}": written(in_mode(mode).resize((6, 5)), format, **options)
    for format, mode, options in [
        *((format, "RGB", {}) for format in ("PNG", "BMP", "DIB", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "QOI", "TGA")),
        ("JPEG", "CMYK", {}),
        ("PPM", "I;16", {}),
        ("TIFF", "I;16", {}),
        ("TIFF", "P", {"compression": "tiff_lzw"}),
        ("TIFF", "I;16", {"compression": "tiff_adobe_deflate"}),
        ("JPEG2000", "L", {"tile_size": (4, 4), "num_resolutions": 1}),
    ]
}


@pytest.fixture
def lenient_pillow(monkeypatch):
    """The settings of a user's program."""
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 4)
    monkeypatch.setattr(GifImagePlugin, "LOADING_STRATEGY", GifImagePlugin.LoadingStrategy.RGB_ALWAYS)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert not caught and ImageFile.LOAD_TRUNCATED_IMAGES and Image.MAX_IMAGE_PIXELS == 4


@pytest.mark.parametrize("whole", WHOLE.values(), ids=list(WHOLE))
def test_cuts_and_damage_whatever_the_program_has_set(whole, lenient_pillow, capfd):
    want, rng = decode(whole, "unchanged", np.uint16), np.random.default_rng(0)
    assert want.shape[2] == 1 or not whole.startswith(b"GIF")
    for size in sorted({*range(0, len(whole), 1 + len(whole) // 200), *range(len(whole) - 30, len(whole))}):
        try:  # only what follows the pixels may be missing
            assert np.array_equal(decode(whole[:size], "unchanged", np.uint16), want), size
        except bf.DataError as error:
            assert len(str(error)) < 400
    for at in rng.integers(0, len(whole), 100):
        try:
            assert decode(whole[:at] + rng.bytes(1) + whole[at + 1 :]).shape[2] == 3
        except bf.DataError as error:
            assert len(str(error)) < 400
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("mode, compression", [("RGB", "tiff_adobe_deflate"), ("I;16", "tiff_lzw"), ("1", "group4")])
def test_libtiffs_errors_are_raised_and_the_programs_own_still_print(mode, compression, capfd):
    data = written(in_mode(mode), "TIFF", compression=compression)
    data = data[:12] + b"\x02\x02\xff\xff" * 3 + data[24:]
    with pytest.raises(bf.DataError, match="TIFF is cut short or damaged.*: [A-Z]"):
        decode(data)
    assert capfd.readouterr().err == ""
    with contextlib.suppress(OSError):
        Image.open(io.BytesIO(data)).load()
    assert capfd.readouterr().err


def test_a_huge_gif_is_refused_before_anything_is_painted():
    control, frame = b"\x21\xf9\4\x08\0\0\0\0", b"," + struct.pack("<4HB", 0, 0, 65535, 65535, 0)
    with pytest.raises(bf.DataError, match="65535 x 65535 pixels, and the limit"):
        decode(b"GIF89a" + struct.pack("<HH3x", 9, 9) + control + frame + b"\2\0;")


@pytest.mark.parametrize(
    "data", [written(in_mode("RGB"), "EPS"), b"RIFF\0\0\0\0WAVEfmt ", b"BMW and other makes of car"]
)
def test_other_formats_are_not_opened(data):
    with pytest.raises(bf.DataError, match="it is not an image"):
        decode(data)


@pytest.mark.parametrize("image", ["train", "eval", "decode"])
@pytest.mark.parametrize(
    "keyword", ["image", "size", "resize", "color", "dtype", "mean", "std", "image_field", "max_pixels"]
)
def test_a_bad_keyword_is_a_blobflow_error(image, keyword):
    numbers = [-(10**30), 10**400, float("nan"), float("inf"), 1j]
    for value in [[["a"]], [], {"a": 1}, "x", b"x", "\udc80", object(), object, np.ones((2, 2)), [1, None], *numbers]:
        with pytest.raises(bf.Error):
            next(iter(bf.stream({"image": [MIXED[4]]}, **{"image": image, keyword: value})))
