"""The state of a torch module: its state dict, and what that leaves out."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from mmstore.memory.atoms import Atom
from mmstore.memory.frameworks import device_of
from mmstore.memory.reading import warn
from mmstore.memory.structure import Node, Pairs, decode, parts
from mmstore.memory.torch_exchange import import_torch, is_torch
from mmstore.memory.view import CPU
from mmstore.networks import objects
from mmstore.networks.builtin import is_generator
from mmstore.networks.registry import Registration, registration
from mmstore.networks.states import (
    ABSENT,
    Cook,
    Descs,
    Open,
    State,
    contains,
    is_tensor,
    recipe_of,
)
from mmstore.networks.torch_recipes import (
    EXTRA_STATE,
    is_attribute,
    is_torchs_own,
    join,
    module_recipes,
)

_Entries: TypeAlias = dict[str, tuple[Any, Registration]]


class _Part(NamedTuple):
    """The attribute `name` of `module`, which stands under `key` and was saved as `node`."""

    key: str
    module: Any
    name: str
    value: Any
    node: Node


def module_state(root: Any, saved: Node, descs: Descs | None) -> State:
    """Return the state of a module and all that is in it."""
    torch = import_torch()
    entries = {
        prefix: (module, registration(type(module)))
        for prefix, module in root.named_modules(remove_duplicate=False)
    }
    tree, roles = root.state_dict(keep_vars=True), {}
    for key, value in list(tree.items()):
        learns = isinstance(value, torch.nn.Parameter) and not _is_marked(key, entries, "aux")
        roles[key] = "param" if learns else "aux"
        if _is_marked(key, entries, "skip"):
            del tree[key]
        elif is_torch(value) and torch.nn.parameter.is_lazy(value):
            tree[key] = Open(None)
        elif key.rpartition(".")[2] == EXTRA_STATE or _sizes_itself(key, value, entries):
            tree[key] = Open(value)
    unlisted = list(_unlisted(root, saved, descs, entries)) if descs else []
    tree.update({part.key: part.value for part in unlisted})
    if isinstance(saved, Pairs) and unlisted:
        more = [(part.key, part.node) for part in unlisted if part.node is not ABSENT]
        saved = Pairs(saved.type, [*saved.items, *more], saved.metadata)
    metadata = decode(saved.metadata) if isinstance(saved, Pairs) else None

    def restore(new: Any) -> None:
        for key, module, name, old, _ in unlisted:
            if (value := new.pop(key)) is not (old.value if isinstance(old, Open) else old):
                setattr(module, name, value)
        # Tensors that were filled in place are copied to themselves, which costs nothing. The
        # call is for hooks, extra state, and entries that were made for the state dict.
        for key in [key for key, value in new.items() if value is None or _is_meta(value)]:
            if key.rpartition(".")[2] != EXTRA_STATE:
                del new[key]
        if isinstance(metadata, dict):
            new._metadata = metadata
        root.load_state_dict(new, strict=False)
        for module, _ in entries.values():
            if isinstance(module, torch.nn.RNNBase):
                _flatten_for_cudnn(module)

    def recipe(cook: Cook) -> dict[str, Any]:
        return {"modules": module_recipes(root, cook)}

    state = State(tree, restore, roles, "torch", recipe=recipe, saved=saved if unlisted else None)
    return state._replace(device=common_device(root.parameters())) if descs else state


def common_device(tensors: Iterable[Any]) -> str:
    """Return the GPU that has all of `tensors`, or else the CPU."""
    devices = set(map(device_of, tensors))
    return devices.pop() if len(devices) == 1 else CPU


def _flatten_for_cudnn(rnn: Any) -> None:
    """Give weights that have just come to a GPU the one buffer that cuDNN wants."""
    plain = import_torch().nn.Parameter  # a sharded one has no storage, and is not to be moved
    weights = [w for w in rnn.parameters(recurse=False) if type(w) is plain and w.is_cuda]
    if len({weight.untyped_storage().data_ptr() for weight in weights}) > 1:
        rnn.flatten_parameters()


def _sizes_itself(key: str, value: Any, entries: _Entries) -> bool:
    """Return whether a buffer is a placeholder that its module sizes when it is loaded."""
    module, _ = entries.get(key.rpartition(".")[0], (None, None))
    loader = getattr(type(module), "_load_from_state_dict", None)
    own = loader not in (None, import_torch().nn.Module._load_from_state_dict)
    observes = type(module).__module__.startswith("torch.ao.quantization")
    return own and is_torch(value) and (observes or not value.numel())


def _is_meta(value: Any) -> bool:
    return is_torch(value) and value.is_meta


def _is_marked(key: str, entries: _Entries, mark: str) -> bool:
    """Return whether any module on the way to `key` registered the next name as `mark`."""
    prefix = ""
    for name in key.split("."):
        if prefix in entries and name in getattr(entries[prefix][1], mark):
            return True
        prefix = join(prefix, name)
    return False


def _unlisted(root: Any, saved: Node, descs: Descs, entries: _Entries) -> Iterator[_Part]:
    """Yield what to load besides the module's present state dict."""
    recipes, listed = parts(recipe_of(saved).get("modules")), parts(saved)
    is_partial = _has_gaps(saved)
    for prefix, module in root.named_modules():
        recipe, entry = parts(recipes.get(prefix)), entries[prefix][1]
        buffers = parts(recipe.get("buffers"))
        found: dict[str, tuple[Any, Node]] = {}
        for name, buffer in module._buffers.items():
            node = buffers.get(name)
            if name not in getattr(module, "_non_persistent_buffers_set", ()):
                if buffer is None and not is_torchs_own(module) and join(prefix, name) in listed:
                    found[name] = Open(None), ABSENT  # it is made by the first pass
                elif buffer is not None and name in buffers and node is None:
                    found[name] = Open(buffer, derived=True), None
            elif _is_meta(buffer):
                found[name] = buffer, node if is_tensor(node) else ABSENT
            elif is_tensor(node):
                found[name] = Open(buffer, derived=name not in entry.aux), node
        attrs = parts(recipe.get("attrs"))
        # Of a module that was selected in part, only a whole group of attributes is taken.
        chosen = not is_partial or any(contains(node, is_tensor) for node in attrs.values())
        if not is_torchs_own(module) and chosen and not _has_gaps(recipe.get("attrs")):
            found |= _attributes(module, attrs, descs, entry, prefix)
        for name, (value, node) in found.items():
            if name not in entry.skip:
                yield _Part(join(prefix, name), module, name, value, node)


def _attributes(
    module: Any, saved: dict[Any, Node], descs: Descs, entry: Registration, prefix: str
) -> dict[str, tuple[Any, Node]]:
    """Return the ordinary attributes of a custom module that are state, with their saved nodes."""
    ours = {
        n: v for n, v in vars(module).items() if is_attribute(module, n) and n not in entry.skip
    }
    saved = {
        n: node for n, node in saved.items() if is_attribute(module, n) and n not in entry.skip
    }
    # State and the numbers beside it, such as a queue and its position, only work together.
    has_state = any(contains(node, _is_state) for node in saved.values()) or any(
        objects.holds_array(ours.get(name)) for name in saved
    )
    differences = [
        line
        for name in (saved.keys() - entry.aux if has_state else ())
        for line in objects.misshapen(ours.get(name), saved[name], descs, (join(prefix, name),))
    ]
    if differences:  # a cache, or a table that the constructor sized
        warn(f"the attributes of {type(module).__name__} are left as they are: {min(differences)}")
    found: dict[str, tuple[Any, Node]] = {
        name: (value, ABSENT) for name, value in ours.items() if _is_meta(value)
    }
    for name, node in saved.items():
        together = has_state and not differences and name != "training" and not _is_setting(node)
        if name in found and is_tensor(node):
            found[name] = ours[name], node
        elif name in entry.aux or together:
            found[name] = Open(ours.get(name), optional=name not in entry.aux), node
    return found


def _has_gaps(node: Node) -> bool:
    return contains(node, lambda part: part is ABSENT)


def _is_state(node: Node) -> bool:
    return is_tensor(node) or is_generator(node)


def _is_setting(node: Node) -> bool:
    """Return whether `node` is a device or a dtype, which the target chooses for itself."""
    return isinstance(node, Atom) and node.type.startswith("torch.")
