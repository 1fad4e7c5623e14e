"""S2 and S3 at other transfer sizes, depths and thread counts, each as a ratio to the defaults."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from unittest import mock

from blobflow.readers.loader import prefetch
from blobflow.readers.loader.collate import GpuCollator
from blobflow.tools.bench.gpu_access import require_gpu
from blobflow.tools.bench.harness import Figure, Settings, against, attempt
from blobflow.tools.bench.loading.databases.streaming import GpuCase, s2_case, s3_case, stream_rate

_DEPTHS = (3, 6, 12)  # transfers under way at once. There are never more than threads
_THREADS = (4, 8)
_UNLIMITED_BYTES = 1 << 50


def transfers(settings: Settings) -> Iterator[Figure]:
    """Times every setting in this process, since starting a new one takes longer than a measurement."""
    require_gpu()
    yield from _sweep(s2_case(settings), settings.sized((8, 32, 128), (2,)), settings.seconds / 2)
    yield from _sweep(s3_case(settings), settings.sized((1, 2), (1,)), settings.seconds / 2)


def _sweep(case: GpuCase, batch_counts: Sequence[int], seconds: float) -> Iterator[Figure]:
    def measured(what: str, **keywords: int) -> Figure:
        measure = partial(stream_rate, case.images, "gpu", False, seconds, **keywords)
        return attempt(case.target, what, case.unit, lambda: case.units_per_record * measure())

    def variants() -> Iterator[Figure]:
        for batches, depth in itertools.product(batch_counts, _DEPTHS):
            with _transfers_of(batches, depth):
                figure = measured(f"batches a transfer: {batches}, depth: {depth}")
            yield figure
        for threads in _THREADS:
            yield measured(f"threads={threads}", threads=threads)
        yield measured("the defaults again, to show the noise")

    yield (defaults := measured("the defaults"))
    for figure in variants():
        yield from (figure, against(figure, [defaults], None, "  against the defaults"))


@contextlib.contextmanager
def _transfers_of(batches: int, depth: int) -> Iterator[None]:
    """Lifts the reader's limits in bytes, so that its limits in batches and in transfers decide."""
    limits = GpuCollator.limits(require_gpu())._replace(transfer_bytes=_UNLIMITED_BYTES, budget_bytes=_UNLIMITED_BYTES)
    with (
        mock.patch.object(GpuCollator, "limits", return_value=limits),
        mock.patch.multiple(prefetch, MOST_BATCHES_PER_TRANSFER=batches, _MOST_TRANSFERS=depth),
    ):
        yield
