"""`Components`: constructs the client's services and passes each its collaborators."""

from functools import cached_property

from perdure.client.session import Session
lazy from perdure.access.action_service import ActionService
lazy from perdure.access.token_service import TokenService
lazy from perdure.batches.controller import BatchController
lazy from perdure.batches.launcher import BatchLauncher
lazy from perdure.batches.reader import BatchReader
lazy from perdure.batches.reconciler import BatchReconciler
lazy from perdure.batches.service import BatchService
lazy from perdure.executions.lifecycle import ExecutionLifecycle
lazy from perdure.executions.liveness import WorkerLiveness
lazy from perdure.executions.placement import PlacementSelector
lazy from perdure.files.service import FileService
lazy from perdure.notifications.service import NotificationService
lazy from perdure.prompts.service import PromptService
lazy from perdure.recovery.retry_service import RetryService
lazy from perdure.reruns.service import RerunService
lazy from perdure.retention.service import RetentionService
lazy from perdure.runs.answers import RequestAnswerer
lazy from perdure.runs.controller import RunController
lazy from perdure.runs.launcher import RunLauncher
lazy from perdure.runs.pause_service import PauseService
lazy from perdure.runs.pauses import PauseController
lazy from perdure.runs.queries import RunQueryService
lazy from perdure.runs.reader import RunReader
lazy from perdure.runs.reconciler import RunReconciler
lazy from perdure.runs.scope import RunScope
lazy from perdure.runs.service import RunService
lazy from perdure.runs.termination_watcher import TerminationWatcher
lazy from perdure.schedules.service import ScheduleService
lazy from perdure.threads.chat import ChatService
lazy from perdure.threads.service import ThreadService
lazy from perdure.triggers.launcher import TriggerLauncher
lazy from perdure.waits.dispatcher import EventDispatcher
lazy from perdure.waits.events import EventReceiver
lazy from perdure.waits.service import WaitService
lazy from perdure.webhooks.service import DeliveryService
lazy from perdure.workers.service import WorkerService
lazy from perdure_store.store import Store
lazy from perdure_worker.temporal.gateway import WorkflowGateway
lazy from perdure_worker.temporal.schedules import ScheduleGateway


class Components:
    """The services of one client, over its open store.

    Each is constructed on first use, so that a command imports only the modules that it needs. The gateway and the
    host connect to Temporal only when an operation calls them.
    """

    def __init__(self, session: Session, store: Store, scope: RunScope | None) -> None:
        self.store = store
        self._scope = scope
        self._settings = session.settings
        self._get_connection = session.get_connection
        self._host = session.lazy_host
        self._activity_services = session.lazy_activity_services
        self.gateway = WorkflowGateway(self._settings, session.get_connection)
        self.liveness = WorkerLiveness(store, self._settings.home, self._host)
        self.run_reader = RunReader(store, self.liveness, scope)
        self._lifecycle = ExecutionLifecycle(store, self.gateway, self._host)
        self._run_reconciler = RunReconciler(store, self.gateway, self._activity_services, self._lifecycle)

    @cached_property
    def placement(self) -> PlacementSelector:
        return PlacementSelector(self._settings, self.gateway, self._host, self._activity_services)

    @cached_property
    def run_launcher(self) -> RunLauncher:
        return RunLauncher(
            self.store, self.gateway, self._host, self._activity_services, self.placement, self._lifecycle
        )

    @cached_property
    def trigger_launcher(self) -> TriggerLauncher:
        return TriggerLauncher(self.store, self.run_launcher, self._run_reconciler)

    @cached_property
    def run_queries(self) -> RunQueryService:
        return RunQueryService(self._settings, self.store, self.gateway, self.run_reader, self._run_reconciler)

    @cached_property
    def runs(self) -> RunService:
        return RunService(
            store=self.store,
            gateway=self.gateway,
            activity_services=self._activity_services,
            liveness=self.liveness,
            lifecycle=self._lifecycle,
            reader=self.run_reader,
            queries=self.run_queries,
            launcher=self.run_launcher,
            controller=self._run_controller,
            reconciler=self._run_reconciler,
            answerer=self._answerer,
            # A server never writes to the output path that is stored with a batch.
            on_row_finished=(lambda row: self.batches.update_results_file(row)) if self._scope is None else None,
        )

    @cached_property
    def pauses(self) -> PauseService:
        return PauseService(
            store=self.store,
            liveness=self.liveness,
            reader=self.run_reader,
            controller=self._run_controller,
            reconciler=self._run_reconciler,
            answerer=self._answerer,
            pauses=self.pause_controller,
            runs=self.runs,
        )

    @cached_property
    def waits(self) -> WaitService:
        return WaitService(
            store=self.store,
            lifecycle=self._lifecycle,
            reader=self.run_reader,
            controller=self._run_controller,
            receiver=self.event_receiver,
            runs=self.runs,
        )

    @cached_property
    def event_receiver(self) -> EventReceiver:
        return EventReceiver(self.store, self._activity_services)

    @cached_property
    def event_dispatcher(self) -> EventDispatcher:
        return EventDispatcher(self.store, self._lifecycle, self.runs)

    @cached_property
    def reruns(self) -> RerunService:
        return RerunService(
            store=self.store,
            activity_services=self._activity_services,
            lifecycle=self._lifecycle,
            reader=self.run_reader,
            launcher=self.run_launcher,
            controller=self._run_controller,
            runs=self.runs,
        )

    @cached_property
    def batches(self) -> BatchService:
        reconciler = self._batch_reconciler
        controller = BatchController(
            store=self.store,
            gateway=self.gateway,
            host=self._host,
            activity_services=self._activity_services,
            liveness=self.liveness,
            lifecycle=self._lifecycle,
            reconciler=reconciler,
            run_reader=self.run_reader,
            run_controller=self._run_controller,
            pauses=self.pause_controller,
        )
        return BatchService(
            store=self.store,
            gateway=self.gateway,
            host=self._host,
            placement_selector=self.placement,
            reader=BatchReader(self.store, self.liveness, self.run_reader),
            launcher=BatchLauncher(self.store, self._activity_services, self.placement, self._lifecycle),
            controller=controller,
            reconciler=reconciler,
        )

    @cached_property
    def retries(self) -> RetryService:
        return RetryService(
            store=self.store,
            scope=self._scope,
            queries=self.run_queries,
            runs=self.runs,
            pauses=self.pauses,
            reruns=self.reruns,
            batches=self.batches,
        )

    @cached_property
    def schedules(self) -> ScheduleService:
        return ScheduleService(self.store, self.gateway, self.liveness, lambda: self.schedule_gateway)

    @cached_property
    def schedule_gateway(self) -> ScheduleGateway:
        return ScheduleGateway(self._get_connection)

    @cached_property
    def threads(self) -> ThreadService:
        return ThreadService(self.store)

    @cached_property
    def chat(self) -> ChatService:
        return ChatService(self.store, self._lifecycle, self.run_launcher, self.runs)

    @cached_property
    def prompts(self) -> PromptService:
        return PromptService(self.store, self.run_reader, self.runs, self.batches)

    @cached_property
    def tokens(self) -> TokenService:
        return TokenService(self.store)

    @cached_property
    def actions(self) -> ActionService:
        return ActionService(self.store, self._scope)

    @cached_property
    def deliveries(self) -> DeliveryService:
        return DeliveryService(self.store, self._activity_services)

    @cached_property
    def files(self) -> FileService:
        return FileService(self.store)

    @cached_property
    def retention(self) -> RetentionService:
        return RetentionService(self.store, self.gateway)

    @cached_property
    def workers(self) -> WorkerService:
        return WorkerService(self._settings, self.store, self._host, self._activity_services, self.termination_watcher)

    @cached_property
    def notifications(self) -> NotificationService:
        return NotificationService(self.store, self._activity_services, self._scope)

    @cached_property
    def termination_watcher(self) -> TerminationWatcher:
        return TerminationWatcher(self.store, self._get_connection, self._run_reconciler, self._batch_reconciler)

    @cached_property
    def _batch_reconciler(self) -> BatchReconciler:
        return BatchReconciler(self._settings, self.store, self.gateway, self._run_reconciler)

    @cached_property
    def pause_controller(self) -> PauseController:
        return PauseController(self.store, self.gateway, self._activity_services, self.liveness, self.placement)

    @cached_property
    def _answerer(self) -> RequestAnswerer:
        return RequestAnswerer(self.store, self._activity_services, self._lifecycle, self.run_reader)

    @cached_property
    def _run_controller(self) -> RunController:
        return RunController(
            self.store,
            self.gateway,
            self.liveness,
            self.placement,
            self._lifecycle,
            self.run_reader,
            self._run_reconciler,
        )
