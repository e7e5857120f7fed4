"""`ChatService`: the client's operations that run one turn of a chat flow."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from perdure.executions.ids import generate_id
from perdure.executions.lifecycle import ExecutionLifecycle
from perdure.executions.options import BudgetLimits, RunOptions, get_base_directory, validate_options
from perdure.records import RunRecord
from perdure.runs.service import RunService
from perdure_flow.contracts.payloads import RunInfo
from perdure_flow.errors import StepError, UsageError
from perdure_store.store import Store
lazy from perdure.executions.inputs import validate_inputs
lazy from perdure.runs.launcher import InitialState, RunLauncher
lazy from perdure.threads.history import build_private_history
lazy from perdure_flow.compiler.compiler import FlowSource, compile_flow
lazy from perdure_flow.compiler.planner import CompiledFlow
lazy from perdure_flow.conversation.chat_interface import get_chat_interface


class ChatService:
    def __init__(self, store: Store, lifecycle: ExecutionLifecycle, launcher: RunLauncher, runs: RunService) -> None:
        self._store = store
        self._lifecycle = lifecycle
        self._launcher = launcher
        self._runs = runs

    async def start_chat(
        self,
        flow: FlowSource,
        message: str,
        inputs: Mapping[str, Any] | None = None,
        *,
        history: Sequence[Mapping[str, Any]] | None = None,
        **options: Unpack[RunOptions],
    ) -> str:
        """Start one turn of a chat flow, and return the run's id without waiting.

        The turn follows either the stored thread that the option `thread` names, or the messages in `history`. A turn
        without a `thread` is not added to any listed thread.
        """
        validate_options(options, RunOptions)
        if options.get("thread") is not None and history is not None:
            raise UsageError("pass either `thread` or `history`, not both")
        compiled_flow = compile_flow(flow, model=options.get("model"), on_error=options.get("on_error"))
        all_inputs = {**(inputs or {}), get_chat_interface(compiled_flow).message: message}
        # Even with no history the run needs a thread, by which the engine knows that a person waits for the reply.
        if options.get("thread") is None:
            run_id = await self._create_run_with_history(compiled_flow, all_inputs, history or (), options)
            if run_id is not None:
                return run_id
        return await self._runs.start(flow, all_inputs, **options)

    async def chat(
        self,
        flow: FlowSource,
        message: str,
        inputs: Mapping[str, Any] | None = None,
        *,
        history: Sequence[Mapping[str, Any]] | None = None,
        **options: Unpack[RunOptions],
    ) -> RunRecord:
        """Run one turn of a chat flow until it finishes or needs a person. This is `start_chat` and then `wait`."""
        return await self._runs.wait(await self.start_chat(flow, message, inputs, history=history, **options))

    async def _create_run_with_history(
        self,
        compiled_flow: CompiledFlow,
        inputs: Mapping[str, Any],
        history: Sequence[Mapping[str, Any]],
        options: RunOptions,
    ) -> str | None:
        """Create the run and return its id, or return None if a run with the requested id exists."""
        await self._lifecycle.check_id_collision("run", options.get("id"))
        validated_inputs = await validate_inputs(compiled_flow.program.flow, inputs, get_base_directory(options))
        run_id = options.get("id") or generate_id()
        try:
            thread_id, writes = build_private_history(self._store, run_id, history)
        except StepError as error:
            raise UsageError(f"history: {error.message}") from None
        info = RunInfo(id=run_id, snapshot=compiled_flow.program.digest, thread=thread_id)
        is_created = await self._launcher.create_run(
            compiled_flow,
            validated_inputs,
            info,
            InitialState(writes=writes),
            limits=BudgetLimits.from_options(options),
        )
        return run_id if is_created else None
