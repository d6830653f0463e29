"""Servers that refuse, fail for a while, ignore Range, or report a failure as success."""

import io
import socket

import fsspec
import numpy as np
import pytest

import mmstore as mm
from mmstore.files import fsspec as urls
from mmstore.files.stream import Stream
from tests.api.servers import Hdfs, Web, serving


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(urls, "PAUSES", (0,) * len(urls.PAUSES))


@pytest.fixture
def web():
    with serving(Web, "http") as server:
        yield server


@pytest.fixture
def hdfs():
    with serving(Hdfs, "webhdfs") as server:
        yield server


def saved(state, format="native"):
    mm.save(state, stream := io.BytesIO(), format=format)
    return stream.getvalue()


def failing(times, when, answer):
    """Return a fault that calls `answer` for the first `times` requests that pass `when`."""
    left = [times]

    def fault(handler):
        if hit := left[0] > 0 and when(handler):
            left[0] -= 1
            answer(handler)
        return hit

    return fault


def always(_):
    return True


def is_range(handler):
    return "Range" in handler.headers


@pytest.mark.parametrize("when", [always, is_range])
@pytest.mark.parametrize(
    ("status", "error"),
    [
        (401, PermissionError),
        (403, PermissionError),
        (429, ConnectionError),
        (503, ConnectionError),
    ],
)
def test_a_refusal_is_not_a_missing_file(web, when, status, error):
    web.files["/a.mms"] = saved(np.ones(3))
    web.fault = failing(99, when, lambda handler: handler.answer(status))
    with pytest.raises(error, match=f"HTTP {status}.*{web.url}/a.mms"):
        mm.load(f"{web.url}/a.mms")
    assert web.requests.count("GET") == (1 if error is PermissionError else 5)


def test_only_a_missing_file_is_missing(web):
    with pytest.raises(FileNotFoundError, match=web.url):
        mm.load(f"{web.url}/a.mms")
    assert not urls.exists(f"{web.url}/a.mms")
    web.fault = failing(99, always, lambda handler: handler.answer(503))
    with pytest.raises(ConnectionError):
        urls.exists(f"{web.url}/a.mms")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match="request failed"):
            mm.load(f"http://127.0.0.1:{deaf.getsockname()[1]}/a.mms")


FAULTS = {
    "503": lambda handler: handler.answer(503),
    "429": lambda handler: handler.answer(429),
    "hang-up": lambda handler: None,
    "cut": lambda handler: handler.answer(206, b"abc", {"Content-Length": 999}),
    "short": lambda handler: handler.answer(206, b"abc"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_transient_fault_is_waited_out(web, fault):
    web.files["/a.mms"] = saved(array := np.arange(100_000.0))
    web.fault = failing(4, is_range if fault in ("cut", "short") else always, FAULTS[fault])
    assert np.array_equal(mm.load(f"{web.url}/a.mms"), array)


@pytest.mark.parametrize(("asked", "pauses"), [("7", [7] * 4), ("3600", [])])
def test_retry_after_is_obeyed_within_reason(web, monkeypatch, asked, pauses):
    monkeypatch.setattr(urls.time, "sleep", (slept := []).append)
    web.fault = failing(
        99, always, lambda handler: handler.answer(429, b"", {"Retry-After": asked})
    )
    with pytest.raises(ConnectionError, match="429"):
        mm.load(f"{web.url}/a.mms")
    assert slept == pauses


@pytest.mark.parametrize("format", ["native", "safetensors", "npz"])
def test_a_server_that_ignores_range_sends_the_file_once(web, format):
    state = {f"w{k}": np.full(500_000, k) for k in range(5)}
    web.files["/a"], web.ranges = saved(state, format), False
    found = mm.load(f"{web.url}/a")
    assert all(np.array_equal(found[name], state[name]) for name in state)
    assert web.sent == len(web.files["/a"])


def test_a_web_server_is_not_saved_to(web):
    with pytest.raises(mm.UnsupportedError, match="can only be read"):
        mm.save({}, f"{web.url}/a.mms")


def test_hdfs_replaces_a_file(hdfs):
    for value in (1, 2):
        mm.save({"w": np.full(3, value)}, f"{hdfs.url}/run/a.mms")
    assert mm.load(f"{hdfs.url}/run/a.mms")["w"].tolist() == [2, 2, 2]
    assert list(hdfs.files) == ["/run/a.mms"]


HDFS_FAULTS = {
    "no-rename": lambda h: h.op == "RENAME",
    "no-rename-of-the-new": lambda h: h.op == "RENAME" and h.name.endswith(".tmp"),
    "upload-dropped": lambda h: h.op == "APPEND" and "data=1" in h.path,
}


@pytest.mark.parametrize("old", [{}, {"/run/a.mms": b"old"}], ids=["new", "replacing"])
@pytest.mark.parametrize("fault", HDFS_FAULTS)
def test_a_failure_that_hdfs_answers_with_200_raises_and_keeps_the_old_file(hdfs, fault, old):
    hdfs.files.update(old)
    hdfs.fault = failing(99, HDFS_FAULTS[fault], lambda handler: handler.json({"boolean": False}))
    with pytest.raises(OSError, match=r"The server (did not rename|kept 0 of).*run/a\.mms"):
        mm.save(np.ones(3), f"{hdfs.url}/run/a.mms")
    assert hdfs.files == old


def test_an_old_file_that_cannot_come_back_is_named(hdfs):
    hdfs.files["/a.mms"] = b"old"
    hdfs.fault = failing(
        99, lambda h: h.destination == "/a.mms", lambda handler: handler.json({"boolean": False})
    )
    with pytest.raises(OSError) as caught:
        mm.save(np.ones(3), f"{hdfs.url}/a.mms")
    assert hdfs.files == {caught.value.__notes__[0].split()[-1]: b"old"}


def test_a_deletion_that_did_not_happen_raises(hdfs):
    hdfs.files["/a.mms"] = b"old"
    hdfs.fault = failing(1, lambda h: h.op == "DELETE", lambda h: h.json({"boolean": False}))
    with pytest.raises(OSError, match="did not delete"):
        urls.remove_url(f"{hdfs.url}/a.mms")
    urls.remove_url(f"{hdfs.url}/a.mms")
    assert not hdfs.files


def test_a_file_of_the_same_size_replaced_on_hdfs_gives_no_mixed_values(hdfs):
    def state(value):
        return {"a": np.full(1_100_000, value), "b": np.full(9, value, "int8")}

    def replace(handler):
        if handler.op == "OPEN" and hdfs.requests.count("OPEN") == 3:
            hdfs.files["/a"] = new
            hdfs.times[id(new)] = 1

    hdfs.files["/a"], new = (saved(state(value), "safetensors") for value in (1, 2))
    hdfs.fault = replace
    assert all((array == 2).all() for array in mm.load(f"{hdfs.url}/a").values())


@pytest.mark.parametrize("protocol", ["memory://", "dir::memory://", "dir::file://"])
@pytest.mark.parametrize("folder", ["layers=[64,64]", "layers=*", "layers=?"])
def test_a_path_is_no_glob(tmp_path, protocol, folder):
    def url(name):
        chain, _, base = protocol.rpartition("::")
        return f"dir://{name}::{base}{tmp_path}" if chain else f"{base}{tmp_path}/{name}"

    for name in (folder, "layers=6"):
        (tmp_path / name).mkdir()
    mm.save(np.zeros(1), url("layers=6/a.mms"))
    for value in (1, 2):
        mm.save(np.full(1, value), url(f"{folder}/a.mms"))
    urls.rename_url(url(f"{folder}/a.mms"), url(f"{folder}/b.mms"))
    assert [mm.load(url(n))[0] for n in ("layers=6/a.mms", f"{folder}/b.mms")] == [0, 2]
    fs, path = fsspec.url_to_fs(url(folder))
    assert len(fs.ls(path)) == 1


def test_a_failed_save_below_a_root_directory_keeps_the_old_file(tmp_path, monkeypatch):
    mm.save(np.ones(3), url := f"dir://a.mms::file://{tmp_path}")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Stream, "write", lambda *_: 1 / 0)
        mm.save(np.zeros(3), url)
    assert mm.load(url).tolist() == [1, 1, 1]


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_save_through_a_cache_is_what_the_next_load_gets(tmp_path, monkeypatch, cache):
    monkeypatch.setitem(fsspec.config.conf, cache, {"cache_storage": str(tmp_path)})
    url = f"{cache}::memory://{tmp_path.name}/a.mms"
    for step in (1, 2, 3):
        mm.save({"w": np.full(step // 2 + 1, step)}, url)
        assert mm.load(url)["w"].tolist() == [step] * (step // 2 + 1)
