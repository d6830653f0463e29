"""Lightning's checkpoint dict in a file: the Trainer's plug-in, and `load_from_checkpoint`."""

import contextlib
import errno
import functools
import importlib
import importlib.util
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from mmstore.api.location import FileToLoad, reading
from mmstore.api.save import save
from mmstore.buffers.devices import as_device
from mmstore.checkpoints.folders import discard
from mmstore.contents.configs import config_like, is_config
from mmstore.contents.tree import Node, Path, is_unknown, unknown_error
from mmstore.errors import Error, FormatError, UnregisteredError, UnsupportedError, an, warn
from mmstore.files.fsspec import local_path, remove_url
from mmstore.files.stream import is_url
from mmstore.optional import import_torch
from mmstore.state.allocate import build_arrays
from mmstore.state.unflatten import Rebuilder, Values
from mmstore.system import backend
from mmstore.system.atomic_file import sweep_temporaries
from mmstore.system.file import makedirs_synced

# `lightning` and `pytorch_lightning` are copies of one library, and each accepts only plug-ins
# that derive from its own class.
_BASES: Any = [
    importlib.import_module(f"{package}.plugins").CheckpointIO
    for package in ("lightning.fabric", "lightning_fabric")
    if importlib.util.find_spec(package.partition(".")[0])
]
if not _BASES:
    raise ModuleNotFoundError("mmstore.lightning needs `lightning` or `pytorch_lightning`")


class CheckpointIO(*_BASES):  # type: ignore[misc]
    """A plug-in that makes Lightning write native files: atomic, checksummed, and with no pickle.

    Pass `plugins=[CheckpointIO()]` to a Trainer or a Fabric. A path may be an fsspec URL.

    >>> import lightning, mmstore as mm
    >>> from mmstore.lightning import CheckpointIO
    >>> fabric = lightning.Fabric(accelerator="cpu", plugins=[CheckpointIO()])
    >>> fabric.save("last.ckpt", {"step": 7})
    >>> mm.load("last.ckpt")
    {'step': 7}
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        """Replace the file at `path` all at once and durably, making its directory if need be."""
        if storage_options is not None:
            raise UnsupportedError(
                f"{path}: storage_options are not supported; give them to fsspec's configuration"
            )
        path = os.path.expanduser(path)  # as Lightning's own files are named
        if local := local_path(path) if is_url(path) else path:  # object stores have no directories
            makedirs_synced(os.path.dirname(local))
        save(dict(checkpoint), path, format="native")

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Return the verified checkpoint at `path`, which may be one that `torch.save` wrote.

        Tensors are on the CPU, or on the device `map_location`. No code in a file is ever run,
        whatever `weights_only` says.
        """
        return _read(path, as_device(_check_location(map_location))).state

    def remove_checkpoint(self, path: Any) -> None:
        """Remove the file at `path`, if there is one."""
        with contextlib.suppress(FileNotFoundError):
            if is_url(path):
                remove_url(path)
            else:
                _remove_local(os.path.expanduser(path))


def _remove_local(path: str) -> None:
    folder, name = os.path.split(path)
    try:
        discard(folder or os.curdir, name)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        warn(f"{path} is open in another program, so it has not been removed")
    if backend.protects_open_files:  # what was mapped at an earlier call is there under other names
        sweep_temporaries(folder or os.curdir)


def _check_location(map_location: Any) -> Any:
    """Return `map_location`, unless it is one of the forms that depend on where a tensor was."""
    if callable(map_location) or isinstance(map_location, dict):
        raise UnsupportedError(
            "a checkpoint does not record devices, so `map_location` must be one device, "
            f"not {an(type(map_location).__name__)}"
        )
    return map_location


T = TypeVar("T")

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
# What LightningCLI adds to the hyperparameters. Lightning would import what they name.
_IMPORTS = ("_instantiator", "_class_path")


def load_from_checkpoint(
    cls: type[T],
    path: FileToLoad,
    *,
    map_location: Any = None,
    hparams_file: str | os.PathLike[str] | None = None,
    strict: bool | None = None,
    **kwargs: Any,
) -> T:
    """Do as `cls.load_from_checkpoint`, which bypasses plug-ins, for a file of any format.

    Args:
        cls: A subclass of `LightningModule` or `LightningDataModule`.
        path: A Trainer's checkpoint, as a path, a URL or a binary file-like object.
        map_location: One device for the module, which is otherwise on the CPU.
        hparams_file: A YAML or CSV file that takes the place of all saved hyperparameters.
        strict: Whether the state dict's keys must match. By default the module's `strict_loading`.
        **kwargs: Hyperparameters that take the place of saved ones.

    Returns:
        A new instance of `cls`, with the saved state.

    Raises:
        FormatError: The file is damaged, or is not a Trainer's checkpoint.
        UnregisteredError: A hyperparameter is of a class that is not registered. Pass it here.
        UnsupportedError: One names a class to import, or `map_location` is a dict or a function.

    >>> import lightning, torch
    >>> from mmstore.lightning import CheckpointIO, load_from_checkpoint
    >>> class Line(lightning.LightningModule):
    ...     def __init__(self, width):
    ...         super().__init__()
    ...         self.save_hyperparameters()
    ...         self.layer = torch.nn.Linear(width, 1)
    >>> trainer = lightning.Trainer(accelerator="cpu", logger=False, plugins=[CheckpointIO()])
    >>> trainer.strategy.connect(Line(3))  # in place of trainer.fit
    >>> trainer.save_checkpoint("last.ckpt")
    >>> load_from_checkpoint(Line, "last.ckpt").layer.in_features
    3
    """
    package = _package_of(cls)
    device = None if map_location is None else import_torch().device(_check_location(map_location))
    saving = importlib.import_module(f"{package}.core.saving")
    migration = importlib.import_module(f"{package}.utilities.migration.utils")
    kwargs.pop("weights_only", None)  # Lightning's option; here no code is ever run
    state, unmade = _read(path)
    is_network = hasattr(cls, "named_parameters")
    if "pytorch-lightning_version" not in state or (is_network and "state_dict" not in state):
        raise FormatError(
            f"{path} is not a checkpoint of a Trainer. Make the module in code, and fill it with "
            "`mmstore.load(path, into=module)`"
        )
    state = migration._pl_migrate_checkpoint(state)
    key = cls.CHECKPOINT_HYPER_PARAMS_KEY  # type: ignore[attr-defined]
    if hparams_file is not None:
        state[key], unmade = _read_hparams(saving, os.fspath(hparams_file)), {}
    if error := unmade.get((key,)):
        raise type(error)(f"{path}: {error}. Or pass hparams_file=... to load_from_checkpoint")
    if is_config(saved := state.setdefault(key, {})):
        # Lightning copies it to a dict, which would resolve its secrets, and then calls this.
        state[cls.CHECKPOINT_HYPER_PARAMS_TYPE] = functools.partial(config_like, saved)  # type: ignore[attr-defined]
        saved = state[key] = dict(saved.items_ex(resolve=False))
    from_cli = [saved.pop(name) for name in _IMPORTS if name in saved]
    for name in saved:
        if name in kwargs:
            continue
        remedy = f"pass {name}=... to load_from_checkpoint"
        if error := unmade.get((key, name)):
            raise type(error)(f"{path}: {error}. Or {remedy}")
        if from_cli and _names_class(saved[name]):
            raise UnsupportedError(
                f"{path}: hyperparameter {name!r} names a class, which is never imported; {remedy}"
            )
    saved.update(kwargs)
    made: Any = saving._load_state(
        cls, state, **({"strict": strict} if is_network else {}), **kwargs
    )
    return made.to(device) if is_network and device is not None else made  # type: ignore[no-any-return]


def _package_of(cls: Any) -> str:
    for base in cls.__mro__ if isinstance(cls, type) else ():
        package = base.__module__.partition(".core.")[0]
        if package in _PACKAGES and base.__name__ in ("LightningModule", "LightningDataModule"):
            return str(package)
    raise UnsupportedError(
        f"the call is load_from_checkpoint(cls, path), and {cls!r:.100} is not a subclass of "
        "LightningModule or LightningDataModule"
    )


def _read_hparams(saving: Any, path: str) -> Any:
    if path.lower().endswith(".csv"):
        return saving.load_hparams_from_tags_csv(path)
    if path.lower().endswith((".yml", ".yaml")):
        return saving.load_hparams_from_yaml(path)
    raise UnsupportedError(f"{path}: `hparams_file` must end in .csv, .yml or .yaml")


def _names_class(value: Any) -> bool:
    if isinstance(value, Mapping) and not is_config(value):  # which LightningCLI does not use
        return "class_path" in value or any(map(_names_class, value.values()))
    return isinstance(value, list) and any(map(_names_class, value))


_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_CLASSES = ("hparams_type", "datamodule_hparams_type")  # Lightning takes their names as well
# Older files list here the paths of the hyperparameters that were OmegaConf's containers.
_CONFIGS = "mmstore.omegaconf"


class _Checkpoint(NamedTuple):
    """A checkpoint's `state`. Hyperparameters that are `unmade` are plain data in it."""

    state: dict[str, Any]
    unmade: dict[Path, Error]


def _read(file: Any, device: str | None = None) -> _Checkpoint:
    """Return the verified checkpoint in a file of any format, with its tensors on `device`."""
    is_named = isinstance(file, str | os.PathLike)
    with reading(os.path.expanduser(file) if is_named else file) as contents:
        arrays = build_arrays(contents, None, share=False, verify=True, device=device)
        decoder = _Decoder(arrays.__getitem__)
        try:
            state = decoder.decode(contents.whole_structure())
        except Error as error:
            error.args = (f"{contents.name}: {error}",)
            raise
    if not isinstance(state, dict):
        raise FormatError(f"{contents.name} holds {an(type(state).__name__)}, not a checkpoint")
    try:
        for *outer, name in state.pop(_CONFIGS, ()):
            table = state[outer[0]] if outer else state
            table[name] = importlib.import_module("omegaconf").OmegaConf.create(table[name])
    except (LookupError, TypeError, ValueError) as error:
        raise FormatError(
            f"{contents.name}: {_CONFIGS!r} does not fit its hyperparameters ({error!r}). "
            "Load it with mmstore.load, and save it without that key"
        ) from None
    return _Checkpoint(state, decoder.unmade)


class _Decoder(Rebuilder):
    """Rebuilds objects, and notes each hyperparameter that it cannot. Resuming needs none."""

    def __init__(self, tensor: Callable[[str], Any]) -> None:
        super().__init__(tensor)
        self.unmade: dict[Path, Error] = {}
        self._values = Values(tensor)

    def decode(self, node: Node, path: Path = ()) -> Any:
        if len(path) == 1 and path[0] in _CLASSES:
            # Lightning calls anything but a name, and a file must not choose what runs.
            name = None if is_unknown(node) else self._values.decode(node, path)
            return name if isinstance(name, str) else None
        try:
            return super().decode(node, path)
        except (UnregisteredError, UnsupportedError) as error:
            if len(path) != 2 or path[0] not in _HYPERPARAMETERS:
                raise
            self.unmade[path] = error
            return self._values.decode(node, path)

    def unknown(self, node: Any, path: Path) -> Any:
        if not path or path[0] not in _HYPERPARAMETERS:
            return super().unknown(node, path)
        self.unmade[path[:2]] = error = unknown_error(node, path)
        return _Unreadable(error)


class _Unreadable:
    """Stands for a hyperparameter that a pickle cannot give, and raises when it is used."""

    __slots__ = ("_error",)

    def __init__(self, error: Error) -> None:
        self._error = error

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise type(self._error)(str(self._error))

    __call__ = __bool__ = __getitem__ = __iter__ = __getstate__ = _refuse

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else self._refuse()
