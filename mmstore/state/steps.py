"""Following the steps of a mapped torch network: when one is over, and what it writes."""

import collections
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np

from mmstore.errors import UnsupportedError
from mmstore.interop.torch import is_meta, is_ordinary_torch
from mmstore.layout.desc import Shape
from mmstore.layout.ranges import PAGE
from mmstore.native.shadow import SMALL
from mmstore.optional import if_imported, import_torch
from mmstore.state.adapters.torch_config import OWN_HOOK
from mmstore.state.flatten import Flattened
from mmstore.system.mmap import bytes_at

_STEPPING = -1  # in place of a version, while a step writes rows that it has announced
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Listener(Protocol):
    """What `Steps` reports to."""

    def _before_step(self, changes: Mapping[int, Set[int] | None]) -> None:
        """A step is about to write these pages of the tables and frozen extents, or all of one."""

    def _on_new_state(self) -> None:
        """A step has made or replaced a tensor."""

    def _between_steps(self) -> None:
        """The program is at an instant that it could resume from."""


class Steps:
    """Hooks on the optimizers of a network, and after each step on its modules.

    `counts` has each optimizer's steps since the last commit. `key_of` gives a tensor's extent.
    """

    _listener: Listener  # only with an optimizer, or the cycle would delay a dropped file's closing

    def __init__(self, key_of: Callable[[Any], int | None]) -> None:
        self._key_of = key_of
        self.counts: collections.Counter[Any] = collections.Counter()
        self.in_progress: set[Any] = set()
        self.waits_for_forward = True
        self._handles: dict[Any, list[Any]] = {}
        self._pointers: dict[Any, list[int]] = {}
        self._roots: list[Any] = []
        self._sparse: dict[int, Any] = {}  # the parameters that get sparse gradients, by id
        # The version counter of each tensor that may be trusted, if only steps have moved it.
        self._versions: dict[int, tuple[Any, int]] = {}
        self._armed: list[Any] = []
        self._stop_watching: Callable[[], object] = lambda: None
        self._key = f"{OWN_HOOK}{id(self)}"

    def has_optimizers(self) -> bool:
        """Return whether there is any step to follow."""
        return bool(self._handles)

    def sparse_shapes(self) -> set[Shape]:
        """Return the shapes of the tensors that are updated by rows."""
        return {tuple(param.shape) for param in self._sparse.values()}

    def find(self, values: Iterable[Any]) -> None:
        """Take note of the modules among a network's objects, and of their sparse tables."""
        self._roots = [v for v in values if isinstance(v, if_imported("torch.nn", "Module"))]
        embeddings = (
            *if_imported("torch.nn", "Embedding"),
            *if_imported("torch.nn", "EmbeddingBag"),
        )
        for module in self._modules():
            if isinstance(module, embeddings) and module.sparse and module.weight.requires_grad:
                self._sparse[id(module.weight)] = module.weight

    def follow(self, values: Iterable[Any], listener: Listener) -> None:
        """Hook the optimizers among a network's objects, and note where their tensors are."""
        for optimizer in optimizers(values):
            if not self._handles:
                self._listener = listener
                self._stop_watching = _watch_all_steps(self._adopt)
            self._hook(optimizer)

    def _hook(self, optimizer: Any) -> None:
        if optimizer not in self._handles:
            eager = import_torch().compiler.disable
            self._handles[optimizer] = [
                optimizer.register_step_pre_hook(eager(self._before)),
                optimizer.register_step_post_hook(eager(self._after)),
            ]
        self._pointers[optimizer] = _pointers(optimizer)

    def _adopt(self, optimizer: Any) -> None:
        """Follow an optimizer that has taken another's place, or commits would end with that."""
        if optimizer not in self._handles:
            dense = filter(is_ordinary_torch, _parameters(optimizer))
            if any(self._key_of(param) is not None for param in dense):
                self._hook(optimizer)

    def is_following(self, values: Iterable[Any]) -> bool:
        """Return whether `follow` would find no new optimizer."""
        return all(optimizer in self._handles for optimizer in optimizers(values))

    def classify(self, flat: Flattened) -> tuple[set[int], set[int], set[int]]:
        """Return the extents that are tables, that are frozen, and that can be trusted.

        Those last have not been written since the last call, as far as torch knows.
        """
        if not (parameter := if_imported("torch.nn", "Parameter")):
            return set(), set(), set()
        trained, tables = set(), []
        for optimizer in self._handles:
            for group in optimizer.param_groups:
                for param in [param for param in group["params"] if param.requires_grad]:
                    trained.add(id(param))
                    if id(param) in self._sparse and _steps_by_rows(optimizer, group):
                        tables += _rowwise(optimizer, param)
        arrays = [array for array in flat.arrays.values() if type(array) in parameter]
        frozen = [a for a in arrays if id(a) not in trained and id(a) not in self._sparse]
        found = [self._by_extent(tensors) for tensors in (tables, frozen)]
        old, tensors = self._versions, found[0] | found[1]
        # The rest of a step that is in progress has been announced for the commit before.
        self._versions = (
            {} if self.in_progress else {id(t): (t, t._version) for t in tensors.values()}
        )
        trusted = {k for k, t in tensors.items() if id(t) in old and old[id(t)][1] == t._version}
        return set(found[0]), set(found[1]), trusted

    def _by_extent(self, tensors: list[Any]) -> dict[int, Any]:
        large = [t for t in tensors if is_ordinary_torch(t) and t.nbytes >= SMALL]
        found = {self._key_of(t): t for t in large if not t.is_inference()}
        return {key: tensor for key, tensor in found.items() if key is not None}

    def restart(self) -> None:
        """Count from this instant, which has been committed."""
        self.counts.clear()
        self.in_progress.clear()  # a step that raised is part of it now
        self._disarm()

    def arm(self) -> None:
        """Report the start of this thread's next forward pass.

        The hooks are there only until then, so a module is mostly its program's own.
        """
        self._disarm()
        self._armed = [
            m for m in self._modules() if isinstance(vars(m).get("_forward_pre_hooks"), dict)
        ]
        thread, params = threading.get_ident(), self._parameter_ids()
        # Before the first step the program may well be setting them.
        weights = self._sample_weights() if self.counts else None

        def report() -> None:
            if threading.get_ident() != thread or self.in_progress:
                return
            # `functional_call` puts other tensors in the modules for the time of the pass.
            if self._parameter_ids() != params:
                return
            # A validation may have swapped an average in for the weights that are being trained.
            if import_torch().is_grad_enabled() or weights in (None, self._sample_weights()):
                self._disarm()
                self._report()

        hook = _BeforeForward(self._key, report)
        for module in self._armed:
            module._forward_pre_hooks[self._key] = hook
            module._forward_pre_hooks.move_to_end(self._key, last=False)

    def stop(self) -> None:
        """Remove every hook."""
        self._disarm()
        self._stop_watching()
        vars(self).pop("_listener", None)
        while self._handles:
            for handle in self._handles.popitem()[1]:
                handle.remove()

    def _modules(self) -> list[Any]:
        return list({id(m): m for root in self._roots for m in root.modules()}.values())

    def _parameter_ids(self) -> list[int]:
        return [id(param) for module in self._armed for _, param in module._parameters.items()]

    def _sample_weights(self) -> list[bytes]:
        """Return the first element of each parameter that is being trained."""
        params = [p for optimizer in self._handles for p in _parameters(optimizer)]
        dense = [p for p in params if is_ordinary_torch(p) and p.is_cpu and p.data_ptr()]
        return [bytes_at(p.data_ptr(), min(p.nbytes, p.itemsize)).tobytes() for p in dense]

    def drop_gradients(self) -> None:
        """Forget what a step that was cut short has left in the parameters."""
        for optimizer in self._handles:
            for param in _parameters(optimizer):
                param.grad = None

    def _disarm(self) -> None:
        while self._armed:
            self._armed.pop()._forward_pre_hooks.pop(self._key, None)

    def _report(self) -> None:
        with import_torch().inference_mode(False):  # in which a bound tensor could not be trained
            self._listener._between_steps()

    def _before(self, optimizer: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.in_progress.discard(optimizer)  # its last step may have raised
        is_first = bool(self._armed) and not self.counts
        if (is_first or self.counts[optimizer]) and not self.in_progress:  # no pass has been seen
            self._report()
        self.in_progress.add(optimizer)
        changes: dict[int, Set[int] | None] = {}
        has_closure = any(map(callable, [*args[1:], *kwargs.values()]))  # with gradients to come
        for group in optimizer.param_groups:
            for param in group["params"]:
                is_sparse = param.grad is not None and param.grad.is_sparse
                if is_sparse:
                    self._sparse[id(param)] = param
                is_written = param.grad is not None or (has_closure and param.requires_grad)
                if is_written and (id(param) in self._versions or id(param) in self._sparse):
                    by_rows = is_sparse and not has_closure and _steps_by_rows(optimizer, group)
                    changes |= self._foresee(optimizer, param, by_rows)
        self._listener._before_step(changes)

    def _foresee(self, optimizer: Any, param: Any, by_rows: bool) -> dict[int, Set[int] | None]:
        changes: dict[int, Set[int] | None] = {}
        for key, tensor in self._by_extent(_rowwise(optimizer, param)).items():
            _, version = self._versions.pop(id(tensor), (None, None))
            if by_rows and tensor.is_contiguous() and version == tensor._version:
                changes[key] = _pages(tensor, param.grad._indices()[0].numpy())
                self._versions[id(tensor)] = tensor, _STEPPING
            else:
                changes[key] = None
        return changes

    def _after(self, optimizer: Any, *_: object) -> None:
        self.in_progress.discard(optimizer)
        self.counts[optimizer] += 1
        for tensor, version in list(self._versions.values()):
            if version == _STEPPING:
                self._versions[id(tensor)] = tensor, tensor._version
        if _pointers(optimizer) != self._pointers[optimizer]:
            self._listener._on_new_state()
        if self.waits_for_forward:
            self.arm()


class _BeforeForward:
    """A forward pre-hook that does nothing in a copy of its module."""

    def __init__(self, key: str, report: Callable[[], None] | None) -> None:
        self._key, self._report = key, report
        self._torch = import_torch()

    def __call__(self, module: Any, _: object) -> None:
        if self._torch.compiler.is_compiling() or self._torch.jit.is_tracing():
            return
        if self._report:
            self._report()
        else:
            module._forward_pre_hooks.pop(self._key, None)

    def __deepcopy__(self, memo: object) -> "_BeforeForward":
        return _BeforeForward(self._key, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, ({}, "get")  # which gives the arguments back, and needs no mmstore


def optimizers(values: Iterable[Any]) -> list[Any]:
    """Return those of `values` that are torch optimizers."""
    return [value for value in values if hasattr(value, "register_step_post_hook")]


@contextmanager
def table_state(values: list[Any], shapes: Set[Shape]) -> Iterator[dict[int, complex]]:
    """Give fresh optimizers meta tensors for the state of their tables, so none is on the heap.

    The block is to bind them. It gets, by id, the first value of each that does not start as zero.
    """
    made, fills = [], {}
    for optimizer in optimizers(values):
        torch = import_torch()
        for param in _parameters(optimizer):
            state = optimizer.state.get(param, {})
            if type(optimizer) is torch.optim.SparseAdam and not state:
                if tuple(param.shape) in shapes and param.requires_grad:
                    moments = {name: torch.empty_like(param, device="meta") for name in _MOMENTS}
                    optimizer.state[param] = {"step": 0, **moments}
                    made.append((optimizer, param))
            elif isinstance(optimizer, torch.optim.Adagrad) and is_meta(state.get("sum")):
                value = optimizer.defaults["initial_accumulator_value"]
                fills[id(state["sum"])] = complex(value, value) if param.is_complex() else value
    try:
        yield fills
    except BaseException:
        for optimizer, param in made:
            del optimizer.state[param]
        raise


def _watch_all_steps(method: Callable[[Any], None]) -> Callable[[], object]:
    """Call `method` before any optimizer's step while its object lives. Return how to stop."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    reference = weakref.WeakMethod(method)

    def hook(optimizer: Any, *_: object) -> None:
        if call := reference():
            call(optimizer)

    handle = register_optimizer_step_pre_hook(import_torch().compiler.disable(hook))
    return handle.remove


def refuse_steps(spans: list[range], name: str) -> None:
    """Make any optimizer of this process raise if it would write to `spans`."""

    def check(optimizer: Any, *_: object) -> None:
        if any(at in span for at in _pointers(optimizer) for span in spans):
            raise UnsupportedError(
                f"{name} was mapped before this process was forked, so a step here would not "
                "reach the file. Train in the process that maps the network, or step a "
                "copy.deepcopy of it"
            )

    if if_imported("torch.optim", "Optimizer"):
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        register_optimizer_step_pre_hook(check)


def _parameters(optimizer: Any) -> list[Any]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _steps_by_rows(optimizer: Any, group: Mapping[str, Any]) -> bool:
    """Return whether a step is known to write only the rows that a sparse gradient has."""
    optim = import_torch().optim
    is_plain = type(optimizer) is optim.SGD and not group["momentum"]
    return is_plain or type(optimizer) in (optim.SparseAdam, optim.Adagrad)


def _rowwise(optimizer: Any, param: Any) -> list[Any]:
    """Return a parameter, and its state that has the same rows."""
    state = optimizer.state.get(param, {}).values()
    return [param, *(t for t in state if is_ordinary_torch(t) and t.shape == param.shape)]


def _pages(table: Any, rows: Any) -> set[int]:
    width = table.nbytes // len(table)
    starts = np.unique(rows) * width
    offsets = np.append(np.arange(0, width, PAGE), width - 1)
    return set(((starts[:, None] + offsets) // PAGE).ravel().tolist())


def _pointers(optimizer: Any) -> list[int]:
    """Return the address of each tensor that a step of `optimizer` writes."""
    return list(_addresses([*_parameters(optimizer), *optimizer.state.values()], import_torch()))


def _addresses(values: Iterable[Any], torch: Any) -> Iterator[int]:
    for value in values:
        if isinstance(value, torch.Tensor):
            if not torch.nn.parameter.is_lazy(value) and value.layout is torch.strided:
                yield value.data_ptr()
        elif isinstance(value, dict | list | tuple):
            yield from _addresses(value.values() if isinstance(value, dict) else value, torch)
