"""`DeploymentWatcher`: keeps the last valid version of each served flow that has triggers."""

import asyncio
import logging
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from perdure.executions.failure_log import FailureLog
from perdure.triggers.keys import TriggerKey
from perdure.web.catalog import CatalogEntry, FlowCatalog
from perdure_activities.runtime.services import Services
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.errors import FlowError, PerdureError
from perdure_store.outages import StoreUnavailable
from perdure_store.repositories.deployments import StoredDeployment

POLL_INTERVAL_SECONDS = 1
REMOVAL_DELAY_SECONDS = 3
"""A file may be missing this long, while an editor or a checkout replaces it."""
_RECOMPILE_INTERVAL_SECONDS = 60
"""A flow's prompts, subflows and Python code are in other files, whose changes only compiling it reveals."""
_MAX_AGE_SECONDS = 1
"""A flow that is about to run, or that is invalid, is compiled again after this long."""
_MAX_COMPILE_SHARE = 0.01
"""The share of time that may be spent in compiling one unchanged file."""
_logger = logging.getLogger("perdure")


@dataclass(frozen=True)
class Deployment:
    """The version of a flow that its triggers run."""

    scope: str
    compiled_flow: CompiledFlow
    error: str | None
    """Why the flow's present file is not that version."""

    def get_trigger_key(self, name: str) -> TriggerKey:
        return TriggerKey(self.scope, self.compiled_flow.program.flow.name, name)


@dataclass
class _Compilation:
    """The result of compiling one file."""

    entry: CatalogEntry
    compiled_flow: CompiledFlow | None
    error: str | None
    time: float
    duration_seconds: float
    is_stored: bool = False

    @property
    def result(self) -> tuple[str | None, str | None]:
        return self.compiled_flow.program.digest if self.compiled_flow else None, self.error

    def is_stale(self, max_age_seconds: float) -> bool:
        return time.monotonic() - self.time > max(max_age_seconds, self.duration_seconds / _MAX_COMPILE_SHARE)


class DeploymentWatcher:
    """Copies each valid edit to the store, from which every server of the scope reads it.

    A server writes only when its own files change, so two with different files do not overwrite each other repeatedly.
    """

    def __init__(self, catalog: FlowCatalog, services: Services, shared_queue: str | None) -> None:
        self.scope = shared_queue or catalog.key
        self._catalog = catalog
        self._services = services
        self._repository = services.store.deployments
        self._compilations: dict[str, _Compilation] = {}
        """By file name."""
        self._entries: dict[str, CatalogEntry] = {}
        """By file name, as of the last refresh."""
        self._missing_since: dict[str, float] = {}
        self._known_flows: set[str] = set()
        """The flows that this server may remove. Another machine may have a new file that this one lacks so far."""
        self._stored: dict[str, StoredDeployment] | None = None
        """By flow name, as of the last refresh."""
        self._refreshed_at = -math.inf
        self._lock = asyncio.Lock()
        self._subscribers: list[Callable[[], None]] = []
        self._failure_log = FailureLog()

    def subscribe(self, callback: Callable[[], None]) -> None:
        """Call `callback` after any deployment of the scope is added, changed or removed, by any server."""
        self._subscribers.append(callback)

    async def get(self, flow_name: str, *, may_wait: bool = False) -> Deployment | None:
        """Return the flow's latest valid version, or None if it has no triggers.

        Unless `may_wait`, it does not wait for a refresh in progress, and may then miss an edit of an imported file.
        """
        compilations = (item for item in self._compilations.values() if item.entry.name == flow_name)
        is_stale = time.monotonic() - self._refreshed_at > _MAX_AGE_SECONDS
        is_stale = is_stale or any(item.is_stale(_MAX_AGE_SECONDS) for item in compilations)
        if is_stale and (may_wait or not self._lock.locked()):
            with suppress(OSError):  # `watch` logs an unreadable directory, and the stored version keeps running.
                await self.refresh(flow_name)
        stored = await self._repository.get(self.scope, flow_name)
        return None if stored is None else await self._load(stored)

    async def list_all(self) -> list[Deployment]:
        """Return the deployments that this process can load. Log the others, such as one whose plugin is missing."""
        deployments = []
        for stored in await self._repository.list_all(self.scope):
            try:
                deployments.append(await self._load(stored))
            except StoreUnavailable:
                raise
            except (PerdureError, ValueError) as error:
                self._failure_log.log_error(f"cannot load the triggers of {stored.flow}", error)
        return deployments

    async def watch(self) -> None:
        """Refresh until cancelled. An error is logged once for as long as it recurs."""
        previous_message = None
        while True:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            try:
                await self.refresh()
                previous_message = None
            except (PerdureError, OSError) as error:
                if str(error) != previous_message:
                    _logger.warning("cannot update the triggers: %s", error)
                previous_message = str(error)

    async def refresh(self, used_flow_name: str | None = None) -> None:
        """Store the changes to the directory, and notify the subscribers if the scope's deployments have changed."""
        async with self._lock:
            self._refreshed_at = time.monotonic()
            entries = {entry.file_name: entry for entry in self._catalog.list_entries()}
            self._compilations = {name: item for name, item in self._compilations.items() if name in entries}
            stored = await self._list_stored()
            self._known_flows.update((entry.name for entry in entries.values()), stored if self._stored is None else ())
            deployed_files = {deployment.file for deployment in stored.values()}
            for entry in entries.values():
                is_deployed = entry.name in stored or entry.file_name in deployed_files
                # If another server has deleted the deployment, an outdated compilation would store it again.
                if entry.has_triggers or is_deployed or entry.file_name in self._compilations:
                    await self._compile_if_changed(entry, is_used=entry.name == used_flow_name)
            has_written = await self._store_valid_flows(stored)
            compilations_by_flow = defaultdict[str, list[_Compilation]](list)
            for compilation in self._compilations.values():
                compilations_by_flow[compilation.entry.name].append(compilation)
            for deployment in stored.values():
                if deployment.directory == str(self._catalog.directory) and deployment.flow in self._known_flows:
                    has_written |= await self._check_file(deployment, compilations_by_flow[deployment.flow])
            for compilation in self._compilations.values():
                compilation.is_stored = True
            self._entries = entries
            if has_written:
                stored = await self._list_stored()
            if stored != self._stored:
                self._stored = stored
                for callback in self._subscribers:
                    callback()

    async def _list_stored(self) -> dict[str, StoredDeployment]:
        return {deployment.flow: deployment for deployment in await self._repository.list_all(self.scope)}

    async def _load(self, stored: StoredDeployment) -> Deployment:
        return Deployment(self.scope, await self._services.get_compiled_flow(stored.snapshot), stored.error)

    async def _compile_if_changed(self, entry: CatalogEntry, *, is_used: bool) -> None:
        previous = self._compilations.get(entry.file_name)
        if previous is not None and previous.entry == entry:
            is_urgent = is_used or previous.error is not None
            if not previous.is_stale(_MAX_AGE_SECONDS if is_urgent else _RECOMPILE_INTERVAL_SECONDS):
                return
        compilation = await asyncio.to_thread(self._compile, entry)
        if previous is None:
            # An unchanged file without triggers is first compiled when another server adds some, which it must keep.
            compilation.is_stored = self._entries.get(entry.file_name) == entry
        else:
            compilation.is_stored = previous.is_stored and previous.result == compilation.result
        self._compilations[entry.file_name] = compilation

    def _compile(self, entry: CatalogEntry) -> _Compilation:
        start_time = time.thread_time()
        compiled_flow = None
        message = None
        try:
            compiled_flow = entry.compile_flow()
        except FlowError as error:
            message = str(FlowError([self._catalog.strip_directory(fault) for fault in error.faults]))
        except Exception as error:  # A plugin's error in one flow must not stop the triggers of the others.
            message = f"{entry.file_name}: {error}"
        # The first compilation also imports modules, so it does not predict the cost of the next.
        duration_seconds = time.thread_time() - start_time if entry.file_name in self._compilations else 0
        return _Compilation(entry, compiled_flow, message, time.monotonic(), duration_seconds)

    async def _store_valid_flows(self, stored: dict[str, StoredDeployment]) -> bool:
        """Store each valid flow that is new or has changed. Return whether anything was written."""
        has_written = False
        for file_name, compilation in self._compilations.items():
            if compilation.compiled_flow is None:
                continue
            program = compilation.compiled_flow.program
            name = program.flow.name
            deployment = stored.get(name)
            directory = str(self._catalog.directory)
            is_own = deployment is not None and deployment.directory == directory
            # Another directory's version is replaced even by one without triggers: its server would undo a deletion.
            if not program.flow.triggers and (deployment is None or is_own):
                if is_own and not compilation.is_stored:
                    await self._repository.delete(self.scope, name)
                    del stored[name]
                    has_written = True
            elif deployment is None or not compilation.is_stored:
                if deployment is not None and not is_own:
                    _logger.warning("the triggers of %s now run %s, not %s", name, directory, deployment.directory)
                updated = deployment.updated if deployment and deployment.snapshot == program.digest else time.time()
                await self._services.store.snapshots.save(program.digest, program.snapshot)
                self._services.compiled_flows[program.digest] = compilation.compiled_flow
                stored[name] = StoredDeployment(self.scope, name, directory, file_name, program.digest, updated, None)
                await self._repository.save(stored[name])
                has_written = True
        return has_written

    async def _check_file(self, deployment: StoredDeployment, named: list[_Compilation]) -> bool:
        """Record that the deployment's file is invalid, or remove it if its flow is missing. Return whether it did.

        `named` has the compilations of the files that now have the flow's name.
        """
        own = self._compilations.get(deployment.file)
        if any(item.compiled_flow for item in named):
            self._missing_since.pop(deployment.flow, None)
            return False
        invalid = named[0] if named else own
        if invalid is not None and invalid.error is not None:
            error = invalid.error
        elif not self._catalog.directory.is_dir():
            error = "the served directory is missing"
        elif own is None and os.path.lexists(self._catalog.directory / deployment.file):
            error = f"{deployment.file} is unreadable or has no `nodes`"
        else:
            return await self._remove_after_delay(deployment, is_renamed=own is not None)
        self._missing_since.pop(deployment.flow, None)
        if error == deployment.error or (invalid is not None and invalid.is_stored and deployment.error is None):
            return False
        _logger.warning("the triggers of %s keep running its last valid version: %s", deployment.flow, error)
        await self._repository.set_error(self.scope, deployment.flow, error)
        return True

    async def _remove_after_delay(self, deployment: StoredDeployment, *, is_renamed: bool) -> bool:
        missing_since = self._missing_since.setdefault(deployment.flow, time.monotonic())
        if not is_renamed and time.monotonic() - missing_since < REMOVAL_DELAY_SECONDS:
            return False
        del self._missing_since[deployment.flow]
        self._known_flows.discard(deployment.flow)
        await self._repository.delete(self.scope, deployment.flow)
        return True
