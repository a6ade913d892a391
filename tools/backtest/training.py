"""The half that trains: a release's source, under a regraft that knows only the releases before it."""

import multiprocessing
import sys
import tempfile
from pathlib import Path

from regraft import patching
from regraft.trainers import TRAINERS
from regraft.upstream import releases
from regraft.upstream.sources import validated
from tools import forks
from tools.backtest.fitting import validated_until
from tools.uv import uv


def outcomes(version: str, previous: str, trainers: list[str]) -> dict[str, forks.Outcome]:
    with tempfile.TemporaryDirectory(prefix="regraft-backtest-") as folder:
        root = Path(folder).resolve()
        uv("pip", "install", "--no-deps", "--python", sys.executable, "--target", root, f"trl=={version}")
        # Every version range, of a rule, a view or a fact, is then read as for the previous release.
        described = root / f"trl-{version}.dist-info" / "METADATA"
        described.unlink()  # it is a link into uv's cache
        described.write_text(f"Name: trl\nVersion: {previous}\n")
        earlier = {spec.target: validated_until(spec, previous) for spec in TRAINERS.values()}
        (root / validated.FILE.name).write_text(validated.serialised(earlier))
        try:
            return forks.forked(root, _train, root, previous, trainers)
        except multiprocessing.TimeoutError:
            return dict.fromkeys(trainers, forks.Outcome("differs", f"no end after {forks.TIME_LIMIT} s"))


def _train(root: Path, previous: str, trainers: list[str]) -> dict[str, forks.Outcome]:
    validated.FILE = root / validated.FILE.name
    validated.validated_releases.cache_clear()
    assert releases.installed() == patching.installed_versions()["trl"] == previous
    return {trainer: forks.compare(forks.users_case(trainer, seed=0)) for trainer in trainers}
