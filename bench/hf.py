"""transformers: start-up to the first token, memory in workers, and a Trainer's stall."""

import argparse
import gc
import importlib
import itertools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench import report

_WORKERS = 3
_TOKENS = [[464, 3139, 286, 4881, 318]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--directory", type=Path, help="on the file system to be measured")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal language model")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", choices=["start", "stall"])


def main(args: argparse.Namespace) -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(dir=args.directory) as name:
        if args.only != "stall":
            _start_up(Path(name), args.model, args.rounds)
        if args.only != "start":
            _stalls(Path(name), args.model, args.rounds)


def _start_up(folder: Path, name: str, rounds: int) -> None:
    from transformers import AutoModelForCausalLM

    from mmstore import hf

    model = AutoModelForCausalLM.from_pretrained(name)
    # Saved again, since the Hub's file may be misaligned, which would slow transformers down.
    model.save_pretrained(folder / "transformers")
    hf.save_pretrained(model, folder / "mmstore")
    os.sync()
    command = [sys.executable, "-m", "bench.hf", str(folder)]
    timer = [*command, "time", model.config.model_type, str(rounds)]
    found = json.loads(subprocess.run(timer, check=True, stdout=subprocess.PIPE).stdout)
    if len(set(found["tokens"])) != 1:
        raise SystemExit("the loaders gave different tokens")
    note = (
        f"{name}. Times are medians of {rounds} new processes, and leave out "
        f"the imports, of which mmstore's took {found['import']:.0f} ms. Memory has them."
    )
    table = report.Table("Start-up", ["Work", "mmstore", "transformers", "Ratio"], note=note)
    for work, unit, measure in (
        ("To the first token, cached", "ms", lambda who: statistics.median(found[f"{who} cached"])),
        ("To the first token, from the disk", "ms", lambda who: statistics.median(found[who])),
        (f"Private memory in each of {_WORKERS} workers", "MiB", lambda w: _memory([*command, w])),
    ):
        a, b = measure("mmstore"), measure("transformers")
        table.row(work, f"{a:.0f} {unit}", f"{b:.0f} {unit}", f"{a / b:.2f}")
        report.at_most(f"{work}: against transformers on safetensors", a / b, 1)


def _first_token(folder: Path, who: str) -> tuple[int, object]:
    """Return the token, and the model, which keeps its memory."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    if who == "mmstore":
        from mmstore import hf

        model = hf.from_pretrained(transformers.AutoModelForCausalLM, folder / who)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / who)
    with torch.no_grad():
        return int(model(torch.tensor(_TOKENS)).logits[0, -1].argmax()), model


def _time(folder: Path, kind: str, rounds: int) -> None:
    """Print the times of forks of this process, which has only the imports."""
    from transformers import AutoConfig, AutoModelForCausalLM

    AutoModelForCausalLM._model_mapping[type(AutoConfig.for_model(kind))]
    start = time.perf_counter()
    importlib.import_module("mmstore.hf")
    found = {"import": (time.perf_counter() - start) * 1e3, "tokens": []}
    gc.collect()  # or a full collection is nearly due, and falls on whichever allocates more
    for state, turn in itertools.product((" cached", ""), range(-1, rounds)):
        for who in sorted(["mmstore", "transformers"], reverse=bool(turn % 2)):
            for path in () if state else (folder / who).glob("model.*"):
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            with multiprocessing.get_context("fork").Pool(1) as pool:
                token, taken = pool.apply(_timed, (folder, who))
            found["tokens"].append(token)
            found.setdefault(who + state, []).extend([taken] if turn >= 0 else [])
    print(json.dumps(found))


def _timed(folder: Path, who: str) -> tuple[int, float]:
    start = time.perf_counter()
    token, _model = _first_token(folder, who)
    return token, (time.perf_counter() - start) * 1e3


def _memory(command: list[str]) -> float:
    """Return the MiB that a worker has to itself, while all of them hold the model."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    workers = [subprocess.Popen(command, **pipes) for _ in range(_WORKERS)]
    if not all([worker.stdout.readline() for worker in workers]):  # noqa: C419
        raise SystemExit("a worker has failed")
    private = statistics.median(_private(worker.pid) for worker in workers)
    for worker in workers:
        worker.communicate()
    return private


def _private(pid: int) -> float:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private_")) / 1024


def _stalls(folder: Path, name: str, rounds: int) -> None:
    from transformers import Trainer

    from mmstore.hf import TrainerMixin

    note = (
        f"{name} with AdamW and its tokenizer. Medians of {rounds} checkpoints after the first, "
        "each once the one before is on the disk. The Trainer's own does not sync."
    )
    columns = ["Work", "mmstore", "Trainer", "Ratio"]
    table = report.Table("A Trainer's stall at a checkpoint", columns, note=note)
    for work, is_lora in (("Full", False), ("LoRA", True)):
        ours, theirs = (
            _stalls_of(kind, folder / f"{work}-{kind.__name__}", name, rounds, is_lora)
            for kind in (type("Mixed", (TrainerMixin, Trainer), {}), Trainer)
        )
        later = [statistics.median(times[1:]) for times in (ours, theirs)]
        for title, (a, b) in ((work, later), (f"{work}, the first", (ours[0], theirs[0]))):
            table.row(title, f"{a * 1e3:.0f} ms", f"{b * 1e3:.0f} ms", f"{a / b:.2f}")
        report.at_most(f"A Trainer's stall ({work}): against its own", later[0] / later[1], 0.333)


def _stalls_of(kind: type, folder: Path, name: str, rounds: int, is_lora: bool) -> list[float]:
    import peft
    import torch
    import transformers

    times = []

    class Timed(kind):
        def _save_checkpoint(self, *args, **kwargs):
            # As between checkpoints that are minutes apart.
            getattr(self, "wait_for_checkpoint", lambda: None)()
            os.sync()
            start = time.perf_counter()
            super()._save_checkpoint(*args, **kwargs)
            times.append(time.perf_counter() - start)

    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    if is_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, task_type="CAUSAL_LM"))
    tokens = torch.tensor(_TOKENS[0])
    trainer = Timed(
        model,
        transformers.TrainingArguments(
            folder, max_steps=2 * rounds + 2, save_steps=2, save_total_limit=2, disable_tqdm=True
        ),
        data_collator=transformers.default_data_collator,
        train_dataset=[{"input_ids": tokens, "labels": tokens}] * 64,
        processing_class=transformers.AutoTokenizer.from_pretrained(name),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return times


if __name__ == "__main__":
    if sys.argv[2] == "time":
        _time(Path(sys.argv[1]), sys.argv[3], int(sys.argv[4]))
    else:
        held = _first_token(Path(sys.argv[1]), sys.argv[2])
        print(held[0], flush=True)
        sys.stdin.read()
