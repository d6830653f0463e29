"""The block codec, against a decoder and an assembler that follow its docstring."""

import io
import os
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xxhash
import zstandard

from mmstore import UnsupportedError
from mmstore.kernels import codec, zstd
from mmstore.kernels.codec import BLOCK, OVERHEAD, BlockError
from mmstore.layout.dtypes import DTYPES, NARROW

RAW, SAME, PLANES, FLOATS, DENSE, SPARSE, SIGNED = range(7)
STORED, FILL, ZSTD, NIBBLES = range(4)
GUARD = 0x5A
BF16, F32, I64, U8 = (DTYPES[name] for name in ("bfloat16", "float32", "int64", "uint8"))


@pytest.fixture
def standard_zstd(monkeypatch):
    """Do without the zstandard package, as an installation on Python 3.14 does."""
    name = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    monkeypatch.setitem(sys.modules, "compression.zstd", pytest.importorskip(name))
    monkeypatch.setitem(sys.modules, "zstandard", None)
    monkeypatch.setattr(zstd, "_library", zstd._library.__wrapped__)
    monkeypatch.setattr(codec, "_idle", [])


@pytest.fixture(params=["package", "standard"])
def either_zstd(request):
    if request.param == "standard":
        request.getfixturevalue("standard_zstd")


def read_stream(file):
    method, count = file.read(1)[0], int.from_bytes(file.read(3), "little")
    if method == NIBBLES:
        bias, pairs, escapes = file.read(1)[0], read_stream(file), read_stream(file)
        nibbles = np.stack([pairs & 15, pairs >> 4], axis=1).ravel()[:count]
        data = nibbles + np.uint8(bias)
        data[nibbles == 15] = escapes
        return data
    if method == ZSTD:
        data = zstandard.decompress(file.read(int.from_bytes(file.read(4), "little")))
    else:
        data = file.read(count) if method == STORED else file.read(1) * count
    assert len(data) == count
    return np.frombuffer(data, np.uint8)


def oracle(coded, old):
    file = io.BytesIO(coded)
    kind = file.read(1)[0]
    if kind in (SAME, DENSE, SPARSE):
        assert file.read(8) == xxhash.xxh3_64_intdigest(old.tobytes()).to_bytes(8, "big")
    if kind in (RAW, SAME):
        return file.read() + (old.tobytes() if kind == SAME else b"")
    width, picked = file.read(1)[0], slice(None)
    if kind == SPARSE:
        gaps = read_stream(file).astype(int)
        picked = (np.cumsum(gaps + (gaps != 255)) - 1)[gaps != 255]
    words = np.stack([read_stream(file) for _ in range(width)], axis=1).view(f"<u{width}").ravel()
    assert not file.read()
    if kind == FLOATS:
        tops = words.view("<u2")[width // 2 - 1 :: width // 2]
        tops[:] = tops >> 1 | tops << 15
    elif kind != PLANES:
        steps = (words >> 1) ^ -(words & 1)
        words = np.zeros_like(steps) if kind == SIGNED else old.copy().view(steps.dtype)
        words[picked] += steps
    return words.tobytes()


def guarded(size, shift=0):
    """Return an array at some alignment, and a check of the bytes around it."""
    memory = np.full(size + 256, GUARD, np.uint8)
    start = 128 + shift

    def intact():
        return (memory[:start] == GUARD).all() and (memory[start + size :] == GUARD).all()

    return memory[start : start + size], intact


def read_only(array, shift):
    data = np.ascontiguousarray(array).view(np.uint8).ravel()
    return np.frombuffer(bytes(shift) + data.tobytes(), np.uint8)[shift:]


def round_trip(new, old=None, dtype=None, shift=0, quick=False):
    """Return the coded block, once both decoders have given `new` back from it."""
    dtype = new.dtype if dtype is None else dtype
    new, old = read_only(new, shift), None if old is None else read_only(old, shift * 3 % 8)
    room, intact = guarded(len(new) + OVERHEAD, shift)
    coded = read_only(room[: codec.encode(new, old, dtype, room, quick=quick)], shift)
    assert intact()
    assert len(coded) <= len(new) + 1 or codec.is_unchanged(coded)
    assert oracle(coded.tobytes(), old) == new.tobytes()
    out, intact = guarded(len(new), shift * 5 % 8)
    if checksum := codec.base_checksum(coded):
        assert checksum == xxhash.xxh3_64_digest(old.tobytes())
        out[:] = old
    codec.decode(coded, out)
    assert out.tobytes() == new.tobytes() and intact()
    return coded


def weights(count, dtype=BF16, seed=0):
    return np.random.default_rng(seed).normal(0, 0.05, count).astype(dtype)


def nudged(array, share, seed=1):
    """Return `array` with a share of its elements moved by a few units in the last place."""
    rng, words = np.random.default_rng(seed), array.view(f"u{min(array.itemsize, 8)}")
    steps = rng.choice([-2, -1, -1, 1, 1, 3], len(words)) * (rng.random(len(words)) < share)
    return (words + steps.astype(words.dtype)).view(array.dtype)


def some_bytes(rng, size, width):
    count = size // width + 1
    match rng.integers(6):
        case 0:
            words = np.frombuffer(rng.bytes(count * width), f"u{width}")
        case 1:
            words = weights(count, {1: "float8_e4m3fn", 2: BF16}.get(width, f"f{width}"), size)
        case 2:
            words = rng.integers(-20, 20, count).astype(f"i{width}")
        case 3:
            words = (rng.random(count) < 0.03).astype(f"u{width}")
        case 4:
            words = np.resize(np.frombuffer(rng.bytes(37 * width), f"u{width}"), count)
        case _:
            words = np.full(count, rng.integers(256), f"u{width}")
    return words.view(f"u{width}")


@pytest.mark.parametrize("name", [*DTYPES, *NARROW[:1], "bits16", "uint3"])
def test_any_block_comes_back(name):
    dtype, rng = DTYPES[name], np.random.default_rng(list(name.encode()))
    width = min(dtype.itemsize, 8)
    for _ in range(60):
        size = int(2 ** rng.uniform(0, 16))
        size += -size % dtype.itemsize * (rng.random() < 0.8)
        new = some_bytes(rng, size, width)
        olds = [some_bytes(rng, size, width), nudged(new, rng.choice([0, 0.002, 0.1, 0.5, 1]))]
        for old in (None, *(each.view(np.uint8)[:size] for each in olds)):
            round_trip(new.view(np.uint8)[:size], old, dtype, int(rng.integers(8)))


@pytest.mark.parametrize("dtype", [U8, BF16, F32, I64], ids=str)
@pytest.mark.parametrize("share", [None, 0.01, 0.4, 1])
def test_a_full_block_comes_back(either_zstd, dtype, share):
    new = (weights(BLOCK // dtype.itemsize, F32) * 200).astype(np.int64 if dtype == U8 else dtype)
    new = new.astype(dtype)
    round_trip(new, share and nudged(new, share), shift=1)


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float32", "float64"])
def test_nans_and_zeros_keep_their_bits(name):
    old = weights(5000, DTYPES[name])
    old[::50], old[1::50] = np.nan, 0
    new = old.copy()
    words = new.view(f"u{new.itemsize}")
    words[::50] += np.arange(100).astype(words.dtype) % 7  # other payloads
    new[1::50] = -0.0
    assert [round_trip(new, base)[0] for base in (None, old, new)] == [FLOATS, SPARSE, SAME]


@pytest.mark.parametrize("place", [0, 63, 64, 254, 255, 256, 510, 511, 4998, 4999])
def test_one_change_anywhere_is_found(place):
    old = weights(5000)
    new = old.copy()
    new[place] = 7
    assert len(round_trip(new, old)) < 50


@pytest.mark.parametrize(
    ("dtype", "share", "kind", "most"),
    [
        (BF16, None, FLOATS, 0.665),
        (F32, None, FLOATS, 0.833),
        (BF16, 0, SAME, 0.0001),
        (BF16, 0.008, SPARSE, 0.0058),
        (BF16, 0.14, SPARSE, 0.056),
        (BF16, 1, DENSE, 0.125),
        (F32, 1, DENSE, 0.063),
    ],
    ids=str,
)
def test_weights_take_the_smallest_kind(either_zstd, dtype, share, kind, most):
    new = weights(BLOCK // dtype.itemsize, dtype)
    coded = round_trip(new, None if share is None else nudged(new, share))
    assert coded[0] == kind and len(coded) <= most * BLOCK
    assert codec.is_unchanged(coded) == (kind == SAME)


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize("start", [0, 40_000, 90_000])
def test_one_changed_run_costs_only_itself(start, quick):
    old = weights(100_000)
    new = old.copy()
    new[start : start + 10_000] = weights(10_000, seed=9)
    coded = round_trip(new, old, quick=quick)
    assert coded[0] == SPARSE and len(coded) < 20_000


def test_a_quick_block_is_same_sparse_or_raw():
    new = weights(50_000)
    olds = [None, new, nudged(new, 0.1), nudged(new, 0.5), weights(50_000, seed=2)]
    assert [round_trip(new, old, quick=True)[0] for old in olds] == [RAW, SAME, SPARSE, RAW, RAW]


def other_data():
    rng, count = np.random.default_rng(0), 1 << 17
    phrases = [rng.zipf(1.3, rng.integers(2, 9)) % 50_000 for _ in range(300)]
    rows = weights(count).reshape(-1, 512)
    return {
        "tokens": rng.zipf(1.3, count) % 50_000,
        "phrases": np.concatenate([phrases[k] for k in rng.integers(300, size=count // 8)]),
        "labels": np.where(rng.random(count) < 0.5, -100, rng.integers(10, size=count)),
        "positions": np.arange(count),
        "causal mask": np.tri(512, dtype=bool),
        "float mask": np.where(np.tri(256), 0, -np.inf).astype(F32),
        "zeros": np.zeros(count, F32),
        "repeated rows": np.tile(weights(4099, F32), 30),
        "rows twice": np.tile(weights(count // 2), 2),
        "looked-up rows": rows[rng.integers(len(rows), size=len(rows))],
        "unused rows": rows * (rng.random((len(rows), 1)) < 0.1).astype(BF16),
        "pruned": np.where(rng.random(count) < 0.9, 0, weights(count, F32)),
        "dequantized": weights(16, F32)[rng.integers(16, size=count)],
        "upcast": weights(count).astype(F32),
        "int8 weights": rng.normal(0, 20, count).astype(np.int8),
        "text": np.frombuffer(np.__doc__.encode() + codec.__doc__.encode(), np.uint8),
        "noise": np.frombuffer(rng.bytes(count), F32),
    }


@pytest.mark.parametrize(("name", "data"), other_data().items(), ids=list(other_data()))
def test_other_data_is_about_as_small_as_zstd_makes_it(either_zstd, name, data):
    assert len(round_trip(data)) <= 1.05 * len(zstandard.compress(data.tobytes(), 1)) + 16


@pytest.mark.parametrize("count", [100, 3000, 100_000])
@pytest.mark.parametrize("name", ["bfloat16", "float32", "int8", "int32", "int64"])
def test_an_unrelated_base_is_not_needed(name, count):
    new, old = ((weights(count, F32, seed) * 300).astype(DTYPES[name]) for seed in (1, 2))
    assert round_trip(new, old).tobytes() == round_trip(new).tobytes()


def test_a_base_is_not_needed_for_what_is_small_without_it():
    old = np.zeros(50_000, F32)
    old[::1000] = weights(50, F32)
    assert codec.base_checksum(round_trip(np.zeros_like(old), old)) is None
    assert round_trip(weights(8), nudged(weights(8), 0.5))[0] == RAW


def test_threads_give_the_same_bytes_as_one():
    new = weights(100_000)
    olds = [None, new, nudged(new, 0.01), nudged(new, 1)] * 8
    expected = [round_trip(new, old).tobytes() for old in olds[:4]] * 8
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda old: round_trip(new, old).tobytes(), olds)) == expected


@pytest.mark.parametrize("dtype", [U8, BF16], ids=str)
def test_a_block_that_changes_meanwhile_still_decodes(dtype):
    old = weights(1 << 17)
    states = [each.view(np.uint8) for each in (old, nudged(old, 0.01), weights(1 << 17, seed=5))]
    new, stop = np.zeros_like(states[0]), threading.Event()

    def scribble():
        while not stop.is_set():
            for state in (*states, 0):
                new[:] = state

    (thread := threading.Thread(target=scribble)).start()
    try:
        for base in [None, states[0]] * 40:
            room, intact = guarded(len(new) + OVERHEAD)
            codec.decode(room[: codec.encode(new, base, dtype, room)], states[0].copy())
            assert intact()
    finally:
        stop.set()
        thread.join()


def stream(method, count, *parts):
    return struct.pack("<I", count << 8 | method) + b"".join(map(bytes, parts))


def stored(*values):
    return stream(STORED, len(values), values)


def framed(count, frame):
    return stream(ZSTD, count, struct.pack("<I", len(frame)), frame)


def frame_of(size, **options):
    return zstandard.ZstdCompressor(**options).compress(bytes(size))


def lying_frame(stated, *runs):
    """Return a frame that states one size, with blocks of repeated bytes of other sizes."""
    headers = [size << 3 | 2 | (k == len(runs) - 1) for k, size in enumerate(runs)]
    blocks = b"".join(header.to_bytes(3, "little") + b"x" for header in headers)
    return b"\x28\xb5\x2f\xfd\x80\x50" + struct.pack("<I", stated) + blocks


WHOLE, CHANGES = bytes([PLANES, 1]), bytes([SPARSE, *bytes(8), 1])
MALFORMED = {  # as blocks of four bytes
    "empty": b"",
    "unknown kind": b"\x07\x01" + stored(1, 2, 3, 4),
    "raw, short": b"\0abc",
    "raw, long": b"\0abcde",
    "same, short": b"\x01" + bytes(7),
    "same, long": b"\x01" + bytes(9),
    "width 0": bytes([PLANES, 0]),
    "width 3": bytes([PLANES, 3]) + stored(1) * 3,
    "width past the length": bytes([PLANES, 8]) + stored() * 8,
    "floats of one byte": bytes([FLOATS, 1]) + stored(1, 2, 3, 4),
    "short plane": WHOLE + stored(1, 2, 3),
    "long plane": WHOLE + stream(FILL, 2**24 - 1, [0]),
    "missing plane": bytes([PLANES, 2]) + stored(1, 2),
    "bytes after the end": WHOLE + stored(1, 2, 3, 4) + b"\0",
    "unknown method": WHOLE + stream(4, 4, b"abcd"),
    "not a frame": WHOLE + framed(4, b"not a frame at all"),
    "empty frame": WHOLE + framed(4, b""),
    "frame past the end": WHOLE + stream(ZSTD, 4, b"\xff" * 4, frame_of(4)),
    "frame of no stated size": WHOLE + framed(4, frame_of(4, write_content_size=False)),
    "bomb": WHOLE + framed(4, frame_of(1 << 24)),
    "bomb that lies": WHOLE + framed(4, lying_frame(4, *[1 << 17] * 1000)),
    "bomb after the stated size": WHOLE + framed(4, lying_frame(4, 4, 1 << 17)),
    "frame that falls short": WHOLE + framed(4, lying_frame(4, 3)),
    "frame with no end": WHOLE + framed(4, lying_frame(4, 4, 0)[:-4]),
    "frame with a cut checksum": WHOLE + framed(4, frame_of(4, write_checksum=True)[:-1]),
    "huge window": WHOLE + framed(4, lying_frame(4, 4).replace(b"\x80\x50", b"\x80\xa0")),
    "two frames": WHOLE + framed(4, frame_of(4) * 2),
    "bytes after a frame": WHOLE + framed(4, frame_of(4) + b"\x28"),
    "few pairs": WHOLE + stream(NIBBLES, 4, [0], stored(0), stored()),
    "many pairs": WHOLE + stream(NIBBLES, 4, [0], stored(0, 0, 0), stored()),
    "few escapes": WHOLE + stream(NIBBLES, 4, [0], stored(0xFF, 0), stored(1)),
    "many escapes": WHOLE + stream(NIBBLES, 4, [0], stored(0x0F, 0), stored(1, 2)),
    "nested nibbles": WHOLE
    + stream(NIBBLES, 4, [0], stream(NIBBLES, 2, [0], stored(0), stored()), stored()),
    "gap past the end": CHANGES + stored(0, 3) + stored(2, 2),
    "skip past the end": CHANGES + stored(0, 255) + stored(2),
    "few steps": CHANGES + stored(0, 0) + stored(2),
    "many steps": CHANGES + stored(0) + stored(2, 2),
    "unequal planes": bytes([SPARSE, *bytes(8), 2]) + stored(0, 0) + stored(2, 2) + stored(0),
}


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (WHOLE + framed(4, lying_frame(4, 1, 3)), b"xxxx"),
        (WHOLE + framed(4, frame_of(4, write_checksum=True)), bytes(4)),
        (WHOLE + stream(NIBBLES, 4, [250], stored(0xF1, 0x0E), stored(9)), b"\xfb\x09\x08\xfa"),
        (CHANGES + stored(0, 2) + stored(2, 3), b"\x01\0\0\xfe"),
        (CHANGES + stored() + stored(), bytes(4)),
        (bytes([FLOATS, 4]) + stored(1) + stored(2) + stored(1) + stored(0x7F), b"\1\2\x80\xbf"),
        (bytes([SIGNED, 2]) + stored(1, 4) + stream(FILL, 2, [0]), b"\xff\xff\2\0"),
    ],
)
def test_blocks_made_by_the_specification_decode(either_zstd, block, expected):
    codec.decode(np.frombuffer(block, np.uint8), out := np.zeros(4, np.uint8))
    assert out.tobytes() == expected


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_block_is_refused_before_anything_is_written(either_zstd, name):
    out, intact = guarded(4)
    with pytest.raises(BlockError):
        codec.decode(np.frombuffer(MALFORMED[name], np.uint8), out)
    assert (out == GUARD).all() and intact()


@pytest.mark.parametrize("share", [None, 0.01, 0.2, 1])
def test_damage_gives_an_error_or_wrong_bytes_and_nothing_worse(either_zstd, share):
    rng, new = np.random.default_rng(0), weights(3001)
    coded = round_trip(new, share and nudged(new, share))
    for turn in range(1000):
        damaged, (out, intact) = coded.copy(), guarded(new.nbytes)
        if cut := turn % 4 == 0:
            damaged = damaged[: rng.integers(len(coded))]
        else:
            damaged[rng.integers(len(coded) if turn % 2 else 40)] = rng.integers(256)
        try:
            codec.decode(damaged, out)
            assert not cut
        except BlockError:
            assert (out == GUARD).all()
        assert intact()


@pytest.mark.parametrize("size", [1, 255, 256, 65_791, 65_792, 300_000, 3 << 20])
@pytest.mark.parametrize("is_stated", [True, False])
def test_a_frames_headers_are_read_as_zstd_reads_them(size, is_stated):
    frame = frame_of(size, level=1, write_content_size=is_stated, write_checksum=size % 2)
    window = zstandard.get_frame_parameters(frame).window_size
    stated = zstd.parse_frame(memoryview(frame + b"tail"))
    assert stated == (size if is_stated else None, window, len(frame))


def test_a_python_with_no_zstd_says_what_to_install(standard_zstd, monkeypatch):
    monkeypatch.setitem(sys.modules, "compression.zstd", None)
    with pytest.raises(UnsupportedError, match="pip install zstandard"):
        round_trip(weights(5000))


def test_arrays_that_a_kernel_would_overrun_are_refused():
    new, out = np.zeros(1000, np.uint8), np.zeros(1000 + OVERHEAD, np.uint8)
    for arguments in [
        (new, new[1:], U8, out),
        (new, None, U8, out[1:]),
        (new[::2], None, U8, out),
        (new[:0], None, U8, out),
        (new, None, U8, read_only(out, 0)),
    ]:
        with pytest.raises(ValueError, match="the codec"):
            codec.encode(*arguments)
    with pytest.raises(ValueError, match="the codec"):
        codec.decode(out, np.zeros(BLOCK + 1, np.uint8))


def test_unchanged_and_tiny_blocks_need_neither_numba_nor_zstandard():
    program = """
import sys, numpy as np
from mmstore.kernels import codec
data, out = np.ones(1 << 20, np.uint8), np.empty(2 << 20, np.uint8)
for new, old in ((data, data.copy()), (data[:8], None), (data[:8], data[:8] + 1)):
    codec.decode(out[: codec.encode(new, old, np.dtype("f4"), out)], new.copy())
sys.exit(bool({"numba", "zstandard", "mmstore.kernels.cpu"} & set(sys.modules)))
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_bytes_do_not_depend_on_the_processor(tmp_path):
    new = weights(20_001)
    olds = [weights(20_001, seed=3), nudged(new, 0.01), nudged(new, 1)]
    np.save(tmp_path / "arrays.npy", np.stack([new, *olds]).view(np.uint8))
    program = """
import sys, ml_dtypes, numpy as np
from mmstore.kernels import codec
new, *olds = np.load(sys.argv[1])
for old in olds:
    out = np.empty(len(new) + codec.OVERHEAD, np.uint8)
    coded = out[: codec.encode(new, old, np.dtype("bfloat16"), out)]
    codec.decode(coded, old)
    assert (old == new).all()
    sys.stdout.buffer.write(coded)
"""
    command = [sys.executable, "-c", program, tmp_path / "arrays.npy"]
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    assert done.stdout == b"".join(round_trip(new, old).tobytes() for old in olds)
