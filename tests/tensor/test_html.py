"""A store and a tensor in a notebook."""

from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest

import mmstore as mm
from mmstore.buffers.base import View
from mmstore.buffers.lazy import LazyBuffer
from mmstore.tensor.html import store_html, tensor_html
from tests.bits import DTYPES, noise

OURS = {"div", "table", "caption", "thead", "tbody", "tr", "th", "td", "code"}
MARKUP = '<script>alert("x")</script>&amp;</table>'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.rows = set(), []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        if tag in ("tr", "caption"):
            self.rows.append([])

    def handle_data(self, data):
        self.rows[-1].append(data)


def store_page(store):
    return Page(store_html(store._contents(), store.snapshots))


def test_a_store_lists_its_tensors_ties_attributes_and_snapshots(path):
    weight = np.ones((2, 500), "float32")
    mm.save({"a": weight, "b": weight, "t": np.ones((3, 2), "int8").T}, path, attrs={"lr": 0.1})
    with mm.open(path, "r+") as store:
        store.snapshot("best")
        rows = store_page(store).rows
    assert rows[0][0].endswith("3 tensors, 4.0 kB")
    assert ["b", "(2, 500)", "float32", "C", "4.0 kB", "a"] in rows
    assert ["t", "(2, 3)", "int8", "ba", "6 B"] in rows
    assert ["lr", "0.1"] in rows and ["best"] in rows


def test_whatever_a_file_says_stays_text(tmp_path):
    with mm.open(tmp_path / "<b>.mms", "w") as store:
        store[MARKUP] = store["\u202e\x1b\n"] = np.ones(2)
        store.attrs[MARKUP] = store[MARKUP].attrs[MARKUP] = MARKUP + "\ud800"
        store.snapshot(MARKUP)
        pages = store_page(store), Page(tensor_html(store[MARKUP]))
    for page in pages:
        assert page.tags <= OURS
        assert [MARKUP, repr(MARKUP + "\ud800")] in page.rows
    assert [MARKUP] in pages[0].rows and pages[0].rows[3][0] == r"\u202e\x1b\n"


def test_many_tensors_and_long_values_make_a_small_table(path):
    mm.save({f"{i}": np.ones(1) for i in range(2000)}, path, attrs={"text": "x" * 100_000})
    with mm.open(path) as store:
        text = store_html(store._contents(), [str(i) for i in range(1000)])
    assert len(text) < 15_000 and "and 1,960 more" in text and "and 960 more" in text


def test_a_huge_tensor_shows_its_corners(tmp_path):
    with open(tmp_path / "x.bin", "wb") as file:  # 100 GB, nearly all of it a hole
        file.seek(10**11 - 1)
        file.write(b"\x07")
    tensor = mm.map_tensor(tmp_path / "x.bin", mm.Desc((10, 10**10), "int8", "aB16b"), "r")
    rows = Page(tensor._repr_html_()).rows
    assert rows[-1] == ["9", *"0000", "...", *"0007"] and len(rows) < 20


@pytest.mark.parametrize("layout", ["C", "cba", "aBc4b"])
def test_values_are_logical(layout):
    tensor = mm.zeros(mm.Desc((2, 3, 2), "int16", layout))
    tensor[...] = np.arange(12).reshape(2, 3, 2)
    assert Page(tensor_html(tensor)).rows[-2:] == [["1", "2", "3"], ["2", "4", "5"]]
    assert Page(tensor_html(tensor[1, 1:])).rows[-1] == ["1", "10", "11"]
    assert Page(tensor_html(tensor[1, 2, 1, ...])).rows[-1] == ["11"]
    assert "Values" not in tensor_html(tensor[:0])


@pytest.mark.parametrize("dtype", [*DTYPES, ">f4"])
def test_every_dtype_shows(dtype):
    tensor = mm.zeros(mm.Desc(2, dtype))
    tensor[...] = noise(2, dtype)
    with np.errstate(invalid="ignore"):
        expected = np.asarray(tensor).astype(complex)
    shown = [complex({"True": 1, "False": 0}.get(t, t)) for t in Page(tensor_html(tensor)).rows[-1]]
    np.testing.assert_allclose(shown, expected, rtol=1e-5)


def test_a_tensor_on_a_gpu_shows_no_values():
    tensor = SimpleNamespace(desc=mm.Desc(3), shape=(3,), device="cuda:0", role=None, attrs={})
    assert Page(tensor_html(tensor)).rows[-1] == ["(3,)", "float32", "C", "12 B", "cuda:0"]


def test_a_large_compressed_tensor_is_not_decoded():
    memory = LazyBuffer("a", 1 << 30, "r", lambda out, offset: pytest.fail("it was decoded"))
    assert "Values" not in tensor_html(mm.Tensor(View(mm.Desc(1 << 30, "int8"), memory)))
