"""Deciding when a callback URL is kept, and when it is replaced.

A side effect whose request contains the URL is a *recipient*, and may have started a job that will call it. A rerun
keeps the URL and its event while it reuses that step. If the step is performed again, the old job must not answer the
wait, so the URL is replaced: when the rerun is planned if the repeat is certain by then, and otherwise just before it.
In the first case the requests of the other recipients have changed, so they run again too.
"""

from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import replace

from perdure_activities.reuse.dependencies import StepSet, list_dependents
from perdure_activities.reuse.digests import compute_effect_digest, serialize_effect_request
from perdure_activities.reuse.paths import remove_attempt_numbers
from perdure_activities.runtime.callback_urls import get_step_wait_paths
from perdure_flow.callback_tokens import find_token_keys
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.truncation import truncate_for_message
from perdure_store.database import Write
from perdure_store.repositories.callbacks import CallbackRecipient, CallbackRepository
lazy from perdure_activities.reuse.origin import OriginRun
lazy from perdure_activities.reuse.selection import Changes
lazy from perdure_activities.runtime.step import Step


async def register_recipient(step: Step) -> None:
    """Record the URLs that the side effect is about to send. If that replaces any, load the step with the new ones."""
    repository = step.store.callbacks
    step_path = remove_attempt_numbers(step.path)
    keys = find_token_keys(await serialize_effect_request(step, step.input.values) or b"")
    # A template may encode a URL, so that its token is not found in the request.
    callbacks = [await repository.get(step.run.id, path) for path in get_step_wait_paths(step).values()]
    callbacks += [await repository.find_by_key(step.run.id, key) for key in keys]
    wait_paths = {callback.key: remove_attempt_numbers(callback.path) for callback in callbacks if callback}
    has_replaced_url = False
    for key, wait_path in wait_paths.items():
        relative_path = step_path.removeprefix(_get_body_prefix(wait_path))
        recipient = CallbackRecipient(step.run.id, key or "", relative_path, step.idempotency_key, is_completed=False)
        precedes_wait = _precedes(step.compiled_flow, step_path, wait_path)
        old_recipient_paths = await repository.add_recipient(recipient, precedes_wait=precedes_wait)
        has_replaced_url |= bool(old_recipient_paths)
        if other_paths := sorted(set(old_recipient_paths) - {relative_path}):
            listing = truncate_for_message(", ".join(other_paths))
            step.emit("progress", text=f"{wait_path} has a new callback URL; the one sent by {listing} now gets 410")
        step.writes.append(repository.build_recipient_write(replace(recipient, is_completed=True)))
    if has_replaced_url:
        await step.load()
        step.call.request_digest = await compute_effect_digest(step, step.input.values)


class CallbackInheritance:
    """Plans the callback URLs that a rerun, or the retry of a batch's row, takes from its origin."""

    def __init__(self, origin: OriginRun, changes: Changes) -> None:
        self._origin = origin
        self._changes = changes
        self._replaced_paths: set[str] = set()
        self._recipients_by_key: dict[str | None, list[CallbackRecipient]] = defaultdict(list)
        for recipient in origin.callback_recipients:
            self._recipients_by_key[recipient.key].append(recipient)

    def replace_obsolete_urls(self, proven_paths: Set[str]) -> bool:
        """Discard the results of each wait whose URL must be replaced and of its recipients. Return whether any is.

        `proven_paths` are the steps that are known to be unchanged.
        """
        for wait_path, callback in self._origin.callbacks.items():
            recipients = self._recipients_by_key[callback.key]
            paths = [_get_body_prefix(wait_path) + recipient.path for recipient in recipients if recipient.is_completed]
            if not paths or len(paths) < len(recipients):  # The job of an uncertain recipient may exist.
                continue
            # The run finds out whether these are reused before it reaches the wait.
            preceding_paths = [path for path in paths if _precedes(self._changes.compiled_flow, path, wait_path)]
            may_keep_url = bool(preceding_paths) or not proven_paths.isdisjoint(paths)
            if not may_keep_url or not all(map(self._may_be_reused, preceding_paths)):
                self._replaced_paths.add(wait_path)
                for path in (wait_path, *paths):
                    self._origin.discard_step(path)
        return bool(self._replaced_paths)

    def iter_writes(self, repository: CallbackRepository, run_id: str) -> Iterator[Write]:
        for path, callback in self._origin.callbacks.items():
            if path in self._replaced_paths:
                yield repository.build_replacement_write(callback, run_id, path)
                continue
            recipients = self._recipients_by_key[callback.key]
            # A recipient that is reused starts no new job, so its wait needs the event even if it runs again.
            is_needed = bool(recipients) and path not in self._changes.forced_steps
            is_consumed = path in self._origin.steps and callback.event is not None and not callback.is_late
            yield from repository.build_copy_writes(callback, run_id, path, keeps_event=is_needed or not is_consumed)
            yield from (repository.build_recipient_write(replace(recipient, run=run_id)) for recipient in recipients)

    def _may_be_reused(self, path: str) -> bool:
        return path in self._origin.steps and path not in self._changes.forced_steps


def _get_body_prefix(path: str) -> str:
    return path[: path.rfind(".") + 1]


def _precedes(compiled_flow: CompiledFlow, step_path: str, wait_path: str) -> bool:
    return wait_path in StepSet(list_dependents(compiled_flow, step_path))
