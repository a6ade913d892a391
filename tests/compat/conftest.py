import os

import platformdirs
import pytest

from compat.commands import Project
from compat.index_server import IndexServer
from regraft_compat.cli import shared
from regraft_compat.sources import http


@pytest.fixture(autouse=True)
def _no_workers_under_pytest(monkeypatch):
    monkeypatch.setattr(shared, "usable_processes", lambda: 1)


@pytest.fixture
def index():
    server = IndexServer()
    yield server
    server.close()


@pytest.fixture
def project(tmp_path, index, monkeypatch):
    project = Project(tmp_path / "app", tmp_path / "cache", index.url)
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setattr(http, "_FIRST_PAUSE_S", 0)
    return project


@pytest.fixture
def on_real_index(tmp_path, monkeypatch):
    """Shares the user's cache, which `nox -s compat` has usually filled."""
    cache = os.environ.get("REGRAFT_CACHE_DIR") or platformdirs.user_cache_path("regraft")
    project = Project(tmp_path / "app", cache, None)
    monkeypatch.chdir(project.folder)
    return project
