"""The Python API for flow tests. A case that fails raises `AssertionError`."""

import os
from pathlib import Path
from typing import Any, Self

from perdure.client.event_loop_thread import EventLoopThread
from perdure.records import RunRecord
from perdure.testing.cases import parse_cases
from perdure.testing.results import Report
from perdure.testing.runner import CaseRunner
from perdure.testing.suite import CaseSuite
from perdure_flow.compiler.compiler import FlowSource, compile_flow
from perdure_flow.errors import NotFound
from perdure_flow.loader.document import Document


class FlowTest:
    """The value of the `flow_test` fixture. Outside pytest, use it in a `with` block."""

    def __init__(self) -> None:
        self._loop_thread = EventLoopThread()
        self._runner = CaseRunner()

    def __enter__(self) -> Self:
        self._loop_thread.run(self._runner.open())
        return self

    def __exit__(self, *_: object) -> None:
        self._loop_thread.run(self._runner.close())
        self._loop_thread.close()

    def __call__(self, flow: str | os.PathLike[str], only: str = "") -> Report:
        """Run the cases in the case file of `flow` whose names contain `only`, and return the report."""
        __tracebackhide__ = True
        suite = CaseSuite.load(Path(flow))
        if not suite.filter_by_name(only):
            raise NotFound(f"no case has {only!r} in its name")
        return self._assert_suite_passes(suite)

    def case(self, flow: FlowSource, **case: Any) -> RunRecord:
        """Run one case, whose keys are the keyword arguments, and return the record of its run."""
        __tracebackhide__ = True
        document = Document([case])
        suite = CaseSuite(compile_flow(flow).program, parse_cases(document), document)
        [result] = self._assert_suite_passes(suite).cases
        return result.record

    def _assert_suite_passes(self, suite: CaseSuite) -> Report:
        __tracebackhide__ = True
        report = self._loop_thread.run(self._runner.run_suite(suite))
        if report.failed:
            raise AssertionError("\n".join(line for case in report.failed for line in case.format_lines()))
        return report
