"""A checkpoint's dict to a file and back, with the objects among its hyperparameters."""

import importlib
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mmstore.api.sources import reading
from mmstore.api.transfers import save
from mmstore.errors import Error, FormatError, UnregisteredError, UnsupportedError, an
from mmstore.memory.structure import Node, Path
from mmstore.networks.building import build_arrays
from mmstore.networks.rebuilding import Rebuilder, Values

_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_CLASSES = ("hparams_type", "datamodule_hparams_type")  # Lightning takes their names as well
# Lists the paths of the hyperparameters that were OmegaConf's containers.
_CONFIGS = "mmstore.omegaconf"


class Checkpoint(NamedTuple):
    """A checkpoint's `state`. Hyperparameters that are `unmade` are plain data in it."""

    state: dict[str, Any]
    unmade: dict[Path, Error]


def write(checkpoint: Mapping[str, Any], path: str) -> None:
    """Save `checkpoint` in the native format, whatever the suffix."""
    state, configs = dict(checkpoint), []

    def plain(value: Any, *place: str) -> Any:
        if type(value).__module__ not in ("omegaconf.dictconfig", "omegaconf.listconfig"):
            return value
        configs.append(place)
        # Resolved, since it may refer to the rest of a configuration that is not saved.
        return importlib.import_module("omegaconf").OmegaConf.to_container(value, resolve=True)

    for key in _HYPERPARAMETERS:
        if isinstance(state.get(key), Mapping):
            state[key] = {name: plain(v, key, name) for name, v in plain(state[key], key).items()}
    save({**state, _CONFIGS: configs} if configs else state, path, format="native")


def read(file: Any, device: str | None = None) -> Checkpoint:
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
    return Checkpoint(state, decoder.unmade)


class _Decoder(Rebuilder):
    """Rebuilds objects, and notes each hyperparameter that it cannot. Resuming needs none."""

    def __init__(self, tensor: Callable[[str], Any]) -> None:
        super().__init__(tensor)
        self.unmade: dict[Path, Error] = {}
        self._values = Values(tensor)

    def decode(self, node: Node, path: Path = ()) -> Any:
        if len(path) == 1 and path[0] in _CLASSES:
            return self._values.decode(node, path)
        try:
            return super().decode(node, path)
        except (UnregisteredError, UnsupportedError) as error:
            if len(path) != 2 or path[0] not in _HYPERPARAMETERS:
                raise
            self.unmade[path] = error
            return self._values.decode(node, path)
