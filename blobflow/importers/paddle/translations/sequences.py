"""Rules for lookups, recurrent layers and sequences."""

from typing import Any, Literal

from blobflow.importers.paddle.rules import NotTranslated, rule
from blobflow.importers.paddle.writer import NetWriter
from blobflow.operators.sequence.ragged_cells import Squashing
from blobflow.proto.errors import NetError

# These attributes only say where a table is stored during training.
_SPARSE_TRAINING = (
    "is_sparse is_distributed remote_prefetch trainer_id slot epmap height_sections table_names table_class entry "
    "entry_config grad_inplace"
)
_CELLS: dict[str, tuple[str, dict[str, Any]]] = {
    "LSTM": ("LSTM", {}),
    "GRU": ("GRU", {}),
    "RNN_TANH": ("RNN", {}),
    "RNN_RELU": ("RNN", {"activation": "relu"}),
}


@rule(ignores=_SPARSE_TRAINING)
def lookup_table(net: NetWriter, W: str, Ids: str, Out: str, *, padding_idx: int = -1) -> None:
    ids = net.op("Squeeze", [Ids], dims=[net.axis(Ids, -1)])
    if padding_idx == -1:
        net.op("Gather", [W, ids], Out, wrap_indices=False)
    else:
        net.op("Embedding", [W, ids], Out, padding=[padding_idx])


@rule(ignores=_SPARSE_TRAINING)
def lookup_table_v2(net: NetWriter, W: str, Ids: str, Out: str, *, padding_idx: int = -1) -> None:
    net.op("Embedding", [W, Ids], Out, padding=sorted({-1, padding_idx}))


@rule(ignores="seed input_size hidden_size")
def rnn(
    net: NetWriter,
    Input: str,
    PreState: list[str],
    WeightList: list[str],
    SequenceLength: str | None,
    Out: str,
    State: list[str],
    *,
    mode: Literal["LSTM", "GRU", "RNN_TANH", "RNN_RELU"] = "RNN_TANH",
    num_layers: int = 1,
    is_bidirec: bool = False,
    dropout_prob: float = 0.0,
    is_test: bool = False,
) -> None:
    if dropout_prob and num_layers > 1 and not is_test:
        raise NotTranslated("dropout_prob above 0 with is_test=False")
    (kind, arguments), directions = _CELLS[mode], 1 + is_bidirec
    cells, states = num_layers * directions, 1 + (mode == "LSTM")
    if cells < 1 or len(WeightList) != 4 * cells or len(PreState) != states or len(State) > states:
        raise NetError(
            f"{num_layers} layers of {mode} in {directions} directions need {4 * cells} weights and {states} states, "
            f"but it has {len(WeightList)} and {len(PreState)}"
        )
    first = [
        net.ops("Split", [state], [net.fresh() for _ in range(cells)], axis=0, add_axis=True) for state in PreState
    ]
    results: list[list[str]] = []
    for cell in range(cells):
        weights = [WeightList[at + 2 * cell + i] for at in (0, 2 * cells) for i in (0, 1)]
        inputs = [Input, *weights, *(state[cell] for state in first), *filter(None, [SequenceLength])]
        outputs = [net.fresh() for _ in range(1 + states)]
        results.append(net.ops(kind, inputs, outputs, reverse=cell % directions == 1, **arguments))
        if (cell + 1) % directions == 0:
            layer = [outputs[0] for outputs in results[-directions:]]
            Input = net.op("Concat", layer, Out if cell + 1 == cells else None, axis=2)
    for number, state in enumerate(State, 1):
        net.op("Concat", [outputs[number] for outputs in results], state, axis=0, add_axis=True)


@rule()
def sequence_pool(
    net: NetWriter,
    X: str,
    Out: str,
    *,
    pooltype: Literal["SUM", "AVERAGE", "SQRT", "MAX", "FIRST", "LAST"] = "AVERAGE",
    pad_value: float = 0.0,
) -> None:
    net.op("SequencePool", [X], Out, method="mean" if pooltype == "AVERAGE" else pooltype.lower(), pad_value=pad_value)


@rule(ignores="PaddingData")
def sequence_conv(
    net: NetWriter,
    X: str,
    Filter: str,
    Out: str,
    *,
    contextLength: int,
    contextStart: int = 0,
    contextStride: Literal[1] = 1,
    paddingTrainable: Literal[False] = False,
) -> None:
    net.op("MatMul", [net.op("SequenceWindows", [X], length=contextLength, start=contextStart), Filter], Out)


@rule(ignores="data_format")
def sequence_softmax(net: NetWriter, X: str, Out: str) -> None:
    net.op("SequenceSoftmax", [X], Out)


@rule()
def viterbi_decode(
    net: NetWriter,
    Input: str,
    Transition: str,
    Length: str,
    Scores: str,
    Path: str,
    *,
    include_bos_eos_tag: bool = True,
) -> None:
    if include_bos_eos_tag:  # the last tag starts a sequence, and the one before it ends one
        ends = net.op("Gather", [Transition, net.vector([-1, -2])])
    else:
        ends = net.op("ZerosLike", [net.op("Gather", [Transition, net.vector([0, 0])])])
    net.ops("ViterbiDecode", [Input, Transition, ends, Length], [Path, Scores], trim=True)


@rule()
def crf_decoding(net: NetWriter, Emission: str, Transition: str, Length: str | None, ViterbiPath: str) -> None:
    ends, moves = (net.op("Slice", [Transition], starts=[start], ends=[end]) for start, end in ((0, 2), (2, -1)))
    net.op(
        "ViterbiDecode", [Emission, moves, ends, *([net.op("FlattenToVec", [Length])] if Length else [])], ViterbiPath
    )


def _hidden_size(net: NetWriter, weight: str) -> int:
    if net.rank(weight) != 2 or not isinstance(size := net.shape(weight)[0], int):
        raise NotTranslated("a Weight that is no matrix of a known size")
    return size


def _part(net: NetWriter, name: str, start: int, rows: int, columns: int) -> str:
    """Returns the matrix that some consecutive elements of a tensor make."""
    cut = net.op("Slice", [net.op("FlattenToVec", [name])], starts=[start], ends=[start + rows * columns])
    return net.reshaped(cut, [rows, columns])


@rule(ignores="BatchGate BatchCellPreAct")
def lstm(
    net: NetWriter,
    Input: str,
    Weight: str,
    Bias: str,
    Hidden: str,
    Cell: str,
    *,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: Squashing = "sigmoid",
    cell_activation: Squashing = "tanh",
    candidate_activation: Squashing = "tanh",
) -> None:
    size = _hidden_size(net, Weight)
    terms = net.op("Add", [Input, _part(net, Bias, 0, 1, 4 * size)])
    inputs = [terms, Weight, *([_part(net, Bias, 4 * size, 3, size)] if use_peepholes else [])]
    functions = {"gate_activation": gate_activation, "cell_activation": cell_activation}
    net.ops("SequenceLSTM", inputs, [Hidden, Cell], reverse=is_reverse, activation=candidate_activation, **functions)


@rule(ignores="BatchGate BatchResetHiddenPrev BatchHidden")
def gru(
    net: NetWriter,
    Input: str,
    Weight: str,
    Bias: str | None,
    Hidden: str,
    *,
    is_reverse: bool = False,
    origin_mode: bool = False,
    gate_activation: Squashing = "sigmoid",
    activation: Squashing = "tanh",
) -> None:
    size = _hidden_size(net, Weight)
    # Whatever its shape says, Weight holds the gates' matrix and then the candidate's.
    parts = _part(net, Weight, 0, size, 2 * size), _part(net, Weight, 2 * size * size, size, size)
    inputs = net.op("Add", [Input, Bias]) if Bias else Input, net.op("Concat", parts, axis=1)
    functions = {"gate_activation": gate_activation, "activation": activation}
    net.op("SequenceGRU", inputs, Hidden, reverse=is_reverse, update_keeps=origin_mode, **functions)


@rule()
def gather_tree(net: NetWriter, Ids: str, Parents: str, Out: str) -> None:
    net.op("GatherTree", [Ids, Parents], Out)
