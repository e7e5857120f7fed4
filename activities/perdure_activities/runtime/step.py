"""`Step`: one attempt at a step, which is the context that a runner receives."""

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from perdure_activities.runtime.callback_urls import can_have_replaced_urls, get_step_wait_paths, refresh_tokens
from perdure_activities.runtime.environment import Environment
from perdure_activities.runtime.run_variables import load_run_variables
from perdure_activities.runtime.scope import TemplateScope
from perdure_activities.runtime.services import Services
from perdure_activities.secrets.secret_inputs import StepSecrets
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.contracts import ops
from perdure_flow.contracts.node_paths import UNDO_SUFFIX, is_in_tool_call
from perdure_flow.contracts.payloads import Failure, OutageState, PackedValues, RunInfo, StepInput, StepResult
from perdure_flow.conversation.messages import File
from perdure_flow.definition.approval_answers import apply_edits
from perdure_flow.definition.base import Secret
from perdure_flow.definition.inputs import create_file_value
from perdure_flow.definition.secret_inputs import list_secret_names
from perdure_flow.errors import UsageError
from perdure_flow.templates.jinja_environment import NodeOutputs, to_text
from perdure_flow.templates.template import is_template
from perdure_store.database import Write
from perdure_store.repositories.events import STREAMED_EVENT_TYPES
from perdure_store.repositories.journal import CallState
lazy from perdure_activities.models.types import ModelRequest

RANKS_PER_STEP = 10_000
"""A write's rank is its step's sequence number times this, plus the attempt number. A lower rank never overwrites."""
EFFECT_GRACE_SECONDS = 3
"""The time that a side effect in progress has to finish after it is stopped."""
_IDEMPOTENCY_KEY_LENGTH = 32
_MAX_RECORDED_ERRORS = 20
_MAX_RECORDED_RESPONSE_LENGTH = 50_000
_MAX_PROGRESS_LENGTH = 2000


def compute_idempotency_key(run: RunInfo, call_key: str) -> str:
    """Return a key that is the same for every attempt at a call, and is safe in any header or file name."""
    key_material = f"{run.id}\n{run.nonce or run.retry}\n{call_key}"
    return hashlib.sha256(key_material.encode()).hexdigest()[:_IDEMPOTENCY_KEY_LENGTH]


class Step:
    """One attempt at a step. `field`, `text`, `texts`, `folder` and `idempotency_key` are the API of node plugins."""

    scope: TemplateScope
    """The template scope with the node's `vars`. It is set by `load`."""
    base_scope: TemplateScope
    """The template scope without the node's `vars`. It is set by `load`."""

    def __init__(
        self, services: Services, compiled_flow: CompiledFlow, step_input: StepInput, attempt_number: int
    ) -> None:
        self.services = services
        self.store = services.store
        self.compiled_flow = compiled_flow
        self.input = step_input
        self.site = compiled_flow.sites[step_input.ref]
        self.node = self.site.node
        self.path = step_input.path
        self.run = step_input.run
        idempotency_key = compute_idempotency_key(self.run, step_input.key)
        self.run_variables: dict[str, Any] = {"id": self.run.id, "idempotency_key": idempotency_key}
        """The value of `run` in templates."""
        rank = step_input.seq * RANKS_PER_STEP + min(attempt_number, RANKS_PER_STEP - 1)
        self.call = CallState(self.run.id, step_input.key, self.path, rank)
        self.packer = services.store.blobs.create_packer()
        self.writes: list[Write] = []
        """Committed together with the step's result."""
        self.accounting_writes: list[Write] = []
        """Committed with the call's record, whether the attempt succeeds or fails."""
        self.needs_durable_commit = False
        """A local step sets this if a later step will read its writes."""
        self.has_fallback = False
        """Whether a failure from now on should make the node try its next model."""
        self.on_last_failure: Callable[[Failure], Awaitable[None]] | None = None
        """Called when no retry or fallback remains. If it raises CallPaused, the failure does not count."""
        self.model_request: ModelRequest | None = None
        """The request of a model call that is about to be sent, or has been."""
        self.is_repeatable = False
        """Whether the step may run again without approval. It is set just before the call."""
        self.timeout: asyncio.Timeout | None = None
        self.is_stopped = False
        self.is_run_ending = False
        """Whether the step was stopped because the store has a cancellation of its run."""
        self.is_claiming = False
        """Whether the side effect is claimed, or about to be, so that `stop` gives it time to finish."""
        self.has_finished = False
        """Whether the attempt has left its timeout block, after which `stop` does nothing."""
        self.has_returned = False
        """Whether the runner has returned, so that the side effect has happened even if the step now fails."""
        self.response_text: str | None = None
        """The model's response in this attempt, which is recorded with an error."""
        self._secrets: StepSecrets | None = None
        self.started_at = time.time()

    @property
    def idempotency_key(self) -> str:
        return str(self.run_variables["idempotency_key"])

    @property
    def folder(self) -> Path:
        """The directory of the flow file that defines the node."""
        return self.site.module.flow.directory

    @cached_property
    def environment(self) -> Environment:
        """Fixed for the whole attempt, so that a change to a `.env` meanwhile cannot expose a secret."""
        return self.services.get_environment(self.site.program, self.site.module)

    @property
    def attempts(self) -> int:
        """The number of attempts at the node, including this one and excluding those lost with a worker."""
        return self.input.attempts + self.call.failures + 1

    @property
    def outage(self) -> OutageState:
        """The call's earlier failures in the present outage."""
        recovery = self.input.recovery
        return recovery.outage if recovery and recovery.outage else OutageState()

    @property
    def is_compensation(self) -> bool:
        """Whether the step is an undo, or is part of one."""
        return UNDO_SUFFIX in self.path

    async def load(self) -> None:
        """Load the step's values and secrets from the store, and apply an approver's edits to `node`."""
        program = self.site.program
        wait_paths = get_step_wait_paths(self) if self.compiled_flow.callback_references else {}
        self.run_variables |= await load_run_variables(self.services, self.compiled_flow, self.run, wait_paths)
        self.base_scope = await self.load_scope(self.input.values, self.run_variables)
        if program.has_secret_inputs:
            await self._load_secrets()
        self.scope = self.base_scope.with_names(self.node.vars) if self.node.vars else self.base_scope
        if self.input.edits:
            edits = await self.store.blobs.unpack(self.input.edits)
            if can_have_replaced_urls(self):
                edits = await refresh_tokens(self, edits)
            edits = self._secrets.expand_placeholders(edits) if self._secrets else edits
            self.node = apply_edits(self.site.node, edits)

    async def load_scope(self, values: PackedValues, run_variables: Mapping[str, Any]) -> TemplateScope:
        """Return a scope with `values`, and with `run_variables` as `run`."""
        scope = await TemplateScope.load(self.store.blobs, values, self.site.program.optional_names, run=run_variables)
        if can_have_replaced_urls(self):
            return scope.with_names(**{name: await refresh_tokens(self, scope[name]) for name in values})
        return scope

    def field(self, name: str) -> Any:
        """Render the node's templated field `name`, keeping the type of its value."""
        return self.scope.render(self.node.get_templated_field(name))

    def text(self, name: str) -> str | None:
        """Render the node's templated field `name` as text, or return None if it is not set."""
        source = self.node.get_templated_field(name)
        return None if source is None else self.scope.render_text(source)

    def texts[K](self, sources: Mapping[K, Any]) -> dict[K, str]:
        """Render each value of `sources`, such as headers, as text. A `Secret` is read from `environment`."""
        return {key: self._render_text_or_secret(source) for key, source in sources.items()}

    def redact(self, value: Any) -> Any:
        """Return `value` with each secret replaced by its name. It never raises, so error handling can call it."""
        try:
            environment = self.environment
        except UsageError:  # This attempt has read nothing from the unreadable `.env`.
            environment = Environment(secret_names=self.site.program.secret_variable_names)
        redactor = environment.get_redactor(for_tools=is_in_tool_call(self.path))
        return redactor.redact(self._secrets.redact(value) if self._secrets else value)

    def add_file(self, content: bytes, name: str, media_type: str | None = None) -> File:
        """Store `content` with the step's result, and return its file value."""
        self.packer.add_bytes(content)
        return create_file_value(content, name, media_type)

    def emit(self, event_type: str, **fields: Any) -> None:
        """Emit an event of the node. A batch's rows emit no streamed text, which nothing would display."""
        if self.run.batch is None or event_type not in STREAMED_EVENT_TYPES:
            self.store.events.emit(self.run.id, event_type, node=self.path, attempt=self.attempts, **fields)

    def get_remaining_seconds(self) -> float | None:
        """Return the time until this attempt's timeout, or None if it has none."""
        deadline = self._get_deadline()
        if deadline is None:
            return self.site.planned_node.timeout or None
        return deadline - time.monotonic()

    @contextmanager
    def suspend_timeout(self) -> Iterator[None]:
        """Exclude the block, such as a queue or a download, from the timeout. The planned node must be `patient`."""
        deadline = self._get_deadline()
        if self.timeout is None or deadline is None or self.is_stopped:
            yield
            return
        loop = asyncio.get_running_loop()
        remaining_seconds = deadline - loop.time()
        self.timeout.reschedule(None)
        try:
            yield
        finally:
            if not self.is_stopped:
                self.timeout.reschedule(loop.time() + remaining_seconds)

    def stop(self) -> None:
        """Expire the attempt's timeout: immediately, or after `EFFECT_GRACE_SECONDS` if its side effect has begun."""
        if self.is_stopped or self.has_finished:
            return
        self.is_stopped = True
        if self.timeout is not None and not self.timeout.expired():
            grace_seconds = EFFECT_GRACE_SECONDS if self.is_claiming else 0
            deadline = asyncio.get_running_loop().time() + grace_seconds
            self.timeout.reschedule(min(deadline, self.timeout.when() or deadline))

    def record_error(self, failure: Failure) -> None:
        """Add a failed attempt to the call's record."""
        error = failure.to_node_error(self.path)
        if self.response_text is not None:
            error["response"] = self.redact(self.response_text)[:_MAX_RECORDED_RESPONSE_LENGTH]
        self.call.errors = [*self.call.errors, error][-_MAX_RECORDED_ERRORS:]

    def create_undo_writes(self) -> list[Write]:
        """Return the write that saves the node's undo, or no write if it has none."""
        return [] if self.input.undo is None else [self.store.effects.build_undo_write(self.call, self.input.undo)]

    def create_status_write(self, status: str, **columns: Any) -> Write:
        """Return the write of the node's row, with `status` and any other `columns`."""
        columns = {"rank": self.call.rank, "attempts": self.attempts, "started": self.started_at, **columns}
        return self.store.journal.build_node_write(self.run.id, self.path, self.node.type, status, **columns)

    def mark_started(self) -> None:
        """Emit the node's start and its `progress` text, and record it as running unless it is a pure step."""
        self.emit("node_started", data={"type": self.node.type})
        if self.node.progress is not None:
            self.emit("progress", text=self.redact(self.scope.render_text(self.node.progress))[:_MAX_PROGRESS_LENGTH])
        if self.node.kind != "quick":
            self.store.database.schedule_write([self.create_status_write("running")])

    def complete(self, outputs: Mapping[str, Any]) -> StepResult:
        """Add the writes that complete the node with `outputs`, and return its final result."""
        output = {**self.packer.pack(outputs), "error": None}
        self.writes += [self.create_status_write("completed", output=output), *self.create_undo_writes()]
        self.emit("node_finished", data={"status": "completed"})
        return StepResult(output=output)

    async def _load_secrets(self) -> None:
        """Prepare to redact the run's secret inputs, and reveal to a side effect or a condition those that it reads."""
        encrypted_secrets = await self.store.runs.load_secrets(self.run.id)
        self._secrets = StepSecrets(self.services.secret_vault.decrypt(encrypted_secrets))
        is_side_effect = self.input.op == ops.RUN.name and self.node.kind == "effect"
        if "inputs" in self.input.values and (is_side_effect or self.input.op == ops.WHEN.name):
            inputs = NodeOutputs(self.base_scope["inputs"])
            for name in inputs.keys() & list_secret_names(self.site.module.flow.inputs):
                inputs[name] = self._secrets.reveal(inputs[name])
            self.base_scope = self.base_scope.with_names(inputs=inputs)

    def _render_text_or_secret(self, source: Any) -> str:
        if isinstance(source, Secret):
            return source.prefix + self.environment.get_secret(source.env)
        if isinstance(source, str) and is_template(source):
            return self.scope.render_text(source)
        return to_text(source)

    def _get_deadline(self) -> float | None:
        return self.timeout.when() if self.timeout else None
