"""Emits the host's code that finds which source positions make up each output position, and with which weights."""

from blobflow.operators.images.warp import warp_table
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.jit.emitter import (
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    Value,
    Variable,
    branches,
    constant,
    intrinsic,
    load,
    loop,
    maximum,
    minimum,
    select,
    store,
    when,
)

FRACTION_BITS = 22  # of an integer weight, as in Pillow


class Taps:
    """The filter along one axis of a job. Its table has a first position, a count and weights for each output.

    The weights are of `dtype`, int32 or float32. After `fill`, the source positions from `start` to `stop` are those
    that are read, and `most` is the largest count.
    """

    def __init__(self, job: list[Value], axis: int, dtype: DType) -> None:
        columns = warp_table.WINDOW, warp_table.SIZE, warp_table.START, warp_table.EXTENT, warp_table.FLIP
        self._window, self._size, self._skipped, self._extent, self._flip = (job[c + axis] for c in columns)
        self._kind, self._dtype = job[warp_table.FILTER], dtype
        self._scale = self._window.astype(FLOAT64) / self._size.astype(FLOAT64)
        self._stretch = select(self._kind == warp_table.LINEAR, 1, maximum(self._scale, 1))
        self._radius = select(self._kind == warp_table.CUBIC, 2 * self._stretch, self._stretch)
        self._radius = select(self._kind == warp_table.AREA, self._scale / 2 + 0.5, self._radius)
        self._picks = (self._kind >= warp_table.NEAREST) | (self._window == self._size)
        self._room = select(self._picks, 1, minimum((2 * self._radius).astype(INT64) + 2, self._window))
        self._entry_bytes = 8 + 4 * self._room
        self.bytes = self._extent * self._entry_bytes

    def of(self, i: Value) -> tuple[Value, Value, Value]:
        """An output's first source position, counted from `start`, its count of taps, and its weights' address."""
        entry = self._table + i * self._entry_bytes
        return load(entry, INT32).astype(INT64) - self.start, load(entry + 4, INT32).astype(INT64), entry + 8

    def fill(self, table: Value) -> None:
        self._table, end = table, self._skipped + self._extent
        start, stop, most = Variable(self._window), Variable(0), Variable(1)
        nearest = Variable(self._scale * 0.5)  # summed step by step, as by Pillow, which decides ties
        for i in loop(0, end):
            with when(i >= self._skipped):
                entry = table + select(self._flip != 0, end - 1 - i, i - self._skipped) * self._entry_bytes
                for picks in branches(self._picks):
                    first, count = self._pick(entry + 8, i, nearest) if picks else self._weigh(entry + 8, i)
                    store(entry, first.astype(INT32))
                    store(entry + 4, count.astype(INT32))
                    start.set(minimum(start, first))
                    stop.set(maximum(stop, first + count))
                    most.set(maximum(most, count))
            nearest.set(nearest + self._scale)
        self.start, self.stop, self.most = start.get(), stop.get(), most.get()

    def _pick(self, weights: Value, i: Value, nearest: Value) -> tuple[Value, Value]:
        store(weights, self._stored(constant(1, FLOAT64)))
        floored = i.astype(FLOAT32) * (self._window.astype(FLOAT32) / self._size.astype(FLOAT32))
        first = select(self._kind == warp_table.FLOOR, floored.astype(INT64), nearest.astype(INT64))
        return select(self._window == self._size, i, minimum(first, self._window - 1)), constant(1)

    def _weigh(self, weights: Value, i: Value) -> tuple[Value, Value]:
        centre = (i.astype(FLOAT64) + 0.5) * self._scale
        first = maximum((centre - self._radius + 0.5).astype(INT64), 0)
        count = minimum(intrinsic("ceil", centre + self._radius - 0.5).astype(INT64), self._window) - first
        total = Variable(constant(0, FLOAT64))
        for tap in loop(0, count):
            total.set(total + self._weight(first + tap, centre))
        for tap in loop(0, self._room):  # normalising gives the taps inside an edge more weight
            store(weights + 4 * tap, self._stored(select(tap < count, self._weight(first + tap, centre) / total, 0)))
        return first, count

    def _weight(self, at: Value, centre: Value) -> Value:
        distance = intrinsic("fabs", at.astype(FLOAT64) - centre + 0.5)
        x = distance * (1 / self._stretch)
        cubic = select(x < 1, (1.5 * x - 2.5) * x * x + 1, select(x < 2, (((x - 5) * x + 8) * x - 4) * -0.5, 0))
        area = minimum(self._radius - distance, minimum(self._scale, 1))
        return select(
            self._kind == warp_table.CUBIC, cubic, maximum(select(self._kind == warp_table.AREA, area, 1 - x), 0)
        )

    def _stored(self, weight: Value) -> Value:
        if self._dtype == INT32:
            weight = weight * (1 << FRACTION_BITS) + intrinsic("copysign", 0.5, weight)
        return weight.astype(self._dtype)
