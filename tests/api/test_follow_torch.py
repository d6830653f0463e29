"""`mapped.refresh()` for torch networks, whose tensors cannot be read-only."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import mmstore as mm
from mmstore.native import shadow
from mmstore.state import steps
from tests.api.test_follow import SIZE, following, make_way, replace
from tests.training.support import is_mapped

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.linux
def test_the_memory_that_another_thread_may_be_reading_outlasts_one_refresh(path):
    def publish():
        mm.save(nn.Linear(4, 4), path)
        assert mapped.refresh()
        return Path("/proc/self/maps").read_text().count(f"{path} (deleted)")

    mm.save(nn.Linear(4, 4), path)
    mapped, _ = following(path, nn.Linear(4, 4))
    with ThreadPoolExecutor(1) as pool:
        counts = [pool.submit(publish).result() for _ in range(4)]
    assert counts[0] and len(set(counts)) == 1


@pytest.mark.parametrize("is_for_inference", [False, True])
def test_a_torch_model_keeps_its_parameters_and_ties(is_for_inference, path):
    def new(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.GRU(4, 3))
        model[2].weight = model[0].weight
        return model.eval()

    mm.save({"net": new(0), "other": torch.ones(2)}, path)
    with torch.inference_mode(is_for_inference):
        with torch.device("meta"):
            served = new(9)
        mapped, _ = following(path, served, root="net")
    weight, x = served[0].weight, torch.ones(2, 4)
    for seed, context in enumerate([contextlib.nullcontext, torch.inference_mode] * 2, 1):
        replace({"net": new(seed)}, path)
        with context():
            assert mapped.refresh()
        assert served[2].weight is served[0].weight is weight and is_mapped(weight, path)
        with torch.inference_mode(is_for_inference):
            assert torch.equal(served(x)[0], new(seed)(x)[0])


def tuning(device="cpu"):
    torch.manual_seed(0)
    frozen = nn.Linear(512, 1024, device=device).requires_grad_(False)
    return nn.Sequential(frozen, nn.Linear(1024, 2, device=device))


def test_only_what_the_trainer_changes_is_copied(path):
    model = tuning()
    optimizer = torch.optim.Adam(model[1].parameters())
    with mm.map_network(path, {"model": model, "optimizer": optimizer}) as own:
        own.commit()
        mapped, served = following(path, tuning("meta"), root="model")
        for _ in range(3):
            model(torch.ones(512)).sum().backward()
            optimizer.step()
            own.commit()
            expected = model(torch.ones(512))
            optimizer.step()
            assert mapped.refresh() and torch.equal(served(torch.ones(512)), expected)
            assert is_mapped(served[0].weight, path) and not is_mapped(served[1].weight, path)


def test_a_table_that_is_committed_by_rows(path, monkeypatch):
    for module, name in ((shadow, "SMALL"), (steps, "SMALL"), (shadow, "_ALWAYS_READ")):
        monkeypatch.setattr(module, name, 8192)
    table = nn.Embedding(2000, 16, sparse=True)
    optimizer = torch.optim.SGD(table.parameters(), 1)
    with mm.map_network(path, {"table": table, "optimizer": optimizer}) as own:
        own.commit()
        mapped, served = following(path, nn.Embedding(2000, 16), root="table")
        for row in range(0, 2000, 150):
            expected = table.weight.detach().clone()
            optimizer.zero_grad()
            table(torch.tensor(row)).sum().backward()
            optimizer.step()
            mapped.refresh()
            assert torch.equal(served.weight, expected)
            own.flush() if row % 4 == 2 and row > 1500 else own.commit()


def test_a_new_run_is_not_served_before_its_first_version(path):
    mm.save({"model": tuning()}, path)
    mapped, served = following(path, tuning("meta"), root="model")
    before = served[1].weight.clone()
    model = tuning("meta")
    run = {"model": model, "optimizer": torch.optim.SGD(model[1].parameters())}
    with mm.map_network(make_way(path), run, "w") as own:
        assert not mapped.refresh() and torch.equal(served[1].weight, before)
        nn.init.ones_(model[1].weight)
        assert not mapped.store.wait(0)
        own.commit()
        assert mapped.store.wait(0) and mapped.refresh() and served[1].weight.eq(1).all()
    mm.open(make_way(path), "w").close()
    assert not mapped.refresh() and served[1].weight.eq(1).all()


def test_a_file_that_torch_overwrites_is_served_from_a_copy(tmp_path):
    torch.save({"w": torch.zeros(SIZE)}, file := tmp_path / "m.pt")
    mapped, served = following(file, {"w": torch.empty(SIZE)})
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(mm.FormatError):
        mapped.refresh()
    torch.save({"w": torch.ones(SIZE)}, file)
    assert not served["w"].any() and mapped.refresh() and served["w"].all()


def test_a_refresh_inside_a_refresh_is_refused(path):
    mm.save(nn.Linear(2, 2), path)
    mapped, served = following(path, nn.Linear(2, 2))
    errors = []

    def hook(*_):
        with pytest.raises(mm.BusyError, match="already") as caught:
            mapped.refresh()
        errors.append(caught)

    served.register_load_state_dict_post_hook(hook)
    replace(new := nn.Linear(2, 2), path)
    assert mapped.refresh() and errors and torch.equal(served.weight, new.weight)


@pytest.mark.parametrize("options", [{}, {"compress": True}, {"format": "safetensors"}])
def test_a_write_to_a_served_tensor_stays_in_the_process_until_a_refresh(options, path):
    mm.save({"w": torch.zeros(SIZE)}, path, **options)
    with mm.map_network(path, served := {"w": torch.empty(SIZE)}, "r") as mapped:
        for version in (1, 2):
            served["w"] += 10
            assert served["w"].eq(version + 9).all() and mm.load(path)["w"].max() == version - 1
            replace({"w": torch.full([SIZE], float(version))}, path, **options)
            assert mapped.refresh() and served["w"].eq(version).all()
    served["w"] += 1
    assert served["w"].eq(3).all()


def test_served_views_of_one_storage_still_overlap(path):
    whole = torch.arange(float(SIZE))
    mm.save([whole, whole[5:]], path)
    mm.map_network(path, served := [torch.empty(SIZE), torch.empty(SIZE - 5)], "r")
    served[0][5] = -1
    assert served[1][0] == -1 and is_mapped(served[1], path)
