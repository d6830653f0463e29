"""The layers of bitsandbytes, whose `load_state_dict` does not take what `state_dict` gives."""

import json
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

from mmstore.contents.quantized import BNB_PARTS, BNB_STATE
from mmstore.contents.tree import ABSENT, Node, TensorRef, parts
from mmstore.interop.torch import desc_of_torch, is_torch, repoint
from mmstore.optional import if_imported
from mmstore.state.adapters.torch_config import join, unwrapped
from mmstore.state.adapters.torch_rehearsal import peek
from mmstore.state.protocol import Descs, Replaceable

_SCALES = "SCB"  # of an 8-bit layer


def unscaled(extra: str, tree: dict[str, Any]) -> str | None:
    """Return the float weight in `tree` that would get bare codes, if `extra` has their scales."""
    prefix, _, name = extra.rpartition(".")
    weight: Any = tree.get(key := join(prefix, "weight"))
    return key if name == _SCALES and is_torch(weight) and weight.is_floating_point() else None


class Layers:
    """Changes `tree` so that each 4-bit weight takes its saved quantization state whole.

    Part of that is JSON, in a tensor whose length varies. The layer need not be quantized yet.
    `keys` are the entries that `restore` takes.
    """

    def __init__(
        self, modules: dict[str, Any], tree: dict[str, Any], saved: Node, descs: Descs
    ) -> None:
        self.keys: set[str] = set()
        self.problems: list[tuple[str, str]] = []
        self._weights: list[tuple[str, Any, str, list[str]]] = []
        self._modules = modules if "bitsandbytes.nn" in sys.modules else {}
        listed = parts(saved) if self._modules else {}
        self._descs, self._listed = descs, {k: n for k, n in listed.items() if n is not ABSENT}
        kind = if_imported("bitsandbytes.nn", "Params4bit")
        states = {str(key).rpartition(BNB_STATE)[0]: key for key in self._listed}
        for path, module in self._modules.items():
            codes, scales = (join(unwrapped(path), name) for name in ("weight", _SCALES))
            if scales in tree and (codes in self._listed) != (scales in self._listed):
                line = f"is 8-bit codes in the target, which load only together with {scales!r}"
                self.problems.append((codes, line))
            for name, weight in module._parameters.items():
                key = join(unwrapped(path), name)
                is_wanted = key in tree and listed.get(key) is not ABSENT
                if isinstance(weight, kind) and key in states and is_wanted:
                    self._add(tree, key, module, name, states[key])

    def _add(self, tree: dict[str, Any], key: str, module: Any, name: str, state: str) -> None:
        listed, weight = self._listed, tree[key]
        if problems := list(self._objections(key, weight, state)):
            self.problems += [(key, problem) for problem in problems]
        own = [key + part for part in BNB_PARTS]
        for old in [k for k in tree if k in own or k.startswith(key + BNB_STATE)]:
            del tree[old]
        stats = [state, *[k for k in own if k in listed]]
        tree.update(dict.fromkeys(stats, Replaceable(None)))
        if not problems:
            ours, theirs = desc_of_torch(weight), self._desc(key)
            if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
                tree[key] = Replaceable(None)
        self._weights.append((key, module, name, stats))
        self.keys.update([key, *stats])

    def _desc(self, key: str) -> Any:
        node = self._listed.get(key)
        return self._descs(node.name) if isinstance(node, TensorRef) else None

    def _objections(self, key: str, weight: Any, state: str) -> Iterator[str]:
        shape = list(weight.quant_state.shape if weight.quant_state else weight.shape)
        text = isinstance(node := self._listed[state], TensorRef) and peek(self._descs, node.name)
        try:
            settings = dict(json.loads(text.numpy().tobytes()))  # type: ignore[union-attr]
        except (AttributeError, TypeError, ValueError):  # from a pipe, or damaged
            settings = {}
        is_nested = "nested_offset" in settings or key + BNB_PARTS[2] in self._listed
        needed = [key, state, *[key + part for part in BNB_PARTS[: 4 if is_nested else 2]]]
        if lacking := [name for name in needed if self._desc(name) is None]:
            yield f"is quantized, and the source lacks {lacking[0]!r}"
        elif settings.get("shape", shape) != shape:
            yield f"has shape {settings['shape']}, the target {shape}"
        elif (nbytes := self._desc(key).nbytes) != math.ceil(math.prod(shape) / 2):
            yield f"has {nbytes:,} bytes of 4-bit values, and the target's shape is {shape}"

    def restore(self, state: dict[str, Any], for_torch: Callable[[Any, Node], Any]) -> None:
        """Give the 4-bit weights their entries of `state`, which lose them."""
        for key, module, name, keys in self._weights:
            old = module._parameters[name]
            data = old if state[key] is old else for_torch(state[key], self._listed[key])
            stats = {k: for_torch(state.pop(k), self._listed[k]) for k in keys}
            device = self._descs.device if old.is_meta else old.device
            new = type(old).from_prequantized(data.detach(), stats, device=device, module=module)
            if state.pop(key) is not old:
                repoint(old.requires_grad_(False), new.data)
            vars(old).update(vars(new))
            module.quant_storage = new.quant_storage
        eight_bit = if_imported("bitsandbytes.nn", "Linear8bitLt")
        for module in self._modules.values():
            # A forward pass moves the scales to where the layer's loader does not look.
            is_int8 = isinstance(module, eight_bit) and not module.state.has_fp16_weights
            if is_int8 and module.weight.SCB is None and module.state.SCB is not None:
                module.weight.CB, module.weight.SCB = module.weight.data, module.state.SCB
