import pytest

from regraft import notices
from regraft.scoring.gpu import selfcheck


@pytest.fixture(autouse=True)
def unchecked_kernels():
    """Tests swap the kernels, so no verdict may outlive one."""
    yield
    selfcheck.forget()
    notices.clear()
