"""Numba and the frameworks take seconds to import, so only the work that needs them does.

Looking up an extended type in `DTYPES` imports ml_dtypes, so no module may do that as it loads;
`dtypes.width_of` gives a width without it.
"""

import pytest
import torch
from torch import nn

import mmstore as mm
from tests.streams import run_python

SLOW = ("numba", "llvmlite", "torch", "jax", "cupy", "zarr", "fsspec", "rich", "ml_dtypes")
HEAVY = f"print(sorted(set({SLOW}) & set(sys.modules)))"


def heavy_imports(code, *arguments):
    result = run_python(f"{code.rstrip()}\n        {HEAVY}", *arguments)
    assert result.stderr == ""
    return result.stdout.strip()


def test_mapping_saving_and_loading_import_nothing_heavy(tmp_path):
    mm.save({"m": nn.Linear(2, 2), "size": torch.Size([1])}, tmp_path / "torch.mms")
    code = """
        import copy, io, os, pickle, sys, numpy as np, mmstore as mm
        os.chdir(sys.argv[1])
        x = mm.map_tensor("x.npy", mm.Desc((600, 600)), "w")
        x[1:] += 1
        pickle.loads(pickle.dumps(x)), copy.deepcopy(x)
        blocked = mm.map_tensor("y.bin", mm.Desc((4, 20), "int8", "aB16b"), "w")
        blocked[1, 3:] = 2
        new = lambda: np.ones((600, 600), "float32")
        state = {"x": x, "t": new().T, "cut": new()[::-1, ::2], "big": new().astype(">f4"), "n": 1}
        mm.save(state, "a.mms")
        mm.save(blocked, "b.mms")
        mm.load("a.mms"), mm.load("a.mms", mmap=True), mm.load("a.mms", into=state)
        mm.load("x.npy"), mm.load("torch.mms", framework="numpy")
        mm.load(io.BytesIO(mm.transfer("a.mms", io.BytesIO()).getvalue()))
        with mm.open("a.mms", "r+") as store:
            store["t"][0] = 3
        assert "hypothesis" not in sys.modules
    """
    assert heavy_imports(code, tmp_path) == "[]"


def test_the_testing_module_imports_no_framework():
    code = """
        import sys, numpy as np, mmstore.testing
        mmstore.testing.assert_round_trips({"w": np.ones(2), "n": 1})
    """
    assert heavy_imports(code) == "[]"


@pytest.mark.parametrize(
    "first",
    [
        "mm.Desc(2, 'bfloat16').dtype",
        "mm.Desc(2, __import__('ml_dtypes').bfloat16).dtype",
        "mm.load(sys.argv[1]).dtype",
        "dtypes.native_order(np.dtype(__import__('ml_dtypes').bfloat16))",
    ],
)
def test_ml_dtypes_is_imported_by_the_first_use_of_its_types(first, path):
    mm.save(mm.zeros(mm.Desc(2, "bfloat16")), path)
    code = f"""
        import sys, numpy as np, mmstore as mm
        from mmstore.layout import dtypes
        assert "bfloat16" in dtypes.DTYPES and "ml_dtypes" not in sys.modules
        assert {first} == sys.modules["ml_dtypes"].bfloat16
    """
    assert heavy_imports(code, path) == "['ml_dtypes']"


def test_the_import_leaves_out_what_few_programs_use():
    code = """
        import sys, numpy
        before = set(sys.modules)
        import mmstore
        print(*set(sys.modules) - before)
    """
    imported = set(run_python(code).stdout.split())
    assert "mmstore.api.store" in imported
    assert not imported & {"gzip", "shutil", "socket", "tempfile"}


def test_an_exit_handler_can_be_the_first_to_import(tmp_path):
    code = """
        import atexit, sys, threading

        @atexit.register
        def last():
            import numpy as np, mmstore as mm
            mm.Checkpoints(sys.argv[1]).save(7, {"w": np.ones(2)}, wait=False)
    """
    assert run_python(code, tmp_path).stderr == ""
    assert mm.Checkpoints(tmp_path).load(7)["w"].tolist() == [1, 1]


def test_an_exit_handler_can_make_the_first_save_to_a_url(tmp_path):
    """fsspec needs a module of the standard library that cannot be imported by then."""
    code = """
        import atexit, sys, numpy as np, mmstore as mm
        atexit.register(mm.save, {"w": np.ones(2)}, f"file://{sys.argv[1]}/a.mms")
    """
    assert run_python(code, tmp_path).stderr == ""
    assert mm.load(tmp_path / "a.mms")["w"].tolist() == [1, 1]
