"""Training results, as they are stored in matrix/training/."""

import json
import subprocess
import tomllib
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from packaging.version import Version

from regraft_compat.checks.training import OWN_RESULT
from tools import ROOT

RESULTS = ROOT / "matrix" / "training"
SCHEMA = 1
STACK = ("trl", "transformers", "peft", "accelerate", "torch")

Result = dict[str, Any]


def recorded_cases(junit: Path) -> list[dict[str, Any]]:
    """Each test that described itself in a `case` property, with its outcome."""
    cases = []
    for test in ElementTree.parse(junit).iter("testcase"):
        for described in test.iterfind("properties/property[@name='case']"):
            passed = test.find("failure") is None and test.find("error") is None
            cases.append(json.loads(described.get("value", "")) | {"passed": passed})
    return cases


def logged_cases(log: Path) -> list[dict[str, Any]]:
    """A sweep's last outcome for each name and trainer. A line that an interruption cut off is left out."""
    found = (json.loads(line) for line in log.read_text("utf-8").splitlines() if line.endswith("}"))
    return list({(case["name"], case["trainer"]): case for case in found}.values())


def maker() -> dict[str, str]:
    """regraft's version and commit. The commit ends in "-dirty" if code or tests have uncommitted edits."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()

    edits = git("status", "--porcelain", "--", "patches", "tests/parity", "tools/sweep", ":!*.json")
    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    return {OWN_RESULT: version, "commit": git("rev-parse", "--short", "HEAD") + "-dirty" * bool(edits)}


def write(
    path: Path, versions: dict[str, str], made_by: dict[str, str], passed: bool, cases: list[dict[str, Any]]
) -> None:
    """One case a line, so that a change reads well in a diff."""
    head = json.dumps({"schema": SCHEMA, "versions": versions, **made_by, "passed": passed})
    rows = ",\n".join(f"  {json.dumps(case)}" for case in cases)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{head[:-1]}, "cases": [\n{rows}\n]}}\n', "utf-8")


def read(folder: Path) -> dict[str, Result]:
    """By file name without its ending, oldest release first."""
    results = {path.stem: json.loads(path.read_text("utf-8")) for path in sorted(folder.glob("trl-*.json"))}
    for name, result in results.items():
        if result.get("schema") != SCHEMA:
            raise ValueError(f"{folder / name}.json has schema {result.get('schema')}, not {SCHEMA}")
    return dict(sorted(results.items(), key=lambda item: Version(item[1]["versions"]["trl"])))
