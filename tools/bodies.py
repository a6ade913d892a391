"""The digests that ship in the package: the relied-on bodies of each release that a trainer passed on."""

from regraft.trainers import TRAINERS
from regraft.upstream.bodies import trained
from regraft_compat.checks.training import FURTHER_SUITES
from regraft_compat.claims.validated import digests_by_optimization
from regraft_compat.project.config import for_checking
from regraft_compat.sources.catalog import Access, Catalog
from tools import ROOT, results


def trained_digests() -> str:
    """The text of `trained.FILE`."""
    catalog = Catalog(for_checking(start=ROOT).packages, Access())
    trainers: dict[str, dict[str, trained.Digests]] = {spec.target: {} for spec in TRAINERS.values()}
    further = [results.read(results.RESULTS / suite) for suite in FURTHER_SUITES]
    recorded = results.read(results.RESULTS)
    failed = {name for suite in (recorded, *further) for name in suite if not suite[name]["passed"]}
    for name, result in recorded.items():
        if failed & {name, name.partition("+")[0]}:  # other companions do not make up for its own
            continue
        version, trained_on = result["versions"]["trl"], {case["trainer"] for case in result["cases"]}
        for spec in (spec for spec in TRAINERS.values() if spec.name in trained_on):
            if found := digests_by_optimization(spec, catalog.find("trl", version), catalog.cache):
                trainers[spec.target][version] = frozenset().union(*found.values())
    return trained.serialised(trainers)
