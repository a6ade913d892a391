"""The forms of a pin that combine others: `any_of`, `all_of`, and `if` with `then`."""

from collections.abc import Callable
from typing import Any, NoReturn

from regraft_compat.claims.dependencies import DependencyImports
from regraft_compat.claims.evaluation import Claim
from regraft_compat.claims.logic import AllOf, AnyOf, Implies

COMBINING_KEYS = ("any_of", "all_of", "if", "then")
_DEEPEST = 8


def read_forms(
    table: dict[str, Any], read_claim: Callable[[dict[str, Any]], Claim], fail: Callable[[str], NoReturn]
) -> tuple[Claim, ...]:
    """Those of which one must hold. A part takes the keys around it, such as `kind`, if it lacks them."""

    def read(form: object, around: dict[str, Any], depth: int) -> Claim:
        given: dict[str, Any] = form if isinstance(form, dict) else {"symbol": form}
        keys = around | {key: value for key, value in given.items() if key not in COMBINING_KEYS}
        if depth > _DEEPEST:
            fail(f"its forms are nested more than {_DEEPEST} deep")
        if len(given.keys() & {"any_of", "all_of", "then"}) > 1:
            fail("a form has only one of any_of, all_of and then; put one inside the other")
        if "if" in given:
            # The keys around it describe what must hold, not the condition.
            condition = read(given["if"], {}, depth + 1)
            rest = {key: value for key, value in given.items() if key not in ("if", "then")}
            then = read(given["then"], keys, depth + 1) if "then" in given else read(rest, around, depth + 1)
            return Implies(symbol_of([condition, then], True), condition=condition, then=then)
        if "then" in given:
            fail("then needs an if")
        for key, combination in (("any_of", AnyOf), ("all_of", AllOf)):
            if key in given and (key, given[key]) != ("any_of", []):  # schema 1 lets that mean none
                if not (isinstance(given[key], list) and given[key]):
                    fail(f"{key} must be a list of names or tables")
                parts = [read(part, keys, depth + 1) for part in given[key]]
                return combination(symbol_of(parts, depth > 0 or key == "all_of"), parts=tuple(parts))
        return read_claim(keys)

    def symbol_of(parts: list[Claim], is_nested: bool) -> str:
        if len({part.module for part in parts}) > 1:
            fail("all forms in any_of, all_of, if and then must be in one package")
        if is_nested and any(isinstance(part, DependencyImports) for part in parts):
            fail("a companion pin cannot be part of all_of or if; give it a pin of its own")
        return parts[-1].symbol

    whole = read(table, {}, 0)
    return whole.parts if isinstance(whole, AnyOf) else (whole,)
