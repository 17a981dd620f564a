import pytest

from qjax.native import library
from support import needs


@pytest.fixture(scope="session")
def kernels():
    try:
        library.compiler()
    except library.BuildError:
        needs.missing("no C++ compiler")
    return library.load()
