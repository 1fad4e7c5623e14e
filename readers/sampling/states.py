"""A reader's saved state: checks that it is for this reader, and finds the position that it stands for here."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from blobflow.proto.errors import DataError
from blobflow.readers.sampling.order import Epochs
from blobflow.readers.sampling.resharding import History, Stint, remainder

STATE_VERSION = 1
_OF_THE_DATA = ("records", "fingerprint", "structure")  # states from release 0.1.0 have no structure
_OF_THE_SHARDS = ("num_shards", "batch_size", "last_batch", "strided")
_OPTIONAL = ("bucket", "max_tokens")  # a reader's identity has these only where they are set
_OF_THE_SHUFFLE = ("shuffle", "block_size", "window_blocks", "span_blocks")
_OF_A_TABLE = "a large table's shuffle follows from buffer_mb and the fields that are read, so keep those as they were"
_OF_AN_OLDER_TABLE = "blobflow 0.1.0 shuffled all rows together. To go on in that order, set buffer_mb above their size"
_RULES = ("partial", "even", "drop", "pad")
_MOST_SHARDS = 1 << 20  # in all the stints of one epoch
_OLDER_LISTING = (
    "blobflow 0.1.0 saved it. If the files are the same, their records now differ: class folders are read to any "
    "depth, with more image types and without system folders, and a tar's links are samples. "
    "Start the epoch again with set_epoch"
)
ONE_STATE_EACH = 'save a state for each shard and keep their number, or use last_batch "even", "pad" or "drop"'


def check_identity(state: Mapping[str, Any], ours: Mapping[str, Any], name: str, keeps_batches: bool) -> None:
    """Raises DataError unless a state has the entries of `ours`, which decide what records a batch number stands for.

    `shard_id` is not among them, so that all shards can resume from one state. A state from another number of shards
    may also have other batches, unless the reader `keeps_batches`: it deals out whole batches and not records.
    """
    for key in _OF_THE_DATA if "structure" in state else _OF_THE_DATA[:-1]:
        if state.get(key) != ours[key]:
            raise DataError(
                f"the state is for another data set: its {key} is {state.get(key)}, and that of {name} is {ours[key]}",
                "" if "structure" in state else _OLDER_LISTING,
            )
    free = {*_OF_THE_DATA, "selection", "lengths"}
    if state.get("num_shards") != ours["num_shards"]:
        free.update(_OF_THE_SHARDS)
        if keeps_batches:
            free.remove("batch_size")
            if "drop" in (state.get("last_batch"), ours["last_batch"]):
                free.remove("last_batch")
    for key in (*_OPTIONAL, *ours):
        if key not in free and state.get(key) != ours.get(key):
            hint = _OF_A_TABLE if "structure" in state else _OF_AN_OLDER_TABLE
            raise DataError(
                f"the state is for another {key}: its {key} is {state.get(key)}, and that of {name} is {ours.get(key)}",
                hint if key in _OF_THE_SHUFFLE and "span_blocks" in {*state, *ours} else "",
            )
    if state.get("selection") != ours["selection"]:
        raise DataError(f"the state is for other indices or weights than those of this reader of {name}")
    if state.get("lengths") != ours.get("lengths"):
        raise DataError(f'the state is for other data: the records of {name} have other lengths of "{ours["bucket"]}"')


def _is_count(number: object) -> bool:
    return type(number) is int and 0 <= number < 1 << 40


@dataclass(frozen=True)
class Position:
    """Where a state says that its reader was. `stint` is how that reader dealt, and its batch in `epoch`."""

    seed: int
    first_epoch: int
    epoch: int
    stint: Stint
    returned: tuple[tuple[int, int], ...]  # the epoch and batch of each batch that was put back
    history: History | None
    batches: Any  # that shard's count in a whole epoch
    resumed_batches: Any  # and in the epoch of `history`

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> Self:
        try:
            seed, first_epoch = state["seed"], state["first_epoch"]
            places = [(epoch, batch) for epoch, batch in [(state["epoch"], state["batch"]), *state["returned"]]]
            saved = state.get("resharded") or {"epoch": 0, "stints": [], "last_batch": state["last_batch"]}
            stints = [Stint(*stint) for stint in saved["stints"]]
            own = Stint(state["num_shards"], state["batch_size"], saved["last_batch"], state["strided"], places[0][1])
            counts = [first_epoch, saved["epoch"], *(n for place in places for n in place)]
            counts += [n for stint in (*stints, own) for n in (stint.num_shards - 1, stint.batch_size, stint.batches)]
            sound = type(seed) is int and -(1 << 63) <= seed < 1 << 63 and all(map(_is_count, counts))
            sound &= all(stint.last_batch in _RULES for stint in (*stints, own))
        except (KeyError, TypeError, ValueError):
            sound = False
        if not sound:
            raise DataError("the reader's state is damaged: its seed, epochs and batch must be whole numbers")
        is_possible = places[0][0] >= max(first_epoch, saved["epoch"]) and len(set(places)) == len(places)
        if not is_possible or max(places) != places[0]:
            raise DataError("the reader's state is damaged: no reader can be at its position")
        history = (
            History(saved["epoch"], tuple(stints)) if "resharded" in state and saved["epoch"] >= first_epoch else None
        )
        counted = state.get("batches"), saved.get("batches")
        return cls(seed, first_epoch, places[0][0], own, tuple(places[1:]), history, *counted)._bounded()

    def _bounded(self) -> Self:
        if sum(stint.num_shards for stint in self._stints) > _MOST_SHARDS:
            raise DataError(f"the state's epoch was read by more shards than the limit of {_MOST_SHARDS:,} in all")
        return self

    @property
    def _stints(self) -> tuple[Stint, ...]:
        return self.history.stints if self.history else ()

    def _finished(self) -> list[tuple[int, Any, tuple[Stint, ...]]]:
        """Lists each kind of epoch that the shard has finished in these passes: the first, its batches, its stints."""
        first_whole = self.history.epoch + 1 if self.history else self.first_epoch
        kinds = [(self.history.epoch, self.resumed_batches, self._stints)] if self.history else []
        return [kind for kind in (*kinds, (first_whole, self.batches, ())) if kind[0] < self.epoch]

    def check_in_step(self, order: Epochs) -> None:
        """Raises DataError if the state's shard has got ahead of, or behind, this one of the same job."""
        for _, theirs, stints in self._finished():
            if theirs != (ours := remainder(order, stints).batches):
                raise DataError(
                    f"the state is from a shard with {theirs} batches an epoch, and this one has {ours}, "
                    "so past the end of an epoch it does not say where this one was",
                    'save a state for each shard, or use last_batch "even", "pad" or "drop"',
                )

    def of_all_shards(self, order: Epochs, passes: int) -> Self:
        """Returns the position that all shards of the state's job were at.

        Under `partial` a shard can finish an epoch one batch before others. Raises DataError if it has gone on since.
        """
        shards, size = self.stint.num_shards, max(1, self.stint.batch_size)
        for epoch, own, stints in self._finished() if self.stint.last_batch == "partial" else ():
            count = remainder(order, stints).dealt
            least, most = (-(-rows // size) for rows in (count // shards, -(-count // shards)))
            if least == most:
                continue
            has_just_ended = (self.epoch, self.stint.batches) == (epoch + 1, 0)
            if has_just_ended and own == least:
                return replace(self, epoch=epoch, stint=self.stint._replace(batches=least))
            if not (has_just_ended and self.epoch == self.first_epoch + passes):
                raise DataError(
                    f"the state's shards had {least} or {most} batches an epoch, so past the end of one it does not "
                    "say where they all were",
                    ONE_STATE_EACH,
                )
        return self

    def dealt_as(self, layout: Stint, rule: str) -> Self:
        """Returns the position for shards that deal as `layout`, whose `last_batch` is `rule` in a whole epoch."""
        if self.returned:
            raise DataError("the state has batches that were put back out of turn, so it needs its own num_shards")
        stints = list(self._stints if self.history and self.history.epoch == self.epoch else ())
        stints += [self.stint] * bool(self.stint.batches)
        # The job may be back at its former layout with nothing read since, as when its ranks start after the loading.
        same = [layout[:-1], layout._replace(last_batch=rule)[:-1]] if len(stints) == 1 else [layout[:-1]]
        batches = stints.pop().batches if stints and stints[-1][:-1] in same else 0
        history = History(self.epoch, tuple(stints)) if stints or self.epoch > self.first_epoch else None
        return replace(self, stint=layout._replace(batches=batches), history=history)._bounded()
