import pytest

from cudnn_jax.ops.gnn._edges import tiles


@pytest.fixture
def short_chunks(monkeypatch):
    """So that the hub of a small graph is shared out."""
    monkeypatch.setattr(tiles, "_SHORTEST_CHUNK", 8)


@pytest.fixture
def narrow_tiles(monkeypatch):
    """So that small rows are walked in parts, by two programs that each take several tiles."""

    def to(columns):
        for name, value in {
            "WIDEST_TILE": columns,
            "_FEWEST_PROGRAMS": 2,
            "_MOST_EDGES": 32,
        }.items():
            monkeypatch.setattr(tiles, name, value)

    return to
