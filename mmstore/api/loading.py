"""Carrying out a `load` whose arguments have been checked."""

from contextlib import closing
from typing import Any, NamedTuple

from mmstore.api.engines import Engine, check_only_save, open_path
from mmstore.api.opening import path_of
from mmstore.api.sources import contents_of, is_local, reading
from mmstore.api.store import Store
from mmstore.api.targets import write
from mmstore.contents.select import Choice, narrow, only, with_casts
from mmstore.contents.table import Contents
from mmstore.contents.tree import references
from mmstore.errors import Error, StaleError, UnsupportedError
from mmstore.formats.raw import Template
from mmstore.optional import import_torch
from mmstore.state.allocate import TORCH_KINDS, build_arrays
from mmstore.state.restore import fill
from mmstore.state.unflatten import Rebuilder, Values

_ATTEMPTS = 5  # at loading a file that a writer keeps changing in place


class Load(NamedTuple):
    """The options of `load`. `raw` says how to read raw bytes."""

    into: Any
    raw: Template | None
    format: str | None
    at: str | None
    select: str | list[str] | None
    framework: str | None
    device: str | None
    dtype: Choice
    mmap: bool
    verify: bool
    strict: bool
    rebuild: bool

    def run(self, file: Any) -> Any:
        """Return what `load` does."""
        for _ in range(0 if isinstance(file, Store) else _ATTEMPTS - 1):
            try:
                return self._attempt(file)
            except StaleError:
                continue
        return self._attempt(file)

    def _attempt(self, file: Any) -> Any:
        mode = "c" if self.mmap else "r"
        if not is_local(file):
            with reading(file, self.at, mode, format=self.format, raw=self.raw) as contents:
                return self._take(contents)
        return self._take_and_close(open_path(path_of(file), mode, self.at, self.raw))

    def _take_and_close(self, engine: Engine) -> Any:
        with closing(engine):
            check_only_save(engine)
            with contents_of(engine, self.format) as contents:
                return self._take(contents)

    def _take(self, contents: Contents) -> Any:
        # Before the selection, which may leave out what shows a tensor to be an optimizer's.
        into, contents = self.into, with_casts(contents, self.dtype)
        if self.select is not None:
            contents = narrow(contents, self.select, gaps=not isinstance(into, Store | None))
        if into is None:
            return self._build(contents)
        if isinstance(into, Store):
            write(contents, into)
            return into
        return fill(contents, into, strict=self.strict, verify=self.verify, device=self.device)

    def _build(self, contents: Contents) -> Any:
        structure = contents.whole_structure()
        wanted = only(contents, set(references(structure, recipes=self.rebuild)))
        kind = self.framework or (None if self.rebuild else _framework_for(wanted))
        verify = self.verify and not self.mmap
        arrays = build_arrays(wanted, kind, share=self.mmap, verify=verify, device=self.device)
        tensor = arrays.__getitem__
        try:
            return (Rebuilder(tensor) if self.rebuild else Values(tensor, kind)).decode(structure)
        except Error as error:
            error.args = (f"{contents.name}: {error}",)
            raise


def _framework_for(contents: Contents) -> str | None:
    """Return `"numpy"` if some tensors are torch's and torch is not installed."""
    try:
        if any(item.kind in TORCH_KINDS for item in contents.items.values()):
            import_torch()
    except UnsupportedError:
        return "numpy"
    return None
