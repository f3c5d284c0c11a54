import pytest

from cudnn_jax.ops.gnn._edges import tiles


@pytest.fixture
def short_chunks(monkeypatch):
    """So that the hub of a small graph is shared out."""
    monkeypatch.setattr(tiles, "_SHORTEST_CHUNK", 8)
