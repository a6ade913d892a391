"""Match the recipes that no command names with the parsers whose fields they use."""

import re
from collections import defaultdict
from collections.abc import Iterable

from regraft_compat.claims.evaluation import Claim, Evaluator
from regraft_compat.claims.options import Fields
from regraft_compat.errors import Unavailable
from regraft_compat.kinds import Kind
from regraft_compat.scanning.inventory import Recipe, Usage
from regraft_compat.scanning.recipes.parsers import Parser, any_of

_LIKELY, _CERTAIN = 0.5, 0.8  # of a recipe's keys


def with_recipes(evaluator: Evaluator, source: Usage) -> Usage:
    """The whole of a project's usage, each use restricted to the releases that it is declared to need."""
    _add_recipes(evaluator, source)
    source.uses = [*map(source.restricted, source.uses)]
    return source


def _add_recipes(evaluator: Evaluator, source: Usage) -> None:
    recipes, source.recipes = source.recipes, []
    try:
        fields = _fields(evaluator, {name for r in recipes for p in r.candidates for name in p.classes})
    except Unavailable as error:
        source.unread.append(f"recipes cannot be matched with scripts: {error}")
        return
    for recipe in recipes:
        best, share = _best_fits(recipe, fields)
        if share < _LIKELY:
            source.leave_recipe(recipe.file, recipe.named)
            continue
        parser = best[0] if len(best) == 1 else any_of(best)
        source.uses += parser.uses(recipe.settings, flags=False, certain=share >= _CERTAIN)
        source.read.add(recipe.file)


def _fields(evaluator: Evaluator, classes: Iterable[str]) -> dict[str, set[str]]:
    """In the oldest, the middle and the newest release: the match must not depend on which are checked."""
    claims: dict[str, list[Claim]] = defaultdict(list)
    for claim in map(Fields, sorted(classes)):
        claims[evaluator.package_of(claim)].append(claim)
    tracked = {package: evaluator.catalog.tracked(package) for package in claims}
    questions = {rs[n]: claims[package] for package, rs in tracked.items() for n in (0, len(rs) // 2, -1)}
    fields: dict[str, set[str]] = defaultdict(set)
    for verdicts in evaluator.ask_all(questions).values():
        for asked, verdict in verdicts.items():
            if verdict.kind == Kind.FAULT:
                raise Unavailable(verdict.message)
            fields[asked.symbol].update(verdict.value or ())
    return fields


def _best_fits(recipe: Recipe, fields: dict[str, set[str]]) -> tuple[list[Parser], float]:
    """With the share of the keys that they take. A script's name in the recipe's path settles a tie."""
    words = set(re.findall("[a-z0-9]+", recipe.file.lower()))

    def fit(parser: Parser) -> tuple[int, int]:
        taken = parser.own.union(*(fields[name] for name in parser.classes))
        name = re.findall("[a-z0-9]+", parser.scripts[0].lower())
        return sum(setting.name in taken for setting in recipe.settings), len(words.intersection(name))

    fits = {parser: fit(parser) for parser in recipe.candidates}
    best = max(fits.values())
    return [parser for parser in fits if fits[parser] == best], best[0] / len(recipe.settings)
