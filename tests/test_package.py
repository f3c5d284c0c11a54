"""The package as a whole: its layers, its import, and the examples in its documentation."""

import ast
import doctest
import importlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import cudnn_jax
from tests.support import machine

PACKAGE = Path(cudnn_jax.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in sorted(PACKAGE.rglob("*.py"))}
LAYERS = ["_runtime", "_primitive", "graph", "ops", "_accelerate", "flax"]


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape this check"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_one_way():
    for path, source in SOURCES.items():
        if (layer := path.parts[0]) in LAYERS:
            allowed = {"_version", *LAYERS[: LAYERS.index(layer) + 1]}
            assert {name[1] for name in imports(source) if name[0] == "cudnn_jax"} <= allowed, path


def test_steps_are_built_without_jax():
    for path, source in SOURCES.items():
        if path.parts[0] == "_runtime" or path.name == "steps.py":
            for name in imports(source):
                assert not name[0].startswith("jax"), path
                assert name[0] != "cudnn_jax" or name[1] == "_runtime", path


@machine.needs_extension
def test_import_starts_no_back_end_and_opens_no_cuda_library():
    process = machine.run_python("""
        import sys
        from jax._src import xla_bridge

        def mapped_files():
            return {line.split()[-1] for line in open("/proc/self/maps")}

        opened_by_jax = mapped_files()  # With its CUDA plugin, that includes the CUDA runtime.
        import cudnn_jax

        assert not xla_bridge.backends_are_initialized()
        assert "flax" not in sys.modules
        print(mapped_files() - opened_by_jax)
    """)
    assert "_extension" in process.stdout
    assert not re.search(r"libcud(a|art|nn)\.so", process.stdout)


def test_without_the_extension_the_definitions_run():
    machine.run_python(
        """
        import sys
        sys.modules["cudnn_jax._runtime._extension"] = None
        import jax.numpy as jnp, cudnn_jax

        q = jnp.ones((1, 4, 2, 8))
        assert (cudnn_jax.ops.sdpa_forward_jax(q, q, q) == q).all()
        assert not cudnn_jax._runtime.native.AVAILABLE and cudnn_jax.cache_info().built == 0
        """,
        JAX_PLATFORMS="cpu",
    )


@pytest.mark.parametrize("path", [path for path in SOURCES if ">>>" in SOURCES[path]], ids=str)
def test_docstring_examples(path):
    module = importlib.import_module(".".join(["cudnn_jax", *path.with_suffix("").parts]))
    names = {"jax": jax, "jnp": jnp, "cudnn_jax": cudnn_jax, "ops": cudnn_jax.ops}
    results = doctest.testmod(module, extraglobs=names)
    assert results.attempted and not results.failed


PAGES = [machine.ROOT / "README.md", *sorted(machine.ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_manual_examples(page, tmp_path):
    """The blocks of a page run in order, as one program."""
    program = tmp_path / "page.py"
    program.write_text("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    machine.run_python(f"import runpy; runpy.run_path('{program}', run_name='__main__')")


def test_the_manuals_graph_file_opens():
    (text,) = re.findall(r"```json\n(.*?)```", (machine.ROOT / "docs/graphs.md").read_text(), re.S)
    rectify = cudnn_jax.graph.Graph.from_json(text).function()
    assert (rectify(-jnp.ones((2, 16), jnp.bfloat16))["y"] == 0).all()


def test_no_code_block_escapes_the_tests():
    """`test_pytorch.py` runs those marked "py", and `.ci/` the commands of the README."""
    others = {"variants.md": {"py"}, "README.md": {"sh"}, "graphs.md": {"json"}}
    for page in PAGES:
        languages = re.findall(r"^```(\w*)", page.read_text(), re.MULTILINE)[::2]
        assert set(languages) <= {"python", *others.get(page.name, ())}, page
