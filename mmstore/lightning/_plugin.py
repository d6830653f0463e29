"""The plug-in through which a Trainer or a Fabric saves, loads and removes checkpoints."""

import contextlib
import importlib
import importlib.util
import os
from typing import Any

from mmstore.api.remote import local_path, remove
from mmstore.errors import UnsupportedError, an
from mmstore.lightning import _files
from mmstore.memory.channels import is_url
from mmstore.memory.devices import as_device
from mmstore.memory.making import make_durably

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
    """Pass `plugins=[CheckpointIO()]` to a Trainer or a Fabric. A path may be an fsspec URL."""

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
            make_durably(os.path.dirname(local))
        _files.write(checkpoint, path)

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Return the verified checkpoint at `path`, which may be one that `torch.save` wrote.

        Tensors are on the CPU, or on the device `map_location`. No code in a file is ever run,
        whatever `weights_only` says.
        """
        return _files.read(path, as_device(check_location(map_location))).state

    def remove_checkpoint(self, path: Any) -> None:
        """Remove the file at `path`, if there is one."""
        with contextlib.suppress(FileNotFoundError):
            if is_url(path):
                remove(path)
            else:
                os.remove(os.path.expanduser(path))


def check_location(map_location: Any) -> Any:
    """Return `map_location`, unless it is one of the forms that depend on where a tensor was."""
    if callable(map_location) or isinstance(map_location, dict):
        raise UnsupportedError(
            "a checkpoint does not record devices, so `map_location` must be one device, "
            f"not {an(type(map_location).__name__)}"
        )
    return map_location
