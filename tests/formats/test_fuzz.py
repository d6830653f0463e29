"""Damaged copies of real files give an mmstore error or a clean read, and nothing else.

MMSTORE_FUZZ_ROUNDS sets how many copies are made of each file, and MMSTORE_FUZZ_SEED which.
"""

import faulthandler
import gzip
import os
import random
import shutil
import sys
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

import mmstore as mm
from mmstore.system.process import physical_memory
from tests.bits import noise
from tests.formats.libraries import small_gguf, small_hdf5, small_keras
from tests.streams import Trickle, saved

DATA = Path(__file__).parents[1] / "data"
ROUNDS = int(os.environ.get("MMSTORE_FUZZ_ROUNDS", "40"))
SEED = os.environ.get("MMSTORE_FUZZ_SEED", "0")
ALLOWANCE = 2 << 30  # bytes of address space that reading a file of a few kilobytes may add
SUFFIXES = (".pt", ".params", ".states", ".model", ".dnn", ".ckp", ".index")
FIXTURES = sorted(
    path.relative_to(DATA).as_posix()
    for path in DATA.rglob("*")
    if path.suffix in SUFFIXES or path.name.endswith("-symbol.json") or ".data-0" in path.name
)
EDGES = [0, 1, 2, 0x7F, 0x80, 0xFF, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1]

WEIGHT = noise((3, 4))
STATE = {"w": WEIGHT, "row": WEIGHT[1], "nest": [noise(2, "bfloat16"), {1: noise(0, "int8")}]}


def write_npz(folder):
    columns = np.asfortranarray(noise((2, 3), ">i2"))
    np.savez_compressed(folder / "a.npz", w=WEIGHT, columns=columns, text=np.array(["ab", "c"]))


def write_shards(folder):
    mm.save({"a": WEIGHT}, folder / "1.safetensors")
    mm.save({"b": WEIGHT}, folder / "2.safetensors", attrs={"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(
        '{"metadata": {"size": 96}, "weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}'
    )


def write_delta(folder):
    mm.save(STATE, folder / "base.npz")
    mm.save(STATE | {"zeros": np.zeros(99)}, folder / "model.mms", base=folder / "base.npz")


def write_bytes(data):
    return lambda folder: (folder / "a").write_bytes(data())


# Each writes one thing into a folder: a file, a directory, or a model's files.
WRITERS = {
    "safetensors": lambda folder: mm.save(STATE, folder / "a.safetensors", attrs={"a": 1.5}),
    "npy": lambda folder: np.save(folder / "a.npy", WEIGHT.T),
    "npz": lambda folder: mm.save(STATE, folder / "a.npz"),
    "compressed npz": write_npz,
    "idx": write_bytes(lambda: b"\0\0\x0b\2\0\0\0\2\0\0\0\3" + bytes(12)),
    "gzip": write_bytes(lambda: gzip.compress(saved(STATE, format="safetensors"), mtime=0)),
    "shards": write_shards,
    "compressed": write_bytes(lambda: (DATA / "coded-1/compressed.mms").read_bytes()),
    "delta": write_delta,
    "ranks": lambda folder: shutil.copytree(DATA / "sharded-1/checkpoint", folder / "checkpoint"),
    "distcp": lambda folder: shutil.copytree(DATA / "distcp/four_ranks", folder / "checkpoint"),
    "gguf": lambda folder: small_gguf(folder / "a.gguf"),
    "hdf5": lambda folder: small_hdf5(folder / "a.h5"),
    "keras": lambda folder: small_keras(folder / "a.keras"),
    "zarr": lambda folder: mm.save(STATE, folder / "a.zarr", sync=False),
}


def mutate(data, rng):
    """Return `data` cut short, or with a few bytes flipped, set, dropped or repeated."""
    data = bytearray(data)
    if rng.random() < 0.15:
        return data[: rng.randrange(len(data))]
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at, width = rng.randrange(len(data)), rng.choice([1, 1, 2, 4, 8])
        match rng.randrange(6):
            case 0 | 1:
                data[at] ^= 1 << rng.randrange(8)
            case 2:
                data[at] = rng.choice([rng.randrange(256), rng.choice(b'0189-"[{')])
            case 3 | 4:
                data[at : at + width] = rng.choice(EDGES).to_bytes(8, "little")[:width]
            case 5:
                data[at : at + width] = data[at : at + width] * rng.choice([len(data) < 20, 2])
    return data


@contextmanager
def bounded(allowance):
    """Turn a huge allocation into `MemoryError`, and a hang into a traceback and an exit."""
    faulthandler.dump_traceback_later(120, exit=True, file=2)
    try:
        with address_space(allowance), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        faulthandler.cancel_dump_traceback_later()


@contextmanager
def address_space(allowance):
    if sys.platform != "linux":  # which alone enforces such a limit
        yield
        return
    import resource

    old = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + allowance, old[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, old)


def is_huge(store):
    """A sparse, broadcast or chunked tensor may truly be huge. Listing it must still be cheap."""
    return sum(t.desc.nbytes + np.prod(t.shape, dtype=float) for t in store.values()) > 1e8


def read_everything(path):
    with mm.open(path) as store:
        dict(store.attrs), [dict(tensor.attrs) for tensor in store.values()]
        if not is_huge(store):
            store.verify()
            mm.load(store, framework="numpy", verify=False)
            mm.transfer(store, Trickle())


def read_pipe(path):
    with suppress(mm.Error), mm.open(path) as store:
        if is_huge(store):
            return
    mm.load(Trickle(path.read_bytes()), framework="numpy")


def fuzz(source, files, name):
    """Damage one of `files` at a time, and read `source`."""
    rng, refused = random.Random(f"{SEED} {name}"), 0
    originals = {file: data for file in files if (data := file.read_bytes())}
    for number in range(ROUNDS):
        file = rng.choice(list(originals))
        file.write_bytes(mutate(originals[file], rng))
        calls = [(read_everything, source, ALLOWANCE)]
        if [source] == files and not number % 4:
            # A pipe has no size to check a header by, so pages are reserved, and never touched.
            calls.append((read_pipe, file, ALLOWANCE + physical_memory()))
        for call, argument, allowance in calls:
            try:
                with bounded(allowance):
                    call(argument)
            except mm.Error:
                refused += 1
            except Exception as error:
                error.add_note(f"in round {number}, with {file} as it is now")
                raise
        file.write_bytes(originals[file])
    return refused


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_is_written_here(tmp_path, name, request):
    if name in ("hdf5", "keras"):
        request.getfixturevalue("hdf5_child")
    WRITERS[name](tmp_path)
    source, *others = tmp_path.iterdir()
    source = tmp_path if others else source
    read_everything(source)
    assert fuzz(source, sorted(p for p in tmp_path.rglob("*") if p.is_file()), name)


@pytest.mark.parametrize("name", FIXTURES)
def test_a_file_that_its_framework_wrote(tmp_path, name):
    stem = Path(name).name.partition("-")[0].partition(".")[0]
    for sibling in (DATA / name).parent.glob(f"{stem}[.-]*"):
        if sibling.is_file():
            shutil.copyfile(sibling, tmp_path / sibling.name)
    source = file = tmp_path / Path(name).name
    if name.endswith("-symbol.json"):
        source = min(tmp_path.glob("*.params"))
    elif ".data-0" in name:
        source = tmp_path / (file.name.partition(".data-0")[0] + ".index")
    fuzz(source, [file], name)
