"""Exports models of torchvision, timm and transformers by both of PyTorch's exporters, and compares the results.

    python torch_models.py models/ [--only NAME ...]

Each model gets a folder that the speed benchmarks read, with "_script" after its name for the TorchScript exporter's.
blobflow then runs the file at two batch sizes and lengths, neither of which the exporter saw. Weights are seeded,
unless the name ends in "_trained": those come from Hugging Face.
"""

import argparse
import contextlib
import importlib
import io
import json
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import blobflow as bf

Input = dict[str, Any]  # as in spec.json
EXPORTERS = {"": True, "_script": False}  # whether each is the one built on torch.export
TOLERANCE = 1e-4  # of the relative L2 error
_LARGEST = 512  # the free sizes go no further


def image(size: int = 224, free: Sequence[int] = ()) -> list[Input]:
    return [{"name": "x", "dtype": "float32", "shape": [1, 3, size, size], "free_axes": [0, *free]}]


def text(length: int = 128) -> list[Input]:
    common = {"dtype": "int64", "shape": [1, length], "free_axes": [0, 1]}
    return [{"name": "input_ids", "range": [5, 1000], **common}, {"name": "attention_mask", "range": [1, 2], **common}]


def vision(name: str, **options: Any) -> Any:
    return importlib.import_module("torchvision.models").get_model(name, **options)


def timm(name: str, **options: Any) -> Any:
    return importlib.import_module("timm").create_model(name, **options)


def transformer(kind: str, part: str = "", **options: Any) -> Any:
    library = importlib.import_module("transformers")
    model = library.AutoModel.from_config(library.AutoConfig.for_model(kind, **options))
    model.config.use_cache = False
    return getattr(model, part) if part else model


def pretrained(name: str) -> Any:
    return importlib.import_module("transformers").AutoModel.from_pretrained(name)


_SMALL: dict[str, Any] = {
    "hidden_size": 384,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "intermediate_size": 1024,
}
_TEXT = {**_SMALL, "vocab_size": 8000}
_DECODER = {**_TEXT, "num_key_value_heads": 2}
_SPEECH = [{"name": "x", "dtype": "float32", "shape": [1, 16000], "free_axes": [0]}]
_MELS = [{"name": "x", "dtype": "float32", "shape": [1, 80, 3000], "free_axes": [0]}]
MODELS: dict[str, tuple[Callable[[], Any], list[Input]]] = {
    "tv_googlenet": (partial(vision, "googlenet", aux_logits=False, init_weights=False), image()),
    "tv_mnasnet": (partial(vision, "mnasnet1_0"), image()),
    "tv_mobilenet_v3_small": (partial(vision, "mobilenet_v3_small"), image()),
    "tv_regnet_y": (partial(vision, "regnet_y_400mf"), image()),
    "tv_resnet34": (partial(vision, "resnet34"), image()),
    "tv_shufflenet": (partial(vision, "shufflenet_v2_x0_5"), image()),
    "tv_squeezenet": (partial(vision, "squeezenet1_1"), image()),
    "tv_lraspp": (partial(vision, "lraspp_mobilenet_v3_large", weights_backbone=None), image(256, free=[3])),
    "tv_deeplab": (partial(vision, "deeplabv3_mobilenet_v3_large", weights_backbone=None), image(256)),
    "timm_convnext": (partial(timm, "convnext_atto"), image()),
    "timm_convnext_v2": (partial(timm, "convnextv2_atto"), image()),
    "timm_deit": (partial(timm, "deit_tiny_patch16_224"), image()),
    "timm_efficientnet": (partial(timm, "tf_efficientnet_b0"), image()),
    "timm_ghostnet": (partial(timm, "ghostnet_100"), image()),
    "timm_mixer": (partial(timm, "mixer_s32_224"), image()),
    "timm_mobilenet_v4": (partial(timm, "mobilenetv4_conv_small"), image()),
    "timm_poolformer": (partial(timm, "poolformer_s12"), image()),
    "timm_repvgg": (partial(timm, "repvgg_a0"), image()),
    "timm_swin": (partial(timm, "swin_tiny_patch4_window7_224"), image()),
    "timm_resnet18_trained": (partial(timm, "resnet18.a1_in1k", pretrained=True), image()),
    "hf_albert": (partial(transformer, "albert", **_TEXT), text()),
    "hf_bart_encoder": (
        partial(
            transformer,
            "bart",
            "encoder",
            d_model=384,
            encoder_layers=4,
            decoder_layers=1,
            encoder_ffn_dim=1024,
            encoder_attention_heads=6,
            decoder_attention_heads=6,
            vocab_size=8000,
        ),
        text(),
    ),
    "hf_clip_text": (partial(transformer, "clip_text_model", max_position_embeddings=_LARGEST, **_TEXT), text(64)),
    "hf_deberta": (partial(transformer, "deberta-v2", **_TEXT), text()),
    "hf_distilbert": (partial(transformer, "distilbert", vocab_size=8000), text()),
    "hf_gpt2": (partial(transformer, "gpt2", n_embd=384, n_layer=4, n_head=6, vocab_size=8000), text()),
    "hf_llama": (partial(transformer, "llama", **_DECODER), text()),
    "hf_qwen2": (partial(transformer, "qwen2", **_DECODER), text()),
    "hf_roberta": (partial(transformer, "roberta", **_TEXT), text()),
    "hf_t5_encoder": (partial(transformer, "t5", "encoder", num_layers=4, vocab_size=8000), text()),
    "hf_dinov2": (partial(transformer, "dinov2", hidden_size=384, num_hidden_layers=4, num_attention_heads=6), image()),
    "hf_segformer": (partial(transformer, "segformer"), image(256)),
    "hf_wav2vec2": (partial(transformer, "wav2vec2", **_SMALL), _SPEECH),
    "hf_whisper_encoder": (partial(transformer, "whisper", "encoder", encoder_layers=2, decoder_layers=1), _MELS),
    "hf_minilm_trained": (partial(pretrained, "sentence-transformers/all-MiniLM-L6-v2"), text()),
}


class FirstOutput(torch.nn.Module):  # type: ignore[misc]
    """Gives a model named inputs and one output."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Any, attention_mask: Any = None) -> Any:
        y = self.model(x) if attention_mask is None else self.model(x, attention_mask=attention_mask)
        return y if isinstance(y, torch.Tensor) else next(iter(y.values()))


def feeds(inputs: Sequence[Input], batch: int, change: int = 0) -> dict[str, Any]:
    """Returns seeded inputs, with `change` added to each free length. Every second sample's mask ends early."""
    rng, arrays = np.random.default_rng(batch), {}
    for entry in inputs:
        shape = [batch, *(size + change * (axis in entry["free_axes"]) for axis, size in enumerate(entry["shape"]))]
        del shape[1]
        array = rng.integers(*entry["range"], shape) if "range" in entry else rng.standard_normal(shape, np.float32)  # type: ignore[call-overload]
        if entry["name"] == "attention_mask":
            array[1::2, -5:] = 0
        arrays[entry["name"]] = array
    return arrays


def seeded(build: Callable[[], Any], inputs: Sequence[Input], is_trained: bool = False) -> Any:
    """Builds a model. Unless it is trained, no parameter is left at zero, and batch norms learn their statistics."""
    torch.manual_seed(0)
    model = FirstOutput(build()).eval().requires_grad_(False)
    if not is_trained:
        for parameter in model.parameters():
            if parameter.abs().max() < 1e-4:  # it would switch a branch off
                parameter.normal_(0, 0.1)
        norms = [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
        for layer in norms:
            layer.train().momentum = 1
        if norms:
            model(*map(torch.from_numpy, feeds(inputs, 4).values()))
        for layer in norms:  # subtracting the whole mean would make a deep random net amplify rounding errors
            layer.running_var = layer.running_var + layer.running_mean**2 + 0.01 * layer.running_var.mean()
            layer.running_mean *= 0.3
    return model.eval()


def export(model: Any, inputs: Sequence[Input], folder: Path, dynamo: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    example, names = tuple(map(torch.from_numpy, feeds(inputs, 2).values())), [entry["name"] for entry in inputs]
    if dynamo:
        free: Any = [dict.fromkeys(entry["free_axes"], torch.export.Dim.DYNAMIC) for entry in inputs]
        options = {"dynamic_shapes": free, "external_data": False, "verbose": False}
    else:
        free = {entry["name"]: {axis: f"size{axis}" for axis in entry["free_axes"]} for entry in inputs}
        options = {"dynamic_axes": free, "opset_version": 17}
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(model, example, folder / "model.onnx", input_names=names, dynamo=dynamo, **options)
    model.eval()
    (folder / "spec.json").write_text(json.dumps({"inputs": inputs}) + "\n")


def record(model: Any, inputs: Sequence[Input], folder: Path) -> None:
    """Saves PyTorch's results at sizes that the exporter did not see."""
    cases = [feeds(inputs, 1, 16), feeds(inputs, 3, -32)]
    np.savez(folder / "torch.npz", *(model(*map(torch.from_numpy, case.values())).numpy() for case in cases))


def error(folder: Path, device: str = "cpu") -> float:
    """Returns blobflow's largest relative L2 error against the recorded results."""
    inputs, model, errors = json.loads((folder / "spec.json").read_text())["inputs"], bf.load(folder, device), []
    for case, wanted in zip(
        [feeds(inputs, 1, 16), feeds(inputs, 3, -32)], np.load(folder / "torch.npz").values(), strict=True
    ):
        (got,) = model.run(case).values()
        errors.append(np.linalg.norm(got - wanted) / np.linalg.norm(wanted) if got.shape == wanted.shape else np.inf)
    return float(np.array(errors).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the models go. One that is there is only compared")
    parser.add_argument("--only", nargs="*", choices=MODELS, default=list(MODELS), metavar="NAME")
    options = parser.parse_args()
    for name in options.only:
        (build, inputs), model = MODELS[name], None
        for suffix, dynamo in EXPORTERS.items():
            folder, step = options.folder / f"{name}{suffix}", "PyTorch failed"
            try:
                if not (folder / "torch.npz").exists():
                    model = model or seeded(build, inputs, name.endswith("_trained"))
                    export(model, inputs, folder, dynamo)
                    record(model, inputs, folder)
                step = "FAILED"
                outcome = f"{'matches' if (found := error(folder)) < TOLERANCE else 'DIFFERS'}: {found:.1e}"
            except Exception as failure:
                outcome = f"{step}: {' '.join(str(failure).split())[:300]}"
            print(f"{folder.name} {outcome}", flush=True)


if __name__ == "__main__":
    main()
