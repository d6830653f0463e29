"""A run that is saved and resumed is bit-identical to one that never stopped."""

import copy
import gc
import io
import os
import random
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as schedulers

import mmstore as mm
from tests.state.support import assert_same, round_trip, run_python, small_net, train
from tests.systems import WINDOWS

OPTIMIZERS = sorted(
    name
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and name != "Optimizer"
)


class Lookup(torch.nn.Module):
    """A network whose gradients are sparse, with repeated rows."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(5, 3, sparse=True)

    def forward(self, x):
        return self.table(x.abs().mul(3).long() % 5)


def new_run(name, seed):
    torch.manual_seed(seed)
    model = Lookup() if name in ("SparseAdam", "sparse SGD") else small_net(seed)
    params = [p for p in model.parameters() if name != "Muon" or p.ndim == 2]
    kind = getattr(torch.optim, name.split()[-1])
    options = {"momentum": 0.9} if kind in (torch.optim.SGD, torch.optim.RMSprop) else {}
    # The seed shows whether the rates are restored.
    groups = [{"params": params, "lr": 0.01 * (seed + 1)}]
    if len(params) > 1 and name != "LBFGS":
        groups.append({"params": [params.pop()], "lr": 0.002, "weight_decay": 0.1 * (seed + 1)})
    return {"model": model, "optimizer": kind(groups, **options)}


def resume_all(folder):
    for name in [*OPTIMIZERS, "sparse SGD"]:
        run = mm.load(f"{folder}/{name}.mms", into=new_run(name, seed=1))
        train(*run.values(), 3, start=3)
        torch.save([part.state_dict() for part in run.values()], f"{folder}/{name}.pt")


def test_every_optimizer_resumes_in_a_new_process(tmp_path):
    assert len(OPTIMIZERS) >= 15
    runs = {name: new_run(name, seed=0) for name in [*OPTIMIZERS, "sparse SGD"]}
    for name, run in runs.items():
        train(*run.values(), 3)
        mm.save(run, tmp_path / f"{name}.mms")
        train(*run.values(), 3, start=3)
    run_python(f"import sys, {__name__} as t; t.resume_all(sys.argv[1])", tmp_path)
    for name, run in runs.items():
        resumed = torch.load(tmp_path / f"{name}.pt")
        assert_same(resumed, [part.state_dict() for part in run.values()], name)


def test_state_of_another_dtype_than_its_parameter_is_not_rounded():
    def new():
        model = small_net().bfloat16()
        return [model, torch.optim.NAdam(model.parameters())]

    run = new()
    train(*run, 2)
    assert_same(round_trip(run, into=new())[1].state_dict(), run[1].state_dict())


def test_state_follows_a_model_that_is_loaded_in_another_dtype():
    run, model = new_run("Adam", 0), small_net().double()
    train(*run.values(), 1)
    params = list(model.parameters())
    optimizer = torch.optim.Adam([{"params": params[:-1]}, {"params": params[-1:]}])
    round_trip(run, into={"model": model, "optimizer": optimizer})
    assert optimizer.state[params[0]]["exp_avg"].dtype == torch.float64


SCHEDULERS = {
    "ChainedScheduler": lambda o: ([schedulers.StepLR(o, 2), schedulers.ExponentialLR(o, 0.9)],),
    "ConstantLR": lambda o: (o,),
    "CosineAnnealingLR": lambda o: (o, 7),
    "CosineAnnealingWarmRestarts": lambda o: (o, 3, 2),
    "CyclicLR": lambda o: (o, 0.01, 0.1, 3),
    "ExponentialLR": lambda o: (o, 0.9),
    "LambdaLR": lambda o: (o, lambda step: 1 / (step + 1)),
    "LinearLR": lambda o: (o,),
    "MultiStepLR": lambda o: (o, [2, 6, 6]),
    "MultiplicativeLR": lambda o: (o, lambda step: 0.9),
    "OneCycleLR": lambda o: (o, 0.1, 12),
    "PolynomialLR": lambda o: (o, 9),
    "ReduceLROnPlateau": lambda o: (o, "min", 0.5, 4),
    "SequentialLR": lambda o: (o, [schedulers.LinearLR(o), schedulers.StepLR(o, 2)], [6]),
    "StepLR": lambda o: (o, 3),
}


def test_the_list_of_schedulers_is_complete():
    assert set(SCHEDULERS) == set(schedulers.__all__) - {"LRScheduler"}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_goes_on_as_it_would_have(name):
    def new():
        optimizer = torch.optim.SGD(small_net().parameters(), 0.1, momentum=0.9)
        return [optimizer, getattr(schedulers, name)(*SCHEDULERS[name](optimizer))]

    def rates(optimizer, scheduler, steps):
        seen = []
        for _ in range(steps):
            optimizer.step()
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
            seen.append(optimizer.param_groups[0]["lr"])
        return seen

    run = new()
    rates(*run, 4)
    resumed = round_trip(run, into=new())
    assert rates(*resumed, 6) == rates(*run, 6) != rates(*new(), 6)


def test_a_grad_scaler_keeps_its_scale():
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=7)
    target = round_trip({"s": scaler}, into={"s": torch.amp.GradScaler("cpu")})["s"]
    assert (target.get_scale(), target.get_growth_interval()) == (8.0, 7)


GENERATORS = {
    "python": (random.Random, lambda g: g.gauss()),
    "legacy": (np.random.RandomState, lambda g: g.normal()),
    "torch": (torch.Generator().manual_seed, lambda g: torch.randn(1, generator=g).item()),
    "bits": (np.random.SFC64, lambda g: g.random_raw()),
    **{
        bits.__name__: (
            lambda seed, bits=bits: np.random.Generator(bits(seed)),
            lambda g: g.integers(2**20, dtype=np.uint32),
        )
        for bits in (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox)
    },
}


@pytest.mark.parametrize("name", GENERATORS)
def test_a_generator_goes_on_from_where_it_was(name):
    make, draw = GENERATORS[name]
    source = copy.deepcopy(make(1))
    draw(source)  # leaves half of a pair of draws in its cache
    target = make(2)
    round_trip({"g": source}, into={"g": target})
    fresh = round_trip({"g": source})["g"]
    assert type(fresh) is type(source)
    for _ in range(3):
        assert draw(target) == draw(fresh) == draw(source)


def test_the_global_generators(path):
    state = {"python": random, "numpy": np.random, "torch": torch.default_generator}
    mm.save(state, path)
    expected = random.random(), np.random.rand(), torch.rand(1).item()
    mm.load(path, into=state)
    assert (random.random(), np.random.rand(), torch.rand(1).item()) == expected


def test_another_kind_of_generator_is_a_mismatch():
    with pytest.raises(mm.MismatchError, match="PCG64, the target's MT19937"):
        round_trip([np.random.default_rng()], into=[np.random.Generator(np.random.MT19937())])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: torch.optim.Adam(p), r"groups have \[5, 1\] parameters, the target's \[6\]"),
        (lambda p: torch.optim.Adam([{"params": p[1:]}, {"params": p[:1]}]), "in its group 1"),
        (lambda p: torch.optim.SGD([{"params": p[:-1]}, {"params": p[-1:]}]), "lacks.*momentum"),
    ],
)
def test_another_optimizer_is_refused_before_the_model_changes(make, message):
    run, model = new_run("Adam", 0), small_net(1)
    train(*run.values(), 1)
    with pytest.raises(mm.MismatchError, match=message):
        round_trip(run, into={"model": model, "optimizer": make(list(model.parameters()))})
    assert_same(model.state_dict(), small_net(1).state_dict())


def test_an_optimizer_that_the_file_lacks_is_missing():
    with pytest.raises(mm.MismatchError, match="'optimizer', the state of an Adam"):
        round_trip({"model": small_net()}, into=new_run("Adam", 0))


def test_roles_are_told_apart(path):
    run = new_run("Adam", 0)
    train(*run.values(), 1)
    mm.save({**run, "data": np.ones(1)}, path)
    roles = {name: tensor.role for name, tensor in mm.open(path).items()}
    assert roles["model/1.weight"] == "param"
    assert roles["model/1.running_mean"] == "aux"
    assert roles["optimizer/state/0/exp_avg"] == "optimizer"
    assert roles["data"] is None
    assert not any(tensor.requires_grad for tensor in mm.load(path)["model"].values())


def test_select_reads_only_what_it_needs(path, monkeypatch):
    model = torch.nn.Linear(512, 512)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(512)).sum().backward()
    optimizer.step()
    mm.save({"model": model, "optimizer": optimizer}, path)
    target, real, counts = torch.nn.Linear(512, 512), mm.system.file.File.read_into, []
    monkeypatch.setattr(
        mm.system.file.File, "read_into", lambda *a: (counts.append(len(a[1])), real(*a))[1]
    )
    assert_same(mm.load(path, select=["model/*"]), {"model": model.state_dict()})
    assert 2**20 < sum(counts) < 1.1 * 2**20
    mm.load(path, into={"model": target}, select=["model/*"])
    assert torch.equal(target.weight, model.weight)


def test_any_object_with_a_state_dict():
    class Average:
        def __init__(self, state):
            self.state = state

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    source = Average({"n": 3, "shadow": [torch.ones(2)], "decay": np.tanh})
    assert_same(round_trip(source), {"n": 3, "shadow": [torch.ones(2)], "decay": "numpy.tanh"})
    target = round_trip(source, into=Average({"n": 0, "shadow": [], "decay": np.tanh}))
    assert_same(target.state, source.state)
    round_trip(Average({"n": 5, "shadow": [], "decay": 0}), into=target, select="n")
    assert_same(target.state, {**source.state, "n": 5})
    with pytest.raises(mm.MismatchError, match=r"'shadow/0' has shape \(2,\)"):
        round_trip(source, into=Average({"shadow": [torch.ones(3)]}))


def test_what_is_selected_whole_is_replaced_whole():
    run = new_run("Adam", 1)
    train(*run.values(), 1)
    saved = {**new_run("Adam", 0), "list": [1, None], "other": 0}
    round_trip(saved, into=(run := {**run, "list": [0, 0]}), select=["model", "optimizer", "list"])
    assert not run["optimizer"].state and run["list"] == [1, None]


def test_another_scheduler_is_refused():
    optimizer = torch.optim.SGD(small_net().parameters())
    with pytest.raises(mm.MismatchError, match=r"StepLR, which lacks .*T_max"):
        round_trip(schedulers.StepLR(optimizer, 2), into=schedulers.CosineAnnealingLR(optimizer, 2))


def test_a_checkpoint_loads_as_numpy_with_no_framework(path):
    run = new_run("sparse SGD", 0)
    train(*run.values(), 2)
    extras = [torch.Generator(), torch.Size([2]), torch.bfloat16, torch.ones(1).bfloat16()]
    mm.save({**run, "extras": extras}, path)
    code = """
import sys; sys.modules["torch"] = None
import mmstore as mm
state = mm.load(sys.argv[1], framework="numpy")
print(type(state["model"]["table.weight"]).__name__, state["extras"][1:3])
print(sorted(state["optimizer"]["state"][0]["momentum_buffer"]))
print(type(mm.load(sys.argv[1])["model"]["table.weight"]).__name__)
try: mm.load(sys.argv[1], framework="torch")
except mm.UnsupportedError as error: print("framework='numpy'" in str(error))
"""
    assert run_python(code, path).splitlines() == [
        "ndarray [(2,), dtype(bfloat16)]",
        "['coalesced', 'indices', 'shape', 'values']",
        "ndarray",
        "True",
    ]


def test_a_gru_goes_through_a_file_channel(path):
    first, second = (torch.nn.GRU(3, 5, 2, bidirectional=True) for _ in range(2))
    with open(path, "xb") as channel:
        mm.transfer(first, channel)
    with open(path, "rb") as channel:
        mm.transfer(channel, second)
    x = torch.randn(4, 2, 3)
    assert_same(second(x), first(x))


def test_the_same_state_gives_the_same_bytes():
    def saved():
        run, channel = new_run("Adam", 0), io.BytesIO()
        train(*run.values(), 2)
        mm.save(run, channel)
        return channel.getvalue()

    assert saved() == saved()


def test_a_checkpoint_in_half_precision_resumes(path):
    run = new_run("Adam", 0)
    train(*run.values(), 1)
    for state in run["optimizer"].state.values():
        state["step"].fill_(1001)
    mm.save({**run, "version": torch.__version__}, path, dtype="bfloat16")
    resumed = mm.load(path, into=new_run("Adam", 1))
    assert resumed.pop("version") == str(torch.__version__)
    train(*resumed.values(), 1)
    assert [state["step"].item() for state in resumed["optimizer"].state.values()] == [1002] * 6


def test_a_source_with_no_name_in_common_is_refused_even_when_not_strict():
    with pytest.raises(mm.MismatchError, match="No name matches"):
        round_trip({"model": small_net()}, into=small_net(), strict=False)
    assert list(round_trip(new_run("Adam", 0), select="model")) == ["model"]


@pytest.mark.parametrize("kind", [str, lambda name: name], ids=["str", "path"])
def test_swapped_arguments_do_not_empty_a_store(path, tmp_path, kind):
    mm.save({"w": torch.ones(3)}, path)
    with mm.open(path, "r+") as store, pytest.raises(mm.UnsupportedError, match=r"save\(store, p"):
        mm.save(kind(tmp_path / "backup.mms"), store)
    assert mm.load(path)["w"].tolist() == [1, 1, 1]


def test_the_name_of_a_file_is_not_saved_in_its_place(path, tmp_path):
    mm.save([1], path)
    mm.save([2], tmp_path / "other.mms")
    with pytest.raises(mm.UnsupportedError, match="use transfer"):
        mm.save(tmp_path / "other.mms", path)
    assert mm.load(path) == [1]


@pytest.mark.parametrize("options", [{}, {"rebuild": True}, {"into": None}], ids=str)
def test_what_is_loaded_is_freed_as_soon_as_it_is_dropped(path, options):
    train(*(run := new_run("Adam", 0)).values(), 1)
    mm.save(run if "into" in options else run["model"], path)
    mm.load(path)  # the first call imports, and that leaves garbage of its own
    gc.disable()
    try:
        run = mm.load(path, **({"into": new_run("Adam", 1)} if "into" in options else options))
        if "into" in options:
            tensor = next(iter(run["optimizer"].state.values()))["exp_avg"]
        else:
            tensor = run[0].weight if options else run["0.weight"]
        held = weakref.ref(tensor)
        del run, tensor
        assert held() is None
        if WINDOWS:
            os.truncate(path, 0)  # which a mapping would prevent
        else:
            assert str(path) not in Path("/proc/self/maps").read_text()
    finally:
        gc.enable()
