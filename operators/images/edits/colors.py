"""The colour rules, which map one uint8 pixel to another. They round as Pillow does."""

from collections.abc import Callable

from blobflow.operators.images.edits.code import FLOAT32, FLOAT64, INT32, INT64, Code, JobRow, Pixel, Term
from blobflow.operators.images.edits.jobs import LEVELS, Edit


def luma(pixel: Pixel) -> Term:
    """The gray level, by the weights of ITU-R 601."""
    return pixel[0] if len(pixel) == 1 else (pixel[0] * 19595 + pixel[1] * 38470 + pixel[2] * 7471 + 0x8000) >> 16


def blend(code: Code, base: Term, level: Term, factor: Term) -> Term:
    """Moves from `base` towards `level`, or beyond it if the factor is above 1."""
    return code.rounded(base.astype(FLOAT32) + factor * (level - base).astype(FLOAT32))


def _brightness(code: Code, job: JobRow, pixel: Pixel, factor: Term) -> Pixel:
    return [code.rounded(level.astype(FLOAT32) * factor) for level in pixel]


def _saturation(code: Code, job: JobRow, pixel: Pixel, factor: Term) -> Pixel:
    gray = luma(pixel)
    return [blend(code, gray, level, factor) for level in pixel]


def _contrast(code: Code, job: JobRow, pixel: Pixel, factor: Term) -> Pixel:
    mean = code.load(job.data, INT32)
    return [blend(code, mean, level, factor) for level in pixel]


def _lookup(code: Code, job: JobRow, pixel: Pixel, _: Term) -> Pixel:
    return [code.load(job.data + 4 * LEVELS * c, INT32, level) for c, level in enumerate(pixel)]


def _posterize(code: Code, job: JobRow, pixel: Pixel, bits: Term) -> Pixel:
    kept = code.constant(0xFF00, INT32) >> bits.astype(INT32)
    return [level & kept for level in pixel]


def _solarize(code: Code, job: JobRow, pixel: Pixel, threshold: Term) -> Pixel:
    return [code.where(level.astype(FLOAT32) < threshold, level, 255 - level) for level in pixel]


def _solarize_add(code: Code, job: JobRow, pixel: Pixel, addend: Term) -> Pixel:
    return [code.where(level < 128, code.minimum(level + addend.astype(INT32), 255), level) for level in pixel]


def _hue(code: Code, job: JobRow, pixel: Pixel, shift: Term) -> Pixel:
    """Adds to the hue in HSV of 8 bits. One step of that is up to six levels, so the precisions are Pillow's too."""
    if len(pixel) == 1:
        return pixel
    red, green, blue = pixel
    high, low = code.maximum(code.maximum(red, green), blue), code.minimum(code.minimum(red, green), blue)
    chroma, value = (high - low).astype(FLOAT32), high.astype(FLOAT32)

    def by_highest(*choices: Term) -> Term:
        return code.where(red == high, choices[0], code.where(green == high, *choices[1:]))

    def distance(level: Term) -> Term:
        return ((high - level).astype(FLOAT32) / code.maximum(chroma, 1)).astype(FLOAT64)

    sextant = by_highest(*(code.constant(start, FLOAT64) for start in (0, 2, 4)))
    sixths = sextant + distance(by_highest(blue, red, green)) - distance(by_highest(green, blue, red))
    turns = sixths.astype(FLOAT32).astype(FLOAT64) * (1 / 6) + 1
    hue = ((turns - code.floor(turns)).astype(FLOAT32).astype(FLOAT64) * 255).astype(INT32)
    saturation = (chroma / code.maximum(value, 1) * 255).astype(INT32).astype(FLOAT32) * (1 / 255)
    position = ((hue + shift.astype(INT32)) & 255).astype(FLOAT32) * (6 / 255)

    def channel(phase: int) -> Term:
        at = code.where(position + phase < 6, position + phase, position + (phase - 6))
        return code.rounded(value * (1 - saturation * code.clip(code.minimum(at, 4 - at), 0, 1)))

    return [channel(5), channel(3), channel(1)]


COLOR_RULES: dict[Edit, Callable[[Code, JobRow, Pixel, Term], Pixel]] = {
    Edit.CONTRAST: _contrast,
    Edit.EQUALIZE: _lookup,
    Edit.AUTOCONTRAST: _lookup,
    Edit.BRIGHTNESS: _brightness,
    Edit.SATURATION: _saturation,
    Edit.HUE: _hue,
    Edit.POSTERIZE: _posterize,
    Edit.SOLARIZE: _solarize,
    Edit.SOLARIZE_ADD: _solarize_add,
}


def measure(code: Code, job: JobRow) -> None:
    """Adds to the job's statistics: the sum of the gray levels, or a histogram for each channel."""
    with code.when(job.first_color == Edit.CONTRAST):
        total = code.variable(code.constant(0, INT64))
        for y, x in code.pixels(job.height, job.width):
            code.accumulate(total, luma(code.read(job.source, y, x)).astype(INT64))
        code.add_to(job.data, total)
    with code.when(job.first_color != Edit.CONTRAST):
        for y, x in code.pixels(job.height, job.width):
            code.tally(job.data, [level + LEVELS * c for c, level in enumerate(code.read(job.source, y, x))])


def tabulate(code: Code, job: JobRow, channel: Term) -> None:
    """Replaces a channel's statistics by what the job's first colour rule reads: the mean, or a lookup table."""
    table, count = job.data + (channel * (4 * LEVELS)).astype(INT64), job.source.count
    with code.when((job.first_color == Edit.CONTRAST) & (channel == 0)):
        code.store(table, 0, (code.load(table, INT64).astype(FLOAT64) / count.astype(FLOAT64) + 0.5).astype(INT32))
    with code.when(job.first_color != Edit.CONTRAST):
        low, high = (code.variable(code.constant(start, INT32), by_pixel=False) for start in (255, 0))
        for level in code.loop(0, LEVELS):
            with code.when(code.load(table, INT32, level) > 0):
                low.set(code.minimum(low, level))
                high.set(level)
        step = (count - code.load(table, INT32, high)) // 255
        equalizes = job.first_color == Edit.EQUALIZE
        below = code.variable(step // 2, by_pixel=False)
        for level in code.loop(0, LEVELS):
            equalized = code.where(step > 0, below // code.maximum(step, 1), level)
            stretched = code.maximum(level - low, 0) * 255 // code.maximum(high - low, 1)
            below.set(below + code.load(table, INT32, level))
            result = code.where(equalizes, equalized, code.where(high > low, stretched, level))
            code.store(table, level, code.clip(result, 0, 255))
