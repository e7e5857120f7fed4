"""Flow tests: cases that the real engine runs, with a script that mocks models, side effects and approvals."""

lazy from perdure.testing.flow_test import FlowTest  # Pytest imports this package at every startup.

__all__ = ["FlowTest"]
