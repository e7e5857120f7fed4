"""`BatchSpec`: the validated arguments of a call that starts a batch."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from perdure.batches.row_loader import RowSource
from perdure.executions.options import BudgetLimits
from perdure_flow.compiler.planner import CompiledFlow


@dataclass(frozen=True)
class BatchSpec:
    id: str
    compiled_flow: CompiledFlow
    source: RowSource
    output_path: Path | None
    concurrency: int | None
    row_limit: int | None
    limits: BudgetLimits
    retry_failed: bool

    @property
    def requested_row_count(self) -> int:
        table_row_count = self.source.layout.count
        return table_row_count if self.row_limit is None else min(self.row_limit, table_row_count)

    def build_layout_column(self) -> dict[str, Any]:
        """Return the value of the batch's `layout` column: what is needed to write its results file."""
        output = None if self.output_path is None else str(self.output_path)
        return {"table": asdict(self.source.layout), "output": output}
