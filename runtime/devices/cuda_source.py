"""A formula as CUDA C. It needs no CuPy, so it can be compiled and checked where there is no GPU."""

from blobflow.runtime.formula import Formula

# A fused multiply-add rounds once where NumPy rounds twice, and the devices should agree to the bit.
OPTIONS = ("--fmad=false",)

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


def cuda_source(formula: Formula) -> str:
    """`fused(x, size, columns, p0, p0_rows, ..., y0, ...)`. No text of a net enters it."""
    types = [C_TYPES[step.dtype.name] for step in formula.steps]
    parameters = [f"const {types[0]}* __restrict__ x", "long long size", "long long columns"]
    body = []
    for i, step in enumerate(formula.steps):
        if step.name == "input":
            text = "x[i]"
        elif step.name == "operand":
            p = f"p{step.arguments[0]}"
            parameters += [f"const {types[i]}* __restrict__ {p}", f"long long {p}_rows"]
            row = f"({p}_rows == 1 ? 0 : i / columns % {p}_rows)"
            text = f"{p}[{row} * columns + i % columns]" if formula.by_column[step.arguments[0]] else f"{p}[{row}]"
        else:
            text = step.primitive.c.format(*(f"v{argument}" for argument in step.arguments))
        body.append(f"const {types[i]} v{i} = ({types[i]})({text});")
    for k, output in enumerate(formula.outputs):
        parameters.append(f"{types[output]}* __restrict__ y{k}")
        body.append(f"y{k}[i] = v{output};")
    return "\n".join(
        [
            f'extern "C" __global__ void fused({", ".join(parameters)}) {{',
            "  const long long stride = (long long)gridDim.x * blockDim.x;",
            "  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < size; i += stride) {",
            *(f"    {line}" for line in body),
            "  }",
            "}",
            "",
        ]
    )
