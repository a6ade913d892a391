"""A differential test: random combinations, stock against patched. See --cases and --cases-seed.

A case depends only on the seed, its number and the release, so one that fails can be run again with -k.
"""

import math
import random

import pytest

from parity.checks import TRL, first_line, tier
from parity.drawing import PATCHED, draw_case
from regraft.trials import differences, train, train_both, update_error
from regraft.trials.comparing import TOLERANCE

ATTEMPTS = 10


def pytest_generate_tests(metafunc):
    seed, numbers = metafunc.config.option.cases_seed, range(metafunc.config.option.cases)
    cases = [(PATCHED[number % len(PATCHED)], f"seed{seed}-case{number}") for number in numbers]
    metafunc.parametrize(("trainer", "name"), cases)


def trained_by_stock(trainer, draw):
    """Stock rejects some combinations, and learns nothing from others. Those are drawn again."""
    rejections = []
    for _ in range(ATTEMPTS):
        case, packs = draw_case(trainer, draw)
        try:
            stock = train(case, patched=False)
        except Exception as error:
            rejections.append(first_line(error))
            continue
        if 0 < stock.update.norm() < math.inf:
            return stock, packs, len(rejections)
        rejections.append("no update")
    pytest.fail(f"stock trained none of {ATTEMPTS} combinations: {rejections}")


def magnifies_rounding(stock):
    """Whether stock itself ends elsewhere if its weights' last bits differ. Then only one step can tell."""
    nudged = train(stock.case.but(spread=stock.case.spread * (1 + 2**-23)), patched=False)
    return update_error(stock, nudged) > TOLERANCE / 10


def test_a_random_combination(trainer, name, row, monkeypatch):
    row.update(trainer=trainer, name=name)
    draw = random.Random(f"{TRL} {name}")
    if draw.random() < 0.3:
        monkeypatch.setenv("REGRAFT_AS_GPU", "1")
    stock, packs, row["redrawn"] = trained_by_stock(trainer, draw)
    print(stock.case)
    patched = train(stock.case, patched=True)
    if differences(stock, patched) and magnifies_rounding(stock):
        row["steps"] = 1
        stock, patched = train_both(stock.case.but(steps=1))
    row.update(tier=tier(patched), model=stock.case.model_type, options=sorted(stock.case.options))
    assert differences(stock, patched) == []
    row["error"] = float(f"{update_error(stock, patched):.0e}")
    assert not stock.report[trainer].counts, "the reference was not stock"
    assert tier(patched), "the patch did not run"
    assert "packed" in tier(patched) or not packs, patched.report[trainer].notes
