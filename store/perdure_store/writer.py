"""`Writer`: commits writes in groups on one thread, and retries them while the database is unavailable."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, Engine, Executable, TextClause

from perdure_flow.background_tasks import start_background_task
from perdure_store import outages
from perdure_store.outages import OutageTracker, StoreUnavailable, describe_error, is_transient

Write = tuple[Executable, Mapping[str, Any]]
"""A statement and one row of parameters. It must be idempotent, since a lost commit is sent again."""

CLOSE_TIMEOUT_SECONDS = 5
"""How long closing waits for an unavailable database."""
_BUSY_TIMEOUT_MILLISECONDS = 500
_LARGE_JOB_BYTES = 1_000_000
_MIN_WAITERS_TO_DELAY = 3
_MAX_DELAY_SECONDS = 0.008
_log = logging.getLogger("perdure")


@dataclass
class Job:
    writes: Sequence[Write]
    callback: Callable[[Connection], Any] | None = None
    durable: bool = False
    survives_outage: bool = False
    """Retry the job through an outage of any length, even if its caller is cancelled."""
    is_final: bool = False
    """Execute its writes last in the transaction."""
    future: asyncio.Future[Any] | None = None
    submit_time: float = field(default_factory=time.monotonic)

    def is_large(self) -> bool:
        values = (value for _, row in self.writes for value in row.values())
        return sum(len(value) for value in values if isinstance(value, bytes)) > _LARGE_JOB_BYTES


class Writer:
    """Commits all waiting jobs in one transaction, in which identical statements share one execution.

    `get_final_writes` is called before each commit for the writes that end the transaction, and `on_commit` after it.
    """

    def __init__(
        self, engine: Engine, *, get_final_writes: Callable[[], Sequence[Write]], on_commit: Callable[[], None]
    ) -> None:
        self._get_final_writes = get_final_writes
        self._on_commit = on_commit
        self._engine = engine
        self._is_sqlite = engine.dialect.name == "sqlite"
        self._jobs: list[Job] = []
        self._urgent_jobs: deque[Job] = deque()
        """Appended to on the event loop, and consumed by the writer's thread."""
        self._is_flush_due = False
        self._close_deadline = float("inf")
        self._is_closed = False
        self._task: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._executor = ThreadPoolExecutor(1, "perdure-store")
        self._outage = OutageTracker("write to")
        self._connection: Connection | None = None
        self._is_durable = True

    async def submit(self, job: Job) -> Any:
        """Commit `job`, and return the result of its `callback`."""
        if self._is_closed:
            raise StoreUnavailable("the store is closed")
        job.future = asyncio.get_running_loop().create_future()
        self._jobs.append(job)
        self._flush()
        return await job.future

    async def submit_urgent(self, job: Job) -> Any:
        """Like `submit`, but pass `job` directly to the writer's thread, ahead of the jobs that are waiting.

        It waits neither for the grouping delay nor for the writer's task, which needs several iterations of the event
        loop for each commit. Urgent jobs that accumulate during a commit share the next one.
        """
        if not self._is_closed:
            loop = asyncio.get_running_loop()
            job.future = loop.create_future()
            self._urgent_jobs.append(job)
            self._executor.submit(self._commit_urgent_jobs, loop)
            try:
                return await job.future
            except Exception as error:
                if not is_transient(error):
                    raise
        return await self.submit(job)

    def schedule(self, writes: Sequence[Write], within_seconds: float) -> None:
        """Queue `writes`, and make sure that a commit starts within `within_seconds`."""
        if self._is_closed:
            return
        if writes:
            self._jobs.append(Job(writes, survives_outage=True))
        loop = asyncio.get_running_loop()
        if self._timer is None or self._timer.when() > loop.time() + within_seconds:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = loop.call_later(within_seconds, self._flush)

    async def close(self) -> None:
        if self._is_closed:
            return
        self._close_deadline = time.monotonic() + CLOSE_TIMEOUT_SECONDS
        self._flush()
        while self._task is not None and not self._task.done():
            await asyncio.wait([self._task])
        self._is_closed = True
        if self._timer is not None:
            self._timer.cancel()
        self._executor.shutdown()
        if self._connection is not None:
            self._connection.close()

    def _flush(self) -> None:
        self._is_flush_due = True
        if self._task is None or self._task.done():
            self._task = start_background_task(self._commit_while_due(), "store writer")

    async def _commit_while_due(self) -> None:
        while self._is_flush_due:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = None
            self._is_flush_due = False
            jobs = self._jobs
            self._jobs = []
            try:
                delay_seconds = await self._commit_jobs(jobs)
            except Exception as error:
                # No caller may be left waiting, and later jobs must still be committed.
                _log.exception("the store's writer failed")
                for job in jobs:
                    _resolve_job(job, error)
                continue
            if delay_seconds:
                await asyncio.sleep(delay_seconds)

    async def _commit_jobs(self, jobs: list[Job]) -> float:
        """Commit `jobs`, requeue those that an outage blocked, and return the seconds until the next commit."""
        if final_writes := self._get_final_writes():
            jobs.append(Job(final_writes, survives_outage=True, is_final=True))
        if not jobs:
            return 0
        start_time = time.monotonic()
        outcomes = await asyncio.get_running_loop().run_in_executor(self._executor, self._commit_group, jobs)
        blocked_jobs = []
        outage_error = None
        for job, outcome in zip(jobs, outcomes, strict=True):
            if is_transient(outcome):
                blocked_jobs.append(job)
                outage_error = outcome
            else:
                _resolve_job(job, outcome)
        self._on_commit()
        if outage_error is not None:
            self._requeue_jobs(blocked_jobs, outage_error)
            return self._outage.record_failure(outage_error, start_time)
        self._outage.record_success()
        waiter_count = sum(job.future is not None for job in (*jobs, *self._jobs))
        if waiter_count < _MIN_WAITERS_TO_DELAY:
            return 0
        # A commit's cost hardly depends on its size, so under load a short delay lets more jobs share the next one.
        return min(2 * (time.monotonic() - start_time), _MAX_DELAY_SECONDS)

    def _requeue_jobs(self, jobs: list[Job], cause: Exception) -> None:
        now = time.monotonic()
        error = StoreUnavailable(f"the store is unavailable: {describe_error(cause)}")
        if now > self._close_deadline:
            write_count = sum(len(job.writes) for job in jobs)
            _log.warning("closing with %d uncommitted writes, because %s", write_count, error)
            for job in jobs:
                if job.future is not None:
                    _resolve_job(job, error)
            return
        remaining_jobs = []
        for job in jobs:
            is_cancelled = job.future is not None and job.future.cancelled()
            if not job.survives_outage and (is_cancelled or now - job.submit_time > outages.OUTAGE_SECONDS):
                _resolve_job(job, error)
            else:
                remaining_jobs.append(job)
        self._jobs[:0] = remaining_jobs
        self._is_flush_due = True

    def _commit_urgent_jobs(self, loop: asyncio.AbstractEventLoop) -> None:
        if jobs := [self._urgent_jobs.popleft() for _ in range(len(self._urgent_jobs))]:
            for job, outcome in zip(jobs, self._commit_group(jobs), strict=True):
                loop.call_soon_threadsafe(_resolve_job, job, outcome)

    def _commit_group(self, jobs: list[Job]) -> list[Any]:
        """Return each job's result or exception. One job's failure neither fails nor blocks the others."""
        try:
            return self._commit_transaction(jobs)
        except Exception as error:
            if len(jobs) == 1:
                return [error]
            if is_transient(error):
                return self._commit_small_jobs(jobs, error)
        outcomes: list[Any] = []
        for job in jobs:
            if outcomes and is_transient(outcomes[-1]):
                outcomes.append(outcomes[-1])  # A job must not overtake one that is requeued.
            else:
                outcomes += self._commit_group([job])
        return outcomes

    def _commit_small_jobs(self, jobs: list[Job], error: Exception) -> list[Any]:
        """Commit all but the large jobs, which may be the only ones that do not fit on the disk."""
        outcomes: list[Any] = [error] * len(jobs)
        indexes = [index for index, job in enumerate(jobs) if job.future is None or not job.is_large()]
        if 0 < len(indexes) < len(jobs):
            small_job_outcomes = self._commit_group([jobs[index] for index in indexes])
            for index, outcome in zip(indexes, small_job_outcomes, strict=True):
                outcomes[index] = outcome
        return outcomes

    def _commit_transaction(self, jobs: list[Job]) -> list[Any]:
        connection = self._get_connection()
        try:
            if self._is_sqlite:
                is_durable = any(job.durable for job in jobs)
                if is_durable != self._is_durable:
                    connection.exec_driver_sql(f"PRAGMA synchronous = {'FULL' if is_durable else 'NORMAL'}")
                    self._is_durable = is_durable
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            execute_all(connection, (write for job in jobs if not job.is_final for write in job.writes))
            results = [job.callback(connection) if job.callback else None for job in jobs]
            execute_all(connection, (write for job in jobs if job.is_final for write in job.writes))
            connection.commit()
        except BaseException:
            connection.rollback()
            raise
        return results

    def _get_connection(self) -> Connection:
        if self._connection is None:
            self._connection = self._engine.connect()
            if self._is_sqlite:
                # A locked database is retried from the event loop, which can log it and can stop retrying on close.
                self._connection.exec_driver_sql(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT_MILLISECONDS}")
        return self._connection


def _resolve_job(job: Job, outcome: Any) -> None:
    if job.future is None:
        if isinstance(outcome, Exception):
            _log.warning("could not store progress: %s", describe_error(outcome))
    elif not job.future.done():
        if isinstance(outcome, Exception):
            job.future.set_exception(outcome)
        else:
            job.future.set_result(outcome)


def execute_all(connection: Connection, writes: Iterable[Write]) -> None:
    """Execute `writes`, with one `executemany` call for each distinct statement."""
    groups: dict[Executable, list[Mapping[str, Any]]] = {}
    for statement, row in writes:
        groups.setdefault(statement, []).append(row)
    for statement, rows in groups.items():
        if isinstance(statement, TextClause) and connection.dialect.name == "sqlite":
            # The driver binds `:name` parameters itself, far faster than SQLAlchemy does.
            connection.exec_driver_sql(statement.text, rows)
        else:
            connection.execute(statement, rows)
