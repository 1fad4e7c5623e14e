"""Passes Python objects between two processes in shared memory. The socket carries only where each message lies.

A segment is an anonymous file, so it takes no room in /dev/shm and ends with the last process that maps it. The sender
owns its segments and reuses them, which spares both sides the page faults of fresh memory.
"""

import io
import itertools
import math
import mmap
import os
import pickle
import socket
import struct
import sys
import tempfile
import weakref
from collections import deque
from typing import Any

import numpy as np

from blobflow.runtime.ir.values import Array
from blobflow.runtime.threads.forks import fork_count

_LEAST_SEGMENT_BYTES = 64 << 20  # of address space: only the pages that are written take memory
_LEAST_BUFFER_BYTES = 16 << 10  # a smaller array is copied, so that keeping a label does not keep its images
_MOST_LOANS = 8  # messages that the receiver may keep in place. Further ones are copied, as each costs a descriptor
_ALIGNMENT = 64
_LENGTH = struct.Struct("q")


def shared_file(size: int) -> int:
    """Returns the descriptor of a new file of zeros that has no name."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("blobflow")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


class _Segment:
    """The sender's side of a segment. `descriptor` is open until the receiver has been sent it."""

    def __init__(self, number: int, size: int) -> None:
        self.number, self.used = number, 0
        self.descriptor: int | None = shared_file(size)
        self.bytes = np.frombuffer(mmap.mmap(self.descriptor, size), np.uint8)
        self.address = self.bytes.ctypes.data

    def reserve(self, size: int) -> int | None:
        """Returns the offset of `size` unused bytes, or None if there is no room."""
        offset = self.used
        if offset + size > len(self.bytes):
            return None
        self.used += size + -size % _ALIGNMENT
        return offset

    def place(self, part: Array) -> int | None:
        """Returns the offset of `part`, which is copied in unless it lies here already. None if there is no room."""
        if 0 <= (inside := part.ctypes.data - self.address) < len(self.bytes):
            return inside
        if (offset := self.reserve(len(part))) is not None:
            self.bytes[offset : offset + len(part)] = part
        return offset


class _Pickler(pickle.Pickler):
    """Pickles a PyTorch tensor as an array of bytes, which protocol 5 leaves out of the pickle."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        is_tv_tensor = isinstance(value, getattr(sys.modules.get("torchvision.tv_tensors"), "TVTensor", ()))
        if is_tv_tensor:
            return _tv_tensor, (value.as_subclass(sys.modules["torch"].Tensor), type(value), value.__dict__)
        if torch is None or type(value) is not torch.Tensor:
            return NotImplemented
        is_plain = value.is_cpu and value.layout == torch.strided and not (value.is_quantized or value.is_nested)
        if not is_plain or value.requires_grad or value.__dict__ or not value.numel():
            return NotImplemented
        if not value.is_contiguous() and value.is_contiguous(memory_format=torch.channels_last):
            return torch.permute, (value.permute(0, 2, 3, 1), (0, 3, 1, 2))
        flat = value.resolve_conj().resolve_neg().contiguous().as_strided((value.numel(),), (1,))
        return _tensor, (pickle.PickleBuffer(flat.view(torch.uint8).numpy()), value.dtype, tuple(value.shape))


def _tensor(data: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    return sys.modules["torch"].frombuffer(data, dtype=dtype).view(shape)


def _tv_tensor(tensor: Any, kind: type, attributes: dict[str, Any]) -> Any:
    result = tensor.as_subclass(kind)
    result.__dict__.update(attributes)
    return result


def pickled(value: Any) -> list[Array]:
    """Returns the parts of a message as arrays of bytes: the pickle, and then the large buffers that it refers to."""
    file, parts = io.BytesIO(), []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes < _LEAST_BUFFER_BYTES:
            return True
        parts.append(np.frombuffer(raw, np.uint8))
        return False

    _Pickler(file, 5, buffer_callback=stays_in_pickle).dump(value)
    return [np.frombuffer(file.getbuffer(), np.uint8), *parts]


def unpickled(parts: list[Array]) -> Any:
    return pickle.loads(parts[0].data, buffers=parts[1:])


class Channel:
    """One end of a connection. One thread may send while another receives; neither may be one that gets signals."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._numbers, self._segment_bytes = itertools.count(), _LEAST_SEGMENT_BYTES
        self._next: _Segment | None = None  # for the next message
        self._sent: dict[int, _Segment] = {}
        self._free: deque[_Segment] = deque()
        self._mapped: dict[int, mmap.mmap] = {}  # the other end's segments
        self._lent: set[int] = set()
        self._released: deque[tuple[int, bool]] = deque()  # a segment of the other end's, and whether it may be reused

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Returns an array that the next message can hold without a copy. It is valid until that is sent."""
        segment, size = self._segment(), math.prod(shape) * dtype.itemsize
        offset = None if dtype.hasobject or size < _LEAST_BUFFER_BYTES else segment.reserve(size)
        return np.empty(shape, dtype) if offset is None else np.ndarray(shape, dtype, segment.bytes, offset)

    def _segment(self) -> _Segment:
        if self._next is None:
            self._next = self._free.pop() if self._free else _Segment(next(self._numbers), self._segment_bytes)
            self._next.used = 0
        return self._next

    def send(self, parts: list[Array]) -> None:
        """Sends what `pickled` returned."""
        segment, dropped = self._segment(), None
        offsets = list(map(segment.place, parts))
        if None in offsets:
            self._segment_bytes = max(self._segment_bytes, 2 * sum(len(part) + _ALIGNMENT for part in parts))
            if segment.descriptor is not None:
                os.close(segment.descriptor)
            dropped, segment = segment.number, _Segment(next(self._numbers), self._segment_bytes)
            offsets = list(map(segment.place, parts))
        self._next, self._sent[segment.number] = None, segment
        released = [self._released.popleft() for _ in range(len(self._released))]
        header = pickle.dumps((segment.number, list(zip(offsets, map(len, parts), strict=True)), released, dropped))
        descriptors, segment.descriptor = [] if segment.descriptor is None else [segment.descriptor], None
        try:
            socket.send_fds(self.connection, [_LENGTH.pack(len(header))], descriptors)
            self.connection.sendall(header)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def receive(self) -> list[Array]:
        """Waits for a message, and returns its parts for `unpickled`. Raises EOFError if the other end has closed."""
        length, descriptors, _, _ = socket.recv_fds(self.connection, _LENGTH.size, 1)
        size = _LENGTH.unpack(length)[0] if length else 0
        header = self.connection.recv(size, socket.MSG_WAITALL) if size else b""
        if not size or len(header) < size:
            raise EOFError
        number, places, released, dropped = pickle.loads(header)
        for ours, is_reusable in released:
            segment = self._sent.pop(ours)
            if is_reusable:
                self._free.append(segment)
        self._mapped.pop(dropped, None)
        for descriptor in descriptors:
            self._mapped[number] = mmap.mmap(descriptor, 0)
            os.close(descriptor)
        whole = np.frombuffer(self._mapped[number], np.uint8)
        parts = [whole[offset : offset + size] for offset, size in places]
        if len(parts) == 1 or len(self._lent) >= _MOST_LOANS:
            parts = [part.copy() for part in parts]
            self._released.append((number, True))
        else:
            self._lent.add(number)
            weakref.finalize(whole, _release, weakref.ref(self), number, fork_count()).atexit = False
        return parts


def _release(reference: "weakref.ref[Channel]", number: int, forks: int) -> None:
    """Ends the loan of a segment. After a fork it is not reused, since the child may still read the message."""
    if channel := reference():
        is_reusable = forks == fork_count()
        if not is_reusable:
            del channel._mapped[number]
        channel._released.append((number, is_reusable))
        channel._lent.discard(number)
