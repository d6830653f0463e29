"""The state of a torch module: its state dict, and the attributes that are marked."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from mmstore.buffers.base import CPU
from mmstore.contents.table import UNNAMED
from mmstore.contents.tree import (
    ABSENT,
    MappingNode,
    Node,
    TensorRef,
    decode,
    is_tensor,
    parts,
    recipe_of,
    references,
)
from mmstore.errors import UnsupportedError, listing
from mmstore.interop.detect import device_of
from mmstore.interop.torch import is_meta, is_ordinary_torch, is_torch
from mmstore.optional import import_torch
from mmstore.state.adapters import bitsandbytes, torch_hooks, torch_subclass
from mmstore.state.adapters.torch_config import (
    EXTRA_STATE,
    Entry,
    can_rebuild,
    convolution_of,
    is_torchs_own,
    join,
    module_recipes,
    ordinary,
    unwrapped,
)
from mmstore.state.adapters.torch_rehearsal import tensor_of
from mmstore.state.adapters.torch_upgrades import Upgrades
from mmstore.state.grouped import regroup, torch_shape, was_grouped
from mmstore.state.protocol import Descs, RecipeWriter, Replaceable, State, Verdict
from mmstore.state.registry import registration
from mmstore.tensor.arrays import is_array, source_view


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
    _check_not_offloaded(found)
    kinds = {kind: registration(kind) for kind in set(map(type, found.values()))}
    entries = {prefix: (module, kinds[type(module)]) for prefix, module in found.items()}
    firsts = {id(module): prefix for prefix, module in reversed(found.items())}
    distinct = {prefix: entries[prefix] for prefix, m in found.items() if firsts[id(m)] == prefix}
    has_marks = any(entry.aux or entry.skip for entry in kinds.values())
    sizing = set(filter(_has_own_loader, kinds))
    # A module follows its wrapper, and takes its place.
    marks = {unwrapped(prefix): entry for prefix, entry in entries.items()} if has_marks else {}
    ignored = [key for key in tree if _is_marked(key, marks, "skip")] if has_marks else []
    for key in ignored:
        del tree[key]
    for key, value in list(tree.items()):
        prefix, _, name = key.rpartition(".")
        is_aux = has_marks and _is_marked(key, marks, "aux")
        roles[key] = "param" if isinstance(value, torch.nn.Parameter) and not is_aux else "aux"
        kind = type(found.get(prefix))
        if torch.nn.parameter.is_lazy(value):
            tree[key] = Replaceable(None)
        elif name == EXTRA_STATE or (kind in sizing and _is_placeholder(value, kind)):
            tree[key] = Replaceable(value)

    def recipe(writer: RecipeWriter) -> dict[str, Any]:
        return {"modules": module_recipes(distinct, writer)}

    state = State(tree, lambda _: None, roles, "torch", recipe=recipe)
    if descs is None:
        return state
    return _to_load(
        state, found, distinct, torch_hooks.only_copies(found, kinds), ignored, saved, descs
    )


def _to_load(
    state: State,
    found: dict[str, Any],
    distinct: dict[str, Entry],
    is_stock: bool,
    ignored: list[str],
    saved: Node,
    descs: Descs,
) -> State:
    """Return a module's `state` as a target. One that `is_stock` has no load code."""
    root, tree, rnn = found[""], state.tree, import_torch().nn.RNNBase
    # A class may list an ordinary attribute in its state dict, as torchmetrics' do.
    unlisted = [
        p for p in _unlisted(distinct, saved) if p.key not in tree or p.name in p.module._buffers
    ]
    four_bit = bitsandbytes.Layers(found, tree, saved, descs)
    settled = {*ignored, *[part.key for part in unlisted], *four_bit.keys}
    misgrouped = _fit_convolutions(found, tree, saved, descs) if descs.ungroups else []
    upgrades = Upgrades(found, tree, saved, descs, settled)
    saved, upgraded = upgrades.saved, upgrades.given | upgrades.supplied
    entries = {k: v for k, v in tree.items() if k not in four_bit.keys} if four_bit.keys else tree
    made = torch_hooks.made_afresh(found, entries)
    seen = {} if is_stock else torch_hooks.intercepted(found, entries)
    if tied := set(map(id, upgrades.written)):  # which `load_state_dict` will write to
        seen |= {key: tensor for key, tensor in tree.items() if id(tensor) in tied}
    theirs = {key: t for key, t in (seen | made).items() if torch_hooks.can_be_handed(t)}
    handed, skipped = dict(theirs), list[str]()
    wrappers = torch_subclass.Handover(tree, seen, made, saved)
    # These take whatever was saved, and a format such as safetensors names no framework.
    untyped = [
        key
        for key, old in tree.items()
        if isinstance(old, Replaceable) and (is_torch(old.value) or not key.endswith(EXTRA_STATE))
        if key not in upgrades.given and key not in four_bit.keys
    ]
    untyped += [part.key for part in unlisted if part.name in part.module._buffers]
    tree.update({part.key: part.value for part in unlisted})
    tree.update(dict.fromkeys(ignored, Replaceable(None)))  # the source may have them
    if isinstance(saved, MappingNode) and unlisted:
        listed = parts(saved)
        more = [(p.key, p.node) for p in unlisted if p.node is not ABSENT and p.key not in listed]
        saved = msgspec.structs.replace(saved, items=[*saved.items, *more])
    # Only a hook or a loader of the module's own has a use for this.
    metadata = None if is_stock else _metadata(found, tree, saved, upgraded)

    def restore(new: Any) -> None:
        for key in ignored:
            new.pop(key, None)
        for key in untyped:
            if is_array(value := new.get(key)) and not is_torch(value):
                new[key] = tensor_of(source_view(value))
        for key, module, name, old, _ in unlisted:
            if (value := new.pop(key)) is not (old.value if isinstance(old, Replaceable) else old):
                setattr(module, name, value)
        upgrades.prepare(new)
        four_bit.restore(new, upgrades.for_torch)
        wrappers.prepare(new)
        # The call would copy each tensor to itself, which takes longer than reading the file.
        if not (is_stock and torch_hooks.are_own(found, new)):
            given = {k: t for k, t in handed.items() if new.get(k) is theirs[k] and t is not new[k]}
            # torch's quantized layers cannot do without an entry, so they get their own again.
            for key in [key for key in given if given[key] is None and key not in seen]:
                if torch_hooks.is_quantized_layer(found.get(key.rpartition(".")[0])):
                    del given[key]
            expected = upgraded.difference(upgrades.unexpected)
            skipped.extend(torch_hooks.load_state_dict(root, new, metadata, given, made, expected))
        for module, _ in distinct.values():
            if isinstance(module, rnn):
                _flatten_for_cudnn(module)

    def objections() -> Iterator[str]:
        listed = parts(saved) if made else {}
        offered = [key for key in made if listed.get(key, ABSENT) is not ABSENT]
        if rejected := torch_hooks.without_loader(found, offered):
            yield (
                f"its state_dict() makes {listing(rejected)}, which its load_state_dict does not "
                "take back. Load it with the library that it comes from"
            )

    params = [
        p for module in found.values() for _, p in module._parameters.items() if p is not None
    ]
    # A tensor of the module may get its values only in `restore`, too late to stand for these.
    nodes = parts(saved) if upgrades.given else {}
    apart = [name for key in upgrades.given for name in references(nodes[key])]
    problems = misgrouped + four_bit.problems + upgrades.problems
    return state._replace(
        restore=restore,
        verdict=Verdict(upgrades.unexpected, problems, apart, upgrades.cause),
        objections=objections,
        saved=saved,
        device=common_device(params),
        handed=None if is_stock and not (handed or upgraded) else handed,
        skipped=skipped,
    )


def _fit_convolutions(
    modules: dict[str, Any], tree: Any, saved: Node, descs: Descs
) -> list[tuple[str, str]]:
    """Give saved weights that have a layer's groups its shape. Return those that have others."""
    table, listed, shapes, problems = descs.items, None, {}, []
    for path, module in modules.items():
        if "groups" not in vars(module) or not (layer := convolution_of(module)):
            continue
        key, listed = join(unwrapped(path), "weight"), listed or parts(saved)
        if not (layer.groups and isinstance(node := listed.get(key), TensorRef)):
            continue
        desc, row, weight = descs(node.name), table.rows[node.name], tree.get(key)
        if not (shape := torch_shape(desc, table.attrs[row], table.kinds[row])) or not (
            was_grouped(desc, table.attrs[row]) or (is_torch(weight) and weight.shape == shape)
        ):
            continue
        if objection := layer.objection(desc.shape[0]):
            problems.append((key, f"is stored as {desc}: {objection}"))
        shapes[node.name] = shape
    regroup(table, shapes, UNNAMED)
    return problems


def _metadata(modules: dict[str, Any], tree: Any, saved: Node, upgraded: set[str]) -> Any:
    """Return the versions that loaders are told. As in torch, a source that has none is old."""
    versions = decode(saved.metadata) if isinstance(saved, MappingNode) else None
    # Unless it is to upgrade them, a quantized layer gets the keys that only its own version has.
    known = {
        path: own
        for path, own in getattr(tree, "_metadata", {}).items()
        if torch_hooks.is_quantized_layer(modules.get(path))
        if not any(key.startswith(join(unwrapped(path), "")) for key in upgraded)
    }
    return {**(versions if isinstance(versions, dict) else {}), **known}


def unrecorded_tensors(root: Any, saved: Node) -> Iterator[str]:
    """Yield the saved tensors in attributes that the module would not save again."""
    recipes = _recipes(saved)
    for path, module in root.named_modules():
        if not can_rebuild(type(module)):
            entry = registration(type(module))
            for name, node in parts(parts(recipes.get(unwrapped(path))).get("attrs")).items():
                yield from () if name in entry.aux else references(node)


def _check_not_offloaded(modules: dict[str, Any]) -> None:
    """Accelerate keeps such weights elsewhere, and puts them back before each forward pass."""
    for path, module in modules.items():
        if (hook := vars(module).get("_hf_hook")) is None:
            continue
        if any(getattr(part, "offload", None) is True for part in getattr(hook, "hooks", [hook])):
            raise UnsupportedError(
                f"Accelerate has offloaded the weights of {repr(path) if path else 'the module'}. "
                "Load before offloading, and save what "
                "accelerate.utils.modeling.get_state_dict_offloaded_model(model) returns"
            )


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


def _recipes(saved: Node) -> dict[str, Node]:
    # The two sides may be wrapped differently. A module follows its wrapper, and takes its place.
    return {unwrapped(str(k)): r for k, r in parts(recipe_of(saved).get("modules")).items()}


def _unlisted(modules: dict[str, Entry], saved: Node) -> Iterator[_Part]:
    """Yield what to load besides the module's present state dict."""
    recipes, listed = _recipes(saved), parts(saved)
    for path, (module, entry) in modules.items():
        is_custom = not is_torchs_own(module)
        if not (is_custom or entry.aux or len(module._buffers)):
            continue
        recipe = parts(recipes.get(prefix := unwrapped(path)))
        buffers, attrs = parts(recipe.get("buffers")), parts(recipe.get("attrs"))
        found: dict[str, tuple[Any, Node]] = {}
        for name, buffer in module._buffers.items():
            node = buffers.get(name, ABSENT)
            if name not in getattr(module, "_non_persistent_buffers_set", ()):
                if buffer is None and is_custom and join(prefix, name) in listed:
                    found[name] = Replaceable(None), ABSENT  # it is made by the first pass
                elif buffer is not None and node is None:
                    found[name] = Replaceable(buffer, derived=lambda _: False), None
            elif is_meta(buffer):
                found[name] = buffer, node if is_tensor(node) else ABSENT
            elif name in entry.aux:  # the source may have had it in its state dict
                found[name] = _marked(buffer, listed.get(join(prefix, name), node))
            elif is_tensor(node):
                found[name] = _derived(buffer), node
        for name in () if can_rebuild(type(module)) else filter(attrs.__contains__, vars(module)):
            if is_tensor(attrs[name]):  # the program that saved it took it for state
                found[name] = _derived(vars(module)[name]), attrs[name]
        if is_custom:  # a meta tensor is no use, and nothing will fill it
            hollow = {name: value for name, value in vars(module).items() if _has_meta(value)}
            found |= {name: (value, ABSENT) for name, value in hollow.items()}
        for name in ordinary(module, dict.fromkeys(sorted(entry.aux))):
            if name in attrs or name in vars(module):
                found[name] = _marked(vars(module).get(name), attrs.get(name, ABSENT))
        for name, (value, node) in found.items():
            if name not in entry.skip:
                yield _Part(join(prefix, name), module, name, value, node)


def _has_meta(value: Any) -> bool:
    return any(map(is_meta, value)) if type(value) in (list, tuple) else is_meta(value)


def _marked(value: Any, node: Node) -> tuple[Any, Node]:
    """Auxiliary state takes whatever was saved, and counts as missing if nothing was."""
    return value if node is ABSENT or (is_meta(value) and is_tensor(node)) else Replaceable(
        value
    ), node


def _derived(tensor: Any) -> Replaceable:
    return Replaceable(tensor, derived=functools.partial(_agrees, tensor))


def _agrees(buffer: Any, saved: Any) -> bool:
    """Compare in the coarser type, since either side may have been cast."""
    if not (is_ordinary_torch(buffer) and is_ordinary_torch(saved)):
        return True
    torch = import_torch()
    dtypes = [buffer.dtype, saved.dtype]
    is_float = all(dtype.is_floating_point for dtype in dtypes)
    dtype = max(dtypes, key=lambda d: torch.finfo(d).eps) if is_float else buffer.dtype
    bits = [t.detach().to(buffer.device, dtype).contiguous().view(-1) for t in (buffer, saved)]
    return buffer.shape == saved.shape and bool(torch.equal(*[b.view(torch.uint8) for b in bits]))
