import pytest

from mmstore.formats.hdf5.library import running_child


@pytest.fixture(scope="module")
def _hdf5_child():
    held = []
    yield held
    held.clear()


@pytest.fixture
def hdf5_child(_hdf5_child):
    """Keep the process that runs libhdf5 between tests, since it is slow to start."""
    _hdf5_child[:] = [running_child("a test")]
    return _hdf5_child
