"""Plans a scenario's faults from its seed, and injects each one at its ledger event.

An event is a request's arrival at a server or the start of an operator's command. Triggers count events rather than
seconds, so a replay injects each fault at nearly the same point of the flow, however fast the machine is.
"""

import asyncio
import random
import time
from dataclasses import dataclass

from simulation.faults import FAULT_KINDS, NotApplicable
from simulation.ledger import AppliedFault

PLANNED_FAULT_COUNT = 16
LONG_SECONDS = 7
"""Longer than the 5 s for which a stopped effect may continue, and than a short step's start-to-close timeout."""


@dataclass(frozen=True)
class PlannedFault:
    kind: str
    trigger_index: int
    """The first event at which it may be injected."""
    after_response: bool
    """Whether it follows the triggering request's response. Otherwise the response waits for it."""
    delay_seconds: float
    """From the response, or a tenth of the delay from the start of a command."""
    hold_seconds: float
    """How long the response still waits after the injection."""
    duration_seconds: float
    choice_seed: int

    def choose(self, options):
        return random.Random(self.choice_seed).choice(options)


def plan_faults(seed):
    generator = random.Random(f"faults {seed}")
    faults = []
    trigger_index = 0
    weights = [kind.weight for kind in FAULT_KINDS.values()]
    for name in generator.choices(list(FAULT_KINDS), weights, k=PLANNED_FAULT_COUNT):
        kind = FAULT_KINDS[name]
        trigger_index += generator.randint(1, 3)
        duration_seconds = generator.choices([0.3, 1.2, 3, LONG_SECONDS], [8, 6, 2, 1])[0]
        fault = PlannedFault(
            kind=name,
            trigger_index=trigger_index,
            after_response=generator.random() < 0.4 and not kind.alters_response,
            delay_seconds=generator.choice([0, 0.002, 0.005, 0.01, 0.02, 0.05]),
            hold_seconds=0 if kind.alters_response else generator.choices([0, 0.5, LONG_SECONDS], [5, 4, 1])[0],
            duration_seconds=duration_seconds if kind.has_duration else 0,
            choice_seed=generator.getrandbits(32),
        )
        faults.append(fault)
    return faults


class Injector:
    def __init__(self, operator, ledger, faults):
        self._operator = operator
        self._ledger = ledger
        self._pending = list(faults)
        self._event_count = 0
        self._tasks = set()

    async def handle_request(self, entry):
        """Inject a fault that is due, and return how many seconds the response must still wait."""
        for fault in self._advance():
            if fault.after_response:
                self._schedule(fault, f"after {entry}", entry, fault.delay_seconds)
                break
            if await self._schedule(fault, f"during {entry}", entry, None):
                return fault.hold_seconds
        return 0

    def handle_command(self, command):
        for fault in self._advance():
            if not FAULT_KINDS[fault.kind].alters_response:
                self._schedule(fault, f"after starting {command}", None, 10 * fault.delay_seconds)
                break

    async def wait_for_faults(self):
        """Wait until the faults in progress have ended, and return whether there were any."""
        tasks = list(self._tasks)
        await asyncio.gather(*tasks)
        self._tasks.difference_update(tasks)
        return bool(tasks)

    async def close(self):
        self._pending.clear()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _advance(self):
        """Count an event, and yield the faults that are due."""
        self._event_count += 1
        due = [fault for fault in self._pending if fault.trigger_index <= self._event_count]
        # A fault that was not applicable earlier must not displace the one that is planned for this event.
        return (fault for fault in reversed(due) if fault in self._pending)

    def _schedule(self, fault, event, entry, delay_seconds):
        """Return a future that says whether the fault was injected."""
        self._pending.remove(fault)
        injected = asyncio.get_running_loop().create_future()
        self._tasks.add(asyncio.create_task(self._apply(fault, event, entry, delay_seconds, injected)))
        return asyncio.shield(injected)

    async def _apply(self, fault, event, entry, delay_seconds, injected):
        try:
            if delay_seconds is not None:
                while entry and entry.closed is None:
                    await asyncio.sleep(0.002)
                await asyncio.sleep(delay_seconds)
            if not await self._operator.list_unfinished_runs():
                raise NotApplicable
            applied = AppliedFault(fault.kind, event, time.time())
            async with FAULT_KINDS[fault.kind].inject(self._operator, fault, entry):
                self._ledger.faults.append(applied)
                injected.set_result(True)
                await asyncio.sleep(fault.duration_seconds)
            applied.ended = time.time()
        except NotApplicable:
            self._pending.append(fault)
            self._pending.sort(key=lambda pending: pending.trigger_index)
        finally:
            if not injected.done():
                injected.set_result(False)
