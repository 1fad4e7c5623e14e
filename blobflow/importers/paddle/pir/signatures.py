"""How Paddle 3's operators are spelt in Paddle 2.

Paddle 3 passes operands and results by position, and Paddle 2 by named slots. Each entry is

    names[>Paddle 2's name]: operands -> results[; changes to the attributes]

An operand is one of:

    X               A slot.
    @axis           An attribute, which Paddle 3 passes as a tensor. Its value must be known when the model is loaded.
    @axis:A:List    The same, but any other value goes to the slot A, or as one tensor for each element to List.
    _               Without effect. So is a result that is `_`, or that is not listed.

A change is one of:

    old>new         Renames an attribute. With no new name it is dropped, since it changes no result.
    name?value      Drops it if it has this JSON value, which is what Paddle 2 always did.
    name=value      Adds it, unless it is there. The value $ is the first result's dtype.

An operator that is not listed keeps its name and attributes, and is `X -> Out` or `X Y -> Out`.
"""

import functools
import json
from dataclasses import dataclass
from typing import Any

_REDUCE = "axis>dim keepdim>keep_dim"
_RESIZE = "X OutSize SizeTensor Scale -> Out; data_format>data_layout"
_SET_VALUE = "@starts::StartsTensorList @ends::EndsTensorList @steps::StepsTensorList -> Out; dtype=$"
_BOUNDS = "@starts:StartsTensor:StartsTensorList @ends:EndsTensor:EndsTensorList"
_SHAPE = "@shape:ShapeTensor:ShapeTensorList"
_ROI = "X ROIs RoisNum -> Out"
_OBSERVED = "X InScale InAccum InState -> Out OutScale OutState OutAccum"

_TABLE = f"""
add>elementwise_add subtract>elementwise_sub multiply>elementwise_mul divide>elementwise_div: X Y -> Out
maximum>elementwise_max minimum>elementwise_min fmax>elementwise_fmax fmin>elementwise_fmin: X Y -> Out
remainder>elementwise_mod floor_divide>elementwise_floordiv heaviside>elementwise_heaviside: X Y -> Out
hardswish>hard_swish hardsigmoid>hard_sigmoid hardshrink>hard_shrink hardtanh>brelu: X -> Out
isfinite>isfinite_v2 isinf>isinf_v2 isnan>isnan_v2 mean_all>mean: X -> Out
add_n>sum: X -> Out
atan2: X1 X2 -> Out
leaky_relu: X -> Out; negative_slope>alpha
softshrink: X -> Out; threshold>lambda
thresholded_relu: X -> Out; value?0
mish: X -> Out; lambda>threshold
round: X -> Out; decimals?0
pow: X -> Out; y>factor
increment: X -> Out; value>step
prelu: X Alpha -> Out
scale: X @scale:ScaleTensor -> Out
clip: X @min:Min @max:Max -> Out; min=0 max=0
cast: X -> Out; dtype>out_dtype
lerp: X Y Weight -> Out
where: Condition X Y -> Out
isclose allclose: Input Other @rtol:Rtol @atol:Atol -> Out

matmul>matmul_v2: X Y -> Out; transpose_x>trans_x transpose_y>trans_y
legacy_matmul>matmul: X Y -> Out; transpose_x>transpose_X transpose_y>transpose_Y
matmul_with_flatten>mul: X Y -> Out
addmm baddbmm: Input X Y -> Out; alpha>Alpha beta>Beta
mv: X Vec -> Out
fc: Input W Bias -> Out
bilinear>bilinear_tensor_product: X Y Weight Bias -> Out
einsum: Operands -> Out
cross: X Y -> Out; axis>dim
inverse: Input -> Output
det>determinant slogdet>slogdeterminant trace diagonal diag_embed: Input -> Out

sum>reduce_sum: X @axis -> Out; {_REDUCE} dtype>out_dtype
mean>reduce_mean max>reduce_max min>reduce_min: X @axis -> Out; {_REDUCE}
prod>reduce_prod frobenius_norm: X @axis -> Out; {_REDUCE}
all>reduce_all any>reduce_any amax>reduce_amax amin>reduce_amin: X -> Out; {_REDUCE}
argmax>arg_max argmin>arg_min cumsum: X @axis -> Out
cumprod: X -> Out; exclusive?false reverse?false
cummax cummin: x -> out indices
argsort: X -> Out Indices; stable>
topk>top_k_v2: X @k:K -> Out Indices
kthvalue mode: X -> Out Indices
norm: X -> Out Norm
unique: X -> Out Indices Index Counts
unique_consecutive: X -> Out Index Counts
searchsorted: SortedSequence Values -> Out
bincount: X Weights @minlength -> Out
histogram: X Weight -> Out; density?false
segment_pool: X SegmentIds -> Out

full_with_tensor>fill_constant: ValueTensor {_SHAPE} -> Out
full_batch_size_like>fill_constant_batch_size_like: Input -> Out
empty>fill_constant: {_SHAPE} -> Out
zeros>fill_constant: -> Out
ones>fill_constant: -> Out; value=1
empty_like>fill_any_like zeros_like>fill_any_like: X -> Out; value=0
ones_like>fill_any_like: X -> Out; value=1
full_like fill>full_like: X Value -> Out
arange: Start End Step -> Out
linspace: Start Stop Num -> Out
logspace: Start Stop Num Base -> Out
eye: @num_rows @num_columns -> Out
diag>diag_v2: X -> Out
tril>tril_triu: X -> Out; lower=true
triu>tril_triu: X -> Out; lower=false
tril_indices triu_indices: -> out
one_hot>one_hot_v2: X @num_classes:depth_tensor -> Out; num_classes>depth
sequence_mask: X @max_len:MaxLenTensor -> Y; max_len>maxlen
gaussian>gaussian_random randint: {_SHAPE} -> Out
uniform>uniform_random: {_SHAPE} @min @max -> Out
multinomial: X @num_samples -> Out

shape shape64 numel>size: Input -> Out
share_data>assign assign_array>assign memcpy>assign memcpy_d2h>assign memcpy_h2d>assign: X -> Out; dst_place_type>
shadow_feed>assign depend>assign assign_out>assign: X _ -> Out; dst_place_type>
reshape>reshape2 legacy_reshape>reshape2: X @shape:Shape:ShapeTensor -> Out
flatten>flatten_contiguous_range: X -> Out
squeeze>squeeze2: X @axis -> Out; axis>axes
unsqueeze>unsqueeze2: X @axis -> Out; axis>axes
transpose>transpose2: X -> Out; perm>axis
concat: X @axis -> Out
stack: X -> Y
unstack: X -> Y
split: X @sections::SectionsTensorList @axis -> Out
split_with_num>split: X @axis -> Out
expand>expand_v2: X @shape:Shape:expand_shapes_tensor -> Out
expand_as>expand_as_v2: X Y -> Out
tile: X @repeat_times:RepeatTimes:repeat_times_tensor -> Out
repeat_interleave: X -> Out; repeats>Repeats axis>dim output_size>
repeat_interleave_with_tensor_index>repeat_interleave: X RepeatsTensor -> Out; axis>dim output_size>
roll: X @shifts:ShiftsTensor -> Out
reverse: X @axis -> Out
pad: X @pad_value -> Out
pad3d: X @paddings:Paddings -> Out; pad_value>value
crop>crop_tensor: X @shape:Shape:ShapeTensor @offsets:Offsets:OffsetsTensor -> Out

slice: Input {_BOUNDS} -> Out
strided_slice: Input {_BOUNDS} @strides:StridesTensor:StridesTensorList -> Out
set_value: Input {_SET_VALUE}
set_value_with_tensor>set_value: Input ValueTensor {_SET_VALUE}
gather: X Index @axis -> Out
gather_nd index_sample: X Index -> Out
index_select: X Index -> Out; axis>dim
index_add: X Index AddValue -> Out
index_put: x indices value -> out
take_along_axis: Input Index -> Result; axis>Axis
put_along_axis: Input Index Value -> Result; axis>Axis reduce>Reduce include_self>Include_self
scatter: X Ids Updates -> Out
scatter_nd_add: X Index Updates -> Out
masked_select: X Mask -> Y
masked_fill: X Mask Value -> Out
nonzero>where_index: Condition -> Out
multiplex: X Ids -> Out
gather_tree: Ids Parents -> Out

create_array: -> Out; dtype>
array_write>write_to_array: _ X I -> Out
array_read>read_from_array: X I -> Out
array_length>lod_array_length: X -> Out
array_to_tensor>tensor_array_to_tensor: X -> Out OutIndex
array_pop: X -> Rest Out
slice_array>slice: Input {_BOUNDS} -> Out; axes=[0]
slice_array_dense>read_from_array: X I -> Out
assert: Cond Data ->
print: In -> Out

conv2d depthwise_conv2d conv3d conv3d_transpose: Input Filter -> Output
conv2d_transpose depthwise_conv2d_transpose: Input Filter @output_size -> Output
deformable_conv: Input Offset Filter Mask -> Output
pool2d pool3d lp_pool2d: X @kernel_size -> Out; kernel_size>ksize
max_pool2d_with_index max_pool3d_with_index: X -> Out Mask; kernel_size>ksize ceil_mode?false
unpool unpool3d: X Indices @output_size -> Out; padding>paddings unpooling_type="max"
fold unfold: X -> Y
batch_norm sync_batch_norm>batch_norm: X Mean Variance Scale Bias -> Y; data_format>data_layout
layer_norm instance_norm: X Scale Bias -> Y
group_norm: X Scale Bias -> Y; data_format>data_layout
affine_channel: X Scale Bias -> Out
spectral_norm: Weight U V -> Out
dropout: X Seed @p -> Out; p>dropout_prob mode>dropout_implementation
nearest_interp>nearest_interp_v2 linear_interp>linear_interp_v2 bilinear_interp>bilinear_interp_v2: {_RESIZE}
bicubic_interp>bicubic_interp_v2 trilinear_interp>trilinear_interp_v2: {_RESIZE}
grid_sample>grid_sampler: X Grid -> Output
affine_grid: Theta @output_shape:OutputShape -> Output
correlation: Input1 Input2 -> Output
cross_entropy_with_softmax>softmax_with_cross_entropy: Logits Label -> Softmax Loss
sigmoid_cross_entropy_with_logits: X Label pos_weight -> Out
label_smooth: X PriorDist -> Out

embedding>lookup_table_v2: Ids W -> Out; sparse>
lookup_table: W Ids -> Out
rnn: Input PreState WeightList SequenceLength _ -> Out _ State
viterbi_decode: Input Transition Length -> Scores Path
crf_decoding: Emission Transition Label Length -> ViterbiPath
ctc_align: Input InputLength -> Output OutputLength
row_conv: X Filter -> Out
stft: X Window -> Out
sequence_conv: X PaddingData Filter -> Out; context_length>contextLength context_start>contextStart \
context_stride>contextStride padding_trainable>paddingTrainable
lstm: Input H0 C0 Weight Bias -> Hidden Cell
gru: Input H0 Weight Bias -> _ _ _ Hidden

yolo_box: X ImgSize -> Boxes Scores
prior_box: Input Image -> Boxes Variances
anchor_generator: Input -> Anchors Variances
box_coder: PriorBox PriorBoxVar TargetBox -> OutputBox
box_clip: Input ImInfo -> Output
nms: Boxes -> KeepBoxesIdxs; threshold>iou_threshold
multiclass_nms3: BBoxes Scores RoisNum -> Out Index NmsRoisNum
matrix_nms: BBoxes Scores -> Out Index RoisNum
roi_align roi_pool psroi_pool: {_ROI}
generate_proposals>generate_proposals_v2: Scores BboxDeltas ImShape Anchors Variances -> RpnRois RpnRoiProbs \
RpnRoisNum; pre_nms_top_n>pre_nms_topN post_nms_top_n>post_nms_topN
distribute_fpn_proposals: FpnRois RoisNum -> MultiFpnRois MultiLevelRoIsNum RestoreIndex
collect_fpn_proposals: MultiLevelRois MultiLevelScores MultiLevelRoIsNum -> FpnRois RoisNum; post_nms_topn>post_nms_topN

quantize_linear dequantize_linear: X Scale ZeroPoint InAccum InState -> Y
fake_quantize_abs_max fake_quantize_dequantize_abs_max: X -> Out OutScale
fake_channel_wise_quantize_abs_max fake_channel_wise_quantize_dequantize_abs_max: X -> Out OutScale
fake_quantize_moving_average_abs_max fake_quantize_dequantize_moving_average_abs_max: {_OBSERVED}
fake_quantize_range_abs_max: X InScale Iter -> Out OutScale OutScales
fake_dequantize_max_abs dequantize_abs_max: X Scale -> Out
fake_channel_wise_dequantize_max_abs: X Scales -> Out
moving_average_abs_max_scale: X InAccum InState -> Out OutScale OutState OutAccum
"""

# An operator whose name ends in an underscore writes its first result to its first operand, except for these. Each has
# the operand that it overwrites, or None if that is only state for training.
_OVERWRITTEN = {"assign_out_": 1, "where_": 1} | dict.fromkeys(("batch_norm_", "sync_batch_norm_", "rnn_"))


@dataclass(frozen=True)
class Signature:
    type: str  # in Paddle 2
    operands: tuple[str, ...]
    results: tuple[str, ...]
    changes: tuple[str, ...] = ()

    def changed(self, attributes: dict[str, Any], dtype: int) -> dict[str, Any]:
        """Returns the attributes as Paddle 2 spells them."""
        attributes = dict(attributes)
        for change in self.changes:
            if "=" in change:
                name, value = change.split("=")
                attributes.setdefault(name, dtype if value == "$" else json.loads(value))
            elif "?" in change:
                name, value = change.split("?")
                if attributes.get(name) == json.loads(value):
                    del attributes[name]
            elif (names := change.split(">"))[0] in attributes:
                attributes[names[1]] = attributes.pop(names[0])
        return {name: value for name, value in attributes.items() if name}


@functools.cache
def signatures() -> dict[str, Signature]:
    """Returns the table, by Paddle 3's names."""
    table = {}
    for line in filter(None, _TABLE.splitlines()):
        names, _, rest = line.partition(": ")
        slots, _, changes = rest.partition(";")
        operands, results = (tuple(side.split()) for side in slots.split("->"))
        for name, _, old in (word.partition(">") for word in names.split()):
            table[name] = Signature(old or name, operands, results, tuple(changes.split()))
    return table


def overwritten_operand(op_type: str) -> int | None:
    if not op_type.endswith("_") or "quantize" in op_type or op_type.startswith("moving_average"):
        return 0 if op_type == "array_pop" else None
    return _OVERWRITTEN.get(op_type, 0)
