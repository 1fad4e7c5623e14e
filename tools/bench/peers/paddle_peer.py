"""Paddle's side of the benchmarks, as a script for its own Python. It prints the milliseconds of a run."""

import importlib
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Run = Callable[[], list[Any]]  # feeds, runs and fetches


def predictor(folder: Path, case: dict[str, Any], threads: int, one_dnn: bool) -> Run:
    inference = importlib.import_module("paddle.inference")
    config = inference.Config(str(folder / "model.pdmodel"), str(folder / "model.pdiparams"))
    config.disable_gpu()
    config.disable_glog_info()
    config.switch_ir_optim(True)
    config.enable_memory_optim()
    config.set_cpu_math_library_num_threads(threads)
    if one_dnn:
        config.enable_mkldnn()
    else:
        config.disable_mkldnn()
    engine = inference.create_predictor(config)
    inputs = [(engine.get_input_handle(name), case[f"in/{name}"]) for name in engine.get_input_names()]
    outputs = list(map(engine.get_output_handle, engine.get_output_names()))

    def run() -> list[Any]:
        for handle, value in inputs:
            handle.copy_from_cpu(value)
        engine.run()
        return [handle.copy_to_cpu() for handle in outputs]

    return run


def executor(folder: Path, case: dict[str, Any]) -> Run:
    paddle = importlib.import_module("paddle")
    paddle.enable_static()
    engine = paddle.static.Executor(paddle.CPUPlace())
    program, names, fetches = paddle.static.load_inference_model(str(folder / "model"), engine)
    feeds = {name: case[f"in/{name}"] for name in names}
    return lambda: list(engine.run(program, feed=feeds, fetch_list=fetches))


def milliseconds(folder: Path, way: str, threads: int, seconds: float) -> float:
    """Times one run. `way` is "executor", "predictor" or "oneDNN", which is the predictor on that library."""
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)  # read as its libraries are loaded
    import numpy as np

    case = dict(np.load(folder / "case.npz"))
    run = executor(folder, case) if way == "executor" else predictor(folder, case, threads, way == "oneDNN")
    tolerances = json.loads(case["meta"].tobytes())
    for _ in range(5):  # the first runs plan and compile
        for number, result in enumerate(run()):
            if not np.allclose(result, case[f"out/{number}"], tolerances["rtol"], tolerances["atol"]):
                raise SystemExit(f"it gave a wrong output {number}")
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


if __name__ == "__main__":
    print(milliseconds(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), float(sys.argv[4])))
