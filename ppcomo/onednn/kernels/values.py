"""What a kernel computes with. Each operation on these objects emits an LLVM instruction."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir

LANES = 16


class _BFloat(ir.Type):
    intrinsic_name = "bf16"

    def _to_string(self) -> str:
        return "bfloat"


def vector_of(element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, LANES)


BIT, INT32, INT, FLOAT = ir.IntType(1), ir.IntType(32), ir.IntType(64), ir.FloatType()
ADDRESS, VECTOR, MASK = ir.PointerType(), vector_of(FLOAT), vector_of(BIT)
ELEMENTS = {
    "uint8": ir.IntType(8),
    "bfloat16": ir.IntType(16),
    "float32": FLOAT,
    "float64": ir.DoubleType(),
}


def splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    blank = vector_of(scalar.type)(ir.Undefined)
    first = builder.insert_element(blank, scalar, INT32(0))
    return builder.shuffle_vector(first, blank, vector_of(INT32)(None))


def intrinsic(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def _arithmetic(on_ints: str, on_floats: str = "", swap: bool = False) -> Callable[..., Any]:
    def operator(self: Value, other: Any) -> Any:
        if isinstance(other, Lanes):
            return NotImplemented
        operands = (self.ir, self.match(other))[:: -1 if swap else 1]
        if self.ir.type != VECTOR:
            return self.new(getattr(self.builder, on_ints)(*operands))
        return self.new(getattr(self.builder, on_floats)(*operands, flags=["contract"]))

    return operator


def _comparison(symbol: str) -> Callable[[Value, Any], Value]:
    def operator(self: Value, other: Any) -> Value:
        floats = self.ir.type == VECTOR
        compare = self.builder.fcmp_ordered if floats else self.builder.icmp_signed
        return self.new(compare(symbol, self.ir, self.match(other)))

    return operator


@dataclass(frozen=True, eq=False)
class Value:
    """An integer, a vector of float32, or the result of comparing either."""

    builder: ir.IRBuilder
    ir: Any

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swap=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __truediv__ = _arithmetic("", "fdiv")
    __and__, __or__ = _arithmetic("and_"), _arithmetic("or_")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")
    equals = _comparison("==")

    def new(self, value: ir.Value) -> Value:
        return Value(self.builder, value)

    def match(self, other: Value | float) -> ir.Value:
        """`other` in this value's type."""
        if not isinstance(other, Value):
            return VECTOR([float(other)] * LANES) if self.ir.type == VECTOR else INT(other)
        if other.ir.type == INT and self.ir.type == VECTOR:
            return splat(self.builder, self.builder.sitofp(other.ir, FLOAT))
        return other.ir

    def where(self, condition: Value, otherwise: Value | float = 0) -> Value:
        return self.new(self.builder.select(condition.ir, self.ir, self.match(otherwise)))

    def within(self, stop: Value | int) -> Value:
        return (self >= 0) & (self < stop)

    def beats(self, other: Value) -> Value:
        """Greater, or NaN: a maximum must not hide that training has diverged."""
        return (self > other) | self.new(self.builder.fcmp_unordered("uno", self.ir, self.ir))

    def relu(self) -> Value:
        zero = self.new(self.match(0))
        return zero.where(self < 0, self)


@dataclass(frozen=True)
class Lanes:
    """The indices `start + step * lane` of one vector. Lanes outside `mask` touch no memory."""

    start: Value
    step: int = 1
    mask: Any = None

    def __add__(self, offset: Value | int) -> Lanes:
        return replace(self, start=self.start + offset)

    def __mul__(self, factor: int) -> Lanes:
        return replace(self, start=self.start * factor, step=self.step * factor)

    __radd__ = __add__

    def only_if(self, condition: Value) -> Lanes:
        builder = condition.builder
        mask = builder.select(condition.ir, self.mask or MASK([1] * LANES), MASK(None))
        return replace(self, mask=mask)


@dataclass(frozen=True)
class Array:
    """A buffer as a kernel sees it: flat, and float32 whatever it stores. Masked lanes read 0."""

    builder: ir.IRBuilder
    address: ir.Value
    dtype: str

    def __getitem__(self, at: Lanes) -> Value:
        builder, stored = self.builder, self._load(at)
        if self.dtype == "bfloat16":
            bits = builder.zext(stored, vector_of(INT32))
            stored = builder.bitcast(builder.shl(bits, bits.type([16] * LANES)), VECTOR)
        elif self.dtype == "uint8":
            stored = builder.uitofp(stored, VECTOR)
        return Value(builder, stored)

    def __setitem__(self, at: Lanes, value: Value) -> None:
        builder, stored = self.builder, value.ir
        if self.dtype == "bfloat16":
            stored = builder.bitcast(builder.fptrunc(stored, vector_of(_BFloat())), self._vector)
        elif self.dtype == "uint8":
            stored = builder.trunc(builder.fptosi(stored, vector_of(INT32)), self._vector)
        self._store(at, stored)

    def accumulate(self, at: Lanes, value: Value) -> None:
        """Add to a float64 array, in its own precision."""
        self._store(
            at, self.builder.fadd(self._load(at), self.builder.fpext(value.ir, self._vector))
        )

    @property
    def _vector(self) -> ir.VectorType:
        return vector_of(ELEMENTS[self.dtype])

    def _load(self, at: Lanes) -> ir.Value:
        name = "load" if at.step == 1 else "gather"
        return self._access(name, self._vector, *self._place(at), self._vector(None))

    def _store(self, at: Lanes, stored: ir.Value) -> None:
        self._access(
            "store" if at.step == 1 else "scatter", ir.VoidType(), stored, *self._place(at)
        )

    def _access(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        pointer = "p0" if name in ("load", "store") else f"v{LANES}p0"
        types = f"v{LANES}{ELEMENTS[self.dtype].intrinsic_name}.{pointer}"
        return intrinsic(self.builder, f"llvm.masked.{name}.{types}", result, *arguments)

    def _place(self, at: Lanes) -> tuple[ir.Value, ir.Value, ir.Value]:
        """The pointer (one a lane, if they are apart), alignment and mask of an access."""
        builder, element = self.builder, ELEMENTS[self.dtype]
        pointer = builder.gep(self.address, [at.start.ir], source_etype=element)
        if at.step != 1:
            offsets = vector_of(INT32)([lane * at.step for lane in range(LANES)])
            pointer = builder.gep(pointer, [offsets], source_etype=element)
            pointer.type = vector_of(ADDRESS)
        return pointer, INT32(1), at.mask or MASK([1] * LANES)
