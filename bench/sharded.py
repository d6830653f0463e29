"""`mmstore.dcp` beside DCP's own file system storage, on two ranks. Both sides sync."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from bench import report

_RANKS = 2
_COLUMNS = 1024
_THREADS = (1, 2, 8)  # of DCP's writer, whose best is the one compared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--directory", type=Path, help="on the file system to be measured")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--megabytes", type=int, default=1024, help="of state, over all ranks")


def main(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(dir=args.directory) as folder:
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={_RANKS}"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command += ["--module", __name__, folder, str(args.rounds), str(args.megabytes)]
        threads = str(max(1, (os.cpu_count() or 1) // _RANKS))
        env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": threads}
        subprocess.run(command, env=env, check=True)


def _run_rank(folder: Path, rounds: int, megabytes: int) -> None:
    import torch.distributed as dist

    dist.init_process_group("gloo")
    columns = [f"Work on {_RANKS} ranks", "mmstore", "DCP's file system storage", "Speed-up"]
    note = f"Medians of {rounds} turns."
    table = None if dist.get_rank() else report.Table("Sharded checkpoints", columns, note=note)
    for count in (64, 1024):
        _compare(table, folder, rounds, count, max(_RANKS, (megabytes << 18) // _COLUMNS // count))
    dist.destroy_process_group()


def _compare(table: report.Table | None, folder: Path, rounds: int, count: int, rows: int) -> None:
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed import tensor as spread

    from mmstore.dcp import LoadPlanner, Reader, SavePlanner, Writer

    mesh = dist.init_device_mesh("cpu", (_RANKS,))
    place = {"device_mesh": mesh, "placements": [spread.Shard(0)]}
    torch.manual_seed(dist.get_rank())
    state, target = (
        {f"layer{k}.weight": spread.zeros(rows, _COLUMNS, **place) for k in range(count)}
        for _ in range(2)
    )
    for tensor in state.values():
        tensor.to_local().uniform_()

    def save(name: str) -> None:
        if name == "mmstore":
            dcp.save(state, storage_writer=Writer(folder / name), planner=SavePlanner())
        else:
            writer = dcp.FileSystemWriter(folder / name, sync_files=True, thread_count=int(name))
            dcp.save(state, storage_writer=writer)

    def load(name: str) -> None:
        if name == "mmstore":
            dcp.load(target, storage_reader=Reader(folder / name), planner=LoadPlanner())
        else:
            dcp.load(target, storage_reader=dcp.FileSystemReader(folder / name))

    def remove(name: str) -> None:
        if not dist.get_rank():
            shutil.rmtree(folder / name, ignore_errors=True)
            os.sync()

    def clear(_: str) -> None:
        for tensor in target.values():
            tensor.to_local().zero_()

    def warm(name: str) -> None:
        load(name)
        clear(name)

    def chill(name: str) -> None:
        clear(name)
        for path in (folder / name).iterdir():
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def row(work: str, before: Callable[[str], None], call: Callable[[str], None]) -> None:
        peers = _THREADS if call is save else _THREADS[:1]
        times: dict[str, list[float]] = {name: [] for name in ("mmstore", *map(str, peers))}
        for _ in range(rounds):
            for name, samples in times.items():
                before(name)
                dist.barrier()
                start = time.perf_counter()
                call(name)
                dist.barrier()
                samples.append(time.perf_counter() - start)
                pairs = zip(state.values(), target.values(), strict=True) if call is load else ()
                if not all(torch.equal(a.to_local(), b.to_local()) for a, b in pairs):
                    raise SystemExit(f"{name} loaded other values")
        ours, *theirs = map(statistics.median, times.values())
        if table:
            title, peer = f"{work}, {count:,} of {rows * _COLUMNS / 2**18:g} MiB", min(theirs)
            cells = [f"{ours * 1e3:,.0f} ms", f"{peer * 1e3:,.0f} ms", f"{peer / ours:.2f}"]
            table.row(title, *cells, seconds={"mmstore": ours, "DCP": peer})
            report.at_least(f"{title}, {_RANKS} ranks: speed against DCP", peer / ours, 1.3)

    row("Durable save", remove, save)
    row("Load from the page cache", warm, load)
    row("Load from the disk", chill, load)


if __name__ == "__main__":
    _run_rank(Path(sys.argv[1]), *map(int, sys.argv[2:]))
