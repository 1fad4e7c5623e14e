"""Records what Caffe2's optimizer builders and recurrent cells compute. Run it with a Python that has Caffe2."""

import json
from pathlib import Path

import numpy as np
from caffe2.python import attention, brew, core, gru_cell, optimizer, rnn_cell, workspace
from caffe2.python.model_helper import ModelHelper
from caffe2.python.modeling.gradient_clipping import GradientClipping

FOLDER = Path(__file__).parent / "caffe2"
np.asscalar = lambda value: value.item()  # Caffe2 calls it, and NumPy has dropped it
rng = np.random.RandomState(0)
STEPS, BATCH, FEATURES, HIDDEN = 5, 3, 4, 2


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def save(name, net, init_net, feeds, outputs, iterations=1):
    workspace.ResetWorkspace()
    for blob, value in feeds.items():
        workspace.FeedBlob(blob, value)
    arrays = {f"in/{blob}": value for blob, value in feeds.items()}
    if init_net:
        workspace.RunNetOnce(init_net)
        arrays["init_net"] = np.frombuffer(init_net.Proto().SerializeToString(), np.uint8)
    workspace.CreateNet(net)
    workspace.RunNet(net, iterations)
    arrays.update((f"out/{blob}", workspace.FetchBlob(blob)) for blob in outputs)
    meta = {"rtol": 2e-5, "atol": 2e-6, "iterations": iterations}
    for key, data in ("net", net.Proto().SerializeToString()), ("meta", json.dumps(meta).encode()):
        arrays[key] = np.frombuffer(data, np.uint8)
    (FOLDER / name).parent.mkdir(exist_ok=True)
    np.savez_compressed(FOLDER / name, **arrays)


def updates(name, builder, sparse=False, clipping=None):
    """Three steps toward a target."""
    model, feeds = ModelHelper(name="step"), {"w": normal(5, 3), "target": normal(4 if sparse else 5, 3)}
    w = core.BlobReference("w")
    gradient = model.net.Sub([model.net.Gather([w, "ids"], "rows") if sparse else w, "target"], "w_grad")
    if sparse:
        feeds["ids"] = np.int32([3, 0, 3, 1])
        gradient = core.GradientSlice(core.BlobReference("ids"), gradient)
    if clipping:
        clipping(model.net, model.param_init_net, {w: gradient})
    builder(model.net, model.param_init_net, w, gradient)
    state = [blob for op in model.param_init_net.Proto().op if op.type == "ConstantFill" for blob in op.output]
    save(f"optimizers/{name}", model.net, model.param_init_net, feeds, ["w", *state], 3)


def record_optimizers():
    both = {
        "adadelta": lambda: optimizer.AdadeltaOptimizer(0.5, decay=0.8),
        "ftrl": lambda: optimizer.FtrlOptimizer(0.5, beta=0.1, lambda1=0.4, lambda2=0.2),
        "wngrad": lambda: optimizer.WngradOptimizer(0.5, epsilon=0.1),
        "storm": lambda: optimizer.StormOptimizer(0.2),
        "nesterov": lambda: optimizer.SgdOptimizer(0.1, momentum=0.7, nesterov=1),
    }
    dense = {
        "rms_prop": optimizer.RmsPropOptimizer(0.1, momentum=0.5),
        "group_ftrl": optimizer.GFtrlOptimizer(0.5, beta=0.1, lambda1=1.2, lambda2=0.2),
        "lars": optimizer.SgdOptimizer(0.1, lars=0.5),
        "decay_adagrad": optimizer.DecayAdagradOptimizer(0.1, beta1=0.5, weight_decay=0.1),
        "yellow_fin": optimizer.YellowFinOptimizer(0.1, mu=0.3, beta=0.5, curv_win_width=2),
        "rate_adaption": optimizer.AdamOptimizer(0.1, use_lr_adaption=True, lr_alpha=0.3),
        "wngrad_outputs": optimizer.WngradOptimizer(0.5, output_effective_lr_and_update=True),
    }
    sparse = {
        "row_wise_adagrad": optimizer.AdagradOptimizer(0.1, rowWise=True, weight_decay=0.2),
        "row_wise_adam": optimizer.AdamOptimizer(0.1, rowWise=True),
        "merged_by_sum": optimizer.AdagradOptimizer(0.1, sparse_dedup_aggregator="sum"),
        "merged_by_mean": optimizer.SgdOptimizer(0.1, sparse_dedup_aggregator="mean"),
    }
    for name, make in both.items():
        dense[name], sparse[f"sparse_{name}"] = make(), make()
    for name, builder in {**dense, **sparse}.items():
        updates(name, builder, name in sparse)
    clippings = {
        "l2": {"grad_clip_method": "by_norm", "clip_threshold": 4.0},
        "l1": {"grad_clip_method": "by_norm", "clip_norm_type": "l1_norm", "clip_threshold": 10.0},
        "value": {"grad_clip_method": "by_value", "clip_min": -0.5, "clip_max": 0.5},
    }
    for name, arguments in clippings.items():
        updates(f"clipped_by_{name}", optimizer.SgdOptimizer(0.4), clipping=GradientClipping(**arguments))

    model = ModelHelper(name="step")
    y = brew.fc(model, "x", "y", 3, 2, weight_init=("ConstantFill", {"value": 0.3}))
    model.AddGradientOperators([model.net.SumElements(model.net.Tanh(y, "t"), "loss")])
    optimizer.add_weight_decay(model, 0.1)
    optimizer.build_sgd(model, 0.1, momentum=0.9, max_gradient_norm=0.5, allow_lr_injection=True)
    save("optimizers/global_norm", model.net, model.param_init_net, {"x": normal(4, 3)}, model.params, 3)

    net = core.Net("operators")
    feeds = {"p": normal(3, 2), "g": normal(3, 2), "m": normal(3, 2), "nz": normal(3, 2, 2) ** 2}
    feeds.update(rate=np.float32([0.25]), norm=np.float32([3]), zeros=np.zeros((3, 2), np.float32))
    net.MomentumSGD(["g", "m", "rate"], ["step", "new_m"], momentum=0.5)
    net.Ftrl(["p", "nz", "g", "rate"], ["new_p", "new_nz"])
    net.ClipTensorByScaling(["g", "norm", "rate"], "clipped", threshold=4.0)
    net.Lars(["zeros", "g", "rate", "rate", "norm"], "factor")
    net.LearningRateAdaption(["rate", "g", "m"], "new_rate", normalized_lr_adaption=False)
    net.LpNorm("g", "mean", p=1, average=True)
    net.SumSqrElements("g", "mean_square", average=True)
    save("optimizers/operators", net, None, feeds, [blob for op in net.Proto().op for blob in op.output])


def record_rates():
    warm_up = {"start_warmup_multiplier": 0.25, "constant_warmup_num_iter": 2, "linear_warmup_num_iter": 3}
    policies = [
        ("hill", {"num_iter": 3, "start_multiplier": 0.2, "gamma": 0.5, "power": 0.75, "end_multiplier": 0.3}),
        ("gate", {"num_iter": 4, "multiplier_2": 0.1}),
        ("slope", {"num_iter_1": 2, "multiplier_1": 0.9, "num_iter_2": 8, "multiplier_2": 0.2}),
        ("pieceWarmup", {"m1": 0.1, "n1": 3, "m2": 0.7, "n2": 7}),
        ("alter", {"active_period": 2, "inactive_period": 3}),
        ("alter", {"active_period": 2, "inactive_period": 3, "active_first": False}),
        ("cyclical", {"max_lr": 2.0, "stepsize": 3, "decay": 0.5}),
        ("cosine", {"period": 4}),
        ("cosine", {"period": 3, "t_mult": 2.0, "lr_shrink": 0.5, "max_lr": 0.9, "min_lr": 0.2}),
        ("constantThenLinearWarmup", warm_up),
        ("compositeCyclical", {**warm_up, "cyclical_max_lr": 2.0, "cyclical_step_size": 3, "cyclical_decay": 0.5}),
        ("compositeCosine", {**warm_up, "cosine_period": 5}),
    ]
    net, feeds = core.Net("rates"), {f"i{i}": np.int64([i]) for i in (0, 2, 3, 4, 7, 13, 20)}
    rates = [
        net.LearningRate(i, f"{policy}{number}_{i}", base_lr=-0.5, policy=policy, **arguments)
        for number, (policy, arguments) in enumerate(policies)
        for i in feeds
    ]
    save("optimizers/rates", net, None, feeds, rates)


def recurrent(name, build, **more):
    """`build(model)` returns the outputs. Every weight is drawn here, and fed."""
    model = ModelHelper(name="layer")
    feeds = {"x": normal(STEPS, BATCH, FEATURES), "lengths": np.int32([5, 0, 3]), **more}
    feeds.update(h=normal(1, BATCH, HIDDEN), c=normal(BATCH, HIDDEN), shared=normal(HIDDEN))
    outputs = build(model)
    workspace.ResetWorkspace()
    workspace.RunNetOnce(model.param_init_net)
    for blob in workspace.Blobs():
        value = workspace.FetchBlob(blob)
        feeds[blob] = normal(*value.shape) / 2 if blob in map(str, model.params) else value
    save(f"recurrent/{name}", model.net, None, feeds, [blob for blob in outputs if blob is not None])


def record_recurrent():
    def cell(kind, lengths, states, size=HIDDEN, **arguments):
        return lambda model: kind(model, "x", lengths, states, FEATURES, size, "cell", **arguments)

    def backwards(model):
        reversed_x = model.net.ReversePackedSegs(["x", "lengths"], "reversed")
        y, last = rnn_cell.BasicRNN(
            model, reversed_x, "lengths", ["h"], FEATURES, HIDDEN, "cell", activation="relu", forward_only=True
        )
        y = model.net.ReversePackedSegs([y, "lengths"], "y")
        return model.net.VariableLengthSequencePadding([y, "lengths"], y), last

    def trained(kind, states):
        def build(model):
            lengths, *first = map(core.BlobReference, ["lengths", *states])
            y = cell(kind, lengths, first, static_rnn_unroll_size=STEPS)(model)[0]
            gradients = model.AddGradientOperators([model.net.SumElements(model.net.Sqr(y, "squares"), "loss")])
            return [y, *(gradients[weight] for weight in model.params)]

        return build

    def attending(model):
        return rnn_cell.LSTMWithAttention(
            model, "x", "lengths", "h", "h", "context", 6, "encoded", "encoded_lengths", FEATURES, HIDDEN, "cell",
            attention_type=attention.AttentionType.Recurrent,
        )  # fmt: skip

    recurrent("lstm", cell(rnn_cell.LSTM, "lengths", ["shared", "c"], forget_bias=1.0))
    recurrent("lstm_layers", cell(rnn_cell.LSTM, "lengths", None, [3, 2], drop_states=True, forward_only=True))
    recurrent("lstm_unrolled", trained(rnn_cell.LSTM, ["h", "h"]))
    recurrent("gru_unrolled", trained(gru_cell.GRU, ["h"]))
    recurrent("multiplicative_lstm", cell(rnn_cell.MILSTM, "lengths", ["h", "c"], forward_only=True))
    recurrent("layer_norm_lstm", cell(rnn_cell.LayerNormLSTM, "lengths", ["h", "c"], forward_only=True))
    recurrent("gru", cell(gru_cell.GRU, None, ["h"], forward_only=True))
    recurrent("backwards", backwards)
    encoder = {"encoded": normal(4, BATCH, 6), "encoded_lengths": np.int32([4, 1, 2]), "context": normal(1, BATCH, 6)}
    recurrent("attention", attending, **encoder)


if __name__ == "__main__":
    record_optimizers()
    record_rates()
    record_recurrent()
