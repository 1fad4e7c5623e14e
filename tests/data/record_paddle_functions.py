"""Records paddle_functions.json.xz. Run it with PaddlePaddle 2.6.2."""

import functools
import json
import lzma
import sys
from pathlib import Path

import numpy as np
import paddle as P
import paddle.nn.functional as F

RNG = np.random.RandomState(0)
CASES = []


def normal(*shape):
    return np.asarray(RNG.standard_normal(shape) * 2).astype("f")


def unit(*shape):
    return RNG.uniform(0.05, 0.95, shape).astype("f")


def ints(*values, dtype="int64"):
    return np.array(values, dtype)


def drawn(high, *shape):
    return RNG.randint(0, high, shape).astype("int64")


def case(function, *inputs, lod=None):
    """An input is an array, or a shape for a normal one. `lod` has the offsets of the first."""
    CASES.append((function, [normal(*x) if isinstance(x, tuple) else np.asarray(x) for x in inputs], lod))


def raw(kind, inputs, outputs="Out", **attributes):
    """An operator that has no function, or not with these attributes. A slot that repeats takes a list."""

    def build(*variables):
        block, slots = P.static.default_main_program().global_block(), {}
        for slot, variable in zip(inputs.split(), variables, strict=True):
            slots.setdefault(slot, []).append(variable)
        results = {slot: block.create_var(dtype="float32") for slot in outputs.split()}
        block.append_op(type=kind, inputs=slots, outputs=results, attrs=attributes)
        return next(iter(results.values()))

    return build


def assigned(key):
    """`x[key] = value`, where `key` may take further inputs."""
    return lambda x, value=2.5, *more: P.static.setitem(x * 1, key(*more) if more else key, value)


M, CUBE, IMAGES, VOLUMES = (3, 4), (2, 3, 4), (2, 4, 5, 6), (1, 2, 4, 5, 3)
EDGES = np.array([-30, -2.5, -1.5, -1, -0.5, -0.3, 0, 1e-4, 0.49999997, 0.5, 1, 1.5, 2.5, 30], "f")
ODD = np.array([np.nan, np.inf, -np.inf, 0, -2], "f")
TOP, BOTTOM = ints(7, -7, 7, -7, 0, 6), ints(2, 2, -2, -2, 3, -3)

for name in [
    "abs",
    "exp",
    "expm1",
    "erf",
    "floor",
    "ceil",
    "round",
    "trunc",
    "sign",
    "sin",
    "cos",
    "tan",
    "sinh",
    "cosh",
    "atan",
    "asinh",
    "square",
    "stanh",
]:
    case(getattr(P, name), EDGES)
for name in ["log", "log1p", "log2", "log10", "rsqrt", "reciprocal", "asin", "acos", "atanh", "logit"]:
    case(getattr(P, name), unit(5))
for name in [
    "silu",
    "softsign",
    "tanhshrink",
    "log_sigmoid",
    "elu",
    "celu",
    "selu",
    "softplus",
    "mish",
    "hardshrink",
    "softshrink",
    "hardtanh",
]:
    case(getattr(F, name), EDGES)
for function in (P.isnan, P.isinf, P.isfinite, P.sign, P.logical_not):
    case(function, ODD)
case(P.acosh, unit(4) + 1)
case(lambda x: [F.elu(x, 0.3), F.celu(x, 2.0), F.selu(x, 1.5, 0.7), F.softplus(x, 2, 3), F.hardshrink(x, 1.0)], EDGES)
case(lambda x: [F.softshrink(x, 1.2), F.thresholded_relu(x, 0.5), F.rrelu(x, 0.1, 0.3, False), P.logit(x, 0.1)], EDGES)
case(raw("soft_relu", "X", threshold=2.0), EDGES)
case(raw("share_data", "X"), M)
case(lambda x: [P.pow(x, 2), P.pow(x, 3), P.pow(P.abs(x), 0.3), P.pow(P.abs(x), x)], M)
case(lambda a, b: [P.pow(a, 2), P.pow(a, P.abs(b)), P.abs(a), P.bitwise_not(a)], TOP, BOTTOM)
for function in (P.floor_divide, P.mod, P.maximum, P.minimum, P.bitwise_and, P.bitwise_or, P.bitwise_xor):
    case(function, TOP, BOTTOM)
    case(function, TOP.astype("i").reshape(6, 1), BOTTOM.astype("i"))
for function in (P.mod, P.floor_divide, P.maximum, P.minimum, P.atan2):
    case(function, M, M)
case(raw("elementwise_max", "X Y", axis=1), CUBE, (3,))
case(raw("elementwise_min", "X Y", axis=0), (2,), CUBE)
for function in (P.equal, P.not_equal, P.less_than, P.less_equal, P.greater_than, P.greater_equal):
    case(function, drawn(3, 3, 1), drawn(3, 4))
    case(function, np.r_[ODD, 1e-9, 1e-7].astype("f"), np.r_[ODD, 0, 0].astype("f"))
for function in (P.logical_and, P.logical_or, P.logical_xor, P.bitwise_and, P.bitwise_xor):
    case(function, normal(3, 4) > 0, normal(4) > 0)
case(P.logical_and, TOP, BOTTOM)
case(P.bitwise_not, normal(4) > 0)
case(P.where, normal(3, 4) > 0, M, M)
case(P.where, normal(3, 1) > 0, (4,), (1,))
case(P.lerp, M, M, (4,))

for function in (P.max, P.min, P.amax, P.amin, P.prod, P.logsumexp):
    case(lambda x, f=function: [f(x), f(x, 1), f(x, [0, -1], keepdim=True)], CUBE)
case(lambda x: [P.max(x), P.min(x, 0), P.prod(x)], drawn(5, 2, 3) + 1)
case(lambda x: [f(x, axis) for f in (P.all, P.any) for axis in (None, 0, 1)], normal(3, 4) > -0.5)
case(raw("mean", "X"), M)
case(lambda x: [F.log_softmax(x), F.log_softmax(x, 1), F.log_softmax(x * 40)], CUBE)
case(lambda x: [P.norm(x, p, 1) for p in (0, 1, 2, 3.5, np.inf, -np.inf)] + [P.norm(x), P.norm(x, "fro", [0, 2])], CUBE)
case(lambda x: F.normalize(x, axis=1), CUBE)
case(lambda x, y: [P.dist(x, y, p) for p in (0, 1, 2, np.inf)], M, (4,))
case(raw("norm", "X", "Out Norm", axis=1, epsilon=0.1), CUBE)
case(lambda x: [P.cumsum(x), P.cumsum(x, 0), P.cumsum(x, -1)], CUBE)
case(lambda x: P.cumsum(x, 1), drawn(9, 2, 5).astype("i"))
for exclusive, reverse in ((True, False), (False, True), (True, True)):
    case(raw("cumsum", "X", axis=1, exclusive=exclusive, reverse=reverse), CUBE)
case(lambda x: [P.argmin(x), P.argmin(x, 1, keepdim=True), P.argmin(x, -1, dtype="int32")], CUBE)
case(lambda x: [P.argsort(x), P.argsort(x, 1, True), P.sort(x, 0)], CUBE)
case(lambda x: [P.argsort(x), P.argsort(x, descending=True)], ODD)
case(lambda x: [*P.topk(x, 2), *P.topk(x, 2, 1, largest=False)], CUBE)
case(lambda x, k: P.topk(x, k), M, ints(3, dtype="i"))
case(raw("top_k", "X", "Out Indices", k=2), M)
case(lambda x: P.unique(x, True, True, True), drawn(5, 3, 4))
case(lambda x: P.unique(x, return_counts=True, dtype="int32"), EDGES.round())
case(lambda x, y: F.softmax_with_cross_entropy(x, y, ignore_index=1, return_softmax=True), M, ints([0], [1], [3]))
case(lambda x, y: F.softmax_with_cross_entropy(x, y, soft_label=True), M, unit(3, 4))

case(lambda x, i: [P.gather(x, i), P.gather(x, i, 2), P.index_select(x, i, -1)], CUBE, ints(1, 0, 1))
case(lambda x, i: P.gather(x, i, 1), CUBE, ints([2], [0]))
case(lambda x, i: P.gather(x, i, 1), CUBE, np.int64(2))
for index in (ints([1, 2], [0, 0]), ints([[1, 2, 3]], [[0, 1, 0]]), ints(1)):
    case(P.gather_nd, CUBE, index)
case(P.index_sample, M, drawn(4, 3, 2))
case(lambda x, i: P.take_along_axis(x, i, 1), CUBE, drawn(3, 2, 5, 4))
for how in ("assign", "add"):
    case(raw("put_along_axis", "Input Index Value", "Result", Axis=1, Reduce=how), M, drawn(4, 3, 3), (3, 3))
case(lambda x, i, u: [P.scatter(x, i, u), P.scatter(x, i, u, False)], (4, 2), ints(2, 0, 2), (3, 2))
case(P.scatter, drawn(9, 4), ints([3], [1]), ints(-1, -2))
case(P.scatter_nd_add, CUBE, ints([1, 2], [0, 0], [1, 2]), M)
case(
    lambda x, i, j, v: [P.index_put(x, (i, j), v, adds) for adds in (False, True)], CUBE, ints(1, 0), ints(2, -1), (4,)
)
case(lambda x, m, v: P.index_put(x, (m,), v), M, normal(3, 4) > 0, (1,))
case(P.meshgrid, (2,), (3,), (4,))
case(lambda a, b: P.broadcast_tensors([a, b]), (3, 1), (2, 1, 4))
for mask in (normal(3, 4) > 0, np.zeros(M, bool)):
    case(P.nonzero, mask)
    case(P.masked_select, M, mask)
for bounds in (
    ([0], [9], [2]),
    ([1], [-1], [3]),
    ([-1], [-9], [-1]),
    ([4], [1], [-2]),
    ([4], [-1], [-1]),
    ([-2], [-5], [-2]),
):
    case(lambda x, b=bounds: P.strided_slice(x, [1], *b), (2, 6))
case(lambda x: [x[::2, :, 1::2], x[:, ::-1], x[1, ::2], x[..., -1, ::3]], IMAGES)
case(lambda x, a, b: P.strided_slice(x, [0, 1], [a, 0], [b, 5], [1, 2]), (4, 6), ints(1, dtype="i"), ints(3, dtype="i"))
for key in (np.s_[1], np.s_[:, 1:-1], np.s_[:, ::2, -1], np.s_[..., ::-2], np.s_[:, 5:], np.s_[-1, -1, -1]):
    case(assigned(key), CUBE)
case(assigned(np.s_[:, 1]), CUBE, (2, 4))
case(assigned(np.s_[:, :, 3:0:-1]), CUBE, (3, 3))
case(assigned(np.s_[:, None, 1]), CUBE, (2, 1, 4))
case(assigned(np.s_[0, 1:]), CUBE, (1, 2, 1))
case(assigned(lambda i: np.s_[:, i]), CUBE, (2, 4), np.int64(2))
case(lambda x: P.static.setitem(x + 0, np.s_[1:], 2**40 + 1), TOP)
case(lambda x: [P.flip(x, [0, -1]), P.roll(x, [1, -5], [1, 2]), P.roll(x, 7), P.roll(x, 3, 1)], CUBE)
case(lambda x, s: P.roll(x, s, [0, 1]), M, ints(2, -1))
case(raw("reverse", "X", axis=[1]), M)
case(lambda x: [P.crop(x, [2, -1], [1, 1]), P.repeat_interleave(x, 2, 0), P.repeat_interleave(x, 3)], M)
case(lambda x, n: P.repeat_interleave(x, n, 0), M, ints(2, 0, 1))
case(lambda x: [P.tril(x), P.triu(x, 1), P.tril(x, -1)], CUBE)
case(lambda x, i, v: P.index_add(x, i, 1, v), CUBE, ints(2, 2), (2, 2, 4))
case(lambda x: [P.diagonal(x), P.diagonal(x, 1, 1, 2), P.diagonal(x, -1, 2, 0), P.diag(x[0], -1)], CUBE)
case(lambda x: [P.diag(x), P.diag(x, 1, 7), P.diag(x, -2)], (3,))
case(lambda x: F.one_hot(x, 5), drawn(5, 2, 3))
case(raw("one_hot_v2", "X depth_tensor"), ints(2, 0), ints(3, dtype="i"))

case(lambda x: [P.numel(x), P.is_empty(x), *P.unstack(x, 1), *P.unbind(x)], CUBE)
case(lambda x: [P.expand(x, [2, -1, 4]), P.tile(x, [2]), P.tile(x, [2, 1, 3])], (3, 1))
case(lambda x, n: [P.expand(x, [n, -1, 2]), P.tile(x, [n, 1])], (3, 1), ints(2, dtype="i"))
case(lambda x, s: [P.expand(x, s), P.tile(x, s)], (3, 1), ints(3, 2, dtype="i"))
case(P.expand_as, (3, 1), CUBE)
case(raw("expand", "X", expand_times=[2, 3]), M)
case(raw("reshape", "X", shape=[0, -1]), CUBE)
case(raw("transpose", "X", axis=[1, 0]), M)
case(raw("partial_concat", "X X", start_index=1, length=2), M, M)
case(raw("partial_sum", "X X", start_index=1, length=-1), M, M)
case(lambda x: P.reshape(x, [P.shape(x)[0] // 2, P.shape(x)[1] % 3 + 1, -1]), (4, 4))
for constant in (normal(2, 2), TOP, TOP.astype("i"), TOP > 0):
    case(lambda x, c=constant: [P.assign(c), x + 1], (1,))
case(lambda x: [P.ones_like(x), P.full_like(x, 3, "int64"), P.zeros_like(x, "bool"), P.full_like(x, 0.5, "float64")], M)
case(raw("fill_zeros_like", "X"), M)
case(lambda x: [P.arange(P.shape(x)[1]), P.arange(1, 2, 0.25), P.eye(2, 3), P.eye(2, dtype="int64"), x + 1], M)
case(lambda n: [P.linspace(-1, 2, n), P.linspace(0, 10, n, "int32"), P.linspace(3, 4, 1)], ints(7, dtype="i"))
case(lambda n: [F.sequence_mask(n), F.sequence_mask(n, 5, "float32")], ints([2, 0], [3, 1]))
case(lambda x: [P.normal(2.0, 1e-7, P.shape(x)), P.uniform([2], "float64", 1, 1 + 1e-6), P.shape(P.empty([2, 3]))], M)

case(P.bmm, CUBE, (2, 4, 2))
case(P.mv, M, (4,))
case(P.dot, M, M)
case(P.dot, (4,), (4,))
case(lambda c, a, b: P.addmm(c, a, b, 0.5, 2.0), (2,), M, (4, 2))
case(raw("fc", "Input W Bias", in_num_col_dims=2, activation_type="relu"), CUBE, (4, 2), (2,))
case(F.bilinear, M, (3, 2), (5, 4, 2), (1, 5))
for equation, *shapes in (
    ("bij,bjk->bik", CUBE, (2, 4, 2)),
    ("bind,bjnd->bnij", (2, 3, 2, 4), (2, 2, 2, 4)),
    ("...ij,jk", CUBE, (4, 2)),
    ("i,j->ij", (3,), (4,)),
    ("ijk->kj", CUBE),
    ("ii->i", (3, 3)),
    ("ij,ij->", M, M),
    ("ij,jk,kl->li", M, (4, 2), (2, 3)),
):
    case(lambda *x, e=equation: P.einsum(e, *x), *shapes)

case(lambda x: F.pad(x, [1, 0, 0, 2, 1, 1], value=1.5), CUBE)
for mode in ("constant", "reflect", "replicate", "circular"):
    case(lambda x, m=mode: [F.pad(x, [1, 2, 0, 1], m, 0.5, order) for order in ("NCHW", "NHWC")], (1, 2, 3, 3))
    case(lambda x, p, m=mode: F.pad(x, p, m, data_format="NDHWC"), (1, 2, 3, 3, 1), ints(1, 2, 0, 1, 1, 0, dtype="i"))
for order in ("NCHW", "NHWC"):
    for function in (F.pixel_shuffle, F.pixel_unshuffle, F.channel_shuffle):
        case(lambda x, f=function, o=order: f(x, 2, o), (1, 8, 2, 8))
    case(lambda x, o=order: F.temporal_shift(x, 2, 0.25, data_format=o), (4, 4, 1, 5))
    case(raw("lrn", "X", "Out MidOut", n=3, alpha=0.1, data_format=order), (1, 4, 2, 4))
    case(raw("affine_channel", "X Scale Bias", data_layout=order), (1, 3, 2, 3), (3,), (3,))
case(raw("affine_channel", "X Scale Bias"), (1, 3, 2, 3), (3,), (3,))
case(raw("shuffle_channel", "X", group=2), (1, 6, 1, 2))
case(lambda x: [F.maxout(x, 2), F.maxout(x, 3, -1)], (1, 4, 2, 6))
case(lambda x: [F.unfold(x, 2), F.unfold(x, [3, 2], [2, 1], [1, 0, 2, 1], [1, 2])], (1, 2, 4, 5))
case(lambda x: F.fold(x, [4, 5], 2, [2, 1], [1, 0]), (2, 8, 12))
case(raw("data_norm", "X BatchSize BatchSum BatchSquareSum", "Y Means Scales"), M, unit(4), (4,), unit(4))
case(raw("spectral_norm", "Weight U V", dim=1, power_iters=2), CUBE, (3,), (8,))
case(
    lambda x, w: [F.conv3d(x, w, None, [1, 2, 1], [1, 0, 1]), F.conv3d(x, w, padding="SAME")], VOLUMES, (2, 2, 2, 3, 2)
)
case(lambda x, w: F.conv3d(x, w, None, 1, [1, 0, 0, 2, 1, 1], [1, 2, 1], 3, "NDHWC"), VOLUMES, (3, 1, 2, 2, 2))
case(lambda x, w: F.conv3d_transpose(x, w, None, 2, 1, 1), (1, 2, 2, 3, 2), (2, 1, 3, 2, 2))
case(lambda x, w: F.conv3d_transpose(x, w, dilation=2, data_format="NDHWC"), (1, 2, 2, 1, 2), (2, 1, 2, 2, 2))
case(lambda x: [F.max_pool3d(x, 2), F.max_pool3d(x, 3, 2, 1, ceil_mode=True), F.avg_pool3d(x, 2, 2, "SAME")], VOLUMES)
case(lambda x: [F.avg_pool3d(x, 3, 2, 1, exclusive=e, data_format="NDHWC") for e in (False, True)], VOLUMES)
case(lambda x: [f(x, size) for f in (F.adaptive_avg_pool3d, F.adaptive_max_pool3d) for size in (1, [3, 2, 2])], VOLUMES)

for mode, shape, order in (
    ("linear", (1, 2, 5), "NCW"),
    ("linear", (1, 5, 2), "NWC"),
    ("bicubic", (1, 1, 4, 5), "NCHW"),
    ("bicubic", (1, 3, 2, 2), "NHWC"),
    ("trilinear", (1, 1, 2, 3, 3), "NCDHW"),
    ("nearest", (1, 2, 3, 3, 1), "NDHWC"),
):
    SIZE = [4, 7, 2][: len(shape) - 2]
    for corners, align in [(False, 0)] + [(False, 1), (True, 1)] * (mode != "nearest"):
        resize = functools.partial(F.interpolate, mode=mode, align_corners=corners, align_mode=align, data_format=order)
        case(lambda x, n, f=resize, size=SIZE: [f(x, size), f(x, n), f(x, None, 1.7)], shape, ints(*SIZE, dtype="i"))
for method in ("nearest", "bilinear", "bicubic"):
    for corners in (False, True):
        options = {"interp_method": method, "align_corners": corners, "align_mode": 0}
        case(raw(f"{method}_interp", "X", scale=1.7, **options), (1, 1, 4, 5))
    case(raw(f"{method}_interp", "X", out_h=3, out_w=7, interp_method=method), (1, 1, 4, 5))
    case(raw(f"{method}_interp", "X OutSize", scale=2.0, interp_method=method), (1, 1, 4, 5), ints(5, 3, dtype="i"))
    case(raw(f"{method}_interp", "X Scale", **options | {"align_corners": False}), (1, 1, 4, 5), np.array([1.5], "f"))

case(lambda x: F.max_pool2d(x, 3, 2, 1, return_mask=True), (2, 2, 5, 4))
case(
    lambda x: [F.max_unpool2d(*F.max_pool2d(x, 2, return_mask=True), 2, output_size=n) for n in (None, [5, 4])],
    (1, 2, 5, 4),
)
case(P.inverse, normal(2, 3, 3) + 4 * np.eye(3, dtype="f"))
case(F.gather_tree, drawn(9, 4, 2, 3), drawn(3, 4, 2, 3))
case(lambda a, b: [P.fmax(a, b), P.fmin(a, b)], ODD, ODD[::-1].copy())
case(P.multiply, normal(6) > 0, normal(6) > 0)
case(lambda x: [*P.kthvalue(x, 2), *P.kthvalue(x, 1, 0, True), x ** P.full([1], 3.0)], M)
case(
    lambda s, x: [P.searchsorted(s, x), P.searchsorted(s, x, True, True)],
    EDGES,
    np.array([[1, -40], [np.nan, 0.7]], "f"),
)
case(P.searchsorted, np.sort(normal(2, 4)), (2, 3))
for backwards in (False, True):
    options = {"use_peepholes": backwards, "is_reverse": backwards, "is_test": True}
    options |= {"candidate_activation": "relu", "cell_activation": "sigmoid"} if backwards else {}
    cell = raw("lstm", "Input Weight Bias", "Hidden Cell BatchGate BatchCellPreAct", **options)
    case(cell, (6, 8), (2, 8), (1, 14 if backwards else 8), lod=[0, 2, 5, 6])
    options = {"origin_mode": backwards, "is_reverse": backwards, "activation": "relu" if backwards else "tanh"}
    cell = raw("gru", "Input Weight Bias", "Hidden BatchGate BatchResetHiddenPrev BatchHidden", **options)
    case(cell, (6, 6), (2, 6), (1, 6), lod=[0, 2, 5, 6])
for tagged in (False, True):
    case(lambda x, t, n, e=tagged: P.text.viterbi_decode(x, t, n, e), (4, 6, 5), (5, 5), ints(5, 1, 3, 2))
case(raw("crf_decoding", "Emission Transition Length", "ViterbiPath"), (3, 5, 4), (6, 4), ints([4], [1], [3]))
case(raw("crf_decoding", "Emission Transition", "ViterbiPath"), (7, 4), (6, 4), lod=[0, 3, 4, 7])
for norm in ("backward", "ortho", "forward"):
    case(lambda x, norm=norm: P.real(P.fft.fftn(x, axes=(1, 2), norm=norm)), CUBE)
    case(lambda x, norm=norm: P.imag(P.fft.ifft(x, axis=0, norm=norm)), M)
    case(lambda x, norm=norm: P.as_real(P.fft.ifft2(P.fft.rfft2(x, norm=norm), norm=norm)), CUBE)
    case(lambda x, norm=norm: P.fft.irfft2(P.as_complex(x), norm=norm), (2, 3, 4, 2))
case(lambda x: P.abs(P.fft.rfft(x).transpose([2, 0, 1])), CUBE)
case(lambda x: P.fft.irfft(P.fft.rfft(x), 5), (2, 5))


def packed(array):
    return array.dtype.name, array.shape, array.tobytes().hex()


def record(function, arrays, lod):
    program = P.static.Program()
    with P.static.program_guard(program), P.utils.unique_name.guard():
        levels = [int(bool(lod)), *[0] * len(arrays)]
        variables = [P.static.data(f"x{i}", x.shape, x.dtype.name, levels[i]) for i, x in enumerate(arrays)]
        outputs = function(*variables)
        outputs = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    feeds = {variable.name: x for variable, x in zip(variables, arrays, strict=True)}
    fed = feeds | ({"x0": P.base.create_lod_tensor(arrays[0], [np.diff(lod).tolist()], P.CPUPlace())} if lod else {})
    results = P.static.Executor(P.CPUPlace()).run(program, fed, outputs, return_numpy=False)
    P.static.io.prepend_feed_ops(program, list(feeds))
    P.static.io.append_fetch_ops(program, [output.name for output in outputs])
    ops = program.global_block().ops
    for op in ops:
        op.desc.remove_attr("op_callstack")
    program.desc._set_version()
    return {
        "types": sorted({op.type for op in ops} - {"feed", "fetch"}),
        "program": program.desc.serialize_to_string().hex(),
        "feeds": {name: packed(x) for name, x in feeds.items()},
        "lod": {"x0": [lod]} if lod else {},
        "results": [packed(np.array(result)) for result in results],
    }


if __name__ == "__main__":
    P.enable_static()
    records = []
    for number, each in enumerate(CASES):
        try:
            records.append(record(*each))
        except Exception as error:  # one run lists all the cases that Paddle refuses
            print(f"case {number}, after {records[-1]['types']}: {str(error).strip()[-300:]}", file=sys.stderr)
    Path(__file__).with_name("paddle_functions.json.xz").write_bytes(lzma.compress(json.dumps(records).encode()))
    sys.exit(len(records) != len(CASES))
