"""Making a LightningModule or a LightningDataModule from a checkpoint."""

import importlib
import os
from collections.abc import Mapping
from typing import Any, TypeVar

from mmstore.errors import FormatError, UnsupportedError
from mmstore.lightning import _files
from mmstore.lightning._plugin import check_location
from mmstore.memory.torch_exchange import import_torch

T = TypeVar("T")

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
# What LightningCLI adds to the hyperparameters. Lightning would import what they name.
_IMPORTS = ("_instantiator", "_class_path")


def load_from_checkpoint(
    cls: type[T],
    path: Any,
    *,
    map_location: Any = None,
    hparams_file: Any = None,
    strict: bool | None = None,
    **kwargs: Any,
) -> T:
    """Do as `cls.load_from_checkpoint`, which bypasses plug-ins, for a file of any format.

    `kwargs` take the place of saved hyperparameters, and `hparams_file`, in YAML or CSV, of all
    of them. The module is on the CPU, or on the device `map_location`.
    """
    package = _package_of(cls)
    device = None if map_location is None else import_torch().device(check_location(map_location))
    saving = importlib.import_module(f"{package}.core.saving")
    migration = importlib.import_module(f"{package}.utilities.migration.utils")
    kwargs.pop("weights_only", None)  # Lightning's option; here no code is ever run
    state, unmade = _files.read(path)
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
    saved = state.setdefault(key, {})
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
    if isinstance(value, Mapping):
        return "class_path" in value or any(map(_names_class, value.values()))
    return isinstance(value, list) and any(map(_names_class, value))
