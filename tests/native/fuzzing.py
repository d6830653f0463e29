"""Change a manifest's JSON at random, give it a valid checksum, and use the file in every way."""

import json
import random
import shutil
import struct
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import xxhash

import mmstore as mm
from tests.native.helpers import PAGE, ROOT, noise

CODED = 4  # the feature bit
NUMBERS = [-1, 0, 1, 2, 3, 63, 64, 4095, 4096, 8192, 12288, 2**31, 2**40, 2**62 - 1, 2**63, 10**30]
OTHERS = [
    *(None, True, 1.5, "", "a", "one", "0" * 16, "z" * 16, "é" * 16, "object", "float64", "nhwc"),
    *("nChw8c", "parameter", "tensor", "mapping", "sequence", "value", "set", "namedtuple"),
    *([], {}, [[]], [0, 0, 0], [1] * 40, [2**31] * 4, [[0, 2**20]], [5, "0" * 16], {"a": None}),
    *(["tensor", "a"], ["tensor", "missing"], ["value", "int", "x"], ["mapping", "dict", []]),
]
KEYS = ["parent", "block", "offset", "strides", "blocks", "tag", "nbytes", "attrs", "0", "-1", "a"]


def sample_store(path):
    """Write a store that uses every kind of field."""
    base = noise(0, 64)
    tensors = {"a": noise(1, 100), "tied": [base, base[8:40]], "f": np.ones((2, 3), "f4").T}
    blocked = mm.zeros(mm.Desc((1, 3, 2, 2), "float32", "nChw8c"))
    mm.save({**tensors, "blocked": blocked, "plain": {"x": (1, b"y", {2.5})}}, path)
    with mm.open(path, "r+") as store:
        store.attrs["note"] = [1, {"k": float("inf")}]
        store["a"].attrs["unit"] = "m"
        store.snapshot("one")
        store.append("a", noise(2, 10))
        store.compact()
        store["b"] = noise(3, 10)


def chain(data):
    """Return the JSON of a file's records, oldest first."""
    start, found = struct.unpack_from("<Q", data, 32)[0], []
    while start is not None:
        length = struct.unpack_from("<Q", data, start + 8)[0]
        found.insert(0, json.loads(data[start + 24 : start + 24 + length]))
        start = found[0].get("parent", [None])[0]
    return found


def with_records(data, bodies, features=0):
    """Return the file with these records, oldest first, linked up and with valid checksums."""
    data, link = bytearray(data), None
    for generation, body in enumerate(bodies, 100):
        if isinstance(body, dict):
            body = json.dumps(body | {"generation": generation, "parent": link}).encode()
        data += bytes(-len(data) % 64)
        link = [len(data), 24 + len(body), generation]
        data += b"mms-rec\n" + struct.pack("<Q", len(body)) + xxhash.xxh3_64_digest(body) + body
    return with_root(data, link[2], link[0], link[1], len(data), header=(1, features, 0, 0))


def with_coded(data, body, blocks=()):
    """Return a coded file with this record. `blocks` gives some extents one new block each."""
    body = json.loads(json.dumps(body))
    for key, block in dict(blocks).items():
        body["extents"][str(key)] = [len(data), len(block), len(block)]
        body["checksums"][str(key)] = xxhash.xxh3_64_hexdigest(block)
        body["coded"][str(key)]["sizes"] = [len(block)]
        data += block
    return with_records(data, [body], CODED)


def with_root(data, generation, start, length, end, *, header=(1, 0, 0, 0)):
    """Return the file with a new root. `header` is the version, two sets of features and flags."""
    fields = bytes(data[:8]) + struct.pack("<4I4Q", *header, generation, start, length, end)
    return (fields + xxhash.xxh3_64_digest(fields)).ljust(PAGE, b"\0") * 2 + data[2 * PAGE :]


def _places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


def mutate(bodies, rng):
    places = [place for body in bodies for place in _places(body)]
    node, key = rng.choice(places)
    other, other_key = rng.choice(places)
    value = rng.choice([rng.choice(NUMBERS), rng.choice(OTHERS), other[other_key]])
    if type(node[key]) is int and rng.random() < 0.8:
        value = rng.choice([rng.choice(NUMBERS), node[key] + rng.choice([-64, -1, 1, 64])])
    value = json.loads(json.dumps(value))
    match rng.randrange(8):
        case 0:
            del node[key]
        case 1 if isinstance(node, dict):
            node[rng.choice(KEYS)] = value
        case 1:
            node.append(value)
        case _:
            node[key] = value


def mutant(data, rng):
    bodies = chain(data)
    if rng.random() < 0.05:
        root = list(struct.unpack_from("<4Q", data, 24))
        root[rng.randrange(4)] = rng.choice([*NUMBERS[1:-1], 2**64 - 1])
        return with_root(data, *root, header=(1, 0, 0, rng.randrange(4)))
    if rng.random() < 0.05:
        text = json.dumps(bodies[0] | {"generation": 100}).encode()
        at = rng.randrange(len(text))
        insert = rng.choice([rng.randbytes(2), b"[" * 100_000, b'["sequence","list",[' * 5000])
        return with_records(data, [text[:at] + insert + text[at + rng.randrange(3) :]])
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        mutate(bodies, rng)
    return with_records(data, bodies)


@contextmanager
def typed(errors):
    try:
        yield
    except mm.Error as error:
        errors.append(str(error))


def use(path):
    """Call everything on a file, and return the messages of the mmstore errors."""
    errors = []
    with typed(errors):
        mm.load(path)
    with typed(errors):
        mm.load(path, at="one")
    with typed(errors), mm.open(path) as store:
        with typed(errors):
            store.verify()
        with typed(errors):
            dict(store.attrs)
        for name in store:
            with typed(errors):
                store[name].buffer.sum()
                dict(store[name].attrs)
    with typed(errors), mm.open(path, "r+") as store:
        for change in (
            lambda: store["a"].buffer.fill(1),
            lambda: store.append("a", noise(0, 5)),
            lambda: store.update(new=noise(0, 5)),
            lambda: store.pop("f", None),
            lambda: store.snapshot("two"),
            lambda: store.rollback("one"),
            lambda: store.compact(),
            lambda: mm.transfer({"a": noise(0, 110)}, store),
        ):
            with typed(errors):
                change()
    return errors


def _limit():
    import resource  # which Windows lacks

    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**30,) * 2)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**26,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (120,) * 2)


def fuzz(folder, count, seed=0):
    """Try `count` mutants with 1 GiB to spare and two minutes of CPU; return how many passed."""
    path, rng, clean = Path(folder, "fuzzed.mms"), random.Random(seed), 0
    warnings.filterwarnings("ignore", ".*unsealed")
    sample_store(path)
    data = path.read_bytes()
    assert not use(path)
    _limit()
    for index in range(count):
        path.write_bytes(mutant(data, rng))
        try:
            clean += not use(path)
        except Exception as error:
            error.add_note(f"mutant {index} of seed {seed}")
            raise
    return clean


def coded_mutant(data, rng):
    """Change the record of a coded file, or a byte of a block, and keep every checksum valid."""
    (body,) = chain(data)
    if rng.random() < 0.6:
        for _ in range(rng.choice([1, 1, 2])):
            mutate([body], rng)
        return with_coded(data, body)
    key = rng.choice([key for key, c in body["coded"].items() if len(c.get("sizes", ())) == 1])
    start, length, _ = body["extents"][key]
    block = bytearray(data[start : start + length])
    at = rng.randrange(min(length, rng.choice([24, length])))  # the headers are at the start
    block[at : at + 1] = rng.choice([b"", b"\0", b"\xff", rng.randbytes(1), rng.randbytes(2)])
    return with_coded(data, body, {key: bytes(block)})


def fuzz_coded(folder, count, seed=0):
    """Do as `fuzz`, with the released compressed file and deltas."""
    shutil.copytree(ROOT / "tests/data/coded-1", folder := Path(folder, "coded"))
    path, rng, clean = folder / "fuzzed.mms", random.Random(seed), 0
    samples = [folder / f"{name}.mms" for name in ("compressed", "first", "second")]
    for sample in samples:  # which loads the kernels
        mm.load(sample)
    _limit()
    for index in range(count):
        path.write_bytes(coded_mutant(rng.choice(samples).read_bytes(), rng))
        errors, is_whole = [], False
        try:
            with typed(errors):
                mm.load(path)
            with typed([]), mm.open(path) as store:
                report = store.verify()
                is_whole = report.ok and not report.unreadable
                for tensor in store.values():
                    tensor.buffer.sum()
        except Exception as error:
            error.add_note(f"mutant {index} of seed {seed}")
            raise
        assert not (is_whole and any("block" in e for e in errors)), (index, errors)
        clean += not errors
    return clean
