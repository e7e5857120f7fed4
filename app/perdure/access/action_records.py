"""Building the records of actions, including those that the record of a run or a batch lists."""

from perdure.records import Action
from perdure_store.repositories.actions import StoredAction
from perdure_store.store import Store

MAX_EXECUTION_ACTIONS = 100


def build_action_record(store: Store, action: StoredAction) -> Action:
    return Action.model_validate({**vars(action), "details": store.database.decode_json(action.details) or {}})


async def list_run_actions(store: Store, run_id: str) -> list[Action]:
    """Return the run's latest actions, oldest first."""
    return await _list_latest_actions(store, run=run_id) if await store.actions.has_run_actions(run_id) else []


async def list_batch_actions(store: Store, batch_id: str) -> list[Action]:
    """Return the latest actions on the batch and on its rows, oldest first."""
    return await _list_latest_actions(store, batch=batch_id)


async def _list_latest_actions(store: Store, **column_values: str) -> list[Action]:
    actions = await store.actions.list_newest(MAX_EXECUTION_ACTIONS, column_values)
    return [build_action_record(store, action) for action in reversed(actions)]
