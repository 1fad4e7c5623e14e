"""`blobflow db verify`."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError, counted, listed
from blobflow.readers.formats.databases.recognising import UnknownRecords
from blobflow.readers.formats.location import Location
from blobflow.readers.formats.parsing.base import Parser
from blobflow.readers.io.byte_source import Unreachable
from blobflow.readers.stores.store import Ids, NoSuchField
from blobflow.runtime.ir.values import Checked, Ragged
from blobflow.runtime.transforms.sample_context import BadRecord, default_threads
from blobflow.tools.db.checksums import Problem, checksum_problems
from blobflow.tools.db.opening import FieldOverrides, OpenedDataSet, decoded_image, locate
from blobflow.tools.output.progress import progress
from blobflow.tools.output.tables import aligned, show_json
from blobflow.tools.output.terminal import note, one_line, say

_PIECE_BYTES, _PIECE_RECORDS, _PIECE_IMAGES = 8 << 20, 8192, 64


def show_verdict(path: str, db_type: str, names: Sequence[str], overrides: FieldOverrides, as_json: bool) -> bool:
    """Verifies a data set and prints the result. Returns True if it has no problems."""
    problems: list[Problem] = []
    location = locate(path, db_type, names)
    path, data_sets = location.name, _open(location, overrides, problems)
    records, done, images = sum(len(opened.store) for opened in data_sets), 0, 0
    with progress(records) as update:
        for opened in data_sets:
            damaged = list(checksum_problems(opened))
            found = {problem.record: problem for problem in damaged if problem.record is not None}
            for count, decoded, bad in _scan(opened):
                found |= {problem.record: problem for problem in bad if problem.record is not None}
                done, images = done + count, images + decoded
                update(done, done, {})
            problems += [*(found[i] for i in sorted(found)), *(p for p in damaged if p.record is None)]
    empty = [part.name for opened in data_sets for part in opened.parts if not len(part)]
    if not records:
        problems += [Problem(None, name, "it holds no records") for name in empty]
    elif empty:  # a writer may leave one, and so may a failed download
        note(one_line(f"warning: no records in {listed(empty)}"))
    if as_json:
        show_json({"path": path, "records": records, "images": images, "bad": list(map(dataclasses.asdict, problems))})
    elif problems:
        say("\n".join(aligned([("source", "cause"), *((problem.source, problem.cause) for problem in problems)])))
        note(_summary(problems, records))
    else:
        decoded_too = f", {counted(images, 'image')} decoded" * bool(images)
        say(one_line(f"{path} is sound: {counted(records, 'record')}{decoded_too}"))
    return not problems


def _summary(problems: Sequence[Problem], records: int) -> str:
    bad = sum(problem.record is not None for problem in problems)
    files = len({problem.source for problem in problems if problem.record is None})
    parts = [f"{bad:,} of {records:,} records {'is' if bad == 1 else 'are'} bad"] * bool(bad)
    parts += [f"{counted(files, 'file')} cannot be read"] * bool(files)
    varies = any(" has shape " in problem.cause or "not of shape" in problem.cause for problem in problems)
    return ", and ".join(parts) + "\n  hint: if a field's size is meant to vary, give its name to --ragged" * varies


def _open(location: Location, overrides: FieldOverrides, problems: list[Problem]) -> list[OpenedDataSet]:
    """Opens a data set, or failing that each shard alone, so that one bad shard does not hide the others' problems."""
    files = location.files()
    try:
        return [OpenedDataSet(location, overrides, counted=False)]
    except (NoSuchField, UnknownRecords, Unreachable):
        raise
    except DataError as error:
        if len(files) == 1:
            problems.append(Problem(None, files[0], error.message.removeprefix(f"cannot read {files[0]}: ")))
            return []
        shards = [_open(dataclasses.replace(location, name=name), overrides, problems) for name in files]
        if not problems:  # each is sound, and they do not belong together
            raise
        return [opened for shard in shards for opened in shard]


def _scan(opened: OpenedDataSet) -> Iterator[tuple[int, int, list[Problem]]]:
    """For each run of records: their number, the images that were decoded, and the problems."""
    store = opened.store
    if not len(store):
        return
    check: Callable[[Ids], tuple[int, list[Problem]]]
    try:
        check = _Checker(opened).check
        most = _PIECE_IMAGES if opened.image_files else _PIECE_RECORDS
        step = min(most, _PIECE_BYTES // store.record_size() + 1)
    except NoSuchField:
        raise
    except DataError as error:  # the first records are all bad, and tell no fields to hold the rest to
        unknown, step = error, _PIECE_IMAGES

        def check(ids: Ids) -> tuple[int, list[Problem]]:
            if not (bad := _each_alone(opened, ids)) and ids[0] == 0:
                raise unknown
            return 0, bad

    with ThreadPoolExecutor(threads := default_threads()) as pool:
        running: deque[tuple[int, Future[tuple[int, list[Problem]]]]] = deque()  # few, so that Ctrl-C waits for little
        for start in range(0, len(store), step):
            ids = np.arange(start, min(start + step, len(store)))
            running.append((len(ids), pool.submit(check, ids)))
            while running and (len(running) > threads or start + step >= len(store)):
                count, future = running.popleft()
                yield count, *future.result()


def _each_alone(opened: OpenedDataSet, ids: Ids) -> list[Problem]:
    problems = []
    for i in ids.tolist():
        try:
            opened.record(i)
        except DataError as error:
            problems.append(Problem(i, opened.store.source(i), error.message))
    return problems


class _Checker:
    """Checks records with the parser and the decoder that readers use, so what passes here is what they accept."""

    def __init__(self, opened: OpenedDataSet) -> None:
        self._store, fields = opened.store, opened.parsed_fields
        self._parser: Parser[Any] = opened.format.parser(fields)
        self._images = {i: field.name for i, field in enumerate(fields) if field.name in opened.image_files}

    def check(self, ids: Ids) -> tuple[int, list[Problem]]:
        pending, images, causes = [ids], 0, dict[int, str]()
        while pending:
            if not len(ids := pending.pop()):
                continue
            try:
                columns = self._parse(ids)
            except BadRecord as bad:
                causes[int(ids[bad.row])] = bad.reason
                pending += [ids[: bad.row], *np.array_split(ids[bad.row + 1 :], 2)]  # halves, in case all are bad
                continue
            except DataError as error:  # a store that reads records itself, as LevelDB does, names none by its row
                self._store.check_unchanged()
                if len(ids) == 1:
                    causes[int(ids[0])] = error.message.removeprefix(f"cannot read {self._store.source(ids[0])}: ")
                else:
                    pending += np.array_split(ids, 2)
                continue
            for column, name in self._images.items():
                values = columns[column]
                rows = values if isinstance(values, Ragged) else values[:, None]
                for i, files in zip(ids.tolist(), rows, strict=True):
                    try:
                        images += len([decoded_image(file).shape for file in files.flat])
                    except DataError as error:
                        causes.setdefault(i, f'field "{name}": ' * (len(self._images) > 1) + error.message)
        return images, [Problem(i, self._store.source(i), cause) for i, cause in causes.items()]

    def _parse(self, ids: Ids) -> list[Checked]:
        try:
            records = self._store.ranges(ids)
            parse = self._parser.begin(records, np.empty)
            parse.fill(0, len(ids))
            parse.finish()
        finally:
            self._store.check_unchanged(ids)
        return parse.columns
