"""oneDNN's format tags, such as `nhwc` and `OIhw4i16o4i`, parsed by grammar."""

import functools
import math
import re
import string
from typing import NamedTuple, TypeAlias

from mmstore.errors import LayoutError

Blocks: TypeAlias = tuple[tuple[int, int], ...]

MAX_TAG_RANK = 12  # oneDNN's own limit

# Each family spells the logical axes in order. A tag's set of letters picks its family.
_DOMAINS = "x nc ncw nchw ncdhw oi oiw oihw oidhw goiw goihw goidhw tn tnc ldnc ldio ldgo ldigo"
_PLAIN = [string.ascii_lowercase[:n] for n in range(1, MAX_TAG_RANK + 1)]
_FAMILIES = {frozenset(letters): letters for letters in [*_DOMAINS.split(), *_PLAIN]}

# These names do not spell the layout that oneDNN gives them.
_IRREGULAR = {
    "OhwI24o": "Ohwi24o",
    "OhwI32o": "Ohwi32o",
    "gOhwI24o": "gOhwi24o",
    "gOhwI32o": "gOhwi32o",
    "gIOhw2i8o16i2o": "gOIhw2i8o16i2o",
    "gIOdhw2i8o16i2o": "gOIdhw2i8o16i2o",
}

_BLOCK = re.compile(r"([1-9][0-9]{0,8})([a-z])")
_TAG = re.compile(rf"([a-zA-Z]+)((?:{_BLOCK.pattern})*)")


class Tag(NamedTuple):
    """The axes, slowest first, and then the `(axis, size)` blocks inside them, slowest first."""

    order: tuple[int, ...]
    blocks: Blocks


@functools.lru_cache(1024)
def parse_tag(text: str) -> Tag:
    """Return the layout that `text` names, or raise `LayoutError`.

    >>> parse_tag("nChw16c")
    Tag(order=(0, 1, 2, 3), blocks=((1, 16),))
    """

    def refuse(cause: str) -> LayoutError:
        return LayoutError(f"{text!r} is not a layout tag: {cause}")

    if text == "F":
        raise refuse(
            "for column-major, write the axes in reverse: 'ba' for a matrix, 'cba' for three axes, "
            "and so on"
        )
    match = _TAG.fullmatch(_IRREGULAR.get(text, text))
    if not match:
        raise refuse("write one letter per axis and then any blocks, as in 'nhwc' or 'nChw16c'")
    outer, blocks = match[1], _BLOCK.findall(match[2])
    family = _FAMILIES.get(frozenset(outer.lower()))
    if family is None or len(family) != len(outer):
        raise refuse(
            f"{outer!r} must use each letter of one family once. The families are "
            f"a, ab, abc and so on up to l, and {', '.join(_DOMAINS.split())}"
        )
    if {letter for _, letter in blocks} != {c.lower() for c in outer if c.isupper()}:
        raise refuse("an axis is upper case exactly when a block names it, as in 'nChw16c'")
    return Tag(
        tuple(family.index(letter) for letter in outer.lower()),
        tuple((family.index(letter), int(size)) for size, letter in blocks),
    )


def family_of(layout: object) -> str | None:
    """Return the logical axes of a tag, unless it is generic or `layout` is no tag.

    >>> family_of("Goihw8g"), family_of("aBcd8b"), family_of((3, 1))
    ('goihw', None, None)
    """
    match = _TAG.fullmatch(layout) if isinstance(layout, str) else None
    family = _FAMILIES.get(frozenset(match[1].lower())) if match else None
    return None if family in _PLAIN else family


def is_grouped_tag(layout: object) -> bool:
    """Return whether `layout` is a tag of grouped weights."""
    return family_of(layout) in ("goiw", "goihw", "goidhw")


def spell_tag(tag: Tag) -> str:
    """Return the name of `tag` in the letters a, b, c and so on.

    >>> spell_tag(parse_tag("OIhw16i16o"))
    'ABcd16b16a'
    """
    letters, blocked = string.ascii_lowercase, {axis for axis, _ in tag.blocks}
    outer = (letters[axis].upper() if axis in blocked else letters[axis] for axis in tag.order)
    return "".join(outer) + "".join(f"{size}{letters[axis]}" for axis, size in tag.blocks)


def block_size(blocks: Blocks, axis: int) -> int:
    """Return how many indices of `axis` lie in one whole block, which is 1 if it has none.

    >>> block_size(parse_tag("OIhw4i16o4i").blocks, 1)
    16
    """
    return math.prod([size for owner, size in blocks if owner == axis]) if blocks else 1
