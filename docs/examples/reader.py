"""Read mmstore's files without mmstore, as docs/format.md specifies them.

`read_tensors` takes the bytes of a native file, and `read_sharded` a sharded checkpoint's path.
"""

import io
import json
import re
import struct

import ml_dtypes  # noqa: F401 (teaches NumPy the names of bfloat16 and the 8-bit floats)
import numpy as np
import zstandard
from xxhash import xxh3_64_digest as checksum


def read_manifest(data, offset, length, generation):
    records = []
    while True:
        magic, size, expected = struct.unpack_from("<8sQ8s", data, offset)
        body = data[offset + 24 : offset + length]
        assert (magic, size, expected) == (b"mms-rec\n", len(body), checksum(body))
        records.append(json.loads(body))
        assert records[-1]["generation"] == generation
        if not records[-1].get("parent"):
            break
        offset, length, generation = records[-1]["parent"]
    tables = {"tensors": {}, "extents": {}, "checksums": {}, "snapshots": {}, "coded": {}}
    for record in reversed(records):
        for field, table in tables.items():
            for key, value in record.get(field, {}).items():
                if field == "checksums" and isinstance(value, list):
                    value = table[key][: 16 * value[0]] + value[1]
                table[key] = value
                if value is None:
                    del table[key]
    return tables, records[-1]["block"]


def element_offsets(entry):
    shape, blocks = entry["shape"], entry.get("blocks", [])
    strides = entry.get("strides") or [int(np.prod(shape[a + 1 :])) for a in range(len(shape))]
    index, offsets, step = list(np.indices(shape, sparse=True)), np.zeros(shape, int), 1
    for axis, size in reversed(blocks):
        offsets = offsets + index[axis] % size * step
        index[axis], step = index[axis] // size, step * size
    offsets = offsets + sum(i * stride for i, stride in zip(index, strides, strict=True))
    return offsets - offsets.min(initial=0)


def dtype_of(name):
    try:
        return np.dtype(name)
    except TypeError:
        assert re.fullmatch(r"u?int[1-7]|bits(1x8|2x4|4x2|8|16)|float4_e2m1fn_x2", name)
        return np.dtype("uint16" if name == "bits16" else "uint8")


def read_stream(block):
    method, count = block.read(1)[0], int.from_bytes(block.read(3), "little")
    if method == 0:
        data = block.read(count)
    elif method == 1:
        data = block.read(1) * count
    elif method == 2:
        frame = block.read(int.from_bytes(block.read(4), "little"))
        assert zstandard.frame_content_size(frame) == count
        data = zstandard.decompress(frame)
    else:
        assert method == 3
        bias, pairs, escapes = block.read(1)[0], read_stream(block), read_stream(block)
        nibbles = np.stack([pairs & 15, pairs >> 4], axis=1).ravel()[:count]
        data = nibbles + np.uint8(bias)
        data[nibbles == 15] = escapes
    assert len(data) == count
    return np.frombuffer(data, np.uint8)


def decode_block(stored, old):
    """`old` is the base's block. Where none is needed, any bytes of the right length will do."""
    kind, block = stored[0], io.BytesIO(stored[1:])
    assert kind <= 6 and (kind not in (1, 4, 5) or block.read(8) == checksum(old))
    if kind < 2:
        return old if kind else block.read()
    width, picked = block.read(1)[0], slice(None)
    if kind == 5:
        gaps = read_stream(block).astype(int)
        picked = np.cumsum(gaps + (gaps < 255))[gaps < 255] - 1
    planes = np.stack([read_stream(block) for _ in range(width)], axis=1)
    words = planes.view(f"<u{width}").ravel()
    if kind == 3:
        tops = words.view("<u2")[width // 2 - 1 :: width // 2]
        tops[:] = tops >> 1 | tops << 15
    if kind < 4:
        return words.tobytes()
    elements = np.frombuffer(bytes(len(old)) if kind == 6 else old, words.dtype).copy()
    elements[picked] += (words >> 1) ^ -(words & 1)
    return elements.tobytes()


def decode_extent(blocks, coding, entries, base):
    old = np.zeros(coding["length"], np.uint8)
    if "tensor" in coding:
        entry = entries[coding["tensor"]]
        values, dtype = base[coding.get("source", coding["tensor"])], dtype_of(entry["dtype"])
        values = values if values.dtype == dtype else values.astype("float32").astype(dtype)
        old.view(dtype)[element_offsets(entry)] = values
    olds = [old[at : at + 2**20].tobytes() for at in range(0, len(old), 2**20)]
    decoded = [decode_block(*pair) for pair in zip(blocks, olds, strict=True)]
    assert list(map(len, decoded)) == list(map(len, olds))
    return b"".join(decoded)


def read_tensors(data, snapshot=None, base=None):
    """Return the arrays of a closed file, by name. For a delta, `base` has those of its base.

    A tensor of a type that only torch has comes as unsigned integers that hold its bits.
    """
    slots = [data[at : at + 64] for at in (0, 4096)]
    roots = [struct.unpack("<8s4I4Q", s[:56]) for s in slots if checksum(s[:56]) == s[56:]]
    magic, version, features, _, _, generation, offset, length, end = max(roots, key=lambda r: r[5])
    assert (magic, version) == (b"\x89MMS\r\n\x1a\n", 1) and features in (0, 4) and end <= len(data)
    tables, block = read_manifest(data, offset, length, generation)
    if snapshot is not None:
        tables, block = read_manifest(data, *tables["snapshots"][snapshot])
    tensors = {}
    for name, entry in tables["tensors"].items():
        start, size, _ = tables["extents"][key := str(entry["extent"])]
        extent, coding = data[start : start + size], tables["coded"].get(key)
        sizes = coding.get("sizes", []) if coding else [block] * -(-size // block)
        blocks = list(map(io.BytesIO(extent).read, sizes))
        found = "".join(checksum(each).hex() for each in blocks)
        assert tables["checksums"].get(key, found) == found
        if coding:
            extent = decode_extent(blocks, coding, tables["tensors"], base)
        dtype, first = dtype_of(entry["dtype"]), entry.get("offset", 0)
        flat = np.frombuffer(extent, dtype, (len(extent) - first) // dtype.itemsize, first)
        tensors[name] = np.asarray(flat[element_offsets(entry)])
    return tensors


def read_sharded(directory):
    data = (directory / "index.mmsi").read_bytes()
    assert data[:16] == b"\x89MMI\r\n\x1a\n" + checksum(data[16:])
    assert struct.unpack("<I", data[16:20])[0] in (1, 2)
    index, files = json.loads(data[20:]), []
    for rank, (token, _, *more) in enumerate(index["files"]):
        base = more and more[1] and read_tensors((directory.parent / more[1]).read_bytes())
        data = (directory / f"rank-{rank:05}-{token}.mms").read_bytes()
        files.append(read_tensors(data, base=base))
    tensors = {}
    for name, entry in index["tensors"].items():
        tensors[name] = np.empty(entry["shape"], dtype_of(entry["dtype"]))
        for rank, start, shape in index["tilings"][entry["tiling"]]:
            part = files[rank][f"{entry.get('source', name)}@{','.join(map(str, start))}"]
            region = tuple(slice(at, at + n) for at, n in zip(start, shape, strict=True))
            tensors[name][region] = part
    return tensors
