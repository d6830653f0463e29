"""A user's program, for `mypy --strict`. Each `type: ignore` is on a call that must be refused."""

import gzip
import io
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, assert_type

import numpy as np
import torch
import zarr

import mmstore as mm
from mmstore import rnn

Array = np.ndarray[Any, Any]


def load_has_the_type_of_its_target(path: Path, model: torch.nn.Linear) -> None:
    mm.save(model, path, format="safetensors", dtype=torch.float16)
    assert_type(mm.load(path, into=model, strict=False), torch.nn.Linear)
    assert_type(mm.load(path, framework="numpy", mmap=True), Any)
    state: dict[str, Any] = {"model": model, "step": 0}
    assert_type(mm.load(path, into=state), dict[str, Any])
    assert_type(mm.load(path, into={"model": model}), dict[str, torch.nn.Linear])
    assert_type(mm.load(path, into=[model]), list[torch.nn.Linear])
    assert_type(mm.load(path, into=(model, 0)), tuple[torch.nn.Linear, int])
    assert_type(mm.transfer(path, state), dict[str, Any])
    assert_type(mm.transfer(path, model), torch.nn.Linear)
    assert_type(mm.transfer(model, path), Path)
    assert_type(mm.match(path, model), mm.Match)


def descs_stand_for_new_tensors(desc: mm.Desc) -> None:
    assert_type(mm.load("raw.bin", into=desc), mm.Tensor)
    assert_type(mm.load("raw.bin", into=[desc], format="raw"), list[mm.Tensor])
    assert_type(mm.load("raw.bin", into=(desc, desc)), tuple[mm.Tensor, ...])
    assert_type(mm.load("raw.bin", into={"w": desc}), dict[str, mm.Tensor])
    assert_type(mm.transfer("raw.bin", desc), mm.Tensor)
    assert_type(mm.transfer("raw.bin", {"w": desc}), dict[str, mm.Tensor])


def files_of_every_kind(store: mm.Store, connection: socket.socket, group: zarr.Group) -> None:
    with open("a.mms", "r+b") as plain, gzip.open("a.gz") as packed:
        for file in ("a.mms", store, connection, plain, packed, io.BytesIO(), sys.stdin.buffer):
            mm.save(mm.load(file), file)
        mm.map_tensor(plain, dtype="uint8")
    with tempfile.NamedTemporaryFile() as temporary:
        mm.map_tensor(temporary, mm.Desc(3), "w")
        mm.save(mm.load(temporary), temporary)
    mm.load(group)
    mm.open(group)
    zarr.open_group(store.as_zarr(), mode="r")


def tensors(x: mm.Tensor) -> None:
    assert_type(x[1:], mm.Tensor)
    assert_type(x[...], mm.Tensor)
    assert_type(x[0], mm.Tensor | Any)
    assert_type(x[0, ::2, None], mm.Tensor | Any)
    assert_type(x[[0, 2]], Array)
    assert_type(x[np.arange(2)], Array)
    assert_type(x[:, [0, 2]], Array)
    assert_type(x.numpy(), Array)
    assert_type(x.torch(), torch.Tensor)
    x[0][1] *= float(x[0, 0])
    assert_type(mm.repack(x, "nhwc"), mm.Tensor)
    assert_type(mm.batches(x, size=2), Iterator[mm.Tensor])
    for images, labels in mm.batches(x, np.arange(4), size=2):
        assert_type(images, mm.Tensor)
        assert_type(labels, mm.Tensor)


def results_have_names(model: torch.nn.LSTM) -> None:
    assert_type(mm.__version__, str)
    with mm.map_network("live.mms", model, "a") as mapped:
        assert_type(mapped, mm.MappedNetwork)
        assert_type(mapped.resumed, bool)
        assert_type(mapped.store["weight"], mm.Tensor)
        assert_type(mapped.store.verify(), mm.VerifyReport)
    with mm.Checkpoints("run", best="accuracy", mode="max") as checkpoints:
        assert_type(checkpoints.restore(model), int | None)
    weights, spec = model.state_dict(), rnn.Spec("lstm", 2, 3)
    assert_type(rnn.pack(weights, spec, "cudnn"), Array)
    assert_type(rnn.pack(weights, spec, "keras"), list[Array])
    assert_type(rnn.pack(weights, spec, "onednn", stacked=True), dict[str, Array])


def mistakes(x: mm.Tensor, model: torch.nn.Linear) -> None:
    mm.open("a.mms", "rb")  # type: ignore[arg-type]
    mm.open(io.BytesIO())  # type: ignore[arg-type]
    mm.map_tensor("a.bin", mode="w+")  # type: ignore[arg-type]
    mm.map_network("a.mms", model, "rw")  # type: ignore[arg-type]
    mm.Checkpoints("run", mode="best")  # type: ignore[arg-type]
    mm.save("a.mms", model)  # type: ignore[arg-type]
    mm.save(model, io.StringIO())  # type: ignore[arg-type]
    mm.save(model, "a.gguf", format="gguf")  # type: ignore[arg-type]
    mm.load(b"bytes")  # type: ignore[call-overload]
    mm.load("a.mms", framework="pt")  # type: ignore[call-overload]
    mm.load("a.mms", into=model, mmap=True)  # type: ignore[call-overload]
    mm.load("a.mms", into=model, stict=False)  # type: ignore[call-overload]
    rnn.Spec("rnn", 2, 3)  # type: ignore[arg-type]
    x["weight"]  # type: ignore[call-overload]
    x[0].cuda()  # type: ignore[union-attr]
