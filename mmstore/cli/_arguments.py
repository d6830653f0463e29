"""The commands and their flags. argparse, since `info` has no time to import a framework."""

import argparse
import math
from typing import NoReturn

from mmstore import __version__
from mmstore.errors import Error, UnsupportedError
from mmstore.formats.registry import writable
from mmstore.layout.dtypes import DType, as_dtype, is_float

_MAX_BINS = 1000
_FILE = "a file, a directory or a URL in any format that mmstore reads, or - for standard input"
_FILES = f"{_FILE}; or the directory of a Checkpoints"
_BASE = "the base of a delta, in place of the one that it records; repeat it to go down a chain"
_BASES = {
    "convert": "if FILE is a delta, its own base; if not, write OUTPUT as a delta against this",
}
_STATUS = """\
exit status:
  0  done: the files are equal, or no damage was found
  1  the answer is no: diff found a difference, or verify found damage
  2  the command could not run, on one of its files or at all"""
# With double quotes, the only ones that cmd.exe knows.
_EXAMPLES = {
    "info": ["run.mms", 'model.safetensors --select "*.bias"', "checkpoints/"],
    "show": ["run.mms model/fc.weight", 'run.mms "optimizer/*"'],
    "verify": ["run.mms", "*.mms", "checkpoints/"],
    "diff": [
        "model.pt half.safetensors --rtol 1e-2",
        "run.mms --at best",
        "last.ckpt model.safetensors --root state_dict --rename model.=",
    ],
    "convert": [
        "model.pt model.safetensors --dtype bfloat16",
        'run.mms best.mms --at best --select "model/*" --layout "*conv*.weight=nhwc"',
        'last.ckpt model.safetensors --root state_dict --rename model.= --exclude "head.*"',
        "model.mms out/model.safetensors.index.json --max-shard-size 2GB",
        "model.safetensors small.mms --compress",
        "new.safetensors delta.mms --base old.safetensors",
        "delta.mms whole.mms",
        "delta.mms rebased.mms --new-base newer.mms",
    ],
    "compact": ["run.mms"],
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UnsupportedError(f"{message}. See `{self.prog} --help`")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        print(f"mmstore {__version__}")
        parser.exit()


def parse(argv: list[str]) -> argparse.Namespace:
    """Return the command and its arguments, or raise `UnsupportedError`."""
    # No abbreviations, which a later flag would break.
    top = _Parser(
        prog="mmstore",
        description="Inspect, check, compare and convert files of tensors.",
        epilog=_STATUS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    top.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = top.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    parsers = {}

    def command(name: str, summary: str, file: str = _FILE) -> argparse.ArgumentParser:
        parser = parsers[name] = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog="\n  ".join(["examples:", *(f"mmstore {name} {e}" for e in _EXAMPLES[name])]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        if file is _FILES:
            parser.add_argument("files", metavar="FILE", nargs="+", type=_name, help=file)
        else:
            parser.add_argument("file", metavar="FILE", type=_name, help=file)
        parser.add_argument("--json", action="store_true", help="print the result as JSON")
        if name != "compact":
            parser.add_argument("--at", metavar="LABEL", help="read this snapshot of FILE")
            _add_base(parser, "--base", _BASES.get(name, _BASE))
        if name in ("info", "diff", "convert"):
            parser.add_argument(
                "--select",
                metavar="GLOB",
                action="append",
                default=[],
                help="take only the names that match; may be repeated",
            )
        if name in ("diff", "convert"):
            _add_names(parser, "of FILE or OTHER" if name == "diff" else "of FILE")
        return parser

    command("info", "list the tensors, values and snapshots of files, or a run's steps", _FILES)

    add = command("show", "print a tensor's values, statistics and histogram").add_argument
    add("names", metavar="NAME", nargs="*", default=[], help="names or globs (default: all)")
    add("--bins", metavar="N", type=_bins, default=16, help="bins of the histogram (default: 16)")

    command("verify", "check every tensor and snapshot against its checksums", _FILES)

    diff = command("diff", "compare two files in any formats, or two states of one")
    add = diff.add_argument
    add(
        "other",
        metavar="OTHER",
        nargs="?",
        type=_name,
        help="the second file (default: FILE as it is now)",
    )
    add("--other-at", metavar="LABEL", help="read this snapshot of OTHER")
    add("--other-root", metavar="NAME", type=_name, help="take this entry of OTHER as its top")
    _add_base(diff, "--other-base", "the base of OTHER, if that is not the one in --base")
    add("--rtol", metavar="X", type=_tolerance, help="allow a gap of X times the value in OTHER")
    add("--atol", metavar="X", type=_tolerance, help="allow a gap of X; either lets dtypes differ")

    add = command("convert", "copy a file to another format, dtype or layout").add_argument
    add("output", metavar="OUTPUT", type=_name, help="a path or a URL, or - for standard output")
    add(
        "--format",
        metavar="FORMAT",
        choices=list(writable()),
        help=f"one of {', '.join(writable())} (default: by the suffix of OUTPUT, else native)",
    )
    add(
        "--dtype",
        metavar="[GLOB=]DTYPE",
        type=_dtype,
        action="append",
        default=[],
        help="cast the floating weights, as to bfloat16, or exactly the tensors that match",
    )
    add(
        "--layout",
        metavar="GLOB=TAG",
        type=_layout,
        action="append",
        default=[],
        help="store the tensors that match as C, nhwc, nChw16c or another tag; may be repeated",
    )
    add(
        "--max-shard-size",
        metavar="SIZE",
        type=_name,
        help="for an OUTPUT like model.safetensors.index.json, such as 500MB (default: 5GB)",
    )
    add("--compress", action="store_true", help="make a native OUTPUT smaller, losing no bit")
    add(
        "--new-base",
        metavar="BASE",
        type=_base,
        help="write OUTPUT as a delta against this, whether or not FILE is a delta",
    )
    add("-f", "--force", action="store_true", help="replace OUTPUT if it exists")

    command("compact", "rewrite a native file without its free space", "a native file")

    if argv and argv[0] in parsers:  # so that a flag may stand between two files
        parser, args = parsers[argv[0]], argparse.Namespace(command=argv[0])
        parse_all = parser.parse_args if "--" in argv else parser.parse_intermixed_args
        return parse_all(argv[1:], args)
    args = top.parse_args(argv or ["--help"])
    if args.command is None:
        top.error("a command is required")
    return args


def _add_names(parser: argparse.ArgumentParser, whose: str) -> None:
    add = parser.add_argument
    add("--root", metavar="NAME", type=_name, help="take this entry of FILE as its top")
    add(
        "--rename",
        metavar="OLD=NEW",
        type=_renaming,
        action="append",
        default=[],
        help="replace a prefix of FILE's names; either may be empty; may be repeated",
    )
    add(
        "--exclude",
        metavar="GLOB",
        type=_name,
        action="append",
        default=[],
        help=f"leave out the names {whose} that match, once renamed; may be repeated",
    )


def _add_base(parser: argparse.ArgumentParser, flag: str, help: str) -> None:
    parser.add_argument(flag, metavar="BASE", type=_base, action="append", default=[], help=help)


def _base(text: str) -> str:
    if text == "-":
        raise argparse.ArgumentTypeError("a base is a path or a URL, and not standard input")
    return _name(text)


def _renaming(text: str) -> tuple[str, str]:
    if text.count("=") != 1:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not OLD=NEW with one '=', such as 'encoder.=backbone.'; "
            "give the flag once for each prefix"
        )
    old, new = map(str.strip, text.split("="))
    return old, new


def _name(text: str) -> str:
    if not text:  # as a shell passes a variable that is not set
        raise argparse.ArgumentTypeError("the name is empty")
    return text


def _bins(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _MAX_BINS):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {_MAX_BINS}")
    return int(text)


def _tolerance(text: str) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a finite number that is 0 or more")


def _dtype(text: str) -> tuple[str, DType]:
    glob, _, name = text.rpartition("=")
    try:
        if is_float(dtype := as_dtype(name)) or glob:
            return glob, dtype
    except Error:
        pass
    raise argparse.ArgumentTypeError(
        f"{name!r} is not a {'' if glob else 'floating '}type, such as float32, float16, bfloat16 "
        "or float8_e4m3fn"
    )


def _layout(text: str) -> tuple[str, str]:
    glob, _, tag = text.rpartition("=")
    if not (glob and tag):
        raise argparse.ArgumentTypeError(f'{text!r} is not GLOB=TAG, such as "*conv*.weight=nhwc"')
    return glob, tag
