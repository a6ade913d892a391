"""The releases that a project's range allows."""

from regraft.core.caps import within
from regraft_compat.checks.check import supported_and_newer
from regraft_compat.claims.evaluation import Evaluator
from regraft_compat.errors import Unavailable
from regraft_compat.sources.files import Release


def supported(evaluator: Evaluator, name: str) -> list[Release]:
    window = evaluator.catalog.packages[name].supported
    releases = [
        release for release in supported_and_newer(evaluator.catalog, name) if within(release.version, window)
    ]
    releases = releases or [
        release for release in evaluator.catalog.stable(name) if within(release.version, window)
    ]
    if not releases:
        raise Unavailable(f"the index has no release of {name}{window}, which the project requires")
    return releases
