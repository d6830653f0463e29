"""What runs in the child process: every call to h5py. It imports nothing of mmstore's.

It has no file. It asks the parent for each range of bytes, and follows only hard links.
"""

import functools
import io
import math
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np

_SECONDS = 2  # of CPU time for one object, which takes a few milliseconds
_MAX_SECONDS = 20  # in a large file, where one group may have a million links
_BYTES_PER_SECOND = 2 << 20  # that even the slowest filter exceeds
_CHUNKS_PER_SECOND = 2000
_MEMORY = 512 << 20  # for the library's caches and one object
_CACHE = 128 << 20  # of decoded chunks
_PAGE, _PAGES = 32 << 10, 256  # of the file, kept since headers come a few bytes at a time
_MAX_SELECTED = 4096  # chunks in one read, since the library takes kilobytes for each
_MAX_CHUNK = 2 << 30
_MAX_VALUES = 2**23  # in the attributes and the text of a file
_MAX_TEXT = 16 << 20  # bytes in the datasets of a file, as for other formats
_MAX_ATTRIBUTES = 256 << 20
_MAX_LINKS = 2**20
_MAX_DEPTH = 100


class _Remote(io.RawIOBase):
    def __init__(self, channel: Any, size: int) -> None:
        self._channel, self._size, self._at = channel, size, 0
        self._page = functools.lru_cache(_PAGES)(self._fetch_page)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer)
        count = max(0, min(len(out), self._size - self._at))
        number, start = divmod(self._at, _PAGE)
        if start + count > _PAGE:
            self._fetch(out[:count], self._at)
        elif count:
            out[:count] = self._page(number)[start : start + count]
        out[count:] = bytes(len(out) - count)  # as the library's own drivers do
        self._at += count
        return count

    def _fetch_page(self, number: int) -> memoryview:
        page = memoryview(bytearray(min(_PAGE, self._size - number * _PAGE)))
        self._fetch(page, number * _PAGE)
        return page

    def _fetch(self, out: memoryview, start: int) -> None:
        self._channel.send(("read", start, len(out)))
        self._channel.receive_into(out)


class _Walk:
    """Describes each object once, under its address. `objects` starts with the root."""

    def __init__(self, file: Any, size: int, allow: Callable[[float, int], None]) -> None:
        self.objects: dict[int, dict[str, Any]] = {}
        self._allow, self._links, self._values, self._text, self._bytes = allow, 0, 0, 0, 0
        self._refused_text = 0  # bytes that were read only to find that there are too many
        self._seconds = min(_SECONDS + size / _BYTES_PER_SECOND, _MAX_SECONDS)
        allow(self._seconds, _MEMORY + 4 * min(size, _MAX_ATTRIBUTES))
        root = h5py.h5o.open(file.id, b"/")
        self._add(root, h5py.h5o.get_info(root).addr, ())

    def _add(self, handle: Any, address: int, path: tuple[bytes, ...]) -> None:
        self._allow(self._seconds, 0)
        found = self.objects[address] = {"kind": "other", "attrs": {}}
        if isinstance(handle, h5py.h5d.DatasetID):
            dataset = h5py.Dataset(handle, readonly=True)
            found.update(self._dataset(dataset), attrs=self._attrs(dataset), path=b"/".join(path))
        elif isinstance(handle, h5py.h5g.GroupID):
            found.update(kind="group", attrs=self._attrs(h5py.Group(handle)), links={})
            names: list[bytes] = []
            order = handle.get_create_plist().get_link_creation_order()
            index = h5py.h5.INDEX_CRT_ORDER if order else h5py.h5.INDEX_NAME
            handle.links.iterate(names.append, idx_type=index)
            self._links += len(names)
            if self._links > _MAX_LINKS or len(path) >= _MAX_DEPTH:
                raise ValueError(f"past the limit of {_MAX_LINKS:,} links or {_MAX_DEPTH} levels")
            for name in names:
                if b"/" in name:  # the library would take it for a path, and follow any link in it
                    raise ValueError(f"a link is named {name!r}")
                found["links"][name] = self._link(handle, name, path)

    def _link(self, group: Any, name: bytes, path: tuple[bytes, ...]) -> int | bytes | str:
        """Return the address of a hard link, the path of a soft one, or what else it is."""
        info = group.links.get_info(name)
        if info.type == h5py.h5l.TYPE_SOFT:
            return bytes(group.links.get_val(name))
        if info.type != h5py.h5l.TYPE_HARD:
            return "is an external link, to another file, which mmstore never follows"
        if info.u not in self.objects:
            self._add(h5py.h5o.open(group, name), info.u, (*path, name))
        return int(info.u)

    def _dataset(self, dataset: Any) -> dict[str, Any]:
        handle, plist = dataset.id, dataset.id.get_create_plist()
        if plist.get_layout() == h5py.h5d.VIRTUAL:  # even its shape could open other files
            return _refusal((), "is a virtual dataset, whose sources mmstore never opens")
        if (shape := dataset.shape) is None:
            return {"kind": "value", "value": None}
        if plist.get_external_count():
            return _refusal(shape, "has external storage, which mmstore never opens")
        try:
            dtype = dataset.dtype
        except (TypeError, ValueError):
            return _refusal(shape, "has a type that NumPy lacks")
        for code in [plist.get_filter(at)[0] for at in range(plist.get_nfilters())]:
            if not h5py.h5z.filter_avail(code):
                return _refusal(shape, f"needs filter {code}, a plug-in, and mmstore loads none")
        chunk = math.prod(dataset.chunks or (0,)) * dtype.itemsize
        if chunk > _MAX_CHUNK:
            return _refusal(shape, f"has chunks past the limit of {_MAX_CHUNK:,} bytes")
        if h5py.check_string_dtype(dtype):
            return self._strings(dataset)
        if dtype.hasobject or dtype.names or dtype.subdtype:
            return _refusal(shape, "has a compound, array, reference or variable-length type")
        nbytes = math.prod(shape) * dtype.itemsize
        is_plain = (
            plist.get_layout() == h5py.h5d.CONTIGUOUS
            and handle.get_storage_size() == nbytes > 0
            and handle.get_type() == h5py.h5t.py_create(dtype, logical=True)
        )
        offset = handle.get_offset() if is_plain else None
        found = {"shape": shape, "dtype": dtype.str, "offset": offset, "chunks": dataset.chunks}
        return {"kind": "array", **found}

    def _strings(self, dataset: Any) -> dict[str, Any]:
        refusal = _refusal(dataset.shape, f"is text past the limit of {_MAX_TEXT:,} bytes a file")
        count = math.prod([n or 1 for n in dataset.shape])
        least = count * max(8, dataset.dtype.itemsize)
        if self._text + least > _MAX_TEXT or self._refused_text > 8 * _MAX_TEXT:
            return refusal
        self._allow(self._seconds + count / _CHUNKS_PER_SECOND, 0)
        strings = np.asarray(dataset[()], object)
        nbytes = sum([max(8, len(string)) for string in strings.flat])
        if self._text + nbytes > _MAX_TEXT:
            self._refused_text += max(least, nbytes)
            return refusal
        self._text += nbytes
        info = h5py.check_string_dtype(dataset.dtype)
        is_text = info.length is None or info.encoding == "utf-8"
        return {"kind": "value", "value": _plain(strings.tolist(), is_text)}

    def _attrs(self, owner: Any) -> dict[str | bytes, Any]:
        """Return the attributes. One that has no plain form, such as a reference, is `...`."""
        attrs: dict[str | bytes, Any] = {}
        for name in owner.attrs if len(owner.attrs) else ():
            self._allow(self._seconds, 0)
            try:
                value = owner.attrs[name]
            except (TypeError, KeyError, ValueError) as error:
                # h5py says this of a long double that is wider than this machine's.
                if isinstance(error, ValueError) and "Insufficient precision" not in str(error):
                    raise
                attrs[name] = ...
                continue
            array = np.asarray(value, object if isinstance(value, str) else None)
            self._values += math.prod([n or 1 for n in array.shape])
            self._bytes += array.nbytes + sum(
                [len(v) for v in array.flat if isinstance(v, str)] if array.dtype == object else []
            )
            if self._values > _MAX_VALUES or self._bytes > _MAX_ATTRIBUTES:
                raise ValueError(f"its attributes are past the limit of {_MAX_VALUES:,} values")
            is_text = array.dtype.kind != "V" or bool(array.dtype.names)  # or else it is opaque
            attrs[name] = None if isinstance(value, h5py.Empty) else _plain(array.tolist(), is_text)
        return attrs


def _refusal(shape: tuple[int, ...], cause: str) -> dict[str, Any]:
    return {"kind": "refused", "shape": shape, "cause": cause}


def _plain(value: Any, is_text: bool) -> Any:
    if isinstance(value, np.ndarray):
        return _plain(value.tolist(), is_text)
    if isinstance(value, list | tuple):
        parts = [_plain(part, is_text) for part in value]
        return ... if any(part is ... for part in parts) else type(value)(parts)
    if isinstance(value, bytes):
        try:
            return value.decode() if is_text else bytes(value)
        except UnicodeDecodeError:
            return bytes(value)
    return value if type(value) in (bool, int, float, complex, str) else ...


def _read(dataset: Any, boxes: list[Any], allow: Callable[[float, int], None]) -> list[Any]:
    """Return the bytes of each box, given as a corner and a shape."""
    chunks, width = dataset.chunks or dataset.shape, dataset.dtype.itemsize
    chunk = math.prod(chunks) * width if dataset.chunks else 0
    pieces = []
    for corner, shape in boxes:
        spans = zip(corner, shape, chunks, strict=True)
        counts = [(at + n - 1) // step - at // step + 1 for at, n, step in spans]
        if math.prod(counts) > _MAX_SELECTED:
            axis = next(axis for axis, n in enumerate(shape) if n > 1)  # which keeps the order
            half = shape[axis] // 2
            first, second, start = list(shape), list(shape), list(corner)
            first[axis], second[axis], start[axis] = half, shape[axis] - half, corner[axis] + half
            pieces += _read(dataset, [(corner, first), (start, second)], allow)
            continue
        nbytes = math.prod(shape) * width
        work = (nbytes + math.prod(counts) * chunk) / _BYTES_PER_SECOND
        allow(2 * _SECONDS + work, _MEMORY + 2 * nbytes + 6 * chunk)
        key = tuple([slice(at, at + n) for at, n in zip(corner, shape, strict=True)])
        pieces.append(np.asarray(dataset[key], dataset.dtype).reshape(-1).view(np.uint8))
    return pieces


def _decode_stored(dataset: Any, allow: Callable[[float, int], None]) -> None:
    """Decode each chunk that is in the file, by reading one element of it."""
    corners = [tuple([n - 1 for n in dataset.shape])]
    if dataset.chunks:
        allow(_MAX_SECONDS, _MEMORY)
        dataset.id.chunk_iter(lambda chunk: corners.append(chunk.chunk_offset))
    for corner in corners:
        _read(dataset, [(corner, (1,) * len(corner))], allow)


def main(channel: Any, allow: Callable[[float, int], None]) -> None:
    """Answer requests until the parent goes. The last file and dataset stay open, with caches."""
    file: Any = None
    token = path = dataset = None
    while True:
        wanted, size, request = channel.receive()
        pieces, answer = [], None
        try:
            allow(_SECONDS, _MEMORY)
            if wanted != token:
                token = path = dataset = None
                if file is not None:
                    file.close()
                file, token = h5py.File(_Remote(channel, size), "r", rdcc_nbytes=_CACHE), wanted
            if request is None:
                answer = _Walk(file, size, allow).objects
            else:
                if request[0] != path:
                    dataset, path = file[request[0]], request[0]
                if request[1] is None:
                    _decode_stored(dataset, allow)
                else:
                    pieces = _read(dataset, request[1], allow)
        except Exception as error:  # h5py has no one class for a damaged file
            channel.send(("failed", str(error)[:300] or type(error).__name__))
            continue
        allow(0, _MEMORY << 3)
        channel.send(("done", answer, sum([piece.size for piece in pieces])))
        for piece in pieces:
            channel.send_bytes(piece)
        del pieces, answer
