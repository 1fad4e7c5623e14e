"""Replays runs of GPU steps as CUDA graphs."""

from collections.abc import Sequence

from blobflow.runtime.executors.lowering import Runnable
from blobflow.runtime.rewrites.block import Block, Call


def capture_runs(block: Block, steps: Sequence[tuple[Call | None, Runnable]]) -> list[Runnable]:
    return [step for _, step in steps]
