"""`from_pretrained` and `save_pretrained`. transformers builds the model, and we map its file."""

import copy
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from mmstore.api.load import load
from mmstore.api.save import save
from mmstore.api.store import open as open_store
from mmstore.errors import (
    CorruptError,
    FormatError,
    MismatchError,
    UnsupportedError,
    an,
    listing,
    warn,
)
from mmstore.interop.torch import is_ordinary_torch, is_torch
from mmstore.optional import import_extra, import_torch
from mmstore.system.file import makedirs_synced
from mmstore.system.mmap import HUGE_PAGE, prefer_huge_pages

WEIGHTS = "model.mms"
# What transformers' own loader looks for.
THEIR_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER_CONFIG = "adapter_config.json"
_HUB_OPTIONS = ("cache_dir", "force_download", "proxies", "local_files_only", "token", "revision")
# Arguments of the model's loader that a config would take for fields of its own.
_NOT_FOR_CONFIG = ("dtype", "torch_dtype", "quantization_config")


def library(module: str = "transformers") -> Any:
    """Return a module of the `hf` extra."""
    return import_extra(module, "hf", "mmstore.hf")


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
        MismatchError: The native file is not a state dict.
    """
    source = os.fspath(source)
    folder = Path(source, kwargs.get("subfolder") or "")
    file = None if kwargs.get("use_safetensors") else _native_file(folder, kwargs)
    if file is None:
        if (base := _native_base(folder)) is None:
            return cls.from_pretrained(source, **kwargs)
        loaded = from_pretrained(cls, base, verify=verify, **{**kwargs, "subfolder": ""})
        _model(loaded).load_adapter(str(folder))
        return loaded
    for name in ("subfolder", "variant", *_HUB_OPTIONS):
        kwargs.pop(name, None)
    state, home = _mapped_state(file, verify), str(file.parent)
    kwargs = _with_config(cls, home, kwargs)
    cls = cls if hasattr(cls, "config_class") else _resolve_auto(cls, kwargs)
    loaded = cls.from_pretrained(None, state_dict=state, **kwargs)
    # transformers takes a state dict or a directory, never both. This is its use of the directory.
    model = _model(loaded)
    model.name_or_path = model.config.name_or_path = home
    if model.can_generate() and kwargs.get("generation_config") is None:
        model.adjust_generation_fn(
            None, False, None, home, subfolder="",
            trust_remote_code=kwargs.get("trust_remote_code"), **dict.fromkeys(_HUB_OPTIONS),
        )  # fmt: skip
    return loaded


def save_pretrained(model: Any, directory: str | os.PathLike[str]) -> None:
    """Write a model's config, and its weights as the native file `model.mms`.

    Weights of transformers' own in `directory` get the suffix `.old`, or its loader would go on
    taking them. Of a model with PEFT adapters only those are saved, in PEFT's own files.

    Args:
        model: A model of transformers, which may be compiled or inside DDP.
        directory: Where to write. It is made if need be.

    Raises:
        UnsupportedError: `model` is no model of transformers, or its weights are offloaded.
    """
    model, folder = unwrapped(model), Path(directory)
    if has_adapters(model):
        model.save_pretrained(folder)
        return
    if not isinstance(model, library().PreTrainedModel):
        raise UnsupportedError(
            f"{an(type(model).__name__)} is not a model of transformers; the call is "
            "save_pretrained(model, directory). mmstore.save takes any network"
        )
    makedirs_synced(os.fspath(folder))
    # The config first and aside, so that a fault in it leaves the directory as it was.
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as aside:
        write_config(model, aside)
        save(weights_of(model), folder / WEIGHTS)
        for path in Path(aside).iterdir():
            path.replace(folder / path.name)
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
    file = path / (f"model.{variant}.mms" if variant else WEIGHTS)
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


def _native_base(folder: Path) -> Path | None:
    """Return the base model of the adapter in `folder`, if transformers could not read it."""
    if not (folder / _ADAPTER_CONFIG).is_file() or _their_weights(folder):
        return None
    base = json.loads((folder / _ADAPTER_CONFIG).read_bytes()).get("base_model_name_or_path")
    return _native_file(Path(base), {}) if base else None


def _mapped_state(file: Path, verify: bool) -> dict[str, Any]:
    state = load(file, mmap=True, framework="torch")
    if verify:
        check_intact(file)
    # transformers would take a whole run for a model with no weights, and make random ones.
    if not (isinstance(state, dict) and any(map(is_torch, state.values()))):
        raise MismatchError(
            f"{file} is not a model's state dict. Take that out of it first, as with "
            f"`mmstore convert {file.name} {WEIGHTS} --root model`"
        )
    # A forward pass reads nearly all of each weight, and takes 32 times fewer faults this way.
    for tensor in filter(is_ordinary_torch, state.values()):
        if tensor.nbytes >= HUGE_PAGE:
            prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return state


def _with_config(cls: Any, home: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return `kwargs` with a `config`, which has taken those of them that name its fields."""
    transformers = library()
    if isinstance(kwargs.get("config"), transformers.PreTrainedConfig):
        return kwargs
    where = kwargs.pop("config", None) or home
    if where == home and not os.path.isfile(os.path.join(home, "config.json")):
        raise FormatError(
            f"{home} has a model's weights but no config.json. Add it, or pass `config`"
        )
    kept = {name: kwargs.pop(name) for name in _NOT_FOR_CONFIG if name in kwargs}
    kept |= {name: kwargs[name] for name in ("trust_remote_code",) if name in kwargs}
    kind = getattr(cls, "config_class", None) or transformers.AutoConfig
    config, unused = kind.from_pretrained(where, return_unused_kwargs=True, **kwargs)
    config.name_or_path = home
    return {**unused, **kept, "config": config}


def _resolve_auto(auto: Any, kwargs: dict[str, Any]) -> Any:
    """Return the class that an auto class stands for, since it takes no state dict itself.

    If that is the text model of a composite, `kwargs` get its part of the config.
    """
    config = kwargs["config"]
    kind = auto._model_mapping.get(type(config), None)
    if getattr(kind, "config_class", None) is type(config) and not hasattr(config, "auto_map"):
        return kind
    with import_torch().device("meta"):
        trust = kwargs.get("trust_remote_code")
        sample = auto.from_config(copy.deepcopy(config), trust_remote_code=trust)
    if type(sample.config) is not type(config):
        kwargs["config"] = text = config.get_text_config()
        if quantization := getattr(config, "quantization_config", None):
            text.quantization_config = quantization
    return type(sample)


def _model(loaded: Any) -> Any:
    return loaded[0] if isinstance(loaded, tuple) else loaded  # with `output_loading_info`
