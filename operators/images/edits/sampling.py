"""The sampling rules, which compute an output pixel from the source image. They round as Pillow does."""

from collections.abc import Callable

from blobflow.operators.images.edits.code import FLOAT32, INT32, INT64, UINT32, Code, JobRow, Pixel, Term
from blobflow.operators.images.edits.colors import blend
from blobflow.operators.images.edits.jobs import BORDERS, Edit, PixelFormat


def _copy(code: Code, job: JobRow, y: Term, x: Term) -> Pixel:
    return code.read(job.source, y, x)


def _folded(code: Code, at: Term, length: Term, border: Term, by_pixel: bool) -> Term:
    """The position inside an axis that stands for `at`. A mirror image repeats as often as is needed."""
    result = code.variable(at, by_pixel)
    with code.when(code.any((at < 0) | (at >= length)) & (border >= BORDERS.index("reflect"))):
        repeats = (border == BORDERS.index("symmetric")).astype(INT32)  # whether the edge is part of the mirror image
        period = code.maximum(2 * (length - 1 + repeats), 1)
        cycles = code.floor((at.astype(FLOAT32) + 0.5) * (1 / period.astype(FLOAT32))).astype(INT32)
        phase = at - cycles * period
        result.set(code.minimum(phase, period - repeats - phase))
    return code.clip(result, 0, length - 1)


def _pad(code: Code, job: JobRow, y: Term, x: Term) -> Pixel:
    """The parameters are the source position of the output's top left corner, and the border."""
    top, left, border = (number.astype(INT32) for number in job.parameters[:3])
    y, x = y + top, x + left
    pixel = code.read(
        job.source, _folded(code, y, job.height, border, False), _folded(code, x, job.width, border, True)
    )
    is_source = (y >= 0) & (y < job.height) & (x >= 0) & (x < job.width) | (border != BORDERS.index("constant"))
    return _filled(code, job, is_source, pixel)


def _filled(code: Code, job: JobRow, is_source: Term, pixel: Pixel) -> Pixel:
    return [code.where(is_source, value, fill) for value, fill in zip(pixel, job.fill, strict=True)]


def _projected(code: Code, job: JobRow, y: Term, x: Term) -> tuple[Term, Term, Term]:
    """Maps a pixel's centre through the matrix in the parameters. Returns y, x and whether that is in the source."""
    a, b, c, d, e, f, g, h = job.parameters
    y, x = y.astype(a.dtype) + 0.5, x.astype(a.dtype) + 0.5
    down, across = code.variable(d * x + e * y + f), code.variable(a * x + b * y + c)
    with code.when((g != 0) | (h != 0)):
        depth = g * x + h * y + 1
        down.set(down / depth)
        across.set(across / depth)
    inside = (down >= 0) & (down < job.height.astype(a.dtype)) & (across >= 0) & (across < job.width.astype(a.dtype))
    return code.where(inside, down, 0.5), code.where(inside, across, 0.5), inside


def _nearest(code: Code, job: JobRow, y: Term, x: Term) -> Pixel:
    y, x, inside = _projected(code, job, y, x)
    return _filled(code, job, inside, code.read(job.source, y.astype(INT32), x.astype(INT32)))


def _interpolating(taps: int, curve: Callable[..., Term]) -> Callable[[Code, JobRow, Term, Term], Pixel]:
    """The rule that lays `curve(fraction, *values)` through `taps` neighbours, along each axis in turn."""

    def neighbours(code: Code, at: Term, length: Term) -> tuple[list[Term], Term]:
        before = code.floor(at - 0.5)
        first = before.astype(INT32) - (taps // 2 - 1)
        return [code.clip(first + tap, 0, length - 1) for tap in range(taps)], (at - 0.5 - before).astype(FLOAT32)

    def between(fraction: Term, pixels: list[Pixel]) -> Pixel:
        floats = [[value.astype(FLOAT32) for value in pixel] for pixel in pixels]
        return floats[0] if len(floats) == 1 else [curve(fraction, *values) for values in zip(*floats, strict=True)]

    def rule(code: Code, job: JobRow, y: Term, x: Term) -> Pixel:
        y, x, inside = _projected(code, job, y, x)
        result = [code.variable(fill) for fill in job.fill]
        with code.when(code.any(inside)):
            (rows, down), (columns, across) = neighbours(code, y, job.height), neighbours(code, x, job.width)
            # A shift or a shear lands on whole pixels along one axis, where the other neighbours have no weight.
            axes = 2 * code.any(down != 0).astype(INT32) + code.any(across != 0).astype(INT32)
            row, column = [rows[taps // 2 - 1]], [columns[taps // 2 - 1]]
            for holds, ys, xs in ((axes < 2, row, columns), (axes == 2, rows, column), (axes == 3, rows, columns)):
                with code.when(holds):
                    lines = [between(across, [code.read(job.source, v, u) for u in xs]) for v in ys]
                    pixel = _filled(code, job, inside, [code.truncated(value) for value in between(down, lines)])
                    for channel, value in zip(result, pixel, strict=True):
                        channel.set(value)
        return [channel.get() for channel in result]

    return rule


def _line(t: Term, a: Term, b: Term) -> Term:
    return a + (b - a) * t


def _cubic(t: Term, a: Term, b: Term, c: Term, d: Term) -> Term:
    """Keys's cubic convolution with the parameter -1, which Pillow uses for warps though not for resizing."""
    third = b - a + d - c
    return b + t * (c - a + t * (a - b - third + t * third))


def _sharpen(code: Code, job: JobRow, y: Term, x: Term) -> Pixel:
    """Moves away from a smoothed image by the factor in the parameters. The outermost pixels stay as they are."""
    centre = code.read(job.source, y, x)
    sums = [level * 4 for level in centre]
    for row in (code.clip(y + step, 0, job.height - 1) for step in (-1, 0, 1)):
        for column in (code.maximum(x - 1, 0), x, x + 1):
            sums = [total + level for total, level in zip(sums, code.read(job.source, row, column), strict=True)]
    inner = (y > 0) & (y < job.height - 1) & (x > 0) & (x < job.width - 1)
    smooth, factor = [code.rounded(total.astype(FLOAT32) * (1 / 13)) for total in sums], job.parameters[0]
    return [
        code.where(inner, blend(code, base, level, factor.astype(FLOAT32)), level)
        for base, level in zip(smooth, centre, strict=True)
    ]


def _filter(code: Code, job: JobRow, y: Term, x: Term) -> Pixel:
    """Filters along one axis. The parameters are the axis, the radius and the border. The data is half the weights."""
    axis, radius, border = (number.astype(INT32) for number in job.parameters[:3])
    centre = code.load(job.data, FLOAT32)
    sums = [code.variable(centre * value.astype(FLOAT32)) for value in code.read(job.source, y, x)]

    def neighbour(step: Term, is_vertical: bool) -> Pixel:
        if is_vertical:
            return code.read(job.source, _folded(code, y + step, job.height, border, False), x)
        return code.read(job.source, y, _folded(code, x + step, job.width, border, True))

    for is_vertical in (True, False):
        with code.when(axis == int(not is_vertical)):
            for step in code.loop(1, radius + 1):
                pairs = zip(neighbour(0 - step, is_vertical), neighbour(step, is_vertical), strict=True)
                weight = code.load(job.data, FLOAT32, step)
                for total, (before, after) in zip(sums, pairs, strict=True):
                    total.set(total + weight * (before + after).astype(FLOAT32))
    return [code.rounded(total.get()) for total in sums]


def _mix(code: Code, job: JobRow, y: Term, x: Term) -> Pixel:
    """Blends with another image, and pastes a box of it. The parameters are its address, its share, and the box."""
    address, share, *box = job.parameters[:6]
    top, left, bottom, right = (edge.astype(INT32) for edge in box)
    pasted, share = (y >= top) & (y < bottom) & (x >= left) & (x < right), share.astype(FLOAT32)
    ours, theirs = (
        code.read(image, y, x) for image in (job.source, job.source._replace(address=address.astype(INT64)))
    )
    blended = (a.astype(FLOAT32) * (1 - share) + b.astype(FLOAT32) * share for a, b in zip(ours, theirs, strict=True))
    return [
        code.where(pasted, b, code.where(share == 0, a, code.rounded(both)))
        for a, b, both in zip(ours, theirs, blended, strict=True)
    ]


def _erase(code: Code, job: JobRow, y: Term, x: Term) -> Pixel:
    """Gives the fill, or else elements of the data at random.

    The parameters are a seed, the data's length less one (0 for the fill), and whether each pixel draws anew.
    """
    seed, mask, by_pixel = (number.astype(INT32) for number in job.parameters[:3])
    pixel = [code.variable(fill) for fill in job.fill]
    with code.when(mask != 0):
        counter = ((y * job.columns + x) * by_pixel).astype(UINT32) * len(pixel) + seed.astype(UINT32)
        for c, value in enumerate(pixel):
            index = _hashed(counter + c).astype(INT32) & mask
            value.set(code.load(job.data, code.format.dtype, index).astype(code.held))
    return [value.get() for value in pixel]


def _hashed(x: Term) -> Term:
    """Scrambles a uint32 by rounds of a multiplication and an xorshift."""
    for factor in (0x2C1B3C6D, 0x297A2D39, 0x7FEB352D):
        x = x * factor
        high = (x >> 15) & 0x1FFFF
        x = (x | high) - (x & high)
    return x


_MOVES = {Edit.COPY: _copy, Edit.PAD: _pad, Edit.NEAREST: _nearest, Edit.ERASE: _erase}
_BLENDS = {
    Edit.LINEAR: _interpolating(2, _line),
    Edit.CUBIC: _interpolating(4, _cubic),
    Edit.FILTER: _filter,
    Edit.MIX: _mix,
}


def sampling_rules(format: PixelFormat) -> dict[Edit, Callable[[Code, JobRow, Term, Term], Pixel]]:
    """The rules that apply to pixels of a format."""
    return (
        _MOVES | (_BLENDS if format.dtype.kind != "i" else {}) | ({Edit.SHARPEN: _sharpen} if format.has_colors else {})
    )
