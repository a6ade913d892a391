"""Scan all of a project's files, following its imports of its own modules."""

import ast
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from regraft_compat.scanning import version_checks
from regraft_compat.scanning.expressions import Expressions
from regraft_compat.scanning.files import FileKind, Tell, find_documents, module_name, parse_document
from regraft_compat.scanning.guards import Unreadable, VersionTest, both
from regraft_compat.scanning.inventory import Usage
from regraft_compat.scanning.program import Program
from regraft_compat.scanning.recipes.linking import Linker
from regraft_compat.scanning.recipes.parsers import Parser, parser_in
from regraft_compat.scanning.state import State
from regraft_compat.scanning.statements import Statements
from regraft_compat.scanning.values import Use, Value

_DEEPEST_IMPORT = 12


def scan_source(
    paths: Sequence[Path],
    modules: Collection[str],
    root: Path,
    exclude: Sequence[str] = (),
    requires: Mapping[str, str] | None = None,
    obey_installs: bool = True,
) -> Usage:
    """With `obey_installs`, a notebook's uses count only in the releases that it installs."""
    usage = Usage()
    kinds = find_documents(paths, root, exclude, usage.unread.append, usage.skipped.append)
    usage.found = [str(path) for path, kind in kinds.items() if kind != "prose"]
    code = [path for path, kind in kinds.items() if kind in ("python", "notebook")]
    _read_code(usage, code, modules, named=set(paths))

    @cache
    def everything() -> dict[Path, FileKind]:
        return find_documents([root], root, exclude, _unheard, _unheard) | kinds

    @cache
    def scripts() -> _Project:
        found = {path.resolve(): kind for path, kind in everything().items()}
        return _Project([path for path, kind in found.items() if kind == "python"], modules)

    Linker(usage, root, everything, lambda path: scripts().parser(path)).read(kinds, paths)
    if obey_installs and usage.installs:
        usage.uses = [where_installed(use, usage.installs.get(use.where.file, {})) for use in usage.uses]
    for file in usage.found:
        for each in version_checks.declared(Path(file), root, modules, requires or {}, usage.skipped.append):
            usage.required.setdefault(file, []).append(each)
    usage.uses = list(dict.fromkeys(usage.uses))
    return usage


def _unheard(problem: str) -> None:
    """About a file that is only consulted."""


def where_installed(use: Use, specifiers: dict[str, str]) -> Use:
    specifier = specifiers.get(use.claim.module.replace("_", "-"))
    return (
        replace(use, guard=both(use.guard, VersionTest(use.claim.module, "", specifier)))
        if specifier
        else use
    )


def _read_code(usage: Usage, documents: list[Path], modules: Collection[str], named: set[Path]) -> None:
    project = _Project(documents, modules)
    fields, stored, states = set(), set(), {}
    for path in documents:
        omissions = len(usage.unread) + len(usage.skipped)
        skip = None if path in named else usage.skipped.append
        state = project.read(path, usage.unread.append, whole=True, skip=skip)
        if omissions == len(usage.unread) + len(usage.skipped):
            usage.read.add(str(path))
        states[path] = state
        usage.required |= {str(path): state.restricted} if state.restricted else {}
        fields |= state.fields
        stored |= state.stored
    # Importing a module runs its checks of versions, and those of its packages.
    names = {project.names[path]: state for path, state in states.items() if path.suffix == ".py"}
    checks = {name: version_checks.passed([state.guard], state.file) for name, state in names.items()}
    has_checks = any(check is not True for check in checks.values())
    for path, state in states.items():
        loaded = [project.names[path], *state.loads] * has_checks
        for name in loaded:
            further = [name.rpartition(".")[0], *(names[name].loads if name in names else ())]
            loaded += [other for other in further if other not in loaded]
        guard = both(*(checks.get(name, True) for name in loaded if name != project.names[path]))
        usage.uses += (
            use if guard is True else replace(use, guard=both(use.guard, guard)) for use in state.uses
        )
    usage.uses = list(_unless_supplied(project.program.finished(usage.uses), fields, stored))


def _unless_supplied(uses: list[Use], fields: set[str], stored: set[str]) -> Iterator[Use]:
    """The project may supply a name where types are not followed: in its own config, or by assignment."""
    for use in uses:
        owner, _, name = use.claim.symbol.rpartition(".")
        if use.role == "setting":
            if name not in fields and name not in stored:
                yield replace(use, role="member")
        elif use.role in ("read", "call") and name in stored and owner.islower():
            yield replace(use, guard=both(use.guard, Unreadable(use.claim.module)))
        else:
            yield use


class _Project:
    def __init__(self, documents: list[Path], modules: Collection[str]) -> None:
        self.names = {path: module_name(path) for path in documents}
        self._paths = {name: path for path, name in self.names.items() if path.suffix == ".py"}
        self._modules = frozenset(modules)
        self._states: dict[str, State | None] = {}
        self._depth = 0
        self.program = Program()

    def read(self, path: Path, fail: Tell, whole: bool, skip: Tell | None = None) -> State:
        name = self.names[path]
        state = State(self._modules, self._lookup, str(path), ChainMap(), self.program)
        statements = Statements(state, name if path.stem == "__init__" else name.rpartition(".")[0])
        try:
            for state.cell, tree in parse_document(path, fail, skip):
                statements.run(tree.body)
            if whole:
                statements.definitions.run_bodies()
        except RecursionError:
            fail(f"{path} is nested too deeply to be scanned")
        return state

    def parser(self, path: Path) -> Parser | None:
        state = self.read(path, _unheard, whole=False)
        for _, tree in parse_document(path, _unheard):
            imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
            inner: list[ast.stmt] = [n for n in imports if not all(_bound(a) in state.scope for a in n.names)]
            Statements(state, self.names[path].rpartition(".")[0]).run(inner)
            try:
                return parser_in(path.stem, tree, lambda node: state.resolved(Expressions(state).value(node)))
            except RecursionError:
                break
        return None

    def _lookup(self, dotted: str) -> Value | None:
        module, _, name = dotted.rpartition(".")
        if module not in self._paths or dotted in self._paths or self._depth > _DEEPEST_IMPORT:
            return None
        self._depth += 1
        try:
            if module not in self._states:
                self._states[module] = None  # a circular import finds nothing
                self._states[module] = self.read(self._paths[module], _unheard, whole=False)
            state = self._states[module]
            return state.resolved(state.scope.get(name, ())) if state else ()
        finally:
            self._depth -= 1


def _bound(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]
