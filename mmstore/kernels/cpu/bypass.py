"""A memcpy whose stores go around the cache, so the target is never read first.

libc has one, but keeps it for single copies of tens of megabytes. This one is built with LLVM
alone, which takes a sixth of the time that Numba needs to start.
"""

import ctypes
import functools
import platform
from collections.abc import Callable

from mmstore.kernels.cpu.compiler import COMPILING
from mmstore.kernels.cpu.program import LINE, PAGE, STREAMS

_ROUND = STREAMS * PAGE  # so many pages are copied side by side, a line of each in turn
_MOVE = """
  %at{k} = add i64 %at, {offset}
  %from{k} = getelementptr i8, ptr %source, i64 %at{k}
  %to{k} = getelementptr i8, ptr %target, i64 %at{k}
  %line{k} = load <{line} x i8>, ptr %from{k}, align 1
  store <{line} x i8> %line{k}, ptr %to{k}, align {line}, !nontemporal !{{i32 1}}"""
_SOURCE = f"""
declare i64 @llvm.umin.i64(i64, i64)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare void @llvm.x86.sse.sfence()

define void @copy(ptr %target, ptr %source, i64 %nbytes) {{
start:
  %address = ptrtoint ptr %target to i64
  %negated = sub i64 0, %address
  %to_line = urem i64 %negated, {LINE}
  %head = call i64 @llvm.umin.i64(i64 %to_line, i64 %nbytes)
  call void @llvm.memcpy.p0.p0.i64(ptr %target, ptr %source, i64 %head, i1 false)
  br label %round
round:
  %done = phi i64 [%head, %start], [%next_round, %lines]
  %left = sub i64 %nbytes, %done
  %next_round = add i64 %done, {_ROUND}
  %page_end = add i64 %done, {PAGE}
  %is_last = icmp ult i64 %left, {_ROUND}
  br i1 %is_last, label %tail, label %lines
lines:
  %at = phi i64 [%done, %round], [%next_line, %lines]
  {"".join(_MOVE.format(k=k, offset=k * PAGE, line=LINE) for k in range(STREAMS))}
  %next_line = add i64 %at, {LINE}
  %has_more = icmp ult i64 %next_line, %page_end
  br i1 %has_more, label %lines, label %round
tail:
  %from = getelementptr i8, ptr %source, i64 %done
  %to = getelementptr i8, ptr %target, i64 %done
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %left, i1 false)
  call void @llvm.x86.sse.sfence()
  ret void
}}
"""


@functools.cache
def bypassing_copy() -> Callable[[int, int, int], object]:
    """Return `copy(target, source, nbytes)`, for addresses of bytes that do not overlap.

    It is libc's on other processors than x86-64, and in a process that may not compile.
    """
    if platform.machine() != "x86_64":
        return ctypes.memmove
    with COMPILING:
        try:
            return _compile()
        except (ImportError, OSError, RuntimeError):
            return ctypes.memmove


def _compile() -> Callable[[int, int, int], object]:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.check_jit_execution()
    machine = llvm.Target.from_default_triple().create_target_machine(
        features=llvm.get_host_cpu_features().flatten()
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_SOURCE), machine)
    engine.finalize_object()
    entry = engine.get_function_address("copy")
    engine.detach()  # never freed: its code must outlive every caller, at exit too
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
    return signature(entry)
