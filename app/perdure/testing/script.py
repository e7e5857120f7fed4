"""The state of a running case: its remaining scripted entries, and what the run has done so far."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from itertools import accumulate, count
from typing import Any

from perdure.testing.cases import Answer, Decision, FlowCase, PauseDecision, WaitEvent
from perdure.testing.node_paths import find_best_match
from perdure.testing.scheduler import StepScheduler
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.compiler.site_lookup import strip_indexes


class UnscriptedError(Exception):
    """The run reached a step or an approval request for which the case has no entry."""


class ScriptSection[T]:
    """A section of a case, such as `script`. A list is consumed in order, and a single entry is reused."""

    def __init__(
        self, name: str, entries: dict[str, T | list[T]], count_uses: Callable[[T], int] = lambda entry: 1
    ) -> None:
        """`count_uses` returns how many times an entry of a list is used."""
        self._name = name
        self._entries = entries
        self._cumulative_counts = {
            key: [0, *accumulate(map(count_uses, entry))] for key, entry in entries.items() if isinstance(entry, list)
        }
        self.use_counts: Counter[str] = Counter()

    def has_entry(self, path: str) -> bool:
        return find_best_match(self._entries, path) is not None

    def get_key(self, path: str) -> str:
        """Return the key that applies to the node at `path`. Raise `UnscriptedError` if there is none."""
        key = find_best_match(self._entries, path)
        if key is None:
            raise UnscriptedError(f"{path} was reached, but `{self._name}` has no entry for {strip_indexes(path)}")
        return key

    def peek_entry(self, path: str) -> T | None:
        """Return the next entry for the node at `path` without using it, or None if its list is exhausted."""
        key = self.get_key(path)
        entry = self._entries[key]
        if not isinstance(entry, list):
            return entry
        index = bisect_right(self._cumulative_counts[key], self.use_counts[key]) - 1
        return entry[index] if index < len(entry) else None

    def take_entry(self, path: str) -> T:
        """Return the next entry for the node at `path`. Raise `UnscriptedError` if there is none."""
        key = self.get_key(path)
        entry = self.peek_entry(path)
        if entry is None:
            raise UnscriptedError(
                f"{path} needed more than the {self.use_counts[key]} entries for {key} in `{self._name}`"
            )
        self.use_counts[key] += 1
        return entry

    def describe_unused(self, *, include_single: bool) -> list[str]:
        """Return a message for each list with unused entries. `include_single` also reports unused single entries."""
        messages = []
        for key, entry in self._entries.items():
            if not isinstance(entry, list) and not include_single:
                continue
            expected_count = self._cumulative_counts[key][-1] if isinstance(entry, list) else 1
            if self.use_counts[key] < expected_count:
                messages.append(f"{key} used {self.use_counts[key]} of its {expected_count} entries in `{self._name}`")
        return messages


class CaseState:
    def __init__(self, case: FlowCase, compiled_flow: CompiledFlow) -> None:
        self.case = case
        self.compiled_flow = compiled_flow
        """The flow on which the run is. A decision to resume can replace it."""
        self.flow_directory = compiled_flow.program.flow.directory
        self.answers: ScriptSection[Answer] = ScriptSection("script", case.script, lambda answer: answer.times)
        self.decisions: ScriptSection[Decision] = ScriptSection("approvals", case.approvals)
        self.events: ScriptSection[WaitEvent] = ScriptSection("events", case.events)
        self.pause_decisions: ScriptSection[PauseDecision] = ScriptSection("on_pause", case.on_pause)
        self.pauses: list[dict[str, Any]] = []
        """The error and the failed steps of each pause so far."""
        self.scheduler = StepScheduler()
        self.tool_call_ids = (f"call_{number}" for number in count(1))
        self.errors: list[str] = []
        """Errors that fail the case even if the flow's `on_error` handles them."""
        self.warnings: list[str] = []
        """Possible mistakes that may be intentional, so they are reported only if the case fails."""
        self.sent_requests: list[tuple[str, dict[str, Any]]] = []
        """The node path and the rendered request of each scripted call."""
        self.reached_refs: set[str] = set()
        """The refs of the nodes that ran, and `REF.CASE` for each branch outcome."""
        self.has_opened_request = False
        self.expirable_paths: set[str] = set()
        """The paths of the nodes whose requests have a timeout."""

    def describe_unused(self) -> list[str]:
        """Return a message for each unused entry that fails the case.

        An approval that was never requested, or a pause that never occurred, is a defect of the flow, but an unused
        single response may be shared with other cases.
        """
        return [
            *self.answers.describe_unused(include_single=False),
            *self.decisions.describe_unused(include_single=True),
            *self.events.describe_unused(include_single=True),
            *self.pause_decisions.describe_unused(include_single=True),
        ]
