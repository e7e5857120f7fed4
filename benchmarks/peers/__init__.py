"""Compares Perdure with its peers on the same workloads. Run `python -m benchmarks.peers --help`."""
