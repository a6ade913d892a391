"""The keys of a recipe, with their lines. No value is ever constructed."""

from pathlib import Path

import yaml

from regraft_compat.disk import Refused
from regraft_compat.scanning.files import read_source

DEEPEST = 50
MOST_VALUES = 100_000  # counting what each alias stands for
Keys = dict[str, tuple[int, tuple[str, ...]]]  # each with its line, and its value or values as text
_LOADER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
_MERGE = "tag:yaml.org,2002:merge"


def read_keys(path: Path) -> Keys:
    """Empty unless the file is one mapping."""
    content = read_source(path)
    if path.suffix == ".json":  # which is YAML, but for its tabs
        content = content.replace(b"\t", b" ")
    try:
        _measure(content)
        documents = [node for node in yaml.compose_all(content, _LOADER) if node.value]  # `---` may end it
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise Refused(f"is not valid YAML: {error.problem}{line}") from None
    except yaml.YAMLError:
        raise Refused("is not valid YAML: it is not UTF-8 text, or has a control character") from None
    return _keys(documents[0]) if len(documents) == 1 else {}


def _measure(content: bytes) -> None:
    """From the stream of events, so that a refusal costs no more than the limit does."""
    count = 0
    opened: list[tuple[str | None, int]] = []  # each collection's anchor, and the count before it
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(content, _LOADER):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor] = MOST_VALUES  # an alias inside its own anchor never ends
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        elif isinstance(event, yaml.AliasEvent):
            count += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            count += 1
        if len(opened) > DEEPEST:
            raise Refused(f"is nested deeper than the limit of {DEEPEST} levels")
        if count > MOST_VALUES:
            raise Refused(f"has more than the limit of {MOST_VALUES:,} values, with its aliases expanded")


def _keys(node: yaml.Node) -> Keys:
    keys: Keys = {}
    pending = [node]
    while pending:
        mapping = pending.pop()
        for key, value in mapping.value if isinstance(mapping, yaml.MappingNode) else ():
            if key.tag == _MERGE:
                pending += value.value if isinstance(value, yaml.SequenceNode) else [value]
            elif isinstance(key, yaml.ScalarNode):
                items = value.value if isinstance(value, yaml.SequenceNode) else [value]
                texts = tuple(item.value for item in items if isinstance(item, yaml.ScalarNode))
                keys.setdefault(key.value, (key.start_mark.line + 1, texts))
    return keys
