"""`Client` and `run`: the synchronous facade over `AsyncClient`."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Concatenate, Self, Unpack

from perdure.client.delegation import AsyncGeneratorMethod, AsyncMethod, set_method_names
from perdure.client.event_loop_thread import EventLoopThread
from perdure.client.facade import AsyncClient
from perdure.executions.options import RunOptions
from perdure.records import RunRecord
lazy from perdure_flow.compiler.compiler import FlowSource


def make_blocking[**P, T](method: AsyncMethod[AsyncClient, P, T]) -> Callable[Concatenate[Client, P], T]:
    """Return the method of Client that corresponds to a method of AsyncClient."""

    @functools.wraps(method)
    def call(client: Client, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return client._loop_thread.run(method(client._async_client, *args, **kwargs))

    return call


def make_blocking_iterator[**P, T](
    method: AsyncGeneratorMethod[AsyncClient, P, T],
) -> Callable[Concatenate[Client, P], Iterator[T]]:
    """Return the method of Client that corresponds to an asynchronous generator method of AsyncClient."""

    @functools.wraps(method)
    def iterate(client: Client, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        return client._loop_thread.iterate(method(client._async_client, *args, **kwargs))

    return iterate


@set_method_names
class Client:
    """The synchronous equivalent of AsyncClient.

    with Client() as client:
        run_id = client.start("triage.yaml", {"ticket": "I was charged twice"})
        for event in client.events(run_id):
            print(event.text, end="")
    """

    def __init__(
        self, *, home: str | os.PathLike[str] | None = None, database_url: str | None = None, queue: str | None = None
    ) -> None:
        self._async_client = AsyncClient(home=home, database_url=database_url, queue=queue)
        self._loop_thread = EventLoopThread()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop executing runs, and close the store. Unfinished runs can be continued with `resume`."""
        if not self._loop_thread.is_closed:
            self._loop_thread.run(self._async_client.close())
            self._loop_thread.close()

    backup = make_blocking(AsyncClient.backup)
    restore = make_blocking(AsyncClient.restore)

    start = make_blocking(AsyncClient.start)
    run = make_blocking(AsyncClient.run)
    wait = make_blocking(AsyncClient.wait)
    take_over = make_blocking(AsyncClient.take_over)
    request_pause = make_blocking(AsyncClient.request_pause)
    pause = make_blocking(AsyncClient.pause)
    request_resume = make_blocking(AsyncClient.request_resume)
    resume = make_blocking(AsyncClient.resume)
    request_skip = make_blocking(AsyncClient.request_skip)
    skip = make_blocking(AsyncClient.skip)
    request_cancel = make_blocking(AsyncClient.request_cancel)
    cancel = make_blocking(AsyncClient.cancel)
    answer = make_blocking(AsyncClient.answer)
    approve = make_blocking(AsyncClient.approve)
    reject = make_blocking(AsyncClient.reject)
    send_signal = make_blocking(AsyncClient.send_signal)
    signal = make_blocking(AsyncClient.signal)

    events = make_blocking_iterator(AsyncClient.events)
    show = make_blocking(AsyncClient.show)
    steps = make_blocking(AsyncClient.steps)
    calls = make_blocking(AsyncClient.calls)
    runs = make_blocking(AsyncClient.runs)
    requests = make_blocking(AsyncClient.requests)
    temporal_link = make_blocking(AsyncClient.temporal_link)

    start_rerun = make_blocking(AsyncClient.start_rerun)
    rerun = make_blocking(AsyncClient.rerun)
    retry = make_blocking(AsyncClient.retry)

    start_batch = make_blocking(AsyncClient.start_batch)
    batch = make_blocking(AsyncClient.batch)
    wait_batch = make_blocking(AsyncClient.wait_batch)
    take_over_batch = make_blocking(AsyncClient.take_over_batch)
    request_pause_batch = make_blocking(AsyncClient.request_pause_batch)
    pause_batch = make_blocking(AsyncClient.pause_batch)
    request_resume_batch = make_blocking(AsyncClient.request_resume_batch)
    resume_batch = make_blocking(AsyncClient.resume_batch)
    request_cancel_batch = make_blocking(AsyncClient.request_cancel_batch)
    cancel_batch = make_blocking(AsyncClient.cancel_batch)
    is_batch = make_blocking(AsyncClient.is_batch)
    show_batch = make_blocking(AsyncClient.show_batch)
    batches = make_blocking(AsyncClient.batches)
    batch_rows = make_blocking(AsyncClient.batch_rows)
    write_batch = make_blocking(AsyncClient.write_batch)

    schedules = make_blocking(AsyncClient.schedules)
    schedule = make_blocking(AsyncClient.schedule)
    schedule_firings = make_blocking(AsyncClient.schedule_firings)
    pause_schedule = make_blocking(AsyncClient.pause_schedule)
    resume_schedule = make_blocking(AsyncClient.resume_schedule)
    trigger_schedule = make_blocking(AsyncClient.trigger_schedule)
    backfill_schedule = make_blocking(AsyncClient.backfill_schedule)
    clear_schedule = make_blocking(AsyncClient.clear_schedule)
    delete_schedules = make_blocking(AsyncClient.delete_schedules)

    start_chat = make_blocking(AsyncClient.start_chat)
    chat = make_blocking(AsyncClient.chat)

    threads = make_blocking(AsyncClient.threads)
    thread = make_blocking(AsyncClient.thread)
    export_thread = make_blocking(AsyncClient.export_thread)
    delete_thread = make_blocking(AsyncClient.delete_thread)

    prompts = make_blocking(AsyncClient.prompts)
    prompts_used = make_blocking(AsyncClient.prompts_used)
    prompt_versions = make_blocking(AsyncClient.prompt_versions)
    prompt_text = make_blocking(AsyncClient.prompt_text)
    save_prompt = make_blocking(AsyncClient.save_prompt)
    compare_prompts = make_blocking(AsyncClient.compare_prompts)
    set_prompt = make_blocking(AsyncClient.set_prompt)
    restore_prompt = make_blocking(AsyncClient.restore_prompt)
    optimise_prompt = make_blocking(AsyncClient.optimise_prompt)
    prompt_templates = make_blocking(AsyncClient.prompt_templates)
    prompt_template = make_blocking(AsyncClient.prompt_template)
    fill_prompt_template = make_blocking(AsyncClient.fill_prompt_template)
    save_prompt_template = make_blocking(AsyncClient.save_prompt_template)
    delete_prompt_template = make_blocking(AsyncClient.delete_prompt_template)

    create_token = make_blocking(AsyncClient.create_token)
    tokens = make_blocking(AsyncClient.tokens)
    revoke_token = make_blocking(AsyncClient.revoke_token)
    actions = make_blocking(AsyncClient.actions)

    webhooks = make_blocking(AsyncClient.webhooks)
    deliveries = make_blocking(AsyncClient.deliveries)
    delivery = make_blocking(AsyncClient.delivery)
    replay_delivery = make_blocking(AsyncClient.replay_delivery)

    notifications = make_blocking(AsyncClient.notifications)
    retry_notification = make_blocking(AsyncClient.retry_notification)
    test_notifications = make_blocking(AsyncClient.test_notifications)

    add_file = make_blocking(AsyncClient.add_file)
    read_file = make_blocking(AsyncClient.read_file)
    prune = make_blocking(AsyncClient.prune)
    work = make_blocking(AsyncClient.work)


def run(flow: FlowSource, inputs: Mapping[str, Any] | None = None, **options: Unpack[RunOptions]) -> RunRecord:
    """Run a flow with a temporary client until it finishes or needs a person, and return its record."""
    with Client() as client:
        return client.run(flow, inputs, **options)
