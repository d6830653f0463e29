"""A memcpy whose stores go around the cache, so the target is never read first.

libc has one, but keeps it for single copies of tens of megabytes.
"""

import ctypes
import functools
from collections.abc import Callable

from mmstore.kernels.cpu.assembly import PREFETCH, assembled, prefetches
from mmstore.kernels.cpu.processor import copy_lead, copy_streams
from mmstore.kernels.cpu.program import LINE, PAGE

_STEP = 2 * LINE
# A load waits for an earlier store to the same place in any page, so a step's loads all come first.
_LOAD = """
  %at{k} = add i64 %at, {offset}
  %from{k} = getelementptr i8, ptr %source, i64 %at{k}
  %data{k} = load <{step} x i8>, ptr %from{k}, align 1"""
_STORE = """
  %to{k} = getelementptr i8, ptr %target, i64 %at{k}
  store <{step} x i8> %data{k}, ptr %to{k}, align {line}, !nontemporal !{{i32 1}}"""


def _source(streams: int, lead: int) -> str:
    """Return a copy that works on so many pages side by side, a step of each in turn."""
    whole = streams * PAGE
    moves = "".join(
        code.format(k=k, offset=k * PAGE, step=_STEP, line=LINE)
        for code in (_LOAD, _STORE)
        for k in range(streams)
    )
    return f"""
{PREFETCH}
declare i64 @llvm.umin.i64(i64, i64)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare void @llvm.x86.sse.sfence()

define void @main(ptr %target, ptr %source, i64 %nbytes) {{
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
  %next_round = add i64 %done, {whole}
  %page_end = add i64 %done, {PAGE}
  %is_last = icmp ult i64 %left, {whole}
  br i1 %is_last, label %tail, label %lines
lines:
  %at = phi i64 [%done, %round], [%next_line, %lines]
  {prefetches("%source", "%at", range(lead, lead + _STEP, LINE) if lead else [])}
  {moves}
  %next_line = add i64 %at, {_STEP}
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

    It is libc's where it cannot be `assembled`.
    """
    source, pointer = _source(copy_streams(), copy_lead()), ctypes.c_void_p
    return assembled(source, None, pointer, pointer, ctypes.c_size_t) or ctypes.memmove
