import pytest

from cudnn_jax.ops.gnn._edges import walks


@pytest.fixture
def short_chunks(monkeypatch):
    """So that the hub of a small graph is shared out."""
    monkeypatch.setattr(walks, "_SHORTEST_CHUNK", 8)
