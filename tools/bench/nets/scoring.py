"""`blobflow run --data`, beside the same job written by hand and beside the model alone."""

import contextlib
import csv
import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import blobflow as bf
from blobflow.runtime.ir.values import Array
from blobflow.tools.bench.harness import Figure, Settings, WrongResult, against, isolated, wall_seconds
from blobflow.tools.bench.nets.architectures import images, operator, squeezenet, write_pair
from blobflow.tools.bench.photos import MEAN, SIZE, STD, Photos
from blobflow.tools.run.command import run

_TARGET = "scoring"
_IMAGE_BATCH, _ROW_BATCH = 32, 8192
_FEATURES, _CLASSES = 16, 10
_PIXELS = ("--color", "rgb", "--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225")


def scoring(settings: Settings) -> Iterator[Figure]:
    """Each job includes loading the model and writing the file, and is timed after one that loads its kernels."""
    model, out = squeezenet(settings.folder / "squeezenet-to-score"), settings.folder / "scores.csv"
    for count in (50, 2000 * settings.scale):
        photos = Photos.in_folder(settings.folder, count)
        what, n = f"SqueezeNet on {photos.count:,} JPEGs", photos.count
        ours = _figure(f"{what}: the command", n, _command, model, photos.path, out, *_PIXELS)
        got = _best_scores(out)
        yield ours
        peer = _figure(f"{what}: Pillow, Model.run and csv", n, _images_by_hand, model, photos, out)
        if not np.allclose(got, _best_scores(out), rtol=0.05):
            raise WrongResult("the command's scores are not those of the job by hand")
        yield from (peer, against(ours, [peer], None))
        yield _figure(f"{what}: Model.run alone", n, _alone, model, "data", images(_IMAGE_BATCH), n)
    yield from _rows(settings, int(1_000_000 * settings.scale) + 1)


def _rows(settings: Settings, count: int) -> Iterator[Figure]:
    rng, data, what = np.random.default_rng(0), settings.folder / "rows.npy", f"one layer on {count:,} rows"
    ops = [operator("FC", ["x", "w", "b"], ["y"]), operator("Softmax", ["y"], ["prob"])]
    weights = {"w": rng.standard_normal((_CLASSES, _FEATURES), np.float32), "b": np.ones(_CLASSES, np.float32)}
    model = write_pair(settings.folder / "layer", bf.NetDef(name="layer", op=ops, external_output=["prob"]), weights)
    np.save(data, rng.standard_normal((count, _FEATURES), np.float32))
    for suffix in ("csv", "jsonl", "npz"):
        out = settings.folder / f"rows.{suffix}"
        yield (ours := _figure(f"{what}: the command, to .{suffix}", count, _command, model, data, out))
        if suffix != "npz":
            peer = _figure(f"{what}: Model.run and {suffix[:4]}", count, _rows_by_hand, model, data, out)
            yield from (peer, against(ours, [peer], None))
    batch = rng.standard_normal((_ROW_BATCH, _FEATURES), np.float32)
    yield _figure(f"{what}: Model.run alone", count, _alone, model, "x", batch, count)


def _figure(what: str, count: int, job: Callable[..., None], *arguments: Any) -> Figure:
    return Figure(_TARGET, what, count / isolated(_seconds, job, *arguments), "records/s")


def _seconds(job: Callable[..., None], *arguments: Any) -> float:
    job(*arguments)
    return wall_seconds(lambda: job(*arguments))


def _command(model: Path, data: Path, out: Path, *more: str) -> None:
    words = [model, "--data", data, "--device", "cpu", "--fetch", "prob", "--top-k", 5, "-o", out, *more]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        run.main(list(map(str, words)), standalone_mode=False)


def _alone(path: Path, name: str, batch: Array, count: int) -> None:
    model = bf.load(path, "cpu")
    for first in range(0, count, len(batch)):
        model.run({name: batch[: count - first]}, fetch=["prob"])


def _best_scores(path: Path) -> list[float]:
    with open(path, newline="") as file:
        return [float(score) for _, score in sorted((row["source"], row["score_1"]) for row in csv.DictReader(file))]


def _write_by_hand(out: Path, batches: Iterator[tuple[list[str], Array]]) -> None:
    with open(out, "w", newline="") as file:
        writer = csv.writer(file)
        if out.suffix == ".csv":
            writer.writerow(["source", *(f"{kind}_{i}" for kind in ("class", "score") for i in range(1, 6))])
        for sources, scores in batches:
            classes = np.argsort(-scores, axis=1)[:, :5]
            rows = zip(sources, classes.tolist(), np.take_along_axis(scores, classes, 1).tolist(), strict=True)
            if out.suffix == ".csv":
                writer.writerows([source, *best, *values] for source, best, values in rows)
            else:
                file.writelines(json.dumps({"source": s, "classes": c, "scores": v}) + "\n" for s, c, v in rows)


def _images_by_hand(path: Path, photos: Photos, out: Path) -> None:
    def prepared(file: str) -> Any:
        image = Image.open(file).convert("RGB")
        width, height = (side * 256 // min(image.size) for side in image.size)
        top, left = round((height - SIZE) / 2), round((width - SIZE) / 2)
        pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
        return ((pixels[top : top + SIZE, left : left + SIZE] - MEAN) / STD).transpose(2, 0, 1)

    model, files = bf.load(path, "cpu"), [file for file, _ in photos.files()]
    parts = (files[first : first + _IMAGE_BATCH] for first in range(0, len(files), _IMAGE_BATCH))
    _write_by_hand(out, ((part, model.run({"data": np.stack(list(map(prepared, part)))})["prob"]) for part in parts))


def _rows_by_hand(path: Path, data: Path, out: Path) -> None:
    model, rows = bf.load(path, "cpu"), np.load(data)
    parts = (range(len(rows))[first : first + _ROW_BATCH] for first in range(0, len(rows), _ROW_BATCH))
    scored = ((part, model.run({"x": rows[part.start : part.stop]})["prob"]) for part in parts)
    _write_by_hand(out, (([f"{data} at record {i}" for i in part], scores) for part, scores in scored))
