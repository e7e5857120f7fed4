"""Runs `perdure batch` with one instant call per row at two sizes. Time per row and peak memory should not grow.

python benchmarks/big_batch.py [--rows 100000]
"""

import argparse
import json

from harness import LLM_NODE, measure_command, start_model_process, use_temporary_home, write_flow


def measure_batch(row_count: int) -> tuple[float, float]:
    """Return the seconds per row and the peak memory in MB."""
    texts = [f"row {index}" for index in range(row_count)]
    with use_temporary_home() as home, start_model_process() as url:
        nodes = {"echo": {**LLM_NODE, "prompt": "{{ inputs.text }}"}}
        flow = write_flow(home, url, nodes, inputs={"text": {}}, outputs={"reply": "{{ echo.text }}"})
        input_path = home / "rows.csv"
        output_path = home / "results.jsonl"
        input_path.write_text("text\n" + "".join(f"{text}\n" for text in texts))
        seconds, megabytes = measure_command("batch", flow, input_path, "-o", output_path, "--concurrency", 100)
        with output_path.open() as lines:
            assert [json.loads(line)["outputs"]["reply"] for line in lines] == texts
        disk_megabytes = sum(file.stat().st_size for file in home.rglob("*.db")) / 1e6
    print(
        f"{row_count:,} rows: {seconds:.0f} s, {1000 * seconds / row_count:.2f} ms per row, "
        f"{megabytes:.0f} MB, {disk_megabytes:.0f} MB on disk"
    )
    return seconds / row_count, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    row_count = parser.parse_args().rows
    small_seconds, small_megabytes = measure_batch(row_count // 10)
    large_seconds, large_megabytes = measure_batch(row_count)
    time_ratio = large_seconds / small_seconds
    memory_ratio = large_megabytes / small_megabytes
    print(f"Ten times the rows: {time_ratio:.2f}x the time per row, {memory_ratio:.2f}x the memory")


if __name__ == "__main__":
    main()
