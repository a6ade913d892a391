"""The bodies that a trainer's savings rely on, as a release has them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from regraft.trainers.spec import Saving, TrainerSpec
from regraft.upstream import bodies
from regraft.upstream.bodies import trained
from regraft.upstream.bodies.closure import Class, Package
from regraft_compat.errors import Unavailable
from regraft_compat.sources.cache import Cache, code_digest
from regraft_compat.sources.files import Release
from regraft_compat.symbols import syntax


def savings_in(spec: TrainerSpec, release: Release) -> list[Saving]:
    """A saving applies where its patch has rules."""
    patches = {patch.name for patch in spec.patches if patch.rules_for({release.package: release.version})}
    return [saving for saving in spec.savings if saving.patch in patches]


@contextmanager
def reading(release: Release, target: str) -> Iterator[Class]:
    files = release.open()
    package = Package(lambda path: syntax.decode(files.read(path)) if path in files.paths else None)
    try:
        with syntax.PARSER:
            yield Class(package, target)
    except (*syntax.UNPARSABLE, ImportError) as error:
        file = getattr(error, "filename", None) or "a file"
        raise Unavailable(f"cannot parse {file} of {release}: {syntax.why_unparsable(error)}") from None


def digests_by_saving(spec: TrainerSpec, release: Release, kept: Cache) -> dict[Saving, trained.Digests]:
    savings = savings_in(spec, release)
    declared = [(saving.methods, saving.alone) for saving in savings]

    def compute() -> list[list[tuple[str, str]]]:
        with reading(release, spec.target) as cls:
            return [sorted(trained.digests(cls.closure(*names))) for names in declared]

    found = kept.remember("bodies", f"{_reader()} {release.id} {spec.target} {declared}", compute)
    sets = (frozenset((name, digest) for name, digest in pairs) for pairs in found)
    return dict(zip(savings, sets, strict=True))


@cache
def _reader() -> str:
    return code_digest(Path(bodies.__file__).parent)
