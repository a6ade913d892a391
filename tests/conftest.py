import gc
import os
import sys
from importlib import metadata

import pytest

import regraft

pytest_plugins = ["launching", "on_gpu", "sampled"]

# Tiny models run fastest on one thread, and nothing here should report to the Hub.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")

# Its stock head is a Triton kernel, with no other form for a CPU. Triton reads this as it is imported.
if any(found.version == "1.15.0" for found in metadata.distributions(name="trl")):
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_addoption(parser):
    parser.addoption("--as-gpu", action="store_true", help="run every test with REGRAFT_AS_GPU=1")
    parser.addoption("--cases", type=int, default=2, help="how many random combinations to train")
    parser.addoption("--cases-seed", type=int, default=0, help="from which they are drawn")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing torch and transformers makes many objects and no garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def stock_process(monkeypatch, pytestconfig):
    """A test starts without regraft's variables, and leaves TRL unpatched."""
    monkeypatch.delenv("REGRAFT_DISABLE", raising=False)
    monkeypatch.delenv("REGRAFT_STRICT", raising=False)
    monkeypatch.setenv("REGRAFT_AS_GPU", str(int(pytestconfig.getoption("as_gpu"))))
    yield
    regraft.unpatch()
    if memory := sys.modules.get("regraft.engine.memory"):
        memory._accounts.clear()  # a share that has run out stays lowered


@pytest.fixture
def as_gpu(monkeypatch):
    monkeypatch.setenv("REGRAFT_AS_GPU", "1")


@pytest.fixture(autouse=True)
def quick_collections():
    """Every `train()` collects garbage. Walking all that torch imported would be half of its time."""
    gc.freeze()
