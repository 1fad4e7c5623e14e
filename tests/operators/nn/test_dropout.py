import numpy as np
import pytest

import blobflow as bf
from support.cases import Case, check
from support.nets import net, op

MASK = np.array([[True, False, True], [False, False, True]])

CASES = {
    "test": Case(op("Dropout", "x", "y m", is_test=1), [(2, 3)], lambda x: (x, np.ones((2, 3), bool))),
    "ratio 0": Case(op("Dropout", "x", "y m", is_test=0, ratio=0.0), [()], lambda x: (x, True)),
    "ratio 1": Case(op("Dropout", "x", "y m", is_test=0, ratio=1.0), [(2, 3)], raises="ratio must be below 1"),
    "no mode": Case(op("Dropout", "x", "y"), [(2, 3)], raises='"is_test" is required'),
    "gradient": Case(op("DropoutGrad", "dy m", "dx", ratio=0.75), [(2, 3), MASK], lambda dy, m: np.where(m, 4 * dy, 0)),
    "gradient in test": Case(op("DropoutGrad", "dy", "dx", is_test=1), [(2, 3)], lambda dy: dy),
    "gradient without a mask": Case(op("DropoutGrad", "dy", "dx"), [(2, 3)], raises="needs the mask"),
    "gradient with another mask": Case(op("DropoutGrad", "dy m", "dx"), [(3, 2), MASK], raises=r"mask has \(2, 3\)"),
}


def two_runs(device):
    dropout = net(op("Dropout", "x", "y mask", is_test=0, ratio=0.75))
    with bf.Workspace(device) as ws:
        ws.feed("x", np.ones((100, 100), np.float32))
        return [ws.run(dropout, fetch=["y", "mask"]) for _ in range(2)]


def test_training_draws_a_new_mask_at_each_run_and_the_same_on_each_device(device):
    first, second = two_runs(device)
    assert 0.23 < first["mask"].mean() < 0.27
    np.testing.assert_array_equal(first["y"], np.where(first["mask"], 4, 0))
    assert (first["mask"] != second["mask"]).any()
    np.testing.assert_array_equal(second["mask"], two_runs("cpu")[1]["mask"])


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_dropout(case, device):
    check(case, device)
