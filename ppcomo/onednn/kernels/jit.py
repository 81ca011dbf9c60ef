"""Traces a Python function once into machine code, and runs it on oneDNN's own threads.

    @kernel
    def double(k: Program, x: Array, rows: Value, *, channels: int) -> None:
        for row in k.share(rows):
            for c in k.lanes(channels):
                x[row * channels + c] *= 2

    double(buffer, 100, channels=24)

Positional arguments arrive at run time: a Buffer as an Array, an int or a float as a Value, None
as None, a tuple item by item. Keywords are constants of the code. Python's own loops and branches
unroll as they trace.
"""

import ctypes
import hashlib
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial, wraps
from pathlib import Path
from typing import Any

import joblib
import llvmlite
from llvmlite import binding as llvm
from llvmlite import ir
from platformdirs import user_cache_path

from ppcomo.onednn import schedule
from ppcomo.onednn.kernels import values
from ppcomo.onednn.kernels.values import ADDRESS, INT, INT32, LANES, VECTOR, Array, Lanes, Value
from ppcomo.onednn.library import Isa, has, openmp, threads

CACHED_KERNELS, CACHED_BYTES = 1024, "256M"
_THREAD_NUMBER, _THREAD_COUNT = "omp_get_thread_num", "omp_get_num_threads"
_llvm_lock = threading.Lock()
_serial = itertools.count()
# Read now, with the import: the files may be upgraded while this process runs their old code.
_SOURCES = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]


class Variable:
    """A vector that keeps its `value` from one turn of a loop to the next."""

    def __init__(self, initial: Value) -> None:
        self._builder = builder = initial.builder
        with builder.goto_block(builder.function.entry_basic_block):
            self._slot = builder.alloca(initial.ir.type)
        self._type = initial.ir.type
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot, typ=self._type))

    @value.setter
    def value(self, value: Value) -> None:
        self._builder.store(value.ir, self._slot)


class Program:
    """The loops and constants of a kernel. Every thread runs the whole of it."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self._builder = builder
        self.thread = self._ask_openmp(_THREAD_NUMBER)
        self.threads = self._ask_openmp(_THREAD_COUNT)

    def constant(self, number: float) -> Value:
        return Value(self._builder, values.constant(VECTOR, float(number)))

    def integer(self, number: int) -> Value:
        return Value(self._builder, INT(number))

    def variable(self, precise: bool = False) -> Variable:
        return Variable(self.constant(0).widened() if precise else self.constant(0))

    def free_registers(self) -> None:
        """Otherwise one loop's constants may stay in them, and crowd out the next loop's sums."""
        names = ",".join(f"~{{xmm{it}}}" for it in range(values.REGISTERS))
        self._builder.asm(ir.FunctionType(ir.VoidType(), []), "", names, [], side_effect=True)

    def range(
        self, start: Value | int, stop: Value | int, step: Value | int = 1
    ) -> Iterator[Value]:
        builder = self._builder
        first, before = self.thread.match(start), builder.block
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        index = Value(builder, builder.phi(INT))
        index.ir.add_incoming(first, before)
        builder.cbranch((index < stop).ir, body, after)
        builder.position_at_end(body)
        yield index
        index.ir.add_incoming((index + step).ir, builder.block)
        builder.branch(test)
        builder.position_at_end(after)

    def share(self, count: Value | int, split: bool = True) -> Iterator[Value]:
        """This thread's part of `range(count)`. The parts are fixed, so results repeat exactly."""
        if not split:
            return self.range(0, count)
        return self.range(self.share_start(count), count * (self.thread + 1) // self.threads)

    def share_start(self, count: Value | int) -> Value:
        return count * self.thread // self.threads

    def blocks(self, start: Value, stop: Value, size: Value | int) -> Iterator[tuple[Value, Value]]:
        """`range(start, stop)` in pieces of `size` at most: where each starts and stops."""
        for first in self.range(start, stop, size):
            yield first, (first + size).at_most(stop)

    def share_blocks(self, count: Value, size: Value) -> Iterator[tuple[Value, Value]]:
        """This thread's part of `range(count)`, in pieces."""
        return self.blocks(self.share_start(count), count * (self.thread + 1) // self.threads, size)

    def own(self, scratch: Array, size: Value | int, fill: float = 0) -> Array:
        """This thread's part of `scratch`, filled."""
        part = scratch.after(self.thread * size)
        for i in self.lanes(size):
            part[i] = self.constant(fill)
        return part

    def strips(self, count: int, size: int) -> Iterator[tuple[Value, int]]:
        """`range(count)` in pieces of `size` and a rest: the start and the length of each."""
        rest = count % size
        for start in self.range(0, count - rest, size) if count >= size else ():
            yield start, size
        if rest:
            yield self.integer(count - rest), rest

    def lanes(self, count: Value | int) -> Iterator[Lanes]:
        """`range(count)`, a vector at a time."""
        for start in self.range(0, count, LANES):
            yield self._vector_at(start, count)

    def share_lanes(self, count: Value | int) -> Iterator[Lanes]:
        """This thread's part of `lanes(count)`."""
        for index in self.share((count + LANES - 1) // LANES):
            yield self._vector_at(index * LANES, count)

    def _vector_at(self, start: Value, stop: Value | int) -> Lanes:
        whole = isinstance(stop, int) and stop % LANES == 0
        return Lanes(start) if whole else Lanes(start).below(stop)

    def _ask_openmp(self, name: str) -> Value:
        answer = values.intrinsic(self._builder, name, INT32)
        return Value(self._builder, self._builder.zext(answer, INT))


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    @wraps(function)
    def launch(*arguments: Any, **constants: Any) -> None:
        link = partial(_launcher, function, tuple(constants.items()))
        schedule.launch(function.__name__, link, arguments)

    return launch


def _launcher(function: Callable[..., None], constants: tuple, kinds: tuple) -> schedule.Run:
    code, parallel, count = _compile(function, kinds, constants), openmp().GOMP_parallel, threads()
    return lambda words: parallel(code[1], ctypes.c_void_p(words), count, 0)


@lru_cache(CACHED_KERNELS)
def _compile(
    function: Callable[..., None], kinds: tuple, constants: tuple
) -> tuple[object, ctypes.c_void_p]:
    """The owner of the code, and its entry point."""
    name, trace = function.__name__, partial(_trace, function, kinds, dict(constants))
    if schedule.is_shown(name):
        print(trace(), file=sys.stderr)
    with _llvm_lock:
        code = None
        if function.__module__.startswith("ppcomo.onednn."):  # `_origin` covers no other source.
            with suppress(OSError):  # A cache that is read-only or full only costs time.
                key = repr((function.__module__, name, kinds, constants))
                code = _disk_cache()((key, _origin()), trace)
        return _link(code or _generate(trace), name)


def _trace(function: Callable[..., None], kinds: tuple, constants: dict[str, Any]) -> ir.Module:
    module = ir.Module()
    module.triple = llvm.get_process_triple()
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [ADDRESS]), function.__name__)
    builder, positions = ir.IRBuilder(entry.append_basic_block()), itertools.count()

    def word(kind: ir.Type) -> ir.Value:
        address = builder.gep(entry.args[0], [INT(next(positions))], source_etype=INT)
        return builder.load(address, typ=kind)

    def argument(kind: Any) -> Any:
        """The inverse of `schedule.flatten`."""
        if isinstance(kind, str):
            return Array(builder, word(ADDRESS), kind)
        if kind is int:
            return Value(builder, word(INT))
        if kind is float:
            number = builder.fptrunc(word(ir.DoubleType()), values.FLOAT)
            return Value(builder, values.splat(builder, number))
        if isinstance(kind, tuple):
            return getattr(kind[0], "_make", tuple)(map(argument, kind[1:]))
        return kind

    function(Program(builder), *argument(kinds), **constants)
    builder.ret_void()
    return module


def _generate(trace: Callable[[], ir.Module]) -> bytes:
    machine = _machine()
    module = llvm.parse_assembly(str(trace()))
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
    return machine.emit_object(module)


def _link(code: bytes, name: str) -> tuple[object, ctypes.c_void_p]:
    """The owner of the code in memory, and its entry point."""
    library = llvm.JITLibraryBuilder().add_object_img(code)
    # Linked by address, so that the code asks oneDNN's OpenMP runtime and no other.
    for query in (_THREAD_NUMBER, _THREAD_COUNT):
        library.import_symbol(query, ctypes.cast(getattr(openmp(), query), ctypes.c_void_p).value)
    owner = library.add_current_process().export_symbol(name).link(_linker(), f"{next(_serial)}")
    return owner, ctypes.c_void_p(owner[name])


@cache
def _disk_cache() -> Callable[[object, Callable[[], ir.Module]], bytes]:
    """`_generate`, under a key. The folder is trimmed when this process first adds to it."""
    folder = os.environ.get("PPCOMO_KERNEL_CACHE") or user_cache_path("ppcomo") / "kernels"
    memory = joblib.Memory(folder, verbose=0)
    trim = cache(partial(memory.reduce_size, CACHED_BYTES))

    def machine_code(key: object, trace: Callable[[], ir.Module]) -> bytes:
        trim()
        return _generate(trace)

    return memory.cache(machine_code, ignore=["trace"])


@cache
def _origin() -> str:
    """All that shapes the code, apart from a kernel's own arguments."""
    facts = llvmlite.__version__, _processor(), [has(isa) for isa in Isa], _SOURCES
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _processor() -> tuple[str, str]:
    """The name and the features to generate for: the host's, as far as oneDNN may use them."""
    features = llvm.get_host_cpu_features()
    if features.get("avx512f") and not has(Isa.AVX512):  # As under ONEDNN_MAX_CPU_ISA=AVX2.
        return "x86-64-v3", ""
    return llvm.get_host_cpu_name(), features.flatten()


@cache
def _machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*_processor(), reloc="pic", codemodel="small", jit=True)


@cache
def _linker() -> llvm.LLJIT:
    _machine()  # It starts LLVM.
    return llvm.create_lljit_compiler(use_jit_link=True)
