"""`pytest --regraft` adds a test for each pin and release. Without the flag it does and imports nothing."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("regraft", "upstream compatibility")
    group.addoption("--regraft", action="store_true", help="add a test for each pin and upstream release")
    group.addoption(
        "--regraft-against", action="append", default=[], metavar="PACKAGE=RELEASE", help="only this release"
    )
    group.addoption("--regraft-strict", action="store_true", help="a break above the cap fails")


def pytest_configure(config: pytest.Config) -> None:
    if (
        config.getoption("regraft")
        or config.getoption("regraft_against")
        or config.getoption("regraft_strict")
    ):
        from regraft_compat.reports.pytest_items import PinTests

        config.addinivalue_line("markers", "regraft: a pin checked on one upstream release")
        config.pluginmanager.register(PinTests(), "regraft-pins")
