import dataclasses
import functools

import pytest

from regraft.core import notices
from regraft.engine import device
from regraft.engine.kernels import selfcheck


@pytest.fixture(autouse=True)
def fresh_verdicts():
    yield
    selfcheck.forget()
    notices.clear()


@pytest.fixture
def use_kernels(monkeypatch):
    """A function that replaces entries in every device's table of kernels."""

    def use(**entries):
        table = device._table
        changed = functools.cache(lambda *key: dataclasses.replace(table(*key), **entries))
        monkeypatch.setattr(device, "_table", changed)

    return use
