"""A call of upstream code: what it needs of a release, and what it returns."""

import re

from regraft_compat.claims.names import Call, Default, Keyword, Returns
from regraft_compat.claims.strings import Accepts
from regraft_compat.scanning import containers
from regraft_compat.scanning.guards import Guard, Unreadable, VersionTest, atoms, both
from regraft_compat.scanning.sites import CallSite
from regraft_compat.scanning.state import State, present
from regraft_compat.scanning.values import (
    Constant,
    Items,
    LocalClass,
    LocalInstance,
    Location,
    Switched,
    Thing,
    Upstream,
    Value,
    just,
    only,
)
from regraft_compat.symbols import loaders

_CLASS_NAME = re.compile(r"[A-Z]\w*[a-z]|LLM$|\w+ForCausalLM$")
_OPTION = re.compile(r"[A-Za-z][\w-]{0,39}")
_LANGUAGE_PAIR = re.compile(r"(?<=^translation)_\w+_to_\w+")  # `pipeline` looks up only the first word
# Importing Unsloth wraps TRL's trainers, which then take any keyword, and gives their configs a field.
_UNSLOTH_TAKES = re.compile(r"trl\.[\w.]+(Trainer\.\w+|Config\.max_seq_length)")
_PARSERS = ("HfArgumentParser", "TrlParser")
_PARSE = {"parse_args_into_dataclasses", "parse_args_and_config"}
_PARSE |= {"parse_dict", "parse_json_file", "parse_yaml_file"}


def record_call(state: State, callee: Upstream, guard: Guard, site: CallSite) -> None:
    symbol, bound = callee.symbol, callee.via_instance
    if symbol.endswith(".__init__") and bound:
        symbol, bound = symbol.removesuffix(".__init__"), False
    # Only a method can tell the two apart, and one form for the rest keeps the pins few.
    on_instance = bound or not symbol.rpartition(".")[0].rpartition(".")[2].lstrip("_")[:1].isupper()
    guard = both(guard, present(symbol))
    # TRL's classes inherit from those of transformers, so a test of that may choose their keywords.
    tests = (a for a in atoms(state.reached) if isinstance(a, VersionTest) or getattr(a, "named", False))
    if symbol.startswith("trl.") and any(test.module == "transformers" for test in tests):
        guard = both(guard, Unreadable("trl"))
    for name, at in site.keywords.items():
        keyword = Keyword(symbol, on_instance=on_instance, keyword=name)
        is_wrapped = state.has_unsloth and _UNSLOTH_TAKES.fullmatch(f"{symbol}.{name}")
        state.record(keyword, "call", at, both(guard, Unreadable("trl")) if is_wrapped else guard)
    names = tuple(sorted(site.keywords))
    shape = Call(
        symbol, on_instance=on_instance, positional=len(site.arguments), keywords=names, spread=site.spread
    )
    state.record(shape, "call", site.node, guard)
    if site.unpacked:
        state.record(Returns(symbol, count=site.unpacked), "call", site.node, guard, ["ValueError"])
    if symbol.startswith("torch."):  # its options are checked in compiled code
        return
    given = [("", place, value, state.locate(site.node)) for place, value in enumerate(site.arguments)]
    given += [(name, 0, site.values[name], at) for name, at in site.keywords.items()]
    for name, place, value, at in given:
        for taken, text in _options_in(value):
            claim = Accepts(symbol, on_instance=on_instance, value=text, keyword=name, position=place)
            state.record(claim, "member", at, both(guard, taken), ["ValueError", "KeyError"])


def _options_in(value: Value) -> list[tuple[Guard, str]]:
    found = []
    for guard, thing in value:
        if isinstance(thing, Constant):
            texts = thing.value if isinstance(thing.value, tuple) else [thing.value]
            found += [(guard, text) for text in texts if isinstance(text, str) and _OPTION.fullmatch(text)]
    return [(guard, _LANGUAGE_PAIR.sub("", text)) for guard, text in found]


def result_of(callee: Upstream, site: CallSite) -> Value:
    owner, _, name = callee.symbol.rpartition(".")
    if callee.parses and name in _PARSE:
        return just(callee.parses)
    if name == "apply_chat_template" and not (site.spread or "return_dict" in site.keywords):
        tokenizes = "tokenize" not in site.keywords or only(site.values["tokenize"]) == Constant(True)
        return just(Switched(callee.symbol, "return_dict")) if tokenizes else ()
    if callee.via_instance:
        return ()
    if name in _PARSERS:
        classes = site.arguments[0] if site.arguments else site.values.get("dataclass_types", ())
        parsed = Items([instance_of(each) for each in containers.items_of(classes) or [classes]])
        return just(Upstream(callee.symbol, instance=True, parses=parsed))
    if name == "get_peft_model":
        return just(Upstream("peft.PeftModel", instance=True))
    cls = callee.symbol
    if name in ("from_pretrained", "from_config") and _CLASS_NAME.match(owner.rpartition(".")[2]):
        if {"return_unused_kwargs", "output_loading_info"} & site.keywords.keys():
            return ()
        cls = loaders.loaded_by(owner) or ""
    elif not _CLASS_NAME.match(name):
        return ()
    given = tuple(site.keywords) if loaders.takes_attributes_from_files(cls) else ()
    return just(Upstream(cls, instance=True, given=given)) if cls else ()


def instance_of(classes: Value) -> Value:
    def instance(cls: Upstream | LocalClass) -> Thing:
        return Upstream(cls.symbol, instance=True) if isinstance(cls, Upstream) else LocalInstance(cls)

    return tuple((guard, instance(cls)) for guard, cls in classes if isinstance(cls, Upstream | LocalClass))


def use_as(state: State, value: Value, is_dict: bool, at: Location) -> None:
    for guard, result in value:
        if isinstance(result, Switched):
            claim = Default(result.symbol, keyword=result.keyword, value=repr(is_dict))
            state.record(claim, "result", at, both(guard, present(result.symbol)))
