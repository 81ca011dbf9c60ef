"""What a kernel computes with. Each operation on these objects emits an LLVM instruction."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from llvmlite import ir

from ppcomo.onednn.library import Isa, has

LANES, REGISTERS = (16, 32) if has(Isa.AVX512) else (8, 16)
LINE = 16
"""float32 numbers in a cache line."""


class _BFloat(ir.Type):
    intrinsic_name = "bf16"

    def __hash__(self) -> int:
        return id(self)

    def _to_string(self) -> str:
        return "bfloat"


@cache
def vector_of(element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, LANES)


BIT, INT32, INT, FLOAT = ir.IntType(1), ir.IntType(32), ir.IntType(64), ir.FloatType()
BFLOAT = _BFloat()
ADDRESS, VECTOR, MASK = ir.PointerType(), vector_of(FLOAT), vector_of(BIT)
PRECISE, WORDS = vector_of(ir.DoubleType()), vector_of(INT32)
_LANE_NUMBERS = WORDS(list(range(LANES)))
ELEMENTS = {
    "uint8": ir.IntType(8),
    "bfloat16": ir.IntType(16),
    "float32": FLOAT,
    "float64": ir.DoubleType(),
}


@cache
def constant(kind: ir.VectorType, number: float) -> ir.Constant:
    """In every lane. Making and printing such vectors anew would take a third of the tracing."""
    return kind([number] * kind.count)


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
        operands = self.paired_with(other)[:: -1 if swap else 1]
        if self.ir.type not in (VECTOR, PRECISE):
            return self.new(getattr(self.builder, on_ints)(*operands))
        return self.new(getattr(self.builder, on_floats)(*operands, flags=["contract"]))

    return operator


def _comparison(symbol: str) -> Callable[[Value, Any], Value]:
    def operator(self: Value, other: Any) -> Value:
        floats = self.ir.type in (VECTOR, PRECISE)
        compare = self.builder.fcmp_ordered if floats else self.builder.icmp_signed
        return self.new(compare(symbol, *self.paired_with(other)))

    return operator


@dataclass(frozen=True, eq=False)
class Value:
    """An integer, a vector of float32 or float64, or the result of comparing them."""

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
        kind = self.ir.type
        if not isinstance(other, Value):
            return constant(kind, float(other)) if kind in (VECTOR, PRECISE) else INT(other)
        if other.ir.type == INT and kind in (VECTOR, PRECISE):
            return splat(self.builder, self.builder.sitofp(other.ir, kind.element))
        return other.widened().ir if kind == PRECISE else other.ir

    def paired_with(self, other: Value | float) -> tuple[ir.Value, ir.Value]:
        """Both in one type: float64, if either has that."""
        own = self.widened() if isinstance(other, Value) and other.ir.type == PRECISE else self
        return own.ir, own.match(other)

    def widened(self) -> Value:
        return self.new(self.builder.fpext(self.ir, PRECISE))

    def narrowed(self) -> Value:
        return self.new(self.builder.fptrunc(self.ir, VECTOR))

    def where(self, condition: Value, otherwise: Value | float = 0) -> Value:
        return self.new(self.builder.select(condition.ir, *self.paired_with(otherwise)))

    def at_most(self, other: Value | float) -> Value:
        return self.new(self.match(other)).where(self > other, self)

    def at_least(self, other: Value | float) -> Value:
        return self.new(self.match(other)).where(self < other, self)

    def through(self, function: str) -> Value:
        """One of LLVM's own functions, such as `sqrt`."""
        name = f"llvm.{function}.v{LANES}{self.ir.type.element.intrinsic_name}"
        return self.new(intrinsic(self.builder, name, self.ir.type, self.ir))

    def beside(self, other: Value) -> Value:
        """Each lane holds this value and then `other`, both rounded to bfloat16."""
        builder, order = self.builder, [i // 2 + i % 2 * LANES for i in range(2 * LANES)]
        name, kind = "llvm.x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(BFLOAT, 2 * LANES)
        halves = intrinsic(builder, name, kind, other.ir, self.ir)
        pairs = builder.shuffle_vector(halves, halves, ir.VectorType(INT32, 2 * LANES)(order))
        return self.new(builder.bitcast(pairs, VECTOR))

    def within(self, stop: Value | int) -> Value:
        return (self >= 0) & (self < stop)

    def beats(self, other: Value) -> Value:
        """Greater, or NaN: a maximum must not hide that training has diverged."""
        return (self > other) | self.new(self.builder.fcmp_unordered("uno", self.ir, self.ir))

    def plus_pair_products(self, a: Value, b: Value) -> Value:
        """Adds a0 * b0 + a1 * b1 to each lane, where a lane of `a` or `b` holds two bfloat16."""
        pairs = (self.builder.bitcast(it.ir, ir.VectorType(BFLOAT, 2 * LANES)) for it in (a, b))
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        return self.new(intrinsic(self.builder, name, VECTOR, self.ir, *pairs))

    def hashed_with(self, other: Value) -> Value:
        """A step of a hash over each lane's bits. Changing either operand changes the result."""
        builder, words = self.builder, vector_of(INT32)
        bits = builder.xor(*(builder.bitcast(it.ir, words) for it in (self, other)))
        bits = builder.mul(bits, words([0x27D4EB2F] * LANES))
        bits = builder.xor(bits, builder.lshr(bits, words([15] * LANES)))
        return self.new(builder.bitcast(bits, VECTOR))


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

    def below(self, stop: Value | int) -> Lanes:
        """Of consecutive indices, those below `stop`."""
        builder = self.start.builder
        left = splat(builder, builder.trunc((stop - self.start).ir, INT32))
        return replace(self, mask=builder.icmp_signed("<", _LANE_NUMBERS, left))

    def only_if(self, condition: Value) -> Lanes:
        builder = condition.builder
        mask = builder.select(condition.ir, self.mask or constant(MASK, 1), MASK(None))
        return replace(self, mask=mask)


@dataclass(frozen=True)
class Array:
    """A buffer as a kernel sees it: flat, and float32 or wider. Masked lanes read 0."""

    builder: ir.IRBuilder
    address: ir.Value
    dtype: str

    def __getitem__(self, at: Lanes) -> Value:
        builder, stored = self.builder, self._load(at)
        if self.dtype == "bfloat16":
            bits = builder.zext(stored, vector_of(INT32))
            stored = builder.bitcast(builder.shl(bits, constant(WORDS, 16)), VECTOR)
        elif self.dtype == "uint8":
            stored = builder.uitofp(stored, VECTOR)
        return Value(builder, stored)

    def __setitem__(self, at: Lanes, value: Value) -> None:
        builder = self.builder
        stored = (value.widened() if self.dtype == "float64" else value.narrowed()).ir
        if self.dtype == "bfloat16":
            stored = builder.bitcast(builder.fptrunc(stored, vector_of(BFLOAT)), self._vector)
        elif self.dtype == "uint8":
            stored = builder.trunc(builder.fptosi(stored, vector_of(INT32)), self._vector)
        self._store(at, stored)

    def stream(self, at: Lanes, value: Value) -> None:
        """Store an aligned vector past the caches, which spares reading its line first."""
        store = self.builder.store(value.narrowed().ir, self._place(at)[0], align=4 * LANES)
        store.set_metadata("nontemporal", self.builder.module.add_metadata([INT32(1)]))

    def broadcast(self, index: Value) -> Value:
        """One number, in every lane."""
        if self.dtype != "float32":
            return pick([self[Lanes(index).below(index + 1)]], [0] * LANES)
        pointer = self.builder.gep(self.address, [index.ir], source_etype=FLOAT)
        return Value(self.builder, splat(self.builder, self.builder.load(pointer, typ=FLOAT)))

    def prefetch(self, index: Value) -> None:
        """Start to bring a number's cache line near. `index` may lie beyond the array."""
        read, second_level, data = INT32(0), INT32(2), INT32(1)
        address = self.after(index).address
        intrinsic(
            self.builder, "llvm.prefetch.p0", ir.VoidType(), address, read, second_level, data
        )

    def of(self, dtype: str) -> Array:
        """The same memory, taken as another type."""
        return replace(self, dtype=dtype)

    def after(self, count: Value) -> Array:
        """The array without its first `count` numbers."""
        address = self.builder.gep(self.address, [count.ir], source_etype=ELEMENTS[self.dtype])
        return replace(self, address=address)

    def records(self, at: Lanes, fields: int) -> list[Value]:
        """Takes the array as records of `fields` numbers, and reads one vector for each field."""
        stored = [self[span] for span in _spans(at, fields)]
        return [pick(stored, range(field, fields * LANES, fields)) for field in range(fields)]

    def set_records(self, at: Lanes, fields: list[Value]) -> None:
        order = [field * LANES + lane for lane in range(LANES) for field in range(len(fields))]
        for index, span in enumerate(_spans(at, len(fields))):
            self[span] = pick(fields, order[index * LANES :][:LANES])

    @property
    def _vector(self) -> ir.VectorType:
        return vector_of(ELEMENTS[self.dtype])

    def _load(self, at: Lanes) -> ir.Value:
        if at.step == 1 and not at.mask:
            return self.builder.load(self._place(at)[0], align=1, typ=self._vector)
        kind = "load" if at.step == 1 else "gather"
        return self._access(kind, self._vector, *self._place(at), self._vector(None))

    def _store(self, at: Lanes, stored: ir.Value) -> None:
        """Steps over lanes by masking, which is far faster than a scatter."""
        pointer, alignment, mask = self._place(replace(at, step=1))
        if at.step > 1:
            order = [LANES if i % at.step else i // at.step for i in range(at.step * LANES)]
            spread = ir.VectorType(INT32, len(order))(order)
            stored = self.builder.shuffle_vector(stored, self._vector(None), spread)
            mask = self.builder.shuffle_vector(mask, MASK(None), spread)
        self._access("store", stored.type, stored, pointer, alignment, mask)

    def _access(self, kind: str, vector: ir.VectorType, *arguments: ir.Value) -> ir.Value:
        pointer = f"v{LANES}p0" if kind == "gather" else "p0"
        name = f"llvm.masked.{kind}.v{vector.count}{vector.element.intrinsic_name}.{pointer}"
        return intrinsic(
            self.builder, name, ir.VoidType() if kind == "store" else vector, *arguments
        )

    def _place(self, at: Lanes) -> tuple[ir.Value, ir.Value, ir.Value]:
        """The pointer (one a lane, if they are apart), alignment and mask of an access."""
        builder, element = self.builder, ELEMENTS[self.dtype]
        pointer = builder.gep(self.address, [at.start.ir], source_etype=element)
        if at.step != 1:
            offsets = vector_of(INT32)([lane * at.step for lane in range(LANES)])
            pointer = builder.gep(pointer, [offsets], source_etype=element)
            pointer.type = vector_of(ADDRESS)
        return pointer, INT32(1), at.mask or constant(MASK, 1)


def _spans(at: Lanes, fields: int) -> Iterator[Lanes]:
    """The consecutive vectors that hold the records `at`."""
    for first in range(0, fields * LANES, LANES):
        owners = vector_of(INT32)([(first + lane) // fields for lane in range(LANES)])
        mask = at.mask and at.start.builder.shuffle_vector(at.mask, at.mask, owners)
        yield Lanes(at.start * fields + first, mask=mask)


def pick(vectors: list[Value], indices: Sequence[int]) -> Value:
    """A vector of the numbers at `indices` in `vectors`, laid end to end."""
    picked = vectors[0].ir.type(ir.Undefined)
    for source, vector in enumerate(vectors):
        lanes = [LANES + i % LANES if i // LANES == source else n for n, i in enumerate(indices)]
        picked = vector.builder.shuffle_vector(picked, vector.ir, vector_of(INT32)(lanes))
    return vectors[0].new(picked)
