"""The `gpu` marker runs a test on the simulated CUDA device. Its keywords are the launcher's options.

The device must exist before torch is imported. So the marked tests run in a second pytest, one for each
description of a device, and their reports are passed on as if they had run here.
"""

import dataclasses
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

_REPORTS = pytest.StashKey[dict]()
_OUTPUT = pytest.StashKey[str]()


def pytest_addoption(parser):
    parser.addoption(
        "--gpu-reports", type=Path, help="run `gpu` tests in this process, and report to this file"
    )


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "gpu(gpus, capability, memory, kernels): run on the simulated CUDA device"
    )
    if path := config.getoption("gpu_reports", None):
        config.pluginmanager.register(_OnDevice(config, path))


def why_there_is_no_device():
    if sys.platform != "linux":
        return "the simulated CUDA device needs Linux"
    if not shutil.which("g++"):
        return "the simulated CUDA device needs g++"
    if importlib.util.find_spec("torch"):
        from torch import version

        if not version.cuda and not version.hip:
            return None
    return "the simulated CUDA device needs a CPU build of torch"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_there_is_no_device()):
        pytest.skip(reason)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    if _device(item) is None or item.config.getoption("gpu_reports", None) or why_there_is_no_device():
        return None
    if _REPORTS not in item.stash:
        _run_on_device([other for other in item.session.items if _device(other) == _device(item)])
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    reports = item.stash[_REPORTS]
    for report in reports.values():
        item.ihook.pytest_runtest_logreport(report=report)
    if "teardown" not in reports:
        failure = f"The process on the simulated device ended before this test did.\n{item.stash[_OUTPUT]}"
        report = pytest.TestReport(item.nodeid, item.location, {}, "failed", failure, "call")
        item.ihook.pytest_runtest_logreport(report=report)
    item.session._setupstate.teardown_exact(nextitem)  # what earlier tests left set up for this one
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def pytest_terminal_summary(terminalreporter):
    skipped = [
        report
        for report in terminalreporter.stats.get("skipped", [])
        if "gpu" in getattr(report, "keywords", ())
    ]
    if skipped and (reason := why_there_is_no_device()):
        terminalreporter.write_line(f"{len(skipped)} tests of CUDA code were skipped: {reason}", yellow=True)


def _device(item):
    marker = item.get_closest_marker("gpu")
    return marker and sorted(f"--{name}={value}" for name, value in marker.kwargs.items())


def _run_on_device(items):
    config = items[0].config
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "reports.jsonl")
        path.touch()
        command = [
            sys.executable,
            "-m",
            "tools.simulated_cuda",
            *_device(items[0]),
            sys.executable,
            "-m",
            "pytest",
        ]
        command += ["-q", "-p", "no:cacheprovider", f"--basetemp={folder}/tests", f"--gpu-reports={path}"]
        done = subprocess.run(
            [*command, f"--tb={config.getoption('tbstyle')}", *(item.nodeid for item in items)],
            cwd=config.rootpath,
            env=os.environ | {"USE_HUB_KERNELS": "0", "PYTEST_ADDOPTS": ""},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        lines = path.read_text().splitlines()
    reports = [
        config.hook.pytest_report_from_serializable(config=config, data=json.loads(line)) for line in lines
    ]
    for report in reports:
        if isinstance(report.longrepr, list):  # a skip's place and reason, which JSON made a list
            report.longrepr = tuple(report.longrepr)
    for item in items:
        item.stash[_REPORTS] = {report.when: report for report in reports if report.nodeid == item.nodeid}
        item.stash[_OUTPUT] = f"Exit status {done.returncode}:\n{done.stdout[-4000:]}"


class _OnDevice:
    def __init__(self, config, path):
        self._config, self._path = config, path

    def pytest_runtest_logreport(self, report):
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        with self._path.open("a") as file:
            print(json.dumps(data), file=file)

    @pytest.fixture
    def simulator(self):
        """The module `simulated_cuda`. A test that asks for it may end in a fatal error."""
        module = sys.modules["simulated_cuda"]
        yield module
        module.recover()

    @pytest.fixture
    def references(self, simulator, monkeypatch):
        """As `--kernels reference`, without another process."""
        native = simulator.library.native
        monkeypatch.setattr(native, "settings", dataclasses.replace(native.settings, kernels="reference"))
        return simulator.references.TABLE

    @pytest.fixture(autouse=True)
    def working_gpu(self):
        """Fail the test that hides a fatal error, and not the next one."""
        import torch

        yield
        try:
            torch.cuda.synchronize()
        finally:
            sys.modules["simulated_cuda"].recover()
