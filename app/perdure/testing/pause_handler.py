"""Applying a case's `on_pause` decisions to its paused run."""

from perdure.client.facade import AsyncClient
from perdure.records import RunRecord
from perdure.testing.cases import OUTPUTS_KEY, PauseDecision
from perdure.testing.node_paths import get_sort_key
from perdure.testing.script import CaseState
from perdure.testing.suite import plan_without_delays
from perdure_flow.compiler.site_lookup import strip_indexes
from perdure_flow.errors import UsageError


class PauseHandler:
    def __init__(self, client: AsyncClient, run_id: str, state: CaseState) -> None:
        self._client = client
        self._run_id = run_id
        self._state = state
        self._is_same_pause = False
        """Whether the last decision was a skip that left other failed steps."""
        self._decided_paths: set[str] = set()
        self._skipped_path: str | None = None

    def is_outdated(self, record: RunRecord) -> bool:
        """Return whether the workflow has yet to record the last skip."""
        return self._skipped_path in record.failed_steps

    async def apply_next_decision(self, record: RunRecord) -> bool:
        """Apply one decision to the paused run of `record`. Return False if the run stays paused."""
        paths = sorted(record.failed_steps, key=get_sort_key) or [OUTPUTS_KEY]
        if not self._is_same_pause:
            self._state.pauses.append(_summarize_pause(record))
        self._is_same_pause = False
        decisions = {path: decision for path in paths if (decision := self._find_decision(path))}
        if self._state.errors:
            return False
        try:
            if await self._apply_decisions(decisions, len(paths)):
                return True
        except UsageError as error:
            self._state.errors.append(f"on_pause: {error}")
            return False
        if self._state.case.expect.expected_status != "paused":
            self._state.warnings.append(self._describe_missing_decision(paths[0]))
        return False

    def _find_decision(self, path: str) -> PauseDecision | None:
        """Return the next decision for `path`. A single entry applies once per path, so that every case ends."""
        section = self._state.pause_decisions
        if not section.has_entry(path):
            return None
        is_single = not isinstance(self._state.case.on_pause[section.get_key(path)], list)
        return None if is_single and path in self._decided_paths else section.peek_entry(path)

    async def _apply_decisions(self, decisions: dict[str, PauseDecision], failed_count: int) -> bool:
        """Apply the first skip, since a resume or a cancel affects every failed step, and otherwise one of those."""
        for path, decision in decisions.items():
            if decision.action == "skip":
                self._consume_decisions([path])
                self._skipped_path = path
                self._is_same_pause = failed_count > 1
                await self._client.request_skip(self._run_id, path, decision.output)
                return True
        self._consume_decisions(list(decisions))
        actions = {decision.action for decision in decisions.values()}
        if "cancel" in actions:
            await self._client.request_cancel(self._run_id)
        elif actions == {"resume"}:
            await self._resume_run(next((decision.flow for decision in decisions.values() if decision.flow), None))
        else:
            return False
        return True

    def _consume_decisions(self, paths: list[str]) -> None:
        """Use one entry of each key that matches any of `paths`."""
        section = self._state.pause_decisions
        self._decided_paths.update(paths)
        for path in {section.get_key(path): path for path in paths}.values():
            section.take_entry(path)

    async def _resume_run(self, flow_file: str | None) -> None:
        if flow_file is None:
            await self._client.request_resume(self._run_id)
            return
        components = await self._client.get_components()
        run = await components.run_reader.get_run(self._run_id)
        flow_path = self._state.flow_directory / flow_file
        edited_flow = await components.pause_controller.compile_edit(run, flow_path, [run], priced=False)
        self._state.compiled_flow = plan_without_delays(edited_flow.program)
        services = await self._client.session.get_activity_services()
        services.compiled_flows[edited_flow.program.digest] = self._state.compiled_flow
        await components.pause_controller.resume([run], self._state.compiled_flow)

    def _describe_missing_decision(self, path: str) -> str:
        key = strip_indexes(path)
        return (
            f"note: `on_pause` has no decision{' left' if self._state.pause_decisions.has_entry(path) else ''} that "
            f"continues {path}. Add one, such as `on_pause: {{{key}: resume}}`, or expect `status: paused`. "
            "An outage, a rejected key and an exhausted quota pause a run unless the flow sets `on_error: interrupt`"
        )


def _summarize_pause(record: RunRecord) -> dict[str, object]:
    """Return the fields that an entry of `expect.pauses` is compared with."""
    error = record.error.model_dump() if record.error else {}
    return {**error, "failed_steps": sorted(record.failed_steps, key=get_sort_key)}
