"""Getting the engine behind a `Store`: for a path and a mode, or for the same files again."""

import os
from contextlib import suppress
from typing import Any

from mmstore.api.engines import Engine, is_zarr, open_engine, open_path, open_zarr
from mmstore.api.foreign import Foreign
from mmstore.contents.table import Contents
from mmstore.errors import UnsupportedError, an
from mmstore.files.local import LocalFile
from mmstore.files.stream import is_url, on_disk
from mmstore.formats import detect, impostors
from mmstore.native.one_pass import write_one_pass
from mmstore.native.reader import Reader
from mmstore.native.writer import Writer
from mmstore.system.atomic_file import AtomicFile, lock_path

MODES = ("r", "r+", "a", "w", "x", "c")


def engine_for(path: Any, mode: str, at: str | None) -> Engine:
    """Return the reader or the writer for the arguments of `open`."""
    check_mode(mode)
    if is_zarr(path):
        if mode not in ("r", "c"):
            raise not_native(str(path))
        return open_zarr(path, mode, at)
    path = path_of(path)
    if mode in ("r", "c"):
        return open_path(path, mode, at)
    # A missing path may be a prefix, but in mode "a" it is a store to create.
    is_other = os.path.isdir(path) or (mode == "r+" and not os.path.exists(path))
    if mode in ("r+", "a") and is_other and detect.path_format(path):
        raise not_native(path)
    if at is not None:
        raise UnsupportedError(f"snapshot {at!r} cannot be changed; use mode 'r', or rollback")
    if mode in ("w", "x") or (mode == "a" and not os.path.exists(path)):
        try:
            return _create(path, exclusive=mode != "w")
        except FileExistsError:
            if mode != "a":
                raise
    file, lock = lock_path(path)
    try:
        head = detect.head_of(LocalFile(file))
        if mode == "a" and not head:  # as `tempfile` makes them
            return _create(path, locked=True)
        if not detect.is_native(head):
            if head.startswith(detect.GZIP) or detect.file_format(head, path)[0]:
                raise not_native(path)
            raise impostors.unrecognised(head, path)
        kept, lock = lock, None  # type: ignore[assignment]
        return Writer(file, kept)
    finally:
        if lock:
            lock.release()


def origin_of(engine: Engine) -> Any:
    """Return what was opened to get `engine`, in one of the forms that `Foreign` describes."""
    origin = engine.origin if isinstance(engine, Foreign) else engine.local
    return on_disk(origin) if isinstance(origin, LocalFile) else origin


def again(engine: Engine, mode: str, at: str | None) -> Engine:
    """Return another reader of what `engine` was read from."""
    origin = engine.origin if isinstance(engine, Foreign) else engine.local
    if isinstance(origin, LocalFile):
        return open_engine(fresh_image(origin, mode), engine.at if at is None else at)
    if isinstance(origin, str):
        return open_path(origin, mode, at)
    return open_zarr(origin[0], mode, at)


def fresh_image(local: LocalFile, mode: str = "r") -> LocalFile:
    """Return the same file as it is now. After a copy-up, overlayfs still maps the lower one."""
    return LocalFile(local.file.current(), mode)


def refreshed(engine: Engine, path: str, *, is_reborn: bool) -> Engine | None:
    """Bring `engine` up to date, or return a new one if other files are at `path` by now.

    `is_reborn` says that the time of birth has changed, which is the only sign of a copy-up.
    """
    origin, mode = origin_of(engine), engine.local.mode
    if isinstance(origin, LocalFile):
        is_same = not is_reborn and origin.file.is_at(path)
        if not (mode == "r+" or engine.at is not None or is_same):
            with suppress(FileNotFoundError):
                return open_path(path, mode, None)
        if isinstance(engine, Reader):
            engine.refresh()
    elif isinstance(engine, Foreign):
        with suppress(FileNotFoundError):
            new = again(engine, mode, None)
            # Mode "c" has private changes to keep while the files are the same.
            if mode == "r" or not (
                isinstance(new, Foreign) and new.identity() == engine.identity()
            ):
                return new
    return None


def path_of(file: Any) -> str:
    """Return a local path as text."""
    if is_url(file):
        raise UnsupportedError(
            f"{file} is a URL, and only a local file can be mapped; read it with `load`, "
            "or copy it here with `transfer`"
        )
    if not isinstance(file, str | os.PathLike):
        raise UnsupportedError(
            f"expected a path, got {an(type(file).__name__)}; a file's bytes go in an io.BytesIO, "
            "which `load` reads"
        )
    return os.fsdecode(file)


def check_mode(mode: str) -> None:
    """Refuse an unknown mode."""
    if mode not in MODES:
        raise UnsupportedError(f"mode {mode!r} is not one of {', '.join(map(repr, MODES))}")


def not_native(name: str) -> UnsupportedError:
    """Return the error for an attempt to change a foreign file."""
    return UnsupportedError(
        f"{name} is not a native file, so it opens only with mode 'r' or 'c'. "
        "Convert it with mmstore.transfer(path, 'new.mms')"
    )


def _create(path: str, *, exclusive: bool = False, locked: bool = False) -> Writer:
    with AtomicFile(path, exclusive=exclusive, locked=locked) as replacement:
        write_one_pass(replacement.file, Contents({}), [])
        replacement.publish()
        return Writer(*replacement.keep())
