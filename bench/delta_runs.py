"""The space that a run's checkpoints take, and their times, with each option of `Checkpoints`."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import xxhash

import mmstore as mm
from bench import disk, report, timing, traces

_OPTIONS = {
    "Plain": {},
    "`compress`": {"compress": True},
    "`incremental`": {"incremental": True},
    "Both": {"incremental": True, "compress": True},
}
_STEPS = 10
_MOST_SPACE, _MOST_RESTORE = 1.05, 2


def main(trace: dict[str, Path], folder: Path, rounds: int) -> None:
    state, train = _lora()
    frozen = sum(p.nbytes for p in state["model"].parameters() if not p.requires_grad)
    sizes = _compare(f"{_STEPS} LoRA checkpoints", state, train(), folder, rounds)
    trained = [p for p in state["model"].parameters() if p.requires_grad]
    moments = [t for each in state["optimizer"].state.values() for t in each.values()]
    least = frozen + _STEPS * sum(tensor.nbytes for tensor in trained + moments)
    work = f"{_STEPS} LoRA checkpoints: size against the base and the adapters with their moments"
    report.at_most(work, sizes["`incremental`"] / least, _MOST_SPACE)

    state = mm.load(trace["base"], framework="torch")
    steps = (mm.load(trace[name], into=state) for name in ("base", *traces.CHANGED))
    _compare("3 checkpoints of bfloat16 weights, all trained", state, steps, folder, rounds)


def _lora() -> tuple[dict[str, Any], Callable[[], Iterator[None]]]:
    """Return a model with adapters and its optimizer, and a generator that trains them."""
    import peft
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(traces.MODEL, dtype=torch.bfloat16)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, task_type="CAUSAL_LM"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)

    def train() -> Iterator[None]:
        for tokens in traces.batches(_STEPS, 8):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield

    return {"model": model, "optimizer": optimizer}, train


def _compare(title: str, state: Any, steps: Iterator, folder: Path, rounds: int) -> dict[str, int]:
    """Save `state` in each way after each of `steps`. Print a table, and return the sizes."""
    paths = {name: folder / f"run-{k}" for k, name in enumerate(_OPTIONS)}
    saves: dict[str, list[float]] = {name: [] for name in _OPTIONS}
    with contextlib.ExitStack() as stack:
        runs = {n: stack.enter_context(mm.Checkpoints(paths[n], **_OPTIONS[n])) for n in _OPTIONS}
        for step, _ in enumerate(steps):
            for name, run in runs.items():
                saves[name].append(_seconds(functools.partial(run.save, step, state)))
    expected = _digests(state)

    def restore(name: str) -> float:
        for tensor in _tensors(state):
            tensor.zero_()
        with mm.Checkpoints(paths[name], **_OPTIONS[name]) as run:
            seconds = _seconds(lambda: run.restore(state))
        if _digests(state) != expected:
            raise SystemExit(f"{name} restored other values")
        return seconds

    for path in paths.values():
        disk.cache(path)
    turns = [timing.Turn(name, "", functools.partial(restore, name)) for name in _OPTIONS]
    restores = {name: turn.median for name, turn in timing.race(turns, rounds).items()}
    sizes = {n: sum(file.stat().st_size for file in disk.files(paths[n])) for n in _OPTIONS}
    note = (
        "Saves are durable, and the later ones are a median. "
        f"A restore is of the last step, from the page cache, and the median of {rounds}."
    )
    columns = ["Options", "Directory", "First save", "Later saves", "Restore", "Against plain"]
    table = report.Table(title, columns, note=note)
    for name, options in _OPTIONS.items():
        times = [saves[name][0], statistics.median(saves[name][1:]), restores[name]]
        ratio = restores[name] / restores["Plain"]
        cells = [f"{sizes[name] / 2**20:,.0f} MiB", *(f"{t * 1e3:,.0f} ms" for t in times)]
        table.row(name, *cells, f"{ratio:.2f}", size=sizes[name], seconds=times)
        if "incremental" in options:
            work = f"{title}, {' and '.join(options)}: time to restore, against plain"
            report.at_most(work, ratio, _MOST_RESTORE)
        disk.remove(paths[name])
    return sizes


def _seconds(call: Callable[[], object]) -> float:
    timing.rest()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _tensors(state: Any) -> list[Any]:
    from bench import workloads

    return [leaf for _, leaf in workloads.leaves(state) if workloads.is_array(leaf)]


def _digests(state: Any) -> list[int]:
    import torch

    arrays = (tensor.reshape(-1).view(torch.uint8).numpy() for tensor in _tensors(state))
    return [xxhash.xxh3_64_intdigest(array) for array in arrays]
