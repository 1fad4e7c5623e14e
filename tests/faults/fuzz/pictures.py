"""The target for images' headers, and for the checks of a file that are made before it is decoded."""

import contextlib
import functools
import io
import os
import tempfile
import zlib

from PIL import Image

from blobflow.operators.images.codecs import headers
from blobflow.operators.images.codecs.codec_kernels import decode
from blobflow.operators.images.codecs.png import png_chunks
from support.images import picture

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
        decode(data, header, "rgb", GUARDED.empty((*header.size, 3), "u1"), rng.choice([header.size[0], 1]))
    assert not (refused and data == whole)
