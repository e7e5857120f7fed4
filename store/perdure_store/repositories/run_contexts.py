"""`RunContextRepository`: the facts about a run's start that its templates can read."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, FromClause, bindparam, func, select

from perdure_flow.contracts.payloads import Packed
from perdure_store.database import Database
from perdure_store.schema import batches, runs

_CREATED = func.coalesce(batches.c.created, runs.c.created).label("created")
_SELECT_CONTEXT = (
    select(*runs.c["trigger", "triggered", "context"], _CREATED)
    .outerjoin_from(runs, batches, batches.c.id == runs.c.batch)
    .where(runs.c.id == bindparam("run"))
)


@dataclass(frozen=True)
class RunContext:
    """It never changes, and a rerun inherits it, so that the work that is reused agrees with the work that is new."""

    trigger: str | None = None
    triggered: float | None = None
    started_at: float | None = None
    """Stored only for a rerun. Otherwise it is the creation time of the run or of its batch."""
    scheduled_at: str | None = None
    previous: Packed | None = None
    """A copy of the outputs of the trigger's previous run, which may be pruned first."""
    public_url: str | None = None
    """The base URL that the process that created the run had."""


def order_by_trigger_time(table: FromClause) -> tuple[ColumnElement[Any], ...]:
    """Return the order in which the first of a trigger's runs is the latest."""
    return table.c.triggered.desc(), table.c.created.desc()


class RunContextRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, run_id: str) -> RunContext:
        row = await self._database.fetch_one(_SELECT_CONTEXT, run=run_id)
        if row is None:
            return RunContext()
        fields = {"started_at": row.created, **(self._database.decode_json(row.context) or {})}
        return RunContext(row.trigger, row.triggered, **fields)

    async def find_previous_outputs(self, trigger: str, triggered: float) -> Packed | None:
        """Return the outputs of the latest completed run of `trigger` whose time is not after `triggered`."""
        query = select(runs.c.outputs).where(
            runs.c.trigger == trigger, runs.c.triggered <= triggered, runs.c.status == "completed"
        )
        outputs = await self._database.fetch_scalars(query.order_by(*order_by_trigger_time(runs)).limit(1))
        return (self._database.decode_json(outputs[0]) or {}) if outputs else None

    def build_columns(self, context: RunContext) -> dict[str, Any]:
        """Return the columns of a run that store `context`."""
        fields = {name: value for name, value in vars(context).items() if value is not None}
        columns = {name: fields.pop(name, None) for name in ("trigger", "triggered")}
        return {**columns, "context": self._database.encode_json(fields or None)}
