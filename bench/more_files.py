"""What `files` measures, on ResNet-50 and on flat dicts of NumPy arrays, beside more libraries."""

import argparse

from bench import files
from bench.workloads import HEADLINE, WORKLOADS

main = files.main


def add_arguments(parser: argparse.ArgumentParser) -> None:
    files.add_arguments(parser)
    parser.set_defaults(workloads=[name for name in WORKLOADS if name not in HEADLINE])
