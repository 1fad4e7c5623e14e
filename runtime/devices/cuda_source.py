"""A formula as CUDA C. It needs no CuPy, so it can be compiled and checked where there is no GPU."""

from blobflow.runtime.ir.formula import ALL_PRIMITIVES, Formula

# A fused multiply-add rounds once where NumPy rounds twice, and the devices should agree to the bit.
OPTIONS = ("--fmad=false",)
ELEMENTS_PER_THREAD = 4  # read before any is used: with one load in flight, a thread waits for memory most of the time

C_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "int64": "long long",
    "float32": "float",
    "float64": "double",
}


# Dividing 64-bit numbers is slow, so a thread finds its column and its operands' rows once, and then steps them.
_SOURCE = """\
extern "C" __global__ void fused({parameters}) {{
  const long long stride = (long long)gridDim.x * blockDim.x;
  long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x, column = i % columns;
  const long long column_step = stride % columns;
  {set_up}
  while (i < size) {{
    {type} ahead[{count}];
#pragma unroll
    for (int j = 0; j < {count}; j++) ahead[j] = i + j * stride < size ? x[i + j * stride] : 0;
#pragma unroll
    for (int j = 0; j < {count}; j++, i += stride) {{
      if (i >= size) break;
      {body}
      column += column_step;
      const bool wraps = column >= columns;
      if (wraps) column -= columns;
      {advance}
    }}
  }}
}}
"""


def cuda_source(formula: Formula) -> str:
    """`fused(x, size, columns, p0, p0_rows, ..., y0, ...)`. No text of a net enters it."""
    types = [C_TYPES[step.dtype.name] for step in formula.steps]
    parameters = [f"const {types[0]}* __restrict__ x", "long long size", "long long columns"]
    set_up, body, advance = [], [], []
    for i, step in enumerate(formula.steps):
        if step.name == "input":
            text = "ahead[j]"
        elif step.name == "operand":
            p = f"p{step.arguments[0]}"
            parameters += [f"const {types[i]}* __restrict__ {p}", f"long long {p}_rows"]
            set_up.append(f"long long {p}_row = i / columns % {p}_rows, {p}_step = stride / columns % {p}_rows;")
            advance.append(f"{p}_row += {p}_step + wraps; if ({p}_row >= {p}_rows) {p}_row -= {p}_rows;")
            text = f"{p}[{p}_row * columns + column]" if formula.by_column[step.arguments[0]] else f"{p}[{p}_row]"
        else:
            unsigned = "(unsigned long long)" if step.dtype.itemsize == 8 else "(unsigned)"
            text = ALL_PRIMITIVES[step.name].format(
                *(f"{unsigned * step.wraps}v{argument}" for argument in step.arguments)
            )
        body.append(f"const {types[i]} v{i} = ({types[i]})({text});")
    for k, output in enumerate(formula.outputs):
        parameters.append(f"{types[output]}* __restrict__ y{k}")
        body.append(f"y{k}[i] = v{output};")
    return _SOURCE.format(
        parameters=", ".join(parameters),
        type=types[0],
        count=ELEMENTS_PER_THREAD,
        set_up="\n  ".join(set_up),
        body="\n      ".join(body),
        advance="\n      ".join(advance),
    )
