"""Run with `python -m benchmarks [filter] --json FILE`."""
