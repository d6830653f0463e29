"""What a Trainer's checkpoint holds, and copying it aside for a thread to write."""

import functools
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmstore.api.load import load
from mmstore.api.save import write
from mmstore.checkpoints.background import BackgroundSave
from mmstore.checkpoints.staging import Staging
from mmstore.checkpoints.trainer import PLACEHOLDERS, STATE, TRAINING, checksums
from mmstore.contents.encoder import encode_attrs
from mmstore.contents.table import Contents
from mmstore.formats.open import MODEL
from mmstore.hf import _folders
from mmstore.hf._models import has_adapters, unwrapped, weights_of, write_config
from mmstore.hf._native import library
from mmstore.optional import import_torch
from mmstore.state.flatten import flatten

TRAINED = "trained.mms"  # of a model with adapters: all that training changes
_SCORES = ("ipt", "exp_avg_ipt", "exp_avg_unc")  # of AdaLoRA's rank allocator
# The plain Trainer resumes an adapter in silence if it finds no optimizer. This pickle is one
# name, which torch.load refuses and puts in its error.
_REFUSAL = b"\x80\x02cmmstore\nresume_this_checkpoint_with_TrainerMixin\n."


class Saver:
    """The buffers of one call of `train`, and its save in flight."""

    def __init__(self) -> None:
        self._weights, self._rest = Staging(), Staging()
        self._in_flight: BackgroundSave | None = None
        self._is_warm = False

    def wait(self) -> None:
        """Return once the save in flight is durable, or raise its failure."""
        if self._in_flight:
            self._in_flight.wait()

    def poll(self) -> None:
        """Raise the failure of a save that has ended."""
        if self._in_flight and not self._in_flight.is_running():
            self.wait()

    def close(self) -> None:
        """Wait, and free the buffers."""
        self.wait()
        self._weights.close()
        self._rest.close()

    def warm_up(self, trainer: Any) -> None:
        """After the first step, find what cannot be saved, and take the buffers' page faults."""
        args, was_warm, self._is_warm = trainer.args, self._is_warm, True
        if was_warm or args.save_strategy == "no" or not args.should_save:
            return
        weights = _weights(trainer)
        rest = flatten({} if args.save_only_model else training_state(trainer))
        if args.device.type == "cpu":
            # The copies are never used, so it does no harm that the next step changes their source.
            self._in_flight = BackgroundSave(
                lambda: (self._weights.stage(weights), self._rest.stage(rest)), args.output_dir
            )

    def save(self, trainer: Any, run: str, ranks: list[Any]) -> None:
        """Copy the state aside and write the small files. A thread does the rest.

        `ranks` has the position of each process, or none if only the model is to be saved.
        """
        self.wait()
        self._is_warm, state, model = True, trainer.state, unwrapped(trainer.model)
        folder, adapts = _folders.folder_for(run, state.global_step), has_adapters(model)
        name = TRAINED if adapts else MODEL
        weights = self._weights.stage(_weights(trainer))
        others = training_state(trainer) | _allocator_state(model) | {"ranks": ranks}
        rest = self._rest.stage(flatten(others if ranks else {}))
        limit, best = trainer.args.save_total_limit, state.best_model_checkpoint
        rotate = functools.partial(_folders.rotate, run, limit, state.global_step, best)
        with ExitStack() as stack:
            new = stack.enter_context(_folders.writing(folder))
            _write_small_files(trainer, model, new)
            # LoRA's files follow from the state dict. Other methods run the model for theirs.
            is_lora = adapts and all(c.peft_type == "LORA" for c in model.peft_config.values())
            if adapts and not is_lora:
                model.save_pretrained(new)
            frozen = model.state_dict() if is_lora else {}
            publishing = stack.pop_all()

        def work() -> None:
            with publishing:
                write(weights, new / name, "native")
                if is_lora:
                    model.save_pretrained(new, state_dict=frozen | load(new / name))
                for placeholder in PLACEHOLDERS if adapts and ranks else ():
                    (new / placeholder).write_bytes(_REFUSAL)
                attrs = {"weights": name, "ranks": len(ranks), "checksums": checksums(new)}
                write(rest, new / TRAINING, "native", attrs=encode_attrs(attrs))
            rotate()

        self._in_flight = BackgroundSave(work, str(folder))


def training_state(trainer: Any) -> dict[str, Any]:
    """Return the objects besides the model that a run changes."""
    optimizer = trainer.optimizer
    while isinstance(optimizer, library("accelerate.optimizer").AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    state = {"optimizer": optimizer, "scheduler": trainer.lr_scheduler}
    return state | ({"scaler": scaler} if (scaler := trainer.accelerator.scaler) else {})


def rank_allocator(model: Any) -> Any:
    """Return the object in which AdaLoRA scores its ranks, or `None` for any other model."""
    return getattr(model, "rankallocator", None)


def restore_allocator(model: Any, file: Path) -> None:
    """Give AdaLoRA the scores and the pruned ranks that it had."""
    if allocator := rank_allocator(model):
        saved = load(file, select="allocator", framework="torch")["allocator"]
        allocator.peft_config.rank_pattern = saved["rank_pattern"]
        devices = {name: p.device for name, p in model.base_model.model.named_parameters()}
        for name in _SCORES:
            setattr(allocator, name, {k: t.to(devices[k]) for k, t in saved[name].items()})


def _allocator_state(model: Any) -> dict[str, Any]:
    if not (allocator := rank_allocator(model)):
        return {}
    scores = {name: getattr(allocator, name) for name in _SCORES}
    return {"allocator": scores | {"rank_pattern": allocator.peft_config.rank_pattern}}


def _weights(trainer: Any) -> Contents:
    """Return the model, or with adapters what learns or has, and the buffers, which PEFT omits."""
    if not has_adapters(model := unwrapped(trainer.model)):
        return flatten(weights_of(model))
    groups = trainer.optimizer.param_groups if trainer.optimizer else ()
    changing = {*map(id, model.buffers()), *(id(p) for group in groups for p in group["params"])}
    changing.update(id(p) for p in model.parameters() if p.requires_grad)
    state = model.state_dict(keep_vars=True)
    return flatten({key: value.detach() for key, value in state.items() if id(value) in changing})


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
