"""The `worker` command."""

import asyncio
import signal
from typing import Annotated

from typer import Option

from perdure.cli import options
from perdure.cli.event_loop import handle_signals, run_with_client, wait_for_first
from perdure.cli.output import print_message
from perdure_flow.errors import UsageError
lazy from perdure.client.facade import AsyncClient
lazy from perdure_worker.settings import SHARED_QUEUE

GraceSeconds = Annotated[
    float,
    Option("--grace", metavar="SECONDS", min=0, max=86_400, help="The time that calls get to finish at shutdown."),
]


def run_worker(
    queue: options.Queue = None,
    grace_seconds: GraceSeconds = 30,
    metrics_address: Annotated[
        str | None,
        Option(
            "--metrics",
            metavar="[HOST:]PORT",
            envvar="PERDURE_METRICS",
            help="Serve Prometheus metrics. The default host is loopback.",
        ),
    ] = None,
) -> None:
    """Execute the runs on a task queue, until stopped."""

    async def work_until_stopped(client: AsyncClient) -> None:
        settings = client.session.settings
        if settings.cluster is not None and settings.shared_queue is None:
            # The worker would take the cluster's runs and fail them, because their flows are not in its store.
            raise UsageError("a cluster's worker needs PERDURE_DATABASE_URL; to use this machine's store, pass --queue")
        settings.metrics_address = metrics_address
        queue_name = settings.queue or SHARED_QUEUE
        stop_requested = asyncio.Event()
        host = await client.session.get_host()

        async def wait_for_stop() -> None:
            await host.ensure_worker(queue_name, grace_seconds=grace_seconds)
            print_message(f"Working on the queue {queue_name}. Press Ctrl-C to stop.")
            await stop_requested.wait()

        with handle_signals(lambda _: stop_requested.set(), signal.SIGINT, signal.SIGTERM):
            await wait_for_first(client.work(queue_name, grace_seconds=grace_seconds), wait_for_stop())
        print_message(f"Stopping. Calls in progress have {grace_seconds:g} s to finish.")

    run_with_client(work_until_stopped, queue=queue)


command = run_worker
