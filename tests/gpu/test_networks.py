"""Modules and optimizers on a GPU, and background saves of them."""

import copy
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import mmstore as mm
from mmstore.copy import pinned
from mmstore.state.adapters.torch_module import _flatten_for_cudnn
from tests.gpu.rigs import keep_busy, used
from tests.gpu.samples import assert_same, moved, state
from tests.test_docs import ROOT, examples


def trained(seed, device="cuda", steps=1):
    """Return a model and its optimizer, which took their steps on the CPU."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(300, 400), nn.BatchNorm1d(400), nn.Linear(400, 300))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        model(torch.randn(8, 300)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    model.to(device)
    optimizer.load_state_dict(optimizer.state_dict())  # which moves the state
    return {"model": model, "optimizer": optimizer}


def tensors(run):
    moments = run["optimizer"].state_dict()["state"].items()
    named = {f"{key}/{name}": part for key, parts in moments for name, part in parts.items()}
    return {**run["model"].state_dict(), **named}


def places(run):
    return {name: tensor.device.type for name, tensor in tensors(run).items()}


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_fresh_optimizer_gets_its_state_where_its_parameters_are(any_gpu, path, device):
    mm.save(trained(0), path)
    run = mm.load(path, into=trained(1, device, steps=0))
    assert places(run) == places(trained(0, device)) and places(run)["0/step"] == "cpu"
    assert_same(tensors(run), tensors(trained(0, "cpu")))


def test_loading_into_a_full_card_takes_no_more_of_it(any_gpu, path):
    mm.save(trained(0), path)
    run = trained(1)
    pointers = {name: t.data_ptr() for name, t in tensors(run).items() if t.is_cuda}
    before = used(any_gpu)
    if any_gpu.card:
        any_gpu.card.capacity = before
    else:
        torch.cuda.reset_peak_memory_stats()
    mm.load(path, into=run)
    assert any_gpu.card or torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert {name: tensors(run)[name].data_ptr() for name in pointers} == pointers
    assert_same(tensors(run), tensors(trained(0, "cpu")))


class Cached(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.weight = nn.Parameter(torch.full((3,), scale))
        self.register_buffer("table", torch.full((2,), scale), persistent=False)
        self.register_buffer("lazy", None)


def test_a_meta_model_gets_its_memory_on_the_device(any_gpu, path):
    mm.save(Cached(2.0), path)
    with torch.device("meta"):
        model = Cached(0.0)
    mm.load(path, into=model, device="cuda")
    assert model.weight.is_cuda and model.table.is_cuda and model.weight.requires_grad
    assert model.weight.detach().cpu().tolist() + model.table.cpu().tolist() == [2] * 5


def test_a_buffer_that_a_first_pass_makes_joins_its_module(any_gpu, path):
    source = Cached(2.0)
    source.lazy = torch.ones(4)
    mm.save(source, path)
    assert mm.load(path, into=Cached(2.0).to("cuda")).lazy.is_cuda


def test_the_example_in_the_manual_runs(gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(examples(ROOT / "docs/gpu.md"), names := {})
    assert names["x"].is_cuda and names["x"].is_contiguous(memory_format=torch.channels_last)
    assert_same(names["fresh"].state_dict(), names["on_cpu"])


def test_a_network_is_rebuilt_on_the_device(any_gpu, path):
    mm.save(model := trained(0, "cpu")["model"], path)
    rebuilt = mm.load(path, rebuild=True, device="cuda")
    assert all(tensor.is_cuda for tensor in rebuilt.state_dict().values())
    assert_same(rebuilt.state_dict(), model.state_dict())


def test_an_attribute_that_is_replaced_stays_on_its_device(gpu, path):
    data = gpu.cupy.asarray(np.zeros((10, 3)))
    mm.save(types.SimpleNamespace(last=np.ones((2, 3))), path)
    holder = mm.load(path, into=types.SimpleNamespace(last=data[:2]))
    assert holder.last.get().all() and not data.get().any()


@pytest.mark.parametrize("exists", [False, True])
def test_mapping_a_gpu_network_points_to_transfer(any_gpu, path, exists):
    if exists:
        mm.save(nn.Linear(2, 2), path)
    with pytest.raises(mm.DeviceError, match=r"cuda:0.*mmstore\.transfer") as caught:
        mm.map_network(path, nn.Linear(2, 2).to("cuda"))
    assert isinstance(caught.value, mm.UnsupportedError) and path.exists() == exists


def test_rnn_weights_in_one_buffer_are_saved_and_filled_in_place(any_gpu, path):
    def as_cudnn_keeps_it(seed):
        torch.manual_seed(seed)
        rnn = nn.LSTM(30, 70, num_layers=2)
        flat, at = torch.cat([w.detach().reshape(-1) for w in rnn.parameters()]).to("cuda"), 0
        expected = copy.deepcopy(rnn.state_dict())
        for weight in rnn.parameters():
            weight.data, at = flat[at : at + weight.numel()].view(weight.shape), at + weight.numel()
        return rnn, expected

    rnn, expected = as_cudnn_keeps_it(0)
    mm.save(rnn, path)
    assert_same(mm.load(path, into=nn.LSTM(30, 70, num_layers=2)).state_dict(), expected)
    target = mm.load(path, into=as_cudnn_keeps_it(1)[0])
    assert len({weight.untyped_storage().data_ptr() for weight in target.parameters()}) == 1
    assert_same(target.state_dict(), expected)


@pytest.mark.parametrize("way", ["meta", "rebuild"])
def test_an_rnn_that_has_come_to_a_gpu_is_flattened(simulated, path, monkeypatch, way):
    def flatten(rnn):
        calls.append(all(weight.is_cuda for weight in rnn._flat_weights))

    mm.save(nn.GRU(3, 4), path)
    options = {"rebuild": True} if way == "rebuild" else {"into": nn.GRU(3, 4, device="meta")}
    calls = []
    monkeypatch.setattr(nn.GRU, "flatten_parameters", flatten)
    mm.load(path, device="cuda", **options)
    assert calls[-1]


def test_the_weights_of_a_sharded_rnn_are_not_asked_for_their_storage():
    class Sharded(torch.Tensor):
        is_cuda = True

        def untyped_storage(self):
            pytest.fail("a DTensor has none")

    rnn = nn.GRU(3, 4)
    rnn.weight_ih_l0 = nn.Parameter(torch.ones(12, 3).as_subclass(Sharded))
    _flatten_for_cudnn(rnn)


@pytest.mark.parametrize("way", ["into", "meta", "rebuild"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_cudnn_rnn_runs_on_either_side_with_no_warning(card, path, kind, way):
    def make(device):
        return kind(30, 70, num_layers=2, bidirectional=True, device=device)

    mm.save(first := make("cuda"), path)
    mm.save(host := mm.load(path, into=make("cpu")), path)
    options = {"rebuild": True} if way == "rebuild" else {"into": make(way.replace("into", "cuda"))}
    second, steps = mm.load(path, device="cuda", **options), torch.randn(5, 2, 30)
    with warnings.catch_warnings(action="error"):
        result = second(steps.cuda())[0]
    assert torch.equal(result, first(steps.cuda())[0])
    torch.testing.assert_close(result.cpu(), host(steps)[0], atol=5e-3, rtol=0)


def test_what_only_a_card_has_comes_back(card, path):
    def parts(seed):
        generator = torch.Generator("cuda").manual_seed(seed)
        sparse = torch.eye(4, device="cuda").mul(seed).to_sparse()
        turned = torch.full((3,), 1j * seed, device="cuda").conj()
        return {"generator": generator, "sparse": sparse, "turned": turned}

    mm.save(parts(1), path)
    ours, theirs = mm.load(path, into=parts(2)), parts(1)
    draws = [torch.rand(3, device="cuda", generator=p["generator"]) for p in (ours, theirs)]
    assert torch.equal(*draws) and torch.equal(ours["turned"], theirs["turned"])
    assert torch.equal(ours["sparse"].to_dense(), theirs["sparse"].to_dense())


@pytest.mark.parametrize("has_room", [True, False])
def test_a_background_save_has_the_state_at_the_call(any_gpu, tmp_path, monkeypatch, has_room):
    def taken():
        scratch = sum(len(staged._scratch) for staged in pinned.POOL._all) * pinned.CAPACITY
        return used(any_gpu) - before - scratch

    if not has_room:
        monkeypatch.setattr("mmstore.checkpoints.staging_cuda._HEADROOM", 1)
    run = {**moved(state()), "host": torch.ones(3), "cut": torch.ones(9, 9).to("cuda")[:, :4]}
    size, before, held = sum(t.nbytes for t in run.values()), used(any_gpu), []
    with mm.Checkpoints(tmp_path) as checkpoints, torch.cuda.stream(torch.cuda.Stream()):
        for step in (1, 2):
            keep_busy()
            run["large"].fill_(step)
            checkpoints.save(step, run, wait=False)
            run["large"].fill_(-1)
            torch.cuda.synchronize()
            checkpoints.wait()
            held.append(taken())
            expected = {**state(), "host": torch.ones(3), "cut": torch.ones(9, 4)}
            expected["large"].fill_(step)
            assert_same(checkpoints.load(step), expected)
    if any_gpu.card or not any_gpu.cupy:  # real CuPy counts only what is in its pool
        assert held[0] >= size if has_room else held[0] < size / 2
        assert held[1] < held[0] + size / 2 and taken() < size / 2
