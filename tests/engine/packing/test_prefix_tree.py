import random

import numpy as np
import pytest

from regraft.engine.packing.prefix_tree import LEAST_SHARED_TOKENS, CachedPrefix, Row, pack


def random_rows(rng, count):
    """From a few stems and a tiny alphabet, so that prefixes, duplicates and near misses are common."""
    stems = [[rng.randrange(3) for _ in range(rng.randint(1, 12))] for _ in range(3)]
    rows = []
    for _ in range(count):
        tokens = [token for stem in rng.choices(stems, k=rng.randint(1, 3)) for token in stem]
        tokens = tokens[: rng.randint(1, len(tokens))] if rng.random() < 0.3 else tokens
        outputs = np.arange(rng.randrange(len(tokens)), len(tokens))
        rows.append(Row(np.array(tokens), rng.choice([0, 0, 0, 2]), outputs))
    return rows


def seen_by_each_token(layout):
    seen = [[] for _ in layout.tokens]
    for segment in layout.segments:
        for query in range(segment.seen_from, segment.seen_until):
            keys = np.r_[layout.keys_of(segment)]
            seen[query] += list(keys if segment.is_reused else keys[keys <= query])
    return seen


@pytest.mark.parametrize("seed", range(150))
def test_every_token_sees_exactly_its_own_row(seed):
    rng = random.Random(seed)
    rows = random_rows(rng, rng.randint(1, 9))
    layout = pack(rows)
    seen = seen_by_each_token(layout)
    for row, path in zip(rows, layout.paths, strict=True):
        assert layout.tokens[path].tolist() == row.tokens.tolist()
        assert layout.positions[path].tolist() == [row.first_position + i for i in range(len(path))]
        assert all(seen[token] == path[: i + 1].tolist() for i, token in enumerate(path))
    assert layout.copies.min() >= 1
    assert layout.copies.sum() == sum(len(row.tokens) for row in rows)


@pytest.mark.parametrize("seed", range(150))
def test_reused_keys_are_the_right_ones_and_are_never_outputs(seed):
    rng = random.Random(seed)
    rows = random_rows(rng, 8)
    earlier, rows = rows[:4], rows[3:]
    first = pack(earlier)
    cached = [
        CachedPrefix(Row(r.tokens, r.first_position), path)
        for r, path in zip(earlier, first.paths, strict=True)
    ]
    layout = pack(rows, cached)
    tokens = np.concatenate([layout.tokens, first.tokens[layout.reused]])
    positions = np.concatenate([layout.positions, first.positions[layout.reused]])
    seen = seen_by_each_token(layout)
    for row, path in zip(rows, layout.paths, strict=True):
        assert tokens[path].tolist() == row.tokens.tolist()
        assert positions[path].tolist() == [row.first_position + i for i in range(len(path))]
        assert all(seen[path[output]] == path[: output + 1].tolist() for output in row.outputs)
    assert layout.outputs.max() < len(layout.tokens)


def test_prefixes_are_shared_as_a_tree():
    system, first, second = list(range(10, 20)), [1] * 6, [2] * 5
    rows = [system + first + [7], system + second + [8, 8], system + first + [9], system + second + [6]]
    layout = pack([Row(np.array(row)) for row in rows])
    assert sorted(map(len, layout.segments)) == [1, 1, 1, 2, 5, 6, 10]


@pytest.mark.parametrize(
    ("common", "tokens"), [(LEAST_SHARED_TOKENS - 1, 2 * LEAST_SHARED_TOKENS), (LEAST_SHARED_TOKENS, 6)]
)
def test_a_chance_agreement_is_not_worth_a_segment(common, tokens):
    assert len(pack([Row(np.array([5] * common + [last])) for last in (1, 2)]).tokens) == tokens


def test_equal_tokens_at_other_positions_are_not_shared():
    assert len(pack([Row(np.arange(9), 0), Row(np.arange(9), 1)]).tokens) == 18
