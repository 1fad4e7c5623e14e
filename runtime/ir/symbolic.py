"""Symbolic sizes with guards, so that one compilation serves many shapes.

A `SymbolicSize` stands in for an int while a segment is compiled. It has an example value, the hint. Arithmetic on it
builds a polynomial. Whenever the compiler branches on one, the outcome is recorded as a guard. The compiled code is
right for every shape that passes the guards, so shape rules and kernels' plans need no symbolic version. Any other
use, such as `range(size)`, records that the size equals its hint.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeAlias

import numpy as np

# A sum of terms: for each product of atoms (their numbers, sorted), its coefficient.
Polynomial: TypeAlias = dict[tuple[int, ...], int]
Evaluator: TypeAlias = Callable[..., Any]


class SizeScope:
    """The symbols of one compilation, and the guards on them. Every symbol is at least 2."""

    def __init__(self) -> None:
        self._symbols: list[int] = []
        self._hints: list[int] = []  # of each atom: a symbol, a quotient or a minimum
        self._atoms: dict[str, int] = {}  # by their source code
        self._least: dict[int, int] = {}  # lower bounds of atoms, which settle most comparisons without a guard
        self._guards: dict[str, None] = {}

    def symbol(self, hint: int) -> Any:
        self._symbols.append(len(self._hints))
        size = self.atom(f"given[{len(self._symbols) - 1}]", hint, least=2)
        self._guards[f"a{self._symbols[-1]} >= 2"] = None
        return size

    def atom(self, source: str, hint: int, least: int | None = None) -> Any:
        if source not in self._atoms:
            if least is not None:
                self._least[len(self._hints)] = least
            self._atoms[source] = len(self._hints)
            self._hints.append(hint)
        return SymbolicSize(self, {(self._atoms[source],): 1}, hint)

    def size(self, terms: Polynomial, hint: int) -> Any:
        terms = {atoms: factor for atoms, factor in terms.items() if factor}
        return hint if terms.keys() <= {()} else SymbolicSize(self, terms, hint)

    def guard(self, size: "SymbolicSize", relation: str) -> None:
        """Records that `size` compares with 0 by `relation`, unless the known bounds imply it."""
        sign = 1 if size.hint > 0 else -1
        if size.hint and self._is_positive({atoms: factor * sign for atoms, factor in size.terms.items()}):
            return
        divisor = math.gcd(*size.terms.values())
        self._guards[f"{source_of({a: f // divisor for a, f in size.terms.items()})} {relation} 0"] = None

    def _is_positive(self, terms: Polynomial) -> bool:
        if any(atoms and (factor < 0 or not all(a in self._least for a in atoms)) for atoms, factor in terms.items()):
            return False
        return sum(factor * math.prod(self._least[a] for a in atoms) for atoms, factor in terms.items()) > 0

    def evaluator(self, sizes: Iterable[Any]) -> Evaluator:
        """Returns a function from the symbols' values to an array of the sizes, or to None if a guard fails.

        Its source holds only numbers and this module's own templates.
        """
        sources = [source_of(terms_of(size)) for size in sizes]
        distinct = {source: number for number, source in enumerate(dict.fromkeys(sources))}
        lines = [
            "def evaluate(*given):",
            "    try:",
            *(f"        a{number} = {source}" for source, number in self._atoms.items()),
            "    except ZeroDivisionError:",
            "        return None",
            *(f"    if not {guard}: return None" for guard in self._guards),
            f"    return array([{', '.join(distinct)}], 'i8')[places]",
        ]
        places = np.array([distinct[source] for source in sources], np.intp)
        namespace: dict[str, Any] = {"array": np.array, "places": places}
        exec(compile("\n".join(lines), "<sizes>", "exec"), namespace)
        return namespace["evaluate"]  # type: ignore[no-any-return]


def is_symbolic(value: object) -> bool:
    return type(value) is SymbolicSize


def has_symbols(tree: object) -> bool:
    return any(map(has_symbols, tree)) if type(tree) is tuple else type(tree) is SymbolicSize


def hint_of(size: Any) -> int:
    """The example value, with no guard. It may steer only choices that change no result, such as a tile's height."""
    return size.hint if type(size) is SymbolicSize else size


def terms_of(size: Any) -> Polynomial:
    return size.terms if type(size) is SymbolicSize else {(): int(size)} if size else {}


def source_of(terms: Polynomial) -> str:
    products = (
        [f"a{a}" for a in atoms] + [str(factor)] * (factor != 1 or not atoms) for atoms, factor in sorted(terms.items())
    )
    return "+".join(map("*".join, products)) or "0"


def smaller(a: Any, b: Any) -> Any:
    """`min` without a guard."""
    return _extreme(min, a, b)


def larger(a: Any, b: Any) -> Any:
    """`max` without a guard."""
    return _extreme(max, a, b)


def _extreme(choose: Callable[[int, int], int], a: Any, b: Any) -> Any:
    hint = choose(hint_of(a), hint_of(b))
    if type(a - b) is not SymbolicSize:
        return a if hint_of(a) == hint else b
    scope = (a if type(a) is SymbolicSize else b).scope
    return scope.atom(f"{choose.__name__}({source_of(terms_of(a))}, {source_of(terms_of(b))})", hint)


def never_one(size: Any) -> Any:
    """The same size, but it compares as if it were at least 2, with no guard. It is for the length of an axis that is
    never broadcast, since the code for a longer axis is then right for a length of 1 too. Its hint is at least 2
    as well, even where the example's value is 1.
    """
    if type(size) is not SymbolicSize:
        return size
    # The plus sign makes it an atom of its own, so that the bound does not pass to other uses of the size.
    return size.scope.atom(f"+({source_of(size.terms)})", max(size.hint, 2), least=2)


def ceil_div(count: Any, size: Any) -> Any:
    return (count - 1) // size + 1 if type(size) is SymbolicSize else (count + (size - 1)) // size


def _binary(function: Callable[[Any, Any], Any], symbolic: Callable[..., Any] | None, reflected: bool = False) -> Any:
    """Makes an operator method, which is symbolic between integers and specialises the size otherwise."""

    def method(self: "SymbolicSize", other: Any) -> Any:
        if hasattr(type(other), "takes_sizes"):
            return NotImplemented
        is_symbolic = symbolic and (isinstance(other, int) or getattr(other, "shape", None) == () and _is_index(other))
        ours, other = (
            (self, other if type(other) is SymbolicSize else int(other)) if is_symbolic else (int(self), other)
        )
        a, b = (other, ours) if reflected else (ours, other)
        return symbolic(self.scope, a, b) if symbolic and is_symbolic else function(a, b)

    return method


def _is_index(scalar: Any) -> bool:
    return bool(scalar.dtype.kind in "iu")


def _add(scope: SizeScope, a: Any, b: Any, sign: int = 1) -> Any:
    terms = dict(terms_of(a))
    for atoms, factor in terms_of(b).items():
        terms[atoms] = terms.get(atoms, 0) + sign * factor
    return scope.size(terms, hint_of(a) + sign * hint_of(b))


def _subtract(scope: SizeScope, a: Any, b: Any) -> Any:
    return _add(scope, a, b, -1)


def _multiply(scope: SizeScope, a: Any, b: Any) -> Any:
    terms: Polynomial = {}
    for left, x in terms_of(a).items():
        for right, y in terms_of(b).items():
            atoms = tuple(sorted(left + right)) if left and right else left or right
            terms[atoms] = terms.get(atoms, 0) + x * y
    return scope.size(terms, hint_of(a) * hint_of(b))


def _floor_divide(scope: SizeScope, a: Any, b: Any) -> Any:
    hint, top, bottom = hint_of(a) // hint_of(b), terms_of(a), terms_of(b)
    if type(b) is not SymbolicSize and not any(factor % b for atoms, factor in top.items() if atoms):
        return scope.size({atoms: factor // b for atoms, factor in top.items()}, hint)
    if type(b) is SymbolicSize and b != 0 and (exact := _exact_quotient(top, bottom)) is not None:
        return scope.size(exact, hint)
    return scope.atom(f"({source_of(top)}) // ({source_of(bottom)})", hint)


def _exact_quotient(top: Polynomial, bottom: Polynomial) -> Polynomial | None:
    """Polynomial long division. Returns None if it leaves a remainder."""

    def leading(terms: Polynomial) -> tuple[int, ...]:
        return max(terms, key=lambda atoms: (len(atoms), atoms[::-1]))

    quotient, divisor = {}, leading(bottom)
    while top:
        atoms = list(first := leading(top))
        if top[first] % bottom[divisor] or any(first.count(atom) < divisor.count(atom) for atom in divisor):
            return None
        for atom in divisor:
            atoms.remove(atom)
        quotient[tuple(atoms)] = factor = top[first] // bottom[divisor]
        top = dict(top)
        for others, coefficient in bottom.items():
            product = tuple(sorted((*atoms, *others)))
            top[product] = top.get(product, 0) - factor * coefficient
        top = {term: coefficient for term, coefficient in top.items() if coefficient}
    return quotient


def _modulo(scope: SizeScope, a: Any, b: Any) -> Any:
    return a - a // b * b


def _comparison(function: Callable[[Any, Any], bool], holds: str, fails: str) -> Any:
    def compare(scope: SizeScope, a: Any, b: Any) -> bool:
        result = function(hint_of(a), hint_of(b))
        if a is not b and type(difference := _subtract(scope, a, b)) is SymbolicSize:
            scope.guard(difference, holds if result else fails)
        return result

    method = _binary(function, compare)
    return lambda self, other: NotImplemented if other is None or type(other) is str else method(self, other)


class SymbolicSize:
    """An integer that depends on the shapes of a segment's inputs.

    It passes `isinstance(size, int)`, but is no subclass of int, so C code can get its value only through `__index__`.
    """

    __slots__ = ("hint", "scope", "terms")
    __class__ = property(lambda self: int)
    __array_priority__ = 1  # NumPy then defers to the reflected operators

    def __init__(self, scope: SizeScope, terms: Polynomial, hint: int) -> None:
        self.scope, self.terms, self.hint = scope, terms, hint

    def __index__(self) -> int:
        self.scope.guard(self - self.hint, "==")
        return self.hint

    __int__ = __index__

    def __float__(self) -> float:
        return float(self.__index__())

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        """Differs from the hint's, so a cache never answers for a size with what it found for a number."""
        return hash((id(self.scope), frozenset(self.terms.items())))

    def __repr__(self) -> str:
        return str(self.hint)

    def __format__(self, format: str) -> str:
        return self.hint.__format__(format)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    __add__ = __radd__ = _binary(operator.add, _add)
    __mul__ = __rmul__ = _binary(operator.mul, _multiply)
    __sub__, __rsub__ = _binary(operator.sub, _subtract), _binary(operator.sub, _subtract, True)
    __floordiv__ = _binary(operator.floordiv, _floor_divide)
    __rfloordiv__ = _binary(operator.floordiv, _floor_divide, True)
    __mod__, __rmod__ = _binary(operator.mod, _modulo), _binary(operator.mod, _modulo, True)
    __truediv__, __rtruediv__ = _binary(operator.truediv, None), _binary(operator.truediv, None, True)
    __pow__, __rpow__ = _binary(operator.pow, None), _binary(operator.pow, None, True)
    __eq__, __ne__ = _comparison(operator.eq, "==", "!="), _comparison(operator.ne, "!=", "==")
    __lt__, __ge__ = _comparison(operator.lt, "<", ">="), _comparison(operator.ge, ">=", "<")
    __gt__, __le__ = _comparison(operator.gt, ">", "<="), _comparison(operator.le, "<=", ">")


def _truncated_remainder(a: Any, b: Any) -> Any:
    return -(-a % abs(b)) if a < 0 else a % abs(b)


class SizeArray(np.ndarray[Any, Any]):
    """An array of sizes as objects, on which an integer operator's plain kernel runs without fixing their values."""

    _FUNCTIONS: ClassVar[dict[np.ufunc, np.ufunc]] = {
        ufunc: np.frompyfunc(function, 2, 1)
        for ufunc, function in ((np.maximum, larger), (np.minimum, smaller), (np.fmod, _truncated_remainder))
    }

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        result = getattr(self._FUNCTIONS.get(ufunc, ufunc), method)(*(np.asarray(x, object) for x in inputs), **options)
        return (
            result if getattr(result, "dtype", None) == np.dtype(bool) else np.asarray(result, object).view(SizeArray)
        )

    def astype(self, dtype: Any, *others: Any, **options: Any) -> Any:
        return self if np.dtype(dtype).kind == "i" else np.asarray(self).astype(dtype, *others, **options)
