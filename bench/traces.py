"""Real weights before and after one step of AdamW, trained at first need and kept in a cache.

The model trains in float32 on this project's manual. The last step is then taken at each of the
learning rates that change a wanted share of the weights once they are rounded to bfloat16.
"""

import math
import os
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE = Path(__file__).parent.parent / ".cache" / "traces"
CHANGED = {"sparse": 0.008, "dense": 0.14}  # the share of bfloat16 elements, by the file's name
NAMES = ("float32", "base", *CHANGED)

# The published weights are bfloat16. These steps give them low bits, as master weights have.
_STEPS, _RATE, _TOKENS = 6, 1e-4, 256
_SAMPLE = 61  # one weight in this many is used to find a learning rate


def paths(folder: Path = CACHE) -> dict[str, Path]:
    """Return the safetensors file for each of `NAMES`, and train first if one is missing."""
    found = {name: folder / f"{name}.safetensors" for name in NAMES}
    if not all(path.exists() for path in found.values()):
        folder.mkdir(parents=True, exist_ok=True)
        _train(found)
    return found


def batches(count: int, length: int) -> list[Any]:
    """Return `count` batches of one sequence of tokens, from all over the manual."""
    from transformers import AutoTokenizer

    pages = sorted((Path(__file__).parent.parent / "docs").glob("*.md"))
    text = "\n".join(page.read_text(encoding="utf-8")[:4000] for page in pages)
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False)
    return [part[:, :length] for part in tokens.input_ids.tensor_split(count, dim=1)]


def _train(files: dict[str, Path]) -> None:
    import torch
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM

    def keep(name: str, tensors: dict, rate: float) -> None:
        partial = files[name].with_suffix(".partial")
        save_file(tensors, partial, {"learning_rate": f"{rate:.2g}"})
        os.replace(partial, files[name])

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=_RATE, fused=True)
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    for step, tokens in enumerate(batches(_STEPS + 1, _TOKENS)):
        if step == _STEPS:
            before = {name: weight.clone() for name, weight in weights.items()}
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    keep("float32", before, _RATE)
    keep("base", {name: weight.bfloat16() for name, weight in before.items()}, _RATE)
    old, new = (torch.cat([w.ravel()[::_SAMPLE] for w in d.values()]) for d in (before, weights))
    for name, share in CHANGED.items():
        # A step of AdamW is proportional to its learning rate, weight decay included.
        low, high = 1e-6, 1e2
        for _ in range(20):
            scale = math.sqrt(low * high)
            changed = (old.lerp(new, scale).bfloat16() != old.bfloat16()).float().mean()
            low, high = (scale, high) if changed < share else (low, scale)
        after = {key: before[key].lerp(weights[key], scale).bfloat16() for key in before}
        keep(name, after, _RATE * scale)
