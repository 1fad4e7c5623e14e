"""Unpacks a mapped file that is compressed as a whole, with gzip or zlib."""

import gzip

from isal import igzip, isal_zlib

from blobflow.readers.io.mapping import ArrayFile, unpacked
from blobflow.runtime.ir.values import Array

_INPUT_BYTES = 1 << 17  # given to the decompressor at once


def decompressed(data: Array, is_zlib: bool, name: str, most: int | None) -> tuple[Array, bool]:
    """Returns the decompressed bytes, or about the first `most`, and whether the file is cut short."""
    if is_zlib:
        return unpacked(_ZlibReader(data), name, len(data), most)
    for module in (igzip, gzip):  # the first is three times as fast, but drops what precedes a cut
        with module.open(ArrayFile(data)) as stream:
            contents, cut = unpacked(stream, name, len(data), most)
        if not cut:
            break
    return contents, cut


class _ZlibReader:
    """Reads zlib streams that follow each other, as GzipFile reads gzip members. The library has no such class."""

    def __init__(self, data: Array) -> None:
        self._file = ArrayFile(data)
        self._stream = isal_zlib.decompressobj()

    def read1(self, size: int) -> bytes:
        """Up to `size` bytes, and none at the end. Raises EOFError if the last stream is cut short."""
        while True:
            ended = self._stream.eof
            pending = self._stream.unused_data if ended else self._stream.unconsumed_tail
            packed = pending or self._file.read(_INPUT_BYTES) or b""
            if ended:
                if not packed:
                    return b""
                self._stream = isal_zlib.decompressobj()
            if chunk := self._stream.decompress(packed, size):
                return chunk
            if not packed and not self._stream.eof:
                raise EOFError
