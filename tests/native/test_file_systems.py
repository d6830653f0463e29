"""File systems that lack something or add something: on mocks, and mounted where they can be."""

import errno
import os
import shutil
import subprocess
from contextlib import ExitStack, suppress

import numpy as np
import pytest

import mmstore as mm
from mmstore.api import store as store_module
from mmstore.copy import write as writing
from mmstore.system import atomic_directory, linux
from mmstore.system.file import Directory, File
from tests.native.helpers import PAGE, Child, noise, report, values

fcntl = pytest.importorskip("fcntl")
A = noise(0, 3 * PAGE)


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def run(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"there is no {command[0]}")
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        pytest.skip(f"{command[0]} is not permitted or cannot do this: {done.stderr.strip()}")
    return done.stdout.strip()


@pytest.fixture
def undo():
    with ExitStack() as stack:
        yield lambda *command: stack.callback(subprocess.run, command, check=True)


@pytest.fixture
def mount(tmp_path, undo):
    def mount(*command):
        (point := tmp_path / "mounted").mkdir()
        run(*command, point)
        undo("umount", "--lazy", point)
        return point

    return mount


@pytest.fixture
def mount_image(tmp_path, mount, undo):
    def mount_image(megabytes, *mkfs, sector=512):
        (image := tmp_path / "image").touch()
        os.truncate(image, megabytes << 20)
        undo("rm", image)
        device = run("losetup", "--find", "--show", f"--sector-size={sector}", image)
        undo("losetup", "--detach", device)
        run(*mkfs, "-q", device)
        return mount("mount", device)

    return mount_image


def fill(folder):
    with open(folder / "filler", "wb", buffering=0) as file:
        for size in (1 << 20, PAGE):
            with suppress(OSError):
                while True:
                    file.write(bytes(size))
            with suppress(OSError):
                os.fsync(file.fileno())


def raises_no_space(call):
    def work(_):  # in a child, which a bus error may kill
        with pytest.raises(OSError, match="No space"):
            call()

    Child(work).join()


def churn(store):
    for seed in range(1, 9):
        store["a"] = noise(seed, A.size)


@pytest.mark.parametrize("name", ["a.mms", "a.safetensors", "a.npy"])
@pytest.mark.parametrize("code", [errno.EINVAL, errno.EIO])
def test_a_refused_direct_write_goes_through_the_cache(tmp_path, monkeypatch, name, code):
    monkeypatch.setattr(writing, "_DIRECT_FROM", 0)
    monkeypatch.setattr(writing, "_DIRECT_PIECE", PAGE)
    refused, large = [], noise(1, 40 * PAGE)

    class Direct:
        def write(self, data, offset):
            refused.append(offset)
            failing(code)()

    monkeypatch.setattr(File, "direct", lambda *_: Direct())
    state = large if name == "a.npy" else {"a": large}
    if code == errno.EIO:
        with pytest.raises(OSError, match="Input/output"):
            mm.save(state, tmp_path / name)
    else:
        mm.save(state, tmp_path / name)
        assert list(values(tmp_path / name).values()) == [large.tolist()] and len(refused) == 1


def test_sectors_that_are_larger_than_a_page(mount_image):
    path = mount_image(160, "mkfs.ext4", "-F", "-b", "16384", sector=16384) / "a.mms"
    mm.save({"a": (large := noise(1, 33 << 20))}, path)
    with mm.open(path, "r+") as store:
        store["b"] = large
    assert all(np.array_equal(array, large) for array in mm.load(path).values())


@pytest.fixture
def writes_without_fallocate(monkeypatch):
    sizes, pwrite = [], os.pwrite
    monkeypatch.setattr(linux, "fallocate", lambda *_: False)
    monkeypatch.setattr(os, "posix_fallocate", failing(errno.EIO))
    monkeypatch.setattr(os, "pwrite", lambda *a: sizes.append(len(a[1])) or pwrite(*a))
    return sizes


def test_without_fallocate_a_save_writes_each_byte_once(path, writes_without_fallocate):
    mm.save({"a": (large := noise(1, 2 << 20))}, path)
    assert sum(writes_without_fallocate) < large.size + 4 * PAGE
    assert len(writes_without_fallocate) < 12 and np.array_equal(mm.load(path)["a"], large)


def test_without_fallocate_holes_are_filled_before_they_are_mapped(path, writes_without_fallocate):
    with open(path, "wb") as file:
        file.seek(1 << 20)
        file.write(A)
        file.truncate(4 << 20)
    tensor = mm.map_tensor(path, mm.Desc(4 << 20, "uint8"))
    assert path.stat().st_blocks * 512 >= 4 << 20 and len(writes_without_fallocate) < 8
    assert np.array_equal(tensor[1 << 20 :][: A.size], A) and np.count_nonzero(tensor) == A.size
    with mm.open(path, "w") as store:
        store.create("zeros", mm.Desc(1 << 20, "uint8")).numpy()
        assert path.stat().st_blocks * 512 >= 1 << 20


def test_a_full_disk_without_fallocate(mount_image):
    folder = mount_image(16, "mkfs.ext3", "-m", "0")
    with pytest.raises(OSError, match="No space"):
        mm.save({"a": noise(1, 20 << 20)}, folder / "a.mms")
    raises_no_space(lambda: mm.map_tensor(folder / "a.raw", mm.Desc(20 << 20, "uint8"), "w"))
    with mm.open(folder / "b.mms", "w") as store:
        array = store.create("a", mm.Desc(2 << 20, "uint8")).numpy()
        fill(folder)
        array[:] = 1
        (folder / "filler").unlink()
        os.sync()
    assert mm.load(folder / "b.mms")["a"].all() and not (folder / "a.raw").exists()


@pytest.mark.parametrize("format", ["native", "zarr", "tensorflow"])
def test_a_file_system_without_modes(tmp_path, monkeypatch, format):
    mm.save({"a": A}, path := tmp_path / "saved", format=format)
    for call in ("chmod", "fchmod"):
        monkeypatch.setattr(os, call, failing(errno.EOPNOTSUPP))
    mm.save({"b": A}, path, format=format)
    monkeypatch.setattr(os, "chmod", failing(errno.EIO))  # a private file must not become public
    with pytest.raises(OSError, match="Input/output"):
        mm.save({"c": A}, path, format=format)
    assert list(mm.load(path)) == ["b"]


@pytest.mark.parametrize(("megabytes", "mkfs"), [(300, "mkfs.xfs"), (120, "mkfs.btrfs")])
def test_a_reflinked_file_on_a_full_disk_is_no_bus_error(mount_image, megabytes, mkfs):
    folder, large = mount_image(megabytes, mkfs), noise(1, 12 << 20)
    mm.save(large, folder / "a.npy")
    mm.save({"a": large}, folder / "a.mms")
    for name in ("a.npy", "a.mms"):
        subprocess.run(["cp", "--reflink=always", folder / name, folder / f"b{name}"], check=True)

    def write_in_store():
        store = mm.open(folder / "a.mms", "r+")
        store["a"][0] = 1
        fill(folder)
        store["a"][:] = 1

    raises_no_space(write_in_store)
    raises_no_space(lambda: mm.map_tensor(folder / "a.npy").__setitem__(slice(None), 1))
    assert np.array_equal(mm.map_tensor(folder / "a.npy", mode="r"), large)
    (folder / "filler").unlink()
    os.sync()
    mm.map_tensor(folder / "a.npy")[:] = 1
    assert mm.load(folder / "a.npy").max() == 1 and np.array_equal(
        np.load(folder / "ba.npy"), large
    )


@pytest.mark.linux
def test_only_shared_extents_need_room(path, monkeypatch):
    """Every other page of 200 is shared, which takes several calls to list."""
    path.write_bytes(bytes(200 * PAGE))
    file, unshared = File.open(str(path), os.O_RDWR), []

    def fiemap(fd, request, table):
        start, length, _, _, room = linux._FIEMAP.unpack_from(table)
        pages = range(start // PAGE, (start + length) // PAGE)[:room]
        linux._FIEMAP.pack_into(table, 0, start, length, 0, len(pages), room)
        for index, page in enumerate(pages):
            fields = page * PAGE, PAGE, 0x2000 * (page % 2)
            linux._FIEMAP_EXTENT.pack_into(table, 32 + 56 * index, *fields)

    def leave(pages):
        disk = os.statvfs_result((PAGE, PAGE, 1000, pages, pages, 0, 0, 0, 0, 255))
        monkeypatch.setattr(os, "fstatvfs", lambda _: disk)

    monkeypatch.setattr(fcntl, "ioctl", fiemap)
    monkeypatch.setattr(linux, "fallocate", lambda _, *call: unshared.append(call))
    leave(99)
    with pytest.raises(OSError, match=f"No space.*{path.name}"):
        file.unshare(0, 200 * PAGE)
    leave(100)
    file.unshare(0, PAGE)
    file.unshare(0, 200 * PAGE)
    assert unshared == [(0x40, 0, 200 * PAGE)]


@pytest.fixture
def fuse(tmp_path, mount):
    (tmp_path / "source").mkdir()
    return mount("bindfs", tmp_path / "source")


@pytest.fixture
def links_apart(tmp_path, monkeypatch):
    """As on FUSE, there are no unnamed files, and a hard link has locks of its own."""

    def link(directory, old, new):
        with open(os.path.join(directory.path, new), "xb") as file:
            file.write((tmp_path / old).read_bytes())

    monkeypatch.delattr(os, "O_TMPFILE")
    monkeypatch.setattr(Directory, "link", link)
    return tmp_path


@pytest.mark.parametrize("where", ["fuse", "links_apart"])
@pytest.mark.parametrize("mode", ["a", "w", "x"])
def test_a_new_store_on_fuse_has_its_lock_and_sees_pins(request, where, mode):
    path = request.getfixturevalue(where) / "a.mms"
    with mm.open(path, mode) as store:
        with pytest.raises(mm.BusyError):
            mm.open(path, "r+")
        store["a"] = A
        with mm.open(path) as reader:
            held = reader["a"]
        churn(store)
        assert np.array_equal(held, A)
        path.unlink()
        with pytest.raises(mm.MismatchError, match="removed"):
            churn(store)


@pytest.fixture
def overlay(tmp_path, mount):
    for name in ("lower", "upper", "work"):
        (tmp_path / name).mkdir()
    mm.save({"a": A, "large": np.zeros(9 << 20, "uint8")}, tmp_path / "lower/a.mms")
    for name in ("a.zarr", "a.npy"):
        mm.save(A if name == "a.npy" else {"a": A}, tmp_path / "lower" / name)
    options = ",".join(f"{name}dir={tmp_path / name}" for name in ("lower", "upper", "work"))
    return mount("mount", "-t", "overlay", "overlay", "-o", options)


def test_readers_follow_a_copy_up(overlay):
    with mm.open(path := overlay / "a.mms") as reader, mm.open(overlay / "a.npy") as foreign:
        old, (name,) = np.asarray(reader["a"]), foreign
        assert foreign[name][0] == A[0]
        with mm.open(path, "r+") as store:
            store["large"][-1] = 5
            churn(store)
            store.snapshot("new")
        mm.map_tensor(overlay / "a.npy")[0] = 0
        assert reader.verify() == mm.open(path).verify() and report(path) == ([], [])
        assert mm.load(reader, at="new", mmap=True)["large"][-1] == 5
        reader.refresh()
        foreign.refresh()
        assert reader["large"][-1] == 5 and foreign[name][0] == 0
        assert np.array_equal(reader["a"], noise(8, A.size)) and np.array_equal(old, A)


def test_refresh_reopens_a_file_only_if_it_was_born_again(path, monkeypatch):
    mm.save({"a": A}, path)
    with mm.open(path) as reader:
        first = reader._source
        reader.refresh()
        assert reader._source is first
        monkeypatch.setattr(store_module, "birth", lambda _: (1, 2))
        reader.refresh()
        assert (second := reader._source) is not first
        reader.refresh()
        assert reader._source is second


def test_an_array_of_a_closed_store_is_pinned_on_overlayfs(overlay):
    with mm.open(overlay / "a.mms", "r+") as store:
        with mm.open(overlay / "a.mms") as reader:
            held = np.asarray(reader["a"])
        churn(store)
    assert np.array_equal(held, A)


@pytest.mark.parametrize("mounted", [True, False])
def test_a_directory_in_a_lower_layer_is_refused_and_kept(request, tmp_path, monkeypatch, mounted):
    if mounted:
        path = request.getfixturevalue("overlay") / "a.zarr"
    else:
        mm.save({"a": A}, path := tmp_path / "a.zarr")
        monkeypatch.setattr(atomic_directory, "exchange", failing(errno.EXDEV))
    with pytest.raises(OSError, match=r"lower layer.*another path.*a\.zarr"):
        mm.save({"b": A}, path)
    assert values(path) == {"a": A.tolist()} and not list(path.parent.glob(".*"))
