"""cuDNN's attention graphs, as pure functions of sizes and options."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cudnn_jax._runtime.step import Attribute, Body, Node, Step, Tensor

_HEADS_FIRST = (0, 2, 1, 3)
_OFFSETS = {"dq": "q", "dk": "k", "dv": "v", "do": "o", "max": "stats", "sum_exp": "stats"}

FP8_FORWARD_FACTORS = ("descale_q", "descale_k", "descale_v", "descale_s", "scale_s", "scale_o")
FP8_BACKWARD_FACTORS = (
    *FP8_FORWARD_FACTORS[:-1],
    *("descale_o", "descale_do", "descale_dp", "scale_dp", "scale_dq", "scale_dk", "scale_dv"),
)


@dataclass(frozen=True)
class Ragged:
    """The batch is `slots` sequences that lie anywhere among the tokens of the arrays."""

    slots: int
    max_queries: int


@dataclass(frozen=True)
class Paged:
    """Keys and values are `[pages, page_size, heads, head_dim]`, found through a table."""

    pages_per_sequence: int
    is_interleaved: bool = False
    """Both are in one array, `[pages, page_size, heads, 2, head_dim]`."""


@dataclass(frozen=True)
class Modifier:
    """A function of the logits, with its derivative. It takes the place of cuDNN's own masks."""

    bodies: tuple[Body, ...]
    operands: tuple[Tensor, ...] = ()


@dataclass(frozen=True)
class Problem:
    """One launch, in sizes that cuDNN accepts. Arrays are `[batch, length, heads, head_dim]`."""

    dtype: str
    query_shape: tuple[int, ...]
    key_shape: tuple[int, ...]
    value_shape: tuple[int, ...]
    scale: float
    keys_before: int | None = None
    keys_after: int | None = None
    bias_shape: tuple[int, ...] | None = None
    bias_dtype: str = "float32"
    has_length_operands: bool = False
    fixed_lengths: tuple[int, int] | None = None
    """The real queries and keys of every sequence, where those are known while tracing."""
    bottom_right: bool = False
    dropout_rate: float = 0.0
    ragged: Ragged | None = None
    paged: Paged | None = None
    modifier: Modifier | None = None

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.query_shape[:3], self.value_shape[3])

    @property
    def sequences(self) -> int:
        return self.ragged.slots if self.ragged else self.query_shape[0]

    @property
    def is_fp8(self) -> bool:
        return self.dtype.startswith("float8")

    def per_query(self, name: str, shape: tuple[int, ...], dtype: str | None = None) -> Tensor:
        tensor = Tensor.view(name, dtype or self.dtype, shape, _HEADS_FIRST)
        return self._packed(tensor, self.ragged.max_queries) if self.ragged else tensor

    def per_key(self, name: str, shape: tuple[int, ...], dtype: str | None = None) -> Tensor:
        if self.paged and self.paged.is_interleaved:
            pool = Tensor.view(name, self.dtype, (*shape[:3], 2, shape[3]), (0, 2, 1, 4))
            return replace(pool, start=shape[3] if name == "v" else 0)
        tensor = Tensor.view(name, dtype or self.dtype, shape, _HEADS_FIRST)
        return self._packed(tensor, shape[1]) if self.ragged and not self.paged else tensor

    def statistic(self, name: str) -> Tensor:
        """A number for each query and head. Unless ragged, cuDNN wants the heads first."""
        batch, length, heads, _ = self.query_shape
        if self.ragged:
            return self.per_query(name, (batch, length, heads, 1), "float32")
        return Tensor.view(name, "float32", (batch, heads, length, 1))

    def _packed(self, tensor: Tensor, longest: int) -> Tensor:
        _, heads, _, width = tensor.dims
        return replace(
            tensor,
            dims=(self.sequences, heads, longest, width),
            strides=(longest * heads * width, *tensor.strides[1:]),
            ragged=f"{_OFFSETS.get(tensor.name, tensor.name)}_offsets",
        )


def forward(
    problem: Problem, *, with_stats: bool, with_max: bool = False, with_amax: bool = False
) -> Step:
    """With the largest logits, cuDNN gives the sum of exponentials in place of the statistics."""
    statistics = ("max", "sum_exp") if with_max else ("stats",) if with_stats else ()
    results = [problem.per_query("o", problem.out_shape), *map(problem.statistic, statistics)]
    if not problem.is_fp8:
        return _step("sdpa", problem, [], results)
    results += _scalars(["amax_o"] if with_amax else [])
    return _step("sdpa_fp8", problem, _scalars(FP8_FORWARD_FACTORS), results)


def backward(
    problem: Problem,
    *,
    with_bias_gradient: bool,
    reproducible: bool,
    gradient_dtype: str | None = None,
) -> Step:
    operands = [
        problem.per_query("o", problem.out_shape),
        problem.per_query("do", problem.out_shape, gradient_dtype),
        problem.statistic("stats"),
    ]
    results = [
        problem.per_query("dq", problem.query_shape, gradient_dtype),
        problem.per_key("dk", problem.key_shape, gradient_dtype),
        problem.per_key("dv", problem.value_shape, gradient_dtype),
    ]
    attributes: dict[str, Attribute] = {"deterministic": reproducible}
    if with_bias_gradient and problem.bias_shape:
        results.append(Tensor.view("dbias", problem.dtype, problem.bias_shape))
    if problem.ragged:  # Otherwise the workspace is sized as if every slot were full.
        attributes["total_queries"] = math.prod(problem.query_shape[:2])
        attributes["total_keys"] = math.prod(problem.key_shape[:2])
    if not problem.is_fp8:
        return _step("sdpa_backward", problem, operands, results, **attributes)
    operands += _scalars(FP8_BACKWARD_FACTORS)
    results += _scalars(("amax_dp", "amax_dq", "amax_dk", "amax_dv"))
    return _step("sdpa_fp8_backward", problem, operands, results, **attributes)


def backward_graphs(
    problem: Problem, *, with_bias_gradient: bool, reproducible: bool
) -> list[Step]:
    """The steps that give all gradients. A later one's results replace an earlier one's."""
    graphs = [(problem, with_bias_gradient)]
    if with_bias_gradient and problem.modifier and len(problem.modifier.bodies) > 1:
        # No graph has both a modifier's derivative and the bias gradient, which does not need it.
        underived = replace(problem.modifier, bodies=problem.modifier.bodies[:1])
        graphs = [(replace(problem, modifier=underived), True), (problem, False)]
    return [
        backward(each, with_bias_gradient=with_bias, reproducible=reproducible)
        for each, with_bias in graphs
    ]


def _scalars(names: Sequence[str], dtype: str = "float32") -> list[Tensor]:
    return [Tensor.view(name, dtype, (1, 1, 1, 1)) for name in names]


def _step(
    kind: str, problem: Problem, saved: list[Tensor], results: list[Tensor], **attributes: Attribute
) -> Step:
    operands = [
        problem.per_query("q", problem.query_shape),
        problem.per_key("k", problem.key_shape),
        problem.per_key("v", problem.value_shape),
        *saved,
    ]
    attributes["scale"] = float(problem.scale)
    if problem.bias_shape:
        bias = Tensor.view("bias", problem.bias_dtype, problem.bias_shape)
        # Left to broadcast a bias over queries itself, the backward pass is silently wrong.
        operands.append(bias.repeated(2, problem.query_shape[1]))
    if problem.dropout_rate:
        operands += _scalars(("seed", "offset"), "int64")
        attributes["dropout"] = problem.dropout_rate
    if problem.paged:
        table = (problem.sequences, 1, problem.paged.pages_per_sequence, 1)
        operands += [
            Tensor.view(name, "int32", table) for name in ("page_table", "value_page_table")
        ]
        attributes["max_keys"] = problem.paged.pages_per_sequence * problem.key_shape[1]
    if not problem.modifier:
        attributes |= _band(problem)

    per_sequence = (problem.sequences, 1, 1, 1)
    lengths = [Tensor.view(name, "int32", per_sequence) for name in ("seq_len_q", "seq_len_kv")]
    constants = tuple(zip(lengths, problem.fixed_lengths or (), strict=False))
    if problem.has_length_operands:
        operands += lengths

    inputs = [tensor.name for tensor in operands] + [tensor.name for tensor, _ in constants]
    modifier = problem.modifier or Modifier(())
    outputs = {tensor.name: tensor.name for tensor in results}
    node = Node(kind, {name: name for name in inputs}, outputs, attributes, modifier.bodies)

    offsets = dict.fromkeys(tensor.ragged for tensor in operands + results if tensor.ragged)
    operands += [Tensor.view(name, "int64", (problem.sequences + 1, 1, 1, 1)) for name in offsets]
    operands += modifier.operands
    # Nothing writes the padding between ragged sequences, or a hidden tile's bias gradient.
    zeroed = {"dbias", *(["o", "dq", "dk", "dv"] if problem.ragged and not problem.paged else [])}
    return Step(tuple(operands), tuple(results), (node,), constants, frozenset(zeroed))


def _band(problem: Problem) -> dict[str, Attribute]:
    band: dict[str, Attribute] = {}
    if problem.keys_before is not None:
        band["left_bound"] = problem.keys_before + 1  # cuDNN counts the diagonal too.
    if problem.keys_after is not None:
        band["right_bound"] = problem.keys_after
    return band | {"bottom_right": True} if band and problem.bottom_right else band
