"""What a pickle cannot give is listed, and fails only when it is asked for."""

import collections
import contextlib
import datetime
import enum
import functools
import io
import pickle
import random
import zipfile

import numpy as np
import pytest

import mmstore as mm
from mmstore.api.location import reading
from mmstore.cli._names import leaves, unreadable
from mmstore.contents.summary import plain
from mmstore.formats.open import open_path

torch = pytest.importorskip("torch")
nn = torch.nn

from tests.state.test_configs import config  # noqa: E402
from tests.state.test_exact_values import VALUES  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


class Odd:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class OddDict(dict):
    pass


class OddList(list):
    pass


class OddTensor(torch.Tensor):
    pass


class OddEnum(enum.Enum):
    ONE = 1


class Reduced:
    def __reduce__(self):
        return odd_function, (torch.ones(1),)


def odd_function(_=None):
    raise AssertionError("a file has run code")


def cyclic():
    child = Odd(w=torch.ones(1))
    child.parent = Odd(children=[child, child])
    return child


def chain():
    return functools.reduce(lambda link, _: Odd(next=link), range(70), None)


def diamonds():
    return functools.reduce(lambda link, _: Odd(a=link, b=link), range(40), torch.ones(1))


def with_metadata():
    (table := collections.OrderedDict())._metadata = {"": Odd()}
    return table


def optimizer():
    (weight := nn.Parameter(torch.ones(1))).grad = torch.ones(1)
    (made := torch.optim.Adam([weight])).step()
    return made


ODD = {
    "object": (Odd, "Odd"),
    "class": (lambda: Odd, "Odd"),
    "call": (Reduced, "odd_function"),
    "dict": (lambda: OddDict(a=torch.ones(1)), "OddDict"),
    "list": (lambda: OddList([1]), "OddList"),
    "tensor": (lambda: torch.ones(1).as_subclass(OddTensor), "OddTensor"),
    "enum": (lambda: OddEnum.ONE, "OddEnum"),
    "keys": (lambda: {Odd(): 1, Odd(): torch.ones(1), (1, Odd): 2}, "Odd"),
    "members": (lambda: {Odd(), Odd()}, "Odd"),
    "shared": (lambda: [Odd(w=torch.ones(1))] * 2, "Odd"),
    "factory": (lambda: collections.defaultdict(odd_function), "odd_function"),
    "argument": (lambda: functools.partial(max, Odd()), "Odd"),
    "date class": (lambda: datetime.date, "datetime.date"),
    "period": (lambda: pytest.importorskip("pandas").Period("2020"), "Period"),
    "cycle": (cyclic, "Odd"),
    "chain": (chain, "Odd"),
    "diamonds": (diamonds, "Odd"),
    "metadata": (with_metadata, "Odd"),
    "model": (lambda: nn.Sequential(nn.Linear(1, 1)), "Sequential"),
    "optimizer": (optimizer, "Adam"),
    "meta": (lambda: torch.ones(1, device="meta"), "meta"),
}
FORMS = [(True, 2), (True, 5), (False, 2), (True, 1)]


@pytest.mark.parametrize(("zipped", "protocol"), FORMS)
@pytest.mark.parametrize("case", ODD)
def test_it_blocks_only_what_asks_for_it(tmp_path, case, zipped, protocol):
    make, name = ODD[case]
    state, path = {"odd": make(), "model": {"w": torch.ones(2)}}, tmp_path / "a.pt"
    torch.save(state, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert mm.load(path, select="model")["model"]["w"].tolist() == [1, 1]
    assert list(mm.load(path, exclude="odd")) == ["model"]
    with mm.open(path) as store:
        report = store.verify()
        assert not report.damaged and name in str(report.unreadable)
    with contextlib.closing(open_path(str(path), "r", None)) as source:
        assert name in repr(plain(source.contents().structure))
    target = {"model": {"w": torch.zeros(2)}}
    for ask in (
        lambda: mm.load(path),
        lambda: mm.load(path, select="odd"),
        lambda: mm.transfer(path, tmp_path / "b.mms"),
        lambda: mm.transfer(path, tmp_path / "b.safetensors"),
        lambda: mm.load(path, into={**target, "odd": None}, strict=False),
    ):
        with pytest.raises(mm.UnsupportedError, match=rf"a\.pt: 'odd.*{name}.*`select`"):
            ask()
    with pytest.raises(mm.MismatchError, match="odd"):
        mm.load(path, into=target)
    assert not target["model"]["w"].any() and list(tmp_path.iterdir()) == [path]
    with pytest.warns(RuntimeWarning, match="odd"):
        assert mm.load(path, into=target, strict=False)["model"]["w"].all()


def test_the_tensors_of_a_whole_model_have_the_names_of_its_state_dict(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.BatchNorm1d(2)))
    torch.save(model, path := tmp_path / "a.pt")
    with mm.open(path) as store:
        found = {name: tensor.torch() for name, tensor in store.items()}
        torch.testing.assert_close(found, dict(model.state_dict()))
    torch.save({"model": model}, other := tmp_path / "b.pt")
    with mm.open(other) as store, pytest.raises(KeyError, match=r"'model' is a whole.*Sequential"):
        store["model"]
    with pytest.raises(mm.UnsupportedError, match="is a whole pickled module"):
        mm.load(path, into=model)


def test_a_copy_of_the_items_of_a_store_does_not_pass_over_one(tmp_path):
    torch.save({"w": torch.ones(2), "args": Odd(), "log": [1, Odd]}, path := tmp_path / "a.pt")
    with mm.open(path) as store, mm.open(tmp_path / "b.mms", "w") as other:
        assert list(store) == ["w", "args", "log/1"] and len(store) == 3 and "args" in store
        assert "Odd" in repr(store["args"]) and "log/1" in store._repr_html_()
        for ask in (
            lambda: store["args"].numpy(),
            lambda: store["args"].torch(),
            lambda: other.update(store),
            lambda: mm.save(dict(store), tmp_path / "c.mms"),
            lambda: mm.save({"nested": store}, tmp_path / "c.mms"),
        ):
            with pytest.raises(mm.UnsupportedError, match=r"a\.pt: 'args' needs.*Odd"):
                ask()
        assert not other and store["w"].tolist() == [1, 1]


def test_a_state_dict_is_not_loaded_without_one(tmp_path):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer(), 1)
    torch.save({**scheduler.state_dict(), "gamma": Odd()}, path := tmp_path / "a.pt")
    with pytest.raises(mm.UnsupportedError, match="'gamma' needs"):
        mm.load(path, into=scheduler, strict=False)


@pytest.mark.parametrize("protocol", [2, 5])
def test_damaged_values_are_read_or_refused(protocol):
    choose, arrays = random.Random(protocol), [np.array(["a"]), *VALUES["arrays"][1:]]
    for value in ({**VALUES, "arrays": arrays}, config().net):
        data = pickle.dumps(value, protocol)
        for _ in range(100):
            changed = bytearray(data)
            changed[choose.randrange(len(data))] = choose.randrange(256)
            with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
                archive.writestr("a/data.pkl", changed)
            with contextlib.suppress(mm.Error):
                mm.load(io.BytesIO(stream.getvalue()))


def test_the_command_line_names_the_entry_that_exclude_takes(tmp_path):
    torch.save({"whole": nn.Linear(1, 1)}, path := tmp_path / "a.pt")
    with reading(path) as contents:
        (cause,) = unreadable(leaves(contents), "a.pt").values()
    assert cause.startswith("a.pt: 'whole' is a whole pickled module")
