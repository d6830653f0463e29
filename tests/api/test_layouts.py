"""`layouts`: which tensors a glob applies to, and grouped weights to and from torch's shapes."""

import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.mkldnn import to_mkldnn

import mmstore as mm
from mmstore.layout.geometry import split_groups
from tests.kernels import oracle
from tests.state.support import assert_same
from tests.streams import Trickle, saved

TAG = "gOIhw8i8o"
DESC = mm.Desc((2, 10, 6, 3, 3), "float32", "aBCde8c8b")  # as oneDNN spells it
GROUPED = {"weight": TAG}


class Subclass(nn.Conv2d):
    """A class whose settings no file records."""


def conv(groups=2, kind=nn.Conv2d, **options):
    return kind(6 * groups, 20, 3, groups=groups, **options)


def layouts_in(path):
    with mm.open(path) as store:
        return {name: tensor.desc.layout for name, tensor in store.items()}


def assert_stored(path, name, weight, desc):
    expected = oracle.write(weight.detach().numpy().reshape(desc.shape), desc)
    with mm.open(path) as store:
        assert store[name].desc == desc
        assert np.array_equal(store[name].buffer, expected)


def test_globs_apply_to_the_tensors_of_their_rank(path):
    net = nn.Sequential(conv(1), nn.Linear(5, 7), nn.Conv1d(2, 3, 2))
    mm.save(net, path, layouts={"*": "OIhw16i16o", "*.weight": "io", "?.w*": (1, 3, 6)})
    found = {name: layout for name, layout in layouts_in(path).items() if layout}
    assert found == {"0.weight": "OIhw16i16o", "1.weight": "io", "2.weight": (1, 3, 6)}
    assert_same(mm.load(path, select="*.weight")["1.weight"].data, net[1].weight.data)


def test_a_glob_applies_a_desc_to_the_tensors_of_its_shape(path):
    state = {"a": np.ones((2, 3), "f4"), "b": np.ones((3, 3), "f4")}
    mm.save(state, path, layouts={"*": mm.Desc((2, 3), layout="aB4b")})
    assert layouts_in(path) == {"a": "aB4b", "b": None}


@pytest.mark.parametrize(
    ("layouts", "error", "message"),
    [
        ({"bias": "oihw"}, mm.LayoutError, "'bias'.* has 4 axes"),
        ({"*": "oihw", "weight": "oi", "b*": "oi"}, mm.LayoutError, r"glob 'b\*'.*fits none"),
        ({"*": "oiw"}, mm.LayoutError, "fits none"),
        ({"*": "oihq"}, mm.LayoutError, "not a layout tag"),
        ({"x*": "oihw"}, mm.MismatchError, "matches no tensor"),
        ({"weight": "aBCde8c8b"}, mm.LayoutError, "has 5 axes"),
        ({"weight": "gOIdhw8i8o"}, mm.LayoutError, "has 6 axes"),
        ({"weight": mm.Desc((4, 5, 6, 3, 3))}, mm.MismatchError, "4 groups, and the convolution 2"),
        ({"*": mm.Desc((4, 5, 6, 3, 3))}, mm.LayoutError, "fits none"),
        ({"weight": mm.Desc((2, 6, 10, 3, 3))}, mm.MismatchError, "cannot copy shape"),
        ({"weight": mm.Desc(DESC.shape, layout="oidhw")}, mm.MismatchError, "cannot copy shape"),
        ({"weight": mm.Desc(DESC.shape, "int8")}, mm.MismatchError, "cast it with `dtype`"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(layouts, error, message, path):
    with pytest.raises(error, match=message):
        mm.save(conv(), path, layouts=layouts)
    assert not path.exists()


@pytest.mark.parametrize(
    ("make", "tag", "shape"),
    [
        (conv, TAG, DESC.shape),
        (lambda: conv(1), TAG, (1, 20, 6, 3, 3)),
        (lambda: conv(kind=Subclass), TAG, DESC.shape),
        (lambda: conv().to(memory_format=torch.channels_last), "hwigo", DESC.shape),
        (lambda: nn.Conv2d(12, 12, 3, groups=12), "Goihw8g", (12, 1, 1, 3, 3)),
        (lambda: nn.Conv1d(6, 9, 2, groups=3), "gOIw8i8o", (3, 3, 2, 2)),
        (lambda: nn.Conv3d(6, 9, 2, groups=3), "gOIdhw8i8o", (3, 3, 2, 2, 2, 2)),
    ],
)
def test_a_convolution_is_stored_with_its_groups_and_loads_back(make, tag, shape, path):
    layer = make()
    mm.save(layer, path, layouts={"weight": tag})
    assert_stored(path, "weight", layer.weight, mm.Desc(shape, layout=tag))
    assert_same(mm.load(path, into=make()).state_dict(), layer.state_dict())
    assert torch.equal(mm.load(path)["weight"], layer.weight)


def test_a_grouped_glob_takes_the_convolutions_that_have_groups(path, tmp_path):
    layers = conv(1), conv(2), conv(4), nn.Conv3d(2, 2, 1), conv(2, nn.ConvTranspose2d)
    layouts = {"*": TAG, "*.weight": "OIhw8i8o"}
    mm.save({"net": nn.Sequential(*layers)}, path, layouts=layouts)
    mm.save({"net": nn.Sequential(*layers)}, plain := tmp_path / "plain.mms")
    mm.save(mm.open(plain), again := tmp_path / "again.mms", layouts=layouts)
    for file in (path, again):
        found = [layouts_in(file)[f"net/{n}.weight"] for n in range(5)]
        assert found == ["OIhw8i8o", TAG, TAG, None, "OIhw8i8o"]
        assert_stored(file, "net/2.weight", layers[2].weight, mm.Desc((4, 5, 6, 3, 3), layout=TAG))


def test_groups_are_never_guessed(path, tmp_path):
    state = conv().state_dict()
    with pytest.raises(mm.LayoutError, match="number of groups is not known"):
        mm.save(state, path, layouts=GROUPED)
    with pytest.raises(mm.LayoutError, match="Name any other tensor exactly"):
        mm.save(state, path, layouts={"*": DESC})
    for layout in (TAG, mm.Desc((2, 6, 10, 3, 3))):
        with pytest.raises(mm.MismatchError, match="transposed"):
            mm.save(conv(kind=nn.ConvTranspose2d), path, layouts={"weight": layout})
    mm.save(nn.Sequential(conv(), conv(kind=Subclass)), plain := tmp_path / "plain.mms")
    with pytest.raises(mm.LayoutError, match=r"'1\.weight'.*number of groups is not known"):
        mm.save(mm.open(plain), path, layouts={"*": TAG})
    mm.save(state, path, layouts={"weight": DESC})
    assert_stored(path, "weight", state["weight"], DESC)
    assert_same(mm.load(path), state)


@pytest.mark.parametrize(
    "other",
    [conv(4), conv(1), nn.ConvTranspose2d(20, 12, 3, groups=2)],
    ids=["4", "1", "transposed"],
)
def test_a_layer_with_other_groups_is_refused_and_unchanged(other):
    before, data = copy.deepcopy(other.state_dict()), saved(conv(), layouts=GROUPED)
    assert other.weight.shape == (20, 6, 3, 3)
    with pytest.raises(mm.MismatchError, match=r"has 2 groups|transposed"):
        mm.load(io.BytesIO(data), into=other, exclude="bias")
    assert_same(other.state_dict(), before)


def test_five_axes_are_groups_only_if_the_tensor_or_the_layer_says_so():
    weight = np.arange(20 * 6 * 9, dtype="f4").reshape(DESC.shape)
    flat, layer = weight.reshape(20, 6, 3, 3), conv(bias=False)
    assert np.array_equal(mm.transfer(mm.repack(weight, TAG), np.empty_like(flat)), flat)
    mm.transfer({"weight": mm.repack(weight, DESC.layout)}, layer)
    assert np.array_equal(layer.weight.detach(), flat)
    with pytest.raises(mm.MismatchError, match="has shape"):
        mm.transfer(weight, np.empty_like(flat))
    with pytest.raises(mm.MismatchError, match="has shape"):
        mm.transfer(nn.Conv3d(10, 2, (6, 3, 3), bias=False), layer)
    assert mm.load(io.BytesIO(saved({"weight": weight}, layouts=GROUPED)))["weight"].ndim == 5


def test_a_desc_is_split_into_groups_only_between_blocks():
    weight = np.arange(16 * 3 * 2, dtype="f4").reshape(16, 3, 2)
    for layout in (None, "wio", "OIw2o2i2o", (-7, 2, 1)):
        source = mm.Desc(weight.shape, layout=layout)
        for groups in (1, 2, 4):
            split = split_groups(source, groups, 16 // groups)
            expected = oracle.write(weight.reshape(split.shape), split)
            assert len(split.shape) == 4 and np.array_equal(oracle.write(weight, source), expected)
    assert split_groups(mm.Desc(weight.shape, layout="Oiw8o"), 4, 4) is None


def test_a_glob_may_find_all_its_matches_taken(path):
    state = {"conv.weight": np.ones((2, 2, 3, 3), "f4")}
    mm.save(state, path, layouts={"conv*.weight": "nhwc", "*.weight": "io"})
    assert layouts_in(path) == {"conv.weight": "nhwc"}


@pytest.mark.parametrize("other", [nn.ConvTranspose2d(20, 12, 3, groups=2), conv(1)])
def test_a_tied_layer_must_have_the_same_groups(other, path):
    net = nn.Sequential(conv(), other)
    net[1].weight = net[0].weight
    with pytest.raises(mm.MismatchError, match=r"'1\.weight'.* tied"):
        mm.save(net, path, layouts={"*": TAG})
    assert not path.exists()
    mm.save(net, path, layouts={"0.weight": TAG, "1.weight": "oihw"})
    assert torch.equal(mm.load(path, into=copy.deepcopy(net))[1].weight, net[0].weight)


@pytest.mark.parametrize("layout", [TAG, DESC.layout, "decab"])
def test_a_weight_goes_to_a_grouped_desc_and_back(layout, path):
    weight, desc = conv().weight.detach().numpy(), mm.Desc(DESC.shape, layout=layout)
    blocked = mm.repack(weight, "OIhw16i16o")  # a block has outputs of both groups
    scale = np.arange(20, dtype="f4").reshape(20, 1, 1, 1)
    for source in (weight, blocked):
        for made in (mm.repack(source, desc), mm.transfer(source, mm.zeros(desc))):
            assert np.array_equal(made.buffer, oracle.write(weight.reshape(desc.shape), desc))
            back = mm.repack(made, blocked.desc, scale=scale)
            assert np.array_equal(back, weight * scale) and not back.attrs
            assert np.array_equal(mm.repack(made, "hwio"), weight)
    mm.save({"weight": weight}, path, layouts={"weight": desc})
    assert_stored(path, "weight", torch.from_numpy(weight), desc)
    flat = mm.Desc(weight.shape)
    for descs in ((flat, desc), (desc, flat))[: 1 + bool(desc.blocks)]:
        with pytest.raises(mm.LayoutError, match=r"reshape \(20, 6, 3, 3\) to \(2, 10, 6, 3, 3\)"):
            mm.Repack(*descs)


@pytest.mark.parametrize("layout", [TAG, "abcde"])
def test_a_stored_grouped_weight_is_a_target(layout, path):
    mm.save(conv(), path, layouts={"weight": mm.Desc(DESC.shape, layout=layout)})
    with mm.open(path, "a") as store:
        mm.transfer(weight := conv().weight, store["weight"])
    assert torch.equal(mm.load(path)["weight"], weight)


@pytest.mark.parametrize("layout", [None, "abcd", "acdb"])
def test_a_shape_alone_makes_no_groups(layout):
    array, desc = np.zeros((6, 4, 5), "f4"), mm.Desc((2, 3, 4, 5), layout=layout)
    for call in (
        lambda: mm.repack(array, desc),
        lambda: mm.transfer(array, mm.zeros(desc)),
        lambda: saved({"a": array}, layouts={"a": desc}),
    ):
        with pytest.raises(mm.MismatchError, match=r"reshape \(6, 4, 5\) to \(2, 3, 4, 5\)"):
            call()


@pytest.mark.parametrize("tag", [TAG, "goihw"])
@pytest.mark.parametrize("groups", [2, 4])  # of 8 or 4 outputs
def test_a_view_of_a_grouped_weight_loads_as_it_is(groups, tag, path):
    mm.save(layer := nn.Conv2d(8, 16, 3, groups=groups), path, layouts={"weight": tag})
    with mm.open(path, "a") as store:
        whole = store["weight"]
        for view in (whole.swapaxes(0, 1), whole.swapaxes(3, 4), whole[:, ::-1], whole[:1]):
            copies = copy.copy(view), pickle.loads(pickle.dumps(view)), mm.repack(view, "C")
            for each in (view, *copies):
                assert not each.attrs
                assert np.array_equal(mm.load(io.BytesIO(saved(each))), view)
        view.attrs["note"] = 1
        assert whole.attrs["note"] == 1
        for each in (whole[...], copy.copy(whole), pickle.loads(pickle.dumps(whole))):
            assert torch.equal(mm.load(io.BytesIO(saved(each))), layer.weight)


def hooked():
    (layer := conv()).register_load_state_dict_pre_hook(lambda *_: None)
    return layer


@pytest.mark.parametrize(
    "make",
    [
        lambda: conv(device="meta"),
        lambda: conv(dtype=torch.float64),
        lambda: nn.LazyConv2d(20, 3, groups=2),
        lambda: to_mkldnn(conv()),
        lambda: dict(conv().state_dict()),
        lambda: {
            "weight": mm.zeros(mm.Desc((20, 6, 3, 3), layout="OIhw8i8o")),
            "bias": np.zeros(20),
        },
        lambda: {"weight": np.zeros(DESC.shape, "f4"), "bias": np.zeros(20)},
        hooked,
    ],
)
@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
@pytest.mark.parametrize("channel", [io.BytesIO, Trickle])
def test_any_target_takes_grouped_weights(make, channel):
    layer = conv()
    data = saved(layer, layouts={"weight": DESC})
    assert mm.match(io.BytesIO(data), make())
    target = mm.load(channel(data), into=make())
    for name, value in (target if isinstance(target, dict) else target.state_dict()).items():
        values = value.to_dense() if isinstance(value, torch.Tensor) else value
        assert np.array_equal(np.asarray(values).ravel(), layer.state_dict()[name].ravel())


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"verify": False}, {"dtype": "float64"}])
def test_new_objects_have_torchs_shape_and_their_ties(options, path):
    net = nn.Sequential(conv(), conv())
    net[1].weight = net[0].weight
    mm.save(net, path, layouts={"0.weight": TAG})
    assert layouts_in(path)["1.weight"] == TAG
    made = mm.load(path, rebuild=True, **options)
    assert made[0].weight is made[1].weight and torch.equal(made[0].weight, net[0].weight)
    assert_same(mm.load(Trickle(path.read_bytes())), mm.load(io.BytesIO(saved(net))))


def test_a_stored_weight_changes_between_the_two_forms(tmp_path):
    layer, files = conv(), [tmp_path / f"{n}.mms" for n in range(4)]
    mm.save(layer, files[0], layouts={"*": "OIhw16i16o"})  # a block has outputs of both groups
    for n, layout in enumerate([TAG, "hwigo", "OIhw8i8o"]):
        mm.save(mm.open(files[n]), files[n + 1], layouts={"*": layout})
        shape = DESC.shape if "g" in layout else layer.weight.shape
        assert_stored(files[n + 1], "weight", layer.weight, mm.Desc(shape, layout=layout))
    assert not mm.open(files[3])["weight"].attrs
    mm.transfer(files[1], export := tmp_path / "layer.safetensors")
    assert torch.equal(load_file(export)["weight"], layer.weight)
    raw = saved(mm.open(files[0]), format="raw", layouts=GROUPED)
    assert raw[: DESC.nbytes] == mm.open(files[1])["weight"].buffer.tobytes()


def test_damage_is_found_before_the_layer_changes(path):
    mm.save(layer := conv(), path, layouts=GROUPED)
    data = bytearray(path.read_bytes())
    data[data.index(layer.weight[0, 0, 0, 0].detach().numpy().tobytes())] ^= 1
    path.write_bytes(data)
    before = copy.deepcopy((other := conv()).state_dict())
    for into in (other, None):
        for file in (path, Trickle(data)):
            with pytest.raises(mm.CorruptError, match="'weight'"):
                mm.load(file, into=into)
    assert_same(other.state_dict(), before)


def test_a_grouped_delta_loads_into_its_base(path):
    mm.save(old := conv(), path, layouts=GROUPED)
    (new := copy.deepcopy(old)).weight.data[3, 2] += 1
    delta = saved(new, layouts=GROUPED, base=path)
    assert torch.equal(mm.load(io.BytesIO(delta), base=path)["weight"], new.weight)
    with pytest.raises(mm.MismatchError, match="not that base"):
        mm.load(io.BytesIO(delta), into=conv())
    assert_same(mm.load(io.BytesIO(delta), into=old).state_dict(), new.state_dict())


def test_the_base_of_a_delta_may_have_either_form(tmp_path):
    old, forms = conv(), {"grouped": GROUPED, "plain": None, "blocked": {"*": "OIhw16i16o"}}
    (new := copy.deepcopy(old)).weight.data[3, 2] += 1
    for name, layouts in forms.items():
        mm.save(old, tmp_path / name, layouts=layouts, sync=False)
    for name, layouts in forms.items():
        delta = saved(new, layouts=layouts, base=tmp_path / name)
        for base in (old, *[tmp_path / other for other in forms]):
            assert torch.equal(mm.load(io.BytesIO(delta), base=base)["weight"], new.weight)
        with pytest.raises(mm.MismatchError, match=r"not saved against.*other values"):
            mm.load(io.BytesIO(delta), base=conv(), select="weight")


def test_a_network_cannot_be_mapped_onto_grouped_weights(path):
    mm.save(conv(), path, layouts={"weight": "goihw"})
    with pytest.raises(mm.MismatchError, match="axis of groups"):
        mm.map_network(path, conv())


@pytest.mark.parametrize("groups", [1, 2, 20])
def test_a_blocked_mkldnn_tensor_is_a_source(groups, path):
    weight = torch.randn(20, 1 if groups == 20 else 6, 3, 3)
    ones = [1, 1]
    opaque = torch._C._nn.mkldnn_reorder_conv2d_weight(weight.to_mkldnn(), ones, ones, ones, groups)
    desc = mm.Desc(weight.shape, layout="OIhw4i4o")
    expected = oracle.write(weight.numpy(), desc)
    assert np.array_equal(mm.repack(opaque, desc.layout).buffer, expected)
    plan, packed = mm.Repack(mm.Desc(weight.shape), desc), mm.zeros(desc)
    assert np.array_equal(plan(opaque, packed).buffer, expected)
    with pytest.raises(mm.UnsupportedError, match=r"mkldnn.*mmstore\.transfer"):
        plan.reverse()(packed, opaque)
    with mm.open(path, "a") as store:
        store["w"] = opaque
    assert_same(mm.load(path)["w"], opaque)
    assert torch.equal(mm.transfer(2 * weight, opaque).to_dense(), 2 * weight)


def test_a_released_grouped_weight_opens_in_both_shapes():
    file = Path(__file__).parents[1] / "data/grouped-1/conv.mms"
    weight = torch.arange(1080.0).view(20, 6, 3, 3)
    assert torch.equal(mm.load(file)["weight"], weight)
    assert torch.equal(mm.load(file, into=conv(bias=False)).weight, weight)
    with mm.open(file) as store:
        assert store["weight"].desc == DESC
