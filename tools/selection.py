"""Which of the locked releases to train on. A new lock or a new rule needs no edit here."""

from regraft.patching import PATCHES

OLDER_ANCHORS = ("0.22.2", "0.27.1", "1.0.0")


def anchors(locked: list[str]) -> list[str]:
    """The releases that CI trains. `locked` is oldest first."""
    return [*OLDER_ANCHORS, locked[-1]]


def eras(locked: list[str]) -> list[str]:
    """The anchors, the oldest release, and a few more, so that every rule for TRL applies on one of them."""
    chosen = {locked[0], *anchors(locked)}
    rules = (rule for patch in PATCHES for rule in patch.rules if rule.package == "trl")
    ranges = filter(None, ([release for release in locked if rule.covers(release)] for rule in rules))
    # The last release of the range that ends first is in as many other ranges as any of its releases.
    for covered in sorted(ranges, key=lambda covered: locked.index(covered[-1])):
        if chosen.isdisjoint(covered):
            chosen.add(covered[-1])
    return sorted(chosen, key=locked.index)
