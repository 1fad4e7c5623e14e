"""Rules for suppression, proposals and RoI pooling.

Paddle says which image a row belongs to by a tensor of counts, and earlier by a LoD. The operators take counts, and a
result gets a LoD where Paddle gives it one.
"""

from typing import Any

from blobflow.importers.paddle.rules import NotTranslated, rule
from blobflow.importers.paddle.writer import NetWriter
from blobflow.proto.errors import NetError


def rows_of(net: NetWriter, name: str) -> str:
    """The blob without its LoD, which would keep its consumers out of native launches."""
    return net.op("CopyLoD", [name, net.vector([0])]) if net.spec(name).lod_level else name


def counts_of(net: NetWriter, rows: str, counts: str | None = None) -> str:
    return counts or net.op("LoDToCounts", [rows])


def _limit(count: int, least: int = 0) -> int | None:
    return count if count >= least else None


def _emit(
    net: NetWriter, kind: str, inputs: list[str], outputs: list[str | None], with_lod: int = 0, **arguments: Any
) -> None:
    """Adds an operator whose last output is the images' counts. The first `with_lod` outputs get those as a LoD."""
    names = [name if name and i >= with_lod else net.fresh() for i, name in enumerate(outputs)]
    net.ops(kind, inputs, names, **{name: value for name, value in arguments.items() if value is not None})
    for rows, name in zip(names[:with_lod], outputs, strict=False):
        if name:
            net.op("CountsToLoD", [rows, names[-1]], name)


def _multiclass_rule(name: str, has_lod: bool) -> None:
    @rule(name)
    def multiclass_nms(
        net: NetWriter,
        BBoxes: str,
        Scores: str,
        RoisNum: str | None,
        Out: str,
        Index: str | None,
        NmsRoisNum: str | None,
        *,
        score_threshold: float,
        nms_top_k: int,
        keep_top_k: int,
        nms_threshold: float = 0.3,
        nms_eta: float = 1.0,
        background_label: int = 0,
        normalized: bool = True,
    ) -> None:
        if net.shape(BBoxes)[-1] in (8, 16, 24, 32):
            raise NotTranslated("polygons as BBoxes")
        counts = [counts_of(net, BBoxes, RoisNum)] if net.rank(Scores) == 2 else []
        _emit(
            net,
            "MulticlassNMS",
            [BBoxes, Scores, *counts],
            [Out, Index, NmsRoisNum],
            2 if has_lod or not NmsRoisNum else 0,
            iou_threshold=nms_threshold,
            eta=nms_eta,
            marks_empty=not Index,
            **_selection(score_threshold, nms_top_k, keep_top_k, background_label, normalized),
        )


_multiclass_rule("multiclass_nms", True)
_multiclass_rule("multiclass_nms2", True)
_multiclass_rule("multiclass_nms3", False)


def _selection(threshold: float, tried: int, kept: int, background: int, normalized: bool) -> dict[str, Any]:
    limits = {"score_threshold": threshold, "tried_per_class": _limit(tried), "max_per_image": _limit(kept)}
    return limits | {"background": background, "plus_one": not normalized, "overlap": "paddle"}


@rule()
def matrix_nms(
    net: NetWriter,
    BBoxes: str,
    Scores: str,
    Out: str,
    Index: str | None,
    RoisNum: str | None,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    post_threshold: float = 0.0,
    use_gaussian: bool = False,
    gaussian_sigma: float = 2.0,
    background_label: int = 0,
    normalized: bool = True,
) -> None:
    arguments = _selection(score_threshold, nms_top_k, keep_top_k, background_label, normalized)
    arguments |= {"post_threshold": post_threshold, "sigma": gaussian_sigma if use_gaussian else None}
    _emit(net, "MatrixNMS", [BBoxes, Scores], [Out, Index, RoisNum], **arguments)


@rule()
def nms(net: NetWriter, Boxes: str, KeepBoxesIdxs: str, *, iou_threshold: float = 1.0) -> None:
    if 0 < net.release < 2004000:
        raise NotTranslated("the padded result of Paddle 2.3")
    selected = net.op("NonMaxSuppression", [net.op("ExpandDims", [Boxes], dims=[0])], iou_threshold=iou_threshold)
    net.op("SliceAxes", [selected], KeepBoxesIdxs, axes=[1], starts=[2], ends=[3], drop=[1])


@rule("generate_proposals", "generate_proposals_v2")
def generate_proposals(
    net: NetWriter,
    Scores: str,
    BboxDeltas: str,
    ImInfo: str | None,
    ImShape: str | None,
    Anchors: str,
    Variances: str,
    RpnRois: str,
    RpnRoiProbs: str,
    RpnRoisNum: str | None,
    *,
    pre_nms_topN: int,
    post_nms_topN: int,
    nms_thresh: float,
    min_size: float,
    eta: float,
    pixel_offset: bool = True,
) -> None:
    if not (sizes := ImInfo or ImShape):
        raise NetError("it needs ImInfo or ImShape")
    _emit(
        net,
        "ProposeRegions",
        [Scores, BboxDeltas, sizes, Anchors, Variances],
        [RpnRois, RpnRoiProbs, RpnRoisNum],
        2 if ImInfo or not RpnRoisNum else 0,
        tried=_limit(pre_nms_topN, 1),
        max_per_image=_limit(post_nms_topN, 1),
        iou_threshold=nms_thresh,
        eta=eta,
        min_size=max(min_size, 1.0),
        plus_one=pixel_offset,
        scaled=bool(ImInfo),
    )


@rule()
def retinanet_detection_output(
    net: NetWriter,
    BBoxes: list[str],
    Scores: list[str],
    Anchors: list[str],
    ImInfo: str,
    Out: str,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float,
    nms_eta: float,
) -> None:
    if not len(BBoxes) == len(Scores) == len(Anchors):
        raise NetError("it needs BBoxes, Scores and Anchors for each level")
    limits = {"score_threshold": score_threshold, "tried": _limit(nms_top_k), "max_per_image": _limit(keep_top_k)}
    inputs = [ImInfo, *BBoxes, *Scores, *Anchors]
    _emit(net, "RetinaNetDetections", inputs, [Out, None], 1, iou_threshold=nms_threshold, eta=nms_eta, **limits)


@rule()
def collect_fpn_proposals(
    net: NetWriter,
    MultiLevelRois: list[str],
    MultiLevelScores: list[str],
    MultiLevelRoIsNum: list[str],
    FpnRois: str,
    RoisNum: str | None,
    *,
    post_nms_topN: int,
) -> None:
    counts = MultiLevelRoIsNum or [counts_of(net, rois) for rois in MultiLevelRois]
    rows = [net.op("Concat", [rows_of(net, x) for x in each], axis=0) for each in (MultiLevelRois, MultiLevelScores)]
    inputs = [*rows, net.op("Concat", counts, axis=0, add_axis=True)]
    _emit(net, "CollectRegions", inputs, [FpnRois, RoisNum], 1, limit=post_nms_topN)


@rule()
def distribute_fpn_proposals(
    net: NetWriter,
    FpnRois: str,
    RoisNum: str | None,
    MultiFpnRois: list[str],
    RestoreIndex: str,
    MultiLevelRoIsNum: list[str],
    *,
    min_level: int,
    max_level: int,
    refer_level: int,
    refer_scale: int,
    pixel_offset: bool = True,
) -> None:
    if len(MultiFpnRois) != max_level - min_level + 1 or len(MultiLevelRoIsNum) not in (0, len(MultiFpnRois)):
        raise NetError(f"its outputs do not match the levels from {min_level} to {max_level}")
    _, counts, *levels = net.ops(
        "DistributeRegions",
        [FpnRois, counts_of(net, FpnRois, RoisNum)],
        [RestoreIndex, net.fresh(), *(net.fresh() for _ in MultiFpnRois)],
        min_level=min_level,
        canonical_level=refer_level,
        canonical_scale=refer_scale,
        plus_one=pixel_offset,
    )
    each = net.ops("Split", [counts], MultiLevelRoIsNum or [net.fresh() for _ in levels], axis=0, add_axis=True)
    for rows, own_counts, name in zip(levels, each, MultiFpnRois, strict=True):
        net.op("CountsToLoD", [rows, own_counts], name)


def _pool(net: NetWriter, kind: str, x: str, rois: str, counts: str | None, output: str, **arguments: Any) -> None:
    rows = rows_of(net, rois)
    net.op(kind, [x, rows, net.op("CountsToImages", [rows, counts_of(net, rois, counts)])], output, **arguments)


@rule()
def roi_align(
    net: NetWriter,
    X: str,
    ROIs: str,
    RoisNum: str | None,
    Out: str,
    *,
    pooled_height: int = 1,
    pooled_width: int = 1,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> None:
    bins = {"pooled_h": pooled_height, "pooled_w": pooled_width, "spatial_scale": spatial_scale}
    _pool(net, "RoIAlign", X, ROIs, RoisNum, Out, sampling_ratio=sampling_ratio, aligned=aligned, **bins)


def _binned_rule(name: str, kind: str, ignores: str) -> None:
    @rule(name, ignores=ignores)
    def binned(
        net: NetWriter,
        X: str,
        ROIs: str,
        RoisNum: str | None,
        Out: str,
        *,
        pooled_height: int = 1,
        pooled_width: int = 1,
        spatial_scale: float = 1.0,
    ) -> None:
        bins = {"pooled_h": pooled_height, "pooled_w": pooled_width, "spatial_scale": spatial_scale}
        _pool(net, kind, X, ROIs, RoisNum, Out, **bins)


_binned_rule("roi_pool", "RoIPool", "Argmax")
_binned_rule("psroi_pool", "PSRoIAveragePool", "output_channels")  # which follows from the channels of X
