"""What keeps GPU memory safe across streams, written against the few calls that a GPU must provide."""

import copy
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeAlias

from blobflow.proto.errors import DeviceError
from blobflow.runtime.devices.base import Device
from blobflow.runtime.ir.formula import Formula
from blobflow.runtime.ir.values import Array
from blobflow.runtime.threads.forks import new_lock, tell_of_forks

Stream: TypeAlias = int
Event: TypeAlias = Any
# Takes the grid's size, the block's size and the arguments, and queues the kernel on the current stream.
CudaKernel: TypeAlias = Callable[[tuple[int, ...], tuple[int, ...], Sequence[Any]], None]

NO_CHANGE = nullcontext()
LEAST_FOR_NEW_LIBRARIES = 75  # the compute capability that CUDA 13 and cuDNN 9.11 need

# Takes the contiguous input, then the operands and the outputs as matrices; see Formula.
FusedKernel: TypeAlias = Callable[[Array, Sequence[Array], Sequence[Array]], None]


class Uncapturable(Exception):
    """The work involves the host, so a graph cannot repeat it."""


class CapturedGraph(Protocol):
    """It owns all the memory that was allocated during its capture, and every launch overwrites that."""

    nbytes: int

    def launch(self) -> None:
        """Queues it on the compute stream."""


class Written:
    """Work that a stream has queued. Each other stream need wait for it only once."""

    def __init__(self, gpu: "Gpu", stream: Stream) -> None:
        self.stream, self.event = stream, gpu.record(stream)
        self.awaited_by = {stream}


class Loan:
    """Memory that one stream wrote and owns, and that other streams use.

    A borrower must not start before the writing is done. And since the allocator hands a freed block straight
    to later work on the owning stream, that stream must not go on before the borrowers' queued work is done.
    """

    def __init__(self, gpu: "Gpu", memory: Any, written: Written) -> None:
        self._gpu, self._memory, self._written = gpu, memory, written
        self.owner, self._releases_before = written.stream, gpu.releases
        self.borrowers: dict[Stream, object] = {}
        self.on_host: Array | None = None  # the same elements, flat, where the host is likely to look at them

    def on_host_of(self, view: Any) -> Array | None:
        if self.on_host is None or view.dtype != self.on_host.dtype or not view.flags.c_contiguous:
            return None
        first = (view.data.ptr - self._memory.data.ptr) // self.on_host.itemsize
        return self.on_host[first : first + view.size].reshape(view.shape)

    def lend_to(self, stream: Stream, keep_alive: object = None) -> None:
        if stream not in self.borrowers:
            written = self._written
            if stream not in written.awaited_by:
                self._gpu.wait(stream, written.event)
                written.awaited_by.add(stream)
            self.borrowers[stream] = keep_alive

    def __del__(self) -> None:
        gpu = self._gpu
        if not gpu.is_alive():
            return
        others = self.borrowers.keys() - {self.owner}
        if any(map(gpu.is_capturing, others)):
            # An event recorded now would draw the owning stream into the user's graph. A copy keeps the memory.
            gpu.postponed_loans.append(copy.copy(self))
            return
        for stream in others:
            gpu.follow(self.owner, stream)
        del self._memory
        gpu.postponed_loans = []  # each of them is finalized, or postponed again
        if gpu.releases != self._releases_before:  # the memory was still in use when its stream or model was closed
            gpu.free_idle_blocks()


class Gpu(Device):
    """Operators run on `compute_stream`; readers upload on `copy_stream`."""

    compute_stream: Stream
    copy_stream: Stream
    is_alive: Callable[[], bool]  # false once the interpreter is shutting down
    memory_bytes: int
    compute_capability = 0  # such as 90 for Hopper
    runs_cuda = False  # whether it has `cuda_kernel`, and NVIDIA's libraries can reach its memory

    def __init__(self) -> None:
        self._accepted: dict[int, weakref.ref[Loan]] = {}
        self._replicas: dict[int, tuple[weakref.ref[Array], Array]] = {}
        # Held for a capture, and for each call on a library's handle, whose inner streams may be part of a capture.
        self.exclusive = new_lock()
        self._capturing_thread: int | None = None
        self.releases = 0  # counts the calls of `release_memory`
        self.postponed_loans: list[Loan] = []  # dropped while a borrowing stream was being captured
        self.on_release: list[Callable[[], None]] = []  # each drops buffers that are kept between batches
        self.is_inherited = False
        tell_of_forks(self)

    @property
    def budget_bytes(self) -> int:
        """The memory for a reader's batches under way, and again for decoding images. The rest is the model's."""
        return min(1536 << 20, self.memory_bytes // 32)

    def after_fork(self) -> None:
        """CUDA does not survive a fork. All work starts with one of these calls, and the parent's pay for no check."""
        self.is_inherited, self.is_alive = True, lambda: False
        vars(self).update(dict.fromkeys(("using", "record", "wait", "finish"), self.refuse_inherited))

    def refuse_inherited(self, *arguments: object) -> None:
        if self.is_inherited:
            raise DeviceError(
                f"cannot use {self.name}: this process was forked from one that had used it, and CUDA forbids that",
                'start processes with multiprocessing\'s "spawn" method, or use device "cpu" in them',
            )

    @abstractmethod
    def fuse(self, formula: Formula) -> FusedKernel: ...

    @abstractmethod
    def owns(self, value: Any) -> bool: ...

    @abstractmethod
    def using(self, stream: Stream) -> AbstractContextManager[Any]:
        """Makes one of this GPU's own streams the current one."""

    @abstractmethod
    def new_stream(self) -> Stream:
        """A stream for the life of the process. `release_memory` also frees what was allocated on it."""

    @abstractmethod
    def record(self, stream: Stream) -> Event:
        """An event that is done when the work queued on the stream so far is."""

    @abstractmethod
    def wait(self, stream: Stream, event: Event) -> None:
        """Makes the stream's later work wait for the event. The host goes on."""

    @abstractmethod
    def finish(self, event: Event) -> None:
        """Makes the host wait for the event."""

    @abstractmethod
    def callers_stream(self) -> tuple[Stream, object]:
        """The stream that the user's code is on, and an object that keeps it alive."""

    @abstractmethod
    def pinned(self, size: int) -> Array:
        """Host bytes that the GPU can read directly."""

    @abstractmethod
    def start_upload(self, pinned: Array) -> Array:
        """Inside `copying`: queues a copy of a contiguous array, which must not change until the copy is done."""

    @abstractmethod
    def upload_into(self, target: Array, pinned: Array) -> None:
        """Like `start_upload`, but on the current stream, and to the start of an existing array of bytes."""

    @abstractmethod
    def stream_of(self, foreign: Any) -> Stream | None:
        """The current stream of the library that an array is from, if that is a library we know."""

    @abstractmethod
    def imported(self, foreign: Any) -> Array:
        """Inside `computing`: any library's array as one of ours, in the same memory."""

    @abstractmethod
    def copy_into(self, target: Array, source: Array) -> None:
        """Queues a copy to a contiguous array of the same shape and dtype, on the current stream."""

    @abstractmethod
    def graph_of(self, work: Callable[[], None]) -> CapturedGraph:
        """Calls `work` with a stream that records, and a pool of its own. Other threads go on as they were."""

    @abstractmethod
    def under_loan(self, array: Array, loan: Loan) -> Array:
        """The contiguous array's memory again. It and its views keep the loan alive."""

    @abstractmethod
    def loan_of(self, array: Array) -> Loan | None: ...

    @abstractmethod
    def exported(self, array: Array) -> Array:
        """A view whose `__dlpack__` lends the array's loan to the consumer's stream."""

    def cuda_kernel(self, source: str, name: str) -> CudaKernel:
        raise NotImplementedError

    def is_capturing(self, stream: Stream) -> bool:
        """Whether the user is capturing a graph on this stream."""
        return False

    @abstractmethod
    def free_idle_blocks(self, stream: Stream | None = None) -> None:
        """Gives the driver the pool's unused blocks of one of blobflow's streams, or all. A finalizer may call it."""

    def release_memory(self) -> None:
        """Gives unused memory back to the driver, and batches that are still in use once they are dropped.

        A pool otherwise frees blocks only when its own allocation fails, and another library's would fail first.
        """
        if self.is_alive():
            self.releases += 1
            for release in self.on_release:
                release()
            self.postponed_loans = []
            self.free_idle_blocks()

    def copy_all(self, pairs: Sequence[tuple[Array, Array]]) -> None:
        """`copy_into` for each target and source."""
        for target, source in pairs:
            self.copy_into(target, source)

    def peek(self, array: Any) -> Array:
        """Like `download`, but a reader's batch waits only for its upload, and not for the operators queued so far."""
        loan = self.loan_of(array)
        if loan is None or loan.owner != self.copy_stream:
            return self.download(array)
        self.refuse_capture()
        if (known := loan.on_host_of(array)) is not None:
            return known
        with self.copying():
            host: Array = array.get()
        return host

    def capture(self, work: Callable[[], None]) -> CapturedGraph:
        """Records the kernels that `work` starts, and runs none of them. It raises if `work` cannot be recorded."""
        with self.exclusive:
            self._capturing_thread = threading.get_ident()
            try:
                return self.graph_of(work)
            finally:
                self._capturing_thread = None

    def refuse_capture(self) -> None:
        """For a transfer or a wait: it would happen once, now, and not at each launch of the graph."""
        if self._capturing_thread == threading.get_ident():
            raise Uncapturable

    def adopt(self, foreign: Any, wait: bool = True) -> Array:
        """A copy of any library's array on this GPU, after the work queued on that library's current stream.

        The original may then be changed on any stream. Without `wait` the host goes on, and it is as if the copy
        were queued on that current stream.
        """
        theirs = self.stream_of(foreign)
        self.follow(self.compute_stream, theirs or self.callers_stream()[0])
        with self.computing():
            original = self.imported(foreign)
            if loan := self.loan_of(original):
                loan.lend_to(self.compute_stream)
            array: Array = self.xp.empty(original.shape, original.dtype)
            self.copy_into(array, original)
        if wait or theirs is None:
            self.synchronize()
        else:
            self.follow(theirs, self.compute_stream)
        return array

    def follow(self, follower: Stream, leader: Stream) -> None:
        """Makes a stream's later work wait for what another has queued so far."""
        self.wait(follower, self.record(leader))

    def computing(self) -> AbstractContextManager[Any]:
        if self._capturing_thread == threading.get_ident():
            return NO_CHANGE
        # Lent only now, since a net whose operators are all staged never computes.
        for key, reference in list(self._accepted.items()):
            if loan := reference():
                loan.lend_to(self.compute_stream)
            self._accepted.pop(key, None)
        return self.using(self.compute_stream)

    def copying(self) -> AbstractContextManager[Any]:
        return self.using(self.copy_stream)

    def lend(self, array: Array, written: Written) -> Array:
        return self.under_loan(array, Loan(self, array, written))

    def accept(self, array: Array) -> None:
        """Makes an array from the copy stream safe for operators."""
        loan, accepted = self.loan_of(array), self._accepted
        if loan and (key := id(loan)) not in accepted and self.compute_stream not in loan.borrowers:
            accepted[key] = weakref.ref(loan, lambda _: accepted.pop(key, None))

    def hand_out(self, array: Array) -> Array:
        loan = self.loan_of(array)
        # A reader's batch can go straight out, unless operators may still be reading it.
        if loan is None or self.compute_stream in loan.borrowers:
            with self.computing():
                array = array if array.flags.c_contiguous else array.copy()
                array = self.lend(array, Written(self, self.compute_stream))
            loan = self.loan_of(array)
        if loan:  # an empty array has no memory to lend
            loan.lend_to(*self.callers_stream())
        return self.exported(array)

    def replica(self, array: Array) -> Array:
        """Like `upload`, but a read-only array, such as a weight, is copied once for as long as it lives."""
        self.refuse_capture()
        if array.flags.writeable:
            return self.upload(array)
        key, replicas = id(array), self._replicas
        if key not in replicas:
            replicas[key] = weakref.ref(array, lambda _: replicas.pop(key, None)), self.upload(array)
        return replicas[key][1]

    def synchronize(self) -> None:
        self.refuse_capture()
        self.finish(self.record(self.compute_stream))
