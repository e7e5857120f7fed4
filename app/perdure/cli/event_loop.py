"""Runs a command's coroutine with a client, and provides the signal and task helpers that it needs."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from perdure.cli.exit_codes import SIGNAL_EXIT_CODE_BASE, exit_immediately
lazy from perdure.client.facade import AsyncClient


def run_with_client[T](operation: Callable[[AsyncClient], Awaitable[T]], *, queue: str | None = None) -> T:
    """Call `operation` with a new client, close the client and return the result.

    SIGINT, SIGTERM and SIGHUP exit the process without cancelling its runs, which `resume` can continue.
    """
    received_signals: list[int] = []

    async def main() -> T:
        task = asyncio.current_task()
        assert task is not None

        def on_signal(signal_number: int) -> None:
            if received_signals:
                exit_immediately(SIGNAL_EXIT_CODE_BASE + signal_number)
            received_signals.append(signal_number)
            task.cancel()

        with handle_signals(on_signal, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            try:
                async with AsyncClient(queue=queue) as client:
                    return await operation(client)
            except asyncio.CancelledError:
                signal_number = received_signals[0] if received_signals else signal.SIGINT
                exit_immediately(SIGNAL_EXIT_CODE_BASE + signal_number)

    return asyncio.run(main())


@contextmanager
def handle_signals(handler: Callable[[int], object], *signal_numbers: int) -> Iterator[None]:
    """Call `handler` on the event loop for each of these signals. One that `nohup` or `&` has ignored stays ignored."""
    loop = asyncio.get_running_loop()
    previous_handlers = {
        number: signal.getsignal(number) for number in signal_numbers if signal.getsignal(number) != signal.SIG_IGN
    }
    for number in previous_handlers:
        signal.signal(number, lambda signal_number, _: loop.call_soon_threadsafe(handler, signal_number))
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


async def wait_for_first(*awaitables: Awaitable[Any]) -> Any:
    """Return the result of the first awaitable to complete, and cancel the others."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await cancel_and_wait(*tasks)


async def cancel_and_wait(*tasks: asyncio.Future[Any]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
