"""`from_pretrained` and `save_pretrained`. transformers builds the model, and we map its file."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from mmstore.api.save import save
from mmstore.api.store import open as open_store
from mmstore.errors import (
    CorruptError,
    FormatError,
    UnsupportedError,
    an,
    listing,
    warn,
)
from mmstore.formats.open import MODEL
from mmstore.hf._native import HUB_OPTIONS, from_native, library
from mmstore.interop.torch import is_torch
from mmstore.optional import import_torch
from mmstore.system import backend
from mmstore.system.file import makedirs_synced

# What transformers' own loader looks for.
THEIR_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_OPTIONS = ("adapter_name", "adapter_kwargs")


def from_pretrained(
    cls: Any, source: str | os.PathLike[str], *, verify: bool = False, **kwargs: Any
) -> Any:
    """Return a model whose weights share memory with their file, copy-on-write.

    Args:
        cls: A model class of transformers, or an auto class such as `AutoModelForCausalLM`.
        source: A directory from `save_pretrained`, a native file beside its `config.json`, a
            directory as the Hub has them, or a model's name.
        verify: Check a native file's checksums first, which reads all of it.
        **kwargs: As for `cls.from_pretrained`.

    Returns:
        What `cls.from_pretrained` returns for the same weights.

    Raises:
        FormatError: The directory has two sets of weights, or the native file is damaged.
        MismatchError: The native file is not a state dict of such a model.

    >>> from transformers import AutoModel, GPT2Config, GPT2Model
    >>> from mmstore.hf import from_pretrained, save_pretrained
    >>> save_pretrained(GPT2Model(GPT2Config(n_embd=4, n_layer=1, n_head=1)), "tiny")
    >>> type(from_pretrained(AutoModel, "tiny", verify=True)).__name__
    'GPT2Model'
    """
    if not (issubclass(type(cls), type) and isinstance(source, str | os.PathLike)):
        raise UnsupportedError("the call is from_pretrained(cls, source), with a class and a path")
    folder = Path(source, kwargs.get("subfolder") or "")
    file = None if kwargs.get("use_safetensors") else _native_file(folder, kwargs)
    has_adapter = (folder / _ADAPTER_CONFIG).is_file()
    if file is None and has_adapter and not _their_weights(folder):
        base = json.loads((folder / _ADAPTER_CONFIG).read_bytes()).get("base_model_name_or_path")
        file = _native_file(Path(base), {}) if base else None
    if file is None:
        if folder.is_file() and "config" not in kwargs:  # transformers would read it as a config
            raise UnsupportedError(
                f"{folder} is a file, and not a .mms one. Pass the directory that has it as "
                "model.safetensors, pytorch_model.bin or shards, beside a config.json"
            )
        return cls.from_pretrained(source, **kwargs)
    for name in ("subfolder", "variant", *HUB_OPTIONS):
        kwargs.pop(name, None)
    adapter = {name: kwargs.pop(name) for name in _ADAPTER_OPTIONS if name in kwargs}
    wants_report = kwargs.pop("output_loading_info", False)
    if verify:
        check_intact(file)
    model, report = from_native(cls, file, kwargs)
    if has_adapter:
        model.load_adapter(str(folder), **{"adapter_name": "default", **adapter})
    return (model, report) if wants_report else model


def save_pretrained(model: Any, directory: str | os.PathLike[str]) -> None:
    """Write a model's config, and its weights as the native file `model.mms`.

    Weights of transformers' own in `directory` get the suffix `.old`, or its loader would go on
    taking them. Of a model with PEFT adapters only those are saved, in PEFT's own files.

    Args:
        model: A model of transformers, which may be compiled or inside DDP.
        directory: Where to write. It is made if need be.

    Raises:
        UnsupportedError: `model` is no model of transformers, or its weights are offloaded.

    >>> import os
    >>> from transformers import GPT2Config, GPT2Model
    >>> from mmstore.hf import save_pretrained
    >>> save_pretrained(GPT2Model(GPT2Config(n_embd=4, n_layer=1, n_head=1)), "tiny")
    >>> sorted(os.listdir("tiny"))
    ['config.json', 'model.mms']
    """
    model = unwrapped(model)
    if not (has_adapters(model) or isinstance(model, library().PreTrainedModel)):
        raise UnsupportedError(
            f"{an(type(model).__name__)} is not a model of transformers; the call is "
            "save_pretrained(model, directory). mmstore.save takes any network"
        )
    if (folder := Path(directory)).suffix == ".mms":
        raise UnsupportedError(f"{folder} names a file; pass the directory that is to hold it")
    if has_adapters(model):
        model.save_pretrained(folder)
        return
    makedirs_synced(os.fspath(folder))
    # The config first and aside, so that a fault in it leaves the directory as it was.
    # Not `tempfile`'s directory, whose files Windows would keep private wherever they are moved.
    backend.make_private_directory(aside := os.fspath(folder / f".{os.urandom(8).hex()}"))
    try:
        write_config(model, aside)
        save(weights_of(model), folder / MODEL)
        for path in Path(aside).iterdir():
            path.replace(folder / path.name)
    finally:
        shutil.rmtree(aside, ignore_errors=True)
    for name in _their_weights(folder):
        (folder / name).replace(folder / f"{name}.old")
        warn(f"{folder / name} has the weights of an earlier save, and is now called {name}.old")


def unwrapped(model: Any) -> Any:
    """Return the model inside DDP, `DataParallel` and `torch.compile`."""
    torch = import_torch()
    parallel = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
    while isinstance(model, parallel) or "_orig_mod" in getattr(model, "_modules", ()):
        model = model.module if isinstance(model, parallel) else model._orig_mod
    return model


def has_adapters(model: Any) -> bool:
    """Return whether `model` is PEFT's, or has had its adapters added by transformers."""
    is_wrapper = any(kind.__module__.startswith("peft.") for kind in type(model).__mro__)
    return is_wrapper or bool(getattr(model, "_hf_peft_config_loaded", False))


def weights_of(model: Any) -> dict[str, Any]:
    """Return the state dict, under the names that it has if no part of the model is compiled."""
    state = model.state_dict(keep_vars=True)
    # As on the Hub, a tie has one name. transformers would read both to see that they are equal.
    for name, source in getattr(model, "all_tied_weights_keys", {}).items():
        if name in state and state[name] is state.get(source):
            del state[name]
    return {
        key.replace("_orig_mod.", ""): value.detach() if is_torch(value) else value
        for key, value in state.items()
    }


def write_config(model: Any, folder: str) -> None:
    """Write all that transformers saves of a model besides its weights."""
    model.config.dtype, model.config.architectures = model.dtype, [type(model).__name__]
    if model.is_remote_code():
        library().dynamic_module_utils.custom_object_save(model, folder, config=model.config)
    model.config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def check_intact(file: Path) -> None:
    """Raise `CorruptError` unless every byte of a native file agrees with its checksums."""
    with open_store(file) as store:
        if damaged := store.verify().damaged:
            raise CorruptError(f"{file} is damaged in {listing(list(damaged))}. Copy it again")


def _their_weights(folder: Path) -> list[str]:
    return [name for name in THEIR_WEIGHTS if (folder / name).exists()]


def _native_file(path: Path, options: dict[str, Any]) -> Path | None:
    """Return the native file that `path` is or has, if any."""
    if path.suffix == ".mms" and not path.is_dir():
        return path
    variant = options.get("variant")
    file = path / (f"model.{variant}.mms" if variant else MODEL)
    theirs = [] if variant else _their_weights(path)
    if not file.exists():
        others = (
            [] if theirs or variant or (path / _ADAPTER_CONFIG).exists() else path.glob("*.mms")
        )
        names = sorted(other.name for other in others)
        if len(names) > 1:
            raise FormatError(f"{path} has several models: {listing(names)}. Pass the path of one")
        return path / names[0] if names else None
    if theirs:
        raise FormatError(
            f"{path} has both {file.name} and {theirs[0]}, and either may be out of date. Pass "
            f"{str(file)!r} for the first, or use_safetensors=True, or remove one"
        )
    return file
