"""`load`: verified copies of what a file holds, as new objects or into existing ones."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from mmstore.api.bases import base_contents
from mmstore.api.location import (
    Location,
    PathLocation,
    StoreLocation,
    locate,
    reading,
    resolve,
)
from mmstore.api.repack import zeros
from mmstore.api.save import write
from mmstore.api.store import Store
from mmstore.buffers.base import CPU
from mmstore.buffers.devices import as_device
from mmstore.contents.names import Globs, Names, Rename
from mmstore.contents.select import Choice, as_choice, narrow, only
from mmstore.contents.table import Contents
from mmstore.contents.tree import children, references
from mmstore.contents.unknown import check_known
from mmstore.errors import Error, StaleError, UnsupportedError
from mmstore.formats.links import against
from mmstore.formats.raw import Template
from mmstore.formats.registry import loadable
from mmstore.layout.desc import Desc
from mmstore.optional import import_torch
from mmstore.state.allocate import FRAMEWORKS, TORCH_KINDS, build_arrays
from mmstore.state.patch import or_target
from mmstore.state.restore import fill
from mmstore.state.unflatten import Rebuilder, Values
from mmstore.system.file import closing_on_error

_ATTEMPTS = 5  # at loading a file that a writer keeps changing in place


@closing_on_error
def load(
    file: Any,
    *,
    into: Any = None,
    format: str | None = None,
    at: str | None = None,
    root: str | None = None,
    rename: Rename | None = None,
    exclude: Globs | None = None,
    select: str | Iterable[str] | None = None,
    framework: str | None = None,
    device: Any = None,
    dtype: Any = None,
    mmap: bool = False,
    verify: bool = True,
    strict: bool = True,
    rebuild: bool = False,
    base: Any = None,
) -> Any:
    """Return verified copies of what a path, a binary stream or a `Store` holds.

    `into` fills existing objects and returns them; they change only once everything has matched
    and verified. `at` names a snapshot, and `select` gives name globs. `mmap` gives unverified
    copy-on-write views. Without `strict`, `into` may have more or fewer tensors than the file.
    `rebuild` makes networks of stock and registered classes again, where they would be dicts.
    `device` is where new tensors go. Of `into`, only meta tensors go there; the rest stay put.
    `dtype` is as for `save`. A cast to the dtypes of `into` may round one floating type to another,
    and raises `MismatchError` if a value would change in any other way.

    `root` takes one entry as the top, `rename` maps name prefixes or is a function of the name,
    and the globs in `exclude` leave names out of the file and of `into`. They apply in that order,
    before `select`, and each must match something. With `into`, either side may be alone in having
    DDP, `DataParallel` or `torch.compile`.

    A delta needs its base: `base` if that is given, or else the file that it names, if that is in
    its directory, or else `into`, of which only the changed elements are then written. Any other
    base raises `MismatchError`.

    The format is known by its content. Raw bytes are read as the `Desc`s in `into`, which gives
    `Tensor`s, or with `format="raw"` into a network of exactly their size.
    """
    device = as_device(device)
    if device not in (None, CPU) and mmap:
        raise UnsupportedError(f"a file cannot be mapped on {device}; leave out `mmap`")
    choice = as_choice(dtype)
    if framework not in (None, *FRAMEWORKS):
        raise UnsupportedError(f"framework {framework!r} is not one of {', '.join(FRAMEWORKS)}")
    if into is not None and (framework or mmap or rebuild or choice is not None):
        raise UnsupportedError(
            "`into` keeps its own classes, dtypes and memory; "
            "leave out framework, dtype, mmap and rebuild"
        )
    if rebuild and framework:
        raise UnsupportedError("a rebuilt network has the framework it was saved with")
    select = select if isinstance(select, str | None) else list(select)
    names = Names.of(root, rename, exclude)
    into, raw = raw_template(into, format)
    options = select, framework, device, choice, mmap, verify, strict, rebuild, base
    return _Load(into, raw, format, at, names, *options).run(resolve(file))


class _Load(NamedTuple):
    """The options of `load`. `raw` says how to read raw bytes."""

    into: Any
    raw: Template | None
    format: str | None
    at: str | None
    names: Names
    select: str | list[str] | None
    framework: str | None
    device: str | None
    dtype: Choice
    mmap: bool
    verify: bool
    strict: bool
    rebuild: bool
    base: Any

    def run(self, file: Location) -> Any:
        """Return what `load` does."""
        for _ in range(0 if isinstance(file, StoreLocation) else _ATTEMPTS - 1):
            try:
                return self._attempt(file)
            except StaleError:
                continue
        return self._attempt(file)

    def _attempt(self, file: Location) -> Any:
        mode = "c" if self.mmap else "r"
        with reading(file, self.at, mode, format=self.format, raw=self.raw) as contents:
            return self._take(contents)

    def _take(self, contents: Contents) -> Any:
        into, names, select = self.into, self.names, self.select
        if self.base is not None:
            path = origin.name if isinstance(origin := locate(self.base), PathLocation) else None
            contents = against(contents, path, functools.partial(base_contents, self.base))
        own = None
        if isinstance(into, Store):
            contents, own = or_target(contents, functools.partial(base_contents, into))
        elif into is not None:
            options: Any = {"strict": self.strict, "verify": self.verify, "device": self.device}
            return fill(contents, into, names=names, select=select, **options)
        contents = names.apply_with_casts(contents, self.dtype)
        if select is not None:
            contents = narrow(contents, select)
        if into is None:
            return self._build(contents)
        if own:
            own.follow_names(contents)
        write(contents, into)
        return into

    def _build(self, contents: Contents) -> Any:
        structure = contents.whole_structure()
        check_known(Contents({}, structure, name=contents.name))  # before gigabytes are read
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
        if set(contents.table.kinds).intersection(TORCH_KINDS):
            import_torch()
    except UnsupportedError:
        return "numpy"
    return None


def raw_template(into: Any, format: str | None) -> tuple[Any, Template | None]:
    """Return `into`, with a new tensor for each if it is `Desc`s, and how to read raw bytes."""
    if format not in (None, *loadable()):
        raise UnsupportedError(f"format {format!r} is not one of {', '.join(loadable())}")
    if into is None or isinstance(into, Store):
        if format == "raw":
            raise UnsupportedError(
                "raw bytes do not say what they hold; pass a network or a list of Descs as `into`"
            )
        return into, None
    made = _from_descs(into)
    into = into if made is None else made
    if format != "raw" and (format or made is None):
        return into, None
    return into, Template(into, is_named=format == "raw", is_described=made is not None)


def _from_descs(into: Any) -> Any:
    """Return zeros for a `Desc` or for a list, tuple or dict of them, and otherwise `None`."""
    if isinstance(into, Desc):
        return zeros(into)
    if type(into) not in (list, tuple, dict) or not into:
        return None
    if not all(isinstance(part, Desc) for _, part in children(into)):
        return None
    made = {key: zeros(desc) for key, desc in children(into)}
    return made if type(into) is dict else type(into)(made.values())
