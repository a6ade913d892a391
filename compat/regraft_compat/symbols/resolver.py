"""Resolve dotted names as Python would: through imports, lazy modules and other packages."""

import builtins
from collections.abc import Callable
from dataclasses import replace

from regraft_compat.sources.files import Files
from regraft_compat.symbols import classes, lazy_lookup
from regraft_compat.symbols.answers import Absent, Answer, Found, Module, Unknown, locate, presence
from regraft_compat.symbols.fact_store import FactStore
from regraft_compat.symbols.facts import Binding, ModuleFacts

_EVERY_MODULE_HAS = ("__name__", "__doc__", "__file__", "__spec__", "__package__", "__dict__", "__loader__")
_CYCLE = Absent("it is defined in terms of itself", "")


class Resolver:
    def __init__(
        self, store: FactStore, files_of: Callable[[str], Files | None], isolated: bool = False
    ) -> None:
        """`files_of` opens a top-level module. If `isolated`, base classes that it lacks count as empty."""
        self.store, self.isolated, self._files_of = store, isolated, files_of
        self._answers: dict[tuple[str, str], Answer] = {}
        self._cycles = 0

    def resolve(self, dotted: str) -> Answer:
        top, _, rest = dotted.partition(".")
        return self._walk(self.import_module(top), rest)

    def follow(self, reference: str, origin: Module) -> Answer:
        if reference == "?":
            return Unknown("it is computed at run time", opaque=True)
        module, _, path = reference.partition(":")
        if module:
            return self._walk(self.import_module(origin.absolute(module)), path)
        head, _, rest = path.partition(".")
        answer = self._global(origin, head)  # a lazy module's own code still sees its globals
        if not isinstance(answer, Found) and hasattr(builtins, head):
            answer = Found(f"builtins.{head}")
        return self._walk(answer or Unknown(f"{origin.name} does not define {head}", opaque=True), rest)

    def facts(self, module: Module) -> ModuleFacts:
        return self.store.facts(module.files, module.path) if module.path else {}

    def import_module(self, name: str) -> Answer:
        files = self._files_of(name.partition(".")[0])
        if files is None:
            return Found(name)
        if found := locate(name, files):
            return found
        parent_name, _, last = name.rpartition(".")
        parent = self.import_module(parent_name) if parent_name else None
        if isinstance(parent, Absent | Unknown):
            return parent
        if parent and parent.module and (doubt := self._hidden_module(parent.module, last)):
            return doubt
        return Absent(f"there is no module {name}", name, parent)

    def attribute(self, owner: Found, name: str) -> Answer:
        answer = self._attribute(owner, name)
        if any(presence(self._attribute(other, name)) != presence(answer) for other in owner.others):
            return Unknown(f"{owner.name} has several definitions, which differ in {name}", opaque=True)
        return inherit(answer, owner.condition, None) if owner.condition else answer

    def bound(self, binding: Binding, module: Module, name: str, owner: Found | None = None) -> Answer:
        """What a binding in a module or a class stands for."""
        here = Found(f"{owner.name if owner else module.name}.{name}", module, binding, owner)
        answer: Answer = here
        if binding["kind"] == "ref":
            answer = self.follow(binding["to"], module)
            if not isinstance(answer, Found) and (binding.get("guessed") or getattr(answer, "opaque", False)):
                answer = replace(here, binding={"kind": "value"})
        elif binding["kind"] == "either":
            answer = self._either(binding, module, name, owner)
        return inherit(answer, binding.get("condition"), binding.get("deprecated"))

    def _either(self, binding: Binding, module: Module, name: str, owner: Found | None) -> Answer:
        answers = [self.bound(option, module, name, owner) for option in binding["options"]]
        found = [answer for answer in answers if isinstance(answer, Found)]
        if not found:
            return next((answer for answer in answers if isinstance(answer, Unknown)), answers[0])
        if binding["fallback"] and found[0].module and not found[0].condition:
            return found[0]
        first, *others = [answer for answer in found if answer.facts.get("default") != "None"] or found
        conditions = [answer.condition for answer in found]
        # Where the branches import from different places, each is taken only where it works.
        condition = (
            None if binding["fallback"] and None in conditions else next(filter(None, conditions), None)
        )
        return replace(first, others=(*first.others, *others), condition=condition)

    def _walk(self, answer: Answer, path: str) -> Answer:
        parts = path.split(".") if path else []
        for place, part in enumerate(parts, 1):
            if not isinstance(answer, Found):
                break
            inner = None
            if place < len(parts) and answer.module and answer.kind == "module":
                inner = locate(f"{answer.name}.{part}", answer.module.files)
            answer = inner or self.attribute(answer, part)
        return answer

    def _attribute(self, owner: Found, name: str) -> Answer:
        if owner.module is None:
            return classes.foreign_attribute(owner, name)
        if owner.kind == "class":
            return classes.member(self, owner, name)
        if owner.kind != "module":
            return Unknown(f"the attributes of {owner.name} are known only at run time", opaque=True)
        key = (owner.name, name)
        if key in self._answers:
            self._cycles += self._answers[key] is _CYCLE
            if self._answers[key] is _CYCLE:  # as in a package's `from . import submodule`
                return locate(f"{owner.name}.{name}", owner.module.files) or _CYCLE
            return self._answers[key]
        self._answers[key], cycles = _CYCLE, self._cycles
        try:
            answer = self._module_attribute(owner, owner.module, name)
        finally:
            del self._answers[key]
        if cycles == self._cycles:
            self._answers[key] = answer
        return answer

    def _module_attribute(self, owner: Found, module: Module, name: str) -> Answer:
        facts = self.facts(module)
        submodule = locate(f"{module.name}.{name}", module.files)
        if "error" in facts:
            return submodule or Unknown(f"{module.path} cannot be parsed: {facts['error']}")
        if name in _EVERY_MODULE_HAS or (name == "__path__" and module.is_package):
            return Found(f"{module.name}.{name}", module, {"kind": "value"})
        if "lazy" in facts:
            answer = lazy_lookup.attribute(self, module, facts["lazy"], name, submodule)
        else:
            answer = self._global(module, name)
            if answer is None and name in facts.get("served", {}):
                answer = self.bound(facts["served"][name], module, name)
        if submodule and presence(answer or _CYCLE) is not True:
            return submodule
        if answer is not None:
            return inherit(answer, None, facts.get("deprecated"))
        if "becomes" in facts and isinstance(cls := self.follow(facts["becomes"], module), Found):
            method = cls.facts.get("members", {}).get(name)
            if method:
                return self.attribute(cls, name)
        if "open" in facts:
            return self._declared_by_stub(module, name) or Unknown(
                f"{module.name} may have {name}: {facts['open']}"
            )
        missing = Absent(f"{module.name} has no {name}", f"{module.name}.{name}", owner)
        return self._hidden_module(module, name) or missing

    def _global(self, module: Module, name: str) -> Answer | None:
        facts = self.facts(module)
        binding, doubt = facts.get("names", {}).get(name), None
        for star in reversed(facts.get("stars", [])):
            if binding and star["line"] < binding.get("line", 0) and "condition" not in binding:
                break
            answer = self._starred(self.follow(star["to"], module), name)
            if isinstance(answer, Found) and not (binding and "condition" in star):
                return inherit(answer, star.get("condition"), None)
            doubt = doubt or (answer if isinstance(answer, Unknown) else None)
        if binding:
            return self.bound(binding, module, name)
        return (doubt and self._declared_by_stub(module, name)) or doubt

    def _starred(self, source: Answer, name: str) -> Answer | None:
        if not isinstance(source, Found) or source.module is None:
            return (
                None
                if name.startswith("_")
                else Unknown(f"{name} may come from a star import that is not read")
            )
        facts = self.facts(source.module)
        if "exported" in facts and not source.module.compiled and "lazy" not in facts:
            if name in facts["exported"]:
                return self.attribute(source, name)
            unsure = facts.get("exported_open") and not isinstance(self.attribute(source, name), Absent)
            return Unknown(f"{source.name} computes its __all__") if unsure else None
        answer = None if name.startswith("_") else self.attribute(source, name)
        if isinstance(answer, Found) and answer.name == f"{source.name}.{name}" and answer.kind == "module":
            return replace(answer, condition=f"{answer.name} was imported before")
        served = name in facts.get("served", {}) and name not in facts["names"]
        return None if served else answer

    def _declared_by_stub(self, module: Module, name: str) -> Found | None:
        """A module that copies names out of compiled code tells type checkers which stub lists them."""
        facts = self.facts(module)
        for reference in facts["typing_stars"] if "open" in facts else ():
            source = self.follow(reference, module)
            if isinstance(source, Found) and source.module and source.module.compiled:
                answer = self._starred(source, name)
                if isinstance(answer, Found):
                    return answer
        return None

    def _hidden_module(self, parent: Module, name: str) -> Unknown | None:
        if parent.compiled:
            return Unknown(f"{parent.name} is compiled, and may have {name}")
        root = locate(parent.name.partition(".")[0], parent.files)
        for module in (parent, root.module if root else None):
            aliases = self.facts(module).get("aliases", []) if module else []
            if (name in aliases and module == parent) or (name.endswith("_fast") and "_fast" in aliases):
                return Unknown(f"an import hook may supply {parent.name}.{name}")
        return None


def inherit(answer: Answer, condition: str | None, deprecated: str | None) -> Answer:
    """Carry over what was true of the way to a name."""
    if not isinstance(answer, Found) or not (condition or deprecated):
        return answer
    return replace(
        answer, condition=answer.condition or condition, deprecated=deprecated or answer.deprecated
    )
