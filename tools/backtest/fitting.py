"""The half that reads source: which of the previous release's rules and digests hold for the next one."""

from dataclasses import dataclass, replace
from typing import Literal

from packaging.version import Version

from regraft.core.caps import within
from regraft.patching import PATCHES
from regraft.trainers import TRAINERS, TrainerSpec
from regraft.upstream import views
from regraft.upstream.sources import validated
from regraft_compat.claims.evaluation import Claim, Evaluator
from regraft_compat.claims.names import Exists
from regraft_compat.claims.rewrites import Fits
from regraft_compat.claims.validated import digests_by_optimization
from regraft_compat.errors import Unavailable
from regraft_compat.sources.files import Release

Standing = Literal["refused", "new source", "known source"]


@dataclass(frozen=True)
class Fit:
    trainers: dict[str, Standing]  # of the scoring patch of each trainer that was patched before
    refused: dict[str, str]  # each patch that does not fit, and why


def fit(evaluator: Evaluator, release: Release, previous: str) -> Fit:
    # Under the previous number it gets that release's rules, and none that was written for itself.
    release = replace(release, version=previous)
    claims = {
        patch.name: Fits("trl", patch=patch, earlier=PATCHES[:place], required=False)
        for place, patch in enumerate(PATCHES)
    }
    refused = _failures(evaluator, release, claims)
    specs = [spec for spec in TRAINERS.values() if within(previous, spec.version_range)]
    for spec in specs:
        if gone := _failures(evaluator, release, _attributes(spec, previous)):
            refused |= {patch.name: f"it has no {', '.join(gone)}" for patch in spec.patches}
    standings: dict[str, Standing] = {
        spec.name: "refused" if spec.name in refused else _source(evaluator, spec, release) for spec in specs
    }
    return Fit(standings, refused)


def validated_until(spec: TrainerSpec, last: str) -> validated.Releases:
    known = validated.validated_releases(spec.target)
    return {version: digests for version, digests in known.items() if Version(version) <= Version(last)}


def _source(evaluator: Evaluator, spec: TrainerSpec, release: Release) -> Standing:
    found = digests_by_optimization(spec, release, evaluator.catalog.cache)
    earlier = validated_until(spec, release.version)
    is_new = any(validated.compare(digests, earlier).differing for digests in found.values())
    return "new source" if is_new else "known source"


def _attributes(spec: TrainerSpec, version: str) -> dict[str, Claim]:
    owners = f"trl.{spec.trainer_class}.", f"trl.{spec.config_class}."
    return {
        name.removeprefix("trl."): Exists(name, own=True)
        for name, version_range in views.attributes()
        if name.startswith(owners) and within(version, version_range)
    }


def _failures(evaluator: Evaluator, release: Release, claims: dict[str, Claim]) -> dict[str, str]:
    verdicts = evaluator.ask(release, claims.values())
    if unknown := [verdict.message for verdict in verdicts.values() if verdict.holds is None]:
        raise Unavailable(unknown[0])
    return {name: verdicts[claim].message for name, claim in claims.items() if not verdicts[claim].holds}
