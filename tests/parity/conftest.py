import json

import pytest

pytest.register_assert_rewrite("parity.checks")


@pytest.fixture
def row(record_property):
    """What a test puts here becomes a case of the results that `nox -s smoke` records."""
    described = {}
    yield described
    record_property("case", json.dumps(described))
