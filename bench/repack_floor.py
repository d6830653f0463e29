"""A repack's floor: its reads and its writes in the order of memory, with no layout and no cast."""

import ctypes
import functools
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
from llvmlite import binding as llvm

LINE, STREAMS = 64, 8
_LEAD = 32 * LINE
_VECTOR = f"<{LINE // 8} x i64>"


def ways(
    source: np.ndarray, target: np.ndarray, pool: ThreadPoolExecutor, threads: int
) -> list[Callable[[], object]]:
    """Return calls that read all of `source` and write all of `target`, but for the last 1%.

    The buffers are flat bytes, and `target` starts on a cache line. There are none but on x86-64.
    """
    ratio = Fraction(source.size, target.size).limit_denominator(64)
    reads, writes = ratio.numerator, ratio.denominator

    def run(kernel: Callable[..., None], streams: int) -> None:
        steps = min(source.size // reads, target.size // writes) // (LINE * threads * streams)
        part = steps * streams * LINE
        jobs = [
            (target.ctypes.data + k * part * writes, source.ctypes.data + k * part * reads, steps)
            for k in range(threads)
        ]
        others = [pool.submit(kernel, *job) for job in jobs[1:]]
        kernel(*jobs[0])
        for other in others:
            other.result()

    kernels = {streams: _kernel(reads, writes, streams) for streams in (1, 2, STREAMS)}
    return [functools.partial(run, kernel, n) for n, kernel in kernels.items() if kernel]


@functools.cache
def _kernel(reads: int, writes: int, streams: int) -> Callable[..., None] | None:
    """Return a loop that in each step reads and writes so many lines, in each of `streams`."""
    body = []
    for s in range(streams):
        body.append(f"""
  %skipped{s} = mul i64 %steps, {s}
  %step{s} = add i64 %skipped{s}, %step
  %read{s} = getelementptr [{reads * LINE} x i8], ptr %source, i64 %step{s}
  %write{s} = getelementptr [{writes * LINE} x i8], ptr %target, i64 %step{s}
  %sum{s}.0 = or {_VECTOR} zeroinitializer, zeroinitializer""")
        body += [
            f"""
  %ahead{s}.{k} = getelementptr i8, ptr %read{s}, i64 {k * LINE + _LEAD}
  call void @llvm.prefetch.p0(ptr %ahead{s}.{k}, i32 0, i32 2, i32 1)
  %from{s}.{k} = getelementptr i8, ptr %read{s}, i64 {k * LINE}
  %line{s}.{k} = load {_VECTOR}, ptr %from{s}.{k}, align 1
  %sum{s}.{k + 1} = or {_VECTOR} %sum{s}.{k}, %line{s}.{k}"""
            for k in range(reads)
        ]
        body += [
            f"""
  %to{s}.{k} = getelementptr i8, ptr %write{s}, i64 {k * LINE}
  store {_VECTOR} %sum{s}.{reads}, ptr %to{s}.{k}, align {LINE}, !nontemporal !{{i32 1}}"""
            for k in range(writes)
        ]
    source = f"""
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
declare void @llvm.x86.sse.sfence()

define void @main(ptr %target, ptr %source, i64 %steps) {{
start:
  br label %loop
loop:
  %step = phi i64 [0, %start], [%next, %loop]
  {"".join(body)}
  %next = add i64 %step, 1
  %has_more = icmp ult i64 %next, %steps
  br i1 %has_more, label %loop, label %end
end:
  call void @llvm.x86.sse.sfence()
  ret void
}}
"""
    return _assembled(source) if platform.machine() == "x86_64" else None


def _assembled(source: str) -> Callable[..., None]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(features=features)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source), machine)
    engine.finalize_object()
    entry = engine.get_function_address("main")
    engine.detach()  # never freed, since its code must outlive every caller
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(entry)
