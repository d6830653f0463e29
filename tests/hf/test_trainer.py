"""`TrainerMixin`: exact resumption, damage, rotation, the best model, and callbacks."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf

import mmstore as mm
from mmstore import hf
from mmstore.cli._main import run as cli
from mmstore.hf import _folders, _saver
from tests.bits import assert_same
from tests.hf import runs


def finished(folder, *args, resume=None, **options):
    run = runs.trainer(folder, *args, **options)
    run.train(resume)
    return run


def steps(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))


def flip(path):
    data = bytearray(path.read_bytes())
    if path.suffix == ".mms":
        with mm.open(path) as store:
            at = data.index(max((bytes(store[n].numpy().tobytes()) for n in store), key=len))
    else:
        at = len(data) - 3
    data[at] ^= 1
    path.write_bytes(data)


def lora_on_batch_norm():
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
    model = tf.ResNetForImageClassification(tf.ResNetConfig(**sizes))
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["convolution"]))


def images(count):
    rows = torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(count))
    return [{"pixel_values": row, "labels": i % 2} for i, row in enumerate(rows)]


def prompt_tuning():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = runs.gpt2()
    model.transformer.wpe = torch.nn.Embedding(10, 8)
    return peft.get_peft_model(model, config)


def added_adapter():
    model = runs.gpt2()
    model.add_adapter(peft.LoraConfig(r=2, fan_in_fan_out=True))
    return model


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(32, 2)

    def forward(self, input_ids, labels):
        return {"loss": torch.dropout(self.table(input_ids), 0.5, self.training).square().mean()}


class Seeded:
    """Makes its own generator at first use, as transformers' collator does if it has a seed."""

    generator = None

    def __call__(self, rows):
        self.generator = self.generator or torch.Generator().manual_seed(1)
        batch = tf.default_data_collator(rows)
        return batch | {
            "input_ids": batch["input_ids"][:, torch.randperm(8, generator=self.generator)]
        }


class Endless(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.rows = runs.texts(count - 1)

    def __iter__(self):
        return iter(self.rows)


class Freeze(tf.TrainerCallback):
    def on_step_begin(self, args, state, control, model, **_):
        for name, parameter in model.named_parameters():
            if "lora_A" in name and state.global_step >= 2:
                parameter.requires_grad_(False)


NO_LENGTH = {"data": Endless, "max_steps": 12, "collator": runs.masking, "eval_strategy": "epoch"}
CASES = {
    "no length": (NO_LENGTH, [3, 5, 6, 8, 12]),
    "no length, by epoch": (NO_LENGTH | {"save_strategy": "epoch"}, [10]),
    "at its end": ({"max_steps": 3, "lr_scheduler_type": "constant"}, [3]),
    "lora that freezes": ({"model": runs.lora, "callbacks": [Freeze()]}, [4]),
    "random collator": ({"collator": runs.masking}, [1, 2, 3, 4, 5, 6, 9]),
    "accumulation": ({"collator": runs.masking, "gradient_accumulation_steps": 2}, [1, 4, 7]),
    "workers": ({"collator": runs.masking, "dataloader_num_workers": 1}, [8]),
    "seeded collator": ({"collator": Seeded}, [3, 5]),
    "grouped by length": ({"train_sampling_strategy": "group_by_length"}, [8]),
    "evaluation after the save": ({"eval_strategy": "epoch"}, [5]),
    "by epoch": ({"save_strategy": "epoch", "bf16": True}, [5]),
    "lora": ({"model": runs.lora}, [3]),
    "lora with buffers": ({"model": lora_on_batch_norm, "data": images}, [3]),
    "prompt tuning": ({"model": prompt_tuning}, [3]),
    "added adapter": ({"model": added_adapter}, [3]),
    "plain module": ({"model": Plain, "optim": "adafactor"}, [3]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_ends_as_the_trainers_own_unbroken_one(tmp_path, case):
    given, starts = CASES[case]

    def options():
        return given | ({"collator": Seeded()} if given.get("collator") is Seeded else {})

    stock = finished(tmp_path / "stock", kind=tf.Trainer, **options() | {"save_strategy": "no"})
    expected = runs.ending(stock)
    assert runs.is_identical(runs.ending(finished(tmp_path, **options())), expected)
    for step in starts:
        quiet = options() | {"save_strategy": "no"}
        run = finished(tmp_path / "on", resume=tmp_path / f"checkpoint-{step}", **quiet)
        assert runs.is_identical(runs.ending(run), expected), f"from step {step}"


@pytest.mark.posix
def test_killed_runs_end_bit_identical(tmp_path):
    command = [sys.executable, "-m", "tests.hf.kills", str(tmp_path)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert len(found) == 7
    assert found == {name: [True, ["checkpoint-10", "checkpoint-9"]] for name in found}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return folder, runs.ending(finished(folder, save_steps=4))


@pytest.fixture
def unfinished(whole, tmp_path):
    for step in (4, 8):
        shutil.copytree(whole[0] / f"checkpoint-{step}", tmp_path / f"checkpoint-{step}")
    return tmp_path


@pytest.mark.parametrize("harm", [flip, Path.unlink])
@pytest.mark.parametrize("name", ["model.mms", "training.mms", "trainer_state.json"])
def test_a_damaged_checkpoint_is_set_aside(whole, unfinished, name, harm):
    harm(unfinished / "checkpoint-8" / name)
    with pytest.raises(mm.CorruptError, match=name):
        finished(unfinished, resume=unfinished / "checkpoint-8")
    with pytest.warns(RuntimeWarning, match=f"{name}.*resumes from .*checkpoint-4"):
        run = finished(unfinished, resume=True, save_steps=4)
    assert runs.is_identical(runs.ending(run), whole[1])
    assert len(list(unfinished.glob("damaged-checkpoint-8-*/config.json"))) == 1


def test_a_run_with_nothing_intact_does_not_start_again(unfinished):
    for step in (4, 8):
        flip(unfinished / f"checkpoint-{step}/model.mms")
    with pytest.raises(mm.CorruptError, match="no intact checkpoint"):
        finished(unfinished, resume=True)
    assert steps(unfinished) == [4, 8]
    with pytest.raises(ValueError, match="No valid checkpoint"):
        finished(unfinished / "new", resume=True)


def test_a_damaged_adapter_is_found_and_an_intact_one_opens_in_peft(tmp_path):
    run = finished(tmp_path, runs.lora, save_steps=10)
    opened = peft.PeftModel.from_pretrained(runs.gpt2(), tmp_path / "checkpoint-10")
    assert_same(*map(peft.get_peft_model_state_dict, (opened, run.model)))
    with mm.open(tmp_path / "checkpoint-10/trained.mms") as store:
        assert all("lora_" in name for name in store)
    flip(tmp_path / "checkpoint-10/adapter_model.safetensors")
    with pytest.raises(mm.CorruptError, match="adapter_model"):
        finished(tmp_path, runs.lora, resume=True)


def test_it_takes_over_from_the_trainers_own_checkpoints(whole, tmp_path):
    with pytest.raises(runs.Stopped):
        finished(tmp_path, kind=tf.Trainer, save_steps=4, callbacks=[runs.StopAt(9)])
    (tmp_path / "checkpoint-8/trainer_state.json").unlink()  # as a kill leaves it
    with pytest.warns(RuntimeWarning, match="not a whole checkpoint"):
        run = finished(tmp_path, resume=True, save_steps=4, save_total_limit=2)
    assert runs.is_identical(runs.ending(run), whole[1]) and steps(tmp_path) == [8, 10]


@pytest.mark.parametrize("model", [runs.gpt2, runs.lora])
@pytest.mark.parametrize("limit", [1, 3])
def test_rotation_and_the_best_model_are_the_trainers(tmp_path, model, limit):
    options = {
        "save_steps": 2, "eval_steps": 2, "eval_strategy": "steps", "save_total_limit": limit,
        "load_best_model_at_end": True, "greater_is_better": model is runs.lora,
    }  # fmt: skip
    theirs = finished(tmp_path / "theirs", model, kind=tf.Trainer, **options)
    with pytest.raises(runs.Stopped):
        finished(tmp_path / "ours", model, callbacks=[runs.StopAt(7)], **options)
    ours = finished(tmp_path / "ours", model, resume=True, **options)
    assert ours.state.best_global_step == theirs.state.best_global_step < 10
    assert steps(tmp_path / "ours") == steps(tmp_path / "theirs")
    assert_same(ours.model.state_dict(), theirs.model.state_dict())


def test_a_checkpoint_is_a_model(whole):
    model = hf.from_pretrained(tf.AutoModelForCausalLM, whole[0] / "checkpoint-10")
    weights = list(model.state_dict().values())
    assert runs.is_identical(weights, whole[1][: len(weights)])


def test_training_goes_on_while_an_earlier_state_is_written(tmp_path, monkeypatch):
    moved_on, write, seen = threading.Event(), _saver.write, {}

    def held(*args, **kwargs):
        assert moved_on.wait(60)
        write(*args, **kwargs)

    class Watch(tf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            seen[state.global_step] = {k: t.clone() for k, t in model.state_dict().items()}
            if state.global_step == 8:
                assert steps(tmp_path) == []
                (tmp_path / "checkpoint-6").mkdir()
                (tmp_path / "checkpoint-6/mine.txt").write_text("kept")
                moved_on.set()

        def on_save(self, args, state, control, **_):
            assert args.save_steps == 6

    monkeypatch.setattr(_saver, "write", held)
    finished(tmp_path, save_steps=6, callbacks=[Watch()])
    written = mm.load(tmp_path / "checkpoint-6/model.mms", into=runs.gpt2())
    assert_same(dict(written.state_dict()), seen[6])
    assert (tmp_path / "checkpoint-6/mine.txt").read_text() == "kept"


def test_a_callback_that_looks_for_the_checkpoint_finds_it(tmp_path):
    found = []

    class Upload(tf.TrainerCallback):
        def on_save(self, args, state, control, **_):
            assert type(pickle.loads(pickle.dumps(args))) is tf.TrainingArguments
            found.append(os.listdir(f"{args.output_dir}/checkpoint-{state.global_step}"))

    finished(tmp_path, save_steps=3, callbacks=[Upload()])
    assert len(found) == 4 and all("model.mms" in names for names in found)


def test_a_failed_save_stops_the_run_and_deletes_nothing(unfinished, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(_saver, "write", full)
    with pytest.raises(OSError, match="No space"):
        finished(unfinished, resume=True, save_total_limit=1)
    assert sorted(os.listdir(unfinished)) == ["checkpoint-4", "checkpoint-8"]


def test_only_the_model_is_saved_if_asked(tmp_path):
    finished(tmp_path, save_steps=10, save_only_model=True)
    with mm.open(tmp_path / "checkpoint-10/training.mms") as store:
        assert not list(store)
    assert finished(tmp_path, resume=True, num_train_epochs=3).state.global_step == 15


def test_what_would_be_silently_wrong_is_refused(tmp_path):
    with pytest.raises(mm.UnsupportedError, match=r"Late\(TrainerMixin, Trainer\)"):
        type("Late", (tf.Trainer, hf.TrainerMixin), {})
    run = runs.trainer(tmp_path)
    run.args.push_to_hub = True
    with pytest.raises(mm.UnsupportedError, match="hub_strategy"):
        run.train()


def test_state_that_cannot_be_saved_shows_after_one_step(tmp_path):
    class Odd(Plain):
        def get_extra_state(self):
            return iter([1])

    run = runs.trainer(tmp_path, Odd, save_steps=10)
    with pytest.raises(mm.UnsupportedError, match="_extra_state"):
        run.train()
    assert run.state.global_step == 1


def test_a_frozen_checkpoint_resumes(tmp_path):
    frozen = Path(__file__).parents[1] / "data/trainer-1"
    run = finished(tmp_path, Plain, resume=frozen / "checkpoint-3", collator=runs.masking)
    # Not bit for bit, since another processor made it.
    torch.testing.assert_close(runs.ending(run), mm.load(frozen / "ending.mms"))


def preempted(folder, event, step, **options):
    run = runs.trainer(folder, enable_jit_checkpoint=True, **options)
    callbacks = run.callback_handler.callbacks
    (manager,) = [c.jit_manager for c in callbacks if hasattr(c, "jit_manager")]

    def ask(self, args, state, control, **_):
        manager.is_checkpoint_requested |= state.global_step == step  # as its handler does

    callbacks.insert(0, type("Ask", (tf.TrainerCallback,), {event: ask})())
    run.train()
    return run


def history(run):
    logs = [log for log in run.state.log_history if "train_loss" not in log]
    return [(log["step"], log.get("loss"), log.get("eval_loss")) for log in logs]


@pytest.mark.parametrize(
    ("event", "step", "more"),
    [
        ("on_step_begin", 2, {"gradient_accumulation_steps": 2}),
        ("on_pre_optimizer_step", 4, {}),
        ("on_step_end", 3, {"max_steps": 3}),
        ("on_epoch_end", 5, {}),
    ],
)
def test_a_run_that_sigterm_has_stopped_resumes_exactly(tmp_path, event, step, more):
    options = {"collator": runs.masking, "eval_strategy": "epoch", "save_strategy": "epoch"}
    options |= {"logging_steps": 2, **more}
    whole = finished(tmp_path / "whole", **options)
    run = preempted(tmp_path, event, step, **options)
    assert steps(tmp_path) == [run.state.global_step] != [10]
    run = finished(tmp_path, resume=True, **options)
    assert runs.is_identical(runs.ending(run), runs.ending(whole))
    assert history(run) == history(whole)


def test_the_checkpoint_of_sigterm_is_kept_beside_the_best(tmp_path):
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    run = preempted(tmp_path, "on_step_end", 7, save_total_limit=1, **options)
    assert steps(tmp_path) == [5, 7] and run.args.save_total_limit == 1


def test_the_loss_of_an_epoch_does_not_spill_into_the_next(tmp_path):
    options = {"save_strategy": "best", "eval_strategy": "steps", "eval_steps": 5}
    options |= {"logging_strategy": "epoch", "metric_for_best_model": "loss"}
    whole = finished(tmp_path, **options)
    run = finished(tmp_path, resume=tmp_path / "checkpoint-5", **options)
    assert history(run)[-1] == history(whole)[-1] and history(run)[-1][1]


def test_rotation_leaves_the_folder_that_sigterm_has_just_made(unfinished):
    (unfinished / "checkpoint-9").mkdir()
    _folders.rotate(str(unfinished), 1, 8, None)
    assert steps(unfinished) == [8, 9]


def test_a_run_that_a_callback_has_paused_resumes_exactly(tmp_path):
    class Pause(tf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = control.should_save = state.global_step == 3

    options = {"eval_strategy": "epoch", "save_steps": 10, "max_steps": 5}
    expected = runs.ending(finished(tmp_path / "whole", **options))
    finished(tmp_path, callbacks=[Pause()], **options)
    assert runs.is_identical(runs.ending(finished(tmp_path, resume=True, **options)), expected)


@pytest.mark.parametrize("restores", [False, True])
def test_early_stopping_keeps_count_and_a_stopped_run_does_not_go_on(tmp_path, restores):
    options = {
        "eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss",
        "restore_callback_states_from_checkpoint": restores,
    }  # fmt: skip
    for start in (None, tmp_path / "checkpoint-2", True):
        stopper = tf.EarlyStoppingCallback(2, 100.0)
        run = finished(tmp_path, resume=start, callbacks=[stopper], **options)
        assert run.state.global_step == 3


def test_adalora_goes_on_pruning_as_it_would_have(tmp_path):
    def adalora():
        plan = {"init_r": 4, "target_r": 2, "tinit": 1, "tfinal": 3, "total_step": 8}
        config = peft.AdaLoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, **plan)
        return peft.get_peft_model(runs.gpt2(), config)

    class Prune(tf.TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **_):
            model.update_and_allocate(state.global_step)

    options = {"callbacks": [Prune()], "max_steps": 8, "save_steps": 2}
    whole = finished(tmp_path, adalora, **options)
    assert whole.model.peft_config["default"].rank_pattern
    for step in (4, 6):
        run = finished(tmp_path / "on", adalora, resume=tmp_path / f"checkpoint-{step}", **options)
        assert runs.is_identical(runs.ending(run), runs.ending(whole))


def test_overrides_that_checkpoints_would_pass_over_are_refused(tmp_path):
    class Theirs(tf.Trainer):
        def _save_checkpoint(self, model, trial): ...

    class Mine(hf.TrainerMixin, Theirs):
        def save_model(self, *args): ...

        def _load_best_model(self): ...  # which is called

    named = r"without Mine.save_model, Theirs._save_checkpoint\. "
    with pytest.raises(mm.UnsupportedError, match=named):
        finished(tmp_path, kind=Mine, max_steps=1)
    assert steps(tmp_path) == []


def test_a_subclass_before_the_mixin_has_its_hooks_called(tmp_path):
    called = []

    class Theirs(tf.Trainer):
        def _save_checkpoint(self, model, trial):
            called.append(self.state.global_step)
            super()._save_checkpoint(model, trial)

    class Mine(Theirs, hf.TrainerMixin, tf.Trainer):
        pass

    finished(tmp_path, kind=Mine, max_steps=4, save_steps=2)
    assert called == [2, 4]
    _folders.check(tmp_path / "checkpoint-4")


@pytest.mark.parametrize("model", [runs.gpt2, runs.lora, added_adapter])
def test_the_plain_trainer_does_not_resume_without_the_optimizer(tmp_path, model, capsys):
    finished(tmp_path, model, max_steps=2, save_steps=2)
    refusal = "Can't find a (valid )?checkpoint|resume_this_checkpoint_with_TrainerMixin"
    with pytest.raises((ValueError, pickle.UnpicklingError), match=refusal):
        finished(tmp_path, model, kind=tf.Trainer, resume=True, max_steps=4)
    capsys.readouterr()
    assert cli(["verify", str(tmp_path / "checkpoint-2")]) == 0
    assert capsys.readouterr().err == ""


def test_a_pause_inside_an_epoch_leaves_no_trace_of_its_evaluation(tmp_path):
    class Pause(tf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == 3

    options = {"collator": runs.masking, "eval_strategy": "epoch", "save_strategy": "epoch"}
    expected = runs.ending(finished(tmp_path / "whole", **options))
    finished(tmp_path, callbacks=[Pause()], **options)
    assert steps(tmp_path) == [3]
    assert runs.is_identical(runs.ending(finished(tmp_path, resume=True, **options)), expected)
