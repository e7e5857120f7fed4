"""All tables of the store. A change to a table needs a migration.

Columns of type LargeBinary contain JSON or file bytes, encrypted by `Database.encrypt`.
"""

from perdure_store.schema import actions, callbacks, deliveries, deployments, notifications, schedules, tokens  # noqa: F401
from perdure_store.schema.base import build_upsert as build_upsert
from perdure_store.schema.base import metadata as metadata
from perdure_store.schema.core import *  # noqa: F403

REVISION = "4"
