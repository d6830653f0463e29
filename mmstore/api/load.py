"""`load`: verified copies of what a file holds, as new objects or into existing ones."""

import functools
from typing import Any, NamedTuple, Never, TypedDict, TypeVar, Unpack, overload

from mmstore.api.bases import base_contents
from mmstore.api.location import (
    FileToLoad,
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
from mmstore.formats.registry import LoadFormat, loadable
from mmstore.interop.torch import using_gpus_of
from mmstore.layout.desc import Desc
from mmstore.optional import import_torch
from mmstore.state.allocate import FRAMEWORKS, TORCH_KINDS, Framework, build_arrays
from mmstore.state.patch import or_target
from mmstore.state.restore import fill
from mmstore.state.unflatten import Rebuilder, Values
from mmstore.system.file import closing_on_error
from mmstore.tensor.tensor import Tensor

_ATTEMPTS = 5  # at loading a file that a writer keeps changing in place

T = TypeVar("T")
Key = TypeVar("Key")
# A container of `Any` would pass for one of `Desc`s. Only it fits `Never`, so an earlier overload
# takes it. mypy keeps to that order only if `AnyDesc` too can stand for `Any`.
Untyped = TypeVar("Untyped", bound=list[Never] | tuple[Never, ...] | dict[Any, Never])
AnyDesc = TypeVar("AnyDesc", bound=Desc)


class _Options(TypedDict, total=False):
    """The options of `load` that go with `into` and without it."""

    format: LoadFormat | None
    at: str | None
    root: str | None
    rename: Rename | None
    exclude: Globs | None
    select: Globs | None
    device: Any
    verify: bool
    strict: bool
    base: Any


@overload
def load(
    file: FileToLoad,
    *,
    into: None = None,
    framework: Framework | None = None,
    dtype: Any = None,
    mmap: bool = False,
    rebuild: bool = False,
    **options: Unpack[_Options],
) -> Any: ...
@overload
def load(file: FileToLoad, *, into: Untyped, **options: Unpack[_Options]) -> Untyped: ...  # type: ignore[overload-overlap]
@overload
def load(file: FileToLoad, *, into: Desc, **options: Unpack[_Options]) -> Tensor: ...
@overload
def load(file: FileToLoad, *, into: list[AnyDesc], **options: Unpack[_Options]) -> list[Tensor]: ...
@overload
def load(
    file: FileToLoad, *, into: tuple[AnyDesc, ...], **options: Unpack[_Options]
) -> tuple[Tensor, ...]: ...
@overload
def load(
    file: FileToLoad, *, into: dict[Key, AnyDesc], **options: Unpack[_Options]
) -> dict[Key, Tensor]: ...
@overload
def load(file: FileToLoad, *, into: T, **options: Unpack[_Options]) -> T: ...


@closing_on_error
def load(
    file: FileToLoad,
    *,
    into: Any = None,
    format: LoadFormat | None = None,
    at: str | None = None,
    root: str | None = None,
    rename: Rename | None = None,
    exclude: Globs | None = None,
    select: Globs | None = None,
    framework: Framework | None = None,
    device: Any = None,
    dtype: Any = None,
    mmap: bool = False,
    verify: bool = True,
    strict: bool = True,
    rebuild: bool = False,
    base: Any = None,
) -> Any:
    """Read a file of any format, as new objects or into existing ones, and check its checksums.

    `root`, `rename`, `exclude` and `select` apply in that order, and each must match something.
    Names are paths with `/` between the keys, as in `model/fc.weight`.

    Args:
        file: A path, an fsspec URL, a binary file-like object, a socket, a `Store`, or a store,
            group or array of Zarr's.
        into: Objects to fill in place. They change only once everything has matched and verified,
            and keep their layouts, dtypes and devices. Either side may be alone in having DDP,
            `DataParallel` or `torch.compile`. A `Desc`, or a list, tuple or dict of them, stands
            for new `Tensor`s.
        format: Refuse any other format. By default it is known by the content. `"raw"` reads
            bytes with no header into an `into` of exactly their size.
        at: The label of a snapshot to read.
        root: The entry or the dotted prefix to take as the top, such as `"state_dict"`.
        rename: Old prefixes to new ones, or a function from a name to a name.
        exclude: Globs of names to leave out of the file and of `into`.
        select: Globs of the only names to read. The containers around them stay.
        framework: The kind of array for every tensor. By default each is of the kind that was
            saved. Not with `into`.
        device: Where new tensors go: `"cpu"`, `"cuda"` or `"cuda:N"`. Of `into`, only meta tensors
            go there.
        dtype: As for `save`. Not with `into`.
        mmap: Return zero-copy, copy-on-write views wherever no conversion is needed. They are not
            verified. Not with `into`, or on a GPU.
        verify: If false, skip the checksums of the data.
        strict: If false, `into` may have more or fewer tensors than the file, and a warning names
            them. Shapes must still agree.
        rebuild: Make torch's layers and registered classes again, where they would be dicts. Not
            with `into` or `framework`.
        base: The base of a delta. By default it is the file that the delta names, if that is in its
            directory, or else `into`, of which only the changed elements are then written.

    Returns:
        What was saved, or else `into`. A tuple or a JAX array cannot change in place, so if `into`
        itself is one, use the result.

    Raises:
        MismatchError: Names or shapes differ from those of `into`, a cast would do more than round
            a float, an option matches nothing, or a delta's base is wrong or missing.
        CorruptError: The file is cut short, or fails a checksum.
        FormatError: It is in no known format, or not in `format`.
        UnregisteredError: `rebuild` needs a class or a function that is not registered.
        UnsupportedError: Two options do not go together, or an entry cannot be read.
        DeviceError: `device` cannot be used.

    >>> import mmstore as mm, numpy as np
    >>> mm.save({"model": {"weight": np.arange(3.0)}, "step": 7}, "run.mms")
    >>> mm.load("run.mms")["step"]
    7
    >>> mm.load("run.mms", into={"weight": np.zeros(3)}, root="model")
    {'weight': array([0., 1., 2.])}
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
        decoder = Rebuilder(tensor) if self.rebuild else Values(tensor, kind)
        try:
            with using_gpus_of(arrays.values() if self.device else ()):
                return decoder.decode(structure)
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
