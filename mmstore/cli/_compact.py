"""`mmstore compact`: giving back the free space of a native file."""

import os
from argparse import Namespace

from mmstore.api import store
from mmstore.api.location import PathLocation, resolve
from mmstore.cli._sources import STANDARD, opened, unsealed
from mmstore.cli._terminal import Screen, Span, print_json, progress_bar
from mmstore.contents.summary import size_text
from mmstore.errors import UnsupportedError, listing, warn
from mmstore.formats.coded import CodedSource


def run(args: Namespace) -> int:
    """Rewrite a native file without its free space."""
    if args.file == STANDARD or not isinstance(resolve(args.file), PathLocation):
        raise UnsupportedError(
            "compact works in place, so it needs a regular file's path, and not a pipe or a URL"
        )
    with progress_bar():
        sealed = _unsealed_in(args.file)
        with store.open(args.file, "r+") as opened_store:
            before = os.path.getsize(args.file)
            opened_store.compact()
            after = os.path.getsize(args.file)
    if sealed:
        warn(
            f"{args.file}: {listing(sealed)} had been left unsealed by a writer, "
            "and is now sealed with the values that it had"
        )
    if args.json:
        print_json({"file": args.file, "bytes_before": before, "bytes_after": after})
    else:
        freed = f"{size_text(before - after)} freed" if after < before else "nothing to free"
        Screen().line(
            Span(args.file, "bold"), f": {size_text(before)} -> {size_text(after)}, {freed}"
        )
    return 0


def _unsealed_in(file: str) -> list[str]:
    """Refuse a file that cannot be compacted, and keep nothing open, which Windows would mind."""
    with opened(file, None) as source:
        if source.format != "native":
            raise UnsupportedError(
                f"{file} is in the {source.format} format, which has no free space; "
                "only native files are compacted"
            )
        if isinstance(source.source, CodedSource):
            raise UnsupportedError(
                f"{file} is compressed or a delta, and so has no free space; "
                "`mmstore convert` expands it"
            )
        return unsealed(source.contents.items)
