"""transformers: start-up to the first token, memory in workers, and a Trainer's stall."""

import argparse
import json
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
    parser.add_argument("--rounds", type=int, default=9)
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
    command = [sys.executable, "-m", "bench.hf", str(folder), model.config.model_type, str(rounds)]
    found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    if len({run["token"] for runs in found.values() for run in runs}) != 1:
        raise SystemExit("the loaders gave different tokens")
    note = f"{name}, in the page cache. Medians of {rounds} new processes that have the imports."
    table = report.Table("Start-up", ["Work", "mmstore", "transformers", "Ratio"], note=note)
    for work, key, unit, bound in (
        ("To the first token", "ms", "ms", 1),
        (f"Private memory in each of {_WORKERS} workers", "private", "MiB", 1),
    ):
        a, b = (
            statistics.median(run[key] for run in found[who] if key in run)
            for who in ("mmstore", "transformers")
        )
        table.row(work, f"{a:.1f} {unit}", f"{b:.1f} {unit}", f"{a / b:.2f}")
        report.at_most(f"{work}: against transformers on safetensors", a / b, bound)
    report.note(f"`import mmstore.hf` took {found['mmstore'][0]['import']:.0f} ms beforehand.")


def _serve(folder: Path, kind: str, rounds: int) -> None:
    """Fork workers that have only the imports, and print what they measure."""
    import torch
    import transformers
    from transformers import AutoConfig, AutoModelForCausalLM

    transformers.logging.disable_progress_bar()
    AutoModelForCausalLM._model_mapping[type(AutoConfig.for_model(kind))]
    start = time.perf_counter()
    from mmstore import hf

    importing = (time.perf_counter() - start) * 1e3
    loaders = {
        "mmstore": lambda: hf.from_pretrained(AutoModelForCausalLM, folder / "mmstore"),
        "transformers": lambda: AutoModelForCausalLM.from_pretrained(folder / "transformers"),
    }

    def work(who: str, results: int, leave: int) -> None:
        start = time.perf_counter()
        model = loaders[who]()
        with torch.no_grad():
            token = int(model(torch.tensor(_TOKENS)).logits[0, -1].argmax())
        taken = (time.perf_counter() - start) * 1e3
        os.write(results, json.dumps({"ms": taken, "token": token}).encode() + b"\n")
        os.read(leave, 1)

    def workers(who: str, count: int) -> list[dict]:
        (hear, tell), (leave, dismiss), pids = os.pipe(), os.pipe(), []
        for _ in range(count):
            pids.append(os.fork())
            if not pids[-1]:
                try:
                    work(who, tell, leave)
                except BaseException as error:
                    os.write(tell, f"{error!r}\n".encode())
                os._exit(0)
        with os.fdopen(hear) as lines:
            runs = [json.loads(lines.readline()) for _ in pids]
        if count > 1:  # they are all alive, so the pages of the file count as shared
            runs = [{"token": runs[0]["token"], "private": _private(pid)} for pid in pids]
        os.write(dismiss, bytes(count))
        for pid in pids:
            os.waitpid(pid, 0)
        for end in (tell, leave, dismiss):
            os.close(end)
        return runs

    found: dict[str, list[dict]] = {who: [] for who in loaders}
    for who in loaders:
        workers(who, 1)
    for turn in range(rounds):
        for who in sorted(loaders, reverse=bool(turn % 2)):
            found[who] += workers(who, 1)
    for who in loaders:
        found[who] += workers(who, _WORKERS)
    found["mmstore"][0]["import"] = importing
    print(json.dumps(found))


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
            folder, max_steps=rounds + 1, save_steps=1, save_total_limit=2, disable_tqdm=True
        ),
        data_collator=transformers.default_data_collator,
        train_dataset=[{"input_ids": tokens, "labels": tokens}] * 64,
        processing_class=transformers.AutoTokenizer.from_pretrained(name),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return times


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
