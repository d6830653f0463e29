"""Handing the mapped tensors of a native file to transformers' own loader."""

import copy
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmstore.api.load import load
from mmstore.errors import FormatError, MismatchError, UnsupportedError, listing
from mmstore.interop.torch import is_ordinary_torch
from mmstore.optional import import_extra, import_torch
from mmstore.state.registry import register
from mmstore.system.mmap import prefer_huge_pages

HUB_OPTIONS = ("cache_dir", "force_download", "proxies", "local_files_only", "token", "revision")
# Arguments of the model's loader that a config would take for fields of its own.
_NOT_FOR_CONFIG = ("dtype", "torch_dtype", "quantization_config")


def library(module: str = "transformers") -> Any:
    """Return a module of the `hf` extra."""
    return import_extra(module, "hf", "mmstore.hf")


def from_native(cls: Any, file: Path, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Return the model on `file`, and transformers' report of the names that did not fit."""
    if not (hasattr(cls, "config_class") or hasattr(cls, "_model_mapping")):
        raise UnsupportedError(
            f"{cls.__name__} is no model class of transformers, so it cannot take {file}. Open the "
            "model with one, and a tokenizer, a config or an adapter with its own from_pretrained"
        )
    file.stat()  # or a wrong path would pass for a missing config
    home = str(file.parent)
    kwargs = _with_config(cls, home, kwargs)
    cls = cls if hasattr(cls, "config_class") else _resolve_auto(cls, kwargs)
    state = _for_class(_mapped_state(file, kwargs["config"]), cls, kwargs)
    model, report = cls.from_pretrained(None, state_dict=state, output_loading_info=True, **kwargs)
    # transformers would only log that, and go on with random weights.
    if all(name in report["missing_keys"] for name, _ in model.named_parameters()):
        raise MismatchError(
            f"{file} has no weight of a {cls.__name__}. Its names are {listing(list(state), 5)}"
        )
    # transformers takes a state dict or a directory, never both. This is its use of the directory.
    model.name_or_path = model.config.name_or_path = home
    if model.can_generate() and kwargs.get("generation_config") is None:
        model.adjust_generation_fn(
            None, False, None, home, subfolder="",
            trust_remote_code=kwargs.get("trust_remote_code"), **dict.fromkeys(HUB_OPTIONS),
        )  # fmt: skip
    return model, report


def _mapped_state(file: Path, config: Any) -> dict[str, Any]:
    quantization = getattr(config, "quantization_config", None)
    if isinstance(quantization, dict) and quantization.get("quant_method") == "torchao":
        # There is no target yet to take the classes from, and transformers imports torchao anyway.
        # These are the tensors that it declares safe for `torch.load`.
        library("torchao.quantization")
        library("torchao.prototype.mx_formats")
        for kind in import_torch().serialization.get_safe_globals():
            if hasattr(kind, "__tensor_flatten__") and kind.__module__.startswith("torchao."):
                register(kind)
    state = load(file, mmap=True, framework="torch")
    if not isinstance(state, dict) or any(
        not isinstance(key, str) or (isinstance(value, Mapping) and "_extra_state" not in key)
        for key, value in state.items()
    ):
        raise MismatchError(
            f"{file} is not a model's state dict. Take that out of it first, as with "
            "`mmstore convert --root model`"
        )
    # A forward pass reads nearly all of each weight, so this spares it most of its page faults.
    for tensor in filter(is_ordinary_torch, state.values()):
        prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    state = {key.replace("_orig_mod.", ""): value for key, value in state.items()}
    is_wrapped = all(key.startswith("module.") for key in state)
    return {k.removeprefix("module."): v for k, v in state.items()} if is_wrapped else state


def _for_class(state: dict[str, Any], cls: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Add or drop the base model's prefix, if the file is of a class with another head.

    transformers does so after its renamings, which are meant for the Hub's names. They leave a
    class's own names alone, but can garble those of its relatives, as with Qwen2-VL.
    """
    if kwargs["config"].architectures == [cls.__name__]:
        return state
    takes = inspect.signature(cls.__init__).parameters
    arguments = {name: kwargs[name] for name in kwargs if name in takes and name != "config"}
    with import_torch().device("meta"):
        own = cls(copy.deepcopy(kwargs["config"]), **arguments).state_dict()
    prefix = f"{cls.base_model_prefix}."

    def fitted(key: str) -> str:
        forms = (key.removeprefix(prefix), prefix + key) if key not in own else ()
        return next((form for form in forms if form in own and form not in state), key)

    return {fitted(key): value for key, value in state.items()}


def _with_config(cls: Any, home: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return `kwargs` with a `config`, which has taken those of them that name its fields."""
    transformers = library()
    if isinstance(kwargs.get("config"), transformers.PreTrainedConfig):
        return kwargs
    where = kwargs.pop("config", None) or home
    if where == home and not Path(home, "config.json").is_file():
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
