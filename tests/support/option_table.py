"""Which options cuDNN combines on an H100. `python -m tests.support.option_table` updates the page.

Each cell lowers a call and its gradient, and the real cuDNN is asked about every step.
"""

import re
import warnings
from unittest import mock

import jax
import jax.numpy as jnp

import cudnn_jax
from cudnn_jax._primitive import emulation
from cudnn_jax._runtime import native
from cudnn_jax._runtime.step import Unsupported
from tests.support import machine
from tests.support.attention import Case, cotangents_for, ours

PAGE = machine.ROOT / "docs/attention.md"
OPTIONS = {
    "causal": {"is_causal": True},
    "bottom-right": {"is_causal": True, "bottom_right": True, "keys": 256},
    "window": {"window": (32, 8)},
    "lengths": {"key_lengths": (100, 9)},
    "segments": {"segments": (((0, 128),),) * 2, "max_segments": 4},
    "mask": {"mask": "bs"},
    "bias": {"bias": "nts", "bias_dtype": "float32"},
    "dropout": {"dropout": 0.1},
    "softcap": {"softcap": 30.0},
    "ALiBi": {"alibi": "n"},
    "sinks": {"sinks": "n"},
    "score_mod": {"score_mod": "decay"},
    "heads 192, 128": {"head_dim": 192, "value_dim": 128},
    "max logit": {"max_logit": True},
    "reproducible": {"reproducible": True},
    "FP8": {"dtype": "float8_e4m3fn"},
    "float32": {"dtype": "float32"},
}


def _ask_cudnn(step, _):
    if step.kernel:  # So that a pass which cuDNN refuses runs on XLA.
        raise Unsupported("it is not cuDNN's")
    native.check_support(step, machine.H100)
    return {tensor.name: jnp.zeros(tensor.shape, tensor.dtype) for tensor in step.results}


def _cell(first, second):
    if first != second and "dtype" in first.keys() & second.keys():
        return ""
    case = Case(**first | second)

    def run(inputs):
        return ours(inputs, case.options(), cotangents_for(inputs), False, None)

    with cudnn_jax.config(reproducible=case.reproducible):
        forward, backward = cudnn_jax.explain(run, jax.eval_shape(case.inputs))
    if forward.implementation == "xla":
        return "x"
    steps = forward.steps + backward.steps
    marks = "✓" if backward.implementation == "cudnn" else "F"
    if case.segments and not all(step.operands[0].ragged for step in steps):
        marks += "m"
    if forward.steps[0].operands[0].dtype != case.dtype:
        marks += "w"
    return marks


def table():
    names = list(OPTIONS)
    lines = [["", *map(str, range(1, len(names) + 1))], ["---"] + [":-:"] * len(names)]
    asking = mock.patch.object(emulation, "launch", _ask_cudnn)
    with cudnn_jax.testing.emulate(), asking, warnings.catch_warnings(action="ignore"):
        for count, name in enumerate(names, 1):
            cells = [_cell(OPTIONS[name], OPTIONS[other]) for other in names[:count]]
            lines.append([f"{count}. {name}", *cells, *[""] * (len(names) - count)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def updated_page():
    return re.sub(r"(?<=option_table`\. -->\n\n)(\|.*\n)+", table() + "\n", PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(updated_page())
