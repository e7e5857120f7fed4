"""Construction of a Temporal worker for Perdure's workflows and activities."""

import logging
import os
from dataclasses import dataclass
from datetime import timedelta

from temporalio.client import Client
from temporalio.worker import PollerBehaviorSimpleMaximum, UnsandboxedWorkflowRunner, Worker

from perdure_activities.run_activities import RunActivities
from perdure_workflows.batch_workflow import BatchWorkflow
from perdure_workflows.chunk_workflow import ChunkWorkflow
from perdure_workflows.run_workflow import RunWorkflow
from perdure_workflows.runtime.activity_scheduler import HOSTED_TASK_TIMEOUT

WORKFLOWS = [RunWorkflow, BatchWorkflow, ChunkWorkflow]
_MAX_CONCURRENT_ACTIVITIES = 2000
_MAX_CONCURRENT_LOCAL_ACTIVITIES = 1000


@dataclass(frozen=True)
class WorkerSize:
    workflow_pollers: int = 50
    activity_pollers: int = 5
    cached_workflows: int = 1000
    """Each takes 140 kB or more, and stays cached while it waits. One that is not cached is replayed."""


DEFAULT_SIZE = WorkerSize()
SERVER_SIZE = WorkerSize(cached_workflows=500)
ADOPTED_SERVER_SIZE = WorkerSize(workflow_pollers=4, activity_pollers=2, cached_workflows=100)
"""For a server's worker on another process's task queue. A server may have dozens."""


def create_worker(
    client: Client,
    activities: RunActivities,
    task_queue: str,
    identity: str,
    *,
    grace_seconds: float = 0,
    size: WorkerSize = DEFAULT_SIZE,
) -> Worker:
    """Return a worker for `task_queue`. At shutdown it gives running activities `grace_seconds` to finish."""
    # A failed attempt is routine, and is reported through the run's events.
    logging.getLogger("temporalio.activity").setLevel(logging.ERROR)
    # The SDK warns about each workflow task over 5 s, which a long chain of local activities can take.
    os.environ.setdefault("TEMPORAL_WORKFLOW_TASK_DURATION_WARN_SECONDS", str(HOSTED_TASK_TIMEOUT.seconds))
    return Worker(
        client,
        task_queue=task_queue,
        identity=identity,
        workflows=WORKFLOWS,
        activities=activities.list_activities(),
        # The sandbox would cost a batch a tenth of its throughput. The workflows contain no user code, and the tests
        # run them in the sandbox instead.
        workflow_runner=UnsandboxedWorkflowRunner(),
        # This disables the deadlock detector, whose 2 s of wall time would fail the same large task forever on a
        # worker that is short of CPU. It also runs workflow tasks on the event loop, which costs less than a thread.
        debug_mode=True,
        build_id="perdure",  # The default is a hash of every loaded module, which is slow to compute.
        max_concurrent_activities=_MAX_CONCURRENT_ACTIVITIES,
        max_concurrent_local_activities=_MAX_CONCURRENT_LOCAL_ACTIVITIES,
        # If tasks could fill the cache, each new one would evict a workflow whose local activities are in progress.
        max_concurrent_workflow_tasks=size.cached_workflows // 2,
        max_eager_activity_reservations_per_workflow_task=200,
        # If no poller is waiting for a task, the server first writes the task to its database.
        workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(size.workflow_pollers),
        activity_task_poller_behavior=PollerBehaviorSimpleMaximum(size.activity_pollers),
        max_cached_workflows=size.cached_workflows,
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        max_heartbeat_throttle_interval=timedelta(seconds=5),
        graceful_shutdown_timeout=timedelta(seconds=grace_seconds),
    )
