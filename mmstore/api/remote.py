"""Files on object storage, named by fsspec URLs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmstore.memory.contents import Contents

_URL = re.compile(r"[a-zA-Z][\w+.-]+(::[\w+.-]+)*://")


def is_url(file: object) -> bool:
    """Return whether `file` is text that starts with a protocol, as `s3://` does."""
    return isinstance(file, str) and _URL.match(file) is not None


@contextmanager
def reading_url(url: str, at: str | None = None) -> Iterator[Contents]:
    """Give the contents of the object at `url`, or of its snapshot `at`."""
    import io

    import fsspec

    from mmstore.api.sources import reading

    fs, path = fsspec.url_to_fs(url)
    stream = io.BytesIO(fs.cat_file(path))
    stream.name = url
    with reading(stream, at) as contents:
        yield contents


@contextmanager
def writing_url(url: str) -> Iterator[Any]:
    """Give a binary stream whose bytes replace the object at `url` if the block ends well."""
    import io

    import fsspec

    fs, path = fsspec.url_to_fs(url)
    stream = io.BytesIO()
    yield stream
    fs.pipe_file(path, stream.getvalue())
