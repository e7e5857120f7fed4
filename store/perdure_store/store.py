"""`Store`: the database and all repositories."""

import asyncio
from pathlib import Path

from sqlalchemy import Engine

from perdure_store.database import Cipher, Database
from perdure_store.engine import open_engine
from perdure_store.repositories.actions import ActionRepository
from perdure_store.repositories.approval_requests import ApprovalRequestRepository
from perdure_store.repositories.batch_rows import BatchRowRepository
from perdure_store.repositories.batches import BatchRepository
from perdure_store.repositories.blobs import BlobRepository
from perdure_store.repositories.budgets import BudgetRepository
from perdure_store.repositories.callbacks import CallbackRepository
from perdure_store.repositories.deliveries import DeliveryRepository
from perdure_store.repositories.deployments import DeploymentRepository
from perdure_store.repositories.effects import EffectRepository
from perdure_store.repositories.encryption_keys import EncryptionKeyRepository
from perdure_store.repositories.events import EventRepository
from perdure_store.repositories.flow_files import FlowFileRepository
from perdure_store.repositories.http_requests import HttpRequestRepository
from perdure_store.repositories.journal import JournalRepository
from perdure_store.repositories.notifications import NotificationRepository
from perdure_store.repositories.progress import ProgressRepository
from perdure_store.repositories.prompts import PromptRepository
from perdure_store.repositories.retries import RetryRepository
from perdure_store.repositories.reusable_steps import ReusableStepRepository
from perdure_store.repositories.run_contexts import RunContextRepository
from perdure_store.repositories.runs import RunRepository
from perdure_store.repositories.schedules import ScheduleRepository
from perdure_store.repositories.served_directories import ServedDirectoryRepository
from perdure_store.repositories.snapshots import SnapshotRepository
from perdure_store.repositories.statistics import StatisticsRepository
from perdure_store.repositories.takeovers import TakeoverRepository
from perdure_store.repositories.threads import ThreadRepository
from perdure_store.repositories.tokens import TokenRepository
from perdure_store.repositories.worker_heartbeats import WorkerHeartbeatRepository


class Store:
    """An open store. It may be used only on the event loop that opened it.

    A repository method named `build_*_write` executes nothing. It returns a write that the caller commits together
    with others, through `database.write` or a method that takes `writes`.
    """

    def __init__(self, engine: Engine, cipher: Cipher | None = None) -> None:
        self.database = Database(
            engine,
            cipher,
            get_final_writes=lambda: self.events.drain_writes(),
            on_commit=lambda: self.events.notify_watchers(),
        )
        self.actions = ActionRepository(self.database)
        self.approval_requests = ApprovalRequestRepository(self.database)
        self.batch_rows = BatchRowRepository(self.database)
        self.batches = BatchRepository(self.database)
        self.blobs = BlobRepository(self.database)
        self.budgets = BudgetRepository(self.database)
        self.callbacks = CallbackRepository(self.database)
        self.deliveries = DeliveryRepository(self.database)
        self.deployments = DeploymentRepository(self.database)
        self.effects = EffectRepository(self.database)
        self.encryption_keys = EncryptionKeyRepository(self.database)
        self.events: EventRepository = EventRepository(self.database)
        self.flow_files = FlowFileRepository(self.database)
        self.http_requests = HttpRequestRepository(self.database)
        self.journal = JournalRepository(self.database)
        self.notifications = NotificationRepository(self.database)
        self.progress = ProgressRepository(self.database)
        self.prompts = PromptRepository(self.database)
        self.retries = RetryRepository(self.database)
        self.reusable_steps = ReusableStepRepository(self.database)
        self.run_contexts = RunContextRepository(self.database)
        self.runs = RunRepository(self.database)
        self.schedules = ScheduleRepository(self.database)
        self.served_directories = ServedDirectoryRepository(self.database)
        self.snapshots = SnapshotRepository(self.database)
        self.statistics = StatisticsRepository(self.database)
        self.takeovers = TakeoverRepository(self.database)
        self.threads = ThreadRepository(self.database, self.blobs)
        self.tokens = TokenRepository(self.database)
        self.worker_heartbeats = WorkerHeartbeatRepository(self.database)

    @classmethod
    async def open(cls, home: Path, url: str | None = None, cipher: Cipher | None = None) -> Store:
        """Open the PostgreSQL store at `url`, or else the SQLite store in the data directory `home`."""
        return cls(await asyncio.to_thread(open_engine, home, url), cipher)

    async def close(self) -> None:
        self.events.poller.stop()
        self.runs.poller.stop()
        self.tokens.poller.stop()
        await self.database.close()
