"""Execution of a function whose module exists only in the worker's process, such as the main script or a notebook.

A thread cannot be killed. A cancelled function gets an exception at its next Python instruction instead.
"""

import asyncio
import contextvars
import ctypes
import importlib
import inspect
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from perdure_activities.tools.functions.change_detection import FunctionError, FunctionLoadError, find_newest_change
from perdure_activities.tools.functions.invocation import (
    build_definition,
    convert_exceptions,
    invoke_function,
    load_function,
    serialize_result,
)
from perdure_activities.tools.functions.protocol import FunctionRequest, get_error_arguments
from perdure_flow.errors import StepError
from perdure_flow.python_code.bundle import CodeBundle

_BLOCKING_CLIENT_THREAD_NAME = "perdure"


async def execute_in_thread(request: FunctionRequest, code: CodeBundle) -> bytes:
    """Return the JSON result of `request`."""
    try:
        return await _execute_request(request, Path(code.directory))
    except StepError as error:
        change = await asyncio.to_thread(find_newest_change, code, request.target, error, ran_in_thread=True)
        raise FunctionError(get_error_arguments(error), change, isinstance(error, FunctionLoadError)) from error


async def _execute_request(request: FunctionRequest, flow_directory: Path) -> bytes:
    target = request.target

    def start_function() -> Any:
        with convert_exceptions(target, flow_directory):
            function = load_function(target, flow_directory, importlib.import_module)
            if request.arguments is None:
                return build_definition(target, function)
            return invoke_function(target, function, request.arguments, request.idempotency_key)

    async def await_function(awaitable: Awaitable[Any]) -> Any:
        try:
            return await awaitable
        except BaseException as error:
            # A CancelledError without a cancellation request is a failure of the function.
            task = asyncio.current_task()
            if isinstance(error, GeneratorExit) or (task is not None and task.cancelling()):
                raise
            with convert_exceptions(target, flow_directory):
                raise

    value = await _run_in_thread(start_function)
    if inspect.isawaitable(value):
        if threading.current_thread().name == _BLOCKING_CLIENT_THREAD_NAME:
            value = await _get_function_loop().run(await_function(value))
        else:
            # Under `AsyncClient` the event loop belongs to the caller, and the function may use objects bound to it.
            value = await asyncio.create_task(await_function(value))
    return await _run_in_thread(lambda: serialize_result(target, value))


async def _run_in_thread[T](function: Callable[[], T]) -> T:
    """Run `function` in a daemon thread, so that it cannot exhaust a thread pool or keep the process alive."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(function())
        except BaseException as error:
            if not future.done():
                future.set_exception(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True)
    thread.start()
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        if not future.cancel() and not future.done():
            _interrupt_thread(thread)
        raise


class _FunctionLoop:
    """An event loop on its own thread, where an asynchronous function that blocks does not block the worker."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run_forever, name="perdure-functions", daemon=True)
        self._thread.start()

    async def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        task = None

        async def run_task() -> Any:
            nonlocal task
            task = asyncio.current_task()
            return await coroutine

        try:
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run_task(), self._loop))
        except asyncio.CancelledError:
            if task is not None and asyncio.current_task(self._loop) is task:
                _interrupt_thread(self._thread)
            raise

    def _run_forever(self) -> None:
        while True:
            # The interrupt can arrive just after its task has yielded.
            with suppress(asyncio.CancelledError):
                self._loop.run_forever()


_get_function_loop = cache(_FunctionLoop)


def _interrupt_thread(thread: threading.Thread) -> None:
    thread_id = ctypes.c_ulong(thread.ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(asyncio.CancelledError))
