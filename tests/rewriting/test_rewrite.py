import pickle
import textwrap

import pytest

from regraft.rewriting import ENTRY, RuleMiss
from rewriting.snippets import define, rewritten, rule

PRICE = '''
def f(items, rate):
    """The price, in €."""
    # Tax comes last.
    total = sum(items)  # naïve
    return total * rate
'''


def miss(*arguments, **fields):
    with pytest.raises(RuleMiss) as raised:
        rewritten(*arguments, **fields)
    return str(raised.value)


def test_all_else_stays_as_written():
    assert rewritten(PRICE, "sum($x)", "max($x)") == PRICE.lstrip().replace("sum", "max")


def test_an_anchor_must_still_come_after_what_the_replacement_needs():
    assert "total + rate" in rewritten(PRICE, "total * rate", "total + rate", after="sum($_)")
    assert miss(PRICE, "sum($x)", "max($x)", after="total * rate").endswith("comes after `total * rate`")
    assert miss(PRICE, "sum($x)", "max($x)", after="gone()").endswith("comes after `gone()`")


def test_a_replacement_may_use_what_the_nearest_anchor_above_captured():
    text = "def f(x):\n    a = abs(x)\n    b = abs(2 * x)\n    return 0\n"
    assert define(rewritten(text, "return $_", "return $last", after="$last = abs($_)"))(-3) == 6


def test_a_rule_for_any_number_of_matches_replaces_all_and_needs_one():
    text = "def f(x):\n    return abs(x) + abs(2 * x)\n"
    assert define(rewritten(text, "abs($x)", "$x", hits=None))(-1) == -3
    assert "expected a match, found 0" in miss(text, "sum($x)", "$x", hits=None)


def test_entry_keeps_the_docstring():
    f = define(rewritten(PRICE, ENTRY, "if not items:\n    return -1"))
    assert (f.__doc__, f([], 2), f([3], 2)) == ("The price, in €.", -1, 6)


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_other_line_endings(newline):
    assert define(rewritten(PRICE.replace("\n", newline).lstrip(), "sum($x)", "max($x)"))([1, 2], 1) == 2


def test_an_indented_match_stays_whole_in_its_block_and_keeps_its_strings():
    text = "def f(log, on):\n    x = log.append(1)\n    y = log.append('''a\n    b''')\n    return log\n"
    f = define(rewritten(text, "x = $_\ny = $_", "if on:\n    $MATCH"))
    assert (f([], False), f([], True)) == ([], [1, "a\n    b"])


@pytest.mark.parametrize(
    ("body", "anchor", "replacement", "result"),
    [
        ("return[x]", "[$a]", "abs($a)", 3),
        ("return sum(i for i in [x])", "(i for i in $a)", "map(abs, $a)", 3),
        ("return abs(7)", "abs($a)", "$a.bit_length()", 3),
        ("return max(x)", "max($a, $*rest)", "min($*rest, $a, 0)", -3),
        ("return max(x, 1, key=abs)", "max($*rest)", "min($*rest)", 1),
        ("return {1: 5}.get(1)", "$a.get($b)", "$a[$b]", 5),
    ],
)
def test_awkward_places(body, anchor, replacement, result):
    assert define(rewritten(f"def f(x):\n    {body}\n", anchor, replacement))(-3) == result


def test_a_miss_shows_the_anchor_and_the_nearest_source():
    assert miss(PRICE, "total = sum(items, 0)", "total = 0") == textwrap.dedent("""\
        rule discount does not fit shop.f in shop 1.0: expected 1 match, found 0
          anchor:
            total = sum(items, 0)
          nearest source, shop.py:4:
            total = sum(items)  # naïve""")


def test_too_many_hits_shows_each():
    assert miss("def f(x):\n    abs(x)\n    return abs(-x)", "abs($_)", "0") == textwrap.dedent("""\
        rule discount does not fit shop.f in shop 1.0: expected 1 match, found 2
          anchor:
            abs($_)
          found, shop.py:2:
            abs(x)
          found, shop.py:3:
            return abs(-x)""")


@pytest.mark.parametrize(
    ("anchor", "replacement", "problem"),
    [
        ("sum($x)", "fsum($x)", "the result leaves fsum undefined"),
        ("total = $_", "pass", "the result leaves total undefined"),
        (ENTRY, "print(total)", "the result reads total before it is set"),
        ("sum($x)", "sum($x", "the result does not compile: '(' was never closed"),
        ("sum($x)", "sum($y)", "the replacement uses $y, which the anchor does not capture"),
        ("sum($_)", "sum($_)", "the replacement uses $_, which the anchor does not capture"),
        (ENTRY, "$MATCH", "the replacement uses $MATCH, which the anchor does not capture"),
    ],
)
def test_a_broken_result_is_refused(anchor, replacement, problem):
    assert miss(PRICE, anchor, replacement) == f"rule discount does not fit shop.f in shop 1.0: {problem}"


@pytest.mark.parametrize("body", ["x = 1; y = 2", "y = 2; x = 1", "if y: x = 1"])
def test_a_block_cannot_replace_part_of_a_line(body):
    text = f"def f(y):\n    {body}\n"
    assert miss(text, "x = 1", "if y:\n    x = 3").endswith(
        "the matched statement shares its line with another"
    )


def test_a_replacement_must_offer_what_the_method_reads():
    text = "def f(model):\n    out = model()\n    return out.logits, out.aux_loss"
    assert "dict()" in rewritten(text, "model()", "dict()", offers=("logits", "aux_loss"))
    problem = "the method reads .aux_loss, which the replacement does not have"
    assert miss(text, "model()", "dict()", offers=("logits",)).endswith(problem)


def test_a_miss_survives_the_way_back_from_another_process():
    error = RuleMiss(rule("a", "b"), "shop 1.0", "no")
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


@pytest.mark.parametrize(
    ("version", "covered"), [("1.9.2", True), ("1.10.0", False), ("1.10.0.dev0", False), ("1.2.0rc1", True)]
)
def test_a_development_build_is_in_the_version_range_of_its_release(version, covered):
    assert rule("a", "b", version_range=">=1.2.0,<1.10.0").covers(version) is covered
