"""The results of a flow's test cases, and their text format."""

from collections.abc import Iterator

from pydantic import Field

from perdure.records import Record, RunRecord


class CaseResult(Record):
    name: str
    file: str | None = None
    line: int | None = None
    differences: list[str]
    """One message per failed assertion. The list is empty if the case passed."""
    record: RunRecord = Field(exclude=True)

    def format_lines(self) -> Iterator[str]:
        source = f"{self.file}:{self.line}" if self.line else self.file
        location = f"  ({source})" if self.differences and self.file else ""
        yield f"{'✗' if self.differences else '✓'} {self.name}{location}"
        yield from (f"    {line}" for difference in self.differences for line in difference.split("\n"))


class Coverage(Record):
    nodes: int
    branches: int
    """The number of branch outcomes: each case of a `branch` node, and its `otherwise`."""
    unreached_nodes: list[str]
    unreached_branches: list[str]

    def format_lines(self) -> Iterator[str]:
        counts = [f"{self.nodes - len(self.unreached_nodes)} of {self.nodes} nodes"]
        if self.branches:
            counts.append(f"{self.branches - len(self.unreached_branches)} of {self.branches} branches")
        yield f"Reached {' and '.join(counts)}."
        for kind, names in (("Nodes", self.unreached_nodes), ("Branches", self.unreached_branches)):
            if names:
                yield f"{kind} that no case reached: {', '.join(names)}"


class Report(Record):
    flow: str
    cases: list[CaseResult]
    coverage: Coverage

    @property
    def failed(self) -> list[CaseResult]:
        return [case for case in self.cases if case.differences]

    def __str__(self) -> str:
        lines = [line for case in self.cases for line in case.format_lines()]
        lines += self.coverage.format_lines()
        return "\n".join(lines)
