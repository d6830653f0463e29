"""`python -m bench <name>`: each benchmark is a module with `add_arguments` and `main`."""

import argparse
import importlib

from bench import onednn  # noqa: F401  # it has to load before NumPy does

BENCHMARKS = ["repack", "network", "store", "files", "gpu", "checkpoint", "formats"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench")
    commands = parser.add_subparsers(required=True, metavar="benchmark")
    for name in BENCHMARKS:
        module = importlib.import_module(f"bench.{name}")
        summary = (module.__doc__ or "").splitlines()[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(main=module.main)
    args = parser.parse_args()
    args.main(args)


if __name__ == "__main__":
    main()
