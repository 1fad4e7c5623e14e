"""Rules for Fourier transforms, and for the few operators that may take their complex results.

A complex tensor is held as a real one whose last axis has the real and the imaginary part.
"""

from collections.abc import Sequence
from typing import Literal

from blobflow.importers.paddle.rules import NotTranslated, rule
from blobflow.importers.paddle.writer import NetWriter
from blobflow.runtime.ir.dims import axis_in

Norm = Literal["backward", "ortho", "forward"]


def _axes(net: NetWriter, x: str, axes: Sequence[int]) -> list[int]:
    if not axes:
        raise NotTranslated("no axes")
    return [axis_in(axis, len(net.shape(x)) - (x in net.complex), "axes") for axis in axes]


def _transformed(net: NetWriter, x: str, axes: Sequence[int], forward: bool) -> str:
    for axis in axes:
        x = net.op("FFT", [x], axis=axis, inverse=not forward)
    return x


def _normalised(net: NetWriter, y: str, signal: str, axes: Sequence[int], norm: Norm, forward: bool, out: str) -> None:
    """FFT follows the "backward" convention. The others differ from it by a power of the signal's size."""
    exponent = {"backward": 0, "ortho": 0.5, "forward": 1.0}[norm] * (-1 if forward else 1)
    for axis in axes if exponent else ():
        size = net.op("SliceAxes", [net.op("Shape", [signal])], axes=[0], starts=[axis], ends=[axis + 1])
        y = net.op("Mul", [y, net.op("Pow", [net.cast(size, net.dtype(y))], exponent=exponent)])
    net.copy(y, out)


def _part(net: NetWriter, x: str, at: int, out: str | None = None) -> str:
    return net.op("SliceAxes", [x], out, axes=[-1], starts=[at], ends=[at + 1], drop=[-1])


@rule()
def fft_r2c(
    net: NetWriter, X: str, Out: str, *, axes: Sequence[int], normalization: Norm, forward: bool, onesided: bool
) -> None:
    if onesided and not forward:
        raise NotTranslated("a Hermitian inverse")
    *others, last = axes = _axes(net, X, axes)
    x = net.op("ExpandDims", [X], dims=[len(net.shape(X))])
    y = _transformed(net, net.op("FFT", [x], axis=last, inverse=not forward, onesided=onesided), others, forward)
    _normalised(net, y, x, axes, normalization, forward, Out)
    net.complex.add(Out)


@rule(on_complex=True)
def fft_c2c(net: NetWriter, X: str, Out: str, *, axes: Sequence[int], normalization: Norm, forward: bool) -> None:
    axes = _axes(net, X, axes)
    _normalised(net, y := _transformed(net, X, axes, forward), y, axes, normalization, forward, Out)
    net.complex.add(Out)


@rule(on_complex=True)
def fft_c2r(
    net: NetWriter,
    X: str,
    Out: str,
    *,
    axes: Sequence[int],
    normalization: Norm,
    forward: Literal[False],
    last_dim_size: int = 0,
) -> None:
    *others, last = axes = _axes(net, X, axes)
    spectrum = _transformed(net, X, others, False)
    y = _part(net, net.op("FFT", [spectrum], axis=last, length=last_dim_size, inverse=True, onesided=True), 0)
    _normalised(net, y, y, axes, normalization, False, Out)
    net.complex.discard(Out)


@rule()
def as_complex(net: NetWriter, X: str, Out: str) -> None:
    net.complex.add(net.copy(X, Out))


@rule(on_complex=True)
def as_real(net: NetWriter, X: str, Out: str) -> None:
    net.complex.discard(net.copy(X, Out))


@rule(on_complex=True)
def real(net: NetWriter, X: str, Out: str) -> None:
    net.complex.discard(_part(net, X, 0, Out))


@rule(on_complex=True)
def imag(net: NetWriter, X: str, Out: str) -> None:
    net.complex.discard(_part(net, X, 1, Out))


@rule("abs", on_complex=True)
def magnitude(net: NetWriter, X: str, Out: str) -> None:
    net.complex.discard(net.op("ReduceL2", [X], Out, axes=[-1], keepdims=False))


@rule("transpose2", ignores="data_format", on_complex=True)
def transpose_complex(net: NetWriter, X: str, Out: str, *, axis: Sequence[int]) -> None:
    net.complex.add(net.op("Transpose", [X], Out, axes=[*_axes(net, X, axis), len(axis)]))
