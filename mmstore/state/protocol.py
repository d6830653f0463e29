"""How an object that is not a plain container gives up its state and takes it back."""

from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from mmstore.contents.table import Contents, Table
from mmstore.contents.tree import (
    Node,
    Path,
    label,
)
from mmstore.errors import Error, MismatchError
from mmstore.interop.torch import is_ordinary_torch
from mmstore.layout.desc import Desc


@dataclass(frozen=True, slots=True, eq=False)
class Descs:
    """Describes each of the `items` of a source, by name. Meta tensors get memory on `device`.

    With `ungroups`, grouped weights may take the shapes of their targets. `source` is what
    the items were taken from.
    """

    items: Table
    device: str = "cpu"
    ungroups: bool = False
    source: Contents | None = None

    def __call__(self, name: str) -> Desc:
        return self.items.desc(name)

    @property
    def is_awaited(self) -> bool:
        """Whether the source is a channel whose bytes have not been received."""
        return bool(self.source and self.source.receive)


class NotReceivedError(Error):
    """A match depends on values that are still in a channel. Receive them, and match again."""


@dataclass(frozen=True, slots=True, eq=False)
class Replaceable:
    """Part of a state that takes whatever a source has, where other parts are filled in place.

    What a constructor makes is `derived`, and only a rollback restores it. That function tells
    whether the saved value agrees with it.
    """

    value: Any
    derived: Callable[[Any], bool] | None = None


class RecipeWriter(Protocol):
    """What writing a recipe takes."""

    def attempt(self, value: Any, key: str, refuse: Callable[[Any], bool] | None) -> Node:
        """Encode what belongs under `key`, as an opaque node if it holds anything to `refuse`."""

    def identify(self, value: Any) -> int:
        """Return a number that is the same wherever this object occurs."""

    def names_of(self, parameters: Sequence[Any]) -> Node:
        """Return a list that will have the name of each of `parameters` that is saved."""


class Filled(NamedTuple):
    """The target's `arrays` in its order, each under the name of its source, and all `names`."""

    arrays: dict[str, Any]
    names: list[str]


class Verdict(NamedTuple):
    """What an object knows of the entries that it takes whole, which no match can see into."""

    unexpected: Sequence[str]  # keys that count as extra, though `restore` is given them
    mismatched: Sequence[tuple[str, str]]  # each a key, and what is wrong with it
    apart: Sequence[str]  # tensors to make anew, even if the source ties them to one that is filled
    cause: Exception | None = None  # what its code raised in a dry run


class State(NamedTuple):
    """An object as a tree of containers, arrays and other objects."""

    tree: Any
    # Takes the tree once it is filled. Returns a replacement, or None if the object was changed.
    restore: Callable[[Any], Any]
    # The role of every tensor, or of those under each key.
    roles: str | dict[Any, str] | None = None
    # What its tensors load as, where that is not what they are in the tree.
    kind: str | None = None
    # The stored mapping's type and recipe.
    type: str | None = None
    recipe: Callable[[RecipeWriter], Mapping[str, Any]] | None = None
    # What is wrong with the source, found before anything changes.
    objections: Callable[[], Iterable[str]] | None = None
    # The source's node as the tree should be matched against it, if not as it is.
    saved: Node = None
    # Keys that the source may have, and that are passed over.
    ignored: Container[Any] = ()
    # Whether the tree's arrays are only copies, and if so of which framework's.
    copies: bool = False
    foreign: str | None = None
    # Whether it is a framework's variable, which `restore` assigns to.
    is_variable: bool = False
    # Where torch tensors go that it does not have yet.
    device: str = "cpu"
    # Torch tensors of the tree that `restore` would rather fill itself. A load that copies puts a
    # new one with the source's values in the place of each, or `None` if the source has none.
    # It is `None` if no hook or loader will run.
    handed: dict[Any, Any] | None = None
    # Where `restore` lists the keys that the object's own code left out.
    skipped: list[str] | None = None
    verdict: Verdict | None = None
    # Whether it is an optimizer that has taken no step.
    is_fresh: bool = False
    # Gives the state to match instead, once it is known which array each saved tensor fills.
    arranged: "Callable[[Filled], State] | None" = None

    def restored(self, tree: Any, path: Path) -> Any:
        """Call `restore`, which runs other people's code, and name the place if that fails."""
        try:
            return self.restore(tree)
        except (LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
            name = repr(label(path)) if path else "the network"
            raise MismatchError(
                f"{name} refused the saved state ({error!r}), after other parts of the "
                "target had been filled. Load all of it, into an object like the one that was saved"
            ) from error
        except Exception as error:
            error.add_note("This came after other parts of the target had been filled.")
            raise


def tensor_key(array: Any) -> Hashable:
    """Return a value that is equal for a torch parameter and its entry in a state dict."""
    if is_ordinary_torch(array) and (pointer := array.data_ptr()):
        return pointer, array.shape, array.stride()
    return id(array)
