"""`regraft run` puts this folder on PYTHONPATH, so every Python that its program starts runs this first.

That may be any Python, such as the one in which a reward function tries generated code. So this loads
nothing until TRL is imported.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


class _UntilTrl:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "trl":
            return None
        from importlib.util import find_spec

        # A new list, because the import system is going through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        if not getattr(find_spec("regraft"), "origin", None):  # a mere folder of that name has no origin
            if find_spec(name) is not None:
                _say_that_regraft_is_missing()
            return None
        from regraft import importing

        importing.patch_on_import()
        return find_spec(name)


def _say_that_regraft_is_missing() -> None:
    text = f"regraft: {sys.executable} has no regraft, so TRL runs stock there. Install regraft beside TRL"
    if os.environ.get("REGRAFT_STRICT", "").strip().lower() not in ("", "0", "false", "no", "off"):
        raise RuntimeError(f"{text} (an error because REGRAFT_STRICT is set: unset it to go on)")
    print(text, file=sys.stderr)


def _run_the_one_that_this_hides() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _UntilTrl())
    _run_the_one_that_this_hides()
