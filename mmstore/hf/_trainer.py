"""`TrainerMixin`: the Trainer's own hooks for checkpoints, on native files."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmstore.api.load import load
from mmstore.api.save import write
from mmstore.api.store import open as open_store
from mmstore.checkpoints.background import BackgroundSave
from mmstore.checkpoints.staging import Staging
from mmstore.contents.table import Contents
from mmstore.contents.tree import encode_attrs
from mmstore.errors import UnsupportedError, warn
from mmstore.hf import _batches, _folders
from mmstore.hf._folders import STATE, TRAINING
from mmstore.hf._models import WEIGHTS, has_adapters, library, unwrapped, weights_of, write_config
from mmstore.optional import import_torch
from mmstore.state.flatten import flatten

_TRAINED = "trained.mms"  # of a model with adapters: all that training changes

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


class _Run:
    """What the mixin keeps during `train`."""

    def __init__(self) -> None:
        self.model, self.training = Staging(), Staging()
        self.save: BackgroundSave | None = None
        self.batches: _batches.Batches | None = None
        self.is_rehearsed = False
        self.to_replay = 0
        self.resumed: str | None = None
        self.has_replayed = False  # so the Trainer's late restoring of the generators is not wanted
        self.deferred_step: int | None = None


class TrainerMixin(_Trainer):  # type: ignore[misc]
    """Gives a transformers `Trainer` atomic, checksummed checkpoints, written in the background.

    Put it first, as in `class MyTrainer(TrainerMixin, Trainer)`. The training arguments keep their
    meaning, and `train(resume_from_checkpoint=True)` takes the newest checkpoint that verifies.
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
        if self._mmstore.save:
            self._mmstore.save.wait()

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train as the Trainer does, and return once the last checkpoint is durable."""
        _check_supported(self)
        self.wait_for_checkpoint()
        run = self._mmstore = _Run()
        run.resumed = _checkpoint_to_resume(self, resume_from_checkpoint)
        handler = self.callback_handler
        handler.on_save = functools.partial(_on_save, handler, self.wait_for_checkpoint)
        try:
            return super().train(run.resumed, *args, **kwargs)
        finally:
            del handler.on_save
            self.wait_for_checkpoint()
            run.model.close()
            run.training.close()

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Skip the batches that are done, but for those that must be fetched again."""
        run = self._mmstore
        if _position(self, run.resumed):
            run.to_replay = _batches.to_replay(num_batches, dataloader)
        return super().get_resumed_dataloader(dataloader, num_batches - run.to_replay)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        """Fetch a step's batches, and note the generators that they were made with."""
        run = self._mmstore
        if run.save and not run.save.is_running():
            run.save.wait()  # which raises its failure
        if not run.is_rehearsed and run.batches:
            run.is_rehearsed = True
            _rehearse(self)
        if run.batches is None or run.batches.source is not epoch_iterator:
            run.batches = _batches.Batches(epoch_iterator, self.data_collator)
        if count := run.to_replay:
            run.to_replay = 0
            run.batches.replay(_position(self, run.resumed), count)
            self._load_rng_state(run.resumed)
            run.has_replayed = True
        return super().get_batch_samples(run.batches, *args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        # After an epoch's last step the Trainer calls this again. A checkpoint from before that
        # would lack the epoch's evaluation, which draws random numbers and steps some schedulers.
        run, step = self._mmstore, self.state.global_step
        is_last = self.args.save_strategy == "steps" and float(self.state.epoch or 0).is_integer()
        defers = is_last and self.control.should_save and run.deferred_step != step
        if defers:
            run.deferred_step, self.control.should_save = step, False
        super()._maybe_log_save_evaluate(*args, **kwargs)
        self.control.should_save |= defers

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self.wait_for_checkpoint()
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        run, state, home = self._mmstore, self.state, self._get_output_dir(trial=trial)
        best = state.best_global_step
        if best and (best == state.global_step or _folders.folder_for(home, best).exists()):
            state.best_model_checkpoint = os.path.join(home, f"checkpoint-{best}")
        training = {}
        if not self.args.save_only_model:
            batches = run.batches or _batches.Batches(iter(()), self.data_collator)
            gather = library("accelerate.utils").gather_object
            training = {**_training_state(self), "ranks": gather([batches.position(self.args)])}
        if self.args.should_save:
            _save(self, home, training)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = Path(resume_from_checkpoint)
        if not _folders.is_ours(folder):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
            return
        model = unwrapped(self.model if model is None else model)
        if (folder / WEIGHTS).exists():
            load(folder / WEIGHTS, into=model)
            return
        if not isinstance(model, library().PreTrainedModel):
            # PEFT's files also have what is frozen and yet not the base's, such as new embeddings.
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        load(folder / _TRAINED, into=_trained(model))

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
            state = _training_state(self)
            load(Path(checkpoint, TRAINING), into=state, select=list(state))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        run = self._mmstore
        if not (checkpoint and _folders.is_ours(checkpoint)):
            super()._load_rng_state(checkpoint)
        elif run.has_replayed:
            run.has_replayed = False
        elif position := _position(self, checkpoint):
            _batches.restore(position, self.data_collator, self.args)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self.wait_for_checkpoint()
        self.accelerator.wait_for_everyone()  # the others are about to read the best checkpoint
        return super()._finalize_training(*args, **kwargs)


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


def _training_state(trainer: Any) -> dict[str, Any]:
    optimizer = trainer.optimizer
    while isinstance(optimizer, library("accelerate.optimizer").AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    state = {"optimizer": optimizer, "scheduler": trainer.lr_scheduler}
    return state | ({"scaler": scaler} if (scaler := trainer.accelerator.scaler) else {})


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


def _trained(model: Any) -> dict[str, Any]:
    """Return the parameters that learn, and the buffers, which PEFT's own files leave out."""
    buffers = {id(buffer) for buffer in model.buffers()}
    return {
        key: value
        for key, value in model.state_dict(keep_vars=True).items()
        if getattr(value, "requires_grad", False) or id(value) in buffers
    }


def _weights(model: Any) -> Contents:
    return flatten(_trained(model) if has_adapters(model) else weights_of(model))


def _rehearse(trainer: Any) -> None:
    """After the first step, find what cannot be saved, and take the buffers' page faults."""
    run, args = trainer._mmstore, trainer.args
    if run.save or args.save_strategy == "no" or not args.should_save:
        return
    weights = _weights(unwrapped(trainer.model))
    rest = flatten({} if args.save_only_model else _training_state(trainer))
    if args.device.type == "cpu":
        # The copies are never used, so it does no harm that the next step changes their source.
        run.save = BackgroundSave(
            lambda: (run.model.stage(weights), run.training.stage(rest)), args.output_dir
        )


def _save(trainer: Any, home: str, training: dict[str, Any]) -> None:
    """Copy the state aside and write the small files. A thread does the rest."""
    run, state, model = trainer._mmstore, trainer.state, unwrapped(trainer.model)
    folder, adapts = _folders.folder_for(home, state.global_step), has_adapters(model)
    name = _TRAINED if adapts else WEIGHTS
    weights = run.model.stage(_weights(model))
    rest = run.training.stage(flatten(training))
    attrs = {"weights": name, "ranks": len(training.get("ranks", ()))}
    rotate = functools.partial(
        _folders.rotate,
        home, trainer.args.save_total_limit, state.global_step, state.best_model_checkpoint,
    )  # fmt: skip
    with ExitStack() as stack:
        new = stack.enter_context(_folders.writing(folder))
        _write_small_files(trainer, model, new)
        # LoRA's files follow from the state dict. Other methods of PEFT run the model for theirs.
        is_lora = adapts and all(c.peft_type == "LORA" for c in model.peft_config.values())
        if adapts and not is_lora:
            model.save_pretrained(new)
        frozen = model.state_dict() if is_lora else {}
        publishing = stack.pop_all()

    def work() -> None:
        with publishing:
            write(weights, new / name, "native")
            if is_lora:
                model.save_pretrained(new, state_dict=frozen | load(new / name, framework="torch"))
            attrs["checksums"] = _folders.checksums(new)
            write(rest, new / TRAINING, "native", attrs=encode_attrs(attrs))
        rotate()

    run.save = BackgroundSave(work, str(folder))


def _write_small_files(trainer: Any, model: Any, folder: Path) -> None:
    transformers, state = library(), trainer.state
    if isinstance(model, transformers.PreTrainedModel) and not has_adapters(model):
        write_config(model, str(folder))
    tokenizer = trainer.processing_class
    tokenizer = (
        getattr(trainer.data_collator, "tokenizer", None) if tokenizer is None else tokenizer
    )
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    import_torch().save(trainer.args, folder / "training_args.bin")
    exported: dict[str, list[Any]] = {}
    for part in (*trainer.callback_handler.callbacks, trainer.control):
        if isinstance(part, transformers.trainer_callback.ExportableState):
            exported.setdefault(type(part).__name__, []).append(part.state())
    state.stateful_callbacks = {k: v[0] if len(v) == 1 else v for k, v in exported.items()}
    state.save_to_json(folder / STATE)


def _on_save(handler: Any, wait: Callable[[], None], args: Any, *others: Any) -> Any:
    """Run the callbacks' `on_save`. One that asks where the checkpoint is waits until it is."""

    class Waiting(type(args)):  # type: ignore[misc]
        @property
        def output_dir(self) -> Any:
            wait()
            return args.output_dir

    view = object.__new__(Waiting)
    view.__dict__ = args.__dict__
    return type(handler).on_save(handler, view, *others)
