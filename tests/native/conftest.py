import pytest

from qjax.native import library


@pytest.fixture(scope="session")
def kernels():
    try:
        library.compiler()
    except library.BuildError:
        pytest.skip("no C++ compiler")
    return library.load()
