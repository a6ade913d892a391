"""Train a case stock and patched, require the same run, and describe it for the recorded results."""

import logging
import operator
import re
from importlib import metadata

import pytest
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from regraft import trainers
from regraft.trials import differences, train, update_error
from regraft.upstream import releases

TIERS = ("packed", "rows", "stock")
TRL = Version(metadata.version("trl"))
TRANSFORMERS = Version(metadata.version("transformers"))

# Those that this release has rules for.
TRAINERS = {name: spec for name, spec in trainers.TRAINERS.items() if releases.has(spec.version_range)}


def each_trainer(*, nightly=(), without=()):
    """`nightly` names those that share the code in question with another one."""
    marked = (pytest.param(name, marks=[pytest.mark.slow] * (name in nightly)) for name in TRAINERS)
    return pytest.mark.parametrize("trainer", [each for each in marked if each.values[0] not in without])


every_trainer = each_trainer()


def tier(run):
    """How the run's batches were scored: "packed", or "packed+stock" if some were not."""
    counts = run.report[run.case.trainer].counts
    return "+".join(name for name in TIERS if counts.get(name))


def tier_on(release, expected):
    """`expected` is a tier, or a tier for each version range of TRL's releases."""
    if isinstance(expected, str):
        return expected
    [found] = (
        name
        for version_range, name in expected.items()
        if SpecifierSet(version_range).contains(release, True)
    )
    return found


def same_run(case, expected="packed", row=None):
    """`row` is filled in as far as the case gets."""
    row = {} if row is None else row
    return held_to(train(case, patched=False), case, expected, row)


def same_run_or_refusal(case, expected, refusal, row):
    """Stock may raise what the pattern `refusal` names, if there is one. Then patched must raise it too."""
    try:
        stock = train(case, patched=False)
    except Exception as error:
        if not is_named(first_line(error), refusal):
            raise
        row.update(tier="refused", notes=[first_line(error)])
        with pytest.raises(type(error)) as raised:
            train(case, patched=True)
        assert is_named(first_line(raised.value), refusal)
        return None
    return held_to(stock, case, expected, row)


def held_to(stock, case, expected, row):
    said = []
    listener = logging.Handler()
    listener.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("regraft").addHandler(listener)
    try:
        patched = train(case, patched=True)
    finally:
        logging.getLogger("regraft").removeHandler(listener)
    notes = patched.report[case.trainer].notes
    row.update(tier=tier(patched), notes=list(notes))
    assert differences(stock, patched) == []
    row["error"] = float(f"{update_error(stock, patched):.0e}")

    assert not stock.report[case.trainer].counts, "the reference was not stock"
    assert [outcome.name for outcome in patched.report.values() if outcome.state == "refused"] == []
    assert tier(patched) == tier_on(TRL, expected), notes
    if tier(patched) == "packed":
        counts = patched.report[case.trainer].counts
        compare = operator.le if has_nothing_to_drop(case) else operator.lt
        assert compare(counts["computed tokens"], counts["padded tokens"])
    else:
        assert notes, "a slower tier needs a reason"
    if "stock" in tier(patched):
        assert len(said) == len(set(said)) > 0, "a fallback is announced, once"
    return stock, patched


def has_nothing_to_drop(case):
    """No padding, and a logged entropy that reads every token."""
    is_dense = case.options.get("packing") or case.options.get("padding_free")
    return case.trainer == "sft" and is_dense and releases.has(releases.SFT_ENTROPY_OF_ALL_TOKENS)


def is_named(line, refusal):
    return refusal is not None and re.match(refusal, line) is not None


def first_line(error):
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0][:160]
