"""`AsyncClient`: the public facade over the services.

To add an operation, write a method of a service, and add one line for it here and in `sync_facade.py`.
"""

import asyncio
import os
from pathlib import Path
from typing import Any, Self

from perdure.access.action_service import ActionService
from perdure.access.token_service import TokenService
from perdure.backups.service import BackupRecord, RestoreRecord, create_home_backup, restore_home_backup
from perdure.batches.service import BatchService
from perdure.client.components import Components
from perdure.client.delegation import ServiceDelegator, set_method_names
from perdure.client.session import Session
from perdure.files.service import FileService
from perdure.notifications.service import NotificationService
from perdure.prompts.service import PromptService
from perdure.recovery.retry_service import RetryService
from perdure.reruns.service import RerunService
from perdure.retention.service import RetentionService
from perdure.runs.pause_service import PauseService
from perdure.runs.queries import RunQueryService
from perdure.runs.scope import RunScope
from perdure.runs.service import RunService
from perdure.schedules.service import ScheduleService
from perdure.threads.chat import ChatService
from perdure.threads.service import ThreadService
from perdure.waits.service import WaitService
from perdure.webhooks.service import DeliveryService
from perdure.workers.service import WorkerService
from perdure_worker.settings import Settings

_runs = ServiceDelegator(lambda components: components.runs)
_waits = ServiceDelegator(lambda components: components.waits)
_pauses = ServiceDelegator(lambda components: components.pauses)
_run_queries = ServiceDelegator(lambda components: components.run_queries)
_reruns = ServiceDelegator(lambda components: components.reruns)
_retries = ServiceDelegator(lambda components: components.retries)
_batches = ServiceDelegator(lambda components: components.batches)
_schedules = ServiceDelegator(lambda components: components.schedules)
_chat = ServiceDelegator(lambda components: components.chat)
_threads = ServiceDelegator(lambda components: components.threads)
_prompts = ServiceDelegator(lambda components: components.prompts)
_tokens = ServiceDelegator(lambda components: components.tokens)
_actions = ServiceDelegator(lambda components: components.actions)
_deliveries = ServiceDelegator(lambda components: components.deliveries)
_notifications = ServiceDelegator(lambda components: components.notifications)
_files = ServiceDelegator(lambda components: components.files)
_retention = ServiceDelegator(lambda components: components.retention)
_workers = ServiceDelegator(lambda components: components.workers)


@set_method_names
class AsyncClient:
    """Runs flows and reads their records.

        async with AsyncClient() as client:
            record = await client.run("triage.yaml", {"ticket": "I was charged twice"})

    `home`, `database_url` and `queue` default to the environment variables PERDURE_HOME, PERDURE_DATABASE_URL and
    PERDURE_TASK_QUEUE. With a `queue`, runs are sent to the `perdure worker` processes on that queue. Otherwise the
    client executes its runs while it is open.
    """

    def __init__(
        self, *, home: str | os.PathLike[str] | None = None, database_url: str | None = None, queue: str | None = None
    ) -> None:
        overrides: dict[str, Any] = {}
        if home:
            overrides["home"] = Path(home).expanduser().absolute()
        if database_url:
            overrides["database_url"] = database_url
        if queue:
            overrides["queue"] = queue
        self._initialize(Session(Settings(**overrides)), None)

    @classmethod
    def from_session(cls, session: Session, *, scope: RunScope | None = None) -> Self:
        """Return a client that owns `session` and sees only the runs in `scope`. For use inside Perdure."""
        client = cls.__new__(cls)
        client._initialize(session, scope)
        return client

    def _initialize(self, session: Session, scope: RunScope | None) -> None:
        self.session = session
        self._scope = scope
        self._components: Components | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Stop executing runs, and close the store. Unfinished runs can be continued with `resume`."""
        await self.session.close()

    async def get_components(self) -> Components:
        """Open the store, and return the services behind this client. For use inside Perdure."""
        store = await self.session.get_store()
        if self._components is None:
            self._components = Components(self.session, store, self._scope)
        return self._components

    # These two are not delegated to a service, because they must not open the store.
    async def backup(self, file: str | os.PathLike[str]) -> BackupRecord:
        """Write a consistent copy of the store and the embedded Temporal database to `file`, without stopping runs."""
        return await asyncio.to_thread(create_home_backup, self.session.settings, file)

    async def restore(
        self, file: str | os.PathLike[str], *, repeat_effects: bool = False, keep_tokens: bool = False
    ) -> RestoreRecord:
        """Restore the backup `file` into the data directory, which must be empty. Call this before any other method.

        Unless `repeat_effects`, an unfinished run asks for approval before its next side effect, which may already
        have happened. Unless `keep_tokens`, the named tokens are revoked, since some may have been after the backup.
        """
        return await asyncio.to_thread(restore_home_backup, self.session.settings, file, repeat_effects, keep_tokens)

    start = _runs.delegate(RunService.start)
    run = _runs.delegate(RunService.run)
    wait = _runs.delegate(RunService.wait)
    take_over = _runs.delegate(RunService.take_over)
    request_pause = _pauses.delegate(PauseService.request_pause)
    pause = _pauses.delegate(PauseService.pause)
    request_resume = _pauses.delegate(PauseService.request_resume)
    resume = _pauses.delegate(PauseService.resume)
    request_skip = _pauses.delegate(PauseService.request_skip)
    skip = _pauses.delegate(PauseService.skip)
    request_cancel = _runs.delegate(RunService.request_cancel)
    cancel = _runs.delegate(RunService.cancel)
    answer = _runs.delegate(RunService.answer)
    approve = _runs.delegate(RunService.approve)
    reject = _runs.delegate(RunService.reject)
    send_signal = _waits.delegate(WaitService.send_signal)
    signal = _waits.delegate(WaitService.signal)

    events = _run_queries.delegate_generator(RunQueryService.stream_events)
    show = _run_queries.delegate(RunQueryService.get_record)
    steps = _run_queries.delegate(RunQueryService.list_steps)
    calls = _run_queries.delegate(RunQueryService.list_calls)
    runs = _run_queries.delegate(RunQueryService.list_runs)
    requests = _run_queries.delegate(RunQueryService.list_open_requests)
    temporal_link = _run_queries.delegate(RunQueryService.get_temporal_link)

    start_rerun = _reruns.delegate(RerunService.start_rerun)
    rerun = _reruns.delegate(RerunService.rerun)
    retry = _retries.delegate(RetryService.retry)

    start_batch = _batches.delegate(BatchService.start)
    batch = _batches.delegate(BatchService.run)
    wait_batch = _batches.delegate(BatchService.wait)
    take_over_batch = _batches.delegate(BatchService.take_over)
    request_pause_batch = _batches.delegate(BatchService.request_pause)
    pause_batch = _batches.delegate(BatchService.pause)
    request_resume_batch = _batches.delegate(BatchService.request_resume)
    resume_batch = _batches.delegate(BatchService.resume)
    request_cancel_batch = _batches.delegate(BatchService.request_cancel)
    cancel_batch = _batches.delegate(BatchService.cancel)
    is_batch = _batches.delegate(BatchService.is_batch)
    show_batch = _batches.delegate(BatchService.get_record)
    batches = _batches.delegate(BatchService.list_batches)
    batch_rows = _batches.delegate(BatchService.list_rows)
    write_batch = _batches.delegate(BatchService.write_results)

    schedules = _schedules.delegate(ScheduleService.list_schedules)
    schedule = _schedules.delegate(ScheduleService.get_schedule)
    schedule_firings = _schedules.delegate(ScheduleService.list_firings)
    pause_schedule = _schedules.delegate(ScheduleService.pause)
    resume_schedule = _schedules.delegate(ScheduleService.resume)
    trigger_schedule = _schedules.delegate(ScheduleService.trigger)
    backfill_schedule = _schedules.delegate(ScheduleService.backfill)
    clear_schedule = _schedules.delegate(ScheduleService.clear)
    delete_schedules = _schedules.delegate(ScheduleService.delete)

    start_chat = _chat.delegate(ChatService.start_chat)
    chat = _chat.delegate(ChatService.chat)

    threads = _threads.delegate(ThreadService.list_threads)
    thread = _threads.delegate(ThreadService.get_thread)
    export_thread = _threads.delegate(ThreadService.export_thread)
    delete_thread = _threads.delegate(ThreadService.delete_thread)

    prompts = _prompts.delegate(PromptService.list_prompts)
    prompts_used = _prompts.delegate(PromptService.list_run_prompts)
    prompt_versions = _prompts.delegate(PromptService.list_versions)
    prompt_text = _prompts.delegate(PromptService.get_text)
    save_prompt = _prompts.delegate(PromptService.save_version)
    compare_prompts = _prompts.delegate(PromptService.compare_versions)
    set_prompt = _prompts.delegate(PromptService.set_text)
    restore_prompt = _prompts.delegate(PromptService.restore_version)
    optimise_prompt = _prompts.delegate(PromptService.optimize)
    prompt_templates = _prompts.delegate(PromptService.list_templates)
    prompt_template = _prompts.delegate(PromptService.get_template)
    fill_prompt_template = _prompts.delegate(PromptService.fill_template)
    save_prompt_template = _prompts.delegate(PromptService.save_template)
    delete_prompt_template = _prompts.delegate(PromptService.delete_template)

    create_token = _tokens.delegate(TokenService.create_token)
    tokens = _tokens.delegate(TokenService.list_tokens)
    revoke_token = _tokens.delegate(TokenService.revoke_token)
    actions = _actions.delegate(ActionService.list_actions)

    webhooks = _deliveries.delegate(DeliveryService.list_webhooks)
    deliveries = _deliveries.delegate(DeliveryService.list_deliveries)
    delivery = _deliveries.delegate(DeliveryService.get_record)
    replay_delivery = _deliveries.delegate(DeliveryService.replay)

    notifications = _notifications.delegate(NotificationService.list_notifications)
    retry_notification = _notifications.delegate(NotificationService.retry)
    test_notifications = _notifications.delegate(NotificationService.send_test)

    add_file = _files.delegate(FileService.add_file)
    read_file = _files.delegate(FileService.read_file)
    prune = _retention.delegate(RetentionService.prune)
    work = _workers.delegate(WorkerService.run_worker)
