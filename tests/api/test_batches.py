import copy
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mmstore as mm
from tests.kernels import oracle
from tests.layout.strategies import descs, shapes, tags

IMAGES = np.random.default_rng(0).integers(0, 256, (50, 3, 28, 28), np.uint8)
LABELS = np.arange(50, dtype=np.uint8)


@given(st.data(), shapes(min_rank=1), st.integers(1, 10), st.sampled_from([None, "f4", "i8"]))
def test_batches_of_any_layout_along_any_axis(data, shape, size, dtype):
    source = mm.zeros(data.draw(descs(shape, "uint8")))
    source.buffer[:] = oracle.noise(source.desc.nbytes)
    values = oracle.read(source.buffer, source.desc).astype(dtype or "uint8")
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    layout, seed = data.draw(st.none() | tags(len(shape))), data.draw(st.none() | st.integers(0, 9))
    order = np.arange(shape[axis])
    if seed is not None:
        order = np.random.default_rng(seed).permutation(order)
    options = {"shuffle": seed is not None, "seed": seed, "layout": layout, "dtype": dtype}
    found = mm.batches(source, size=size, axis=axis, **options)
    for start, batch in zip(range(0, shape[axis], size), found, strict=True):
        expected = values.take(order[start : start + size], axis)
        assert layout is None or batch.desc == mm.Desc(expected.shape, expected.dtype, layout)
        assert np.array_equal(batch.buffer, oracle.write(expected, batch.desc))


def test_a_single_dtype_or_layout_applies_to_the_first_tensor_only():
    x, y = next(mm.batches(IMAGES, LABELS, size=8, dtype="float32", layout="nhwc"))
    assert (x.desc, y.desc) == (mm.Desc((8, 3, 28, 28), "float32", "nhwc"), mm.Desc(8, "uint8"))


def test_tuples_give_each_tensor_its_own_dtype_and_layout():
    forms = {"dtype": (None, "int64", "float16"), "layout": ("nChw16c", None, "C")}
    batch = next(
        mm.batches(IMAGES, torch.from_numpy(LABELS), IMAGES.transpose(0, 3, 1, 2), size=8, **forms)
    )
    assert [tensor.desc for tensor in batch] == [
        mm.Desc((8, 3, 28, 28), "uint8", "nChw16c"),
        mm.Desc(8, "int64"),
        mm.Desc((8, 28, 3, 28), "float16"),
    ]
    np.testing.assert_array_equal(batch[2], IMAGES[:8].transpose(0, 3, 1, 2))


def test_a_tuple_of_integers_is_strides():
    for x, y in mm.batches(IMAGES[:, 0, 0], LABELS, size=8, layout=(1, 8)):
        assert x.desc.strides == (1, 8)
        np.testing.assert_array_equal(x, IMAGES[y.numpy(), 0, 0])


def test_shuffling_keeps_tensors_together_and_visits_each_row_once():
    held = list(mm.batches(IMAGES, LABELS, size=16, shuffle=True, dtype="float32"))
    assert [len(y) for _, y in held] == [16, 16, 16, 2]
    images, labels = (np.concatenate(column) for column in zip(*held, strict=True))
    assert sorted(labels) == list(LABELS) != list(labels)
    np.testing.assert_array_equal(images, IMAGES[labels])


def test_a_seed_repeats_an_order_and_a_generator_goes_on_to_the_next():
    def order(seed):
        return next(mm.batches(LABELS, size=50, shuffle=True, seed=seed)).numpy().tolist()

    generator = np.random.default_rng(1)
    assert order(1) == order(1) == order(generator) != order(generator)
    assert order(None) != order(None)


@pytest.mark.parametrize(("shuffle", "seed"), [(np.arange(50), None), (True, -1), (True, "a")])
def test_an_order_that_numpy_refuses_names_the_arguments(shuffle, seed):
    with pytest.raises((TypeError, ValueError), match="`shuffle` takes"):
        mm.batches(IMAGES, size=5, shuffle=shuffle, seed=seed)


def test_a_batch_owns_its_memory():
    source = LABELS.copy()
    first, second = mm.batches(source, size=25)
    first[...] = 0
    source[25:] = 0
    assert source[:25].tolist() + second.numpy().tolist() == list(LABELS)


def test_a_source_is_read_as_each_batch_is_asked_for():
    source = np.zeros((6, 100), np.uint8)
    for step, batch in enumerate(mm.batches(source, size=2, shuffle=True, dtype="float32")):
        assert (batch.numpy() == step).all()
        source += 1


def test_a_tensor_that_its_store_moves_during_a_pass_is_followed(tmp_path):
    with mm.open(tmp_path / "data.mms", "w") as store:
        store["images"], store["labels"] = IMAGES, LABELS
        found = mm.batches(store["images"], size=25)
        np.testing.assert_array_equal(next(found), IMAGES[:25])
        store.compact()
        store["images"][25:] = 7
        assert (next(found).numpy() == 7).all()


def test_big_endian_sources_give_batches_that_torch_can_take():
    assert next(mm.batches(LABELS.astype(">i4"), size=3)).torch().tolist() == [0, 1, 2]


def test_large_batches_are_shared_among_threads(monkeypatch):
    monkeypatch.setenv("MMSTORE_THREADS", "3")
    pixels = np.random.default_rng(0).integers(0, 256, (20, 224, 224, 3), np.uint8)
    images = pixels.transpose(0, 3, 1, 2)
    for x, y in mm.batches(images, LABELS[:20], size=12, shuffle=True, layout="C", dtype="float32"):
        np.testing.assert_array_equal(x.numpy(), images[y.numpy()])


@pytest.mark.parametrize(
    ("tensors", "options", "error", "message"),
    [
        ((), {}, mm.UnsupportedError, "at least one"),
        (([1, 2],), {}, mm.UnsupportedError, "got a list"),
        ((IMAGES,), {"size": 0}, mm.UnsupportedError, "at least 1"),
        ((IMAGES,), {"size": 2.0}, mm.UnsupportedError, "integer"),
        ((IMAGES, LABELS[1:]), {}, mm.MismatchError, r"\[50, 49\]"),
        ((IMAGES, LABELS), {"axis": 1}, mm.LayoutError, "no axis 1"),
        ((np.array(1),), {}, mm.LayoutError, "no axis 0"),
        ((IMAGES,), {"layout": "nwc"}, mm.LayoutError, "3 axes"),
        ((IMAGES[:0],), {"layout": "nwc"}, mm.LayoutError, "3 axes"),
        ((LABELS,), {"layout": (0,)}, mm.LayoutError, "share an address"),
        ((IMAGES, LABELS), {"dtype": ("float32",)}, mm.MismatchError, "1 entries for 2"),
        ((LABELS * 1j,), {"dtype": "float32"}, mm.UnsupportedError, "imaginary"),
        ((IMAGES,), {"device": "cuda"}, mm.DeviceError, "cuda"),
        ((IMAGES,), {"shuffle": True, "seed": -1}, ValueError, "negative"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(tensors, options, error, message):
    with pytest.raises(error, match=message):
        mm.batches(*tensors, **{"size": 4, **options})


def test_a_tuple_of_numpy_types_is_not_taken_for_strides():
    x = np.ones((2, 2), "uint8")
    batch = next(iter(mm.batches(x, x, size=2, dtype=(np.int32, np.float32))))
    assert [tensor.dtype for tensor in batch] == [np.int32, np.float32]


@pytest.mark.parametrize(
    "keep",
    [
        lambda batch: batch,
        lambda batch: batch[1:],
        lambda batch: batch.numpy()[::2],
        lambda batch: batch.buffer,
        lambda batch: memoryview(batch.numpy()),
        lambda batch: batch.torch()[0],
        torch.from_dlpack,
        np.from_dlpack,
        copy.copy,
    ],
    ids=["tensor", "view", "numpy", "buffer", "memoryview", "torch", "dlpack", "np-dlpack", "copy"],
)
def test_memory_is_not_used_again_while_anything_holds_it(keep):
    held = []
    for step, batch in enumerate(mm.batches(IMAGES, size=5, dtype="float32")):
        if step % 3 == 0:
            held.append((part := keep(batch), np.asarray(part).copy()))
    assert all(np.array_equal(np.asarray(part), values) for part, values in held)


def test_a_pass_over_a_batch_keeps_it():
    passes = [mm.batches(batch, size=5) for batch in mm.batches(IMAGES, size=5)]
    assert np.array_equal(np.concatenate([next(each) for each in passes]), IMAGES)


def test_a_batch_in_used_memory_has_attributes_of_its_own():
    for batch in mm.batches(IMAGES, size=5):
        assert not batch.attrs
        batch.attrs["seen"] = True


def test_memory_that_nothing_holds_is_used_again():
    found = mm.batches(IMAGES, size=5, dtype="float32")
    tracemalloc.start()
    nbytes = next(found).desc.nbytes + next(found).desc.nbytes
    tracemalloc.clear_traces()
    firsts = [batch[0, 0, 0, 0] for batch in found]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert firsts == IMAGES[10::5, 0, 0, 0].tolist() and peak < nbytes // 4


@pytest.mark.parametrize("layout", ["aBcd16b", "Abcd16a", (5000, 1000, 30, 1)])
def test_what_was_written_to_padding_or_gaps_does_not_reach_a_later_batch(layout):
    for start, batch in zip(
        range(0, 50, 5), mm.batches(IMAGES, size=5, layout=layout), strict=True
    ):
        assert np.array_equal(batch.buffer, mm.repack(IMAGES[start : start + 5], layout).buffer)
        batch.buffer[:] = 0xFF
        del batch


MEAN, SCALE = np.float32([[[124]], [[116]], [[103.5]]]), 1 / np.float32([[[58]], [[57]], [[59]]])


@pytest.mark.parametrize(
    ("stored", "layout", "dtype"),
    [("nhwc", "nchw", "f4"), ("nchw", None, "f4"), ("nhwc", None, "f4"), ("nchw", None, "f8")],
)
def test_images_are_normalized_by_channel_and_labels_are_not(stored, layout, dtype):
    options = {"layout": layout, "dtype": dtype, "scale": torch.tensor(SCALE), "zero_point": MEAN}
    steps = list(mm.batches(mm.repack(IMAGES, stored), LABELS, size=16, shuffle=True, **options))
    images, labels = (np.concatenate(parts) for parts in zip(*steps, strict=True))
    assert sorted(labels) == list(LABELS)
    assert np.array_equal(images, (IMAGES[labels].astype(dtype) - MEAN) * SCALE)


@pytest.mark.parametrize("scale", [1 / 255, np.linspace(1, 2, 3 * 28 * 28, dtype="f4")])
def test_each_tensor_takes_its_own_scale(scale):
    rows = IMAGES.reshape(50, -1)
    ((x, y),) = mm.batches(rows, LABELS, size=50, dtype=("f4", "f4"), scale=(scale, 2))
    assert np.array_equal(x, rows * np.float32(scale)) and np.array_equal(y, 2 * LABELS)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"scale": 1 / 255}, "needs a `dtype`"),
        ({"dtype": "f4", "scale": (0.2, 0.3, 0.4)}, "3 entries for 1 tensors.* or an array"),
        ({"dtype": "f4", "scale": np.float32([2, 3, 4])}, r"reshape it to \(1, 3, 1, 1\)"),
        ({"dtype": "f4", "zero_point": np.ones((50, 1, 1, 1))}, "the same for every sample"),
        ({"dtype": "f4", "scale": np.ones((28, 1)), "axis": -1}, "all the axes"),
    ],
)
def test_a_scale_that_could_mean_something_else_is_refused(options, words):
    with pytest.raises(mm.Error, match=words):
        mm.batches(IMAGES, size=10, **options)
