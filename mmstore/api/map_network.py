"""`map_network`: a network whose tensors are a file."""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from typing import Any, Self

from mmstore.api.follow import Follower
from mmstore.api.location import reading
from mmstore.api.store import Store, path_of
from mmstore.contents.encoder import check_name
from mmstore.contents.names import Globs, Names, Rename
from mmstore.contents.scalars import Scalar
from mmstore.contents.table import FLAT, Contents
from mmstore.contents.tree import Node, contains, is_code, parts, recipe_of
from mmstore.copy.read import fetch
from mmstore.errors import Error, MismatchError, TooLargeError, UnsupportedError, warn
from mmstore.formats.open import Mode, birth_of, check_mode, open_path
from mmstore.native.compact import shrink
from mmstore.native.journal import Recover
from mmstore.native.shadow import NetworkState, Shadow
from mmstore.native.snapshots import check_no_transaction, snapshot
from mmstore.native.structure import Structure
from mmstore.state.binding import Binding, bindable
from mmstore.state.flatten import Flattened
from mmstore.state.placement import Placement
from mmstore.state.restore import fill, network_files
from mmstore.state.resume import can_resume_by_view, plan_resume, resume_by_copy, resume_by_view
from mmstore.state.steps import Steps, optimizers, refuse_steps, table_state
from mmstore.system.file import closing_on_error
from mmstore.system.locks import has_writer
from mmstore.system.process import at_fork, interrupting, is_exit_orderly, physical_memory


class MappedNetwork:
    """A network whose memory is a file, as `map_network` gives it. It is a context manager.

    Leaving the block on an exception is like a kill: the file keeps its last commit.

    Attributes:
        store: The file's `Store`, for attributes and snapshots.
        resumed: Whether the network's values came from the file.

    >>> import mmstore as mm, numpy as np
    >>> net = {"weight": np.ones(2)}
    >>> with mm.map_network("net.mms", net) as mapped:
    ...     mapped.snapshot("start")
    ...     net["weight"] *= 3
    ...     mapped.rollback("start")
    >>> net["weight"].tolist()
    [1.0, 1.0]
    """

    store: Store
    resumed: bool

    def __init__(
        self, store: Store, network: Any, names: Names, *, writable: bool, recover: Recover
    ) -> None:
        self.store = store
        self._training: _Training | None = None
        self._follower: Follower | None = None
        self._handled = sys.exception()
        try:
            contents = store._contents()
            has_values = not writable or contents.whole_structure() != FLAT
            self.resumed = has_values and not (writable and store._writer().manifest.blank)
            _check_whole(store, contents, recover, writable=writable)
            if writable:
                stored = contents if has_values else None
                placement = Placement(names, contents.name, stored) if names else None
                self._training = _Training(store, network, names, placement)
                self._training.start(has_values=has_values, resumed=self.resumed)
            else:
                match = plan_resume(contents, network, names, writable=False)
                resume_by_view(network, match, private=store._live().mode == "c")
                if store._live().mode == "r":
                    self._follower = Follower(store, network, names, recover)
        except BaseException:
            self._release(whole=False, copy=None)
            raise

    def refresh(self) -> bool:
        """In mode `"r"`, move the network to the newest complete version of the file, verified.

        From the first call on, the network holds still between calls, whatever a trainer writes.
        So call it once before serving. No other thread may use the network during a call.

        Returns:
            Whether the network has moved. If this raises, it is whole at its old version.

        Raises:
            MismatchError: The new version does not fit the network, or a kill has left none that
                is sure to be complete.
            CorruptError: It fails a checksum.
            BusyError: A writer is changing tensors in place with no commit, or commits faster
                than they can be copied. A later call may succeed.
            UnsupportedError: In another mode, or once it is closed.

        >>> import mmstore as mm, numpy as np
        >>> served = {"weight": np.empty(2)}
        >>> with mm.open("net.mms", "w") as writer:
        ...     writer["weight"] = np.zeros(2)
        ...     with mm.map_network("net.mms", served, "r") as mapped:
        ...         writer["weight"] = np.ones(2)
        ...         mapped.refresh(), served["weight"].tolist()
        (True, [1.0, 1.0])
        """
        self.store._live()  # which raises once it is closed
        if (follower := self._follower) is None:
            raise UnsupportedError(
                f"{self.store._name}: a refresh would undo what the network has written, so it "
                "needs mode 'r'"
            )
        return follower.refresh()

    def commit(self) -> None:
        """Make this the instant to resume from after a kill. It does not wait for the disk.

        Call it once at the end of each step. From the first call on, the network is no longer
        committed by itself.

        Raises:
            UnsupportedError: In mode `"r"` or `"c"`, or once it is closed.
        """
        generation = self.store.generation
        self._writing().commit()
        self.store._rise_above(generation)

    def flush(self) -> None:
        """Commit, and make this instant survive a power cut too."""
        if self._training:
            self._writing().flush()
        self.store.flush()

    def snapshot(self, label: str) -> None:
        """Keep the network's present state in the file, under `label`.

        Tensors that have not changed since the last snapshot are not stored again.

        Args:
            label: The snapshot's name. One that has it is replaced.

        Raises:
            UnsupportedError: As for `commit`.
        """
        self._writing().flush(named=False)
        snapshot(self.store._writer(), check_name(label, "a snapshot's label"))

    def rollback(self, label: str) -> None:
        """Copy a snapshot back into the network, which stays bound.

        Args:
            label: One of `store.snapshots`.

        Raises:
            KeyError: There is no such snapshot.
            UnsupportedError: As for `commit`.
        """
        self._writing().rollback(label)

    def close(self, *, copy: bool = True) -> None:
        """Write and checksum everything, and release the file.

        While an exception is being handled, a network that commits keeps its last commit.

        Args:
            copy: Give a writable network its own memory back. If false it is left on copy-on-write
                mappings of the file, which is for a network that is larger than memory.

        Raises:
            MemoryError: On Windows, if the commit limit has no room for the private mappings.
                The file is closed and whole, and the torch tensors are on the meta device.
        """
        is_failing = sys.exception() not in (None, self._handled)  # as in a `finally`
        is_left = is_failing and self._training is not None and self._training.has_commits()
        self._release(whole=not is_left, copy=copy)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        # An exception may have come in the middle of a step.
        self._release(whole=kind is None, copy=None)

    def _writing(self) -> "_Training":
        self.store._writer()  # which says why not
        assert self._training
        return self._training

    def _release(self, *, whole: bool, copy: bool | None) -> None:
        self._follower = None
        if self._training:
            self._training.close(whole=whole, copy=copy)
            self._training = None  # or its writer would keep the file open
        elif not whole and (source := self.store._source):
            source.abandon()
        self.store.close()


class _Training:
    """A network in a writable store, and when its instants are recorded.

    It has a journal if it has plain values, which would otherwise fall behind its tensors, or if
    its program commits.
    """

    def __init__(
        self, store: Store, network: Any, names: Names, placement: Placement | None
    ) -> None:
        self._store, self._network, self._writer = store, network, store._writer()
        self._binding, self._names = Binding(self._writer, network, placement), names
        self._shadow = Shadow(self._writer)
        self._steps = Steps(self._binding.key_of)
        self._is_explicit = False  # whether `commit` has been called
        # A program that committed in its last run is given as many steps to do so again.
        self._interval = self._writer.manifest.interval
        self._is_named = bool(self._interval)
        self._is_blank = False  # whether the program may yet be setting the first weights
        self._is_busy, self._thread = False, threading.get_ident()

    def start(self, *, has_values: bool, resumed: bool) -> None:
        """Give the network the file's values if it has any, and bind it."""
        network_files[self] = self._writer.local.identity
        with self._changing():
            if has_values:
                self._resume()
            values = _objects(self._binding.flat(meta=True))
            self._steps.find(values)
            if optimizers(values):
                self._is_named, self._is_blank = True, not resumed
            if self._is_blank != self._writer.manifest.blank:
                self._writer.edit(lambda txn: setattr(txn.manifest, "blank", self._is_blank))
            with table_state(values, self._steps.sparse_shapes()) as fills:
                self._sync(self._binding.flat(meta=True), fills=fills)
            self._store._catch_up = weakref.WeakMethod(self._store_values)
            if self._writer.has_recovered:
                self._steps.drop_gradients()
            if self._is_blank:
                self._steps.arm()

    def has_commits(self) -> bool:
        """Return whether the file has an instant that the program means to resume from."""
        return self._is_named and self._is_writing() and self._has_journal()

    def _resume(self) -> None:
        contents = self._store._contents()
        match = plan_resume(contents, self._network, self._names, writable=True)
        if match.naming.is_rekeyed and not self._names:  # so that the file keeps its names
            self._binding.placement = Placement(self._names, contents.name, contents)
        self._binding.check_placement()
        self._steps.find([value for value, _, _ in match.states])
        self._binding.cache(contents.items, self._steps.sparse_shapes())
        if not can_resume_by_view(match):
            resume_by_copy(contents, self._network, self._names, match)
            return
        fetch(contents)
        # By way of private mappings, since nothing may change the file before it has a journal.
        with reading(self._store, None, "c") as private:
            match = plan_resume(private, self._network, self._names, writable=True)
            resume_by_view(self._network, match, private=True)

    def commit(self) -> None:
        """Do as `MappedNetwork.commit`."""
        with self._changing():
            steps = max([1, *self._steps.counts.values()])
            self._interval = max(steps, self._interval)
            self._is_explicit, self._is_named, self._is_blank = True, True, False
            self._steps.waits_for_forward = False
            self._commit(self._binding.flat(is_checked=False))

    def flush(self, *, named: bool = True) -> None:
        """Bind every tensor, and make the present state the base of the journal if there is one."""
        with self._changing():
            had_journal = self._has_journal()
            self._sync(flat := self._binding.flat(), named=named)
            if had_journal:
                self._is_named, self._is_blank = self._is_named or named, False
                self._shadow.flush(self._state(flat)[0])
                self._steps.restart()

    def rollback(self, label: str) -> None:
        """Do as `MappedNetwork.rollback`."""
        with self._changing(), reading(self._store, label) as contents:
            if self._has_journal():
                self._shadow.announce(dict.fromkeys(self._writer.manifest.extents))
            fill(contents, self._network, strict=False, rewind=True, names=self._names)
        self.flush(named=False)

    def close(self, *, whole: bool, copy: bool | None) -> None:
        """Seal the network if it is `whole`, and otherwise leave the file as a kill would.

        Unless `copy` says, it is copied if it fits in memory.
        """
        network_files.pop(self, None)
        self._steps.stop()
        if not self._is_writing():
            return
        if copy is None:
            copy = 2 * sum(map(len, self._binding.spans())) < physical_memory()
        had_journal, is_sealed = self._has_journal(), False
        try:
            if whole and self._steps.in_progress:
                warn(
                    f"{self._store._name}: an optimizer's step was cut short, so the file keeps "
                    "its last commit. Call commit() before closing to keep the present state"
                )
            elif whole:
                self._seal()
                is_sealed = True
        finally:
            try:
                with suppress(Error):  # its tensors stay valid even so, as private mappings
                    self._binding.unbind(copy=copy)
                if is_sealed and had_journal:
                    with suppress(OSError):  # the file is whole without this
                        shrink(self._writer, move=copy)
            finally:
                try:
                    self._writer.close(sealed=is_sealed)
                    self._store.close()
                finally:
                    self._binding.leave_read_only_pages()

    def _seal(self) -> None:
        with self._changing():
            self._binding.store(flat := self._binding.flat(), named=self._has_journal())
            if self._has_journal():
                interval = self._interval if self._is_explicit else 0
                self._shadow.end(Structure.of(flat.contents.structure), interval)

    def at_exit(self) -> None:
        """Close a network that the program has left open, unless that could be in mid-step."""
        if is_exit_orderly() and not (self._is_explicit or self._steps.in_progress):
            # The file may have gone with its temporary directory, and nobody needs the tensors.
            with suppress(MismatchError, TooLargeError):
                self.close(whole=True, copy=False)

    def after_fork(self) -> None:
        """In a child, whose writes would stay there, have optimizers refuse the network."""
        self._steps.stop()
        refuse_steps(self._binding.spans(), self._store._name)

    def _before_step(self, changes: Mapping[int, Set[int] | None]) -> None:
        self._store._writer()  # which says why the step would not reach the file
        if changes:
            with self._changing():
                self._shadow.announce(changes)

    def _on_new_state(self) -> None:
        with self._changing():
            self._sync(self._binding.flat())

    def _between_steps(self) -> None:
        steps = max([0, *self._steps.counts.values()])
        may_yet_commit = self._is_explicit or (self._interval and steps <= self._interval)
        if may_yet_commit or self._is_busy or not self._is_writing():
            return
        with self._changing():
            flat = self._binding.flat(is_checked=False)
            self._interval, self._is_blank = 0, False
            binding, manifest = self._binding, self._writer.manifest
            if steps or not binding.stage(flat) or self._shadow.has_changed(binding.names):
                self._commit(flat)
            else:  # the opening is the better instant, since no batch had been drawn
                self._shadow.commit(self._state(flat)[0]._replace(structure=manifest.structure))
                self._steps.restart()

    def _store_values(self) -> None:
        # Another thread could bind a tensor in the middle of a step.
        if self._is_writing() and threading.get_ident() == self._thread:
            with self._changing():
                self._sync(self._binding.flat())

    def _is_writing(self) -> bool:
        source = self._store._source
        return source is not None and source.is_writable()

    def _has_journal(self) -> bool:
        return self._writer.manifest.journal is not None

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._writer.lock:
            if self._is_busy:
                raise interrupting(self._store._name, "the network")
            check_no_transaction(self._writer, "write a mapped network")
            try:
                self._is_busy = True
                yield
            finally:
                self._is_busy = False

    def _commit(self, flat: Flattened) -> None:
        had_journal = self._has_journal()
        is_known = had_journal and self._steps.is_following(_objects(flat))
        if not (is_known and self._binding.stage(flat)):
            self._sync(flat := self._binding.flat())
        if had_journal:
            self._shadow.commit(*self._state(flat))
        self._steps.restart()

    def _state(self, flat: Flattened) -> tuple[NetworkState, set[int]]:
        """Return what a commit records, and the extents that it can trust."""
        tables, frozen, trusted = self._steps.classify(flat)
        bystanders = self._binding.bystanders()
        frozen, trusted = frozen | bystanders, trusted | bystanders
        structure = Structure.of(flat.contents.whole_structure())
        is_idle = self._steps.has_optimizers() and not self._steps.counts
        labels = is_idle, self._is_named, self._interval, self._is_blank
        return NetworkState(structure, self._binding.names, tables, frozen, *labels), trusted

    def _sync(
        self, flat: Flattened, *, named: bool = False, fills: Mapping[int, complex] | None = None
    ) -> None:
        """Store the network, start its journal if it needs one, and bind what is not bound."""
        binding, values = self._binding, _objects(flat)
        needs_journal = bool(self._interval) or _has_plain_values(flat.contents.structure)
        binding.store(flat, named=needs_journal or self._has_journal(), fills=fills or {})
        views = binding.unbound(flat)
        self._steps.find(values)
        binding.cache(views, self._steps.sparse_shapes())
        self._steps.follow(values, self)
        # Before the tensors are unsealed, or a kill would leave a file with no whole instant.
        if needs_journal and not self._has_journal():
            self._is_named |= named
            self._shadow.flush(self._state(flat)[0])
        binding.bind(flat, views)
        self._steps.follow(values, self)


@closing_on_error
def map_network(
    file: str | os.PathLike[str],
    network: Any,
    mode: Mode = "a",
    *,
    recover: Recover = None,
    base: Any = None,
    root: str | None = None,
    rename: Rename | None = None,
    exclude: Globs | None = None,
) -> MappedNetwork:
    """Make a file the memory of a torch or NumPy network, so that each step persists.

    The values come from the file if it holds anything, and otherwise from the network, whose meta
    tensors start as zeros. After a kill they are those of the last commit.

    Args:
        file: A local path.
        network: A module, or containers of modules, optimizers, arrays and values such as a step.
            A torch tensor stays the same object. A NumPy array is replaced in its container.
        mode: As for `open`. With `"r"` or `"c"` the mapping is zero-copy and unverified, and the
            file may be in any format and hold more than the network.
        recover: What to take if a kill has left no state that is sure to be complete and recent:
            `"commit"` for the newest complete one however old, or `"latest"` for the tensors as
            they were last written.
        base: As for `open`.
        root, rename, exclude: As for `load`. A file that is written to keeps its own names, and
            all that these leave out, so the same call resumes it.

    Returns:
        A `MappedNetwork`, to `commit` while training or to `refresh` while serving.

    Raises:
        MismatchError: The file's names, shapes, dtypes or layouts do not fit the network, or it
            needs `recover`.
        UnsupportedError: The network is JAX's or Keras's, or is on a GPU. Use `load(into=)`.
        BusyError: `mode` writes, and the file has a writer already.

    >>> import mmstore as mm, numpy as np
    >>> for _ in range(2):  # two runs of a program
    ...     run = {"weight": np.zeros(2), "step": 0}
    ...     with mm.map_network("run.mms", run) as mapped:
    ...         run["weight"] += 0.5
    ...         run["step"] += 1
    ...         mapped.commit()
    ...     print(mapped.resumed, run["step"], run["weight"])
    False 1 [0.5 0.5]
    True 2 [1. 1.]
    """
    file, names = path_of(file), Names.of(root, rename, exclude)
    check_mode(mode)
    if recover not in (None, "commit", "latest"):
        raise UnsupportedError(f"recover must be 'commit' or 'latest', got {recover!r}")
    if mode in ("w", "x") or (mode == "a" and not os.path.exists(file)):
        flat = bindable(network, meta=True)  # before the file is touched
        if names:
            Placement(names, file).place(flat, flat.contents.items.__getitem__)
    born = birth_of(file)
    store = Store(open_path(file, mode, None, recover=recover), born, base)
    return MappedNetwork(store, network, names, writable=mode not in ("r", "c"), recover=recover)


def _check_whole(store: Store, contents: Contents, recover: Recover, *, writable: bool) -> None:
    """Object to tensors that a writer was changing in place when it died."""
    if writable:
        torn, doubt = bool(store._writer().tables.unsealed), None
    else:
        found = [item.view.buffer.stored() for item in contents.items.values()]
        unsealed, local = [at for at in found if at and at.unsealed], store._live().file
        doubt = unsealed[0].doubt if unsealed else None
        torn = bool(unsealed) and not (local and has_writer(local.file))
    if doubt:
        raise MismatchError(doubt)
    if not torn or recover == "latest":
        return
    labels = store.snapshots
    remedy = f"rollback({labels[-1]!r}) returns to the last snapshot" if labels else ""
    cause = f"{contents.name} was not closed by the last program to write in it"
    if recover or _has_plain_values(contents.structure):
        raise MismatchError(
            f"{cause}, and has no commit to resume from. Pass recover='latest' to take the tensors "
            f"as they are, with any plain values from earlier{remedy and '. Then '}{remedy}"
        )
    warn(f"{cause}, so it may hold part of a step; {remedy or 'it has no snapshot to return to'}")


def _has_plain_values(structure: Node) -> bool:
    """Return whether there is state that does not live in tensors."""

    def is_value(node: Node) -> bool:
        for module in map(parts, parts(recipe_of(node).get("modules")).values()):
            attrs = parts(module.get("attrs"))
            marked = [attrs[name] for name in parts(module.get("aux")).values() if name in attrs]
            if any(contains(part, is_value) for part in marked):
                return True
        return isinstance(node, int | float | str | Scalar) and not is_code(node)

    return contains(structure, is_value)


def _objects(flat: Flattened) -> list[Any]:
    return [value for value, _, _ in flat.objects.values()]


def _at_exit() -> None:
    for training in list(network_files):
        training.at_exit()


def _after_fork_in_child() -> None:
    while network_files:
        network_files.popitem()[0].after_fork()


atexit.register(_at_exit)
at_fork(after_in_child=_after_fork_in_child)
