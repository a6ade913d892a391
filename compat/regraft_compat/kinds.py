"""The kinds of finding, by the names that reports give them. The claim that finds each is named beside it."""

from enum import StrEnum
from typing import Literal

Severity = Literal["error", "warning", "unknown"]


class Kind(StrEnum):
    # Errors: the line fails if it runs.
    REMOVED = "removed"  # Exists, Importable, Attribute
    MOVED = "moved"  # the same, where NewNames finds its new home
    MONKEYPATCH = "monkeypatch"  # the same, of a name that the project sets
    KEYWORD = "keyword"  # Keyword, Option, ServeFlag
    REQUIRED = "required"  # Call
    ARGUMENTS = "arguments"  # Call
    RETURNS = "returns"  # Returns
    RESULT = "result"  # Default, where it decides the type of a result
    VALUE = "value"  # Accepts
    KEY = "key"  # HasKey
    CONTAINER = "container"  # Container
    OVERRIDE = "override"  # Override
    ANCHOR = "anchor"  # Anchor, LooseAnchor, Fits
    RULE = "rule"  # Fits
    DEPENDENCY = "companion"  # DependencyImports, ImportedBy
    IDLE_KNOWN = "known"  # a known break that does not happen
    # Warnings: the code still runs, or the break is a guess.
    DEPRECATED = "deprecated"  # NotDeprecated, Keyword, Accepts
    DEFAULT = "default"  # Default
    UNLISTED = "unlisted"  # Accepts, where nothing refuses the value
    RENAMED = "renamed"  # NotRenamed
    NEWER = "newer"  # a line behind an option needs a later release
    NEWER_MODEL = "model"  # a function imports a model that a later release adds
    UNCONFIRMED = "unconfirmed"  # it works in no release, so the object may be of another class
    SKIPPED = "skipped"  # an edit no longer finds its anchor, and the code carries on without it
    IGNORED = "ignored"  # a method no longer reads a keyword, and its **kwargs swallow it
    IDLE_IGNORE = "ignore"  # a comment that is faulty, or suppresses nothing
    IDLE_BASELINE = "baseline"
    # A verdict with one of these is reported as UNKNOWN, or not at all.
    UNKNOWN = "unknown"
    GUARDED = "guarded"  # it fails, under a test that cannot be followed
    UNVALIDATED = "unvalidated"  # Validated
    OPAQUE = "opaque"  # only running the code would tell
    FAULT = "fault"  # a download failed, or a file cannot be parsed
    NOT_NEEDED = "not needed"
    NONE = ""

    @property
    def severity(self) -> Severity:
        return "warning" if self in _WARNINGS else "unknown" if self is Kind.UNKNOWN else "error"

    @property
    def is_guess(self) -> bool:
        return self in (Kind.UNLISTED, Kind.RENAMED)


# Of a use that would fail, but that the project can do without.
EXCUSED = (Kind.NEWER_MODEL, Kind.NEWER, Kind.SKIPPED, Kind.IGNORED, Kind.UNCONFIRMED)
_WARNINGS = {*EXCUSED, Kind.DEPRECATED, Kind.DEFAULT, Kind.UNLISTED, Kind.RENAMED}
_WARNINGS |= {Kind.IDLE_IGNORE, Kind.IDLE_BASELINE}
