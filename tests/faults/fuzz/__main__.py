"""Runs the targets: under atheris for some minutes of CPU time each, or on a fixed series of inputs."""

import argparse
import gc
import importlib
import os
import random
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

from . import guards

ROOT = Path(__file__).parents[3]
TARGETS = {
    "minidb": "files",
    "tensor_protos": "records",
    "datum": "records",
    "example": "records",
    "tfrecord": "files",
    "tar": "tars",
    "index_cache": "indexes",
    "pdiparams": "saved",
    "paddle_json": "programs",
    "onnx": "programs",
    "checkpoint": "saved",
    "lmdb": "indexes",
    "npy": "files",
    "image_header": "pictures",
    "jpeg": "pictures",
}
_INPUT_BYTES = 256
_HANG_SECONDS = 120
_WARM_UP = 300  # inputs, which load and compile the kernels before the clock starts


class Runner:
    """Goes on after a fault, and keeps one input for each place at which one showed."""

    explain = False  # prints the variables too

    def __init__(self, name, findings):
        from .choices import Choices

        self.name, self.inputs, self.faults = name, 0, set()
        self._target = getattr(importlib.import_module(f".{TARGETS[name]}", __package__), f"fuzz_{name}")
        self._findings, self._choices = findings, Choices
        self._folder = tempfile.TemporaryDirectory(prefix="blobflow-fuzz-")
        os.environ["BLOBFLOW_CACHE"] = os.path.join(self._folder.name, "cache")

    def run(self, data):
        self.inputs += 1
        if self.inputs % 1000 == 0:
            gc.collect()  # or the cap would count the files that wait for it
        rng = self._choices(data)
        guards.GUARDED.reset(at_end=not rng.one_in(4))
        try:
            self._target(rng, Path(self._folder.name))
        except Exception as error:
            place = type(error), *((f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)[-2:])
            if place not in self.faults:
                self.faults.add(place)
                self._findings.mkdir(parents=True, exist_ok=True)
                (kept := self._findings / f"{self.name}-{len(self.faults)}").write_bytes(data)
                print(f"FAULT {kept}\n{traceback.format_exc(-4)}", flush=True)
                if self.explain:
                    print(*traceback.TracebackException.from_exception(error, capture_locals=True).format())

    def run_series(self, count, seed=0):
        inputs = random.Random(seed)
        for _ in range(count):
            self.run(inputs.randbytes(_INPUT_BYTES))

    def report(self, seconds):
        print(
            f"{self.name}: {self.inputs} inputs, {seconds / 60:.2f} CPU minutes, {len(self.faults)} faults", flush=True
        )
        self._folder.cleanup()
        return bool(self.faults)


def campaign(name, minutes, findings):
    """It ends the process, as libFuzzer never returns."""
    import atheris

    runner = Runner(name, findings)
    runner.run_series(_WARM_UP)
    _instrument(atheris)
    gc.freeze()
    fresh, runner.inputs, began = random.Random(), 0, time.process_time()

    def mutate(data, most, seed):
        # Coverage does not see into the kernels, so half of the inputs owe nothing to it.
        return fresh.randbytes(most) if seed % 2 else atheris.Mutate(data, most)

    def run(data):
        if not runner.inputs:
            guards.cap_memory()
        runner.run(data)
        if time.process_time() - began > 60 * minutes:
            os._exit(runner.report(time.process_time() - began))

    corpus = findings.with_name("corpus") / name  # a later campaign goes on from it
    for folder in (findings, corpus):
        folder.mkdir(parents=True, exist_ok=True)
    flags = [f"-max_len={_INPUT_BYTES}", "-len_control=0", f"-timeout={_HANG_SECONDS}", "-verbosity=0"]
    atheris.Setup([name, str(corpus), *flags, f"-artifact_prefix={findings}/{name}-"], run, custom_mutator=mutate)
    atheris.Fuzz()


def _instrument(atheris):
    """The Python that the warm-up has imported and that reads files. Numba cannot compile instrumented code."""
    parts = (
        "readers.records",
        "readers.stores",
        "readers.seals",
        "operators.saved",
        "proto.tensors",
        "operators.images",
    )
    for name, module in list(sys.modules.items()):
        if name.endswith("_kernels") or not any(part in name for part in (*parts, "paddle.weights", "file_reader")):
            continue
        owners = [module, *(x for x in vars(module).values() if isinstance(x, type) and x.__module__ == name)]
        for function in (x for owner in owners for x in vars(owner).values()):
            if isinstance(function, type(_instrument)) and function.__module__ == name and function.__name__ != "_walk":
                atheris.instrument_func(function)


def main():
    parser = argparse.ArgumentParser("python -m faults.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(TARGETS), help=f"by default all: {', '.join(TARGETS)}")
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--minutes", type=float, help="of CPU time for each target, under atheris")
    mode.add_argument("--inputs", type=int, help="the length of a fixed series for each target")
    mode.add_argument("--replay", type=Path, help="an input that was kept")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/fuzz", help="for findings and checked kernels")
    options = parser.parse_args()
    findings = options.folder / "findings"
    if options.minutes and len(options.targets) > 1:
        command = [sys.executable, "-m", __package__, f"--minutes={options.minutes}", f"--folder={options.folder}"]
        return sum(subprocess.run([*command, name]).returncode != 0 for name in options.targets)

    guards.check_bounds(options.folder / "kernels")
    guards.guard_mapped_files()
    warnings.simplefilter("error")  # a stray warning from NumPy is a fault too
    warnings.simplefilter("ignore", importlib.import_module("blobflow.proto.errors").NetWarning)
    if options.minutes:
        campaign(options.targets[0], options.minutes, findings)
    failed = False
    for name in [options.replay.name.partition("-")[0]] if options.replay else options.targets:
        runner, began = Runner(name, findings / "again" if options.replay else findings), time.process_time()
        runner.explain = bool(options.replay)
        guards.cap_memory()
        runner.run(options.replay.read_bytes()) if options.replay else runner.run_series(options.inputs)
        failed |= runner.report(time.process_time() - began)
    return failed


if __name__ == "__main__":
    sys.exit(main())
