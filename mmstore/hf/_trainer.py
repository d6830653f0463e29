"""`TrainerMixin`: the Trainer's own hooks for checkpoints, on native files."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmstore.api.load import load
from mmstore.api.store import open as open_store
from mmstore.checkpoints.trainer import TRAINING
from mmstore.errors import UnsupportedError, warn
from mmstore.formats.open import MODEL
from mmstore.hf import _batches, _folders
from mmstore.hf._models import unwrapped
from mmstore.hf._native import library
from mmstore.hf._saver import TRAINED, Saver, rank_allocator, restore_allocator, training_state

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object

# Hooks of the Trainer that play no part in our checkpoints, and those that the mixin's own hide.
_NEVER_CALLED = ("save_model", "_save", "_save_optimizer_and_scheduler", "_save_rng_state")
_REPLACED = (
    "_save_checkpoint", "_load_from_checkpoint", "_load_best_model",
    "_load_optimizer_and_scheduler", "_load_rng_state",
)  # fmt: skip


@dataclass
class _Run:
    """What the mixin keeps during `train`."""

    saver: Saver = field(default_factory=Saver)
    resumed: str | None = None
    position: Any = None  # of this process, in that checkpoint
    to_replay: int = 0
    has_replayed: bool = False  # so the Trainer's late restoring of the generators is not wanted
    batches: _batches.Batches | None = None
    epoch: int = 0
    skipped: int = 0  # batches of this epoch
    seen_step: int = -1  # the Trainer comes by a second time if an epoch ends with it
    is_between_steps: bool = False
    is_epoch_over: bool = False
    is_preempted: bool = False
    paused_at: Any = None  # the position at which a callback has stopped the run inside an epoch


class TrainerMixin(_Trainer):  # type: ignore[misc]
    """Gives a transformers `Trainer` atomic, checksummed checkpoints, written in the background.

    The training arguments keep their meaning, and `train(resume_from_checkpoint=True)` takes the
    newest checkpoint that verifies.

    Raises:
        UnsupportedError: `Trainer` comes before the mixin among the bases. Or, from `train`, the
            run uses FSDP, DeepSpeed, tensor parallelism or XLA, or pushes checkpoints to the Hub.

    >>> from transformers import Trainer
    >>> from mmstore.hf import TrainerMixin
    >>> class MyTrainer(TrainerMixin, Trainer):
    ...     pass
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        earlier = cls.__mro__[: cls.__mro__.index(TrainerMixin)]
        if any(kind.__module__ == "transformers.trainer" for kind in earlier):
            raise UnsupportedError(
                f"the Trainer would hide the mixin's methods. Write class {cls.__name__}"
                "(TrainerMixin, Trainer)"
            )

    @functools.cached_property
    def _mmstore(self) -> _Run:
        return _Run()

    def wait_for_checkpoint(self) -> None:
        """Return once the checkpoint in flight is durable, or raise its failure."""
        self._mmstore.saver.wait()

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train as the Trainer does, and return once the last checkpoint is durable."""
        _check_supported(self)
        self.wait_for_checkpoint()
        run = self._mmstore = _Run()
        run.resumed = _checkpoint_to_resume(self, resume_from_checkpoint)
        run.position = _position(self, run.resumed)
        handler = self.callback_handler
        handler.on_save = functools.partial(_on_save, handler, self.wait_for_checkpoint)
        try:
            return super().train(run.resumed, *args, **kwargs)
        finally:
            del handler.on_save
            run.saver.close()

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Skip the batches that are done, but for those that must be fetched again."""
        run = self._mmstore
        if run.position:
            run.to_replay = _batches.to_replay(num_batches, dataloader)
        run.skipped = num_batches - run.to_replay
        return super().get_resumed_dataloader(dataloader, run.skipped)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        """Fetch a step's batches, and note the generators that they were made with."""
        run = self._mmstore
        run.saver.poll()
        if run.batches:
            run.saver.warm_up(self)
        if run.batches is None or run.batches.source is not epoch_iterator:
            run.batches = _batches.Batches(epoch_iterator, self.data_collator, run.skipped)
        if count := run.to_replay:
            run.to_replay = 0
            run.batches.replay(run.position, count)
            self._load_rng_state(run.resumed)
            run.has_replayed = True
        return super().get_batch_samples(run.batches, *args, **kwargs)

    def _init_training_state(self, max_steps: int, steps: int, epochs: int, *others: Any) -> Any:
        start = super()._init_training_state(max_steps, steps, epochs, *others)
        # Of data with no length, the Trainer takes every step to have been in the first epoch.
        position = self._mmstore.position
        is_endless = epochs == sys.maxsize and not self.args.ignore_data_skip
        return position["next"] if position and is_endless else start

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        run = self._mmstore
        run.epoch, run.skipped, run.seen_step = kwargs["epoch"], 0, self.state.global_step
        if run.position and not run.batches:
            _restore_counters(self, run.position)
            # The Trainer would take a step to find out.
            self.control.should_training_stop = _has_ended(self)
            if self.control.should_training_stop:
                return
        super()._run_epoch(*args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        run, step, control = self._mmstore, self.state.global_step, self.control
        run.is_epoch_over, run.seen_step = run.seen_step == step, step
        if self.args.enable_jit_checkpoint:  # each process hears of SIGTERM in its own time
            run.is_preempted = any(library("accelerate.utils").gather_object([run.is_preempted]))
        is_last = float(self.state.epoch or 0).is_integer() or step >= self.state.max_steps
        # The end of an epoch or of the run may bring an evaluation, which draws random numbers,
        # steps some schedulers and can be the best. The checkpoint has to come after it.
        defers = control.should_save and is_last and not run.is_epoch_over
        control.should_save &= not defers
        # An epoch that SIGTERM has cut short has not ended.
        is_inside = not (is_last or (run.batches and run.batches.is_exhausted))
        is_cut = run.is_preempted and is_inside
        if is_inside and run.is_epoch_over and control.should_training_stop and run.batches:
            run.paused_at = run.batches.position(self.args)  # an unbroken run evaluates later
        run.is_between_steps = True
        try:
            if not (is_cut and run.is_epoch_over):
                super()._maybe_log_save_evaluate(*args, **kwargs)
            if run.is_preempted and run.is_epoch_over:
                self._save_checkpoint(self.model, None)
        finally:
            run.is_between_steps = False
        self.control.should_save |= defers
        self.control.should_training_stop |= run.is_preempted

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        run, state, home = self._mmstore, self.state, self._get_output_dir(trial=trial)
        self.wait_for_checkpoint()
        if self.args.enable_jit_checkpoint and self.is_in_train and not run.is_between_steps:
            # After SIGTERM, the Trainer would save and stop in the middle of a step.
            run.is_preempted, self.control.should_training_stop = True, False
            return
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        best = state.best_global_step
        if best and (best == state.global_step or _folders.folder_for(home, best).exists()):
            state.best_model_checkpoint = os.path.join(home, f"checkpoint-{best}")
        ranks = []
        if not self.args.save_only_model:
            batches = run.batches or _batches.Batches(iter(()), self.data_collator, 0)
            is_over = run.is_epoch_over and batches.is_exhausted
            place = (run.epoch + 1, 0) if is_over else (run.epoch, batches.count)
            onward: dict[str, Any] = {"next": place}
            if self.is_in_train:
                onward["unlogged"] = (self._tr_loss.item(), self._globalstep_last_logged)
            position = run.paused_at or batches.position(self.args)
            ranks = library("accelerate.utils").gather_object([position | onward])
        if self.args.should_save:
            if run.is_preempted:  # the folder that it made for that request
                with suppress(OSError):
                    _folders.folder_for(home, state.global_step - 1).rmdir()
            run.saver.save(self, home, ranks)
        if not self.is_in_train:
            self.wait_for_checkpoint()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = Path(resume_from_checkpoint)
        if not _folders.is_ours(folder):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
            return
        model = unwrapped(self.model if model is None else model)
        if (folder / MODEL).exists():
            load(folder / MODEL, into=model)
            return
        # PEFT's files also have what is frozen and yet not the base's, such as new embeddings.
        files = [folder / TRAINED]
        if rank_allocator(model):  # PEFT's loader would shrink the layers that are only masked
            files[:0] = folder.glob("adapter_model.*")
        elif not isinstance(model, library().PreTrainedModel):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        state = model.state_dict(keep_vars=True)
        for file in files:
            with open_store(file) as store:
                own = {name: state[name] for name in store if name in state}
                if file.name == TRAINED:
                    load(store, into=own)
                elif own:
                    load(store, into=own, select=list(own))

    def _load_best_model(self) -> None:
        if _folders.is_ours(best := self.state.best_model_checkpoint):
            _folders.check(Path(best))
            self._load_from_checkpoint(best)
        else:
            super()._load_best_model()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if not (checkpoint and _folders.is_ours(checkpoint)):
            super()._load_optimizer_and_scheduler(checkpoint)
        elif _ranks(checkpoint):
            state = training_state(self)
            load(Path(checkpoint, TRAINING), into=state, select=list(state))
            restore_allocator(unwrapped(self.model), Path(checkpoint, TRAINING))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        run = self._mmstore
        if not (checkpoint and _folders.is_ours(checkpoint)):
            super()._load_rng_state(checkpoint)
        elif run.has_replayed:
            run.has_replayed = False
        elif run.position:
            _batches.restore(run.position, self.data_collator, self.args)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self.wait_for_checkpoint()
        self.accelerator.wait_for_everyone()  # the others are about to read the best checkpoint
        limit = self.args.save_total_limit
        if self._mmstore.is_preempted:  # at a limit of 1, the Trainer would keep only the best
            self.args.save_total_limit = None
        try:
            return super()._finalize_training(*args, **kwargs)
        finally:
            self.args.save_total_limit = limit


def _check_supported(trainer: Any) -> None:
    args = trainer.args
    kind = trainer.accelerator.distributed_type.value
    if trainer.is_distributed_loading_by_transformers or not (
        kind == "NO" or kind.startswith("MULTI_")
    ):
        raise UnsupportedError(
            "TrainerMixin needs the whole model in each process, as in DDP. With FSDP, DeepSpeed, "
            "tensor parallelism or XLA use the Trainer without it"
        )
    if args.push_to_hub and args.hub_strategy != "end":
        raise UnsupportedError(
            "the Trainer would push TrainerMixin's checkpoints without their weights. "
            "Pass hub_strategy='end'"
        )
    kinds = type(trainer).__mro__
    passed_over = [
        f"{kind.__name__}.{name}"
        for at, kind in enumerate(kinds)
        if kind is not TrainerMixin and not kind.__module__.startswith("transformers.")
        for name in _NEVER_CALLED + (_REPLACED if at > kinds.index(TrainerMixin) else ())
        if name in vars(kind)
    ]
    if passed_over and args.save_strategy != "no":
        raise UnsupportedError(
            f"TrainerMixin's checkpoints are made and read without {', '.join(passed_over)}. "
            "Write further files in a callback's on_save, and read them in its on_train_begin. "
            "A class that extends _save_checkpoint or a loading hook can go before the mixin: "
            "class MyTrainer(TheirTrainer, TrainerMixin, Trainer)"
        )


def _checkpoint_to_resume(trainer: Any, asked: Any) -> str | None:
    """Return the verified checkpoint that the argument `resume_from_checkpoint` stands for."""
    if asked is not True:
        if asked and _folders.is_ours(asked):
            _folders.check(Path(asked))
        return os.fspath(asked) if asked else None
    args, found = trainer.args, list[Path | None]([None])
    try:
        if trainer.is_world_process_zero():
            found = [_folders.newest_intact(args.output_dir, not args.save_only_model)]
    finally:  # or the other ranks would wait for ever
        library("accelerate.utils").broadcast_object_list(found)
    if found[0] is None:
        raise ValueError(f"No valid checkpoint found in output directory ({args.output_dir})")
    return str(found[0])


def _restore_counters(trainer: Any, position: dict[str, Any]) -> None:
    """Bring back the loss that was not logged yet, and the patience of early stopping."""
    # A best checkpoint may precede the log of its epoch, whose loss is no part of the next one's.
    is_past = (
        trainer.args.logging_strategy == "epoch" and float(trainer.state.epoch or 0).is_integer()
    )
    if "unlogged" in position and not is_past:
        loss, trainer._globalstep_last_logged = position["unlogged"]
        trainer._tr_loss += loss
        trainer._total_loss_scalar -= loss  # `train` returns the mean of its own steps
    saved = {
        name: iter(states if isinstance(states, list) else [states])
        for name, states in trainer.state.stateful_callbacks.items()
    }
    for stopper in _stoppers(trainer):
        if state := next(saved.get(type(stopper).__name__, iter(())), None):
            stopper.early_stopping_patience_counter = state["attributes"].get(
                "early_stopping_patience_counter", 0
            )


def _has_ended(trainer: Any) -> bool:
    """Return whether the run that has just been resumed had nothing left to do."""
    return trainer.state.global_step >= trainer.state.max_steps or any(
        c.early_stopping_patience_counter >= c.early_stopping_patience for c in _stoppers(trainer)
    )


def _stoppers(trainer: Any) -> list[Any]:
    kind = library().EarlyStoppingCallback
    return [c for c in trainer.callback_handler.callbacks if isinstance(c, kind)]


def _ranks(checkpoint: str | None) -> int:
    """Return the number of processes whose generators are in a checkpoint: 0 for a model alone."""
    if not (checkpoint and _folders.is_ours(checkpoint)):
        return 0
    with open_store(Path(checkpoint, TRAINING)) as store:
        return int(store.attrs["ranks"])


def _position(trainer: Any, checkpoint: Any) -> Any:
    """Return where this process was at a checkpoint, or `None` if that does not tell."""
    ranks, rank = _ranks(checkpoint), trainer.args.process_index
    if ranks and ranks != trainer.args.world_size:
        warn(f"{checkpoint} is of {ranks} processes, so this run will not repeat their batches")
    if rank >= ranks:
        return None
    return load(Path(checkpoint, TRAINING), select="ranks")["ranks"][rank]


def _on_save(handler: Any, wait: Callable[[], None], args: Any, *others: Any) -> Any:
    """Run the callbacks' `on_save`. One that asks where the checkpoint is waits until it is."""

    class Waiting(type(args)):  # type: ignore[misc]
        @property
        def output_dir(self) -> Any:
            wait()
            return args.output_dir

        def __reduce_ex__(self, protocol: Any) -> Any:
            return args.__reduce__()

    view = object.__new__(Waiting)
    view.__dict__ = args.__dict__
    return type(handler).on_save(handler, view, *others)
