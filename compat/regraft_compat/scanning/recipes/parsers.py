"""The dataclasses that a script parses its flags and its recipe into."""

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from regraft.trainers import TRAINERS
from regraft_compat.claims.names import Keyword
from regraft_compat.claims.options import Option, ServeFlag, dataclass_arguments
from regraft_compat.claims.strings import Accepts
from regraft_compat.scanning.values import Imported, LocalClass, Location, Thing, Upstream, Use, Value
from regraft_compat.symbols import syntax

_PARSERS = ("TrlParser", "HfArgumentParser")
_CONFIGS = {name: spec.config_class for name, spec in TRAINERS.items()}
_CHOICE = re.compile(r"(?!(?i:true|false|null)$)[A-Za-z][\w-]{0,39}")
_READ_RECIPES = {"parse_args_and_config", "parse_yaml_file", "parse_json_file", "parse_dict"}
_PASS_OVER = {"return_remaining_strings": True, "allow_extra_keys": True, "fail_with_unknown_args": False}


class Setting(NamedTuple):
    name: str
    where: Location
    values: tuple[str, ...]


@dataclass(frozen=True)
class Parser:
    scripts: tuple[str, ...]  # without their folders and suffixes
    classes: tuple[str, ...]  # upstream's; or the module of one of TRL's own scripts
    own: frozenset[str] = frozenset()  # the names that the project adds
    exact: bool = False  # it takes nothing else, and says so
    reads_recipes: bool = True

    def uses(self, settings: Iterable[Setting], flags: bool, certain: bool = True) -> Iterator[Use]:
        """Where a name may be meant for something else, it counts only if some release has it."""
        for name, where, values in settings:
            is_own = name in self.own or (flags and name.removeprefix("no_") in self.own)
            if self is VLLM_SERVE:
                yield Use(ServeFlag("vllm", keyword=name.replace("-", "_")), "member", True, where)
            elif self.classes and not is_own and (flags or name != "env"):
                claim = Option(self.classes[0], others=self.classes[1:], keyword=name, flag=flags)
                yield Use(claim, "call" if self.exact and certain else "member", True, where)
                for cls, value in product(self.classes, filter(_CHOICE.fullmatch, values)):
                    if not cls.islower():
                        accepts = Accepts(cls, keyword=name, value=value)
                        yield Use(accepts, "member", Keyword(cls, keyword=name), where)


VLLM_SERVE = Parser(("serve",), ())  # a plug-in may add flags


def of_trl_script(module: str) -> Parser:
    """What it does not take goes to the launcher. Its configs are named for their values and their bases."""
    name = module.rpartition(".")[2]
    configs = (f"trl.{_CONFIGS[name]}", "trl.ModelConfig") if name in _CONFIGS else ()
    return Parser((name,), (module, *configs))


def any_of(parsers: list[Parser]) -> Parser:
    """For a launch or a recipe that may belong to any of them."""
    return Parser(
        tuple(script for parser in parsers for script in parser.scripts),
        tuple(dict.fromkeys(name for parser in parsers for name in parser.classes)),
        frozenset(name for parser in parsers for name in parser.own),
        False,
        any(parser.reads_recipes for parser in parsers),
    )


def parser_in(script: str, tree: ast.Module, value: Callable[[ast.expr], Value]) -> Parser | None:
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    named = (call for call in calls if syntax.dotted(call.func) and (call.args or call.keywords))
    made = [(call, list(_ancestry(value(call.func)))) for call in named]
    made = [(call, ancestry) for call, ancestry in made if any(map(_is_parser, ancestry))]
    if not made:
        return None
    given = [value(node) for call, _ in made for node in dataclass_arguments(call, tree)]
    things = [thing for each in given for thing in _ancestry(each)]
    # TRL's classes reach into transformers and not the reverse, so TRL's releases are the ones to vary.
    classes = sorted(dict.fromkeys(filter(None, map(_upstream_class, things))), key=lambda c: c[:4] != "trl.")
    own = {name for thing in things if isinstance(thing, LocalClass) for name in thing.members}
    own |= {text[2:].replace("-", "_") for text in syntax.strings_in(tree) if text.startswith("--")}
    methods = set(map(syntax.last_name, calls))
    is_subclass = any(isinstance(thing, LocalClass) for _, ancestry in made for thing in ancestry)
    exact = (
        all(isinstance(thing, Upstream | LocalClass) for thing in things)
        and not (is_subclass or methods & {"parse_known_args", "parse_dict"})
        and not any(map(_passes_over, calls))
    )
    return Parser(
        (script,), tuple(classes), frozenset(own), exact, is_subclass or bool(methods & _READ_RECIPES)
    )


def _is_parser(thing: Thing | None) -> bool:
    return isinstance(thing, Upstream) and thing.symbol.rpartition(".")[2] in _PARSERS


def _ancestry(value: Value) -> Iterator[Thing | None]:
    """A class and all its bases. None is one that cannot be followed."""
    pending, seen = [value], set()
    while pending:
        things = [thing for _, thing in pending.pop(0)]
        if not things:
            yield None
        yield from things
        for thing in things:
            if isinstance(thing, LocalClass) and thing not in seen:
                seen.add(thing)
                pending += thing.bases


def _upstream_class(thing: Thing | None) -> str | None:
    if isinstance(thing, Imported) and thing.dotted.rpartition(".")[0] == "regraft":
        return thing.dotted.replace("regraft", "trl", 1)
    return thing.symbol if isinstance(thing, Upstream) else None


def _passes_over(call: ast.Call) -> bool:
    """It lets a name through that no dataclass takes."""
    if syntax.last_name(call) == "add_argument":
        return not all(map(syntax.string, call.args))
    return any(
        given.arg in _PASS_OVER and not syntax.is_constant(given.value, not _PASS_OVER[given.arg])
        for given in call.keywords
    )
