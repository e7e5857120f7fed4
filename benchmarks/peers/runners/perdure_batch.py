"""`perdure batch`, from a CSV file to a results file."""

import sys
from pathlib import Path

from benchmarks.peers.job import Job
from benchmarks.peers.runners.perdure_flow_file import write_flow

from perdure.cli import main

if __name__ == "__main__":
    job = Job.from_arguments()
    input_path = Path(job.directory, "flows.csv")
    output_path = Path(job.directory, "results.jsonl")
    input_path.write_text("flow\n" + "".join(f"{number}\n" for number in range(job.flow_count)))
    sys.argv[1:] = map(str, ["batch", write_flow(job), input_path, "-o", output_path, "--concurrency", job.concurrency])
    main()
