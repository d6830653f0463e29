"""The one batcher of byte ranges."""

from hypothesis import given
from hypothesis import strategies as st

from mmstore.layout.ranges import coalesce, cut

ROWS = st.lists(st.tuples(st.integers(-3, 5), st.integers(0, 12), st.integers(0, 1)), max_size=30)


@given(ROWS, st.integers(1, 30), st.integers(0, 3), st.sampled_from([1, 4]))
def test_batches_cover_the_rows_and_keep_every_bound(rows, limit, gap, align):
    starts, stops, keys = [], [100], [key for *_, key in rows]
    for width, size, _ in rows:
        starts.append(stops[-1] + width)
        stops.append(starts[-1] + size)
    del stops[0]

    def joins(row):
        return keys[row] == keys[row - 1] and 0 <= starts[row] - stops[row - 1] <= gap

    sizes = [size for _, size, _ in rows]
    found = coalesce(starts, sizes, limit, gap=gap, keys=keys, align=align)
    batches = [range(len(rows))[batch] for batch in found]
    assert [row for batch in batches for row in batch] == list(range(len(rows)))
    for first, *rest in batches:
        assert all(joins(row) and stops[row] - starts[first] <= limit for row in rest)
        if (after := first + len(rest) + 1) < len(rows) and joins(after):
            is_early = align > 1 and starts[after] % align == 0
            assert is_early or stops[after] - starts[first] > limit


@given(st.lists(st.integers(0, 20)), st.integers(1, 8))
def test_pieces_are_those_of_a_loop(sizes, step):
    pieces = [(k, at, min(step, n - at)) for k, n in enumerate(sizes) for at in range(0, n, step)]
    assert list(zip(*cut(sizes, step), strict=True)) == pieces
