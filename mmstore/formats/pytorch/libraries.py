"""What the libraries around torch put in a checkpoint, where that is only data."""

from mmstore.formats.unpickling.building import Table
from mmstore.formats.unpickling.python import mapping

_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
_ATTRIBUTE_DICTS = (
    *(f"{package}.utilities.parsing.AttributeDict" for package in _LIGHTNING),
    *(f"{name}.utilities.data.AttributeDict" for name in ("lightning.fabric", "lightning_fabric")),
    "easydict.EasyDict",
)
# Before 1.5, Lightning kept the state of each callback under its class.
_CALLBACKS = ("early_stopping.EarlyStopping", "model_checkpoint.ModelCheckpoint", "timer.Timer")
_NODES = ("Any", "Boolean", "Bytes", "Float", "Integer", "Path", "String")

TABLE = Table(
    dict.fromkeys(_ATTRIBUTE_DICTS, mapping(dict)),
    {
        f"{package}.callbacks.{name}": name.partition(".")[2]
        for package in _LIGHTNING
        for name in _CALLBACKS
    },
    {
        "omegaconf.dictconfig.DictConfig": "_content",
        "omegaconf.listconfig.ListConfig": "_content",
        **{f"omegaconf.nodes.{name}Node": "_val" for name in _NODES},
    },
)
