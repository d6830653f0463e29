"""Small training runs, with and without the mixin."""

import os
import random

import peft
import torch
import transformers as tf

from mmstore.hf import TrainerMixin


class Trainer(TrainerMixin, tf.Trainer):
    pass


class Stopped(Exception):
    pass


class StopAt(tf.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            raise Stopped


def gpt2():
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return tf.GPT2LMHeadModel(tf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def lora():
    config = peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM", fan_in_fan_out=True)
    return peft.get_peft_model(gpt2(), config)


def texts(count):
    rows = torch.randint(32, (count, 8), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row, "labels": row} for row in rows]


def masking(rows):
    """Collate with random numbers, as for a masked language model."""
    batch = tf.default_data_collator(rows)
    hidden = torch.rand(batch["input_ids"].shape) < random.uniform(0.1, 0.5)
    return batch | {"input_ids": batch["input_ids"].masked_fill(hidden, 0)}


def trainer(
    folder, model=gpt2, *, kind=Trainer, callbacks=(), collator=None, data=texts, **options
):
    """Return a run of two epochs of five steps, which saves at each step."""
    tf.set_seed(0)
    size = 10 * options.get("gradient_accumulation_steps", 1) * int(os.getenv("WORLD_SIZE", "1"))
    defaults = {
        "num_train_epochs": 2, "per_device_train_batch_size": 2, "learning_rate": 0.01,
        "warmup_steps": 2, "save_steps": 1, "use_cpu": True, "disable_tqdm": True,
    }  # fmt: skip
    made = kind(
        model=model(),
        args=tf.TrainingArguments(str(folder), **defaults | options),
        train_dataset=data(size),
        eval_dataset=data(3),
        data_collator=collator,
        callbacks=list(callbacks),
    )
    made.remove_callback(tf.PrinterCallback)
    return made


def ending(run):
    """Return copies of what a run has come to."""
    moments = [t for state in run.optimizer.state.values() for t in state.values()]
    return [torch.as_tensor(t).clone() for t in (*run.model.state_dict().values(), *moments)]


def is_identical(one, other):
    return len(one) == len(other) and all(map(torch.equal, one, other))
