"""The runner of test cases, which uses a temporary Temporal server and store."""

import asyncio
import tempfile
from contextlib import AsyncExitStack
from itertools import count
from pathlib import Path
from typing import Self

from perdure.client.facade import AsyncClient
from perdure.client.session import Session
from perdure.runs.launcher import InitialState
from perdure.testing.assertions import find_differences
from perdure.testing.cases import FlowCase
from perdure.testing.driver import CaseDriver
from perdure.testing.fakes import FakeServices
from perdure.testing.results import CaseResult, Coverage, Report
from perdure.testing.script import CaseState
from perdure.testing.suite import CaseSuite
from perdure.threads.history import build_private_history
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.contracts.payloads import RunInfo
from perdure_flow.definition.inputs import ValidatedInputs
from perdure_flow.definition.tools import BuiltinCall
from perdure_flow.nodes import Branch
from perdure_flow.nodes.control import parse_aware_timestamp
from perdure_store.repositories.run_contexts import RunContext
from perdure_worker.embedded import temporal_server
from perdure_worker.settings import Settings

_MAX_CONCURRENT_CASES = 8
_TASK_QUEUE = "perdure-test"


class _EmbeddedSettings(Settings):
    """Settings that ignore a Temporal cluster configured in the environment."""

    cluster = None


class CaseRunner:
    """Runs cases between `open` and `close`, or in an `async with` block."""

    _client: AsyncClient

    def __init__(self) -> None:
        self._fakes = FakeServices()
        self._case_numbers = count(1)
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_CASES)
        self._exit_stack = AsyncExitStack()

    async def open(self) -> Self:
        """Start a server, a store and a worker in a temporary directory."""
        async with AsyncExitStack() as stack:
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="perdure-test-")))
            stack.callback(temporal_server.stop_server, home, force=True)
            await asyncio.to_thread(temporal_server.ensure_running, home, ephemeral=True)
            # Starting a run on a named queue requires no API key or local model. This process is its only worker.
            settings = _EmbeddedSettings(home, database_url=None, queue=_TASK_QUEUE)
            session = Session(settings, create_activity_services=self._fakes.build_services_factory())
            self._client = await stack.enter_async_context(AsyncClient.from_session(session))
            host = await session.get_host()
            await host.ensure_worker(_TASK_QUEUE)
            self._exit_stack = stack.pop_all()
        return self

    async def close(self) -> None:
        await self._exit_stack.aclose()

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def run_suite(self, suite: CaseSuite) -> Report:
        """Run the cases of `suite`. Raise `FlowError`, and run none, if the outputs of a `skip` are invalid."""
        await suite.validate_skips()
        compiled_flow = suite.compiled_flow
        states = {index: CaseState(case, suite.get_flow(case)) for index, case in suite.cases.items()}
        results = await asyncio.gather(*(self.run_case(suite, index, state) for index, state in states.items()))
        reached_refs = {ref for state in states.values() for ref in state.reached_refs}
        coverage = _compute_coverage(compiled_flow, reached_refs)
        return Report(flow=compiled_flow.program.flow.name, cases=results, coverage=coverage)

    async def run_case(self, suite: CaseSuite, index: int, state: CaseState) -> CaseResult:
        """Run the case at `index` in `suite`, and evaluate its assertions."""
        async with self._semaphore:
            run_id = f"case-{next(self._case_numbers)}"
            self._fakes.register_run(run_id, state)
            await self._start_run(run_id, state, suite.inputs[index])
            await CaseDriver(self._client, run_id, state).run()
            record = await self._client.show(run_id)
            steps = await self._client.steps(run_id)
            if record.status in ("paused", "waiting"):
                await self._cancel_run(run_id, state.compiled_flow)
        # An error in the script causes all other differences, so they are not reported with it.
        differences = list(state.errors)
        if not differences:
            differences += find_differences(state, record, steps)
            differences += state.describe_unused()
        if differences:
            differences += state.warnings
        return CaseResult(
            name=state.case.name,
            file=suite.document.file,
            line=suite.document.lines.get((index,)),
            differences=list(dict.fromkeys(differences)),
            record=record,
        )

    async def _cancel_run(self, run_id: str, compiled_flow: CompiledFlow) -> None:
        """End a run that its case left unfinished. Its undos get an empty script, so they do not affect the case."""
        state = CaseState(FlowCase(), compiled_flow)
        self._fakes.register_run(run_id, state)
        await self._client.request_cancel(run_id)
        await CaseDriver(self._client, run_id, state).run()

    async def _start_run(self, run_id: str, state: CaseState, inputs: ValidatedInputs) -> None:
        components = await self._client.get_components()
        run_info = RunInfo(id=run_id, snapshot=state.compiled_flow.program.digest)
        run_values = state.case.run
        packer = components.store.blobs.create_packer()
        context = RunContext(
            started_at=None
            if run_values.started_at is None
            else parse_aware_timestamp(run_values.started_at).timestamp(),
            scheduled_at=run_values.scheduled_at,
            previous=None if run_values.previous is None else packer.pack(run_values.previous),
        )
        if packer:
            await packer.commit()
        initial_state = InitialState(context=context)
        if state.case.history is not None:
            run_info.thread, initial_state.writes = build_private_history(components.store, run_id, state.case.history)
        await components.run_launcher.create_run(state.compiled_flow, inputs, run_info, initial_state)


def _compute_coverage(compiled_flow: CompiledFlow, reached_refs: set[str]) -> Coverage:
    node_refs = []
    outcome_refs = []
    for ref, site in compiled_flow.sites.items():
        if not isinstance(site.node, BuiltinCall):
            node_refs.append(ref)
        if isinstance(site.node, Branch):
            outcome_refs += [f"{ref}.{outcome}" for outcome in (*site.node.cases, "otherwise")]
    return Coverage(
        nodes=len(node_refs),
        branches=len(outcome_refs),
        unreached_nodes=[ref for ref in node_refs if ref not in reached_refs],
        unreached_branches=[ref for ref in outcome_refs if ref not in reached_refs],
    )
