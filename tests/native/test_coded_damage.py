"""A coded file that is damaged, crafted or cut off gives the right values or an mmstore error."""

import itertools
import os
import random
import struct
from contextlib import suppress

import numpy as np
import pytest
import zstandard

import mmstore as mm
from mmstore.system.file import File
from tests.native.disk import Disk
from tests.native.fuzzing import chain, with_coded
from tests.native.helpers import PAGE, Child, noise, report, run_python, write_at
from tests.state.support import assert_same

OLD = {"same": noise(1, 40), "sparse": noise(2, 200), "dense": noise(3, 200), "new": noise(4, 160)}
NEW = {
    "same": OLD["same"],
    "sparse": OLD["sparse"] ^ (np.arange(200) == 9),
    "dense": OLD["dense"] + np.uint8(1),
    "new": noise(5, 160) % 2,
}


@pytest.fixture
def delta(path):
    mm.save(OLD, path.with_name("base.safetensors"))
    mm.save(NEW, path, base=path.with_name("base.safetensors"))
    return path


def is_refused(path):
    """Return whether loads fail, having checked that they are right or else change nothing."""
    target = {name: array.copy() for name, array in OLD.items()}
    try:
        assert_same(mm.load(path, verify=False), NEW)
    except mm.Error:
        with suppress(mm.Error), mm.open(path) as store:
            found = store.verify()
            assert found.damaged or found.unreadable, "verify must find what load does"
        try:
            mm.load(path, into=target)
        except mm.Error:
            assert_same(target, OLD)
            return True
    else:
        mm.load(path, into=target)
    assert_same(target, NEW)
    return False


def refusals(path, file, places):
    """Return the places at which a flipped bit in `file` stops `path` from loading."""
    data, refused = file.read_bytes(), []
    with open(file, "r+b") as opened:
        for at in places:
            write_at(opened, bytes([data[at] ^ 1 << at % 8]), at)
            refused += [at] * is_refused(path)
            write_at(opened, data[at : at + 1], at)
    return refused


@pytest.mark.parametrize("kind", ["compressed", "file", "memory"])
def test_each_byte_flipped(delta, kind):
    if kind == "compressed":
        mm.save(NEW, delta, compress=True)
    if kind == "memory":
        mm.save(NEW, delta, base=OLD)
    rest = list(range(2 * PAGE, delta.stat().st_size))
    assert refusals(delta, delta, [*range(64), *range(PAGE, PAGE + 64), *rest]) == rest


def test_each_byte_flipped_in_a_base_that_has_no_checksums(delta):
    data = (base := delta.with_name("base.safetensors")).read_bytes()
    refused = set(refusals(delta, base, range(len(data))))
    for name, array in OLD.items():
        places = {data.index(array.tobytes()) + at for at in range(array.size)}
        assert places & refused == (set() if name == "new" else places)


@pytest.mark.parametrize("name", [None, "base.safetensors"])
def test_each_truncation(delta, name):
    file = delta.with_name(name or delta.name)
    for size in reversed(range(file.stat().st_size)):
        if name or size > 2 * PAGE - 9 or size % 61 == 0:
            os.truncate(file, size)
            with pytest.raises(mm.FormatError, match=file.name):
                mm.load(delta)


def test_fuzzed_manifests_and_blocks(tmp_path):
    code = """
        from tests.native.fuzzing import fuzz_coded
        print(fuzz_coded(sys.argv[1], 300))
    """
    assert 10 < int(run_python(code, tmp_path)) < 250


def _coding(**changes):
    return lambda record: record["coded"]["1"].update(changes)


CRAFTED = {
    "block": lambda r: r.update(block=PAGE),
    "not_coded": lambda r: r["coded"].pop("1"),
    "no_extent": lambda r: r["coded"].update({"9": r["coded"]["1"]}),
    "no_checksums": lambda r: r["checksums"].pop("1"),
    "overlap": lambda r: r["extents"].update({"1": r["extents"]["0"]}),
    "past_the_end": lambda r: r["extents"]["1"].__setitem__(0, 2**40),
    "no_sizes": _coding(sizes=[]),
    "sizes_do_not_add_up": _coding(sizes=[5]),
    "negative_size": _coding(sizes=[-1]),
    "more_blocks": lambda r: r["coded"]["1"]["sizes"].append(0),
    "shorter": _coding(length=199),
    "longer": _coding(length=201),
    "more_than_its_blocks_hold": lambda r: r["coded"]["3"].update(length=2**40),
    "overflow": _coding(length=2**64),
    "larger_tensor": lambda r: r["tensors"]["new"].update(shape=[2**40]),
    "unknown_tensor": _coding(tensor="missing"),
    "another_tensor": _coding(tensor="dense"),
    "reversed_tensor": lambda r: r["tensors"]["sparse"].update(strides=[-1]),
    "no_tensor": lambda r: r["coded"]["1"].pop("tensor"),
    "no_base": lambda r: r.pop("base"),
}


@pytest.mark.parametrize("craft", CRAFTED.values(), ids=CRAFTED)
def test_a_manifest_that_breaks_a_rule_is_refused(delta, craft):
    (record,) = chain(data := delta.read_bytes())
    delta.write_bytes(with_coded(data, record))
    assert not is_refused(delta)
    craft(record)
    delta.write_bytes(with_coded(data, record))
    assert is_refused(delta)
    with pytest.raises(mm.FormatError, match="invalid") as caught:
        mm.load(delta)
    assert not isinstance(caught.value, mm.CorruptError)


def _stream(method, count, rest):
    return b"\2\1" + struct.pack("<I", count << 8 | method) + rest


def _frame(count, frame):
    return _stream(2, count, struct.pack("<I", len(frame)) + frame)


BOMB = zstandard.compress(bytes(1 << 24))
BLOCKS = {
    "raw_longer": bytes(162),
    "raw_shorter": bytes(160),
    "past_the_limit": bytes(2**20 + 65),
    "fill_longer": _stream(1, 2**24 - 1, b"\0"),
    "frame_longer": _frame(160, BOMB),
    "frame_of_no_stated_size": _frame(
        160, zstandard.ZstdCompressor(1, write_content_size=False).compress(bytes(1 << 24))
    ),
    "frame_that_understates": _frame(160, zstandard.compress(bytes(255)).replace(b"\xff", b"\xa0")),
    "second_frame": _frame(160, zstandard.compress(bytes(160)) + BOMB),
    "unknown_kind": b"\7" + bytes(160),
    "needs_a_base": b"\1" + bytes(8),
}


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
def test_a_block_gives_its_stated_size_or_nothing(delta, block):
    (record,) = chain(data := delta.read_bytes())
    delta.write_bytes(with_coded(data, record, {3: _frame(160, zstandard.compress(NEW["new"]))}))
    assert not is_refused(delta)
    delta.write_bytes(with_coded(data, record, {3: block}))
    for into in (None, {name: array.copy() for name, array in OLD.items()}):
        with pytest.raises(mm.FormatError, match="invalid"):
            mm.load(delta, into=into)
    with suppress(mm.FormatError):
        assert report(delta) == (["new"], [])


def relink(delta, path, to=None):
    (record,) = chain(data := delta.read_bytes())
    (to or delta).write_bytes(with_coded(data, record | {"base": {"path": path}}))


@pytest.mark.parametrize("link", ["../base.safetensors", "a/../../base.safetensors", "link", None])
@pytest.mark.symlinks
def test_no_link_leads_out_of_the_directory(delta, link):
    base, inner = delta.with_name("base.safetensors"), delta.parent / "inner" / "delta.mms"
    (inner.parent / "a").mkdir(parents=True)
    inner.with_name("link").symlink_to(base)
    relink(delta, link or str(base), inner)
    with pytest.raises(mm.MismatchError, match="outside its directory"):
        mm.load(inner)
    assert_same(mm.load(inner, base=base), NEW)


LINKS = ["self", "other.mms", "loop", "pipe", ".", "", "a\0", "x" * 300, "a/" * 10**6]


@pytest.mark.parametrize("link", LINKS, ids=[repr(link[:9]) for link in LINKS])
@pytest.mark.posix
def test_a_link_that_leads_to_no_base_is_refused(delta, link):
    delta.with_name("base.safetensors").unlink()
    delta.with_name("loop").symlink_to("loop")
    os.mkfifo(delta.with_name("pipe"))
    relink(delta, delta.name, delta.with_name("other.mms"))
    relink(delta, delta.name if link == "self" else link)
    with pytest.raises(mm.Error):
        mm.load(delta)


@pytest.mark.parametrize("is_base_synced", [True, False])
@pytest.mark.parametrize("unnamed", [True, False])
def test_a_power_cut_leaves_the_old_file_or_a_delta_and_its_base(tmp_path, unnamed, is_base_synced):
    (home := tmp_path / "home").mkdir()
    moments, rng, before = [], random.Random(4), {"new": noise(6, 50)}
    with pytest.MonkeyPatch.context() as patch:
        disk = Disk(patch, moments.append, unnamed=unnamed)
        mm.save(before, home / "a.mms")
        mm.save(OLD, home / "base.mms", sync=is_base_synced)
        moments.clear()
        mm.save(NEW, home / "a.mms", base=home / "base.mms")
        moments.append(last := disk.moment())
        disk.close()
    for moment, _ in itertools.product(moments, range(8)):
        for name in ("a.mms", "base.mms"):
            (tmp_path / name).write_bytes(moment.image(name, rng) or b"")
        found = mm.load(tmp_path / "a.mms")
        assert_same(found, NEW if moment is last or len(found) > 1 else before)


def test_a_real_kill_at_any_write_leaves_the_old_file(delta):
    def save_until(count, pause):
        write, calls = File.write, itertools.count()
        File.write = lambda *arguments: pause() if next(calls) == count else write(*arguments)
        mm.save(OLD, delta, compress=True)

    names = sorted(os.listdir(delta.parent))
    for count in range(3):  # the blocks, the record and the roots
        Child(lambda pause, count=count: save_until(count, pause)).wait_for_pause().kill()
        assert_same(mm.load(delta), NEW)
    mm.save(OLD, delta, compress=True)
    assert sorted(os.listdir(delta.parent)) == names
