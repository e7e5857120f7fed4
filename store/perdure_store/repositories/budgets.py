"""`BudgetRepository`: the spending limits of a run or batch, its usage so far, and whether it is paused."""

import time
from collections.abc import Iterable

from sqlalchemy import Connection, bindparam, select, text, update

from perdure_store.database import Database, Write
from perdure_store.expressions import USAGE_COLUMNS
from perdure_store.repositories.journal import UsageTotals
from perdure_store.rows import StoredBudget, get_row_columns
from perdure_store.schema import budgets, build_upsert
from perdure_store.writer import execute_all

_HAS_SCOPE = budgets.c.scope == bindparam("scope_id")
_SELECT_BUDGET = select(*get_row_columns(StoredBudget, budgets)).where(_HAS_SCOPE)
_USAGE_INCREMENTS = ", ".join(f"{name} = {name} + :{name}" for name in USAGE_COLUMNS)
_ADD_USAGE = text(f"UPDATE budgets SET calls = calls + 1, {_USAGE_INCREMENTS} WHERE scope = :scope")
_PAUSE = update(budgets).where(_HAS_SCOPE, budgets.c.epoch == bindparam("expected_epoch"), budgets.c.pause.is_(None))


def build_budget_insert(scope: str, max_cost: float | None, max_tokens: int | None) -> Write:
    limits = {"scope": scope, "max_cost": max_cost, "max_tokens": max_tokens}
    return build_upsert(budgets), {**limits, **vars(UsageTotals()), "calls": 0, "pause": None, "epoch": 0}


class BudgetRepository:
    """A budget's `scope` is the id of its run or batch."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, scope: str) -> StoredBudget | None:
        row = await self._database.fetch_one(_SELECT_BUDGET, scope_id=scope)
        return None if row is None else StoredBudget(*row)

    def build_insert_write(self, scope: str, max_cost: float | None, max_tokens: int | None) -> Write:
        """Return the write that inserts an unspent budget, unless `scope` has one."""
        return build_budget_insert(scope, max_cost, max_tokens)

    def build_spend_write(self, scope: str, usage: UsageTotals) -> Write:
        """Return the write that adds one call's `usage`.

        If a lost commit is sent again it counts twice, which errs towards spending less.
        """
        return _ADD_USAGE, {"scope": scope, **vars(usage)}

    async def pause(
        self,
        scope: str,
        epoch: int,
        kind: str,
        message: str,
        error_type: str | None = None,
        writes: Iterable[Write] = (),
    ) -> None:
        """Pause the budget and commit `writes`, unless it is paused already or has been unpaused since `epoch`."""
        reason = {"kind": kind, "message": message, "type": error_type, "time": time.time()}
        parameters = {"scope_id": scope, "expected_epoch": epoch, "pause": self._database.encode_json(reason)}

        def pause_budget(connection: Connection) -> None:
            if connection.execute(_PAUSE, parameters).rowcount:
                execute_all(connection, writes)

        await self._database.transact(pause_budget)

    async def unpause(self, scope: str, max_cost: float | None, max_tokens: int | None) -> int:
        """Clear the pause, set each limit that is not None, and return the new epoch."""
        statement = update(budgets).where(budgets.c.scope == scope).values(pause=None, epoch=budgets.c.epoch + 1)
        if max_cost is not None:
            statement = statement.values(max_cost=max_cost)
        if max_tokens is not None:
            statement = statement.values(max_tokens=max_tokens)
        epoch: int = await self._database.transact(
            lambda connection: connection.execute(statement.returning(budgets.c.epoch)).scalar_one()
        )
        return epoch
