"""Times cudnn-jax and its peers on this GPU."""

import argparse
import json
import re
import time
from pathlib import Path
from typing import Any

import jax

from benchmarks import attention, attention_options, harness, report, serving
from cudnn_jax._primitive import ffi
from cudnn_jax._runtime import native


def all_rows() -> list[harness.Row]:
    return [*attention.rows(), *attention_options.rows(), *serving.rows()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for row names")
    parser.add_argument("--json", type=Path, help="write the results here")
    arguments = parser.parse_args()

    every_row = all_rows()
    rows = [row for row in every_row if re.search(arguments.filter, row.name)]
    if not rows:
        parser.error(f"no row matches; the rows are {', '.join(row.name for row in every_row)}")
    if (device := ffi.planning_device()) is None:
        parser.error("JAX sees no NVIDIA GPU")

    results: dict[str, Any] = {"platform": native.platform(device), "jax": jax.__version__}
    results |= {"limits": harness.measure_limits(), "records": []}
    for row in rows:
        start = time.perf_counter()
        results["records"] += harness.measure(row, results["limits"])
        print(f"{row.name}: measured in {time.perf_counter() - start:.0f} s", flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    print(report.tables(results["records"]))


if __name__ == "__main__":
    main()
