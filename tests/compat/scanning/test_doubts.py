"""A break is no error where the class, the keywords or the way to the line is a guess."""

import pytest

from compat import upstream
from compat.scanning.test_flow import finds_what_is_marked

# Each with the number of lines that are undecided.
CASES = {
    "a decorator checks the version": (
        """
        import lib
        from elsewhere import needs, retry
        def old_only(function):
            def checked():
                return function() if lib.__version__ < "2" else None
            return checked
        @old_only
        def own(): lib.lost
        @needs("lib<2")
        def foreign(): lib.lost
        @retry("an old version of lib", 3)
        def unrelated(): lib.lost  # removed lib.lost
        """,
        2,
    ),
    "a test chose the class": (
        """
        import lib
        def run(fast):
            engine = lib.Trainer(1) if fast else elsewhere()
            if fast:
                engine.forward
            engine.forward  # removed lib.Trainer.forward
        class Job:
            def __init__(self):
                self.part = lib.Config(1)
            def load(self):
                self.part = lib.Trainer(1)
            def run(self):
                self.part.forward
        """,
        2,
    ),
    "the code asks for the type": (
        """
        import lib
        def run(config: lib.Config):
            config.length  # removed lib.Config.length
            if isinstance(config, Mine):
                config.length
        """,
        0,
    ),
    "a helper reads the signature": (
        """
        import inspect, lib
        def names(cls):
            return {*inspect.signature(cls).parameters} - {"self"}
        if "length" in names(lib.Config):
            lib.Config(1, length=2)
        if "length" in set(inspect.signature(lib.Config).parameters) | other:
            lib.Config(1, length=2)
        lib.Config(1, length=2)  # keyword lib.Config.length
        """,
        2,
    ),
    "the constructor is replaced": (
        """
        import lib
        lib.Config.__init__ = tolerant
        lib.Config(1, length=2)
        """,
        1,
    ),
    "a fallback for a call that is not followed": (
        """
        import lib
        try:
            elsewhere(size=2)
        except TypeError:
            lib.Config(1, length=2)
        except OSError:
            lib.Config(1, length=2)  # keyword lib.Config.length
        """,
        1,
    ),
}


@pytest.mark.parametrize(("source", "undecided"), CASES.values(), ids=CASES)
def test_a_guess_is_no_error(project, index, source, undecided):
    upstream.publish(index)
    project.require("lib", config=upstream.TRACKED)
    outcome = finds_what_is_marked(project, source)
    assert len({each["line"] for each in outcome.json["undecided"]}) == undecided


TRANSFORMERS = """
class PreTrainedModel:
    def __init__(self):
        {attribute}
class Tokenizer:
    def apply_chat_template(self, chat, return_dict={return_dict}): ...
"""


def test_what_is_special_to_transformers(project, index):
    for version, attribute, return_dict in (("4.57.0", "self.seen = {}", False), ("5.0.0", "pass", True)):
        source = TRANSFORMERS.format(attribute=attribute, return_dict=return_dict)
        index.publish("transformers", version, {"transformers/__init__.py": source})
    for version, parameter in (("1.0.0", "ratio=0"), ("1.1.0", "steps=0")):
        index.publish("trl", version, {"trl/__init__.py": f"def configure({parameter}): ..."})
    project.require("transformers", "trl")
    project.write(
        {
            "code.py": """
                import transformers, trl
                from importlib.metadata import version
                def run(model: transformers.PreTrainedModel, tokenizer: transformers.Tokenizer):
                    model.seen = {}
                    ids = tokenizer.apply_chat_template([])
                    if hasattr(ids, "input_ids"):
                        ids = ids.input_ids
                    ids.shape
                    if version("transformers") < "5":
                        trl.configure(ratio=1)
                    trl.configure(ratio=1)
                    tokenizer.apply_chat_template([]).shape
            """
        }
    )
    findings = project.run("scan", ".").json["findings"]
    assert [each["kind"] for each in findings if each["severity"] == "error"] == ["keyword", "result"]
