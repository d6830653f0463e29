"""The quick suite, which `pytest` runs unless it is given `--all`, a path, `-k` or `-m`.

It skips the files in `SLOW` without importing them, and any test that imports an absent package.
"""

from fnmatch import fnmatch

import pytest

# Each takes several seconds, in other processes, other frameworks, compilers or fuzzing.
SLOW = {
    ".": "bench docs lightning promises testing",
    "api": "delta_bases file_refusals follow follow_processes handlers imports remote*",
    "checkpoints": "incremental open_files power_cuts ranks resume_example",
    "cli": "deltas processes",
    "copy": "gather large_loads",
    "dcp": "jobs",
    "formats": "cntk distcp fuzz hdf5 hub_writing library_formats pickle_limits sharded streaming"
    " narrow_dtypes systems tensorflow unknown_entries zarr_*",
    "gpu": "command devices files jax networks",
    "hf": "*",
    "kernels": "codec every_executor executor gather onednn_bytes processes scaling",
    "kernels/cuda": "*",
    "native": "coded_damage costs damage interrupts kills power_cuts state_machine",
    "real": "*",
    "state": "jax_and_keras many_layers quantized",
    "tensor": "like_memmap",
    "training": "frozen_files kills power_cuts snapshots tables",
}
_REMEDY = "install the extra `test-all`, and run `pytest --all`"


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too")


def pytest_configure(config):
    is_chosen = config.args_source == config.ArgsSource.ARGS
    if not (is_chosen or config.option.all or config.option.keyword or config.option.markexpr):
        config.pluginmanager.register(Quick())


class Quick:
    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        if isinstance(collector, pytest.Module):
            collector.collect = _skipping(collector.collect, collector)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        try:
            return (yield)
        except Exception as error:
            _skip_for(error)

    pytest_runtest_setup = pytest_runtest_call


def _skipping(collect, module):
    def collect_or_skip():
        if _is_slow(module.path, module.config.rootpath / "tests"):
            pytest.skip(f"a slow file; {_REMEDY}")
        try:
            return list(collect())
        except (ModuleNotFoundError, module.CollectError) as error:
            _skip_for(error)

    return collect_or_skip


def _is_slow(path, tests):
    folder = path.parent.relative_to(tests).as_posix() if path.is_relative_to(tests) else None
    return any(fnmatch(path.name, f"test_{name}.py") for name in SLOW.get(folder, "").split())


def _skip_for(error):
    """Skip if `error` is for want of another project's package, and otherwise raise it."""
    cause = error
    while cause and not isinstance(cause, ModuleNotFoundError):
        cause = cause.__cause__ or cause.__context__
    if not cause or str(cause.name).partition(".")[0] in ("mmstore", "tests", "bench"):
        raise error
    pytest.skip(f"{cause}; {_REMEDY}")
