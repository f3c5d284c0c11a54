"""Times cudnn-jax and its peers on this GPU."""

import argparse
import json
import os
import re
import shutil
import time
from pathlib import Path
from typing import Any

import jax

from benchmarks import (
    attention,
    attention_options,
    dsa,
    experts,
    flex,
    gnn,
    harness,
    host_time,
    linear,
    loss,
    memory_bound,
    nsa,
    planning,
    products,
    report,
    serving,
    sparse,
    training,
)
from cudnn_jax._primitive import ffi
from cudnn_jax._runtime import native

_XLA_FLAGS = "--xla_gpu_autotune_level=3"  # XLA need not check its kernels, since we do.


def all_rows() -> list[harness.Row]:
    families = attention, attention_options, serving, products, memory_bound, sparse, flex
    others = experts, linear, dsa, nsa, gnn, loss
    return [row for family in (*families, *others) for row in family.rows()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for row names")
    parser.add_argument("--json", type=Path, help="write the results here; other rows in it stay")
    arguments = parser.parse_args()

    every_row = all_rows()
    rows = [row for row in every_row if re.search(arguments.filter, row.name)]
    is_planning, is_host = (re.search(arguments.filter, name) for name in ("planning", "host-time"))
    models = [name for name in training.ROWS if re.search(arguments.filter, name)]
    if not (rows or is_planning or is_host or models):
        names = [*(row.name for row in every_row), *training.ROWS, "planning", "host-time"]
        parser.error(f"no row matches; the rows are {', '.join(names)}")
    if not shutil.which("nvidia-smi"):
        parser.error("there is no NVIDIA driver")
    lowering = planning.measure() if is_planning else {}
    print(report.planning_table(lowering) if lowering else "", flush=True)
    os.environ["XLA_FLAGS"] = f"{_XLA_FLAGS} {os.environ.get('XLA_FLAGS', '')}"
    steps = training.measure(models)
    print(report.model_tables(steps) if steps else "", flush=True)
    if (device := ffi.planning_device()) is None:
        parser.error("JAX sees no NVIDIA GPU")

    results: dict[str, Any] = {"platform": native.platform(device), "jax": jax.__version__}
    stored = {}
    if arguments.json and arguments.json.exists():
        stored = json.loads(arguments.json.read_text())
        if any(stored[name] != value for name, value in results.items()):
            parser.error(f"{arguments.json} is from {stored['platform']}, JAX {stored['jax']}")
    results |= {"limits": harness.measure_limits(), "planning": lowering or stored.get("planning")}
    results["models"] = stored.get("models", {}) | steps
    results["host_time"] = host_time.measure() if is_host else stored.get("host_time")
    print(report.host_table(results["host_time"]) if is_host else "", flush=True)
    results["records"] = stored.get("records", [])
    records = {
        row.name: [r for r in results["records"] if r["row"] == row.name] for row in every_row
    }
    best_flops = max(each["limits"]["flops"] for each in (results, stored or results))

    def save() -> None:
        harness.require_full_speed(best_flops)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")

    save()
    harness.compile_ahead(rows)
    for row in rows:
        start = time.perf_counter()
        records[row.name] = harness.measure(row, results["limits"])
        print(f"{row.name}: measured in {time.perf_counter() - start:.0f} s", flush=True)
        results["records"] = [record for each in records.values() for record in each]
        save()
    print(report.tables([record for row in rows for record in records[row.name]]))


if __name__ == "__main__":
    main()
