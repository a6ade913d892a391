"""Look a name up in a `_LazyModule`, as its `__getattr__` would."""

import re

from regraft_compat.symbols.answers import Answer, Found, Lookup, Module, Unknown, locate
from regraft_compat.symbols.facts import LazyTable


def attribute(
    resolver: Lookup, module: Module, table: LazyTable, name: str, submodule: Found | None
) -> Answer | None:
    answer: Answer | None = None
    if name in table["names"]:
        answer = resolver.bound(table["names"][name], module, name)
    elif submodule:
        return submodule
    elif table["discovers"] is not None:
        answer = _discover(resolver, module, table["discovers"], name)
    if isinstance(answer, Found | Unknown):
        return answer
    factory = resolver.follow(table["factory"], module)
    hook = factory.facts.get("members", {}).get("__getattr__", {}) if isinstance(factory, Found) else {}
    if name.endswith(tuple(hook.get("suffixes", ()))):
        return Unknown(f"{module.name} looks for a substitute for {name} at run time")
    for found in (locate(f"{module.name}.{dummy}", module.files) for dummy in table["stand_ins"]):
        helpers = resolver.facts(found.module).get("names", {}) if found and found.module else {}
        if helpers.get(name, {}).get("kind") == "ref":
            return Unknown(f"{module.name} has {name} only if an optional dependency is missing")
    if answer is None and table["open"]:
        return Unknown(f"{module.name} computes part of its import structure")
    return answer


def _discover(resolver: Lookup, module: Module, folder: str, name: str) -> Answer | None:
    root = "/".join(filter(None, [*module.name.split("."), folder])) + "/"
    skipped = re.compile(r"/(__init__|convert_\w*|modular_\w*)\.py$")
    paths = [
        p for p in module.files.paths if p.startswith(root) and p.endswith(".py") and not skipped.search(p)
    ]
    # A model's names start with the name of its folder, which usually saves reading all the others.
    lowered = name.lower().replace("_", "")
    likely = [p for p in paths if lowered.startswith(p.split("/")[-2].replace("_", ""))]
    for candidates in (likely, paths):
        for path in resolver.store.exporters(module.files, candidates, name):
            return resolver.follow(f"{path.removesuffix('.py').replace('/', '.')}:{name}", module)
    return None
