"""One pass over an image: a sampling rule, and then the job's colour rules while the pixel is in registers."""

from blobflow.operators.images.edits import jobs
from blobflow.operators.images.edits.code import FLOAT32, FLOAT64, INT32, Code, JobRow, Pixel
from blobflow.operators.images.edits.colors import COLOR_RULES, luma
from blobflow.operators.images.edits.jobs import Edit
from blobflow.operators.images.edits.sampling import sampling_rules


def edit(code: Code, job: JobRow, sampling: Edit) -> None:
    format = code.format
    for y, x in code.pixels(job.rows, job.columns):
        pixel = sampling_rules(format)[sampling](code, job, y, x)
        if format.has_colors:
            pixel = _recolored(code, job, pixel)
        code.write(job.target, pixel if format.out_channels == len(pixel) else [luma(pixel)] * format.out_channels)


def _recolored(code: Code, job: JobRow, pixel: Pixel) -> Pixel:
    levels = [code.variable(level) for level in pixel]
    for i in code.loop(0, job.color_count):
        kind = code.load(job.address, FLOAT64, 2 * i + jobs.COLORS).astype(INT32)
        parameter = code.load(job.address, FLOAT64, 2 * i + (jobs.COLORS + 1)).astype(FLOAT32)
        for known, rule in COLOR_RULES.items():
            with code.when(kind == known):
                results = rule(code, job, [level.get() for level in levels], parameter)
                for level, result in zip(levels, results, strict=True):
                    level.set(result)
    return [level.get() for level in levels]
