"""The shared queue's tickets, and the transaction that schedules them.

Each call has a ticket in a lane, which lists the rate limits that apply to it: its provider's, its model's, or both.
Whichever client synchronizes with the queue assigns start times to the tickets at the front, including those of other
clients. In the tables, a rate limit is a `gate` and a client is a `pacer`.
"""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from pydantic_core import from_json
from sqlalchemy import Connection, bindparam, text

from perdure_store.schema import build_upsert, gates, pacers, tickets
from perdure_store.writer import Write, execute_all

LEASE_SECONDS = 10
"""A client that has not synchronized for this long loses its tickets."""
LOOKAHEAD_SECONDS = 0.3
"""Start times are assigned this far ahead, so that their clients receive them in time."""
RATE_UTILIZATION = 0.97
"""The fraction of each rate that is used. The remainder allows for network jitter between calls."""
_ACTIVE_CLIENT_SECONDS = 1
"""Only the tickets of a client that has synchronized this recently are started."""
_MAX_STARTS_PER_LANE = 250
_QUEUE_LOCK_ID = 0x70616365

_LOCK_AND_SELECT_TIME = text(
    f"SELECT extract(epoch FROM clock_timestamp()) FROM pg_advisory_xact_lock({_QUEUE_LOCK_ID})"
)
_SELECT_CLIENTS = text("SELECT id, seen FROM pacers")
_DELETE_CLIENT = text("DELETE FROM pacers WHERE id = :client")
_DELETE_CLIENT_TICKETS = text("DELETE FROM tickets WHERE pacer = :client")
_SELECT_LIMIT_STATES = text("SELECT name, requests_at, tokens_at, round FROM gates WHERE name IN :names").bindparams(
    bindparam("names", expanding=True)
)
_DELETE_TICKETS = text("DELETE FROM tickets WHERE id IN :ids RETURNING id, lane, tokens, start").bindparams(
    bindparam("ids", expanding=True)
)
_SELECT_LAST_ROUNDS = text("SELECT lane, owner, max(round) FROM tickets WHERE start IS NULL GROUP BY lane, owner")
_SELECT_LANE_COUNTS = text("SELECT lane, count(*), count(start) FROM tickets GROUP BY lane")
_SELECT_NEXT_TICKETS = text(
    "SELECT round, id, lane, tokens FROM tickets WHERE lane = :lane AND start IS NULL AND pacer IN :clients"
    f" ORDER BY round LIMIT {_MAX_STARTS_PER_LANE}"
).bindparams(bindparam("clients", expanding=True))
_UPDATE_START = text("UPDATE tickets SET start = :start WHERE id = :id")
_SELECT_STARTS = text("SELECT id, start FROM tickets WHERE pacer = :client AND start IS NOT NULL")


class RateLimit(NamedTuple):
    """It is stored in a lane as a JSON array, so the order of its fields must not change."""

    name: str
    requests_per_minute: float | None
    tokens_per_minute: int | None
    concurrency: int | None


@dataclass
class Ticket:
    id: str
    lane: str
    """A list of rate limits, as JSON."""
    owner: str
    """The id of the call's batch or run."""
    tokens: int
    started: bool = False
    kind: object = None
    """Identifies the tickets whose tokens were estimated in the same way."""


@dataclass
class SyncRequest:
    """The changes that one client reports to the queue. Applying them is idempotent."""

    client_id: str
    active_tickets: Sequence[Ticket]
    new_tickets: Sequence[Ticket] = ()
    """Includes the tickets whose estimate has changed."""
    released_tokens: dict[str, int] = field(default_factory=dict)
    """The tokens that each finished call used, by ticket id."""


@dataclass
class SyncResponse:
    start_delays: dict[str, float]
    """The seconds until each of the client's scheduled tickets may start, by ticket id."""
    next_poll_seconds: float
    """How long the queue will stay unchanged unless this client changes it."""


@dataclass
class _LimitState:
    """A row of `gates`."""

    name: str
    requests_at: float = 0
    tokens_at: float = 0
    round: int = 0


def sync_queue(connection: Connection, request: SyncRequest) -> SyncResponse:
    """Apply `request`, drop expired clients, and schedule the tickets that can start.

    Times come from the database's clock, since the workers' clocks may differ.
    """
    if connection.dialect.name == "sqlite":
        now = time.time()
    else:
        now = float(connection.execute(_LOCK_AND_SELECT_TIME).scalar_one())
    client_id = request.client_id
    last_sync_times: dict[str, float] = {row.id: row.seen for row in connection.execute(_SELECT_CLIENTS)}
    other_clients = {other_id: sync_time for other_id, sync_time in last_sync_times.items() if other_id != client_id}
    expirations: list[Write] = []
    for other_id, sync_time in other_clients.items():
        if abs(now - sync_time) > LEASE_SECONDS:
            expirations += [(_DELETE_CLIENT, {"client": other_id}), (_DELETE_CLIENT_TICKETS, {"client": other_id})]
    execute_all(connection, expirations)

    queue = _TicketQueue(connection, now)
    queue.release_tickets(request.released_tokens)
    # A client that is not registered may have lost its lease, and its tickets with it.
    queue.add_tickets(client_id, request.new_tickets if client_id in last_sync_times else request.active_tickets)
    if request.active_tickets:
        connection.execute(build_upsert(pacers, "seen"), {"id": client_id, "seen": now})
    else:
        connection.execute(_DELETE_CLIENT, {"client": client_id})
    active_ids = [other_id for other_id, sync_time in other_clients.items() if now - sync_time < _ACTIVE_CLIENT_SECONDS]
    idle_seconds = queue.schedule_tickets([client_id, *active_ids])
    queue.save_limit_states()
    start_delays = {row.id: row.start - now for row in connection.execute(_SELECT_STARTS, {"client": client_id})}
    return SyncResponse(start_delays, 0 if other_clients else idle_seconds)


class _TicketQueue:
    """The queue during one transaction."""

    def __init__(self, connection: Connection, now: float) -> None:
        self._connection = connection
        self._now = now
        self._limit_states: dict[str, _LimitState] = {}
        self._changed_limits: set[str] = set()

    def release_tickets(self, used_tokens: dict[str, int]) -> None:
        """Delete finished tickets, and correct each token rate by the difference from the ticket's estimate."""
        if not used_tokens:
            return
        for ticket in self._connection.execute(_DELETE_TICKETS, {"ids": list(used_tokens)}).all():
            if ticket.start is None:
                continue
            for limit, state in self._load_limits(ticket.lane):
                if limit.tokens_per_minute:
                    correction_seconds = _to_seconds(used_tokens[ticket.id] - ticket.tokens, limit.tokens_per_minute)
                    state.tokens_at = max(state.tokens_at, self._now) + correction_seconds
                    self._changed_limits.add(limit.name)

    def add_tickets(self, client_id: str, new_tickets: Sequence[Ticket]) -> None:
        """Insert each ticket in its owner's next round, or update the estimate of one that is still waiting."""
        if not new_tickets:
            return
        last_rounds = {
            (lane, owner): last_round for lane, owner, last_round in self._connection.execute(_SELECT_LAST_ROUNDS)
        }
        rows = []
        for ticket in new_tickets:
            key = ticket.lane, ticket.owner
            current_rounds = (state.round for _, state in self._load_limits(ticket.lane))
            last_rounds[key] = max(last_rounds.get(key, 0), *current_rounds) + 1
            start = self._now if ticket.started else None
            rows.append({**vars(ticket), "pacer": client_id, "round": last_rounds[key], "start": start})
        self._connection.execute(build_upsert(tickets, "tokens", where="tickets.start IS NULL"), rows)

    def schedule_tickets(self, client_ids: list[str]) -> float:
        """Assign start times to the tickets of `client_ids` that can start. Return the seconds until more can."""
        running_counts: Counter[str] = Counter()
        waiting_lanes = []
        for lane, ticket_count, started_count in self._connection.execute(_SELECT_LANE_COUNTS).all():
            running_counts.update({limit.name: started_count for limit in _parse_lane(lane)})
            if ticket_count > started_count:
                waiting_lanes.append(lane)
        horizon = self._now + LOOKAHEAD_SECONDS
        candidates = [
            ticket
            for lane in waiting_lanes
            if self._get_next_start(lane, running_counts) <= horizon
            for ticket in self._connection.execute(_SELECT_NEXT_TICKETS, {"lane": lane, "clients": client_ids})
        ]
        writes: list[Write] = []
        for ticket in sorted(candidates):
            start = self._get_next_start(ticket.lane, running_counts)
            if start > horizon:
                continue
            writes.append((_UPDATE_START, {"id": ticket.id, "start": start}))
            for limit, state in self._load_limits(ticket.lane):
                running_counts[limit.name] += 1
                state.round = max(state.round, ticket.round)
                if limit.requests_per_minute:
                    state.requests_at = start + _to_seconds(1, limit.requests_per_minute)
                if limit.tokens_per_minute:
                    state.tokens_at = start + _to_seconds(ticket.tokens, limit.tokens_per_minute)
                self._changed_limits.add(limit.name)
        execute_all(self._connection, writes)
        return min((self._get_next_start(lane, running_counts) for lane in waiting_lanes), default=math.inf) - horizon

    def save_limit_states(self) -> None:
        statement = build_upsert(gates, "requests_at", "tokens_at", "round")
        execute_all(self._connection, ((statement, vars(self._limit_states[name])) for name in self._changed_limits))

    def _get_next_start(self, lane: str, running_counts: Counter[str]) -> float:
        """Return the earliest start of the lane's next ticket, or infinity if a concurrency limit is reached."""
        start = self._now
        for limit, state in self._load_limits(lane):
            if limit.concurrency and running_counts[limit.name] >= limit.concurrency:
                return math.inf
            if limit.requests_per_minute:
                start = max(start, state.requests_at)
            if limit.tokens_per_minute:
                start = max(start, state.tokens_at)
        return start

    def _load_limits(self, lane: str) -> list[tuple[RateLimit, _LimitState]]:
        limits = _parse_lane(lane)
        if names := [limit.name for limit in limits if limit.name not in self._limit_states]:
            self._limit_states |= {name: _LimitState(name) for name in names}
            for row in self._connection.execute(_SELECT_LIMIT_STATES, {"names": names}):
                self._limit_states[row.name] = _LimitState(*row)
        return [(limit, self._limit_states[limit.name]) for limit in limits]


@lru_cache(1024)
def _parse_lane(lane: str) -> list[RateLimit]:
    return [RateLimit(*fields) for fields in from_json(lane)]


def _to_seconds(amount: float, rate_per_minute: float) -> float:
    """Return the time that `amount` requests or tokens consume at `rate_per_minute`."""
    return 60 * amount / (rate_per_minute * RATE_UTILIZATION)
