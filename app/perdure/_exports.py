"""The public names of the `perdure` package."""

from perdure.access.records import CreatedToken, TokenRecord
from perdure.backups.service import BackupRecord, RestoreRecord
from perdure.client.facade import AsyncClient
from perdure.client.sync_facade import Client, run
from perdure.notifications.records import NotificationRecord, ReceiverTest
from perdure.prompts.records import Optimisation, PromptRecord, PromptTemplate, PromptVersion
from perdure.records import (
    Action,
    BatchRecord,
    BatchRow,
    CallRecord,
    Event,
    NodeRecord,
    Request,
    RunRecord,
    RunSummary,
    Usage,
)
from perdure.recovery.retry_records import RetryItem, RetryRecord
from perdure.schedules.records import BackfillRecord, FiringRecord, ScheduleRecord
from perdure.threads.conversation_files import read_conversation, write_conversation
from perdure.threads.records import ThreadRecord, ThreadSummary
from perdure.webhooks.records import DeliveryRecord, DeliverySummary, WebhookRecord
from perdure_flow import nodes
from perdure_flow.compiler.compiler import check, load
from perdure_flow.conversation.window import Window
from perdure_flow.definition.base import Secret
from perdure_flow.definition.flow import Flow
from perdure_flow.definition.node import Approve, Node, OnError
from perdure_flow.definition.notifications import Notification
from perdure_flow.definition.schedule_trigger import ScheduleTrigger
from perdure_flow.definition.tools import Mcp, Tool
from perdure_flow.definition.webhook_trigger import Webhook, WebhookTrigger
from perdure_flow.errors import Conflict, Fault, FlowError, NotFound, PerdureError, SetupError, StepError, UsageError
from perdure_flow.models.config import ModelConfig
from perdure_flow.models.providers import Provider
from perdure_flow.models.rate_limits import Limits
from perdure_flow.nodes import *  # noqa: F403

__all__ = [
    "Action",
    "Approve",
    "AsyncClient",
    "BackfillRecord",
    "BackupRecord",
    "BatchRecord",
    "BatchRow",
    "CallRecord",
    "Client",
    "Conflict",
    "CreatedToken",
    "DeliveryRecord",
    "DeliverySummary",
    "Event",
    "Fault",
    "FiringRecord",
    "Flow",
    "FlowError",
    "Limits",
    "Mcp",
    "ModelConfig",
    "Node",
    "NodeRecord",
    "NotFound",
    "Notification",
    "NotificationRecord",
    "OnError",
    "Optimisation",
    "PerdureError",
    "PromptRecord",
    "PromptTemplate",
    "PromptVersion",
    "Provider",
    "ReceiverTest",
    "Request",
    "RestoreRecord",
    "RetryItem",
    "RetryRecord",
    "RunRecord",
    "RunSummary",
    "ScheduleRecord",
    "ScheduleTrigger",
    "Secret",
    "SetupError",
    "StepError",
    "ThreadRecord",
    "ThreadSummary",
    "TokenRecord",
    "Tool",
    "Usage",
    "UsageError",
    "Webhook",
    "WebhookRecord",
    "WebhookTrigger",
    "Window",
    "check",
    "load",
    "read_conversation",
    "run",
    "write_conversation",
]
# Type checkers do not follow this line, so `__init__` imports the node types too.
__all__ += nodes.__all__
