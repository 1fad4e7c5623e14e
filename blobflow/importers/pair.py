"""A model as two nets: one that makes the weights, and one that predicts."""

from collections.abc import Sequence

from blobflow.importers.finding import Pair
from blobflow.importers.init_net import load_own_net, read_init_net
from blobflow.importers.init_run import run_init
from blobflow.importers.parts import ImportedModel, check_operators, chosen_inputs, example_shape, outside_reads
from blobflow.importers.placeholders import find_inputs
from blobflow.proto.errors import NetError
from blobflow.runtime.ir.values import Value


def import_pair(pair: Pair, inputs: Sequence[str] | None) -> ImportedModel:
    predict = load_own_net(pair.predict)
    init, weights = read_init_net(pair.init)
    for path, net in zip(pair, (init, predict), strict=True):
        if not net.op and (net is predict or not path.stat().st_size):
            raise NetError(f"{path} has no operators: it is empty or cut short")
    check_operators(pair.predict.parent, (init, predict))
    root = pair.predict.parent.absolute()
    made: dict[str, Value] = dict(weights)
    run_init(init, made, root, pair.init)
    reads = outside_reads(predict)
    if inputs is None:
        names = find_inputs(init, predict, reads, made)
    else:
        names = [*chosen_inputs(inputs, reads), *(name for name in reads if name not in made)]
    params = {name: value for name, value in made.items() if name not in weights and name not in names}
    examples = {name: example_shape(made.get(name)) for name in names}
    return ImportedModel(predict, params, examples, list(dict.fromkeys(predict.external_output)), root)
