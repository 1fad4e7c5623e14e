"""`bf.add_optimizer`: appends weight updates to a net, and the fills of the optimizer's state to its init net."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from blobflow.builder import calls
from blobflow.builder.models import listed
from blobflow.builder.net import Net
from blobflow.importers.imported_model import all_ops
from blobflow.importers.placeholders import taken_as_data
from blobflow.proto import DeviceOption, NetDef, OpDef
from blobflow.proto.errors import NetError, did_you_mean
from blobflow.proto.io import as_net
from blobflow.proto.tensors import DATA_TYPES
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.compile.passes.resolve import analyse_shapes, blob_specs
from blobflow.runtime.ir.dims import is_concrete
from blobflow.runtime.ir.spec import UNKNOWN, Spec, may_be_float
from blobflow.runtime.op import registry
from blobflow.runtime.op.arguments import ArgumentError
from blobflow.runtime.system.sandbox import PathSandbox
from blobflow.training.gradients import add_gradients

# Each method's default rate, and its arguments.
_METHODS = {
    "sgd": (0.01, ("momentum", "nesterov")),
    "adam": (0.001, ("beta1", "beta2", "epsilon")),
    "adagrad": (0.01, ("epsilon",)),
}
# Each policy's required and optional arguments. LearningRate's own defaults would quietly give a rate of 0.
_POLICIES = {
    "fixed": ((), ()),
    "step": (("stepsize", "gamma"), ()),
    "exp": (("gamma",), ()),
    "inv": (("gamma", "power"), ()),
    "poly": (("max_iter", "power"), ()),
    "linearWarmup": (("num_iter",), ("start_multiplier",)),
    "constantWarmup": (("num_iter",), ("multiplier",)),
}


def add_optimizer(
    net: NetDef | Net,
    loss: str | Mapping[str, Any],
    method: str = "sgd",
    lr: float | None = None,
    *,
    params: str | Iterable[str] | None = None,
    init: NetDef | None = None,
    weight_decay: float = 0.0,
    policy: str = "fixed",
    **arguments: Any,
) -> NetDef:
    """Appends gradients and weight updates to a net, so that each run of it is one training step.

    An error leaves both the net and the init net as they were.

    Parameters
    ----------
    net : Net or NetDef
        The net to extend, in place.
    loss : str or dict
        The blob to minimise, or the gradients that `bf.add_gradients` returned.
    method : {"sgd", "adam", "adagrad"}, default "sgd"
        The update rule.
    lr : float, optional
        The learning rate, which is positive. The default is 0.001 for "adam", and otherwise 0.01.
    params : str or list of str, optional
        The weights to train. By default they are a Net's trainable parameters, or the floats that `init` makes.
    init : NetDef, optional
        The init net, to which the fills of the optimizer's state are added. By default it is a Net's own, or else a
        new net.
    weight_decay : float, default 0
        Adds this multiple of each weight to its gradient.
    policy : str, default "fixed"
        The learning rate schedule, with its keywords: "fixed", "step" (`stepsize`, `gamma`), "exp" (`gamma`), "inv"
        (`gamma`, `power`), "poly" (`max_iter`, `power`), "linearWarmup" (`num_iter`, optionally `start_multiplier`)
        or "constantWarmup" (`num_iter`, optionally `multiplier`).
    **arguments
        The policy's keywords and the method's: `momentum` and `nesterov` for "sgd", `beta1`, `beta2` and `epsilon` for
        "adam", and `epsilon` for "adagrad".

    Returns
    -------
    NetDef
        The init net. Run it once before the first step.

    Examples
    --------
    >>> net = bf.Net()
    >>> w = net.param("w", 2, 8.0)
    >>> init = bf.add_optimizer(net, net.SumElements(w * w), "sgd", lr=0.25)
    >>> ws = bf.Workspace()
    >>> ws.run(init)
    >>> ws.run(net, iterations=3)
    >>> ws.fetch(w)
    array([1., 1.], dtype=float32)
    """
    if not isinstance(net, NetDef | Net):
        raise ArgumentError(f"net must be a NetDef or a Net, not {type(net).__name__}")
    if not isinstance(init, NetDef | None) or init is net:
        raise ArgumentError("init must be a NetDef of its own", "for a Net, give its to_proto()")
    rule = _rule(method, lr, weight_decay, policy, arguments)
    if init is None:
        init = net.init if isinstance(net, Net) else NetDef(name=f"{net.name}_init")
    if isinstance(net, Net):
        with net.draft.large_change():
            updates = _updates(net, loss, rule, params, init)
            for name, spec in updates.state.items():
                net.input(name, spec.shape, spec.dtype)
            for op in updates.ops:
                net.append(op)
    else:
        changed = deepcopy(net)
        updates = _updates(changed, loss, rule, params, init)
        changed.op.extend(updates.ops)
        changed.external_input.extend(updates.state)
        net.CopyFrom(changed)
    init.op.extend(updates.fills)
    return init


@dataclass
class _Rule:
    method: str
    lr: float
    weight_decay: float
    arguments: dict[str, Any]  # for the update operator
    schedule: dict[str, Any]  # for the LearningRate operator


def _rule(method: str, lr: float | None, weight_decay: float, policy: str, arguments: dict[str, Any]) -> _Rule:
    method = str(method).lower()
    for noun, name, known in (("method", method, _METHODS), ("policy", str(policy), _POLICIES)):
        if name not in known:
            raise ArgumentError(f'unknown {noun} "{name}"', did_you_mean(name, known, f"use {', '.join(known)}"))
    (usual_lr, own), (required, optional) = _METHODS[method], _POLICIES[policy]
    lr = usual_lr if lr is None else lr
    for name in arguments:
        if name not in (*own, *required, *optional):
            takes = ", ".join(["lr", "weight_decay", *own, *required, *optional])
            raise ArgumentError(
                f'{method} with the policy "{policy}" has no argument "{name}"', f"its arguments are {takes}"
            )
    for name, value in {"lr": lr, "weight_decay": weight_decay, **arguments}.items():
        if not (isinstance(value, int | float | np.number) and 0 <= value < math.inf) or name == "lr" and not value:
            least = "above 0" if name == "lr" else "from 0"
            raise ArgumentError(f"{name} must be a number {least}, not {value!r:.60}")
    for name in required:
        if name not in arguments:
            raise ArgumentError(f'the policy "{policy}" needs {" and ".join(required)}')
    if not arguments.get("momentum", 0) < 1:
        raise ArgumentError(f"momentum must be below 1, not {arguments['momentum']}")
    if arguments.get("nesterov") and not arguments.get("momentum"):
        raise ArgumentError("nesterov needs a momentum")
    schedule = {name: value for name, value in arguments.items() if name not in own}
    update = {name: value for name, value in arguments.items() if name in own}
    return _Rule(method, float(lr), float(weight_decay), update, {"policy": policy, **schedule})


def _updates(net: NetDef | Net, loss: Any, rule: _Rule, params: Any, init: NetDef) -> "_Updates":
    """Adds the gradients to the net, and returns the update operators and state for the caller to add."""
    if isinstance(net, Net):
        specs = {blob.name: blob.spec for blob in net}
        made = [blob.name for blob in net.params] if init is net.init else _floats(_made_by(init))
    else:
        specs = _made_by(init)
        made = _floats(specs)
    graph = Graph(as_net(net), PathSandbox())
    specs = graph.declared | specs
    if params is None:  # what the net itself updates, such as a running mean, is no parameter
        names = [name for name in made if name in graph.inputs and name not in graph.written]
        if not names:
            hint = "make them with net.param" if isinstance(net, Net) else "give the net that makes them as init="
            raise NetError(f'net "{graph.name}" has no weights to train', f"{hint}, or name them in params=")
        if isinstance(net, NetDef) or init is not net.init:
            for name in filter(taken_as_data(as_net(net)).__contains__, names):
                raise NetError(
                    f'"{name}" is the data of a layer, so what init makes may be only a stand-in for a feed',
                    "name the weights to train in params=",
                )
    else:
        names = listed(params)
        for name in names:
            if name in graph.written:
                raise NetError(f'"{name}" cannot be trained, because the net itself writes it')
            if name not in graph.inputs:
                raise NetError(f'net "{graph.name}" does not read "{name}"', did_you_mean(name, graph.inputs))
    gradients = loss if isinstance(loss, Mapping) else add_gradients(net, loss, names)
    unreached = [name for name in names if name not in gradients]
    if unreached == names or (unreached and params is not None):
        raise NetError(f'no gradient of the loss reaches "{unreached[0]}"' if names else "params is empty")

    updates = _Updates(as_net(net), init, rule)
    for name in names:
        if name in gradients:
            updates.add_update(name, specs.get(name, UNKNOWN), gradients[name])
    updates.add("Iter", [updates.iteration], [updates.iteration])  # last, so that the first step is number 0
    for _, error in Graph(NetDef(name=net.name, op=updates.ops), PathSandbox()).errors:
        raise calls.placed_at(rule.method, error)
    return updates


def _made_by(init: NetDef) -> dict[str, Spec]:
    graph = Graph(init, PathSandbox(Path.cwd()), init.SerializeToString()).checked()
    specs = blob_specs(graph, analyse_shapes(graph, {}, None, anything_may_exist=True))
    return {name: spec for name, spec in specs.items() if name in graph.written}


def _floats(specs: Mapping[str, Spec]) -> list[str]:
    """Returns the blobs that may be floats, including those whose dtype is unknown until run time."""
    return [name for name, spec in specs.items() if may_be_float(spec)]


class _Updates:
    """Generates the updates with Caffe2's operators.

    MomentumSGDUpdate subtracts its step and the others add it, which decides the sign of the learning rate.
    """

    def __init__(self, net: NetDef, init: NetDef, rule: _Rule) -> None:
        self.ops: list[OpDef] = []
        self.fills: list[OpDef] = []
        self.state: dict[str, Spec] = {}
        self._rule = rule
        self._writers = {name: op for op in net.op for name in op.output}
        self._taken = {name for op in (*all_ops(net), *all_ops(init)) for name in (*op.input, *op.output)}
        self._taken.update(net.external_input)
        self._option = DeviceOption()
        self._numbers: dict[tuple[str, Any, bytes], str] = {}
        self.iteration = self._zeros("iter", "", Spec((1,), np.int64))
        self._subtracts = rule.method == "sgd" and bool(rule.arguments.get("momentum"))
        base = rule.lr if self._subtracts else -rule.lr
        self._rate = self.add("LearningRate", [self.iteration], [self._unused("lr")], base_lr=base, **rule.schedule)

    def add_update(self, p: str, spec: Spec, gradient: Any) -> None:
        rule, rate = self._rule, self._rate
        sparse = not isinstance(gradient, str)
        g = listed(gradient)
        if len(g) != 1 + sparse:
            raise ArgumentError(f'the gradient of "{p}" must be a blob, or a pair of indices and values')
        for name in g:
            if name not in self._taken:
                raise NetError(f'the gradient "{name}" of "{p}" is not a blob of this net')
        self._option = self._writers.get(g[-1], OpDef()).device_option  # the updates run on the gradient's device
        dtype = np.dtype(np.float32) if spec.dtype is None else spec.dtype
        if rule.weight_decay or (sparse and self._subtracts):  # both touch every row, so the gradient becomes dense
            total = [self._unused(f"{p}_total_grad")]
            if rule.weight_decay:
                self.add("Scale", [p], total, scale=rule.weight_decay)
            else:
                self.add("ConstantFill", [p], total, dtype=DATA_TYPES[dtype])
            if sparse:
                one = self._number("one", dtype)
                self.add("ScatterWeightedSum", [*total, one, *g, one], total)
            else:
                self.add("Add", [*total, *g], total)
            g, sparse = total, False
        prefix = "Sparse" * sparse
        if rule.method == "adam":
            state = [p, self._zeros(f"{p}_first_moment", p, spec), self._zeros(f"{p}_second_moment", p, spec)]
            self.add(f"{prefix}Adam", [*state, *g, rate, self.iteration], state, **rule.arguments)
        elif rule.method == "adagrad":
            state = [p, self._zeros(f"{p}_squared_sum", p, spec)]
            self.add(f"{prefix}Adagrad", [*state, *g, rate], state, **rule.arguments)
        elif self._subtracts:  # the step gets a blob of its own, since two weights may share a gradient
            m, step = self._zeros(f"{p}_momentum", p, spec), self._unused(f"{p}_step")
            self.add("MomentumSGDUpdate", [*g, m, rate, p], [step, m, p], **rule.arguments)
        else:
            one, rate = self._number("one", dtype), rate if dtype == np.float32 else self._number(rate, dtype)
            self.add("ScatterWeightedSum" if sparse else "WeightedSum", [p, one, *g, rate], [p])

    def add(self, type: str, inputs: Sequence[str], outputs: Sequence[str], **arguments: Any) -> str:
        kind = registry.find(type)
        self.ops.append(calls.op_def(kind, arguments, inputs, outputs))
        if self._option.ListFields() and not kind.host_only:
            self.ops[-1].device_option.CopyFrom(self._option)
        return outputs[0]

    def _number(self, source: str, dtype: np.dtype[Any]) -> str:
        """Returns a blob with the constant 1 (`source` is "one") or the learning rate, in this dtype."""
        key = source, dtype, self._option.SerializeToString()
        if key not in self._numbers:
            name = self._numbers[key] = self._unused(source)
            if source == "one":
                self.add("ConstantFill", [], [name], shape=[1], value=1.0, dtype=DATA_TYPES[dtype])
            else:
                self.add("Cast", [source], [name], to=dtype.name)
        return self._numbers[key]

    def _zeros(self, stem: str, like: str, spec: Spec) -> str:
        """Adds a zero-filled state blob like a weight. If its shape is known, its fill does not need the weight."""
        name = self._unused(stem)
        known = spec.shape is not None and is_concrete(spec.shape)
        if spec.dtype is None:
            self.fills.append(calls.op_def(registry.find("ZerosLike"), {}, [like], [name]))
        else:
            arguments = {"shape": spec.shape if known else None, "dtype": DATA_TYPES[spec.dtype]}
            self.fills.append(calls.op_def(registry.find("ConstantFill"), arguments, [] if known else [like], [name]))
        self.state[name] = spec
        return name

    def _unused(self, stem: str) -> str:
        numbered = (f"{stem}_{number}" for number in itertools.count(2))
        name = next(name for name in itertools.chain([stem], numbered) if name not in self._taken)
        self._taken.add(name)
        return name
