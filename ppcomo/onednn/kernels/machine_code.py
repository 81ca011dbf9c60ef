"""LLVM's work: a traced kernel becomes machine code, which is kept on disk and linked in."""

import ctypes
import hashlib
import itertools
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import joblib
import llvmlite
from llvmlite import binding as llvm
from llvmlite import ir
from platformdirs import user_cache_path

from ppcomo.onednn.library import Isa, has, openmp

THREAD_NUMBER, THREAD_COUNT = "omp_get_thread_num", "omp_get_num_threads"
KEPT_BYTES = "256M"
_serial = itertools.count()
# Read now, with the import: the files may be upgraded while this process runs their old code.
_SOURCES = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]


def generate(trace: Callable[[], ir.Module]) -> bytes:
    machine = _machine()
    module = llvm.parse_assembly(str(trace()))
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
    return machine.emit_object(module)


def recall_or_generate(key: str, trace: Callable[[], ir.Module]) -> bytes:
    """`key` tells the kernel from all others of this package, whose source is checked too."""
    with suppress(OSError):  # A cache that is read-only or full only costs time.
        return _kept()((key, _origin()), trace)
    return generate(trace)


def link(code: bytes, name: str) -> tuple[object, ctypes.c_void_p]:
    """The owner of the code in memory, and its entry point."""
    library = llvm.JITLibraryBuilder().add_object_img(code)
    # Linked by address, so that the code asks oneDNN's OpenMP runtime and no other.
    for query in (THREAD_NUMBER, THREAD_COUNT):
        library.import_symbol(query, ctypes.cast(getattr(openmp(), query), ctypes.c_void_p).value)
    owner = library.add_current_process().export_symbol(name).link(_linker(), f"{next(_serial)}")
    return owner, ctypes.c_void_p(owner[name])


def _generate_under(key: object, trace: Callable[[], ir.Module]) -> bytes:
    _trim()
    return generate(trace)


@cache
def _memory() -> joblib.Memory:
    folder = os.environ.get("PPCOMO_KERNEL_CACHE") or user_cache_path("ppcomo") / "kernels"
    return joblib.Memory(folder, verbose=0)


@cache
def _kept() -> Any:
    return _memory().cache(_generate_under, ignore=["trace"])


@cache
def _trim() -> None:
    _memory().reduce_size(KEPT_BYTES)


@cache
def _origin() -> str:
    """All that shapes the code, apart from a kernel's own arguments."""
    facts = llvmlite.__version__, _processor(), [has(isa) for isa in Isa], _SOURCES
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _processor() -> tuple[str, str]:
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@cache
def _machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*_processor(), reloc="pic", codemodel="small", jit=True)


@cache
def _linker() -> llvm.LLJIT:
    _machine()  # It starts LLVM.
    return llvm.create_lljit_compiler(use_jit_link=True)
