"""XXH3 of bytes that are in main memory, read in the way that suits the processor.

The xxhash library reads one stream, and prefetches only a few lines. A Zen waits less if it asks
pages ahead, and a Xeon if it reads eight side by side. The hash allows that: each KiB gives a sum
of its own, and only adding up those sums must go in order.
"""

import ctypes
import functools
from collections.abc import Callable

from mmstore.kernels.cpu.assembly import PREFETCH, assembled, prefetches
from mmstore.kernels.cpu.processor import copy_lead, copy_streams
from mmstore.kernels.cpu.program import PAGE

# The constants and the steps are those of the XXH3 specification, for 64 bits and no seed.
_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671fcb79e64eccc0e578825ad07dccff7221"
    "b8084674f743248ee03590e6813a264c3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364eac5ac8334d3ebc3c581a0fffa1363eb"
    "170ddd51b7f0da49d316552629d4689e2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
_PRIME_32, _PRIME_64 = 0x9E3779B1, 0x9E3779B185EBCA87
_START = [0xC2B2AE3D, _PRIME_64, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9]
_START += [0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, _PRIME_32]
_STRIPE, _KIB = 64, 1024
_V = "<8 x i64>"


def _vector(*lanes: int) -> str:
    return "<" + ", ".join(f"i64 {lanes[k % len(lanes)]}" for k in range(8)) + ">"


def _key(offset: int) -> str:
    return _vector(*memoryview(_SECRET[offset : offset + _STRIPE]).cast("Q"))


def _key_for(name: str, at: str) -> str:
    """Return the code that sets `name` to the key of the stripe at the offset `at`."""
    return f"""
  {name}.within = urem i64 {at}, {_KIB}
  {name}.offset = udiv i64 {name}.within, 8
  {name}.at = getelementptr i8, ptr @secret, i64 {name}.offset
  {name} = load {_V}, ptr {name}.at, align 8"""


def _take(name: str, before: str, at: str, key: str) -> str:
    """Return the code that sets `name` to `before` plus what the stripe at `at` gives."""
    pairs = ", ".join(f"i32 {lane ^ 1}" for lane in range(8))
    return f"""
  {name}.at = getelementptr i8, ptr %data, i64 {at}
  {name}.data = load {_V}, ptr {name}.at, align 1
  {name}.keyed = xor {_V} {name}.data, {key}
  {name}.low = and {_V} {name}.keyed, {_vector(0xFFFFFFFF)}
  {name}.high = lshr {_V} {name}.keyed, {_vector(32)}
  {name}.product = mul {_V} {name}.low, {name}.high
  {name}.swapped = shufflevector {_V} {name}.data, {_V} poison, <8 x i32> <{pairs}>
  {name}.gain = add {_V} {name}.product, {name}.swapped
  {name} = add {_V} {before}, {name}.gain"""


def _scramble(name: str, before: str) -> str:
    return f"""
  {name}.high = lshr {_V} {before}, {_vector(47)}
  {name}.mixed = xor {_V} {before}, {name}.high
  {name}.keyed = xor {_V} {name}.mixed, {_key(len(_SECRET) - _STRIPE)}
  {name} = mul {_V} {name}.keyed, {_vector(_PRIME_32)}"""


def _stream(k: int) -> str:
    """Return the code that adds a stripe of the round's page `k` to the sum of its KiB."""
    return f"""
  %at{k} = add i64 %at, {k * PAGE}
  %place{k} = getelementptr {_V}, ptr %first_sum, i64 {k * PAGE // _KIB}
  %old{k} = load {_V}, ptr %place{k}
  {_take(f"%new{k}", f"%old{k}", f"%at{k}", "%key")}
  store {_V} %new{k}, ptr %place{k}"""


def _source(streams: int, lead: int) -> str:
    whole = streams * PAGE
    return f"""
{PREFETCH}
@secret = private constant [{len(_SECRET)} x i8] [{", ".join(f"i8 {b}" for b in _SECRET)}], align 64
declare i64 @llvm.vector.reduce.add.v4i64(<4 x i64>)

define i64 @main(ptr %data, i64 %nbytes) {{
start:
  %sums = alloca [{whole // _KIB} x {_V}]
  store [{whole // _KIB} x {_V}] zeroinitializer, ptr %sums
  %last = sub i64 %nbytes, {_STRIPE}
  br label %round
round:
  %done = phi i64 [0, %start], [%next_round, %join]
  %state = phi {_V} [{_vector(*_START)}, %start], [%joined, %join]
  %next_round = add i64 %done, {whole}
  %is_whole = icmp ult i64 %next_round, %nbytes
  br i1 %is_whole, label %stripes, label %tail
stripes:
  %step = phi i64 [0, %round], [%next_step, %stripes]
  %at = add i64 %done, %step
  %kib = udiv i64 %step, {_KIB}
  %first_sum = getelementptr {_V}, ptr %sums, i64 %kib
  {_key_for("%key", "%step")}
  {"".join(map(_stream, range(streams)))}
  {prefetches("%data", "%at", [lead] if lead else [])}
  %next_step = add i64 %step, {_STRIPE}
  %has_stripes = icmp ult i64 %next_step, {PAGE}
  br i1 %has_stripes, label %stripes, label %join
join:
  %index = phi i64 [0, %stripes], [%next_index, %join]
  %joining = phi {_V} [%state, %stripes], [%joined, %join]
  %place = getelementptr {_V}, ptr %sums, i64 %index
  %sum = load {_V}, ptr %place
  store {_V} zeroinitializer, ptr %place
  %added = add {_V} %joining, %sum
  {_scramble("%joined", "%added")}
  %next_index = add i64 %index, 1
  %has_sums = icmp ult i64 %next_index, {whole // _KIB}
  br i1 %has_sums, label %join, label %round
tail:
  %rest = phi i64 [%done, %round], [%next_rest, %stripe]
  %ending = phi {_V} [%state, %round], [%ended, %stripe]
  %has_rest = icmp ult i64 %rest, %last
  br i1 %has_rest, label %stripe, label %merge
stripe:
  {_key_for("%rest_key", "%rest")}
  {_take("%taken", "%ending", "%rest", "%rest_key")}
  {_scramble("%scrambled", "%taken")}
  %next_rest = add i64 %rest, {_STRIPE}
  %within = urem i64 %next_rest, {_KIB}
  %ends_kib = icmp eq i64 %within, 0
  %ended = select i1 %ends_kib, {_V} %scrambled, {_V} %taken
  br label %tail
merge:
  {_take("%all", "%ending", "%last", _key(len(_SECRET) - _STRIPE - 7))}
  %keyed = xor {_V} %all, {_key(11)}
  %wide = zext {_V} %keyed to <8 x i128>
  %even = shufflevector <8 x i128> %wide, <8 x i128> poison, <4 x i32> <i32 0, i32 2, i32 4, i32 6>
  %odd = shufflevector <8 x i128> %wide, <8 x i128> poison, <4 x i32> <i32 1, i32 3, i32 5, i32 7>
  %products = mul <4 x i128> %even, %odd
  %uppers = lshr <4 x i128> %products, <i128 64, i128 64, i128 64, i128 64>
  %folded = xor <4 x i128> %products, %uppers
  %narrow = trunc <4 x i128> %folded to <4 x i64>
  %total = call i64 @llvm.vector.reduce.add.v4i64(<4 x i64> %narrow)
  %length = mul i64 %nbytes, {_PRIME_64}
  %merged = add i64 %total, %length
  %top = lshr i64 %merged, 37
  %mixed = xor i64 %merged, %top
  %spread = mul i64 %mixed, {0x165667919E3779F9}
  %half = lshr i64 %spread, 32
  %hash = xor i64 %spread, %half
  ret i64 %hash
}}
"""


@functools.cache
def streamed_hash() -> Callable[[int, int], int] | None:
    """Return `hash(address, nbytes)` for more than 240 bytes, if it can be `assembled`."""
    source = _source(copy_streams(), copy_lead())
    return assembled(source, ctypes.c_uint64, ctypes.c_void_p, ctypes.c_size_t)
