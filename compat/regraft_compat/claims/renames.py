"""An attribute that still exists, although some of its uses now go by another name.

regraft would then read a value that TRL no longer sets, or no longer heeds. This is a guess.
"""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from packaging.version import Version

from regraft.core.caps import within
from regraft.trainers import TRAINERS
from regraft.upstream.sources import validated
from regraft.upstream.sources.outlines import Outline
from regraft_compat.claims.evaluation import HOLDS, Claim, Context, Verdict
from regraft_compat.claims.validated import published, reading
from regraft_compat.kinds import Kind
from regraft_compat.sources.files import Release
from regraft_compat.symbols import syntax


@dataclass(frozen=True, kw_only=True)
class NotRenamed(Claim):
    """Against the last validated release, no line has only a new name in place of one of the attributes."""

    attributes: tuple[tuple[str, str], ...]  # dotted names, with their version ranges
    knowledge: str

    def evaluate(self, context: Context) -> Verdict:
        release = context.release
        versions = {Version(v) for s in TRAINERS.values() for v in validated.validated_releases(s.target)}
        earlier = [version for version in versions if within(release.version, f">={version}")]
        if not earlier or (base := published(context, str(max(earlier)))).id == release.id:
            return HOLDS
        by_owner: dict[str, set[str]] = {}
        for symbol, specifier in self.attributes:
            owner, _, name = symbol.rpartition(".")
            if within(release.version, specifier):
                by_owner.setdefault(owner, set()).add(name)
        renames = {
            problem: None
            for owner in by_owner
            if owner.startswith(f"{self.module}.")
            for problem in _renames(owner, _uses(owner, by_owner), base, release)
        }
        return Verdict(False, "\n".join(renames), Kind.RENAMED) if renames else HOLDS


def _uses(owner: str, by_owner: Mapping[str, set[str]]) -> re.Pattern[str]:
    """How the class's own code spells the attributes that regraft reads."""
    inherited = "transformers.TrainingArguments" if owner.endswith("Config") else "transformers.Trainer"
    holders = {"self": by_owner[owner] | by_owner.get(inherited, set())}
    if owner.endswith("Trainer"):
        config = owner.removesuffix("Trainer") + "Config"
        holders["args"] = by_owner.get(config, set()) | by_owner.get("transformers.TrainingArguments", set())
        generation = (names for name, names in by_owner.items() if name.endswith(".VLLMGeneration"))
        holders["vllm_generation"] = set().union(*generation)
    choices = (
        rf"(?<=\b{holder}\.)(?:{'|'.join(sorted(names))})\b" for holder, names in holders.items() if names
    )
    return re.compile("|".join(choices))


def _renames(owner: str, uses: re.Pattern[str], old: Release, new: Release) -> Iterator[str]:
    before, after = _modules(old, owner), _modules(new, owner)
    if [module.lines for module in before] == [module.lines for module in after]:
        return
    was, now = (sum(map(_statements, modules), Counter[str]()) for modules in (before, after))
    known, added = set(re.findall(r"(?<=\.)\w+", " ".join(was))), "\n".join(now - was)
    for line in was - now:
        for name in dict.fromkeys(uses.findall(line)):
            same_but_name = r"(\w+)".join(map(re.escape, re.split(rf"\b{name}\b", line)))
            for match in re.finditer(f"^{same_but_name}$", added, re.MULTILINE):
                for other in (other for other in match.groups() if other not in known):
                    if re.search(rf"\.{other}\b", match[0]):
                        yield f"{name}, which regraft reads, may now be {other} in {owner}: {match[0]}"


def _modules(release: Release, owner: str) -> list[Outline]:
    with reading(release, owner) as cls:
        return list(dict.fromkeys(statement.module for statement in cls.lineage))


@lru_cache(16)
def _statements(module: Outline) -> Counter[str]:
    """One a line, however they were wrapped."""
    with syntax.PARSER:
        return Counter(map(str.strip, ast.unparse(syntax.parse("\n".join(module.lines))).split("\n")))
