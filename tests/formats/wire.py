"""Protobuf messages and TensorFlow bundles put together by hand, sharing no code with mmstore."""

import json
import random
import struct
from pathlib import Path

import google_crc32c
import numpy as np

DATA = Path(__file__).parents[1] / "data"
CODES = {"float32": 1, "float64": 2, "uint8": 4, "int16": 5, "complex64": 8, "bfloat16": 14}
_SAFETENSORS = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_KINDS = {"F": "float", "I": "int", "U": "uint", "C": "complex"}


def expected_tensors(path):
    """Return the dtype name, shape and bytes of each tensor in a safetensors file."""
    found, data = {}, path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    for name, entry in header.items():
        code = entry["dtype"]
        dtype = "bool" if code == "BOOL" else _SAFETENSORS.get(code) or _KINDS[code[0]] + code[1:]
        found[name] = (dtype, tuple(entry["shape"]), data[start:][slice(*entry["data_offsets"])])
    return found


def exactly(array):
    array = np.asarray(array)
    return array.dtype.name, array.shape, array.tobytes()


def number(value):
    value %= 2**64
    groups = [value >> shift & 127 for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([group | 128 for group in groups[:-1]] + groups[-1:])


def message(*fields):
    """Encode (number, value) pairs: an int as a varint, and text or bytes with a length."""
    out = b""
    for tag, value in fields:
        if isinstance(value, int):
            out += number(tag << 3) + number(value)
        else:
            value = value.encode() if isinstance(value, str) else value
            out += number(tag << 3 | 2) + number(len(value)) + value
    return out


def mutants(data, count, seed):
    """Yield `data` with a few bytes changed, dropped, added or repeated."""
    rng = random.Random(seed)
    for _ in range(count):
        changed = bytearray(data)
        for _ in range(rng.choice([1, 1, 2, 4])):
            at, how = rng.randrange(len(changed) + 1), rng.randrange(8)
            if how < 5:
                changed[at : at + 1] = [rng.choice([0, 1, 2, 7, 127, 128, 255, rng.randrange(256)])]
            elif how == 5:
                del changed[at : at + rng.randrange(1, 9)]
            elif how == 6:
                changed[at : at + 1] = number(rng.choice([2**31, 2**40, 2**62, 2**63, -1]))
            else:
                changed[at:at] = changed[max(0, at - rng.randrange(1, 30)) : at]
        yield bytes(changed)


def crc(data):
    value = google_crc32c.value(bytes(data))
    return ((value >> 15 | value << 17) + 0xA282EAD8) % 2**32


def snappy(data):
    """Compress by looking back for each four bytes, in all three forms of copy by turns."""
    out, literal, at, turn = number(len(data)), b"", 0, 0

    def flush():
        if len(literal) > 60:
            return b"\xf4" + struct.pack("<H", len(literal) - 1) + literal
        return bytes([len(literal) - 1 << 2]) + literal if literal else b""

    while at < len(data):
        start = data.rfind(data[at : at + 4], max(0, at - 2047), at + 3)
        if start < 0 or at + 4 > len(data):
            literal, at = literal + data[at : at + 1], at + 1
            continue
        size = 4
        while size < 11 and data[start + size] in data[at + size : at + size + 1]:
            size += 1
        back, turn = at - start, turn + 1
        forms = [
            bytes([1 | size - 4 << 2 | back >> 8 << 5, back & 255]),
            struct.pack("<BH", 2 | size - 1 << 2, back),
            struct.pack("<BI", 3 | size - 1 << 2, back),
        ]
        out, literal, at = out + flush() + forms[turn % 3], b"", at + size
    return out + flush()


def block(rows):
    body = b"".join(b"\0" + number(len(k)) + number(len(v)) + k + v for k, v in rows)
    return body + struct.pack("<II", 0, 1)


def table(data_block, compression=0):
    """Return a table of one data block, whatever that holds, with right checksums."""
    out = b""

    def add(body, kind=0):
        nonlocal out
        handle, body = number(len(out)) + number(len(body)), body + bytes([kind])
        out += body + struct.pack("<I", crc(body))
        return handle

    handle = add(data_block, compression)
    footer = add(block([])) + add(block([(b"\xff", handle)]))
    return out + footer.ljust(40, b"\0") + struct.pack("<Q", 0xDB4775248B80FB57)


def entry(code, shape, *more):
    return message((1, code), (2, message(*[(2, message((1, n))) for n in shape])), *more)


class Bundle:
    """Rows for an index, and the one data file that they point into."""

    def __init__(self, order="<"):
        self.order, self.data = order, b""
        self.rows = {b"": message((1, 1), *[(2, 1)] * (order == ">"), (3, message((1, 1))))}

    def raw(self, key, code, shape, payload, summed=None):
        place = entry(code, shape, (4, len(self.data)), (5, len(payload)))
        self.rows[key] = place + b"\x35" + struct.pack("<I", crc(summed or payload))
        self.data += payload
        return self

    def add(self, key, array):
        if array.dtype == object:
            strings = list(array.flat)
            lengths = struct.pack(f"{self.order}{len(strings)}I", *map(len, strings))
            rest = struct.pack(f"{self.order}I", crc(lengths)) + b"".join(strings)
            payload = b"".join(number(len(string)) for string in strings) + rest
            return self.raw(key, 7, array.shape, payload, lengths + rest)
        bits = array.view(np.uint16) if array.dtype.name == "bfloat16" else array
        payload = bits.astype(bits.dtype.newbyteorder(self.order)).tobytes()
        return self.raw(key, CODES[array.dtype.name], array.shape, payload)

    def sliced(self, key, array, boxes):
        """Add `array` as boxes of (start, length) pairs, all below 64."""
        for box in boxes:
            numbers = bytes(128 + n for extent in box for n in extent)
            part = array[tuple(slice(start, start + length) for start, length in box)]
            self.add(b"\0" + key + b"\0\1\1" + bytes([len(box)]) + numbers, part)
        slices = [(7, message(*[(1, message((1, a), (2, n))) for a, n in box])) for box in boxes]
        self.rows[key] = entry(CODES.get(array.dtype.name, 7), array.shape, *slices)
        return self

    def block(self):
        return block(sorted(self.rows.items()))

    def write(self, prefix, compress=False):
        index = table(snappy(self.block()), 1) if compress else table(self.block())
        Path(f"{prefix}.index").write_bytes(index)
        Path(f"{prefix}.data-00000-of-00001").write_bytes(self.data)
        return prefix
