"""The index lists every public op, and their names follow the rules."""

import inspect
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import pytest

from cudnn_jax import ops
from cudnn_jax._probes import PROBES
from tests.support.machine import ROOT

INDEX = Path(__file__).with_name("api_index.txt").read_text().split()
NAME = re.compile(r"(?P<op>[a-z][a-z0-9_]*)_(forward|backward)(_jax|_standalone)?")
BANNED = re.compile(r"wrapper|fwd|bwd|sm\d+|hopper|blackwell|cudnn|triton|cute|cutlass|tma")


def public_functions(module):
    """Whatever can be imported from it, be it in `__all__` or not."""
    public = {name: x for name, x in vars(module).items() if not name.startswith("_")}
    assert {name for name, x in public.items() if not inspect.ismodule(x)} <= set(module.__all__)
    return [f"{module.__name__}.{name}" for name, x in public.items() if inspect.isfunction(x)]


def breaches(path):
    *family, name = path.removeprefix("cudnn_jax.ops.").split(".")
    words = name.split("_")
    rules = {
        "has no direction": not NAME.fullmatch(name),
        "has a banned word": any(map(BANNED.fullmatch, words)),
        "repeats its family": any(each in words for each in family),
        "is in a nested family": len(family) > 1,
    }
    return [rule for rule, is_broken in rules.items() if is_broken]


def test_index_lists_every_public_op():
    families = [m.name for m in pkgutil.iter_modules(ops.__path__) if not m.name.startswith("_")]
    modules = [ops, *(import_module(f"cudnn_jax.ops.{name}") for name in families)]
    assert sorted(path for module in modules for path in public_functions(module)) == INDEX


@pytest.mark.parametrize("path", INDEX)
def test_op_is_well_named_documented_and_probed(path):
    assert breaches(path) == []
    module, _, name = path.rpartition(".")
    wanted = ">>>" if name.endswith("_jax") else f"`{name.removesuffix('_standalone')}_jax` on"
    assert wanted in getattr(import_module(module), name).__doc__
    assert NAME.fullmatch(name)["op"] in PROBES


@pytest.mark.parametrize("path", [path for path in INDEX if path.endswith("_forward_jax")])
def test_support_table_shows_the_variants(path):
    lines, base = (ROOT / "README.md").read_text().splitlines(), path.removesuffix("_jax")
    (line,) = (line for line in lines if line.startswith(f"| `{path.rpartition('.')[2]}`"))
    has_others = {base, f"{base}_standalone"} <= set(INDEX)
    assert line.endswith("| All |" if has_others else "| `_jax` |")


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("sdpa_jax", "has no direction"),
        ("SdpaForward", "has no direction"),
        ("gemm_sm90_forward_jax", "has a banned word"),
        ("nsa.nsa_select_forward_jax", "repeats its family"),
        ("gnn.dense.sum_forward_jax", "is in a nested family"),
    ],
)
def test_rules_catch_bad_names(name, rule):
    assert breaches(f"cudnn_jax.ops.{name}") == [rule]
