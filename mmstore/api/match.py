"""`match`: what `load(into=)` would find, without loading."""

from contextlib import ExitStack, nullcontext
from typing import Any

from mmstore.api.load import raw_template
from mmstore.api.location import FileToLoad, reading
from mmstore.api.store import Store
from mmstore.contents.names import Globs, Names, Rename
from mmstore.contents.select import narrow
from mmstore.errors import UnsupportedError
from mmstore.files.stream import is_stream
from mmstore.formats.metadata import without_ties
from mmstore.formats.registry import LoadFormat
from mmstore.state.report import Match
from mmstore.state.restore import request
from mmstore.system.file import closing_on_error


@closing_on_error
def match(
    file: FileToLoad,
    target: Any,
    *,
    format: LoadFormat | None = None,
    at: str | None = None,
    root: str | None = None,
    rename: Rename | None = None,
    exclude: Globs | None = None,
    select: Globs | None = None,
) -> Match:
    """Compare the names and shapes in `file` with those of `target`, and change nothing.

    No tensor is read unless a load hook needs its values, so damage and values that a cast would
    change are found only by a load.

    Args:
        file: Anything that `load` reads. A stream that can seek is left where it was.
        target: Anything that `load` takes as `into`. It may be on the meta device.
        format, at, root, rename, exclude, select: As for `load`.

    Returns:
        A `Match`, with the `missing`, `unexpected` and `mismatched` names. It is true if there
        are none, and prints as a load's error would.

    Raises:
        MismatchError: An option matches nothing, or gives two names one place.

    >>> import io, mmstore, numpy as np
    >>> mmstore.save({"net": {"w": np.ones(2)}}, file := io.BytesIO()), file.seek(0)
    (None, 0)
    >>> found = match(file, {"w": np.zeros(2)})
    >>> found.missing, found.unexpected
    (['w'], ['net/w'])
    >>> print(found.remedy)
    No name matches. mmstore.load takes it with root='net'
    """
    if target is None:
        raise UnsupportedError("match needs a target; `open` lists the names in a file")
    names = Names.of(root, rename, exclude)
    select = select if isinstance(select, str | None) else list(select)
    target, raw = raw_template(target, format)
    with ExitStack() as stack:
        stream: Any = file
        if is_stream(stream) and getattr(stream, "seekable", bool)():
            stack.callback(stream.seek, stream.tell())
        with nullcontext() if isinstance(file, Store) else without_ties():
            contents = stack.enter_context(reading(file, at, format=format, raw=raw))
        if not isinstance(target, Store):
            return request(contents, target, names=names, select=select).match()
        contents = names.apply(contents)  # a store takes whatever there is
        return Match(
            (contents if select is None else narrow(contents, select)).name, [], [], [], {}, ""
        )
