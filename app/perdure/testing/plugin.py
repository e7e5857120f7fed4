"""The pytest plugin with the `flow_test` fixture.

Pytest loads it wherever Perdure is installed, so it imports the engine only when the fixture is used.
"""

from collections.abc import Iterator

import pytest

from perdure import testing  # Pytest inspects a plugin's globals, which would resolve a lazy import.


@pytest.fixture(scope="session")
def flow_test() -> "Iterator[testing.FlowTest]":  # noqa: UP037 (pytest evaluates an unquoted annotation)
    """Run a flow's case file with `flow_test(FLOW)`, or an inline case with `flow_test.case(FLOW, script=...)`."""
    with testing.FlowTest() as instance:
        yield instance
