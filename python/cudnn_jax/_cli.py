"""The `cudnn-jax` command."""

import argparse
import os
from collections.abc import Sequence

from cudnn_jax import __version__, _doctor


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cudnn-jax", description="NVIDIA cuDNN for JAX.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    doctor = commands.add_parser(
        "doctor", help="show versions and libraries, and check each op on this machine"
    )
    doctor.add_argument("--require-gpu", action="store_true", help="fail if JAX sees no NVIDIA GPU")
    options = parser.parse_args(arguments)
    # The checks are small, and a training job may be using the GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return 0 if _doctor.examine(require_gpu=options.require_gpu) else 1
