"""How the edges and the columns of a walk are dealt out to warps."""

import dataclasses

from cudnn_jax._runtime import kernels

# Of a warp's tile: its elements, its channels, its edges, and those of one node.
_TILE, WIDEST_TILE, _MOST_EDGES, _LONGEST_TILE = 512, 256, 128, 16
_SHORTEST_CHUNK, _LONGEST_CHUNK, _CHUNKS = 64, 1024, 8192
# The part of an H100's L2 cache that every processor can use, and one of its lines.
_CACHE_BYTES, _LINE_BYTES = 24 * 2**20, 128
_TILES_OF_A_PROGRAM, _FEWEST_PROGRAMS, _MOST_PROGRAMS = 8, 32 * kernels.PROCESSORS, 2**15
_FEWEST_NODES, _EVICTION = 1, "evict_first"


@dataclasses.dataclass(frozen=True)
class Tiling:
    nodes: int
    edges: int
    heads: int
    width: int
    table_rows: int
    """Of the array whose rows the edges gather."""
    itemsize: int

    @property
    def eviction(self) -> str:
        return _EVICTION

    @property
    def narrowest(self) -> int:
        """The fewest columns that a tile should have."""
        return _LINE_BYTES // self.itemsize

    @property
    def state_words(self) -> int:
        return 1

    @property
    def tile_columns(self) -> int:
        """All edges visit one part of the rows before the next, so that it may stay in cache."""
        cached = kernels.power_of_two(_CACHE_BYTES // (self.table_rows * self.itemsize) + 1) // 2
        return min(cached, WIDEST_TILE) if cached >= self.narrowest else WIDEST_TILE

    @property
    def tile_width(self) -> int:
        return min(kernels.power_of_two(self.width), self.tile_columns)

    @property
    def tile_heads(self) -> int:
        return min(kernels.power_of_two(self.heads), self.tile_columns // self.tile_width)

    @property
    def tile_pairs(self) -> int:
        """Its nodes times its edges."""
        return min(_TILE // (self.tile_heads * self.tile_width * self.state_words), _MOST_EDGES)

    @property
    def tile_edges(self) -> int:
        degree = kernels.power_of_two(kernels.blocks(self.edges, self.nodes))
        nodes = _FEWEST_NODES if self.tile_columns < WIDEST_TILE else 1
        return min(max(degree, 8), max(self.tile_pairs // nodes, 1), _LONGEST_TILE)

    @property
    def tile_nodes(self) -> int:
        return self.tile_pairs // self.tile_edges

    @property
    def strips(self) -> int:
        return kernels.blocks(self.width, self.tile_width)

    @property
    def parts(self) -> int:
        """Of a row."""
        return self.strips * kernels.blocks(self.heads, self.tile_heads)

    @property
    def chunk(self) -> int:
        """A node with more edges is shared out among programs."""
        even = kernels.power_of_two(kernels.blocks(self.edges, _CHUNKS))
        return min(max(even, _SHORTEST_CHUNK), _LONGEST_CHUNK)

    @property
    def chunks(self) -> int:
        return kernels.blocks(self.edges, self.chunk) if self.edges > self.chunk else 0

    @property
    def chunk_tiles(self) -> int:
        return kernels.blocks(self.chunks, self.tile_nodes)

    @property
    def tiles(self) -> int:
        return self.chunk_tiles + kernels.blocks(self.nodes, self.tile_nodes)

    @property
    def programs(self) -> int:
        """For each part."""
        even = min(max(self.tiles // _TILES_OF_A_PROGRAM, _FEWEST_PROGRAMS), _MOST_PROGRAMS)
        return min(even, self.tiles)

    @property
    def run(self) -> int:
        """The chunks in which a program of a merge looks for long nodes."""
        return 8

    @property
    def runs(self) -> int:
        return kernels.blocks(self.chunks, self.run)
