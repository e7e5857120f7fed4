"""A pool of reusable processes for an event loop's Python functions. Each process runs one call at a time."""

import asyncio
import json
import os
import signal
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field

lazy import psutil

from perdure_activities.tools.functions.change_detection import CodeChange, FunctionError
from perdure_activities.tools.functions.process import ForkServer, FunctionProcess
from perdure_activities.tools.functions.protocol import FrameType, FunctionRequest, ProcessContext
from perdure_activities.tools.shutdown import call_on_shutdown
from perdure_activities.tools.supervision.process_trees import ProcessTree, kill_process_trees
from perdure_activities.tools.supervision.watchdog import register_process_tree, terminate_orphans
from perdure_flow.errors import StepError
from perdure_flow.python_code.bundle import CodeBundle

MAX_CONCURRENT_CALLS = 200
"""The limit applies per function, so that a slow function cannot delay the others."""
MIN_CONCURRENT_CALLS = 4
MEMORY_BUDGET_BYTES = 4 * 2**30
"""A function's concurrency is lowered until its processes, as measured after their imports, fit in this."""
IDLE_TIMEOUT_SECONDS = 60
_CLOSE_TIMEOUT_SECONDS = 10


@dataclass(eq=False)
class _FunctionQueue:
    """The requests in progress for one function."""

    context: ProcessContext
    module_name: str
    max_import_count: int
    """Imports are CPU-bound. While this many are in progress, further requests wait for a process that is ready."""
    max_active_count: int
    import_count: int = 0
    active_count: int = 0
    waiting: deque[_Lease] = field(default_factory=deque)


@dataclass(eq=False)
class _Lease:
    """One request's claim on a process. `process` is None if a new one must be started."""

    queue: _FunctionQueue
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    process: FunctionProcess | None = None
    is_importing: bool = False


class FunctionPool:
    def __init__(self) -> None:
        self._server: ForkServer | None = None
        self._processes: set[FunctionProcess] = set()
        self._idle: dict[ProcessContext, dict[FunctionProcess, asyncio.TimerHandle]] = {}
        self._queues: dict[tuple[ProcessContext, str], _FunctionQueue] = {}
        self._trees_to_kill: list[ProcessTree] = []
        self._kill_lock = asyncio.Lock()

    async def execute(
        self,
        request: FunctionRequest,
        code: CodeBundle,
        suspend_timeout: Callable[[], AbstractContextManager[None]],
    ) -> bytes:
        """Return the payload of the `RESULT` frame. If the task is cancelled, kill the function and its descendants."""
        context = ProcessContext.capture(code)
        is_call = request.arguments is not None
        # One process describes all the tools in a module.
        key = (context, request.target if is_call else request.module_name)
        max_import_count = (os.process_cpu_count() or 1) if is_call else 1
        queue = self._queues.setdefault(
            key, _FunctionQueue(context, request.module_name, max_import_count, MAX_CONCURRENT_CALLS)
        )
        lease = _Lease(queue)
        queue.waiting.append(lease)
        try:
            with suspend_timeout():
                self._grant_leases(queue)
                await lease.granted.wait()
                await terminate_orphans()
                if lease.process is None or not lease.process.is_connected:
                    lease.process = self._start_process(context)
                await lease.process.wait_until_started()
            return await self._execute_request(request, lease, lease.process)
        finally:
            self._release(lease)
            if not queue.active_count and not queue.waiting:
                del self._queues[key]

    @property
    def is_in_use(self) -> bool:
        return bool(self._queues or self._idle)

    def discard_idle_processes(self, code: CodeBundle) -> None:
        """Make the next calls of `code` import their modules again."""
        for process in [process for context in self._idle if context.code == code for process in self._idle[context]]:
            self._close_idle(process)

    async def close_idle_processes(self) -> None:
        """Wait until the idle processes have run their exit handlers. Another client's calls may be in progress."""
        processes = [process for timers in self._idle.values() for process in timers]
        for process in processes:
            self._close_idle(process)
        if processes:
            await asyncio.wait([process.task for process in processes], timeout=_CLOSE_TIMEOUT_SECONDS)
        if self._server is not None and not self.is_in_use:
            self._server.close()

    async def _execute_request(self, request: FunctionRequest, lease: _Lease, process: FunctionProcess) -> bytes:
        with register_process_tree(process.tree):
            response = None
            try:
                response = await process.execute(request, lambda: self._record_import(lease, process))
            finally:
                if response is None:
                    await self._kill(process)
        if response is None:
            message = f"the process of {request.target} {await process.describe_exit()}"
            raise StepError("exception", message, retryable=True, uncertain=request.arguments is not None)
        frame_type, payload = response
        if frame_type is FrameType.ERROR:
            report = json.loads(payload)
            raise FunctionError(
                report["arguments"], report["change"] and CodeChange(*report["change"]), report["is_load_error"]
            )
        return payload

    def _grant_leases(self, queue: _FunctionQueue) -> None:
        while queue.waiting and queue.active_count < queue.max_active_count:
            can_import = queue.import_count < queue.max_import_count
            # The most recently used process comes first, so that consecutive steps share module state and caches.
            idle_processes = reversed(self._idle.get(queue.context, {}))
            process = next(
                (
                    candidate
                    for candidate in idle_processes
                    if can_import or queue.module_name in candidate.module_names
                ),
                None,
            )
            if process is None and not can_import:
                return
            lease = queue.waiting.popleft()
            lease.process = process
            lease.is_importing = process is None or queue.module_name not in process.module_names
            if process is not None:
                self._remove_idle(process)
            if lease.is_importing:
                queue.import_count += 1
            queue.active_count += 1
            lease.granted.set()

    def _record_import(self, lease: _Lease, process: FunctionProcess) -> None:
        queue = lease.queue
        process.module_names.add(queue.module_name)
        if queue.waiting:
            with suppress(psutil.Error):
                memory_bytes = max(psutil.Process(process.tree.leader_pid).memory_info().rss, 1)
                max_count_in_budget = max(MEMORY_BUDGET_BYTES // memory_bytes, MIN_CONCURRENT_CALLS)
                queue.max_active_count = min(queue.max_active_count, max_count_in_budget)
        self._end_import(lease)
        self._grant_leases(queue)

    def _end_import(self, lease: _Lease) -> None:
        if lease.is_importing:
            lease.is_importing = False
            lease.queue.import_count -= 1

    def _release(self, lease: _Lease) -> None:
        if not lease.granted.is_set():
            lease.queue.waiting.remove(lease)
            return
        self._end_import(lease)
        lease.queue.active_count -= 1
        process = lease.process
        if process is not None and process.is_connected:
            timer = asyncio.get_running_loop().call_later(IDLE_TIMEOUT_SECONDS, self._close_idle, process)
            self._idle.setdefault(process.context, {})[process] = timer
        self._grant_leases(lease.queue)

    def _close_idle(self, process: FunctionProcess) -> None:
        self._remove_idle(process)
        process.close()

    def _remove_idle(self, process: FunctionProcess) -> None:
        timers = self._idle.get(process.context, {})
        if process in timers:
            timers.pop(process).cancel()
            if not timers:
                del self._idle[process.context]

    def _start_process(self, context: ProcessContext) -> FunctionProcess:
        try:
            if self._server is None or not self._server.is_running():
                self._server = ForkServer()
            process = FunctionProcess(self._server, context, self._remove_process)
        except OSError as error:
            message = f"cannot start a process for a Python function: {error}"
            raise StepError("unavailable", message, retryable=True) from error
        self._processes.add(process)
        return process

    def _remove_process(self, process: FunctionProcess) -> None:
        self._remove_idle(process)
        self._processes.remove(process)
        if self._processes or self._server is None:
            return
        server = self._server
        if process.task.cancelled():
            # The event loop is shutting down.
            server.close()
        else:
            asyncio.get_running_loop().call_later(IDLE_TIMEOUT_SECONDS, self._close_unused_server, server)

    def _close_unused_server(self, server: ForkServer) -> None:
        if not self._processes:
            server.close()

    async def _kill(self, process: FunctionProcess) -> None:
        """Suspend `process` immediately, then kill its tree. Trees that are cancelled together share one search."""
        process.is_connected = False
        process.tree.signal_group(signal.SIGSTOP)
        self._trees_to_kill.append(process.tree)
        try:
            async with self._kill_lock:
                trees = self._trees_to_kill
                self._trees_to_kill = []
                await asyncio.to_thread(kill_process_trees, trees)
        except asyncio.CancelledError:
            process.tree.signal_group(signal.SIGKILL)
            raise


_pools: dict[asyncio.AbstractEventLoop, FunctionPool] = {}


def get_function_pool() -> FunctionPool:
    loop = asyncio.get_running_loop()
    if loop not in _pools:
        _pools[loop] = FunctionPool()
    return _pools[loop]


@call_on_shutdown
async def close_function_pool() -> None:
    """Stop this event loop's function processes, except those with a call in progress."""
    loop = asyncio.get_running_loop()
    if pool := _pools.get(loop):
        await pool.close_idle_processes()
        if not pool.is_in_use:
            _pools.pop(loop, None)
