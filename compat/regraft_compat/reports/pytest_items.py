"""The results of a check as pytest's tests."""

import os
from pathlib import Path
from typing import Any

import pytest

from regraft_compat.checks.check import Result, check
from regraft_compat.claims.evaluation import Evaluator
from regraft_compat.errors import BadUsage
from regraft_compat.project.config import for_checking
from regraft_compat.reports.document import printable
from regraft_compat.sources.catalog import Access, Catalog


class PinTests:
    @pytest.hookimpl(tryfirst=True)  # before -k and -m select
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> None:
        options, folder = session.config.option, os.environ.get("REGRAFT_CACHE_DIR")
        try:
            config = for_checking(start=session.config.rootpath)
            access = Access(cache_dir=Path(folder) if folder else None, project=config.declarations.indexes)
            evaluator = Evaluator(Catalog(config.packages, access))
            report = check(
                config, evaluator, (), config.read_against(options.regraft_against), options.regraft_strict
            )
        except BadUsage as error:
            raise pytest.UsageError(str(error)) from None
        for warning in report.warnings:
            session.warn(pytest.PytestWarning(warning))
        for result in report.results:
            name = printable(f"{result.pin}[{result.package}-{result.version}]")
            item = PinTest.from_parent(
                session, name=name, nodeid=f"regraft::{name}", result=result, strict=report.strict
            )
            session.config.hook.pytest_itemcollected(item=item)
            items.append(item)


class PinTest(pytest.Item):
    def __init__(self, *, result: Result, strict: bool, **node: Any) -> None:
        super().__init__(**node)
        self._result, self._strict = result, strict
        self.add_marker("regraft")

    def runtest(self) -> None:
        result, message = self._result, printable(self._result.message)
        if result.status == "expected":
            pytest.xfail(message)
        if result.is_warning(self._strict):
            self.warn(pytest.PytestWarning(f"above the cap: {message}"))
            pytest.xfail(f"above the cap: {message}")
        if result.status != "ok":
            pytest.fail(f"{result.status}: {message}", pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.config.rootpath, 0, self.name
