"""Words, atomics and C calls for compiled code, as Numba intrinsics.

Addresses are int64. Arguments annotated `int` or `str` must be constants where they are compiled.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from llvmlite import binding, ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from mmstore.kernels.cpu.program import LINE
from mmstore.system.c_threads import C_THREADS, ambiguous_symbols

Builder: TypeAlias = Any
Value: TypeAlias = Any
_Function = TypeVar("_Function")

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
F32, F64 = ir.FloatType(), ir.DoubleType()
IS_X86 = binding.get_process_triple().startswith("x86_64")

# At import, since code that comes from the disk cache is linked without being emitted again.
for _name, _address in ambiguous_symbols().items():
    binding.add_symbol(_name, _address)


def inlined(function: _Function) -> _Function:
    """Compile `function` for compiled code to call, without the wrappers that Python would need."""
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    compiled: _Function = njit(forceinline=True, **options)(function)
    return compiled


def operation(emit: Callable[..., Value]) -> Any:
    """Turn a function that emits IR into one that compiled code calls, less its first argument."""
    signature = inspect.signature(emit)
    constant = [p.annotation in (int, str) for p in signature.parameters.values()][1:]
    result = types.void if signature.return_annotation is None else types.int64

    @functools.wraps(emit)
    def declare(_: Any, *kinds: Any) -> Any:
        if not all(isinstance(k, types.Literal) for k, c in zip(kinds, constant, strict=True) if c):
            return None

        def lower(context: Any, b: Builder, _: Any, values: list[Value]) -> Value:
            triples = zip(kinds, constant, values, strict=True)
            value = emit(b, *(kind.literal_value if c else v for kind, c, v in triples))
            return context.get_dummy_value() if value is None else value

        return result(*kinds), lower

    return intrinsic(prefer_literal=True)(declare)


@intrinsic  # type: ignore[untyped-decorator]
def address(_: Any, array: Any) -> Any:
    """Return the address of an array's first element."""

    def lower(context: Any, b: Builder, _: Any, values: list[Value]) -> Value:
        return b.ptrtoint(context.make_array(array)(context, b, values[0]).data, I64)

    return types.int64(array), lower


def word(b: Builder, table: Value, index: Value) -> Value:
    """Emit a pointer to one word of an int64 table."""
    return b.gep(b.inttoptr(table, I64.as_pointer()), [index])


@operation
def entry(b: Builder, table: Value, index: Value) -> Value:
    """Return one word of an int64 table."""
    return b.load(word(b, table, index))


@operation
def set_entry(b: Builder, table: Value, index: Value, value: Value) -> None:
    """Change one word of an int64 table."""
    b.store(value, word(b, table, index))


@operation
def observe(b: Builder, table: Value, index: Value) -> Value:
    """Return a word that other threads change, and see all that they wrote before it."""
    return b.load_atomic(word(b, table, index), "acquire", 8)


@operation
def publish(b: Builder, table: Value, index: Value, value: Value) -> None:
    """Change a word that other threads observe."""
    b.store_atomic(value, word(b, table, index), "release", 8)


@operation
def replace(b: Builder, table: Value, index: Value, old: Value, new: Value) -> Value:
    """Change a word to `new` if it is `old`, atomically. Return what it was."""
    return b.extract_value(b.cmpxchg(word(b, table, index), old, new, "acq_rel", "acquire"), 0)


@operation
def increment(b: Builder, table: Value, index: Value) -> Value:
    """Add one to a word, atomically. Return what it was."""
    return b.atomic_rmw("add", word(b, table, index), I64(1), "monotonic")


@operation
def fence(b: Builder) -> None:
    """Make streamed stores visible to other threads."""
    b.fence("seq_cst")


@operation
def pause(b: Builder) -> None:
    """Leave the core to its other hardware thread for a moment, on x86."""
    if IS_X86:
        _call(b, "llvm.x86.sse2.pause", [], ir.VoidType())


@operation
def save_float_mode(b: Builder, address: Value) -> None:
    """Write how this thread rounds, and whether it flushes denormals, in at most 32 bytes."""
    # A `fenv_t` on ARM has 8 bytes, or Apple's 16.
    # On x86, libc's calls also cover the unused x87 unit, which adds 0.1 microseconds to a job.
    name = "llvm.x86.sse.stmxcsr" if IS_X86 else "fegetenv"
    _call(b, name, [b.inttoptr(address, I8.as_pointer())], ir.VoidType())


@operation
def adopt_float_mode(b: Builder, address: Value) -> None:
    """Give this thread the mode that `save_float_mode` wrote."""
    name = "llvm.x86.sse.ldmxcsr" if IS_X86 else "fesetenv"
    _call(b, name, [b.inttoptr(address, I8.as_pointer())], ir.VoidType())


@operation
def prefetch(b: Builder, address: Value) -> None:
    """Start loading a cache line. This is a hint, which never faults whatever the address."""
    emit_prefetch(b, address)


@operation
def prefetch_near(b: Builder, address: Value) -> None:
    """Like `prefetch`, but into the first-level cache, and not only the second."""
    emit_prefetch(b, address, locality=3)


@operation
def reserve(b: Builder, nbytes: Value) -> Value:
    """Return the address of whole cache lines on the stack, until the caller returns."""
    buffer = b.alloca(I8, nbytes)
    buffer.align = LINE
    return b.ptrtoint(buffer, I64)


@operation
def copy_bytes(b: Builder, source: Value, target: Value, count: Value) -> None:
    """Copy any number of bytes, through the cache."""
    pointers = [b.inttoptr(address, I8.as_pointer()) for address in (target, source)]
    cgutils.raw_memcpy(b, *pointers, count, 1)


@operation
def clock(b: Builder) -> Value:
    """Return monotonic nanoseconds."""
    moment = cgutils.alloca_once(b, I64, 2)
    if C_THREADS.is_win32:
        # The frequency is no constant, since the disk cache may outlast the boot that set it.
        second = b.gep(moment, [I64(1)])
        _call(b, "QueryPerformanceCounter", [moment], I32)
        _call(b, "QueryPerformanceFrequency", [second], I32)
        ticks, rate = b.load(moment), b.load(second)
        # In two parts, since the product would overflow a quarter of an hour after the boot.
        fraction = b.udiv(b.mul(b.urem(ticks, rate), I64(10**9)), rate)
        return b.add(b.mul(b.udiv(ticks, rate), I64(10**9)), fraction)
    _call(b, "clock_gettime", [I32(C_THREADS.monotonic_clock), moment], I32)
    return b.add(b.mul(b.load(moment), I64(10**9)), b.load(b.gep(moment, [I64(1)])))


@operation
def call(b: Builder, name: str, arguments: Value) -> Value:
    """Call a function of libc or CPython with a tuple of words. Use only a pointer's result."""
    return _call(b, name, cgutils.unpack_tuple(b, arguments, len(arguments.type)), I64)


@operation
def call_at(b: Builder, function: Value, arguments: Value) -> None:
    """Call the C function at an address with a tuple of words."""
    words = cgutils.unpack_tuple(b, arguments)
    kind = ir.FunctionType(ir.VoidType(), [I64] * len(words))
    b.call(b.inttoptr(function, kind.as_pointer()), words)


def emit_prefetch(b: Builder, address: Value, locality: int = 2) -> None:
    """Emit a `prefetch` as part of another operation."""
    for_reading, as_data = I32(0), I32(1)
    arguments = [b.inttoptr(address, I8.as_pointer()), for_reading, I32(locality), as_data]
    _call(b, "llvm.prefetch.p0", arguments, ir.VoidType())


def _call(b: Builder, name: str, arguments: list[Value], result: Any) -> Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), arguments)
