"""The tables of `blobflow bench operators` and `formats` still run. The first also compares results with PyTorch's."""

from blobflow.tools.bench.harness import Settings
from blobflow.tools.bench.loading.formats import sweep as formats
from blobflow.tools.bench.nets import operator_cases, operators


def test_every_row_of_the_operators_runs(tmp_path):
    measured = operators.measure("small", Settings(tmp_path, 1, 0, None, None))
    figures = [figure for figure in measured if figure.unit == "us"]
    cases = list(operator_cases.cases(operator_cases.SIZES["small"]))
    assert len(figures) == sum(1 + bool(case.learns) for case in cases)


def test_rows_of_the_formats_run_beside_a_peer(tmp_path):
    names = ["minidb, LoD", "protodb", "compressed npz", "queue"]
    figures = list(formats.measure("small", Settings(tmp_path, 1, 0, None, None), names.__contains__))
    assert [figure.goal.split()[0] for figure in figures] == ["protobuf", "protobuf", "NumPy", "queue.Queue"]
