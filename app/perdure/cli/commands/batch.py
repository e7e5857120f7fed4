"""The `batch` command."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from perdure.cli import options
from perdure.cli.batch_watcher import watch_and_report_batch
from perdure.cli.event_loop import run_with_client
from perdure.cli.exit_codes import ExitCode
lazy from perdure.client.facade import AsyncClient


@options.expand_option_groups
def run_batch(
    flow: options.FlowFile,
    table: Annotated[Path, Argument(metavar="TABLE", help="A CSV, TSV, JSONL or xlsx file with a column per input.")],
    *,
    output_file: Annotated[
        Path, Option("--output", "-o", metavar="OUT", help="The results file, in any of those formats.")
    ],
    concurrency: Annotated[
        int | None, Option(metavar="N", help="The number of rows to run concurrently. The default is 20.")
    ] = None,
    id: options.NewId = None,
    limit: Annotated[int | None, Option(metavar="N", help="Run the first N rows, and estimate the total cost.")] = None,
    retry_failed: Annotated[bool, Option("--retry-failed", help="With --id: run the failed rows again.")] = False,
    start_options: options.StartOptionGroup,
    sheet: Annotated[str | None, Option(metavar="NAME", help="The workbook's sheet to read.")] = None,
    decimal: Annotated[Literal[".", ","] | None, Option(help="The decimal separator, if it is ambiguous.")] = None,
    queue: options.Queue = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Run a flow once for each row of a table.

    Results are written next to the input columns, in input order. After Ctrl-C, `resume` continues the batch.
    """

    async def start_and_watch(client: AsyncClient) -> ExitCode:
        batch_id = await client.start_batch(
            flow,
            table,
            output_file,
            id=id,
            concurrency=concurrency,
            limit=limit,
            retry_failed=retry_failed,
            sheet=sheet,
            decimal=decimal,
            **vars(start_options),
        )
        return await watch_and_report_batch(client, batch_id, as_json=as_json, quiet=quiet)

    sys.exit(run_with_client(start_and_watch, queue=queue))


command = run_batch
