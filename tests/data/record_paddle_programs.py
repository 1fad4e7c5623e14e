"""Records whole small programs with their results: python record_paddle_programs.py OUTPUT.json.xz

Under Paddle 2 it records the programs with control flow. Under Paddle 3 it also records one program for each operator
whose spelling differs from Paddle 2's, and some more.
"""

import json
import lzma
import sys
import tempfile
from pathlib import Path

import numpy as np
import paddle as P
import paddle.nn.functional as F
from paddle.vision import ops as V

IS_PADDLE_3 = not P.__version__.startswith("2.")


def counts_up(x):
    total = P.zeros_like(x[0])
    for i in range(P.shape(x)[0]):
        total = total * 0.5 + x[i]
    return total


def grows(x):
    rows = x[:1] * 1
    while P.shape(rows)[0] < P.shape(x)[0] + 3:
        count = P.shape(rows)[0]
        scores = P.matmul(rows, rows, transpose_y=True) + P.arange(count).astype("float32") + P.ones([count, count])
        rows = P.concat([rows, P.tanh(F.softmax(scores)[-1:] @ rows + 1)]).reshape([count + 1, 4])
    return rows


def swaps(x):
    a, b, i = x, x + 1, P.full([], 0, "int32")
    while i < P.shape(x)[0]:
        a, b, i = b, a + b, i + 1
    return a, b


def never_runs(x):
    while x.sum() > 1000:
        x = x / 2
    return x


def branches(x):
    if x.mean() > 0:
        y, z = x * 2, x[:1]
    elif x.mean() > -100:
        y, z = x - 1, x[:2]
    else:
        y, z = x, x
    return y, z


def one_armed(x):
    if P.shape(x)[0] > 3:
        x = x[1:] * 3
    return x


def known_branch(x):
    if P.shape(x)[1] == 4:  # noqa: SIM108 (Paddle converts statements)
        y = x + 1
    else:
        y = x - 1
    return y


def breaks(x):
    total = P.zeros([], "float32")
    for i in range(P.shape(x)[0]):
        if i == 1:
            continue
        total += x[i].abs().sum()
        if total > 7:
            break
    return total


def asserts(x):
    assert x.abs().sum() > 0
    return x + 1


def returns_early(x):
    if x.sum() > 0:
        return x + 1
    return x * x


def nested_loops(x):
    total = P.zeros([4])
    for i in range(P.shape(x)[0]):
        for j in range(i + 1):
            total += x[i] * x[j]
    return total


def collects(x):
    parts = P.tensor.create_array("float32")
    for i in range(P.shape(x)[0]):
        parts.append(x[i : i + 2][:1] * 2)
    return P.concat(parts), parts[0], parts[-1]


def stacks_some(x):
    parts = P.tensor.create_array("float32", [x[0] * 1])
    for i in range(P.shape(x)[0]):
        if (x[i] * 1).sum() > 0:
            parts.append(x[i] + parts[-1])
    return P.stack(parts, axis=1), P.tensor.array_length(parts)


def pops(x):
    parts = P.tensor.create_array("float32")
    for i in range(P.shape(x)[0]):
        parts.append(x[i] + 1)
    last = parts.pop()
    return last, P.stack(parts)


def slices_a_list(x):
    parts = P.tensor.create_array("float32")
    for i in range(P.shape(x)[0]):
        parts.append(x[i] + 1)
    return P.stack(parts[1:3])


def fills_rows(x):
    out = P.zeros_like(x)
    for i in range(P.shape(x)[0]):
        out[i, 1:] = x[i, :3] + i.astype("float32")
    return out


def switches(x):
    cases = {1: lambda: x + 1, 3: lambda: x * 2, 5: lambda: x - 7}
    return P.static.nn.switch_case(P.shape(x)[0].astype("int32"), cases, default=lambda: -x)


class Buffered(P.nn.Layer):
    def __init__(self):
        super().__init__()
        self.cell, self.norm = P.nn.RNN(P.nn.GRUCell(4, 3)), P.nn.BatchNorm1D(3)
        self.register_buffer("kept", P.rand([3]))
        self.register_buffer("unkept", P.rand([3]), persistable=False)
        self.loose = P.rand([3])

    def forward(self, x):
        y = self.norm(self.cell(x.unsqueeze(0))[0][0]) * self.kept + self.unkept + self.loose
        return y


class Doubling(P.autograd.PyLayer):
    @staticmethod
    def forward(context, x):
        return P.tanh(x) * 2

    @staticmethod
    def backward(context, dy):
        return dy * 2


def own_gradient(x):
    return Doubling.apply(x) + x


class Decoding(P.nn.Layer):
    """Greedy decoding with a cache that grows, until every row has given a 3."""

    def __init__(self):
        super().__init__()
        self.embed, self.attend, self.out = P.nn.Embedding(5, 4), P.nn.MultiHeadAttention(4, 2), P.nn.Linear(4, 5)

    def forward(self, x):
        seen, count = x.unsqueeze(1), P.shape(x)[0]
        ids, scores = P.zeros([count, 7], "int32"), P.zeros([count, 6, 5])
        for i in range(P.to_tensor(6)):
            step = self.out(self.attend(seen[:, -1:], seen, seen))[:, 0]
            scores[:, i] = step
            ids[:, i + 1] = step.argmax(1, dtype="int32")
            seen = P.concat([seen, self.embed(ids[:, i + 1]).unsqueeze(1)], 1)
            if (ids[:, 1:] == 3).any(-1).all():
                break
        return ids, F.softmax(scores[:, : i + 1])


def in_place(x):
    y = x * 1
    y.add_(x).scale_(2.0)
    y[0] = 5
    y[1:, ::2] = x[1:, :2]
    y[y > 4] = 0.5
    return F.relu_(y).reshape_([-1])


CONTROL = [
    *(counts_up, grows, swaps, never_runs, branches, one_armed, known_branch, breaks, returns_early, nested_loops),
    *(collects, stacks_some, pops, slices_a_list, asserts, fills_rows, switches, Buffered, in_place),
    *(own_gradient, Decoding),
]

# Expressions of x and y (N, 4, 6, 6), m (N, 4), the integers i (N, 4) and k (3,), and n, the tensor that holds N.
OPERATORS = """
x + y; x - 2; 2 / y; x * y; P.maximum(x, y); P.minimum(x, y); P.fmax(x, y); x % y; (i - 2) // 3; (i - 2) % 3; x ** 2
x.abs() ** y; P.heaviside(x, y); P.atan2(x, y); P.add_n([x, y, x]); P.lerp(x, y, 0.3); P.where(x > 0, x, y); -x
F.hardswish(x); F.hardsigmoid(x); F.hardshrink(x); F.hardtanh(x); F.leaky_relu(x, 0.3); F.softshrink(x); F.mish(x)
F.thresholded_relu(x); F.relu6(x * 9); F.swish(x); F.silu(x); F.gelu(x, True); F.elu(x); F.selu(x); F.celu(x)
F.softplus(x, 2); F.log_sigmoid(x); F.tanhshrink(x); F.prelu(x, m[0]); F.log_softmax(x, 1); F.softmax(x, 1); P.stanh(x)
P.round(i.astype('float32') - 1.5); P.isnan(x); P.isinf(x); P.isfinite(x); P.isclose(x, y); P.sign(x); P.trunc(x * 3)
P.clip(x, -0.5); P.clip(x, m.min(), m.max()); P.clip(i, 1, 2); P.scale(x, m[0, :1], 1.0); i * 2 + 1; x.astype('int32')
(x > 0) & (y > 0); P.logical_xor(x > 0, y > 0); ~(x >= y); i == 1; i / 2; P.increment(n.astype('float32').reshape([1]))
P.matmul(x, y, True); P.bmm(x[0], y[0]); P.mv(m, m[0]); P.dot(m, m); P.addmm(m, m, x[0, :, 0, :4], 2.0, 3.0)
P.einsum('nchw,nc->nhw', x, m); P.cross(m[:, :3], m[:, 1:], 1); P.trace(x[0, 0]); P.diagonal(x, 0, 2, 3); P.diag(m[0])
x.sum(); x.sum([1, -1], keepdim=True); (x > 0).sum(1); x.mean(1); x.max(); x.min(2); m.prod(1); P.amax(x, 1); x.std(1)
(x > 0).all(1); (x > 0).any(); x.argmax(); x.argmin(1, dtype='int32'); x.cumsum(1); m.cumsum(); m.cumprod(1)
P.logsumexp(x, 1); F.normalize(x); P.linalg.norm(x, 'fro', [2, 3]); P.argsort(m, descending=True); P.sort(m); m.var()
P.topk(m, 2); P.topk(x, n, 2, False); P.unique(i, True, True, True); P.searchsorted(P.sort(m), m); P.kthvalue(m, 2)
P.full([n, 2], 7, 'int64'); P.full([2], float('-inf')) + m[0, :2]; P.zeros_like(x); P.full_like(i, 3, 'float32')
P.arange(n); P.arange(0.5, 3, 0.7) + m[0]; P.linspace(0, 1, 4) + m; P.eye(4) + m[0]; P.tril(x, 1); P.triu(x)
F.one_hot(i, 5); F.sequence_mask(k, 4); P.to_tensor([[1.5, 2, 3, 4]]) + m; P.to_tensor([True, False, True]) & (k > 0)
P.shape(x); P.numel(x); x.reshape([n, -1, 6]); x.reshape([0, -1]); x.flatten(1, 2); x[:, :1].squeeze(1)
m.unsqueeze([0, 2]); x.transpose([0, 2, 3, 1]); P.concat([x, y], -1); P.stack([x, y], 1); P.unstack(x, 1)
P.unbind(m, 1); P.chunk(x, 2, 1); P.split(x, [1, -1, 2], 2); P.split(x, [n, 6 - n], 2); m.expand([2, n, 4])
m[:1].expand_as(m); P.tile(m, [n, 2]); P.repeat_interleave(m, 2, 1); P.roll(x, [1, -2], [2, 3]); P.flip(x, [1])
P.meshgrid(m[0], m[:, 0]); P.assign(x); F.pad(x, [1, 2, 0, 1], 'reflect'); F.pad(x, [1, 2, 0, 1], value=2.0)
F.pad(m, [0, 1, 2, 0], value=3.0); x[:, 1, 2:-1]; x[:, :n]; x[..., ::-2]; P.strided_slice(x, [1], [0], [4], [n])
x[:, None, ::2]; x[:, k]; m[m > 0]; x[:, k, k]; x[-1]; P.gather(x, k, 2); P.gather_nd(x[0], i[:, :2])
P.index_select(x, k, 3); P.index_sample(m, i); P.nonzero(m > 0); P.take_along_axis(m, i, 1)
P.put_along_axis(m, i[:, :1], 9.0, 1); P.scatter(x[0], k, y[0, :3], False); P.scatter_nd_add(x[0], k[:, None], y[0, :3])
P.masked_select(x, y > 1); P.masked_fill(x, y[:1] > 0, -1.0); P.index_add(x, k, 1, y[:, :3])
P.static.setitem(x, (slice(None), slice(1, n)), 2.0); P.static.setitem(x, (0, n), y[0, 0])
F.conv2d(x, y[:, :, :3, :3].reshape([2, 4, 3, 3]), m[0, :2], 2, 1); F.conv1d(x[0], y[0, :2, :, :3], padding='SAME')
F.conv2d_transpose(x, y[0, :, :2, None, :3], stride=2, output_padding=1)
F.conv2d_transpose(x, y[0, :, :2, None, :3], stride=2, output_size=P.stack([n + 9, n + 12]))
P.split(x, [n, -1, 1], 2); P.isclose(x, y, 0.5, 0.2)
F.conv2d_transpose(x[:, :, : n + 1], y[0, :, :2, None, :3], stride=2, padding=[0, 1], dilation=2, output_size=[6, 13])
F.max_unpool2d(*F.max_pool2d(x, 2, return_mask=True), 2, output_size=[n + 4, n * 3])
P.strided_slice(x, [1], [3], [-1], [-n]); P.heaviside(x.round(), y); P.cross(m[:, :3], m[:, 1:], -1)
F.conv3d(x[:, None], y[0, :2, None, None, :2, :2]); F.max_pool2d(x, 3, 2, 1); F.avg_pool2d(x, 4, 3, ceil_mode=True)
F.adaptive_avg_pool2d(x, 4); F.adaptive_max_pool2d(x, 2); F.avg_pool3d(x[:, None], 2); F.max_pool1d(x[0], 2)
F.unfold(x, 3); F.pixel_shuffle(x, 2); F.pixel_unshuffle(x, 2); F.channel_shuffle(x, 2)
F.layer_norm(x, [6], y[0, 0, 0]); F.instance_norm(x); F.group_norm(x, 2, weight=m[0], bias=m[1])
F.local_response_norm(x, 3); F.dropout(x, 0.25, training=False, mode='downscale_in_infer'); F.embedding(i, x[0, 0], 1)
F.interpolate(x, scale_factor=1.5); F.interpolate(x, [n * 2, 5], mode='bilinear')
F.interpolate(x, [7, 4], mode='bicubic'); F.interpolate(x, P.shape(y)[2:] + 1, mode='bilinear', align_corners=True)
F.grid_sample(x, y[..., :2]); F.affine_grid(x[:, 0, :2, :3], [2, 1, 3, 4]); F.scaled_dot_product_attention(x, y, y)
F.glu(x); F.cosine_similarity(x, y); P.incubate.nn.functional.swiglu(x, y); P.copysign(x, y); F.temporal_shift(x, 2)
F.maxout(x, 2); V.roi_align(x, P.sort(m.abs() * 3), P.ones([2], 'int32'), 2)
V.roi_pool(x, P.sort(m.abs() * 3), P.ones([2], 'int32'), 2); V.nms(P.sort(x[0, 0, :, :4].abs()), 0.3)
V.prior_box(x, y, [2.0], [4.0], [2.0], flip=True)
V.box_coder(P.sort(m), [0.1, 0.1, 0.2, 0.2], x[0, :, :2, :4], 'decode_center_size')
V.deform_conv2d(x, y[:, :2], y[0, :3, :4, :1, None], mask=y[:, 2:3])
V.matrix_nms(P.sort(x[:, 0, :, :4].abs()), F.sigmoid(y[:, 0]), 0.3, 0.1, 5, 7, return_index=True)
V.distribute_fpn_proposals(P.sort(x[0, 0, :, :4].abs() * 200), 2, 4, 4, 224, rois_num=P.full([1], 6, 'int32'))
P.text.viterbi_decode(x[:, 0], y[0, 0], i[:, 0] + 2)
"""
SHAPES = {"x": (2, 4, 6, 6), "y": (2, 4, 6, 6), "m": (2, 4), "i": (2, 4), "k": (3,)}


def packed(array):
    return [array.dtype.name, array.shape, array.tobytes().hex()]


def seeded(name, shape, seed=0):
    """The tests draw the same inputs."""
    random = np.random.RandomState([seed, ord(name)])
    return random.randint(0, 4, shape).astype("int64") if name in "ik" else random.randn(*shape).astype("float32")


def case(name, folder, runs):
    """Describes the model in `folder`, with its results for each of `runs`: a seed, and its inputs' shapes."""
    executor = P.static.Executor(P.CPUPlace())
    results = []
    for seed, shapes in runs:
        with P.static.scope_guard(P.static.Scope()):  # Paddle 2 would keep its arrays from one run to the next
            program, feeds, fetches = P.static.load_inference_model(str(folder / "model"), executor)
            inputs = {name: seeded(name, shapes[name], seed) for name in feeds}
            outputs = [packed(np.array(y)) for y in executor.run(program, inputs, fetches, return_numpy=False)]
        results.append({"seed": seed, "shapes": {name: shapes[name] for name in feeds}, "outputs": outputs})
    files = {file.name: file.read_bytes() for file in folder.iterdir() if file.suffix != ".info"}
    if not IS_PADDLE_3:  # without the tracebacks, which are most of the file
        described = P.base.proto.framework_pb2.ProgramDesc.FromString(files["model.pdmodel"])
        for attribute in (a for block in described.blocks for op in block.ops for a in op.attrs):
            if attribute.name == "op_callstack":
                del attribute.strings[:]
        files["model.pdmodel"] = described.SerializeToString()
    return {"name": name, "files": {name: data.decode("latin-1") for name, data in files.items()}, "runs": results}


def record_control(function, folder):
    P.disable_static()
    P.seed(0)
    layer = function() if isinstance(function, type) else function
    options = {"full_graph": True} if IS_PADDLE_3 else {}
    static = P.jit.to_static(layer, [P.static.InputSpec([None, 4], "float32", "x")], **options)
    if isinstance(function, type):
        static.eval()
    P.jit.save(static, str(folder / "model"))
    P.enable_static()
    return case(function.__name__, folder, [(seed, {"x": (rows, 4)}) for seed, rows in enumerate((3, 5, 4))])


def record_operator(expression, folder):
    P.enable_static()
    with P.static.program_guard(program := P.static.Program(), P.static.Program()):
        code = compile(expression, "expression", "eval")
        inputs = {
            name: P.static.data(name, shape if name == "k" else [-1, *shape[1:]], seeded(name, shape).dtype.name)
            for name, shape in SHAPES.items()
            if name in code.co_names or (name == "m" and "n" in code.co_names)
        }
        size = {"n": P.shape(inputs["m"])[0]} if "n" in code.co_names else {}
        outputs = P.utils.flatten(eval(code, {"P": P, "F": F, "V": V, **inputs, **size}))
        P.static.save_inference_model(
            str(folder / "model"), [*inputs.values()], outputs, P.static.Executor(), program=program
        )
    return case(expression, folder, [(0, SHAPES)])


def main(output):
    expressions = [part for line in OPERATORS.split("\n") for part in line.split("; ") if part and IS_PADDLE_3]
    cases = []
    for record, sources in ((record_control, CONTROL), (record_operator, expressions)):
        for source in sources:
            with tempfile.TemporaryDirectory() as folder:
                try:
                    cases.append(record(source, Path(folder)))
                except Exception as error:
                    print(f"Paddle cannot do {source}: {str(error).strip()[-150:]!r}")
    Path(output).write_bytes(lzma.compress(json.dumps(cases).encode(), preset=9))


if __name__ == "__main__":
    main(sys.argv[1])
