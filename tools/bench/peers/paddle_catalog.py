"""The models that paddle_suites.py exports, from PaddleClas, PaddleSeg, PaddleDetection, PaddleNLP and PaddleX."""

import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

paddle: Any = importlib.import_module("paddle")

# The suites import these for data, training and downloads. No model needs them.
_UNUSED = """cv2 sklearn skimage pycocotools tqdm requests filelock visualdl prettytable colorama colorlog jieba
    sentencepiece datasets huggingface_hub aistudio_sdk safetensors terminaltables shapely matplotlib lap motmetrics
    numba pyclipper typeguard multiprocess dill seqeval pandas easydict faiss ujson regex rich mpl_toolkits"""


class _StandIns:
    """An import hook that supplies an empty module for each of _UNUSED that is not installed."""

    def find_spec(self, name: str, *_: Any) -> Any:
        if name.partition(".")[0] in _UNUSED.split():
            return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: Any) -> Any:
        return mock.MagicMock(__path__=[], __spec__=spec, __version__="0")

    def exec_module(self, module: Any) -> None:
        pass


sys.meta_path.append(_StandIns())
vars(np).update(int=int, float=float, product=np.prod)  # the suites are older than NumPy 2
_TASKS = ["common", "image_classification", "text_detection", "text_recognition"]
_BARE = ["paddleclas", "paddlenlp", "ppdet", "paddlex", "paddlex.inference", "paddlex.inference.models"]
for _name in _BARE + [f"{_BARE[-1]}.{task}" for task in _TASKS]:  # whose own __init__ imports servers and trainers
    sys.modules[_name] = importlib.util.module_from_spec(importlib.util.find_spec(_name))  # type: ignore[arg-type]
sys.path.append(sys.modules["paddleclas"].__path__[0])
vars(sys.modules["paddlenlp"]).update(__version__="2.6.1")


@paddle.jit.not_to_static  # type: ignore[untyped-decorator]
def _concat(x: Any, axis: int = 0, concat: Any = paddle.concat) -> Any:
    """Stands in for paddle.concat. The suites expect an element of a vector to be a vector."""
    if isinstance(x, list | tuple):
        return concat([part if part.shape else part.reshape([1]) for part in x], axis)
    return concat(x, axis)  # of a tensor array


paddle.concat = _concat
paddle.Tensor.__int__ = lambda tensor: int(tensor.item())  # NumPy 2 converts only 0-d arrays
paddle.Tensor.__float__ = lambda tensor: float(tensor.item())
paddle.Tensor.__index__ = paddle.Tensor.__int__


@dataclass(frozen=True)
class Entry:
    """A model. Its second run has a batch of 2 if `batches`, and other sizes if `free`."""

    package: str
    make: Callable[[Any], Any]  # is given the package
    releases: str  # the major releases of Paddle that export it
    size: Sequence[int]  # of an image, or of a sequence of tokens
    free: bool = True
    batches: bool = True
    inputs: Sequence[str] = ("x",)
    takes_dict: bool = False
    converts: bool = True  # to an ONNX file with the same results, by paddle2onnx

    def build(self) -> Any:
        return self.make(self.imported())

    def imported(self) -> Any:
        if self.package.startswith("paddlenlp"):
            importlib.import_module("paddlenlp.data")  # its circular imports resolve only in this order
        return importlib.import_module(self.package)

    def free_axes(self, feed: str) -> list[int]:
        sizes = [] if not self.free or feed in ("im_shape", "scale_factor") else [1] if len(self.size) == 1 else [2, 3]
        return [0, *sizes]

    def feeds(self, run: int) -> dict[str, Any]:
        rng, batch = np.random.default_rng(run), 1 + run * self.batches
        size = [length + 32 * run * self.free * (axis + 1) for axis, length in enumerate(self.size)]
        if len(size) == 1:
            ends = {"input_ids": 1000, "token_type_ids": 2}
            feeds = {name: rng.integers(ends[name] // 200, ends[name], (batch, *size)) for name in self.inputs}
            feeds["input_ids"][1:, -5:] = 0  # padding
            return feeds
        others = {"im_shape": np.array([size] * batch, "f"), "scale_factor": np.full((batch, 2), 0.5, "f")}
        return {name: others.get(name, rng.standard_normal((batch, 3, *size), "f")) for name in self.inputs}


def classifier(name: str, releases: str, size: Sequence[int] = (64, 64), free: bool = True, **options: Any) -> Entry:
    def make(package: Any) -> Any:
        importlib.import_module("ppcls.utils.logger").init_logger()
        *module, attribute = name.split(".")
        return getattr(getattr(package.model_zoo, module[0]) if module else package, attribute)(**options)

    return Entry("ppcls.arch.backbone", make, releases, size, free)


def segmenter(name: str, releases: str, backbone: str = "", size: int = 64, free: bool = True, **options: Any) -> Entry:
    def make(package: Any) -> Any:
        parts = {"backbone": getattr(package.backbones, backbone)()} if backbone else {}
        return getattr(package, name)(num_classes=19, **parts, **options)

    return Entry("paddleseg.models", make, releases, (size, size), free)


def document_model(module: str, name: str, size: Sequence[int], free: bool = True, **options: Any) -> Entry:
    """A model of PaddleX, which holds PaddleOCR's architectures. Its own `forward` takes and gives NumPy arrays."""

    def make(package: Any) -> Any:
        kind = getattr(package, name)
        whole = kind(kind.config_class(**options))
        return paddle.nn.Sequential(whole.model, whole.head)

    return Entry(f"paddlex.inference.models.{module.replace('.', '.modeling.')}", make, "3", size, free)


_SMALL = {"vocab_size": 1000, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def language(family: str, head: str, releases: str, segments: bool = False, length: int = 16, **options: Any) -> Entry:
    def make(package: Any) -> Any:
        config = getattr(package, f"{family}Config")(**{**_SMALL, "intermediate_size": 128, **options})
        return getattr(package, family + head)(config)

    inputs = ("input_ids", "token_type_ids")[: 1 + segments]
    return Entry("paddlenlp.transformers", make, releases, (length,), inputs=inputs)


@paddle.jit.not_to_static  # type: ignore[untyped-decorator]
def _multiclass_nms(bboxes: Any, scores: Any, **given: Any) -> Any:
    """Stands in for PaddleDetection 2.6's function, which cannot emit into a Paddle 3 program."""
    limits = (given[name] for name in ("score_threshold", "nms_top_k", "keep_top_k", "nms_threshold", "normalized"))
    rows, _, counts = paddle._C_ops.multiclass_nms3(
        bboxes, scores, given.get("rois_num"), *limits, given["nms_eta"], given.get("background_label", -1)
    )
    return rows, counts, None


def detector(name: str, releases: str, size: int = 96, fused: bool = False, **options: Any) -> Entry:
    """Builds a section of paddle_detectors.yml, as PaddleDetection builds one of its configuration files."""

    def make(package: Any) -> Any:
        if not paddle.__version__.startswith("2"):
            package.ops.multiclass_nms = _multiclass_nms
            package.ops.matrix_nms = paddle.vision.ops.matrix_nms
        workspace = importlib.import_module("ppdet.core.workspace")
        text = Path(__file__).with_name("paddle_detectors.yml").read_text()
        config = importlib.import_module("yaml").safe_load(text)[name]
        workspace.merge_config({"num_classes": 5, **config})
        model = workspace.create(config["architecture"])
        model.deploy = True
        for layer in model.sublayers() * fused:  # as PaddleDetection's exporter merges parallel convolutions
            if hasattr(layer, "convert_to_deploy"):
                layer.convert_to_deploy()
        return model

    inputs = ("image", "im_shape", "scale_factor")
    return replace(Entry("ppdet.modeling", make, releases, (size, size), inputs=inputs, takes_dict=True), **options)


FIXED: dict[str, Any] = {"size": (224, 224), "free": False}
_POINTREND: dict[str, Any] = {"fpn_inplanes": [64, 128, 256, 512], "point_subdivision_num_points": 64}
_BART: dict[str, Any] = {"d_model": 48, "encoder_layers": 1, "decoder_layers": 1}
CLASSES = "ForSequenceClassification"
MODELS = {
    "pp_lcnet_v2": classifier("PPLCNetV2_small", "23"),
    "pp_hgnet_v2": classifier("PPHGNetV2_B0", "23"),
    "ghostnet": classifier("GhostNet_x0_5", "23"),
    "mixnet": classifier("MixNet_S", "23", **FIXED),
    "rexnet": classifier("ReXNet_1_0", "23"),
    "rednet": classifier("RedNet26", "23", (64, 64), False),
    "resnest": classifier("ResNeSt50_fast_1s1x64d", "23"),
    "fasternet": classifier("FasterNet_T0", "23"),
    "peleenet": classifier("PeleeNet", "23", free=False),
    "van": classifier("VAN_B0", "23", free=False),
    "pvt_v2": classifier("PVT_V2_B0", "23", **FIXED),
    "mobilevit_v2": classifier("MobileViTV2_x0_5", "2", free=False),
    "svtr": classifier("SVTR_tiny", "23", (32, 100), False),
    "tnt": classifier("tnt.TNT", "23", free=False, img_size=64, embed_dim=96, in_dim=6, in_num_head=2, depth=2),
    "cswin": classifier("cswin_transformer.CSwinTransformer", "23", **FIXED, embed_dim=32, depths=[1, 1, 2, 1]),
    "twins": classifier("alt_gvt_small", "23", **FIXED),
    "hrnet": classifier("HRNet_W18_C", "23"),
    "dpn": classifier("DPN68", "23"),
    "res2net": classifier("Res2Net50_26w_4s", "23"),
    "efficientnet": classifier("EfficientNetB0_small", "23", **FIXED),
    "xception": classifier("Xception41_deeplab", "23"),
    "hardnet": classifier("HarDNet39_ds", "23"),
    "esnet": classifier("ESNet_x0_25", "23", **FIXED),
    "nextvit": classifier("NextViT_small_224", "23", **FIXED),
    "uniformer": classifier("UniFormer_small", "23", **FIXED, pretrained=False),
    "cvt": classifier("CvT_13_224", "23", **FIXED),
    "dsnet": classifier("DSNet_tiny", "23", **FIXED),
    "bisenet_v2": segmenter("BiSeNetV2", "23"),
    "u2net": segmenter("U2Netp", "23"),
    "pspnet": segmenter("PSPNet", "23", "ResNet18_vd"),
    "danet": segmenter("DANet", "23", "ResNet18_vd", backbone_indices=(2, 3)),
    "ann": segmenter("ANN", "23", "ResNet18_vd"),
    "encnet": segmenter("ENCNet", "23", "ResNet18_vd"),
    "espnet_v2": segmenter("ESPNetV2", "23", size=128),
    "ddrnet": segmenter("DDRNet_23", "23", size=128, free=False),
    "fast_scnn": segmenter("FastSCNN", "23", size=192),
    "enet": segmenter("ENet", "23"),
    "segnet": segmenter("SegNet", "3", free=False),
    "deeplab_v3p": segmenter("DeepLabV3P", "23", "ResNet18_vd"),
    "ocrnet": segmenter("OCRNet", "23", "ResNet18_vd", backbone_indices=(2, 3), ocr_mid_channels=64),
    "dnlnet": segmenter("DNLNet", "23", "ResNet18_vd", enable_auxiliary_loss=False),
    "emanet": segmenter("EMANet", "23", "ResNet18_vd", enable_auxiliary_loss=False),
    "ccnet": segmenter("CCNet", "23", "ResNet18_vd"),
    "sfnet": segmenter("SFNet", "2", "ResNet18_vd", backbone_indices=(0, 1, 2, 3)),
    "pointrend": segmenter("PointRend", "2", "ResNet18_vd", backbone_indices=(0, 1, 2, 3), **_POINTREND),
    "segformer": segmenter("SegFormer", "23", "MixVisionTransformer_B0", embedding_dim=64),
    "topformer": segmenter("TopFormer", "23", "TopTransformer_Tiny", 128),
    "pp_humanseg": segmenter("PPHumanSegLite", "23"),
    "ocrv5_rec": document_model("text_recognition.pp_ocrv5_mobile_rec", "PPOCRV5MobileRec", (48, 160), False),
    "ocrv6_rec": document_model("text_recognition.pp_ocrv6_tiny_rec", "PPOCRV6TinyRec", (48, 160), False),
    "ocrv6_det": document_model("text_detection.pp_ocrv6_small_det", "PPOCRV6SmallDet", (96, 96)),
    "ernie": language("Ernie", CLASSES, "23", True, use_task_id=True),
    "roberta": language("Roberta", "ForQuestionAnswering", "23", True),
    "albert": language("Albert", "ForMaskedLM", "23"),
    "electra": language("Electra", "ForTokenClassification", "23", True),
    "ernie_m": language("ErnieM", CLASSES, "23"),
    "roformer": language("RoFormer", CLASSES, "23", True, embedding_size=64),
    "mpnet": language("MPNet", CLASSES, "23"),
    "convbert": language("ConvBert", CLASSES, "23", True, embedding_size=64),
    "xlnet": language("XLNet", CLASSES, "23", True, d_model=64, n_layer=2, n_head=4, d_head=16, d_inner=128),
    "gpt": language("GPT", "LMHeadModel", "2"),
    "llama": language("Llama", "Model", "2"),
    "bloom": language("Bloom", "Model", "2", n_layer=2, n_head=4),
    "bart": language("Bart", "Model", "23", **_BART),
    "t5": language("T5", "EncoderModel", "23", d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4),
    "mobilebert": language("MobileBert", CLASSES, "23", True, embedding_size=32, intra_bottleneck_size=32),
    "nezha": language("NeZha", CLASSES, "3", True, use_relative_position=True),
    "fnet": language("FNet", CLASSES, "23", True),
    "nystromformer": language("Nystromformer", CLASSES, "23", True),
    "squeezebert": language("SqueezeBert", CLASSES, "23", True, embedding_size=64),
    "gau_alpha": language("GAUAlpha", CLASSES, "23", True),
    "xlm": language("XLM", CLASSES, "23", emb_dim=64, n_layers=2, n_heads=4),
    "opt": language("OPT", "Model", "2", word_embed_proj_dim=64),
    "ppyoloe": detector("ppyoloe", "2", 192, inputs=("image", "scale_factor")),
    "ppyolo": detector("ppyolo", "23"),
    "fcos": detector("fcos", "23", inputs=("image", "scale_factor")),
    "retinanet": detector("retinanet", "23", batches=False),
    "ttfnet": detector("ttfnet", "23", batches=False),
    "centernet": detector("centernet", "23", batches=False),
    "blazeface": detector("blazeface", "2"),
    "faster_rcnn": detector("faster_rcnn", "23", 128),
    "mask_rcnn": detector("mask_rcnn", "23", 128),
    "detr": detector("detr", "23"),
    "deformable_detr": detector("deformable_detr", "2"),
    "dino": detector("dino", "2"),
    "gfl": detector("gfl", "2", batches=False),
    "tood": detector("tood", "23"),
    "cascade_rcnn": detector("cascade_rcnn", "23", 128, batches=False),
    "tinypose": detector("tinypose", "23", 64, free=False, inputs=("image",)),
}  # fmt: skip
_NANO = {"vocab_size": 40000, "hidden_size": 312, "num_hidden_layers": 4, "num_attention_heads": 12}
BENCHMARKS = {
    "ernie_nano": language("Ernie", CLASSES, "2", True, 128, **_NANO, intermediate_size=1248, use_task_id=True),
    "ppyoloe_s": detector("ppyoloe_s", "2", 640, fused=True, free=False),
    "ppyolo_r18": detector("ppyolo_r18", "2", 416, converts=False),
    "bisenet_v2": segmenter("BiSeNetV2", "2", size=512, free=False),
    "pvt_v2_b0": classifier("PVT_V2_B0", "2", **FIXED),
    "deit_tiny": classifier("DeiT_tiny_patch16_224", "2", **FIXED),
    "pp_hgnet_v2_b0": classifier("PPHGNetV2_B0", "3", **FIXED),
}
