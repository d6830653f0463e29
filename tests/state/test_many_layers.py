"""Modules of many layers, with one odd part each."""

import io
import warnings

import pytest
import torch
from torch import nn

import mmstore as mm


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.width = nn.Linear(3, 4), nn.BatchNorm1d(4), 4


def network(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(*(Block() for _ in range(10)), nn.LSTM(4, 2))
    model[0].linear.bias.requires_grad_(False)
    for block in model[:10]:
        block.norm(torch.rand(5, 4))
    return model


def saved(value):
    mm.save(value, channel := io.BytesIO())
    return channel.getvalue()


@pytest.mark.parametrize("source", [network, lambda seed: network(seed).state_dict()])
@pytest.mark.parametrize("verify", [True, False])
def test_the_parameters_stay_and_get_the_values(path, source, verify):
    mm.save(source(0), path)
    before = list((target := network(1)).parameters())
    assert mm.load(path, into=target, verify=verify) is target
    assert saved(target) == saved(network(0))
    assert all(old is new for old, new in zip(before, target.parameters(), strict=True))


def tie(model):
    model[1].linear.weight = model[2].linear.weight


def keep_a_queue(model):
    model[3].queue, model[3].position = torch.rand(3), int(torch.randint(100, ()))


def keep_a_queue_of_any_length(model):
    model[3].queue = torch.rand(int(torch.randint(1, 100, ())))


def have_extra_state(model):
    class Counting(Block):
        count = int(torch.randint(100, ()))

        def get_extra_state(self):
            return torch.tensor(self.count)

        def set_extra_state(self, state):
            self.count = int(state)

    model[4] = Counting()


def turn_a_weight(model):
    model[5].linear.weight.data = model[5].linear.weight.T.contiguous().T


def negate_when_loaded(model):
    def negate(_module, state, prefix, *_):
        state[f"{prefix}bias"] = -state[f"{prefix}bias"]

    model[6].linear.register_load_state_dict_pre_hook(negate)


def give_copies(model):
    def copy(_module, state, prefix, _metadata):
        state[f"{prefix}weight"] = state[f"{prefix}weight"].detach().clone()

    model[7].linear.register_state_dict_post_hook(copy)


CHANGES = {
    "nothing": lambda model: None,
    "half precision": nn.Module.half,
    "one layer more": lambda model: model.append(nn.Linear(2, 2)),
    "another shape": lambda model: model[0].add_module("linear", nn.Linear(5, 4)),
    "a lazy layer": lambda model: model.append(nn.LazyLinear(2)),
    "a buffer of None": lambda model: model[0].register_buffer("late", None),
    "an unlisted buffer": lambda model: model[0].register_buffer("x", torch.rand(2), False),
    **{
        change.__name__: change
        for change in (
            *(tie, keep_a_queue, keep_a_queue_of_any_length, have_extra_state),
            *(turn_a_weight, negate_when_loaded, give_copies),
        )
    },
}


def outcome(file, change):
    """Return all that a load does to a new target, with the hooks that it calls."""
    target, calls = network(1), []
    change(target)
    hooks = [
        target.register_state_dict_pre_hook(lambda *_: calls.append("state_dict")),
        target[8].register_load_state_dict_post_hook(lambda *_: calls.append("loaded")),
    ]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            assert mm.load(file, into=target) is target
        except mm.Error as error:
            calls.append((type(error), str(error).partition("\n")[2]))
    for hook in hooks:
        hook.remove()
    return calls, [str(warning.message).partition(":")[2] for warning in caught], values(target)


def values(model):
    state = model.state_dict() | {"queue": getattr(model[3], "queue", torch.zeros(0))}
    return {k: None if nn.parameter.is_lazy(v) else v.tolist() for k, v in state.items()}


@pytest.mark.parametrize("where", ["source", "target", "both"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_load_from_a_path_does_what_one_from_a_channel_does(path, name, where):
    source = network(0)
    if where != "target" and name != "a lazy layer":
        CHANGES[name](source)
    change = CHANGES["nothing" if where == "source" else name]
    mm.save(source, path)
    found = outcome(path, change)
    assert found == outcome(io.BytesIO(path.read_bytes()), change)
    # A load that fails tries its own advice.
    assert found[0].count("state_dict") == 1 + ("takes it with" in str(found[0][-1]))


def test_a_module_on_the_meta_device_gets_memory(path):
    mm.save(network(0), path)
    assert values(mm.load(path, into=network(1).to("meta"))) == values(network(0))


def test_damage_is_named_and_the_module_untouched(path):
    mm.save(source := network(0), path)
    data = bytearray(path.read_bytes())
    data[data.index(source[9].linear.weight.detach().numpy().tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(mm.CorruptError, match=r"'9\.linear\.weight'"):
        mm.load(path, into=(target := network(1)))
    assert values(target) == values(network(1))


def test_a_file_of_an_older_version_is_upgraded(path):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(1))

    def upgrade(state, version):
        return state | {"gain": nn.Parameter(state["gain"].detach() * 10)}

    mm.register(Scaled, name="crowded.Scaled")
    mm.save(network(0).append(Scaled()), path)
    mm.register(Scaled, name="crowded.Scaled", version=2, upgrade=upgrade)
    assert mm.load(path, into=network(1).append(Scaled()))[-1].gain.item() == 10


@pytest.mark.parametrize("takes_a_list", [True, False])
def test_autograd_notices_the_write(path, monkeypatch, takes_a_list):
    def one_at_a_time(tensor, increment=torch.autograd.graph.increment_version):
        if isinstance(tensor, list):
            raise RuntimeError("expected a tensor")
        increment(tensor)

    if not takes_a_list:
        monkeypatch.setattr(torch.autograd.graph, "increment_version", one_at_a_time)
    mm.save(network(0), path)
    loss = (target := network(1))[9].linear(torch.ones(3, requires_grad=True)).sum()
    mm.load(path, into=target)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
