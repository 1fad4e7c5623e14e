"""Records one-operator cases from a real runtime, into a file beside this one. Run it with that runtime's Python:

    python record.py paddle    # PaddlePaddle 2.6.2
    python record.py caffe2    # the Caffe2 of PyTorch 1.10.2

A case holds its program or net and its arrays (dtype, shape, bytes) in hexadecimal.
"""

# ruff: noqa: B905 (Caffe2 needs Python 3.9)

import itertools
import json
import lzma
import sys
from pathlib import Path

import numpy as np

rng = np.random.RandomState(0)


def normal(*shape, scale=1.0):
    """Multiples of 1/64, which compress well."""
    return (np.round(rng.standard_normal(shape) * scale * 64) / 64).astype("f")


def scores(*shape):
    """No two are equal, since the runtimes' sorts leave some ties open."""
    size = int(np.prod(shape))
    return ((rng.permutation(size) + 1) / 2 ** size.bit_length()).astype("f").reshape(shape)


def boxes(*shape, extent=24.0, size=16.0):
    starts, sizes = (np.round(rng.uniform(0, 1, (*shape, 2)) * 256) / 256 * limit for limit in (extent, size))
    return np.concatenate([starts, starts + sizes + size / 16], -1).astype("f")


def with_images(rois, counts):
    return np.column_stack([np.repeat(range(len(counts)), counts), rois]).astype("f")


def ints(*values):
    return np.array(values, "i")


def packed(array):
    return array.dtype.str, array.shape, array.tobytes().hex()


def options(**choices):
    return (dict(zip(choices, values)) for values in itertools.product(*choices.values()))


IM_INFO = np.array([[40, 50, 1.5], [33.5, 47, 0.8]], "f")
FPN = {"min_level": 2, "max_level": 5, "refer_level": 4, "refer_scale": 24}


def paddle_suppression():
    """Yields (type, inputs, outputs, attributes). An input with a LoD is a pair of rows and counts."""
    limits = [(0.3, -1, -1, 0), (0.1, 12, 15, -1), (0.0, 40, 3, 1), (2.0, 9, 9, 0)]
    kinds = {"multiclass_nms": "Out", "multiclass_nms2": "Out Index", "multiclass_nms3": "Out Index NmsRoisNum"}
    for i, (threshold, tried, kept, background) in enumerate(limits):
        common = {"score_threshold": threshold, "nms_top_k": tried, "keep_top_k": kept, "background_label": background}
        common["normalized"] = i % 2 == 0
        shared = {"BBoxes": boxes(2, 40), "Scores": scores(2, 3, 40)}
        rows, own = boxes(24, 3), scores(24, 3)
        for kind, outputs in kinds.items():
            attributes = dict(common, nms_threshold=0.7 if i == 1 else 0.2, nms_eta=0.8 if i == 1 else 1.0)
            yield kind, shared, outputs, attributes
            counted = {"BBoxes": rows, "RoisNum": ints(10, 0, 14)} if "3" in kind else {"BBoxes": (rows, [10, 0, 14])}
            yield kind, dict(counted, Scores=own), outputs, attributes
        for gaussian in (False, True):
            yield "matrix_nms", shared, "Out Index RoisNum", dict(common, use_gaussian=gaussian, post_threshold=0.2)
    # Equal scores, and boxes that are empty, inverted, equal or less than a pixel apart.
    odd = {"BBoxes": np.round(rng.uniform(0, 6, (1, 60, 4))).astype("f") / 2, "Scores": np.ceil(scores(1, 2, 60) * 4)}
    for normalized in (False, True):
        attributes = {"score_threshold": 0.0, "nms_top_k": 50, "keep_top_k": 40, "background_label": -1}
        yield "multiclass_nms3", odd, kinds["multiclass_nms3"], dict(attributes, normalized=normalized)
    for given in (boxes(50), odd["BBoxes"][0]):
        yield "nms", {"Boxes": given}, "KeepBoxesIdxs", {"iou_threshold": 0.3}


def paddle_proposals():
    head = {"Scores": scores(2, 3, 4, 5), "BboxDeltas": normal(2, 12, 4, 5), "Anchors": boxes(4, 5, 3, extent=40)}
    head["Variances"] = abs(normal(4, 5, 3, 4))
    for tried, kept, least, eta in ((40, 12, 3.0, 1.0), (-1, -1, 0.0, 0.9), (30, 100, 500.0, 1.0)):
        common = {"pre_nms_topN": tried, "post_nms_topN": kept, "nms_thresh": 0.6, "min_size": least, "eta": eta}
        outputs = "RpnRois RpnRoiProbs RpnRoisNum"
        yield "generate_proposals", dict(head, ImInfo=IM_INFO), outputs, common
        for offset in (False, True):
            yield (
                "generate_proposals_v2",
                dict(head, ImShape=IM_INFO[:, :2]),
                outputs,
                dict(common, pixel_offset=offset),
            )
    for threshold, kept in ((0.3, 15), (2.0, 100)):
        both = scores(2, 30, 3)
        levels = {"BBoxes": [normal(2, n, 4, scale=0.3) for n in (20, 10)], "Anchors": [boxes(20), boxes(10)]}
        attributes = {"score_threshold": threshold, "nms_top_k": 20, "keep_top_k": kept, "nms_threshold": 0.3}
        inputs = dict(levels, Scores=[both[:, :20], both[:, 20:]], ImInfo=IM_INFO)
        yield "retinanet_detection_output", inputs, "Out", dict(attributes, nms_eta=1.0)
    for size, offset in ((64.0, False), (16.0, True)):
        rois, outputs = boxes(30, size=size), "MultiFpnRois*4 RestoreIndex"
        attributes = dict(FPN, pixel_offset=offset)
        yield "distribute_fpn_proposals", {"FpnRois": (rois, [12, 18])}, outputs, attributes
        inputs = {"FpnRois": rois, "RoisNum": ints(12, 18)}
        yield "distribute_fpn_proposals", inputs, outputs + " MultiLevelRoIsNum*4", attributes
    rois, values, counts = [boxes(9), boxes(6)], np.split(scores(15, 1), [9]), [[4, 5], [4, 2]]
    for limit in (8, 100):
        inputs = {"MultiLevelRois": list(zip(rois, counts)), "MultiLevelScores": list(zip(values, counts))}
        yield "collect_fpn_proposals", inputs, "FpnRois", {"post_nms_topN": limit}
        inputs = {"MultiLevelRois": rois, "MultiLevelScores": values, "MultiLevelRoIsNum": [ints(*n) for n in counts]}
        yield "collect_fpn_proposals", inputs, "FpnRois RoisNum", {"post_nms_topN": limit}


def paddle_regions():
    x, rois = normal(2, 18, 6, 7), boxes(6) - 6
    rois[0] = 3, 4, 3, 9  # without width
    bins = {"pooled_height": 2, "pooled_width": 3, "spatial_scale": 0.25}
    counted = {"X": x, "ROIs": rois, "RoisNum": ints(2, 4)}
    for inputs in (counted, {"X": x, "ROIs": (rois, [0, 6])}):
        for choice in options(sampling_ratio=(-1, 2), aligned=(False, True)):
            yield "roi_align", inputs, "Out", dict(bins, **choice)
        yield "roi_pool", inputs, "Out -Argmax", bins
        yield "psroi_pool", inputs, "Out", dict(bins, output_channels=3)
    yield "roi_align", {"X": x, "ROIs": rois[:0], "RoisNum": ints(0, 0)}, "Out", bins


def paddle_boxes():
    shapes, variances = (
        {"Input": np.zeros((1, 1, 3, 4), "f"), "Image": np.zeros((1, 1, 25, 38), "f")},
        [0.1, 0.1, 0.2, 0.3],
    )
    for first, second in itertools.product((False, True), repeat=2):
        common = {"variances": variances, "clip": first, "step_w": 9.0 * second, "step_h": 7.0, "offset": 0.4}
        sizes = {"min_sizes": [6.0, 11.0], "max_sizes": [12.0, 20.0] if first or second else [], "flip": second}
        ratios = {"aspect_ratios": [2.0, 1.0, 0.5, 3.0], "min_max_aspect_ratios_order": first}
        yield "prior_box", shapes, "Boxes Variances", dict(common, **sizes, **ratios)
        sizes = {"fixed_sizes": [4.0, 16.0], "fixed_ratios": [1.0, 2.0], "densities": [3, 1], "flatten_to_2d": first}
        yield "density_prior_box", shapes, "Boxes Variances", dict(common, **sizes)
    for stride in ([16.0, 16.0], [4.0, 10.0]):
        sizes = {"anchor_sizes": [32.0, 50.0], "aspect_ratios": [0.5, 1.0, 2.0], "stride": stride, "offset": 0.3}
        yield "anchor_generator", {"Input": shapes["Input"]}, "Anchors Variances", dict(sizes, variances=variances)
    for i, (code, axis) in enumerate([("encode", 0), ("decode", 0), ("decode", 1)] * 4):
        count, target = 3 if axis else 5, boxes(3) if code == "encode" else normal(3, 5, 4)
        inputs = {"PriorBox": boxes(count), "TargetBox": target}
        attributes = {"code_type": code + "_center_size", "axis": axis, "box_normalized": i % 2 == 0}
        if i // 3 == 1:
            inputs["PriorBoxVar"] = scores(count, 4)
        elif i // 3 == 2:
            attributes["variance"] = variances
        elif i // 3 == 3:
            inputs["TargetBox"] = (target, [1, 2])
            inputs["PriorBox"] = (inputs["PriorBox"], [2, count - 2])
        yield "box_coder", inputs, "OutputBox", attributes
    for shape in ((5,), (5, 2)):
        yield "box_clip", {"Input": (boxes(*shape, extent=60) - 9, [2, 3]), "ImInfo": IM_INFO}, "Output", {}
    for normalized, x in ((True, boxes(5)), (False, (boxes(5), [2, 3]))):
        yield "iou_similarity", {"X": x, "Y": boxes(7)}, "Out", {"box_normalized": normalized}
    for choice in options(iou_aware=(False, True), clip_bbox=(False, True)):
        inputs = {"X": normal(2, 14 + 2 * choice["iou_aware"], 3, 4), "ImgSize": ints([60, 90], [35, 31])}
        attributes = {"anchors": [10, 13, 33, 23], "class_num": 2, "conf_thresh": 0.3, "downsample_ratio": 8}
        yield "yolo_box", inputs, "Boxes Scores", dict(attributes, scale_x_y=1.2, iou_aware_factor=0.4, **choice)


def paddle_sampling():
    flat, solid = {"X": normal(2, 3, 5, 4), "Grid": normal(2, 3, 6, 2)}, {"X": normal(1, 2, 3, 1, 4)}
    flat["Grid"][0, 0, :4] = [[0, 0.25], [0.5, -0.25], [-1, 1], [-0.5, -1.25]]  # between two cells
    solid["Grid"] = normal(1, 2, 3, 2, 3)
    paddings = "zeros", "border", "reflection"
    for choice in options(mode=("bilinear", "nearest"), padding_mode=paddings, align_corners=(False, True)):
        for inputs in (flat, solid) if choice["mode"] == "bilinear" else (flat,):
            yield "grid_sampler", inputs, "Output", choice
    for choice in options(align_corners=(False, True)):
        yield "affine_grid", {"Theta": normal(2, 2, 3)}, "Output", dict(choice, output_shape=[2, 3, 4, 5])
        yield "affine_grid", {"Theta": normal(2, 2, 3), "OutputShape": ints(2, 3, 2, 5)}, "Output", choice
        yield "affine_grid", {"Theta": normal(1, 3, 4)}, "Output", dict(choice, output_shape=[1, 1, 2, 3, 4])
    for groups, blocks, stride, size in ((1, 1, 1, (5, 4)), (2, 4, 2, (3, 2)), (2, 1, 1, (5, 4))):
        inputs = {"Input": normal(2, 4, 5, 6), "Filter": normal(8, 4 // groups, 3, 2)}
        inputs["Offset"] = normal(2, 12 * blocks, *size)
        attributes = {"strides": [stride] * 2, "paddings": [1, 0], "dilations": [1, 2], "im2col_step": 1}
        attributes.update(groups=groups, deformable_groups=blocks)
        yield "deformable_conv_v1", inputs, "Output", attributes
        yield "deformable_conv", dict(inputs, Mask=normal(2, 6 * blocks, *size)), "Output", attributes


def run_paddle(kind, inputs, outputs, attributes):
    """An output's name may end in *n for n variables, and starts with - if it is not fetched."""
    import paddle

    paddle.enable_static()
    program, feeds, case = paddle.static.Program(), {}, {"feeds": {}, "lod": {}}
    block, slots, results, fetched = program.global_block(), {}, {}, []
    for slot, given in inputs.items():
        for i, item in enumerate(given if isinstance(given, list) else [given]):
            (rows, *counts), name = item if isinstance(item, tuple) else [item], f"{slot}{i}"
            with paddle.static.program_guard(program):
                slots.setdefault(slot, []).append(paddle.static.data(name, rows.shape, rows.dtype, len(counts)))
            feeds[name] = rows = np.ascontiguousarray(rows)
            case["feeds"][name] = packed(rows)
            if counts:
                feeds[name] = paddle.base.create_lod_tensor(rows, counts, paddle.CPUPlace())
                case["lod"][name] = feeds[name].lod()
    for output in outputs.split():
        slot, _, count = output.lstrip("-").partition("*")
        results[slot] = [block.create_var(name=f"{slot}_{i}", dtype="float32") for i in range(int(count or 1))]
        fetched += results[slot] if output[0] != "-" else []
    block.append_op(type=kind, inputs=slots, outputs=results, attrs=attributes)
    values = paddle.static.Executor(paddle.CPUPlace()).run(program, feeds, fetched, return_numpy=False)
    paddle.static.io.prepend_feed_ops(program, list(feeds))
    paddle.static.io.append_fetch_ops(program, [variable.name for variable in fetched])
    for op in block.ops:
        op.desc.remove_attr("op_callstack")
    arrays = [
        np.array(value) if 0 not in value.shape() else np.zeros(value.shape(), dtype_of(value)) for value in values
    ]
    case["results"] = [(packed(array), value.lod()) for array, value in zip(arrays, values)]
    return dict(case, type=kind, program=program.desc.serialize_to_string().hex())


def dtype_of(tensor):
    return {"FP32": "f4", "INT32": "i4", "INT64": "i8"}[tensor._dtype().name]


def caffe2_cases():
    """Yields (type, inputs, number of outputs, arguments)."""
    head = [scores(2, 3, 4, 5), normal(2, 12, 4, 5), IM_INFO, boxes(3, extent=4) - 6]
    for plus_one in (False, True):
        plus = {"legacy_plus_one": plus_one}
        for tried, kept, least in ((40, 12, 3.0), (-1, -1, 0.0), (30, 100, 500.0)):
            limits = {"pre_nms_topN": tried, "post_nms_topN": kept, "min_size": least, "nms_thresh": 0.4}
            yield "GenerateProposals", head, 2, dict(plus, spatial_scale=0.125, **limits)
        for rois, info in (
            (with_images(boxes(7), [3, 4]), IM_INFO),
            (boxes(7), IM_INFO[:1]),
            (np.zeros((0, 5), "f"), IM_INFO),
        ):
            arguments = dict(plus, weights=[10.0, 10.0, 5.0, 0.5], apply_scale=plus_one)
            yield "BBoxTransform", [rois, normal(len(rois), 12, scale=2), info], 2, arguments
        inputs = [scores(45, 4), boxes(45, 4).reshape(45, 16), np.array([25, 0, 20], "f")]
        for method, limit in itertools.product((None, "linear", "gaussian"), (10, -1)):
            soft = (
                {"soft_nms_enabled": True, "soft_nms_method": method, "soft_nms_min_score_thres": 0.1} if method else {}
            )
            yield "BoxWithNMSLimit", inputs, 6, dict(plus, detections_per_im=limit, nms=0.2, **soft)
        levels = [with_images(boxes(n, size=64), [n - 2, 2]) for n in (9, 6)] + np.split(scores(15), [9])
        collect = {"rpn_min_level": 3, "rpn_max_level": 4, "rpn_post_nms_topN": 12 if plus_one else 0}
        yield "CollectRpnProposals", levels, 1, collect
        yield "CollectAndDistributeFpnRpnProposals", levels, 6, dict(plus, roi_canonical_scale=24, **collect)
        yield "DistributeFpnProposals", [levels[0][:, plus_one:]], 5, dict(plus, roi_canonical_scale=90)
    yield "GenerateProposalsCPP", head, 2, {"min_size": 2.0, "correct_transform_coords": False}
    values, each = scores(20, 3), boxes(20, 3).reshape(20, 12)
    yield "BoxWithNMSLimit", [values[..., None, None], each[..., None, None]], 3, {}
    yield "BoxWithNMSLimit", [values, each, ints(5, 15)], 4, {"score_thresh": 2.0}
    yield "BoxWithNMSLimit", [values[:0], each[:0]], 6, {"soft_nms_enabled": True}
    without = {"input_boxes_include_bg_cls": False, "output_classes_include_bg_cls": False}
    yield "BoxWithNMSLimit", [values, each[:, :8]], 6, without
    yield "BoxWithNMSLimit", [values, each[:, :4]], 6, dict(without, cls_agnostic_bbox_reg=True)
    x, rois = normal(2, 18, 6, 7), with_images(boxes(6) - 6, [2, 4])
    rois[0, 1:] = 3, 4, 3, 9  # without width
    bins = {"pooled_h": 2, "pooled_w": 3, "spatial_scale": 0.25}
    for choice in options(sampling_ratio=(0, 2), aligned=(False, True), order=("NCHW", "NHWC")):
        yield "RoIAlign", [x, rois], 1, dict(bins, **choice)
    yield "RoIAlign", [x[:1], rois[:, 1:]], 1, bins
    yield "RoIAlign", [x, rois[:0]], 1, bins
    for count in (1, 2):
        yield "RoIPool", [x, rois], count, dict(bins, is_test=count == 1)
    for count in (0, 5):
        yield "IsEmpty", [np.zeros((2, count), "f")], 1, {}
        yield "BatchPermutation", [normal(count, 2, 3), rng.permutation(count).astype("i")], 1, {}
        for size in (2, 5):
            inputs = [normal(count, 3, size, size), boxes(count)]
            yield "HeatmapMaxKeypoint", inputs, 1, {"should_output_softmax": size == 5}


def rotated_boxes(*shape):
    """Some are upright or nearly so, and the first three are two equal ones and the same turned by a right angle."""
    corners = boxes(*shape)
    angles = np.round(rng.uniform(-100, 100, (*shape, 1))) * rng.choice([0, 1 / 128, 1, 1], (*shape, 1))
    result = np.concatenate([corners[..., :2] + 4, (corners[..., 2:] - corners[..., :2]) + 3, angles], -1).astype("f")
    result[1:3] = result[0]
    result[2, ..., 4] += 90
    return result


def caffe2_rotated_cases():
    head = [scores(2, 4, 4, 5), normal(2, 20, 4, 5, scale=0.3), IM_INFO, rotated_boxes(4)]
    head[1][:, 4] = head[1][:, 19] = 0
    angles = [{}, {"angle_bound_on": False, "clip_angle_thresh": -1.0}]
    angles.append({"angle_bound_lo": -180, "angle_bound_hi": 180, "clip_angle_thresh": 30.0})
    for i, angle in enumerate(angles):
        common = dict(angle, legacy_plus_one=i != 1)
        limits = {"pre_nms_topN": 60, "post_nms_topN": 12 if i else -1, "min_size": 4.0, "nms_thresh": 0.2}
        yield "GenerateProposals", head, 2, dict(common, spatial_scale=0.125, **limits)
        for rois, info in ((with_images(rotated_boxes(9), [5, 4]), IM_INFO), (rotated_boxes(9), IM_INFO[:1])):
            deltas = normal(9, 15, scale=2)
            deltas[:, 4] = 0
            arguments = dict(common, rotated=True, weights=[10.0, 10.0, 5.0, 2.0], apply_scale=i != 2)
            yield "BBoxTransform", [rois, deltas, info], 2, arguments
    inputs = [scores(60, 3), rotated_boxes(60, 3).reshape(60, 15), np.array([40, 0, 20], "f")]
    for method, limit in itertools.product((None, "linear", "gaussian"), (10, -1)):
        soft = {"soft_nms_enabled": True, "soft_nms_method": method, "soft_nms_min_score_thres": 0.1} if method else {}
        yield "BoxWithNMSLimit", inputs, 6, dict(soft, rotated=True, detections_per_im=limit, nms=0.2)
    x, rois = normal(2, 18, 6, 7), with_images(rotated_boxes(8) * [1, 1, 1.5, 1.5, 1], [3, 5])
    rois[-1, 3] = 0
    bins = {"pooled_h": 2, "pooled_w": 3, "spatial_scale": 0.25}
    for choice in options(sampling_ratio=(0, 2), aligned=(False, True), order=("NCHW", "NHWC")):
        yield "RoIAlignRotated", [x, rois], 1, dict(bins, **choice)
    for ratio in (0, 1):
        yield "RoIAlignRotated", [x[:1], rois[:, 1:]], 1, dict(bins, sampling_ratio=ratio)
        yield "RoIAlignRotated", [x, rois[:0]], 1, dict(bins, sampling_ratio=ratio)


def run_caffe2(kind, inputs, outputs, arguments):
    from caffe2.python import core, workspace

    feeds = {f"x{i}": np.ascontiguousarray(x) for i, x in enumerate(inputs)}
    op = core.CreateOperator(kind, list(feeds), [f"y{i}" for i in range(outputs)], **arguments)
    op.ClearField("debug_info")
    workspace.ResetWorkspace()
    for name, value in feeds.items():
        workspace.FeedBlob(name, value)
    workspace.RunOperatorOnce(op)
    fetched = [workspace.FetchBlob(name) for name in op.output]
    # An empty output whose type was never set cannot be fetched.
    results = [packed(y) if isinstance(y, np.ndarray) else None for y in fetched]
    return {"type": kind, "op": op.SerializeToString().hex(), "feeds": list(map(packed, inputs)), "results": results}


if __name__ == "__main__":
    if sys.argv[1] == "paddle":
        families = paddle_suppression, paddle_proposals, paddle_regions, paddle_boxes, paddle_sampling
        recorded = [run_paddle(*case) for family in families for case in family()]
    else:
        recorded = [run_caffe2(*case) for family in (caffe2_cases, caffe2_rotated_cases) for case in family()]
    Path(__file__).with_name(sys.argv[1] + ".json.xz").write_bytes(lzma.compress(json.dumps(recorded).encode()))
    print(len(recorded), "cases")
