import textwrap
import uuid

import pytest


@pytest.fixture
def write_unique_flow(write_flow):
    """Return a function that writes a flow with a unique name, because prompt versions are stored by flow name."""
    return lambda text: write_flow(f"name: f{uuid.uuid4().hex}\n{textwrap.dedent(text)}")
