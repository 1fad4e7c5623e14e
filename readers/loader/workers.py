"""A reader's threads."""

from collections.abc import Callable
from typing import TypeVar

from blobflow.runtime.threads.pool import ThreadPool, work_through
from blobflow.runtime.transforms.sample_context import default_threads as default_threads

T = TypeVar("T")


class Workers(ThreadPool):
    def __init__(self, threads: int) -> None:
        super().__init__(threads, "blobflow-reader")


def shared(workers: Workers | None, job: Callable[[T], None], parts: list[T], helpers: int) -> None:
    """Does every part: in order and on this thread, unless there are workers and `helpers`."""
    if workers and helpers:
        workers.share(job, parts, helpers)
    else:
        work_through(job, parts)
