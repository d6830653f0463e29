"""Wrapper subclasses of torch's `Tensor`, which are inner tensors and a context around them.

A file only names the classes. They come from the target or from `register`, and such a class
vouches for the wrappers and passive dataclasses of its package that the program has imported.
"""

import copy
import dataclasses
import enum
import inspect
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from mmstore.contents.quantized import SUBCLASS, is_subclass
from mmstore.contents.scalars import Scalar
from mmstore.contents.tree import (
    ABSENT,
    CONTAINERS,
    Decoder,
    MappingNode,
    Node,
    Path,
    SequenceNode,
    children,
    decode,
    is_code,
    is_object,
    label,
    parts,
    recipe_of,
    references,
)
from mmstore.errors import Error, FormatError, UnregisteredError, UnsupportedError, an, listing
from mmstore.interop.torch import is_torch, repoint
from mmstore.optional import import_torch
from mmstore.state.adapters import objects
from mmstore.state.containers import of_class
from mmstore.state.protocol import RecipeWriter, Replaceable, State
from mmstore.state.registry import allowlist, enum_named, is_registered, registered, registration


@dataclasses.dataclass(frozen=True, slots=True)
class Blank:
    """Stands in a target for a wrapper that is to be made. Its class may be of these `packages`."""

    packages: frozenset[str]
    device: str = "cpu"


def is_wrapper(value: Any) -> bool:
    """Return whether `value` is a tensor that this process has whole, in other tensors."""
    return _wraps(type(value)) and not value.is_nested


def _wraps(kind: type) -> bool:
    if not (hasattr(kind, "__tensor_flatten__") and issubclass(kind, import_torch().Tensor)):
        return False
    return not any(base.__module__.startswith("torch.distributed") for base in kind.__mro__)


def packages_of(kinds: Iterable[type]) -> frozenset[str]:
    """Return the libraries that define `kinds` and their bases."""
    found = {objects.package(base) for kind in kinds for base in kind.__mro__}
    return frozenset(found - {"torch", *sys.stdlib_module_names})


def _flattened(tensor: Any) -> tuple[dict[str, Any], Any]:
    try:
        names, context = tensor.__tensor_flatten__()
    except NotImplementedError as error:
        raise UnsupportedError(f"{type(tensor).__name__} cannot be flattened: {error}") from error
    return {name: getattr(tensor, name) for name in names}, context


def wrapper_state(tensor: Any, saved: Node) -> State:
    """Return the state of a wrapper. Its inner tensors are filled in place."""
    inner, context = _flattened(tensor)
    kind = type(tensor)

    def recipe(writer: RecipeWriter) -> dict[str, Any]:
        if references(node := writer.attempt(context, "context", None)):
            raise UnsupportedError(
                f"the context of {kind.__name__} holds a tensor; "
                "list it among the names that its __tensor_flatten__ returns"
            )
        is_parameter = isinstance(tensor, import_torch().nn.Parameter)
        return {
            "class": registration(kind).name,
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "shape": list(tensor.shape),
            "strides": list(tensor.stride()),
            **({"learns": tensor.requires_grad} if is_parameter else {}),
            "context": node,
        }

    # A pickle has every attribute. What `__tensor_flatten__` leaves out is no state.
    caches = {
        name: part
        for name in parts(saved)
        if name not in inner and (part := getattr(tensor, str(name), None)) is not None
    }

    def as_saved() -> Any:
        return _made(saved, {**caches, **inner}, tensor, packages_of([kind]), ())

    def objections() -> Iterator[str]:
        theirs = recipe_of(saved)
        if not (is_subclass(saved) and objects.is_same_class(tensor, saved)):
            other = an(theirs["class"]) if is_subclass(saved) else "not"
            yield f"the target is {an(kind.__name__)}, and the source is {other}"
        elif (shape := decode(theirs.get("shape"))) != list(tensor.shape):
            yield f"it has shape {shape}, the target {list(tensor.shape)}"
        elif (names := [name for name in parts(saved) if name not in caches]) and (
            set(names) != set(inner)
        ):
            yield f"it is made of {listing(names)}, the target of {listing(list(inner))}"
        else:
            try:
                _check_settings(tensor, as_saved())
            except Error as error:
                yield str(error)

    def restore(_: Any) -> None:
        if is_subclass(saved):
            new = as_saved()
            if tensor.is_meta or not _is_same(_flattened(new)[1], context):
                _become(tensor, new)
        elif tensor.is_meta:
            _become(tensor, _around(tensor, inner))

    return State(
        inner, restore, type=SUBCLASS, recipe=recipe, objections=objections, ignored=caches
    )


def _check_settings(old: Any, new: Any) -> None:
    """Let the class say, as it does in `load_state_dict`, whether it takes another context."""
    ours, theirs = _flattened(old)[1], _flattened(new)[1]
    if _is_same(ours, theirs):
        return
    torch = import_torch()

    def zeros(part: Any) -> Any:
        return torch.zeros_like(part, device="cpu" if part.is_meta else part.device)

    try:
        with torch.no_grad():
            remade(old, zeros).copy_(remade(new, zeros))
    except Exception:  # each class has its own way to refuse
        if isinstance(ours, dict) and isinstance(theirs, dict):
            same = [key for key in ours if key in theirs and _is_same(ours[key], theirs[key])]
            ours, theirs = ({k: v for k, v in c.items() if k not in same} for c in (ours, theirs))
        raise UnsupportedError(
            f"it was made with {theirs!r:.300}, the target with {ours!r:.300}"
        ) from None


def _is_same(ours: Any, theirs: Any) -> bool:
    """Compare two contexts. A device only says where the tensor was."""
    if isinstance(ours, import_torch().device):
        return True
    if isinstance(ours, CONTAINERS) and isinstance(theirs, CONTAINERS):
        mine, other = dict(children(ours)), dict(children(theirs))
        return mine.keys() == other.keys() and all(_is_same(mine[k], other[k]) for k in mine)
    if type(ours) is type(theirs) and _is_record(ours):
        return _is_same(objects.attributes(ours), objects.attributes(theirs))
    return ours is theirs or bool(ours == theirs)


def _is_record(value: Any) -> bool:
    return not isinstance(value, enum.Enum) and objects.is_plain(value)


def remade(tensor: Any, change: Callable[[Any], Any]) -> Any:
    """Return a wrapper like `tensor`, around what `change` gives for each ordinary tensor in it."""
    if not is_wrapper(tensor):
        return change(tensor)
    return _around(tensor, {k: remade(v, change) for k, v in _flattened(tensor)[0].items()})


def leaves(tensor: Any) -> list[Any]:
    """Return the ordinary tensors in `tensor`, which may be a wrapper."""
    if not is_wrapper(tensor):
        return [tensor]
    return [leaf for part in _flattened(tensor)[0].values() for leaf in leaves(part)]


def give_memory(tensor: Any, device: Any) -> None:
    """Make a meta tensor, which may be a wrapper, into zeros on `device`."""
    new = remade(tensor, lambda part: import_torch().zeros_like(part, device=device))
    (_become if is_wrapper(tensor) else repoint)(tensor, new)


def _around(like: Any, inner: dict[str, Any]) -> Any:
    context = _moved(_flattened(like)[1], _device_of(inner))
    return type(like).__tensor_unflatten__(inner, context, like.shape, like.stride())


def _moved(context: Any, device: Any) -> Any:
    if isinstance(context, import_torch().device):
        return device or context
    if type(context) in (list, tuple):
        return type(context)([_moved(part, device) for part in context])
    if type(context) is dict:
        return {key: _moved(part, device) for key, part in context.items()}
    if dataclasses.is_dataclass(type(context)):
        context = copy.copy(context)
        for name, part in objects.attributes(context).items():
            objects.set_attribute(context, name, _moved(part, device))
    return context


def _device_of(inner: Mapping[str, Any]) -> Any:
    return next((part.device for part in inner.values() if is_torch(part)), None)


def _become(tensor: Any, new: Any) -> None:
    """Make `tensor` what `new` is. It stays the object that modules and optimizers refer to."""
    for name, part in objects.attributes(new).items():
        objects.set_attribute(tensor, name, part)
    if (tensor.device, tensor.dtype) != (new.device, new.dtype):
        import_torch()._C._swap_tensor_impl(tensor, new.requires_grad_(tensor.requires_grad))


class Handover:
    """Keeps a module's wrappers from `load_state_dict`, whose `copy_` might quantize them again.

    Code that has `seen` one is to get the saved tensor, so a copy is filled in its place in `tree`.
    """

    def __init__(
        self, tree: dict[str, Any], seen: Mapping[str, Any], made: Container[str], saved: Node
    ) -> None:
        kinds = set(filter(_wraps, set(map(type, tree.values()))))
        self._own = {k: t for k, t in tree.items() if type(t) in kinds and k not in made}
        listed = parts(saved) if self._own else {}
        self._seen = [key for key in self._own if key in seen and is_subclass(listed.get(key))]
        distinct = {id(tree[key]): tree[key] for key in self._seen}
        copies = {at: remade(old, import_torch().empty_like) for at, old in distinct.items()}
        tree.update({key: copies[id(tree[key])] for key in self._seen})

    def prepare(self, state: dict[str, Any]) -> None:
        """Take those that were filled in place out of `state`."""
        for key in self._seen:
            if self._own[key].is_meta:  # to which torch copies nothing
                give_memory(self._own[key], state[key].device)
        for key, tensor in self._own.items():
            if state.get(key) is tensor:
                del state[key]


def blank_state(blank: Blank, saved: Node) -> State:
    """Return the state that makes the wrapper `saved`."""
    tree = {
        k: blank if is_subclass(node) else Replaceable(None) for k, node in parts(saved).items()
    }

    def objections() -> Iterator[str]:
        try:
            _settings(saved, None, blank.packages, None, ())
        except Error as error:
            yield str(error)

    def restore(inner: dict[str, Any]) -> Any:
        return build(saved, lambda: inner, (), blank.packages)

    return State(tree, restore, objections=objections, device=blank.device)


def unfit(saved: Node, blank: Blank) -> str:
    """Return why a saved wrapper cannot go to an ordinary tensor."""
    name = str(recipe_of(saved).get("class"))
    line = f"is {an(name.rpartition('.')[2])}, and the target's is not. Quantize the target"
    if next(iter(blank_state(blank, saved).objections()), None):  # type: ignore[misc]
        return f"{line} alike, or build it on the meta device and add the line {_line(name)}"
    return f"{line} alike, or build it on the meta device"


def _line(name: str) -> str:
    short = name.rpartition(".")[2]
    return f"`mmstore.register({short if short.isidentifier() else '...'}, name={name!r})`"


def build(
    node: Node,
    inner: Callable[[], dict[str, Any]],
    path: Path,
    packages: frozenset[str] = frozenset(),
) -> Any:
    """Return the wrapper that `node` describes, around the tensors that `inner` makes."""
    kind = _Classes(packages, path).find(node, None, _wraps)  # first, so that errors name it
    new = _made(node, inner(), None, packages | packages_of([kind]), path)
    if (learns := recipe_of(node).get("learns")) is not None:
        new._is_param = True  # which is all that `Parameter` does to a subclass
        new.requires_grad_(bool(learns))
    return new


def _made(
    node: Node, inner: dict[str, Any], like: Any, packages: frozenset[str], path: Path
) -> Any:
    torch, recipe, device = import_torch(), recipe_of(node), _device_of(inner)
    kind, settings = _settings(node, like, packages, device, path)
    try:
        shape, strides = torch.Size(decode(recipe["shape"])), tuple(decode(recipe["strides"]))
        if "context" in recipe:
            return kind.__tensor_unflatten__(inner, settings, shape, strides)
        # As torch unpickles one.
        dtype = decode(Scalar("torch.dtype", str(recipe["dtype"])))
        new = torch.Tensor._make_wrapper_subclass(
            kind, shape, strides=strides, dtype=dtype, device=device
        )
        _check_names(kind, state := {**inner, **settings})
        if kind.__setstate__ is torch.Tensor.__setstate__:
            torch._utils._set_obj_state(new, state)
        else:
            new.__setstate__(state)
        _flattened(new)
        return new
    except Error:
        raise
    except Exception as error:  # the class's own code
        raise FormatError(
            f"{_place(path)} is not {an(kind.__name__)} as this version of the class makes them "
            f"({error!r:.300}). Load it with the version that saved it"
        ) from error


def _settings(
    node: Node, like: Any, packages: frozenset[str], device: Any, path: Path
) -> tuple[Any, Any]:
    """Return the class of a saved wrapper, and its context or the attributes of its pickle."""
    recipe = recipe_of(node)
    kind = _Classes(packages, path).find(node, like, _wraps)
    if not _wraps(kind):
        raise FormatError(f"{_place(path)} is saved as a wrapper tensor, which {kind} is not")
    is_flat = "context" in recipe
    if like is not None:
        like = _flattened(like)[1] if is_flat else objects.attributes(like)
    decoder = _Settings(_Classes(packages | packages_of([kind]), path), like, device)
    return kind, decoder.decode(recipe.get("context" if is_flat else "attributes"))


def _place(path: Path) -> str:
    return repr(label(path)) if path else "it"


def _check_names(kind: type, state: Mapping[Any, Any]) -> None:
    """A file cannot hide a class's own method. Wrappers often hide torch's, such as `values`."""
    torchs = import_torch().Tensor if _wraps(kind) else object
    shadowing = [name for name in state if objects.shadows(kind, name)]
    data = [n for n in shadowing if not (str(n).startswith("_") or callable(state[n]))]
    if hidden := [n for n in shadowing if not (n in data and hasattr(torchs, str(n)))]:
        raise FormatError(f"attribute {hidden[0]!r} would hide part of {kind.__name__}")


class _Classes(NamedTuple):
    """Finds the classes that the wrapper at `path` needs."""

    packages: frozenset[str]
    path: Path

    def find(self, node: Node, like: Any, is_allowed: Callable[[type], bool]) -> Any:
        """Return the class of `node`. One that is only of the `packages` must be allowed."""
        if like is not None and objects.is_same_class(like, node):
            return type(like)
        name = str(recipe_of(node).get("class"))
        entry = registered(name) or (None if is_subclass(node) else enum_named(name))
        if entry and isinstance(entry.target, type):
            return entry.target
        module, _, short = name.rpartition(".")
        if module.partition(".")[0] in self.packages:
            # Asking a lazy module for any attribute, even its class, would import it.
            kind: Any = inspect.getattr_static(sys.modules.get(module), short, None)
            is_near = issubclass(type(kind), type) and objects.package(kind) in self.packages
            if is_near and is_allowed(kind):
                return kind
        raise self.unregistered(name)

    def named_tuple(self, fields: tuple[str, ...], default: type) -> Any:
        """Return the class of which a file has only the bare name and the `fields`."""
        direct = list(filter(_is_named_tuple, tuple.__subclasses__()))
        for kind in reversed([*direct, *[sub for base in direct for sub in base.__subclasses__()]]):
            is_near = objects.package(kind) in self.packages and _is_data_class(kind)
            if (is_near or is_registered(kind)) and (
                kind.__name__,
                *getattr(kind, "_fields", ()),
            ) == fields:
                return kind
        return default

    def unregistered(self, name: str) -> UnregisteredError:
        return UnregisteredError(
            f"{_place(self.path)} needs {name!r}, which is not registered. Add the line "
            f"{_line(name)}, or load `into` a target that has such a tensor there. "
            "`mmstore.open` gives the tensors in it"
        )


def _is_data_class(kind: type) -> bool:
    """Return whether `kind` is only data: to make, call or drop an instance runs no code of its."""
    if any(name in vars(base) for base in kind.__mro__ for name in ("__call__", "__del__")):
        return False
    return _is_named_tuple(kind) or (
        dataclasses.is_dataclass(kind) and kind.__new__ is object.__new__
    )


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_make")


class _Settings(Decoder):
    """Makes a context. `like` is the target's own, which lends its classes and its functions."""

    def __init__(self, classes: _Classes, like: Any, device: Any) -> None:
        super().__init__()
        self._classes, self._like, self._device = classes, like, device

    def build(self, node: Scalar | SequenceNode | MappingNode, path: Path) -> Any:
        like = self._like
        for key in path:
            table = dict(children(like)) if isinstance(like, CONTAINERS) else None
            like = (objects.attributes(like) if table is None else table).get(key)
        if isinstance(node, Scalar) and is_code(node):
            return self._code(node, like)
        value = super().build(node, path)
        if isinstance(value, import_torch().device):
            return self._device or value
        if isinstance(node, SequenceNode) and node.fields and like is None:
            return self._classes.named_tuple(node.fields, type(value))._make(value)
        if not (isinstance(node, MappingNode) and is_object(node)):
            return of_class(like, value)
        kind = self._classes.find(node, like, _is_data_class)
        if issubclass(kind, enum.Enum):
            if "name" in value:
                return kind[value["name"]]
            # With more than one argument, the call would define a class.
            (member,) = value["args"] if node.type == "call" else [value["value"]]
            return kind(member)
        if node.type == "call" and _is_named_tuple(kind):
            return kind._make(value["args"])
        if node.type != "object":
            raise UnsupportedError(f"{kind.__name__} cannot be made from its attributes")
        _check_names(kind, value)
        new = kind.__new__(kind)
        for name, part in value.items():
            objects.set_attribute(new, name, part)
        for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
            if field.init and not hasattr(new, field.name):
                raise ValueError(f"it lacks the field {field.name!r} of {type(new).__name__}")
        return new

    def _code(self, node: Scalar, like: Any) -> Any:
        if node == ABSENT or node.type == "opaque":
            if like is None:
                raise UnsupportedError(
                    f"{_place(self._classes.path)} has {an(node.text)}, which a file cannot hold. "
                    "Load `into` a target that has such a tensor there"
                )
            return like
        ours = objects.code_node(like)
        if ours and ours.text.rpartition(".")[2] == node.text.rpartition(".")[2]:
            return like
        if entry := registered(node.text):
            return entry.target
        if node.text in allowlist():
            return allowlist()[node.text]
        raise self._classes.unregistered(node.text)
