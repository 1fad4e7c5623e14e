import math
import statistics

import numpy as np
import pytest

import blobflow as bf
from support.cases import Case, check
from support.nets import net, op

LABELS = np.int32([2, 0])
P = np.float32([[0.25, 0.25, 0.5], [0, 0.75, 0.25]])
TARGETS = np.float32([[0, 1, 0.5], [1, 0, 0.25]])
FLOOR = -math.log(1e-20)
SCORES = np.float32([[1, 3, 2], [5, 5, 5], [5, 5, 5], [0, 1, 2]])


def softmax_loss(inputs="x labels", **arguments):
    return op("SoftmaxWithLoss", inputs, "p loss", **arguments)


def expected(divisor=None, scale=1):
    def reference(x, labels, weights=(1, 1)):
        rows = x.reshape(-1, x.shape[-1]).astype(float)
        log_p = rows - np.logaddexp.reduce(rows, 1, keepdims=True)
        wanted = labels if labels.dtype.kind == "f" else np.eye(x.shape[-1])[labels.reshape(-1)]
        loss = -np.einsum("nc,nc,n", wanted, log_p, weights)
        return np.exp(log_p).reshape(x.shape), scale * loss / (divisor or sum(weights))

    return reference


def logistic(term, **arguments):
    """`term` gives the loss from the sigmoid and the target."""
    return Case(
        op("SigmoidCrossEntropyWithLogits", "x t", "y", **arguments),
        [(2, 3), TARGETS],
        lambda x, t: np.mean(term(1 / (1 + np.exp(-x.astype(float))), t), axis=1),
    )


def two(type, **arguments):
    return op(type, "x labels", "y", **arguments)


CASES = {
    "softmax loss": Case(softmax_loss(), [(2, 3), LABELS], expected()),
    "column of labels": Case(softmax_loss(scale=0.5), [(2, 3), LABELS[:, None]], expected(scale=0.5)),
    "sequence": Case(softmax_loss(axis=-1), [(1, 2, 3), LABELS[None]], expected()),
    "weights": Case(softmax_loss("x labels w"), [(2, 3), LABELS, np.float32([3, 0.5])], expected()),
    "weights by batch size": Case(
        softmax_loss("x labels w", average_by_batch_size=1), [(2, 3), LABELS, np.float32([3, 0.5])], expected(divisor=2)
    ),
    "no weight": Case(softmax_loss("x labels w"), [(2, 3), LABELS, np.float32([0, 0])], expected(divisor=1)),
    "soft labels": Case(softmax_loss(label_prob=1), [(2, 3), P], expected()),
    "confidently wrong": Case(softmax_loss(), [np.float32([[500, 0, 0], [0, 0, 500]]), LABELS], expected()),
    "no rows": Case(softmax_loss(), [(0, 3), LABELS[:0]], lambda x, labels: (x, 0)),
    "label too large": Case(softmax_loss(), [(2, 2), LABELS], raises=r"label 2 at position 0 is outside \[0, 2\)"),
    "too few labels": Case(softmax_loss(), [(3, 3), LABELS], raises=r"shape \(2,\), but X calls for \(3,\)"),
    "too few weights": Case(softmax_loss("x labels w"), [(2, 3), LABELS, (1,)], raises="1 weights for 2 rows"),
    "float labels": Case(softmax_loss(), [(2, 3), P], raises="labels is float32, but must be int32"),
    "soft labels that fall short": Case(softmax_loss(label_prob=1), [(2, 3), P / 2], raises="row 0 .* add up to 1"),
    "LabelCrossEntropy": Case(two("LabelCrossEntropy"), [P, LABELS], lambda *_: [math.log(2), FLOOR]),
    "LabelCrossEntropy of a vector": Case(two("LabelCrossEntropy"), [P[0], LABELS[1:]], lambda *_: [math.log(4)]),
    "negative label": Case(two("LabelCrossEntropy"), [P, -LABELS], raises="label -2 at position 0"),
    "int64 labels": Case(two("LabelCrossEntropy"), [P, np.int64(LABELS)], raises="labels is int64"),
    "CrossEntropy": Case(
        two("CrossEntropy"), [P, np.float32([[0.5, 0, 0.5], [1, 0, 0]])], lambda *_: [math.log(8) / 2, FLOOR]
    ),
    "CrossEntropy mismatch": Case(two("CrossEntropy"), [P, P[:, :2]], raises=r"calls for \(2, 3\)"),
    "CrossEntropy label above 1": Case(two("CrossEntropy"), [P, P * 2], raises="row 1 .* from 0 to 1"),
    "logistic": logistic(lambda p, t: -t * np.log(p) - (1 - t) * np.log(1 - p)),
    "log D trick": logistic(lambda p, t: (1 - 2 * t) * np.log(p), log_D_trick=1),
    "unjoined": logistic(lambda p, t: -t * np.log(p / (1 - p)) - (1 - t) * np.log(1 - p), unjoined_lr_loss=1),
    "logistic extremes": Case(
        two("SigmoidCrossEntropyWithLogits"), [np.float32([500, -500]), np.float32([1, 1])], lambda *_: 250
    ),
    "logistic mismatch": Case(two("SigmoidCrossEntropyWithLogits"), [(2, 3), (2, 1)], raises="must be equal"),
    "two logistic variants": Case(
        two("SigmoidCrossEntropyWithLogits", log_D_trick=1, unjoined_lr_loss=1), [(2,), (2,)], raises="together"
    ),
    "SquaredL2Distance": Case(
        two("SquaredL2Distance"), [(2, 3, 2), (2, 3, 2)], lambda a, b: np.linalg.norm(a - b, axis=(1, 2)) ** 2 / 2
    ),
    "SquaredL2Distance of scalars": Case(two("SquaredL2Distance"), [np.array(1.0), np.array(4.0)], lambda *_: [4.5]),
    "AveragedLoss": Case(op("AveragedLoss", "x", "y"), [(2, 3)], lambda x: statistics.fmean(x.flat)),
    "AveragedLoss of nothing": Case(op("AveragedLoss", "x", "y"), [(0,)], lambda x: 0),
    "Accuracy": Case(two("Accuracy"), [SCORES, np.int32([1, 0, 1, 0])], lambda *_: 0.5),
    "Accuracy in the top 2": Case(two("Accuracy", top_k=2), [SCORES, np.int32([2, 1, 2, 2])], lambda *_: 0.75),
    "Accuracy of no rows": Case(two("Accuracy"), [(0, 3), LABELS[:0]], lambda *_: 0),
    "Accuracy with a bad label": Case(two("Accuracy"), [(2, 2), LABELS], raises="label 2 at position 0"),
    "MakeTwoClass": Case(op("MakeTwoClass", "x", "y"), [P[1]], lambda x: [[1, 0], [0.25, 0.75], [0.75, 0.25]]),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_loss(case, device):
    check(case, device)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_losses_keep_the_dtype_and_stay_finite(dtype, device):
    losses = net(
        op("SoftmaxWithLoss", "x labels w", "p a"),
        op("SoftmaxWithLoss", "x x", "p b", label_prob=1),
        op("LabelCrossEntropy", "x labels", "c"),
        op("CrossEntropy", "x x", "d"),
        op("SigmoidCrossEntropyWithLogits", "x x", "e"),
        op("SquaredL2Distance", "x p", "f"),
    )
    with bf.Workspace(device) as ws:
        for name, value in {"x": P.astype(dtype), "labels": LABELS, "w": np.ones(2, dtype)}.items():
            ws.feed(name, value)
        for name, loss in ws.run(losses, fetch=list("abcdef")).items():
            assert loss.dtype == dtype and np.isfinite(loss).all(), name
