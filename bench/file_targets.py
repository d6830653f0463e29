"""What saves and loads are held to."""

import json
import struct
from pathlib import Path

from bench import report


def speed(title: str, row: str, work: str, seconds: dict[str, float]) -> None:
    """Record the targets of one row for large tensors, if their peers took part."""

    def against(bound: float, *peers: str) -> None:
        if found := [peer for peer in peers if peer in seconds]:
            name = " and ".join(found).replace("limit", "the disk")
            best = min(seconds[peer] for peer in found)
            floor = best / seconds["floor"] if "floor" in seconds else None
            label = f"{work}, {title}: speed against {name}"
            report.at_least(label, best / seconds["mmstore"], bound, floor=floor)

    match row:
        case "durable":
            against(1.3, "safetensors")
            against(0.9, "limit")
        case "unsynced":
            against(1.3, "safetensors", "torch.save")
        case "into":
            against(1, "safetensors")
        case "unverified":
            against(1.3, "safetensors")
        case "uncached":
            against(0.9, "limit")


def overhead(title: str, row: str, work: str, seconds: dict[str, float]) -> None:
    """Record the target of one row for many small tensors."""
    if "safetensors" in seconds and row in ("durable", "unsynced", "new", "into"):
        ratio = seconds["mmstore"] / seconds["safetensors"]
        report.at_most(f"{work}, {title}: time against safetensors", ratio, 1.5)


def size(title: str, native: Path, safetensors: Path) -> None:
    ours, theirs, manifest = native.stat().st_size, safetensors.stat().st_size, _manifest(native)
    report.note(
        f"mmstore's file has {ours:,} bytes, of which {manifest:,} are its manifest. "
        f"That of safetensors has {theirs:,}."
    )
    work = f"File size without the manifest, {title}: against safetensors"
    report.at_most(work, (ours - manifest) / theirs, 1.2)


def _manifest(path: Path) -> int:
    """Return the bytes of all the records, found as docs/format.md says."""
    data, total = path.read_bytes(), 0
    _, offset, length = max(struct.unpack_from("<3Q", data, slot + 24) for slot in (0, 4096))
    while length:
        total += length
        record = json.loads(data[offset + 24 : offset + length])
        offset, length, _ = record.get("parent") or (0, 0, 0)
    return total
