"""Exports models of Paddle's own suites with seeded weights, and compares blobflow's results with Paddle's.

    pip install --no-deps --target suites pyyaml scipy six packaging \\
        paddleclas==2.6.0 paddledet==2.6.0 paddleseg==2.8.0 paddlenlp==2.6.1 paddlex==3.8.0
    sed -i 's/shape(topk_rois).0./shape(topk_rois)[:1]/' suites/ppdet/modeling/proposal_generator/rpn_head.py
    sed -i 's/_i = bbox_num.i./_i = bbox_num[i:i + 1]/' suites/ppdet/modeling/post_process.py
    PYTHONPATH=suites paddle2/bin/python paddle_suites.py export models/
    PYTHONPATH=suites paddle3/bin/python paddle_suites.py export models/
    python paddle_suites.py compare models/

The two edits let R-CNNs, which were written before Paddle had 0-d tensors, be exported.
`export` records two runs of each model, at different sizes where it has free axes. With `--benchmark`, it writes the
folders that the speed benchmarks read instead, for which each Python needs its paddle2onnx.
The models are listed in paddle_catalog.py.
"""

import argparse
import importlib
import json
import multiprocessing
import time
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

RUNS = 2
EXPORT_SECONDS = 240
TOLERANCE = 1e-4  # relative to an element, plus as much of the output's largest element


def export(entry: Any, folder: Path, is_benchmark: bool) -> None:
    paddle, benchmarks = importlib.import_module("paddle"), importlib.import_module("paddle_models")
    paddle.seed(0)
    np.random.seed(0)
    model, cases = entry.build(), [entry.feeds(run) for run in range(RUNS)]
    model.eval()

    def arguments(given: dict[str, Any]) -> list[Any]:
        return [given] if entry.takes_dict else list(given.values())

    for parameter in model.parameters():
        if parameter.dtype == paddle.float32 and not parameter.numpy().any():  # it would switch a branch off
            parameter.set_value(np.random.normal(0, 0.1, parameter.shape).astype("f"))
    example = {feed: paddle.to_tensor(array) for feed, array in cases[0].items()}
    benchmarks.randomise(mock.Mock(sublayers=model.sublayers, side_effect=lambda: model(*arguments(example))), [])
    specs = {
        feed: paddle.static.InputSpec(
            [None if axis in entry.free_axes(feed) else size for axis, size in enumerate(array.shape)],
            array.dtype.name,
            feed,
        )
        for feed, array in cases[0].items()
    }
    static = paddle.jit.to_static(model, input_spec=arguments(specs), full_graph=True)
    used = None
    if paddle.__version__.startswith("2"):  # which refuses to save an input that nothing reads
        ops = [op for block in static.forward.main_program.blocks for op in block.ops]
        used = [feed for feed in specs if any(feed in op.input_arg_names for op in ops)]
    paddle.jit.save(static, str(folder / "model"), arguments(specs), input_names_after_prune=used)
    (folder / "model.pdiparams.info").unlink(missing_ok=True)
    config = paddle.inference.Config(str(benchmarks.program_in(folder)), str(folder / "model.pdiparams"))
    config.switch_ir_optim(False)
    config.disable_mkldnn()
    config.disable_glog_info()
    predictor = paddle.inference.create_predictor(config)
    records = [_record(predictor, feeds) for feeds in cases[: 1 if is_benchmark else RUNS]]
    for run, record in enumerate([] if is_benchmark else records):
        nudged = {feed: np.nextafter(x, 2 * x) if x.ndim == 4 else x for feed, x in cases[run].items()}
        for key, result in _record(predictor, nudged).items():
            _check(result, record[key], "Paddle's own result changes with the last bit of its input")
    for run, record in enumerate(records):
        np.savez(folder / f"case{run or ''}.npz", **record)
    if is_benchmark:
        inputs = [
            {"name": feed, "dtype": array.dtype.name, "shape": array.shape, "free_axes": entry.free_axes(feed)}
            | {"multiple": 32 if array.ndim == 4 else 1}
            for feed, array in cases[0].items()
            if feed in predictor.get_input_names()
        ]
        benchmarks.finish(folder, inputs, False)
        if not entry.converts:
            (folder / "model.onnx").unlink(missing_ok=True)


def _record(predictor: Any, feeds: dict[str, Any]) -> dict[str, Any]:
    record = {f"in/{feed}": feeds[feed] for feed in predictor.get_input_names()}
    for feed in predictor.get_input_names():
        predictor.get_input_handle(feed).copy_from_cpu(feeds[feed])
    predictor.run()
    for column, output in enumerate(predictor.get_output_names()):
        record[f"out/{column}"] = predictor.get_output_handle(output).copy_to_cpu()
    return record


def export_all(folder: Path, only: list[str], is_benchmark: bool) -> None:
    """Exports each model in a fork, since Paddle may abort. A model without a record is one that Paddle cannot run."""
    catalog, release = importlib.import_module("paddle_catalog"), importlib.import_module("paddle").__version__[0]
    for name, entry in (catalog.BENCHMARKS if is_benchmark else catalog.MODELS).items():
        if name in only if only else release in entry.releases:
            entry.imported()
            target = folder / (name if release == "2" else f"paddle3_{name}")
            child = multiprocessing.get_context("fork").Process(
                target=_reported,
                args=(target.name, lambda: export(entry, target, is_benchmark)),  # noqa: B023
            )
            child.start()
            child.join(EXPORT_SECONDS)
            if child.exitcode != 0:
                print(f"{target.name}: FAILED: Paddle {'timed out' if child.is_alive() else 'aborted'}", flush=True)
            child.kill()


def _reported(name: str, work: Callable[[], str | None]) -> bool:
    start = time.process_time()
    try:
        succeeded, outcome = True, work() or "done"
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        message = " ".join(str(error).split())
        message = message if len(message) < 900 else f"{message[:200]} ... {message[-700:]}"
        succeeded, outcome = False, f"FAILED at {Path(place.filename).name}:{place.lineno}: {message}"
    print(f"{name} ({time.process_time() - start:.0f} s): {outcome}", flush=True)
    return succeeded


def compare(folder: Path) -> str:
    """Raises unless every recorded run matches. Returns the operators that ran outside a native launch."""
    program = importlib.import_module("blobflow.runtime.execute.program").Program
    model, run_code, outside = importlib.import_module("blobflow").load(folder, "cpu"), program._run_code, set[str]()

    def watched(self: Any, code: Any, *rest: Any) -> None:
        kinds = ("NativeStep", "WeightSteps")
        outside.update(str(step.label) for step in code.steps if type(step).__name__ not in kinds)
        run_code(self, code, *rest)

    with mock.patch.object(program, "_run_code", watched):
        for path in sorted(folder.glob("case*.npz")):
            case = dict(np.load(path))
            results = model.run({feed: case.pop(f"in/{feed}") for feed in model.inputs})
            for got, (key, want) in zip(results.values(), case.items(), strict=True):
                _check(got, want, f"{path.name}, {key}")
    return "matches; outside launches: " + json.dumps(Counter(label.split()[1] for label in sorted(outside)))


def _check(got: Any, want: Any, place: str) -> None:
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        raise AssertionError(f"{place}: the result is {got.dtype} {got.shape}, not {want.dtype} {want.shape}")
    if want.dtype.kind != "f":
        np.testing.assert_array_equal(got, want, err_msg=place)
    elif not (np.isfinite(want).all() and want.any()):
        raise AssertionError(f"{place}: Paddle's result is empty, zero or not finite, so it shows nothing")
    else:
        np.testing.assert_allclose(got, want, TOLERANCE, TOLERANCE * np.abs(want).max(), err_msg=place)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["export", "compare"])
    parser.add_argument("folder", type=Path, help="where the models are")
    parser.add_argument("--only", nargs="*", default=[], metavar="NAME")
    parser.add_argument("--benchmark", action="store_true", help="export the models of the speed benchmarks")
    options = parser.parse_args()
    if options.action == "export":
        export_all(options.folder, options.only, options.benchmark)
        return
    folders = [case.parent for case in sorted(options.folder.glob("*/case.npz"))]
    folders = [folder for folder in folders if folder.name in options.only or not options.only]
    matches = [_reported(folder.name, lambda: compare(folder)) for folder in folders]  # noqa: B023
    print(f"{sum(matches)} of {len(matches)} models match")


if __name__ == "__main__":
    main()
