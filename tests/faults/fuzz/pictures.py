"""The targets for images' headers, the checks of a file before it is decoded, and the JPEG decoder."""

import contextlib
import ctypes
import functools
import io
import itertools
import os
import tempfile
import zlib

import numpy as np
import simplejpeg
from PIL import Image

from blobflow.operators.images.codecs import headers
from blobflow.operators.images.codecs.codec_kernels import decode
from blobflow.operators.images.codecs.jpeg import decoder
from blobflow.operators.images.codecs.png import png_chunks
from support.images import encoded, picture

from .choices import little, overwrite, spoil_bytes, spoil_list
from .guards import GUARDED, refusal

_MOST_PIXELS = 1 << 16


@functools.cache
def seeds():
    turned = Image.Exif()
    turned[274] = 6
    forms = [
        *(("JPEG", mode, options) for mode in ("RGB", "L", "CMYK") for options in ({}, {"exif": turned})),
        ("JPEG", "RGB", {"progressive": True}),
        *(("PNG", mode, {"exif": turned}) for mode in ("RGB", "P", "LA", "1")),
        *(("WEBP", "RGB", options) for options in ({}, {"lossless": True}, {"exif": turned})),
        *(("TIFF", mode, {}) for mode in ("RGB", "RGBA", "I;16")),
        *(("PPM", mode, {}) for mode in ("RGB", "L", "1")),
        *((format, "RGB", {}) for format in ("BMP", "GIF", "JPEG2000")),
    ]
    files = [io.BytesIO() for _ in forms]
    for file, (format, mode, options) in zip(files, forms, strict=True):
        Image.fromarray(picture(0, 9, 12)).convert(mode).save(file, format, **options)
    return [file.getvalue() for file in files]


def png_chunk(body):
    """Of its type and contents."""
    return little(len(body) - 4, 4)[::-1] + body + zlib.crc32(body).to_bytes(4)


def _spoil_chunk(rng, chunk):
    kind, contents = chunk[4:8], chunk[8:-4]
    if kind == b"IDAT" and rng.one_in(2):
        return png_chunk(kind + zlib.compress(spoil_bytes(rng, zlib.decompress(contents))))
    return png_chunk(kind + spoil_bytes(rng, contents))


def _spoil_head(rng, data):
    size = rng.choice([32, 200, len(data)])
    return rng.choice([overwrite, spoil_bytes])(rng, data[:size]) + data[size:]


@contextlib.contextmanager
def _quiet():
    with tempfile.TemporaryFile() as said, open(os.dup(2)) as usual:
        os.dup2(said.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(usual.fileno(), 2)
            assert not (text := os.pread(said.fileno(), 200, 0)), f"the decoder printed {text}"


def fuzz_image_header(rng, folder):
    whole = rng.choice(seeds())
    if whole.startswith(b"\x89PNG") and not rng.one_in(3):
        chunks = [bytes(chunk) for _, chunk in png_chunks(whole)]
        data = whole[:8] + b"".join(spoil_list(rng, chunks, _spoil_chunk))
    else:
        data = rng.several(_spoil_head, whole)
    with refusal() as refused, _quiet():
        header = headers.read_header(data, _MOST_PIXELS)
        assert 0 < header.height * header.width <= _MOST_PIXELS
        # The decoder reads the size for itself, and is refused if it finds another.
        window = 0, 0, rng.choice([header.size[0], 1]), header.size[1]
        decode(data, header, "rgb", GUARDED.empty((*header.size, 3), "u1"), window)
    assert not (refused and data == whole)


@functools.cache
def _jpegs():
    noise = np.random.default_rng(0).integers(0, 256, (35, 53, 3), np.uint8)
    forms = itertools.product([noise, picture(0, 40, 17)], [0, 1, 2], [20, 100], [0, 2], [False, True])
    return [
        encoded(pixels, "JPEG", subsampling=sampling, quality=quality, restart_marker_blocks=blocks, optimize=optimize)
        for pixels, sampling, quality, blocks, optimize in forms
    ]


def fuzz_jpeg(rng, folder):
    """blobflow's own decoder declines a file, or gives libjpeg-turbo's pixels."""
    whole = rng.choice(_jpegs())
    data = rng.several(rng.choice([_spoil_head, overwrite]), whole)
    with refusal():
        header = headers.read_header(data, _MOST_PIXELS)
        top, left = rng.randrange(header.height), rng.randrange(header.width)
        window = top, left, rng.randint(1, header.height - top), rng.randint(1, header.width - left)
        image, guarded = GUARDED.empty((header.height, header.width, 3), "u1"), GUARDED.holding(data)
        source = (ctypes.c_char * len(data)).from_address(guarded.ctypes.data)
        if decoder.decode_window(source, header, False, image, window):
            part = np.s_[top : top + window[2], left : left + window[3]]
            assert np.array_equal(image[part], simplejpeg.decode_jpeg(headers.stripped_jpeg(data), strict=False)[part])
        else:
            assert data != whole
