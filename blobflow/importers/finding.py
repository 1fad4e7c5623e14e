"""Finds the files of the model that a path stands for."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple, TypeAlias

from blobflow.importers.init_net import load_own_net
from blobflow.importers.net_files import NetPair, is_single_net
from blobflow.importers.paddle.finding import PaddleFiles, is_json_program, program_at, programs_among
from blobflow.proto import NetDef
from blobflow.proto.errors import DataError, Error, did_you_mean
from blobflow.proto.file_types import ONNX, head_of, looks_like, wrong_type
from blobflow.proto.files import PathLike
from blobflow.proto.io import TEXT_SUFFIXES, load_net
from blobflow.readers.formats.identification.db_types import file_type, folder_type
from blobflow.readers.formats.location import Location
from blobflow.readers.formats.registry import BLOB_STORES
from blobflow.readers.io.byte_source import LocalFile
from blobflow.runtime.system.sandbox import PathSandbox

META_NET_DEF = "!!META_NET_DEF"
SAVED_MODEL = "saved_model.minidb"  # what Model.save puts in a folder

_NET_SUFFIXES = (".pb", *TEXT_SUFFIXES)  # in order of preference, for a net that exists in several formats
# Patterns for the names of an init net and of its predict net. _SHORT is tried only if nothing else matches.
_USUAL = re.compile(r"(?:init|exec)[_-]?net", re.I), re.compile(r"(?:predict|pred|deploy)[_-]?net", re.I)
_SHORT = re.compile(r"(?<![a-z])init(?![a-z])", re.I), re.compile(r"(?<![a-z])(?:predict|deploy)(?![a-z])", re.I)
# How many keys to search for META_NET_DEF. The exporter writes it first, and few names sort before it.
_FIRST_KEYS = 16


class SingleNet(NamedTuple):
    path: Path
    net: NetDef


class OnnxFile(NamedTuple):
    path: Path


Found: TypeAlias = NetPair | PaddleFiles | OnnxFile | Path  # a bare path is a predictor database


def is_model(path: PathLike) -> bool:
    """Whether a path is a predictor database, a Paddle or ONNX file, or a folder with a model. Never raises."""
    path = Path(path)
    if _is_onnx(path) or _is_predictor(path) or program_at(path):
        return True
    files = _listing(path)
    return bool(_models(files)) or any(words.search(net.stem) for net in _nets(files) for words in _USUAL)


def find_model(path: Path) -> Found | SingleNet:
    found = _find(path)
    if isinstance(found, PaddleFiles):
        _check_paddle_files(found)
    elif isinstance(found, Path) and head_of(found):
        kind = file_type(LocalFile(found))
        if not kind or kind.db_type not in BLOB_STORES:
            raise wrong_type(DataError, found, kind, "a model")
    return found


def _check_paddle_files(files: PaddleFiles) -> None:
    """Refuses a file of another format under a Paddle name, such as a Git LFS pointer."""
    for file in filter(None, [files.program, files.weights]):
        kind = looks_like("", head_of(file))  # some exports give their weights the suffix of another format
        if kind and (kind.is_foreign or kind.is_text or kind is ONNX) and not is_json_program(file):
            raise wrong_type(DataError, file, kind, "a model")


def _find(path: Path) -> Found | SingleNet:
    if _is_onnx(path):
        return OnnxFile(path)
    if program := program_at(path):
        return program
    if not os.path.exists(path):
        neighbours = [file.name for file in _listing(path.parent)]
        raise DataError(f"model {path} does not exist", did_you_mean(path.name, neighbours))
    if os.path.isdir(path):
        return path if folder_type(path) else _only_model(path)
    if path.suffix.lower() in _NET_SUFFIXES and not _is_predictor(path):
        return _pair_of(path)
    return path


def _only_model(folder: Path) -> Found | SingleNet:
    files = _listing(folder)
    models = _models(files)
    if len(models) == 1:
        return models[0]
    if models:
        names = ", ".join((model if isinstance(model, Path) else model[-1]).name for model in models)
        raise DataError(f"{folder} holds {len(models)} models: {names}", "give the path of one of these files")
    if len(nets := _nets(files)) == 1:
        with contextlib.suppress(Error):  # if it does not load, the errors below explain
            if is_single_net(only := load_net(nets[0])):
                return SingleNet(nets[0], only)
    for words, lacking in zip(_USUAL, ("predict net", "init net"), strict=True):
        for net in _nets(files):
            if words.search(net.stem):
                raise DataError(
                    f"{folder} holds {net.name}, but no {lacking} to go with it",
                    "name the two alike, such as init_net.pb and predict_net.pb",
                )
    for weights in (file for file in files if file.suffix == ".pdiparams"):
        raise DataError(f"{folder} holds {weights.name}, but no {weights.stem}.pdmodel or .json to go with it")
    if not os.access(folder, os.R_OK | os.X_OK):
        raise DataError(f"cannot read {folder}: Permission denied")
    largest = max(filter(os.path.isfile, files), key=os.path.getsize, default=None)
    instead = (
        f": its {largest.name} looks like {kind.description}"
        if largest and (kind := file_type(LocalFile(largest)))
        else ""
    )
    raise DataError(
        f"{folder} holds no model{instead}",
        "a model is an init_net.pb with a predict_net.pb, a predictor database, a .onnx, or Paddle's .pdmodel or .json",
    )


def _models(files: list[Path]) -> list[Found]:
    if saved := [file for file in files if file.name == SAVED_MODEL]:
        return [*saved]
    nets = _nets(files)
    databases = [file for file in files if os.path.isfile(file) and _is_predictor(file)]
    found: list[Found] = [*_pairs(nets, *_USUAL), *databases, *programs_among(files)]
    found = found or [*_pairs(nets, *_SHORT)] or [file for file in files if _is_predictor(file)]
    return found or [OnnxFile(file) for file in files if _is_onnx(file)]  # beside another model, it is its export


def _pair_of(predict: Path) -> NetPair | SingleNet:
    if _USUAL[0].search(predict.stem):
        raise DataError(f"{predict} is an init net", "give the path of the predict net, or of their folder")
    nets = [predict, *(net for net in _nets(_listing(predict.parent)) if net.stem != predict.stem)]
    inits = [pair.init for words in (_USUAL, _SHORT) for pair in _pairs(nets, *words) if pair.predict == predict]
    inits = inits or [net for net in nets if _USUAL[0].fullmatch(net.stem)]
    if not inits:
        if is_single_net(net := load_own_net(predict)):
            return SingleNet(predict, net)
        raise DataError(
            f"there is no init net beside {predict}",
            "name the two alike, such as init_net.pb and predict_net.pb; run a net without weights in a Workspace",
        )
    return NetPair(inits[0], predict)


def _pairs(nets: list[Path], init_words: re.Pattern[str], predict_words: re.Pattern[str]) -> list[NetPair]:
    """Pairs nets whose names differ only in these words, such as a_init_net with a_predict_net, or with a."""
    pairs = []
    others = [net for net in nets if not init_words.search(net.stem)]
    for init in (net for net in nets if net not in others):
        rest = _without(init_words, init)
        alike = [net for net in others if _without(predict_words, net) == rest]
        pairs += [NetPair(init, net) for net in [net for net in alike if predict_words.search(net.stem)] or alike]
    if pairs:
        return pairs
    return [  # failing that, pair nets of which one is named by the word alone
        NetPair(init, net)
        for init in nets
        for net in others
        if init_words.search(init.stem) and predict_words.search(net.stem)
        if not (_without(init_words, init) and _without(predict_words, net))
    ]


def _without(words: re.Pattern[str], net: Path) -> list[str]:
    return re.findall(r"[^\W_]+", words.sub(" ", net.stem))


def _nets(files: list[Path]) -> list[Path]:
    by_stem: dict[str, Path] = {}
    for suffix in _NET_SUFFIXES:
        for file in files:
            if file.suffix.lower() == suffix and os.path.isfile(file):
                by_stem.setdefault(file.stem, file)
    return list(by_stem.values())


def _listing(folder: Path) -> list[Path]:
    """Lists a folder's files, without hidden ones, which include unfinished saves."""
    try:
        return sorted(file for file in folder.iterdir() if not file.name.startswith("."))
    except (OSError, ValueError):
        return []


def _is_onnx(path: Path) -> bool:
    """Old model zoos call their ONNX files model.pb, or give them no suffix."""
    return os.path.isfile(path) and (path.suffix.lower() == ".onnx" or looks_like("", head_of(path)) is ONNX)


def _is_predictor(path: Path) -> bool:
    key = META_NET_DEF.encode()
    try:
        if path.is_file():  # a minidb is recognised by its first key, even if it is damaged further on
            with open(path, "rb") as file:
                return file.read(8 + len(key))[8:] == key
        if not folder_type(path):
            return False
        store = Location(PathSandbox(), str(path)).open(limit=_FIRST_KEYS)
        return any(store.key(i) == key for i in range(min(len(store), _FIRST_KEYS)))
    except (OSError, Error):
        return False
