"""The plug-in under real Trainers, of both of Lightning's packages."""

import argparse
import dataclasses
import enum
import functools
import pathlib

import fsspec
import lightning
import pytest
import pytorch_lightning
import torch
from torch import nn

import mmstore as mm
import mmstore.lightning
from mmstore.lightning import CheckpointIO, load_from_checkpoint

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),  # Lightning's advice on speed
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]
NATIVE = b"\x89MMS"


def network_of(package):
    class Network(package.LightningModule):
        def __init__(self, width=4, rate=0.1, extra=None):
            super().__init__()
            self.save_hyperparameters(logger=False)
            torch.manual_seed(width)
            self.layers = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width))

        def training_step(self, batch):
            self.log("score", [3.0, 1.0, 2.0, 4.0][self.current_epoch])
            return (self.layers(batch) - batch[:, :1]).square().mean()

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.arange(24.0).reshape(8, 3).sin(), 4)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]

    return Network


Network = network_of(lightning.pytorch)


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass
class Settings:
    mode: Mode


def fit(model, folder, epochs, *, package=lightning.pytorch, plug=True, resume=None, **options):
    trainer = package.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        plugins=[CheckpointIO()] if plug else [],
        callbacks=[package.callbacks.ModelCheckpoint(folder, "{epoch}", **options)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, ckpt_path=resume)
    return trainer


def assert_same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("package", [lightning.pytorch, pytorch_lightning], ids=["new", "old"])
@pytest.mark.parametrize("plug", [True, False], ids=["native", "pickle"])
def test_a_resumed_run_ends_bit_identical(tmp_path, package, plug):
    kind = network_of(package)
    whole = fit(kind(), tmp_path / "whole", 4, package=package)
    half = fit(kind(), tmp_path / "parts", 2, package=package, plug=plug, save_last=True)
    last = tmp_path / "parts/last.ckpt"
    assert last.read_bytes().startswith(NATIVE if plug else b"PK")
    assert_same_weights(load_from_checkpoint(kind, last), half.model)
    resumed = fit(kind(), tmp_path / "parts", 4, package=package, resume="last", save_last=True)
    assert resumed.global_step == 8 and resumed.checkpoint_callback.last_model_path == str(last)
    assert_same_weights(resumed.model, whole.model)
    states = [trainer.optimizers[0].state_dict()["state"] for trainer in (resumed, whole)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("place", ["path", "memory"])
def test_the_best_and_the_last_are_kept_across_a_resume(tmp_path, place):
    folder = f"{tmp_path}/a/b" if place == "path" else f"{place}://{tmp_path}/a/b"
    options = {"monitor": "score", "save_top_k": 2, "save_last": True}
    fit(Network(), folder, 2, **options)
    trainer = fit(Network(), folder, 4, resume=f"{folder}/last.ckpt", **options)
    files, inner = fsspec.url_to_fs(folder)
    names = sorted(pathlib.Path(name).name for name in files.ls(inner, detail=False))
    assert names == ["epoch=1.ckpt", "epoch=2.ckpt", "last.ckpt"]
    assert mm.load(trainer.checkpoint_callback.best_model_path)["epoch"] == 1
    assert load_from_checkpoint(Network, f"{folder}/last.ckpt").hparams.width == 4
    for _ in range(2):
        CheckpointIO().remove_checkpoint(f"{folder}/last.ckpt")
        assert len(files.ls(inner)) == 2


def test_a_file_url_gets_its_directory(tmp_path):
    CheckpointIO().save_checkpoint({"step": 1}, f"file://{tmp_path}/a/x.ckpt")
    assert mm.load(tmp_path / "a/x.ckpt") == {"step": 1}


def test_last_may_be_a_link(tmp_path):
    trainer = fit(Network(), tmp_path, 2, save_last="link")
    assert (tmp_path / "last.ckpt").is_symlink()
    assert_same_weights(load_from_checkpoint(Network, tmp_path / "last.ckpt"), trainer.model)


def test_hyperparameters_come_back_and_can_be_replaced(tmp_path):
    extra = argparse.Namespace(sizes=(1, 2), out=pathlib.Path("a"), act=nn.ReLU, dtype=torch.half)
    path = fit(Network(6, 0.5, extra), tmp_path, 1).checkpoint_callback.best_model_path
    assert load_from_checkpoint(Network, path).hparams == {"width": 6, "rate": 0.5, "extra": extra}
    assert load_from_checkpoint(Network, path, rate=2).hparams.rate == 2
    (tmp_path / "h.yaml").write_text("width: 6\nrate: 3\n")
    model = load_from_checkpoint(Network, path, hparams_file=tmp_path / "h.yaml")
    assert model.hparams == {"width": 6, "rate": 3, "extra": None}
    assert load_from_checkpoint(Network, path, map_location="meta").device.type == "meta"
    state = CheckpointIO().load_checkpoint(path, map_location=torch.device("cpu"))["state_dict"]
    assert state._metadata["layers.1"] == {"version": 2}
    with pytest.raises(mm.UnsupportedError, match="one device"):
        load_from_checkpoint(Network, path, map_location={"cuda": "cpu"})


def test_an_object_among_the_hyperparameters_is_rebuilt_or_asked_for(tmp_path):
    settings = Settings(Mode.FAST)
    path = fit(Network(extra=settings), tmp_path, 1).checkpoint_callback.best_model_path
    assert fit(Network(), tmp_path / "on", 2, resume=path).global_step == 4
    with pytest.raises(mm.UnregisteredError, match=r"Settings.*pass extra="):
        load_from_checkpoint(Network, path)
    assert load_from_checkpoint(Network, path, extra=1).hparams.extra == 1
    mm.register(Settings), mm.register(Mode)
    assert load_from_checkpoint(Network, path).hparams.extra == settings


def test_an_omegaconf_configuration_comes_back_as_one(tmp_path):
    create = pytest.importorskip("omegaconf").OmegaConf.create
    whole = create({"rate": 0.5, "extra": {"sizes": [1, 2], "rate": "${rate}"}})
    path = fit(Network(extra=whole.extra), tmp_path, 1).checkpoint_callback.best_model_path
    extra = load_from_checkpoint(Network, path).hparams.extra
    assert (extra.sizes, extra.rate) == ([1, 2], 0.5)

    class Configured(Network):
        def __init__(self, cfg):
            super().__init__()
            self.save_hyperparameters(cfg)

    path = fit(Configured(whole), tmp_path / "b", 1).checkpoint_callback.best_model_path
    assert load_from_checkpoint(Configured, path).hparams.extra.rate == 0.5


def test_a_hyperparameter_from_the_environment_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("MMSTORE_TEST_TOKEN", "hunter2")
    tree = {"token": "${oc.env:MMSTORE_TEST_TOKEN}", "url": "x/${.token}", "unset": "???"}
    extra = pytest.importorskip("omegaconf").OmegaConf.create(tree)
    path = fit(Network(extra=extra), tmp_path, 1).checkpoint_callback.best_model_path
    assert mm.load(path)["hyper_parameters"]["extra"] == tree
    monkeypatch.setenv("MMSTORE_TEST_TOKEN", "other")
    assert load_from_checkpoint(Network, path).hparams.extra.url == "x/other"


class Notes:
    """A class that is never registered."""


class Hydrated(lightning.LightningModule):
    """A module as Hydra makes one, with a part of its config, a partial and an object."""

    def __init__(self, cfg, optimizer, settings):
        super().__init__()
        self.save_hyperparameters(logger=False)
        torch.manual_seed(0)
        self.layer = nn.Linear(3, 1)

    train_dataloader = Network.train_dataloader

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return self.hparams.optimizer(self.parameters())


@pytest.mark.parametrize("plug", [True, False], ids=["native", "pickled"])
def test_a_run_with_configs_and_partials_resumes_and_loads(tmp_path, plug):
    create = pytest.importorskip("omegaconf").OmegaConf.create
    whole = create({"lr": 0.1, "model": {"lr": "${lr}", "data": "???"}})
    optimizer = functools.partial(torch.optim.Adam, lr=0.1, betas=create([0.5, 0.6]))
    expected, first, resumed = (Hydrated(whole.model, optimizer, Notes()) for _ in range(3))
    fit(expected, tmp_path / "whole", 2)
    path = fit(first, tmp_path, 1, plug=plug).checkpoint_callback.best_model_path
    fit(resumed, tmp_path, 2, resume=path, save_top_k=-1)
    assert_same_weights(resumed, expected)
    with pytest.raises(mm.Error, match=r"Notes.*pass settings=\.\.\."):
        load_from_checkpoint(Hydrated, path)
    loaded = load_from_checkpoint(Hydrated, path, settings=None)
    assert_same_weights(loaded, first)
    assert loaded.hparams.cfg.lr == 0.1
    assert list(loaded.hparams.optimizer(loaded.parameters()).defaults["betas"]) == [0.5, 0.6]
    if not plug:
        with pytest.raises(mm.UnsupportedError, match="'hyper_parameters/settings' needs"):
            _ = CheckpointIO().load_checkpoint(path)["hyper_parameters"]["settings"].mode


def test_an_older_file_lists_its_configs(tmp_path):
    state = {"hyper_parameters": {"cfg": {"lr": 1}}}
    mm.save({**state, "mmstore.omegaconf": [("hyper_parameters", "cfg")]}, tmp_path / "a.ckpt")
    assert CheckpointIO().load_checkpoint(tmp_path / "a.ckpt")["hyper_parameters"]["cfg"].lr == 1


def test_what_a_checkpoint_names_is_never_imported(tmp_path):
    path = fit(Network(), tmp_path, 1).checkpoint_callback.best_model_path
    state = mm.load(path)
    state["hyper_parameters"] |= {"_instantiator": "this.s", "extra": {"class_path": "this.s"}}
    mm.save(state, path)
    with pytest.raises(mm.UnsupportedError, match="'extra' names a class"):
        load_from_checkpoint(Network, path)
    assert load_from_checkpoint(Network, path, extra=None).hparams.width == 4


def test_strict_is_as_in_lightning(tmp_path):
    class Larger(Network):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(1, 1)

    trainer = fit(Network(), tmp_path, 1)
    path = trainer.checkpoint_callback.best_model_path
    with pytest.raises(RuntimeError, match=r"head\.weight"):
        load_from_checkpoint(Larger, path)
    loaded = load_from_checkpoint(Larger, path, strict=False)
    assert_same_weights(loaded.layers, trainer.model.layers)


def test_a_data_module_gets_its_hyperparameters_and_state(tmp_path):
    class Data(lightning.LightningDataModule):
        def __init__(self, size):
            super().__init__()
            self.save_hyperparameters()

        def state_dict(self):
            return {"position": 7}

        def load_state_dict(self, state):
            self.position = state["position"]

    trainer = fit(Network(), tmp_path, 1)
    trainer.datamodule = Data(3)
    trainer.save_checkpoint(tmp_path / "data.ckpt")
    data = load_from_checkpoint(Data, tmp_path / "data.ckpt")
    assert (data.hparams.size, data.position) == (3, 7)


def test_a_file_does_not_choose_what_converts_its_hyperparameters(tmp_path):
    state = {
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": Network(width=2).state_dict(),
        "hyper_parameters": {"width": 2},
        "hparams_type": functools.partial(int),  # which would raise if it were called
    }
    mm.save(state, path := tmp_path / "a.ckpt")
    assert load_from_checkpoint(Network, path).hparams.width == 2


def test_fabric_saves_and_loads_through_it(tmp_path):
    fabric = lightning.Fabric(accelerator="cpu", plugins=[CheckpointIO()])
    model, other = nn.Linear(2, 2), nn.Linear(2, 2)
    fabric.save(tmp_path / "x.ckpt", {"model": fabric.setup(model), "step": 3})
    assert (tmp_path / "x.ckpt").read_bytes().startswith(NATIVE)
    assert fabric.load(tmp_path / "x.ckpt", {"model": other}) == {"step": 3}
    assert_same_weights(other, model)


def test_bad_files_and_arguments_are_explained(tmp_path):
    path, plugin = tmp_path / "x.ckpt", CheckpointIO()
    with pytest.raises(FileNotFoundError):
        plugin.load_checkpoint(path)
    plugin.save_checkpoint({"w": torch.full((64,), 7, dtype=torch.uint8)}, path)
    with pytest.raises(mm.FormatError, match="not a checkpoint of a Trainer"):
        load_from_checkpoint(Network, path)
    with pytest.raises(mm.UnsupportedError, match="not a subclass"):
        load_from_checkpoint(nn.Linear, path)
    with pytest.raises(mm.UnsupportedError, match="storage_options"):
        plugin.save_checkpoint({}, path, storage_options={})
    path.write_bytes(path.read_bytes().replace(b"\7" * 64, b"\6" * 64))
    with pytest.raises(mm.CorruptError, match="'w'"):
        plugin.load_checkpoint(path)


def test_only_two_names_are_public():
    names = [name for name in vars(mmstore.lightning) if not name.startswith("_")]
    assert sorted(names) == ["CheckpointIO", "load_from_checkpoint"]


def test_a_tilde_is_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    (plugin := CheckpointIO()).save_checkpoint({"step": 1}, "~/run/a.ckpt")
    assert mm.load(tmp_path / "home/run/a.ckpt") == plugin.load_checkpoint("~/run/a.ckpt")
    plugin.remove_checkpoint("~/run/a.ckpt")
    assert not list(tmp_path.rglob("*.ckpt"))
