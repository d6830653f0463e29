"""The path from a delta to its base: what is recorded, and when a load may follow it."""

import errno
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from mmstore.buffers.mapped import FileBuffer
from mmstore.contents.table import Contents
from mmstore.copy.base import Base
from mmstore.copy.decode import MAX_DELTAS, CodedBuffer, base_of, lineage, too_deep, with_base
from mmstore.errors import Error, MissingBaseError, UnknownNameError
from mmstore.files.local import LocalFile
from mmstore.files.stream import is_url, on_disk
from mmstore.formats.registry import detect
from mmstore.native.records import BaseLink
from mmstore.system.names import is_reserved

# In a URL these could lead out of its directory, or to another protocol or host.
_ESCAPE = re.compile(r"^/|(^|/)\.\.(/|$)|[:?#%\\*\[]")
_LOGIN, _QUERY = re.compile(r"(?<=://)[^/]*@"), re.compile(r"[?#].*", re.DOTALL)  # may be secret
_LONGEST = 4096  # characters, as PATH_MAX; resolving a path takes time as the square of its length
_NO_FILE = (errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


def link_to(base: str | None, delta: str | None, at: str | None = None) -> BaseLink:
    """Return what a delta records of its base. Each is a path, a URL, or `None` if it has none.

    >>> link_to("s3://b/run/old/a.mms", "s3://b/run/b.mms").path
    'old/a.mms'
    >>> link_to("https://key@host/a.mms?token=x", "b.mms").path
    'a.mms'
    """
    if base is None:
        return BaseLink()
    if delta is not None and not (is_url(base) or is_url(delta)):
        folder, real = os.path.dirname(os.path.realpath(delta)), os.path.realpath(base)
        # Not through a link, which may be pointed anew. But the hub's cache has no other names.
        above, last = os.path.split(os.path.abspath(base))
        kept = real if _is_in(real, folder) else os.path.join(os.path.realpath(above), last)
        try:
            path = os.path.relpath(kept, folder).replace(os.sep, "/")
        except ValueError:  # no relative path leads to another drive
            path = last
    else:
        folder = _url_folder(delta) if delta is not None and is_url(delta) else ""
        is_beside = folder and base.startswith(folder)
        if is_url(base):
            path = _QUERY.sub("", base[len(folder) :] if is_beside else _LOGIN.sub("", base))
        else:
            path = os.path.abspath(base)
        path = path if is_beside else os.path.basename(path.rstrip("/"))
    return BaseLink(path.encode(errors="replace").decode(), at)


class Trail(NamedTuple):
    """The `link` in the delta called `name`, which is at `place`, `depth` deltas down a chain.

    `open` reads a path or a URL at a snapshot. `allowed` is a path that the caller has passed.
    """

    name: str
    link: BaseLink
    place: str | None
    open: Callable[[str, str | None], Contents]
    depth: int = 0
    allowed: str | None = None

    def follow(self) -> Contents:
        """Return the base, or raise `MissingBaseError`."""
        if self.depth == MAX_DELTAS:
            raise too_deep(self.name)
        path = self.allowed if self._is_at(self.allowed) else self._inside()
        if path is None:
            raise self._missing(self._why_not_followed())
        try:
            contents = self.open(path, self.link.at)
        except OSError as error:
            if not (isinstance(error, FileNotFoundError) or error.errno in _NO_FILE):
                raise
            raise self._missing(f"and {path[:1000]} is missing") from None
        except UnknownNameError as error:
            raise self._missing(f"and {error}") from None
        if isinstance(base := base_of(contents), LinkedBase):
            deeper = base.trail._replace(depth=self.depth + 1, allowed=self.allowed)
            return with_base(contents, LinkedBase(deeper))
        return contents

    def leads_to(self, path: str) -> bool:
        """Return whether `path` is this link's file, or one down the chain that needs passing."""
        if self._is_at(path):
            return not (self.depth and self._inside())
        try:
            base = base_of(self.follow())
        except (Error, OSError):
            return False
        return isinstance(base, LinkedBase) and base.trail.leads_to(path)

    def _folders(self) -> list[str]:
        """Return where a local delta is: by the name that it was given, and past any link."""
        if self.place is None or is_url(self.place):
            return []
        given = os.path.realpath(os.path.dirname(self.place))
        return [os.path.dirname(os.path.realpath(self.place)), given]

    def paths(self) -> list[str]:
        """Return where on a disk the link may lead."""
        path = self.link.path
        # Even resolving a path on another machine's share would log in to that machine.
        if path is None or len(path) > _LONGEST or os.path.splitdrive(path)[0] or is_reserved(path):
            return []
        return [os.path.join(folder, path) for folder in self._folders()]

    def _is_at(self, other: str | None) -> bool:
        return other is not None and os.path.realpath(other) in map(os.path.realpath, self.paths())

    def _inside(self) -> str | None:
        """Return where the link leads, unless that is outside the directory or the delta itself."""
        path, place = self.link.path, self.place
        if path is None or place is None:
            return None
        if is_url(place):
            url = _url_folder(place) + path
            return None if _ESCAPE.search(path) or url == place else url
        found = [
            each
            for each in self.paths()
            if (real := os.path.realpath(each)) != os.path.realpath(place)
            and any(_is_in(real, folder) for folder in self._folders())
        ]
        return next(filter(os.path.exists, found), next(iter(found), None))

    def _why_not_followed(self) -> str:
        if self.link.path is None:
            return "not a file"
        if self.place is None:
            return "and a stream has no directory to look in"
        if self._is_at(self.place):
            return "whose place it has taken"
        if any(map(os.path.islink, self.paths())) and not self.link.path.startswith("../"):
            return "a link that leads outside its directory, and so is not opened unasked"
        return "which is outside its directory, and so is not opened unasked"

    def _missing(self, cause: str) -> MissingBaseError:
        path = self.link.path
        base = "a network in memory" if path is None else repr(path[:1000])
        how = f"base=mmstore.open({self.name!r}, base=...)" if self.depth else "`base`"
        error = MissingBaseError(
            f"{self.name} is a delta against {base}, {cause}. Pass that as {how}"
        )
        error.is_file = path is not None
        return error


class LinkedBase(Base):
    """The base that a delta's own link leads to."""

    def __init__(self, trail: Trail) -> None:
        super().__init__(trail.name, trail.follow)
        self.trail = trail


def against(contents: Contents, path: str | None, get: Callable[[], Contents]) -> Contents:
    """Return a delta's contents over the base that a caller has passed, which may have a `path`.

    Raises `MissingBaseError` now, so that nothing else is taken for it.
    """
    if (old := base_of(contents)) is None:
        return contents

    def given() -> Contents:
        try:
            return get()
        except FileNotFoundError as error:
            raise MissingBaseError(
                f"{old.name} is a delta, and its base is missing: {error}"
            ) from None

    if path and isinstance(old, LinkedBase) and not is_url(path) and old.trail.leads_to(path):
        contents = with_base(contents, LinkedBase(old.trail._replace(allowed=path)))
    else:
        contents = with_base(contents, Base(old.name, given))
    lineage(contents)
    return contents


def files_of(contents: Contents) -> set[str]:
    """Return the paths and the URLs of the files that are known to hold some of `contents`."""
    buffers = contents.table.unlocated().values()
    found = {
        contents.table.buffers.file,
        *[buffer.local for buffer in buffers if isinstance(buffer, FileBuffer)],
        *[buffer.extent.local for buffer in buffers if isinstance(buffer, CodedBuffer)],
    }
    places = [place_of(local) for local in found if isinstance(local, LocalFile)]
    return {place for place in places if place}


def bases_of(contents: Contents) -> set[str]:
    """Return the paths and the URLs that `contents` need as a delta, as far as the chain leads.

    A recorded path counts even if it is not followed.
    """
    found: set[str] = set()
    with suppress(Error, OSError):
        found.update(_shared_by_ranks(contents.name))
        while base := base_of(contents):
            found.update(base.trail.paths() if isinstance(base, LinkedBase) else ())
            contents = base.contents()
            found.update([contents.name, *files_of(contents), *_shared_by_ranks(contents.name)])
    return found


def _shared_by_ranks(path: str) -> list[str]:
    """Return the bases that lie beside `path`, if that is a sharded checkpoint."""
    if not (os.path.isdir(path) and (found := detect(None, path)) and found.name == "sharded"):
        return []
    home = os.path.dirname(os.path.realpath(path))
    return [os.path.join(home, f.base) for f in found.module.read_index(path).files if f.base]


def place_of(local: LocalFile) -> str | None:
    """Return the URL or the path that a file came from, unless that was a stream."""
    return local.name if is_url(local.name) else on_disk(local).file.path


def _is_in(path: str, folder: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def _url_folder(url: str) -> str:
    return url.partition("?")[0].rpartition("/")[0] + "/"
