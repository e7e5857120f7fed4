"""A flow's validated test cases."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from perdure.testing.case_validation import iter_entries, validate_case, validate_skip_outputs
from perdure.testing.cases import FlowCase, get_cases_path, read_cases
from perdure_flow.compiler.compiler import compile_flow
from perdure_flow.compiler.planner import CompiledFlow, plan_program
from perdure_flow.compiler.program import Program
from perdure_flow.definition.base import KeyPath
from perdure_flow.definition.inputs import ValidatedInputs
from perdure_flow.errors import FlowError, NotFound, UsageError
from perdure_flow.loader.document import Document


def plan_without_delays(program: Program) -> CompiledFlow:
    """Return a plan without timeouts and retry intervals. The compiler's cached plan is shared with real runs."""
    compiled_flow = plan_program(program)
    for site in compiled_flow.sites.values():
        site.planned_node.timeout = 0
        site.planned_node.retry_interval = 0
    return compiled_flow


class CaseSuite:
    def __init__(self, program: Program, cases: Sequence[FlowCase], document: Document) -> None:
        """Validate `cases` against `program`, and raise `FlowError` with all validation errors."""
        self.cases = dict(enumerate(cases))
        """The cases by their index in `document`."""
        self.document = document
        self.compiled_flow = plan_without_delays(program)
        self._flows_by_policy = {program.on_error: self.compiled_flow}
        self._edited_flows: dict[int, list[CompiledFlow]] = {index: [] for index in self.cases}
        """By the index of a case, the flows on which it resumes."""
        directory = program.flow.directory
        self.inputs = [
            ValidatedInputs.validate(
                program.flow.inputs, case.inputs, flow_directory=directory, base_directory=directory
            )
            for case in cases
        ]
        self._validate_cases()

    @classmethod
    def load(cls, flow_path: Path) -> Self:
        """Load the flow at `flow_path` and its case file. Raise `NotFound` if it has no cases."""
        program = compile_flow(flow_path).program
        cases_path = get_cases_path(flow_path)
        if cases_path.exists():
            cases, document = read_cases(cases_path)
            if cases:
                return cls(program, cases, document)
        raise NotFound(f"{flow_path} has no cases; add some to {cases_path}, or record a run with --record RUN_ID")

    def filter_by_name(self, text: str) -> bool:
        """Remove the cases whose names do not contain `text`, ignoring case. Return whether any case remains."""
        self.cases = {index: case for index, case in self.cases.items() if text.lower() in case.name.lower()}
        return bool(self.cases)

    def get_flow(self, case: FlowCase) -> CompiledFlow:
        """Return the flow with the `on_error` option of `case`."""
        program = self.compiled_flow.program
        policy = case.on_error or program.on_error
        if policy not in self._flows_by_policy:
            overridden_program = Program(program.modules, program.model, policy, program.version, program.code)
            self._flows_by_policy[policy] = plan_without_delays(overridden_program)
        return self._flows_by_policy[policy]

    async def validate_skips(self) -> None:
        """Raise `FlowError` if the outputs of a `skip` do not fit its step. This needs an event loop."""
        errors = []
        for index, case in self.cases.items():
            async for key_path, message in validate_skip_outputs(case, self._list_flows(index)):
                errors.append(self.document.create_error((index, *key_path), message))
        if errors:
            raise FlowError(errors)

    def _list_flows(self, index: int) -> list[CompiledFlow]:
        return [self.compiled_flow, *self._edited_flows[index]]

    def _validate_cases(self) -> None:
        errors = []
        for index, case in self.cases.items():
            for key_path, message in self.inputs[index].errors:
                errors.append(self.document.create_error((index, "inputs", *key_path), message))
            # Without its edited flows, a case's references to their nodes would be reported too.
            case_errors = self._load_edited_flows(index) or validate_case(case, self._list_flows(index))
            errors += [self.document.create_error((index, *key_path), message) for key_path, message in case_errors]
        if errors:
            raise FlowError(list(dict.fromkeys(errors)))

    def _load_edited_flows(self, index: int) -> list[tuple[KeyPath, str]]:
        """Compile the flows on which the case at `index` resumes, and return their errors."""
        errors: list[tuple[KeyPath, str]] = []
        for key_path, _, decision in iter_entries("on_pause", self.cases[index].on_pause):
            if decision.flow is not None:
                try:
                    self._edited_flows[index].append(
                        compile_flow(self.compiled_flow.program.flow.directory / decision.flow)
                    )
                except UsageError as error:
                    errors.append(((*key_path, "flow"), str(error)))
        return errors
