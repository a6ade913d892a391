"""The `sampled` marker: the default run has a few of a test's combinations, and the rest are slow.

Each value of each parameter is in one of the few, unless `sampled(most=N)` allows only N of them.
"""

import math
from collections import defaultdict

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "sampled(most): run each value once; the other combinations are slow")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    by_test = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("slow"):
            by_test[item.parent, item.originalname].append(item)
    for cases in by_test.values():
        for item in _beyond_a_cover(cases, **cases[0].get_closest_marker("sampled").kwargs):
            item.add_marker(pytest.mark.slow)


def _beyond_a_cover(cases, most=math.inf):
    """The cases that are left after taking, again and again, the one with the most new values."""
    unseen = {item: {(name, id(value)) for name, value in item.callspec.params.items()} for item in cases}
    while any(unseen.values()) and len(cases) - len(unseen) < most:
        taken = unseen.pop(max(unseen, key=lambda item: len(unseen[item])))
        unseen = {item: values - taken for item, values in unseen.items()}
    return list(unseen)
