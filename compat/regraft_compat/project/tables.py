"""Read the tables of a configuration file, with errors that name the file, the key and the nearest one."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, get_args, get_origin

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from regraft.rewriting.matching import parse_anchor
from regraft_compat.claims.evaluation import Claim
from regraft_compat.claims.names import Anchor, Default
from regraft_compat.claims.overrides import Override, parse_parameters
from regraft_compat.claims.pins import KINDS, Pin, label
from regraft_compat.errors import BadUsage, nearest_hint
from regraft_compat.project.pin_forms import COMBINING_KEYS, read_forms

_PIN_KEYS: dict[str, type] = dict.fromkeys(("name", "kind", "why", "window", "only"), str)
_PIN_KEYS |= {"any_of": list, "all_of": list, "if": object, "then": object}
_TYPE_NAMES = {str: "a string", int: "a whole number", bool: "true or false", list: "a list", dict: "a table"}


@dataclasses.dataclass(frozen=True)
class Place:
    file: Path
    table: str = ""

    def inside(self, key: str) -> "Place":
        return Place(self.file, f"{self.table}.{key}".lstrip("."))

    def fail(self, problem: str) -> NoReturn:
        raise BadUsage(f"{self.file}: {self.table}{': ' if self.table else ''}{problem}")

    def check(
        self, table: object, keys: Mapping[str, type], required: tuple[str, ...] = ()
    ) -> dict[str, Any]:
        if not isinstance(table, dict):
            self.fail("expected a table")
        for key, value in table.items():
            if key not in keys:
                self.fail(f"unknown key {key!r}{nearest_hint(key, keys, 0)}")
            if keys[key] is not object and type(value) is not keys[key]:
                self.fail(f"{key} must be {_TYPE_NAMES[keys[key]]}, not {value!r}")
        for key in required:
            if key not in table:
                self.fail(f"the key {key!r} is missing")
        return table

    def version_range(self, table: Mapping[str, Any], key: str) -> str:
        try:
            SpecifierSet(table.get(key, ""))
        except InvalidSpecifier:
            self.fail(f"{key} = {table[key]!r} is not a version specifier such as '>=0.20,<1'")
        return table.get(key, "").strip()

    def strings(self, table: Mapping[str, Any], key: str) -> list[str]:
        if not all(isinstance(item, str) for item in table.get(key, [])):
            self.fail(f"{key} must be a list of strings")
        return table.get(key, [])


def read_pin(table: object, place: Place) -> Pin:
    if not isinstance(table, dict):
        place.fail("expected a table")
    shared = {key: value for key, value in table.items() if key not in _PIN_KEYS or key == "kind"}
    place.check({key: value for key, value in table.items() if key not in shared}, _PIN_KEYS)
    combined = {key: table[key] for key in COMBINING_KEYS if key in table}
    forms = read_forms(shared | combined, lambda keys: _read_claim(keys, place), place.fail)
    holds, needed = (place.version_range(table, key) for key in ("window", "only"))
    return Pin(table.get("name", label(forms[0])), forms, "pins", table.get("why", ""), holds, needed)


def _read_claim(table: dict[str, Any], place: Place) -> Claim:
    kind = table.pop("kind", "exists")
    if not isinstance(kind, str) or kind not in KINDS:
        place.fail(f"unknown kind {kind!r}{nearest_hint(str(kind), KINDS, 0)}")
    fields = dataclasses.fields(KINDS[kind])
    keys = {field.name: _toml_type(field.type) for field in fields}
    place.check(table, _PIN_KEYS | keys, tuple(f.name for f in fields if f.default is dataclasses.MISSING))
    place.check(table, keys)
    if not all(part.isidentifier() for part in table["symbol"].split(".")):
        place.fail(f"symbol = {table['symbol']!r} is not a dotted name")
    table |= {key: tuple(place.strings(table, key)) for key in table if keys[key] is list}
    claim = KINDS[kind](**table)
    try:
        if isinstance(claim, Anchor):
            if sum(map(bool, (claim.text, claim.regex, claim.code))) != 1:
                place.fail("an anchor needs exactly one of text, regex and code")
            re.compile(claim.regex)
            parse_anchor(claim.code or "pass")
        elif isinstance(claim, Override):
            parse_parameters(claim.parameters)
        elif isinstance(claim, Default):
            parse_anchor(claim.value)
    except (SyntaxError, ValueError, re.error) as error:
        place.fail(f"this {kind} pin is not valid Python: {error}")
    return claim


def _toml_type(annotation: Any) -> type:
    return list if get_origin(annotation) is tuple else next(iter(get_args(annotation)), annotation)


def pin_table(pin: Pin) -> dict[str, Any]:
    """The inverse of `read_pin`, for a pin with one form."""
    (claim,) = pin.forms
    kind = next(name for name, cls in KINDS.items() if type(claim) is cls)
    given = {f.name: v for f in dataclasses.fields(claim) if (v := getattr(claim, f.name)) != f.default}
    table = {"kind": kind, **{key: list(v) if isinstance(v, tuple) else v for key, v in given.items()}}
    named = {"name": pin.name} if pin.name != label(claim) else {}
    return named | table | {key: value for key in ("only", "why") if (value := getattr(pin, key))}
