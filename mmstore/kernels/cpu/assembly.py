"""Functions written in LLVM's own language, which is ready in a sixth of the time of Numba."""

import ctypes
import platform
from collections.abc import Callable, Iterable
from typing import Any

from mmstore.kernels.cpu.compiler import COMPILING

PREFETCH = "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"


def prefetches(pointer: str, at: str, leads: Iterable[int]) -> str:
    """Return the code that asks for the lines so far past the offset `at`. It never faults.

    They are asked for as read only once, so that they do not push Python out of the cache.
    """
    return "".join(
        f"""
  %lead{lead} = add i64 {at}, {lead}
  %ahead{lead} = getelementptr i8, ptr {pointer}, i64 %lead{lead}
  call void @llvm.prefetch.p0(ptr %ahead{lead}, i32 0, i32 0, i32 1)"""
        for lead in leads
    )


def assembled(source: str, result: Any, *arguments: Any) -> Callable[..., Any] | None:
    """Return the function `@main` of `source`, which takes and gives those ctypes.

    There is none on other processors than x86-64, or in a process that may not compile.
    """
    if platform.machine() != "x86_64":
        return None
    with COMPILING:
        try:
            return ctypes.CFUNCTYPE(result, *arguments)(_entry(source))
        except (ImportError, OSError, RuntimeError):
            return None


def _entry(source: str) -> int:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.check_jit_execution()
    machine = llvm.Target.from_default_triple().create_target_machine(
        features=llvm.get_host_cpu_features().flatten()
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source), machine)
    engine.finalize_object()
    entry: int = engine.get_function_address("main")
    engine.detach()  # never freed: its code must outlive every caller, at exit too
    return entry
