"""cuDNN's attention graphs, as pure functions of sizes and options."""

from dataclasses import dataclass

from cudnn_jax._runtime.step import Node, Step, Tensor

_HEADS_FIRST = (0, 2, 1, 3)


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

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.query_shape[:3], self.value_shape[3])

    def activation(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return Tensor.view(name, self.dtype, shape, _HEADS_FIRST)

    def stats(self) -> Tensor:
        """The log-sum-exp, in the only layout that the backward graph reads."""
        batch, length, heads, _ = self.query_shape
        return Tensor.view("stats", "float32", (batch, heads, length, 1))


def forward(problem: Problem, *, with_stats: bool) -> Step:
    results = [problem.activation("o", problem.out_shape)]
    if with_stats:
        results.append(problem.stats())
    return _step("sdpa", problem, [], results)


def backward(problem: Problem, *, with_bias_gradient: bool, reproducible: bool) -> Step:
    operands = [
        problem.activation("o", problem.out_shape),
        problem.activation("do", problem.out_shape),
        problem.stats(),
    ]
    results = [
        problem.activation("dq", problem.query_shape),
        problem.activation("dk", problem.key_shape),
        problem.activation("dv", problem.value_shape),
    ]
    if with_bias_gradient and problem.bias_shape:
        results.append(Tensor.view("dbias", problem.dtype, problem.bias_shape))
    return _step("sdpa_backward", problem, operands, results, deterministic=reproducible)


def _step(
    kind: str, problem: Problem, saved: list[Tensor], results: list[Tensor], **flags: bool
) -> Step:
    operands = [
        problem.activation("q", problem.query_shape),
        problem.activation("k", problem.key_shape),
        problem.activation("v", problem.value_shape),
        *saved,
    ]
    if problem.bias_shape:
        bias = Tensor.view("bias", problem.bias_dtype, problem.bias_shape)
        # Left to broadcast a bias over queries itself, the backward pass is silently wrong.
        operands.append(bias.repeated(2, problem.query_shape[1]))

    per_sequence = (problem.query_shape[0], 1, 1, 1)
    lengths = [Tensor.view(name, "int32", per_sequence) for name in ("seq_len_q", "seq_len_kv")]
    constants = tuple(zip(lengths, problem.fixed_lengths or (), strict=False))
    if problem.has_length_operands:
        operands += lengths

    attributes: dict[str, bool | int | float] = {"scale": float(problem.scale), **flags}
    if problem.keys_before is not None:
        attributes["left_bound"] = problem.keys_before + 1  # cuDNN counts the diagonal too.
    if problem.keys_after is not None:
        attributes["right_bound"] = problem.keys_after

    inputs = [tensor.name for tensor in operands] + [tensor.name for tensor, _ in constants]
    node = Node(kind, {n: n for n in inputs}, {t.name: t.name for t in results}, attributes)
    # Tiles that a mask hides are skipped, so nothing writes their part of the bias gradient.
    return Step(tuple(operands), tuple(results), (node,), constants, zeroed=frozenset({"dbias"}))
