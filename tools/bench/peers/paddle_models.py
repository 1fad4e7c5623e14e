"""Exports the models of the N4 and N8 to N10 benchmarks. Run it with a Python that has Paddle 2.6 and paddle2onnx.

Each model gets a folder with `model.pdmodel`, `model.pdiparams`, `model.onnx` if it converts, and `spec.json`, which
describes its inputs. Weights are random, from a fixed seed.
"""

import argparse
import importlib
import json
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

paddle: Any = importlib.import_module("paddle")
nn, vision = paddle.nn, paddle.vision.models
own = importlib.import_module("paddle_layers")  # beside this script

Input = dict[str, Any]

# The speed targets name these models, so they are never held out.
NAMED = {
    "bilstm",
    "encoder",
    "layer_norm_mlp",
    "mobilenet_v2",
    "mobilenet_v3",
    "recogniser",
    "resnet50",
    "shufflenet_v2",
}
QUANTIZED = ("mobilenet_v2", "resnet50")
_CONVERT = "import sys, paddle2onnx; paddle2onnx.export(*sys.argv[1:], opset_version=17, verbose=False)"


def floats(*sample: int, name: str = "x", free: Sequence[int] = ()) -> Input:
    return {"name": name, "dtype": "float32", "shape": [1, *sample], "free_axes": [0, *free]}


def integers(name: str, length: int, end: int) -> Input:
    return {"name": name, "dtype": "int64", "shape": [1, length], "free_axes": [0], "range": [0, end]}


IMAGE = floats(3, 224, 224)
MODELS: dict[str, tuple[Callable[[], Any], list[Input]]] = {
    "bert": (own.bert, [integers("tokens", 128, 30522), integers("segments", 128, 2), integers("mask", 128, 2)]),
    "bilstm": (own.bilstm, [floats(80, 256)]),
    "convnext": (own.convnext, [IMAGE]),
    "decoder": (own.decoder, [integers("tokens", 64, 8000)]),
    "densenet121": (vision.densenet121, [IMAGE]),
    "efficientnet_b0": (own.efficientnet, [IMAGE]),
    "encoder": (own.encoder, [floats(128, 384, free=[1])]),
    "gru": (own.gru, [integers("tokens", 50, 10000)]),
    "inception_v3": (vision.inception_v3, [floats(3, 299, 299)]),
    "layer_norm_mlp": (own.layer_norm_mlp, [floats(64)]),
    "lenet": (vision.LeNet, [floats(1, 28, 28)]),
    "mlp": (partial(own.mlp, 784, 128, 64, 10), [floats(784)]),
    "mobilenet_v1": (vision.mobilenet_v1, [IMAGE]),
    "mobilenet_v2": (vision.mobilenet_v2, [IMAGE]),
    "mobilenet_v3": (vision.mobilenet_v3_large, [IMAGE]),
    "recogniser": (own.recogniser, [floats(3, 48, 320, free=[3])]),
    "resnet18": (vision.resnet18, [IMAGE]),
    "resnet50": (vision.resnet50, [IMAGE]),
    "resnext50": (vision.resnext50_32x4d, [IMAGE]),
    "shufflenet_v2": (vision.shufflenet_v2_x1_0, [IMAGE]),
    "squeezenet": (vision.squeezenet1_0, [IMAGE]),
    "unet": (own.unet, [floats(3, 128, 128)]),
    "vgg11": (partial(vision.vgg11, num_classes=0, with_pool=False), [IMAGE]),
    "vit": (own.vit, [IMAGE]),
    "wide_and_deep": (own.wide_and_deep, [integers("sparse", 26, 100_000), floats(13, name="dense")]),
}


def held_out() -> list[str]:
    """Returns every third model in alphabetical order. The turn of a model in `NAMED` passes to the next one."""
    chosen: list[str] = []
    for count, name in enumerate(sorted(MODELS), 1):
        if len(chosen) < count // 3 and name not in NAMED:
            chosen.append(name)
    return chosen


def randomise(model: Any, inputs: Sequence[Input]) -> None:
    """Draws the weights, then rescales each layer during one forward pass so that activations stay near unit size."""
    rng = np.random.default_rng(0)

    def draw(parameter: Any, mean: Any, std: Any) -> None:
        if parameter is not None:
            parameter.set_value((rng.standard_normal(parameter.shape, np.float32) * std + mean).astype("f"))

    def rescale(layer: Any, _: Any, output: Any) -> Any:
        scale = 1 / float(np.sqrt(np.mean(np.square(output.numpy()))))
        layer.weight.set_value(layer.weight * scale)
        if layer.bias is not None:
            layer.bias.set_value(layer.bias * scale)
        return output * scale

    def set_statistics(layer: Any, arguments: Any) -> None:
        # Subtracting the whole mean would make a deep random net chaotic, so that it amplifies rounding errors.
        x = arguments[0].numpy()
        mean = 0.3 * x.mean((0, 2, 3), keepdims=True)
        draw(layer._mean, mean.ravel(), 0.05)
        layer._variance.set_value((np.mean(np.square(x - mean)) * rng.uniform(0.6, 1.6, mean.size)).astype("f"))

    hooks = []
    for layer in model.sublayers():
        if isinstance(layer, nn.Conv2D | nn.Conv2DTranspose | nn.Linear):
            outputs = layer.weight.shape[0 if isinstance(layer, nn.Conv2D) else 1]
            draw(layer.weight, 0, (outputs / np.prod(layer.weight.shape)) ** 0.5)
            draw(layer.bias, 0, 0.1)
            hooks.append(layer.register_forward_post_hook(rescale))
        elif isinstance(layer, nn.BatchNorm | nn.BatchNorm2D | nn.LayerNorm):
            draw(layer.weight, 1, 0.1)
            draw(layer.bias, 0, 0.1)
            if not isinstance(layer, nn.LayerNorm):
                hooks.append(layer.register_forward_pre_hook(set_statistics))
        elif isinstance(layer, nn.Embedding):
            draw(layer.weight, 0, 1)
    feeds = []
    for spec in inputs:
        shape = [1 if len(spec["shape"]) > 2 else 16, *spec["shape"][1:]]
        feeds.append(rng.integers(0, spec["range"][1], shape) if "range" in spec else rng.standard_normal(shape, "f"))
    with paddle.no_grad():
        model(*map(paddle.to_tensor, feeds))
    for hook in hooks:
        hook.remove()


def export(name: str, folder: Path) -> None:
    build, inputs = MODELS[name]
    paddle.seed(0)
    np.random.seed(0)
    with paddle.utils.unique_name.guard():
        model = build()
        model.eval()
        randomise(model, inputs)
        specs = []
        for spec in inputs:
            shape = [None if axis in spec["free_axes"] else size for axis, size in enumerate(spec["shape"])]
            specs.append(paddle.static.InputSpec(shape, spec["dtype"], spec["name"]))
        paddle.jit.save(_Exported(model), str(folder / "model"), specs)
    (folder / "model.pdiparams.info").unlink(missing_ok=True)
    finish(folder, inputs, name in held_out())


class _Exported(nn.Layer):  # type: ignore[misc,name-defined]
    """Gives a model the named parameters that Paddle's exporter needs, and has it traced rather than translated."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, first: Any, second: Any = None, third: Any = None) -> Any:
        return self.trace(first, second, third)

    @paddle.jit.not_to_static  # type: ignore[untyped-decorator]
    def trace(self, *inputs: Any) -> Any:
        return self.model(*(x for x in inputs if x is not None))


def quantize(source: Path, folder: Path) -> None:
    """Adds a model's int8 form, by Paddle's post-training quantization on random images."""
    inputs = json.loads((source / "spec.json").read_text())["inputs"]
    images = np.random.default_rng(0).standard_normal((4, *inputs[0]["shape"][1:]), "f")
    paddle.enable_static()
    calibration = importlib.import_module("paddle.static.quantization").PostTrainingQuantization(
        paddle.static.Executor(paddle.CPUPlace()),
        str(source),
        model_filename="model.pdmodel",
        params_filename="model.pdiparams",
        data_loader=paddle.io.DataLoader(
            [[image] for image in images], [_feed(inputs[0])], return_list=False, batch_size=4
        ),
        algo="abs_max",
        onnx_format=True,
    )
    calibration.quantize()
    calibration.save_quantized_model(str(folder), "model.pdmodel", "model.pdiparams")
    paddle.disable_static()
    finish(folder, inputs, False, quantizes=source.name)


def _feed(spec: Input) -> Any:
    with paddle.static.program_guard(paddle.static.Program()):
        return paddle.static.data(spec["name"], [None, *spec["shape"][1:]], spec["dtype"])


def link(source: Path, sample: str, folder: Path) -> None:
    """Adds an existing model of images by symbolic links. A `sample` of 3x64x96/32 has a free width in steps of 32.

    A trained model may answer noise with zeros, so the benchmark tiles the inputs in `case.npz`. Without that file,
    the model's one input must be named `x`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    case = source / "case.npz"
    for name in (program_in(source).name, "model.pdiparams", *[case.name] * case.exists()):
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to((source / name).resolve(strict=True))
    sizes, _, multiple = sample.partition("/")
    image = floats(*map(int, sizes.split("x")), free=[3] * bool(multiple)) | {"multiple": int(multiple or 1)}
    recorded = {key[3:]: x for key, x in (np.load(case) if case.exists() else {}).items() if key.startswith("in/")}
    inputs = [(image if x.ndim == 4 else floats(*x.shape[1:])) | {"name": name} for name, x in recorded.items()]
    finish(folder, inputs or [image], False)


def program_in(folder: Path) -> Path:
    return folder / ("model.json" if (folder / "model.json").exists() else "model.pdmodel")


def finish(folder: Path, inputs: Sequence[Input], is_held_out: bool, quantizes: str = "") -> None:
    """Writes the ONNX file and the spec. The converter has its own process, since it aborts on what it lacks."""
    files = [program_in(folder), folder / "model.pdiparams", folder / "model.onnx"]
    files[-1].unlink(missing_ok=True)
    done = subprocess.run([sys.executable, "-c", _CONVERT, *files], capture_output=True, text=True)
    (folder / "spec.json").write_text(
        json.dumps({"held_out": is_held_out, "inputs": inputs, "quantizes": quantizes}) + "\n"
    )
    problem = "" if files[-1].exists() else f": no ONNX file: {(done.stdout + done.stderr).strip()[-300:]}"
    print(f"{folder.name}{' (held out)' * is_held_out}{problem}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the models go")
    parser.add_argument("--only", nargs="*", choices=MODELS, default=list(MODELS), metavar="NAME")
    parser.add_argument(
        "--link", nargs=2, action="append", default=[], metavar=("FOLDER", "CxHxW[/STEP]"), help="add an existing model"
    )
    options = parser.parse_args()
    for name in options.only:
        export(name, options.folder / name)
        if name in QUANTIZED:
            quantize(options.folder / name, options.folder / f"{name}_int8")
    for source, sample in options.link:
        link(Path(source), sample, options.folder / Path(source).name)


if __name__ == "__main__":
    main()
