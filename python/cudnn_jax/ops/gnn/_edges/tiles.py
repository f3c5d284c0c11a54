"""How the edges and the columns of a walk are dealt out to warps."""

import dataclasses

from cudnn_jax._runtime import kernels

# Of a warp's tile: its elements, its channels, its edges, and those of one node.
_TILE, WIDEST_TILE, _MOST_EDGES, _LONGEST_TILE = 512, 256, 128, 16
_SHORTEST_CHUNK, _LONGEST_CHUNK, _CHUNKS = 64, 1024, 8192
_TILES_OF_A_PROGRAM, _FEWEST_PROGRAMS, _MOST_PROGRAMS = 8, 32 * kernels.PROCESSORS, 2**15


@dataclasses.dataclass(frozen=True)
class Tiling:
    nodes: int
    edges: int
    heads: int
    width: int
    table_rows: int
    """Of the array whose rows the edges gather."""

    @property
    def state_words(self) -> int:
        return 1

    @property
    def tile_elements(self) -> int:
        return _TILE // self.state_words

    @property
    def most_edges(self) -> int:
        """Of one node in a tile."""
        return min(self.tile_pairs, _LONGEST_TILE)

    @property
    def tile_width(self) -> int:
        return min(kernels.power_of_two(self.width), WIDEST_TILE)

    @property
    def tile_heads(self) -> int:
        return min(kernels.power_of_two(self.heads), WIDEST_TILE // self.tile_width)

    @property
    def tile_pairs(self) -> int:
        """Its nodes times its edges."""
        return min(self.tile_elements // (self.tile_heads * self.tile_width), _MOST_EDGES)

    @property
    def tile_edges(self) -> int:
        degree = kernels.power_of_two(kernels.blocks(self.edges, self.nodes))
        return min(max(degree, 8), self.most_edges)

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
