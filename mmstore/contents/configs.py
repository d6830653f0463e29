"""OmegaConf's configs as plain containers, without the secrets that they read with `oc.env`."""

import sys
from collections.abc import Mapping
from typing import Any

from mmstore.optional import if_imported

_ENVIRONMENT = "oc.env"
_UNRESOLVABLE = "${mmstore.no_such_resolver:}"


def is_config(value: Any, flag: str | None = None) -> bool:
    """Return whether `value` is a config of OmegaConf's, with `flag` set if one is named."""
    is_one = isinstance(value, if_imported("omegaconf", "Container"))
    return is_one and (flag is None or bool(value._get_flag(flag)))


def plain_config(config: Any) -> Any:
    """Return `config` as dicts and lists.

    Interpolations are resolved, since they may refer to a parent that is not saved. Those that
    depend on an environment variable, directly or through other keys, stay as their text.
    """
    return _resolved(config, _without_environment(config))


def _without_environment(config: Any) -> Any:
    """Return a copy of `config` and its parents, in which reading the environment raises."""
    api, parent = sys.modules["omegaconf"].OmegaConf, config._get_parent()
    return api.create(
        _masked(api.to_container(config)),
        parent=None if parent is None else _without_environment(parent),
        flags={"allow_objects": True},
    )


def _masked(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _masked(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(part) for part in value]
    is_read = isinstance(value, str) and "${" in value and _ENVIRONMENT in value
    return _UNRESOLVABLE if is_read else value


def _resolved(config: Any, masked: Any) -> Any:
    omegaconf = sys.modules["omegaconf"]

    def part(key: Any) -> Any:
        if omegaconf.OmegaConf.is_missing(config, key):
            return omegaconf.MISSING
        value = config[key]  # first, so that an interpolation that is simply broken raises
        try:
            counterpart = masked[key]
        except omegaconf.errors.InterpolationResolutionError:
            return config._get_node(key)._value()
        return _resolved(value, counterpart) if is_config(value) else value

    if isinstance(config, Mapping):
        return {key: part(key) for key in config}
    return [part(index) for index in range(len(config))]
