"""Finds out from the call stack what Lightning's Trainer does with a loader, since it does not tell the loader.

Two of its habits would lose or repeat records. Between epochs it saves a loader's state but does not load it. And from
a loader with no length it takes a batch ahead, which a checkpoint would count as trained on.
"""

import inspect
import traceback
from typing import Any

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def _caller(module: str) -> Any:
    """Returns the nearest object of one of Lightning's modules whose method is running, or None."""
    names = [f"{package}.loops.{module}" for package in _PACKAGES]
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((frame.f_locals.get("self") for frame in frames if frame.f_globals.get("__name__") in names), None)


def trainer_epoch() -> int | None:
    """Returns the epoch that the calling Trainer is in, or None if the caller is no Trainer."""
    fit_loop = _caller("fit_loop")
    return None if fit_loop is None else int(fit_loop.epoch_progress.current.processed)


def takes_one_ahead() -> bool:
    """Whether the caller fetches each batch before it trains on the previous one."""
    fetcher = _caller("fetchers")
    return bool(getattr(fetcher, "prefetch_batches", 0)) and fetcher.length is None


def unloaded_state(loader: Any) -> Any:
    """Returns the loader's state from the checkpoint that the calling Trainer resumes, if that has left it unused."""
    fit_loop = _caller("fit_loop")
    if not getattr(fit_loop, "is_resuming", False):
        return None
    stateful = [each for each in fit_loop._combined_loader.flattened if hasattr(each, "load_state_dict")]
    states = zip(stateful, fit_loop._combined_loader_states_to_load, strict=False)
    return next((state for each, state in states if each is loader), None)
