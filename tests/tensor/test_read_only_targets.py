"""Torch tensors over memory that cannot be written, which torch has no flag for."""

import numpy as np
import pytest

import mmstore as mm
from mmstore.system import backend
from mmstore.system import mmap as advice

torch = pytest.importorskip("torch")


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("count", "size"), [(1, 3 << 20), (5, 10), (100, 10)])
def test_a_read_only_mapping_is_refused_before_anything_changes(path, count, size, dtype):
    mm.save({str(k): torch.ones(size) for k in range(count)}, path, sync=False)
    np.save(other := path.with_suffix(".npy"), np.zeros(size, dtype))
    mapped = np.load(other, mmap_mode="r")
    if not (advice.populate(mapped.ctypes.data, 1) or not backend.can_populate):
        pytest.skip("this kernel cannot be asked")
    target = {str(k): torch.from_numpy(np.zeros(size, "float32")) for k in range(1, count)}
    with pytest.raises(mm.Error, match="read-only"):
        mm.load(path, into=target | {"0": torch.from_numpy(mapped)})
    assert not any(tensor.any() for tensor in target.values())
    mm.load(path, into=target | {"0": (last := torch.from_numpy(np.load(other, mmap_mode="c")))})
    assert last.all()
