"""Taking the tensors of one file to another a slab at a time, without mapping or keeping them."""

from collections.abc import Mapping

from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import DType, native_order
from mmstore.memory.contents import Item
from mmstore.memory.decoded import Decoded
from mmstore.memory.ties import Bundle, bundles


def file_bundles(
    items: Mapping[str, Item],
    dtypes: Mapping[str, DType] | None = None,
    layouts: Mapping[str, Desc] | None = None,
) -> list[Bundle]:
    """Return the `bundles` of `items`, without decoding any to learn its address."""
    views = {name: item.view for name, item in items.items()}
    dtypes = dtypes or {name: native_order(view.desc.dtype) for name, view in views.items()}
    lazy = {name: view for name, view in views.items() if isinstance(view.memory, Decoded)}
    rest = {name: view for name, view in views.items() if name not in lazy}
    found = bundles(rest, dtypes, layouts or {})
    if lazy:
        order = {name: index for index, name in enumerate(views)}
        found += bundles(lazy, dtypes, layouts or {}, from_file=True)
        found.sort(key=lambda bundle: order[bundle.members[0].name])
    return found
