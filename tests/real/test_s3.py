"""Object storage, against SeaweedFS on loopback. SEAWEEDFS_BIN or PATH gives its `weed`."""

import gc
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

import fsspec
import numpy as np
import pytest
import safetensors.numpy

import mmstore as mm
from tests.checkpoints.support import damage, filled, resumed, state_at, steps_in
from tests.real.conftest import absent
from tests.streams import run_python

HOST = "127.0.0.1"
KEY, SECRET = "dummy-key", "dummy-secret"
PART = 5 << 20  # the smallest that S3 takes, so that small uploads have several
PORTS = [f"{s}.port{kind}" for s in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in held]


def server_command(weed, folder, ports):
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    user = {"name": "tests", "credentials": credentials, "actions": ["Admin", "Read", "Write"]}
    with open(f"{folder}/s3.json", "w") as file:
        json.dump({"identities": [user]}, file)
    options = {
        **dict(zip(PORTS, ports, strict=True)),
        "ip": HOST,
        "ip.bind": HOST,
        "dir": folder,
        "master.peers": "none",  # or it waits for an election
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 64,
        "volume.minFreeSpace": "100MiB",
        "filer.localSocket": f"{folder}/filer.sock",
        "s3": "true",
        "s3.config": f"{folder}/s3.json",
        "s3.localSocket": f"{folder}/s3.sock",
        "s3.port.iceberg": 0,
    }
    return [weed, "server", *(f"-{name}={value}" for name, value in options.items())]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@pytest.fixture(scope="module")
def fs():
    """The client of a new server, configured for this process and its children."""
    weed = shutil.which(os.environ.get("SEAWEEDFS_BIN", "weed"))
    if not weed:
        absent("SeaweedFS is not installed; put `weed` on PATH, or set SEAWEEDFS_BIN to it")
    ports = free_ports(len(PORTS))
    settings = {
        "key": KEY,
        "secret": SECRET,
        "endpoint_url": f"http://{HOST}:{ports[0]}",
        "default_block_size": PART,
        "client_kwargs": {"region_name": "us-east-1"},
        "config_kwargs": {"proxies": {}},
    }
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_", "WEED_"))]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("FSSPEC_S3", json.dumps(settings))
        patch.setitem(fsspec.config.conf, "s3", settings)
        # Not pytest's folder, whose path may be too long for a socket.
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        log = stack.enter_context(open(f"{folder}/log", "w+"))
        command = server_command(weed, folder, ports)
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        for name, port in list(zip(PORTS, ports, strict=True))[1::2]:
            leftover = Path(f"/tmp/seaweedfs-{name.split('.')[0]}-grpc-{port}.sock")
            stack.callback(leftover.unlink, missing_ok=True)  # no option moves these
        stack.callback(server.wait)
        stack.callback(server.kill)
        deadline = time.monotonic() + 120
        while not all(map(is_listening, ports)):
            if server.poll() is not None or time.monotonic() > deadline:
                log.seek(0)
                pytest.fail(f"SeaweedFS did not start:\n{log.read()[-3000:]}")
            time.sleep(0.1)
        client = fsspec.filesystem("s3")
        client.mkdir("bucket")
        yield client


@pytest.fixture
def prefix(fs):
    return f"s3://bucket/{uuid.uuid4().hex}"


@pytest.fixture
def calls(fs, monkeypatch):
    """Each request of the client. `calls.before` sees it first."""

    class Calls(list):
        def before(self, method, keywords):
            pass

    seen, real = Calls(), fs._call_s3

    async def logged(method, *arguments, **keywords):
        seen.before(method, keywords)
        seen.append((method, keywords))
        return await real(method, *arguments, **keywords)

    monkeypatch.setattr(fs, "_call_s3", logged)
    monkeypatch.setattr(fs, "call_s3", lambda *a, **k: fsspec.asyn.sync(fs.loop, logged, *a, **k))
    return seen


def weights(value):
    return {f"w{k}": np.arange(1 << 20, dtype="float32") * value + k for k in range(4)}


def is_same(found, expected):
    return list(found) == list(expected) and all((found[k] == expected[k]).all() for k in found)


def fetched(calls):
    ranges = [k["Range"][6:].split("-") for method, k in calls if method == "get_object"]
    calls.clear()
    return sum(int(last) + 1 - int(first) for first, last in ranges)


@pytest.mark.parametrize("suffix", ["mms", "safetensors"])
def test_a_round_trip_fetches_each_byte_once_and_select_little(fs, prefix, calls, suffix):
    mm.save(weights(1), url := f"{prefix}/é 1.{suffix}")
    assert [method for method, _ in calls].count("upload_part") > 1
    assert is_same(mm.load(url), weights(1))
    assert 16 << 20 <= fetched(calls) <= fs.size(url)
    assert is_same(mm.load(url, select="w2"), {"w2": weights(1)["w2"]})
    assert 4 << 20 <= fetched(calls) <= (4 << 20) + (128 << 10)
    assert is_same(mm.load(url, into=weights(0)), weights(1))


@pytest.mark.parametrize("stage", ["upload_part", "complete_multipart_upload", "interrupt"])
def test_a_failed_upload_leaves_the_old_object_and_no_parts(fs, prefix, calls, monkeypatch, stage):
    mm.save(weights(1), url := f"{prefix}/a.mms")
    real = fs.call_s3

    def failing(method, *arguments, **keywords):
        if method == stage and keywords.get("PartNumber") != 1:
            raise ConnectionResetError
        result = real(method, *arguments, **keywords)
        if stage == "interrupt" and keywords.get("PartNumber") == 2:
            assert fs.list_multipart_uploads("bucket")
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(fs, "call_s3", failing)
    with pytest.raises(KeyboardInterrupt if stage == "interrupt" else ConnectionResetError):
        mm.save(weights(2), url)
    gc.collect()
    assert is_same(mm.load(url), weights(1))
    assert fs.list_multipart_uploads("bucket") == []


def test_an_object_replaced_by_another_client_is_read_anew(fs, prefix, monkeypatch):
    other, url, real = fsspec.filesystem("s3", skip_instance_cache=True), f"{prefix}/a", fs.cat_file
    other.pipe_file(url, safetensors.numpy.save(weights(3)))
    fs.ls(prefix)  # which it remembers
    other.pipe_file(url, safetensors.numpy.save(weights(1) | {"more": np.ones(1)}))
    assert "more" in mm.load(url)
    other.pipe_file(url, safetensors.numpy.save(weights(1)))
    successors = [safetensors.numpy.save(weights(2))]

    def replacing(path, start, end):
        if start > 4 << 20 and successors:
            other.pipe_file(url, successors.pop())
        return real(path, start=start, end=end)

    monkeypatch.setattr(fs, "cat_file", replacing)
    assert is_same(mm.load(url), weights(2))


def test_checkpoints_prune_keep_the_best_and_resume_past_damage(fs, prefix):
    assert resumed(mm.Checkpoints(prefix)) is None
    filled(prefix, {1: 0.5, 2: 0.1, 3: 0.4, 4: 0.3}, keep=2, best="loss")
    with mm.Checkpoints(f"{prefix}/", keep=2, best="loss") as checkpoints:
        assert resumed(checkpoints) == 4
        checkpoints.save(5, state_at(5), wait=False)
    assert (steps_in(prefix), checkpoints.best_step) == ([2, 4, 5], 2)
    damage(prefix, 5, "zeroed")
    checkpoints = mm.Checkpoints(prefix)
    with pytest.warns(RuntimeWarning, match="step 5 is damaged"):
        assert resumed(checkpoints) == 4
    with pytest.warns(RuntimeWarning, match="renamed"):
        checkpoints.save(5, state_at(5))
    assert resumed(checkpoints) == 5


def test_an_exit_waits_for_an_upload(prefix):
    code = """
        import sys, numpy as np, mmstore as mm
        state = {"w": np.full(5000, 7, "float32"), "step": 7}
        mm.Checkpoints(sys.argv[1]).save(7, state, wait=False)
    """
    assert run_python(code, prefix).stderr == ""
    assert resumed(mm.Checkpoints(prefix)) == 7


def test_a_missing_object_or_bucket_is_an_error_that_names_it(fs, prefix):
    with pytest.raises(FileNotFoundError, match=prefix):
        mm.load(f"{prefix}/a.mms")
    with pytest.raises(FileNotFoundError, match="s3://absent/a"):
        mm.load("s3://absent/a")
