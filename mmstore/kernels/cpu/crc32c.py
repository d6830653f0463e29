"""CRC-32C, the checksum of TensorFlow's files, by the processor's instruction or else by tables.

The kernel is LLVM IR that llvmlite compiles in each process. That takes less time than importing
Numba would, even with the code in its cache.

A CRC's register is linear in its old value and in the data. So three stretches can be summed side
by side, which hides the instruction's latency, and joined by moving each past the zeros that stand
for those after it.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mmstore.kernels.cpu.compiler import COMPILING, immortal
from mmstore.layout.dtypes import Array

Extend: TypeAlias = Callable[[int, bytes | Array], int]

_POLYNOMIAL = 0x82F63B78  # Castagnoli's, with its lowest power in the highest bit
_STRETCHES = (4096, 256)  # bytes; the short one leaves less for a single stream to finish
_BYTE_TABLES = 8  # one for each byte of a word; four for each stretch follow them


class Instruction(NamedTuple):
    """An instruction that adds 8 bytes to a register, as LLVM names it."""

    features: tuple[str, ...]
    name: str
    register_bits: int


_INSTRUCTIONS = {
    "x86_64": Instruction(("sse4.2", "crc32"), "llvm.x86.sse42.crc32.64.64", 64),
    **dict.fromkeys(["aarch64", "arm64"], Instruction(("crc",), "llvm.aarch64.crc32cx", 32)),
}


def extend(crc: int, data: bytes | Array) -> int:
    """Return the CRC of what gave `crc`, followed by `data`, which must be contiguous.

    >>> hex(extend(extend(0, b"1234"), b"56789"))
    '0xe3069283'
    """
    return _fastest()(crc, data)


@functools.cache
def _fastest() -> Extend:
    return compile_extend(host_instruction())


def host_instruction() -> Instruction | None:
    """Return this processor's instruction, if it has one."""
    with COMPILING:
        from llvmlite import binding

        found = _INSTRUCTIONS.get(binding.get_process_triple().partition("-")[0])
        with contextlib.suppress(RuntimeError):  # LLVM cannot ask every system
            if found and binding.get_host_cpu_features().get(found.features[0]):
                return found
    return None


def compile_extend(instruction: Instruction | None) -> Extend:
    """Return `extend` as it is with `instruction`, or with tables alone."""
    with COMPILING:
        from llvmlite import binding

        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        features = ",".join(f"+{name}" for name in instruction.features) if instruction else ""
        target = binding.Target.from_triple(binding.get_process_triple())
        machine = target.create_target_machine(features=features, jit=True)
        # In a context of its own, since another thread may be compiling in Numba's.
        context = immortal(binding.create_context())
        module = binding.parse_assembly(_source(instruction), context)
        engine = immortal(binding.create_mcjit_compiler(module, machine))
        engine.finalize_object()
        start = engine.get_function_address("extend")
    register, pointer = ctypes.c_uint32, ctypes.c_void_p
    kernel = ctypes.CFUNCTYPE(register, register, pointer, ctypes.c_int64, pointer)(start)
    tables = immortal(_tables()).ctypes.data

    def run(crc: int, data: bytes | Array) -> int:
        if isinstance(data, bytes):
            return int(kernel(crc, data, len(data), tables))
        if not data.flags.c_contiguous:
            raise ValueError(f"a CRC needs contiguous bytes, but the strides are {data.strides}")
        return int(kernel(crc, data.ctypes.data, data.nbytes, tables))

    return run


def _tables() -> Array:
    """Return rows of what each value of one byte of a register becomes, some zero bytes later."""
    values = np.arange(256, dtype=np.uint32)
    first = values
    for _ in range(8):
        first = first >> 1 ^ (first & 1) * np.uint32(_POLYNOMIAL)
    rows = [first]
    while len(rows) < _BYTE_TABLES:
        rows.append(rows[-1] >> 8 ^ first[rows[-1] & 255])
    # Four rows move a whole register. Applied to themselves, they move it twice as far.
    moves = {4: np.stack(rows[3::-1])}
    while (far := max(moves)) < max(_STRETCHES):
        move = moves[far]
        moves[2 * far] = np.bitwise_xor.reduce([move[k][move >> 8 * k & 255] for k in range(4)])
    return np.concatenate([rows[::-1], *(moves[stretch] for stretch in _STRETCHES)])


def _source(instruction: Instruction | None) -> str:
    """Return the IR of `uint32 extend(uint32 crc, bytes, int64 count, tables)`."""
    from llvmlite import ir

    i8, i32, i64 = map(ir.IntType, (8, 32, 64))
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(i32, [i32, i64, i64, i64]), "extend")
    crc, at, count, tables = function.args
    b = ir.IRBuilder(function.append_basic_block())
    end = b.add(at, count)
    if instruction:
        wide = ir.IntType(instruction.register_bits)
        hardware = ir.Function(module, ir.FunctionType(wide, [wide, i64]), instruction.name)

    def load(kind: Any, address: Any, offset: int = 0) -> Any:
        return b.load(b.inttoptr(b.add(address, i64(offset)), kind.as_pointer()), align=1)

    def look_up(value: Any, row: int, nbytes: int) -> Any:
        """Sum what a row each, from `row` on, gives for the lowest bytes of `value`."""
        places = [b.and_(b.lshr(b.zext(value, i64), i64(8 * k)), i64(255)) for k in range(nbytes)]
        entries = [b.add(tables, b.shl(place, i64(2))) for place in places]
        found = [load(i32, entry, 1024 * k) for k, entry in enumerate(entries, row)]
        return functools.reduce(b.xor, found)

    def add_word(crc: Any, word: Any) -> Any:
        if instruction:
            return b.trunc(b.call(hardware, [b.zext(crc, wide), word]), i32)
        return look_up(b.xor(b.zext(crc, i64), word), 0, 8)

    @contextlib.contextmanager
    def loop(state: list[Any], step: int, stop: Any) -> Iterator[None]:
        """Repeat while `step` bytes fit between the address `state[0]` and `stop`.

        The block changes the rest of `state`, which ends up with the values after the loop.
        """
        before, (head, body, after) = b.block, [function.append_basic_block() for _ in range(3)]
        b.branch(head)
        b.position_at_end(head)
        current = [b.phi(value.type) for value in state]
        for phi, value in zip(current, state, strict=True):
            phi.add_incoming(value, before)
        following = b.add(current[0], i64(step))
        b.cbranch(b.icmp_unsigned("<=", following, stop), body, after)
        b.position_at_end(body)
        state[:] = current
        yield
        for phi, value in zip(current, [following, *state[1:]], strict=True):
            phi.add_incoming(value, b.block)
        b.branch(head)
        b.position_at_end(after)
        state[:] = current

    state = [at, b.not_(crc)]
    for number, stretch in enumerate(_STRETCHES):
        with loop(state, 3 * stretch, end):
            lanes = [*state, i32(0), i32(0)]
            with loop(lanes, 32, b.add(state[0], i64(stretch))):
                for offset in range(0, 32, 8):
                    words = [load(i64, lanes[0], k * stretch + offset) for k in range(3)]
                    lanes[1:] = map(add_word, lanes[1:], words)
            state[1] = lanes[1]
            for lane in lanes[2:]:
                state[1] = b.xor(look_up(state[1], _BYTE_TABLES + 4 * number, 4), lane)
    with loop(state, 8, end):
        state[1] = add_word(state[1], load(i64, state[0]))
    with loop(state, 1, end):
        mixed = b.xor(state[1], b.zext(load(i8, state[0]), i32))
        state[1] = b.xor(look_up(mixed, _BYTE_TABLES - 1, 1), b.lshr(mixed, i32(8)))
    b.ret(b.not_(state[1]))
    return str(module)
