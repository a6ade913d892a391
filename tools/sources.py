"""The digests that ship in the package: of the relied-on source in each validated release."""

from regraft.trainers import TRAINERS
from regraft.upstream.sources import validated
from regraft_compat.checks.training import FURTHER_SUITES
from regraft_compat.claims.validated import digests_by_optimization
from regraft_compat.project.config import for_checking
from regraft_compat.sources.catalog import Access, Catalog
from tools import ROOT, results


def validated_digests() -> str:
    """The text of `validated.FILE`."""
    catalog = Catalog(for_checking(start=ROOT).packages, Access())
    trainers: dict[str, dict[str, validated.Digests]] = {spec.target: {} for spec in TRAINERS.values()}
    further = [results.read(results.RESULTS / suite) for suite in FURTHER_SUITES]
    recorded = results.read(results.RESULTS)
    failed = {name for suite in (recorded, *further) for name in suite if not suite[name]["passed"]}
    for name, result in recorded.items():
        if failed & {name, name.partition("+")[0]}:  # other dependencies do not make up for its own
            continue
        version, trainers_run = result["versions"]["trl"], {case["trainer"] for case in result["cases"]}
        for spec in (spec for spec in TRAINERS.values() if spec.name in trainers_run):
            if found := digests_by_optimization(spec, catalog.find("trl", version), catalog.cache):
                trainers[spec.target][version] = frozenset().union(*found.values())
    return validated.serialised(trainers)
