"""The systems that are compared. To add one, write a module in `runners` and register it in `CONTENDERS`."""

from dataclasses import dataclass

from benchmarks.peers.servers import (
    ServerFactory,
    skip_server,
    start_postgres_server,
    start_stock_server,
    start_tuned_server,
)


@dataclass(frozen=True)
class Contender:
    label: str
    runner: str
    start_server: ServerFactory = skip_server
    is_peer: bool = False
    """Ratios are relative to the fastest contender for which this is true."""


CONTENDERS = {
    "perdure-batch": Contender("Perdure, batch", "perdure_batch", start_tuned_server),
    "perdure": Contender("Perdure, separate runs", "perdure_runs", start_tuned_server),
    "dbos": Contender("DBOS on SQLite", "dbos_openai", is_peer=True),
    "dbos-postgres": Contender("DBOS on PostgreSQL", "dbos_openai", start_postgres_server, is_peer=True),
    "langgraph": Contender("LangGraph", "langgraph_sqlite", is_peer=True),
    "pydantic-ai": Contender("Pydantic AI on Temporal", "pydantic_ai_temporal", start_stock_server, is_peer=True),
    "temporal-stock": Contender("Activity chain, stock Temporal", "temporal_stock", start_stock_server),
    "temporal-tuned": Contender("Bare tuned Temporal", "temporal_tuned", start_tuned_server),
}
