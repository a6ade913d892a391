from regraft.rewriting import Patch

PATCHES: tuple[Patch, ...] = ()
