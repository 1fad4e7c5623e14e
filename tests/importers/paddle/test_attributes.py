"""Attributes and optional inputs that differ between Paddle's releases: each is applied, harmless or refused."""

import numpy as np
import pytest

import blobflow as bf
from support.paddle import Program

X = np.random.default_rng(0).normal(0, 4, (2, 4, 5, 6)).astype("f")
SCALE, BIAS = np.array([0.5, -1, 2, 3], "f"), np.array([1, 2, -3, 0.25], "f")


def program(x=X):
    return Program().feed("x", [-1, *x.shape[1:]], x.dtype)


def result(built, folder, x=X):
    return bf.load(built.save(folder, "y")).run({"x": x})["y"]


APPLIED = [
    ("relu6", {"threshold": 3.0}, X.clip(0, 3)),
    ("relu6", {}, X.clip(0, 6)),
    ("swish", {"beta": 2.0}, X / (1 + np.exp(-2 * X))),
    ("hard_swish", {"offset": 1.0}, X * (X + 1).clip(0, 6) / 6),
    ("hard_swish", {"threshold": 4.0}, X * (X + 3).clip(0, 4) / 6),
    ("hard_swish", {"scale": 5.0}, X * (X + 3).clip(0, 6) / 5),
    ("reduce_mean", {"dim": [1], "out_dtype": 6}, X.astype("d").mean(1)),
    ("max_pool2d_with_index", {"ksize": [5, 4], "strides": [5, 4], "ceil_mode": False}, X[..., None, :4].max((2, 4))),
    (
        "max_pool2d_with_index",
        {"ksize": [5, 4], "strides": [5, 4], "ceil_mode": True},
        np.stack([X[..., :4].max((2, 3)), X[..., 4:].max((2, 3))], -1),
    ),
    (
        "max_pool2d_with_index",
        {"ksize": [1, 3], "adaptive": True, "ceil_mode": False, "dilations": [1, 1]},
        X.reshape(2, 4, 5, 3, 2).max((2, 4)),
    ),
]


@pytest.mark.parametrize(("kind", "attributes", "want"), APPLIED)
def test_an_attribute_is_applied(tmp_path, kind, attributes, want):
    got = result(program().op(kind, "X=x", "Out=y", **attributes), tmp_path)
    np.testing.assert_allclose(got, want[:, :, None] if "pool" in kind else want, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize(("release", "want"), [(1008005, np.maximum(X, 2 * X)), (2006002, np.minimum(X, 2 * X))])
def test_a_steep_leaky_relu_follows_the_release_that_saved_it(tmp_path, release, want):
    built = program().op("leaky_relu", "X=x", "Out=y", alpha=2.0)
    built.desc.version.version = release
    np.testing.assert_array_equal(result(built, tmp_path), want)


def test_attributes_that_change_nothing_are_accepted(tmp_path):
    harmless = {"onednn_data_type": "", "mkldnn_data_type": "float32", "use_onednn": False, "struct_name": "/a/"}
    harmless |= {"Scale_out": 1.0, "scale_y": [1.0], "fused_output_scale": 1.0, "fuse_activation": ""}
    harmless |= {"Out0_threshold": 7.5, "quantization_type": "post_abs_max"}
    np.testing.assert_array_equal(
        result(program().op("elementwise_add", "X=x Y=x", "Out=y", **harmless), tmp_path), 2 * X
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("Scale_x", 2.0),
        ("Scale_out", 127.0),
        ("scale_y", [1.0, 0.5]),
        ("fused_output_scale", 0.0),
        ("mkldnn_data_type", "int8"),
        ("onednn_data_type", "bfloat16"),
        ("fuse_activation", "relu"),
    ],
)
def test_an_attribute_that_would_change_the_values_is_refused_by_name(tmp_path, name, value):
    with pytest.raises(bf.NetError, match=f"elementwise_add with {name}="):
        result(program().op("elementwise_add", "X=x Y=x", "Out=y", **{name: value}), tmp_path)


def normalised(x, groups):
    rows = x.reshape(len(x), groups, -1).astype("d")
    return ((rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)).reshape(x.shape)


@pytest.mark.parametrize("slots", ["", "Scale=s", "Bias=b", "Scale=s Bias=b"])
@pytest.mark.parametrize("kind", ["batch", "instance", "group", "group, channels last"])
def test_a_norm_may_lack_its_scale_and_bias(tmp_path, kind, slots):
    x = X.transpose(0, 2, 3, 1).copy() if "last" in kind else X
    built = program(x).weight("s", SCALE).weight("b", BIAS)
    if kind == "batch":
        built.weight("m", BIAS / 2).weight("v", SCALE**2)
        built.op("batch_norm", f"X=x Mean=m Variance=v {slots}", "Y=y", is_test=True)
        want = (X - BIAS[:, None, None] / 2) / np.sqrt(SCALE[:, None, None] ** 2 + 1e-5)
    elif kind == "instance":
        built.op("instance_norm", f"X=x {slots}", "Y=y SavedMean=m", momentum=0.9, data_format="NCHW")
        want = normalised(X, 4)
    else:
        built.op("group_norm", f"X=x {slots}", "Y=y Mean=m", groups=2, data_layout="NHWC" if "last" in kind else "NCHW")
        want = normalised(X, 2)
    want = want * SCALE[:, None, None] if "Scale" in slots else want
    want = want + BIAS[:, None, None] if "Bias" in slots else want
    got = result(built, tmp_path, x)
    np.testing.assert_allclose(got.transpose(0, 3, 1, 2) if "last" in kind else got, want, 1e-5, 1e-5)


def test_groups_must_divide_the_channels(tmp_path):
    with pytest.raises(bf.ShapeError, match="groups=3 does not divide"):
        result(program().op("group_norm", "X=x", "Y=y", groups=3), tmp_path)
