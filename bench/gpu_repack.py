"""The repack rows of the GPU benchmark: beside torch, CuPy and a plain copy on the card."""

import statistics
from collections.abc import Callable

import mmstore as mm
from bench import report

_SWAP = (0, 2, 1)
# For each layout: the shape and the target's tag. Then the same as the peers must be told it, which
# is a shape with each block as an axis, and the order of those axes in the target.
_LAYOUTS = {
    "nchw to nhwc": ((512, 256, 56, 56), "nhwc", (512, 256, 3136), _SWAP),
    "nchw to nChw16c": ((512, 256, 56, 56), "nChw16c", (8192, 16, 3136), _SWAP),
    "nchw to nChw32c": ((1024, 256, 56, 56), "nChw32c", (8192, 32, 3136), _SWAP),
    "3 channels to nhwc": ((2048, 3, 224, 224), "nhwc", (2048, 3, 50176), _SWAP),
    "transpose": ((16384, 16384), "ba", (16384, 16384), (1, 0)),
    "weights": ((4096, 4096, 3, 3), "OIhw16i16o", (256, 16, 256, 16, 9), (0, 2, 4, 3, 1)),
    "misaligned rows": ((24, 4095, 4097), "acb", (24, 4095, 4097), _SWAP),
}
_CASES = [
    *(("nchw to nhwc", dtype, dtype) for dtype in ("float32", "float16", "int8")),
    ("nchw to nhwc", "float32", "bfloat16"),
    ("nchw to nChw16c", "float32", "float32"),
    ("nchw to nChw32c", "int8", "int8"),
    ("3 channels to nhwc", "uint8", "float16"),
    ("transpose", "float16", "float16"),
    ("weights", "float32", "float32"),
    *(("misaligned rows", dtype, dtype) for dtype in ("float32", "float16", "int8")),
]


def main(rounds: int) -> None:
    columns = ["Case", "Copy", "mmstore", "torch", "CuPy", "of a copy"]
    table = report.Table("Repack on a GPU", columns, note="In GB/s of bytes read and written.")
    for title, old, new in _CASES:
        copy, ours, *peers = rates = _rates(old, new, *_LAYOUTS[title], rounds)
        case, share = f"{title}, {old} to {new}", ours / copy
        table.row(case, *(f"{rate:,.0f}" for rate in rates), f"{share:.0%}")
        bound = 0.55 if title == "misaligned rows" else 0.85
        report.at_least(f"GPU repack against a copy: {case}", share, bound)
        report.at_least(f"GPU repack against peers: {case}", ours / max(peers), 1)


def _rates(
    old: str, new: str, shape: tuple, tag: str, split: tuple, order: tuple, rounds: int
) -> list[float]:
    import cupy
    import torch

    source = torch.empty(shape, dtype=getattr(torch, old), device="cuda")
    source.normal_(0, 40) if source.is_floating_point() else source.random_()
    turned = source.view(split).permute(order)
    expected = torch.empty(turned.shape, dtype=getattr(torch, new), device="cuda")
    target = mm.zeros(mm.Desc(shape, new, tag), "cuda")
    plan = mm.Repack(mm.Desc(shape, old), target.desc)
    read, write = cupy.from_dlpack(turned), cupy.from_dlpack(expected)
    plain = torch.empty(
        2, (source.nbytes + expected.nbytes) // 1024 * 512, device="cuda", dtype=torch.uint8
    )
    calls = [
        lambda: plain[0].copy_(plain[1]),
        lambda: plan(source, target),
        lambda: expected.copy_(turned),
        lambda: cupy.copyto(write, read, "unsafe"),
    ]
    times = [[_seconds(call) for call in calls] for _ in range(rounds)]
    expected.copy_(turned)
    if not torch.equal(torch.from_dlpack(target.buffer), expected.view(-1).view(torch.uint8)):
        raise SystemExit(f"repacking {shape} as {tag} gave other bytes than torch")
    return [plain.nbytes / statistics.median(column) / 1e9 for column in zip(*times, strict=True)]


def _seconds(call: Callable[[], object], repeats: int = 8) -> float:
    """Return the card's time for one call of several in a row, so that no launch is waited for."""
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats
