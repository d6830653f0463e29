"""The state of a torch module: its state dict, and what that leaves out."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from mmstore.memory.atoms import Atom
from mmstore.memory.frameworks import device_of
from mmstore.memory.reading import warn
from mmstore.memory.structure import Node, Pairs, decode, parts
from mmstore.memory.torch_exchange import import_torch, is_meta, is_torch
from mmstore.memory.view import CPU
from mmstore.networks import objects, torch_loaders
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
    Entry,
    is_torchs_own,
    join,
    module_recipes,
    ordinary,
    unwrapped,
)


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
    tree, roles = root.state_dict(keep_vars=True), {}  # first, since it may add or replace modules
    found = dict(root.named_modules(remove_duplicate=False))
    kinds = {kind: registration(kind) for kind in set(map(type, found.values()))}
    entries = {prefix: (module, kinds[type(module)]) for prefix, module in found.items()}
    firsts = {id(module): prefix for prefix, module in reversed(found.items())}
    distinct = {prefix: entries[prefix] for prefix, m in found.items() if firsts[id(m)] == prefix}
    has_marks = any(entry.aux or entry.skip for entry in kinds.values())
    sizing = set(filter(_has_own_loader, kinds))
    for key, value in list(tree.items()):
        prefix, _, name = key.rpartition(".")
        is_aux = has_marks and _is_marked(key, entries, "aux")
        roles[key] = "param" if isinstance(value, torch.nn.Parameter) and not is_aux else "aux"
        kind = type(found.get(prefix))
        if has_marks and _is_marked(key, entries, "skip"):
            del tree[key]
        elif torch.nn.parameter.is_lazy(value):
            tree[key] = Open(None)
        elif name == EXTRA_STATE or (kind in sizing and _is_placeholder(value, kind)):
            tree[key] = Open(value)
    is_stock = bool(descs) and torch_loaders.only_copies(found, kinds)
    theirs = torch_loaders.intercepted(found, tree) if descs and not is_stock else {}
    handed = dict(theirs)
    unlisted = list(_unlisted(distinct, saved, descs)) if descs else []
    # A class may list an ordinary attribute in its state dict, as torchmetrics' do.
    unlisted = [p for p in unlisted if p.key not in tree or p.name in p.module._buffers]
    tree.update({part.key: part.value for part in unlisted})
    if isinstance(saved, Pairs) and unlisted:
        listed = parts(saved)
        more = [(p.key, p.node) for p in unlisted if p.node is not ABSENT and p.key not in listed]
        saved = Pairs(saved.type, [*saved.items, *more], saved.metadata)
    # Only a hook or a loader of the module's own has a use for this.
    metadata = decode(saved.metadata) if isinstance(saved, Pairs) and not is_stock else None

    def restore(new: Any) -> None:
        for key, module, name, old, _ in unlisted:
            if (value := new.pop(key)) is not (old.value if isinstance(old, Open) else old):
                setattr(module, name, value)
        # The call would copy each tensor to itself, which takes longer than reading the file.
        if not (is_stock and torch_loaders.are_own(found, new)):
            given = {k: t for k, t in handed.items() if new.get(k) is theirs[k] and t is not new[k]}
            torch_loaders.load_state_dict(root, new, metadata, given)
        for module, _ in distinct.values():
            if isinstance(module, torch.nn.RNNBase):
                _flatten_for_cudnn(module)

    def recipe(cook: Cook) -> dict[str, Any]:
        return {"modules": module_recipes(distinct, cook)}

    state = State(tree, restore, roles, "torch", recipe=recipe, saved=saved if unlisted else None)
    if not descs:
        return state
    params = [
        p for module in found.values() for _, p in module._parameters.items() if p is not None
    ]
    return state._replace(device=common_device(params), handed=handed)


def common_device(tensors: Iterable[Any]) -> str:
    """Return the GPU that has all of `tensors`, or else the CPU."""
    samples = list({tensor.device: tensor for tensor in tensors}.values())
    return device_of(samples[0]) if len(samples) == 1 else CPU


def _flatten_for_cudnn(rnn: Any) -> None:
    """Give weights that have just come to a GPU the one buffer that cuDNN wants."""
    plain = import_torch().nn.Parameter  # a sharded one has no storage, and is not to be moved
    weights = [w for w in rnn.parameters(recurse=False) if type(w) is plain and w.is_cuda]
    if len({weight.untyped_storage().data_ptr() for weight in weights}) > 1:
        rnn.flatten_parameters()


def _has_own_loader(kind: Any) -> bool:
    return kind._load_from_state_dict is not import_torch().nn.Module._load_from_state_dict


def _is_placeholder(value: Any, kind: type) -> bool:
    """Return whether a module of `kind`, which has its own loader, will size this buffer."""
    observes = kind.__module__.startswith("torch.ao.quantization")
    return is_torch(value) and (observes or not value.numel())


def _is_marked(key: str, entries: dict[str, Entry], mark: str) -> bool:
    """Return whether any module on the way to `key` registered the next name as `mark`."""
    prefix = ""
    for name in key.split("."):
        if prefix in entries and name in getattr(entries[prefix][1], mark):
            return True
        prefix = join(prefix, name)
    return False


def _unlisted(modules: dict[str, Entry], saved: Node, descs: Descs) -> Iterator[_Part]:
    """Yield what to load besides the module's present state dict."""
    # The two sides may be wrapped differently. A module follows its wrapper, and takes its place.
    recipes = {unwrapped(str(k)): r for k, r in parts(recipe_of(saved).get("modules")).items()}
    listed, is_partial = parts(saved), _has_gaps(saved)
    for path, (module, entry) in modules.items():
        is_custom = not is_torchs_own(module)
        if not (is_custom or len(module._buffers)):
            continue
        recipe = parts(recipes.get(prefix := unwrapped(path)))
        buffers = parts(recipe.get("buffers"))
        found: dict[str, tuple[Any, Node]] = {}
        for name, buffer in module._buffers.items():
            node = buffers.get(name)
            if name not in getattr(module, "_non_persistent_buffers_set", ()):
                if buffer is None and is_custom and join(prefix, name) in listed:
                    found[name] = Open(None), ABSENT  # it is made by the first pass
                elif buffer is not None and name in buffers and node is None:
                    found[name] = Open(buffer, derived=True), None
            elif is_meta(buffer):
                found[name] = buffer, node if is_tensor(node) else ABSENT
            elif is_tensor(node):
                found[name] = Open(buffer, derived=name not in entry.aux), node
        attrs = parts(recipe.get("attrs")) if is_custom else {}
        # Of a module that was selected in part, only a whole group of attributes is taken.
        chosen = not is_partial or any(contains(node, is_tensor) for node in attrs.values())
        if is_custom and chosen and not _has_gaps(recipe.get("attrs")):
            found |= _attributes(module, attrs, descs, entry, prefix)
        for name, (value, node) in found.items():
            if name not in entry.skip:
                yield _Part(join(prefix, name), module, name, value, node)


def _attributes(
    module: Any, saved: dict[Any, Node], descs: Descs, entry: Registration, prefix: str
) -> dict[str, tuple[Any, Node]]:
    """Return the ordinary attributes of a custom module that are state, with their saved nodes."""
    ours, saved = (ordinary(module, values, entry.skip) for values in (vars(module), saved))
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
        name: (value, ABSENT) for name, value in ours.items() if is_meta(value)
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
