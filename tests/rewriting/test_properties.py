"""The text that is spliced must mean what the same edit of the syntax tree means, in any layout."""

import ast
import io
import tokenize

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from regraft.rewriting.matching import find
from rewriting.snippets import rewritten, source

pytestmark = pytest.mark.filterwarnings("ignore::SyntaxWarning")  # such as for calling a number
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

FORMS = [
    *("{} + {}", "{} ** {}", "{} < {}", "{} or {}", "{} if {} else c", "not {} and {}", "-{} * {}"),
    *("{}.real @ {}", "{}[{}]", "{}[{}:, 0]", "{}({})", "g({}, k={})", "g(*{}, **{})", "g({} for i in {})"),
    *("[{}, {}]", "{}, {}", "{{{}: {}}}", "lambda: {} | {}"),
]


def combine(form, left, right):
    return ast.unparse(ast.parse(form.format(f"({left})", f"({right})"), mode="eval"))


def expressions(*leaves):
    return st.recursive(
        st.sampled_from(["a", "b", "1", "2.5", "'é…'", *leaves]),
        lambda inner: st.builds(combine, st.sampled_from(FORMS), inner, inner),
        max_leaves=6,
    )


@st.composite
def layouts(draw, expression):
    """The same tokens, with other spaces, line breaks and comments between them."""
    tokens = [token.string for token in tokenize.generate_tokens(io.StringIO(expression).readline)]
    gaps = st.sampled_from([" ", "  ", "\n", "\n\t", "  # h(é)\n      "])
    return "(" + "".join(token + draw(gaps) for token in tokens if token) + ")"


def function(expression):
    return f"def f(a, b, c, g, h):\n    return {expression}\n"


def dump(text):
    return ast.dump(ast.parse(text))


@seeded
@given(expressions(), st.data())
def test_an_anchor_matches_itself_in_any_layout(expression, data):
    anchor = f"h({expression})"
    assert len(find(anchor, source(function(data.draw(layouts(anchor)))).tree)) == 1


@seeded
@given(expressions(), expressions())
def test_a_repeated_wildcard_matches_only_equal_code(left, right):
    found = find("h($x, $x)", source(function(f"h(({left}), ({right}))")).tree)
    assert len(found) == (dump(left) == dump(right))


@seeded
@given(expressions("HOLE"), expressions(), expressions("CAPTURE"), st.data())
def test_splicing_keeps_precedence(around, captured, replacement, data):
    around = f"[({around}), HOLE]"
    before = data.draw(layouts(around.replace("HOLE", f"h(({captured}))")))
    wanted = around.replace("HOLE", f"({replacement})").replace("CAPTURE", f"({captured})")
    after = rewritten(
        function(before), "h($x)", replacement.replace("CAPTURE", "$x"), hits=around.count("HOLE")
    )
    assert dump(after) == dump(function(wanted))
