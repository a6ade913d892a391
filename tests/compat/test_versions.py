"""Which versions a version range holds, for the caps, the rules and the harness alike."""

import pytest
from packaging.specifiers import SpecifierSet

from regraft.core import caps
from regraft.rewriting import Rule
from regraft_compat import versions


@pytest.mark.parametrize(
    ("version", "specifier", "inside"),
    [
        ("1.2.0.dev0", ">=1.2.0", True),
        ("1.2.0.dev0", "<1.2.0", False),
        ("1.2.0rc1", "==1.2.0", True),
        ("1.2.0rc1.post1", "<=1.2.0", True),
        ("1.2.0.dev3+g1a2b3c", "==1.2.0", True),
        ("1.2.0+cu128", "<=1.2.0", True),
        ("1.2.0+cu128", ">1.2.0", False),
        ("1.2.0+cpu", "==1.2.0+cpu", True),
        ("1.2.0.post1", "<=1.2.0", False),
        ("1.2.0.post1", ">=1.2.0,<1.2.1", True),
        ("1.2.0.post1", ">=1.2.0.post1", True),
        ("1.2.0.post1.dev0", "==1.2.0.post1", True),
        ("1.2.0", ">=1.2.0.post1", False),
        ("1.2.0.dev0", "", True),
        ("1.2.0rc1", "==1.2.0rc1", True),
        ("1.2.0rc1", ">=1.2.0rc2", False),
    ],
)
def test_a_build_counts_as_its_release_and_a_post_release_as_a_later_one(version, specifier, inside):
    rule = Rule(name="rule", target="lib.f", version_range=specifier, anchor="a", replacement="b", why="")
    assert caps.within(version, specifier) is inside
    assert caps.within(version, SpecifierSet(specifier)) is inside
    assert rule.covers(version) is inside


@pytest.mark.parametrize(
    ("version", "above"),
    [("0.9", False), ("1.2.0rc1", False), ("1.2.0+cpu", False), ("1.2.0.post1", True), ("1.2.1.dev0", True)],
)
def test_what_is_above_the_cap(monkeypatch, version, above):
    monkeypatch.setattr(caps, "supported", lambda: {"lib": SpecifierSet(">=1.0,<=1.2.0")})
    assert caps.above_cap("lib", version) is above


def test_several_ranges_have_gaps_and_one_cap():
    specifier = versions.either(["~=2.1.0", "==1.0", ">=1.2,<2", ">=1.2,<2,!=1.5"])
    inside = [v for v in ("0.9", "1.0", "1.1", "1.5", "2.0", "2.1.7", "2.2") if caps.within(v, specifier)]
    assert inside == ["1.0", "1.5", "2.1.7"]
    assert (versions.ceiling(specifier), str(versions.bottom(specifier))) == ("<2.2", "1.0")
    assert [caps.within(v, versions.floor(specifier)) for v in ("1.1", "2.0", "3.0")] == [False, False, True]
    assert versions.all_of([specifier, ">=1.9"]).count("||") == 1
    assert versions.all_of(["<2", ">=2"]) is None
