"""The norms on cuDNN, which takes a weight and a bias per channel. XLA does the rest."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request, primal
from cudnn_jax._primitive.precision import wide
from cudnn_jax._runtime.step import FLOATS, Attribute, Node, Step, Tensor, Unsupported
from cudnn_jax.ops._norms import definition
from cudnn_jax.ops._norms.definition import Options
from cudnn_jax.ops._norms.tiling import Tiling

_PORTS = {"out": "y", "d_out": "dy", "d_x": "dx", "d_weight": "dweight", "d_bias": "dbias"}


def forward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    results = definition.summed(arrays)
    norm = _Norm.of(arrays | results, options, request)
    x = norm.tiling.pack(definition.normalized_input(arrays | results))
    reads = {"x": x, **norm.parameters(arrays)}
    statistic = jax.ShapeDtypeStruct(norm.statistics_shape, jnp.float32)
    writes = {"out": x} | dict.fromkeys(norm.statistics, statistic)
    written = norm.launch("norm", reads, writes, request, epsilon=options.epsilon)

    y = norm.tiling.unpack(written.pop("out"), norm.tiling.shape)
    if not norm.is_fused:
        y = definition.finish(wide(y), arrays, options)
    kept = [1 if axis in options.axes else size for axis, size in enumerate(y.shape)]
    results |= {name: each.reshape(kept) for name, each in written.items()}
    return results | {"out": y.astype(options.out_dtype)}


def backward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    norm, x = _Norm.of(arrays, options, request), definition.normalized_input(arrays)
    d_y, gradients = arrays["d_out"], {}
    if not norm.is_fused:
        others = {n: arrays[n] for n in ("weight", "bias", "gate", "skip") if n in arrays}
        y, pull_back = jax.vjp(
            lambda y, others: definition.finish(y, others, options),
            definition.standardized(arrays),
            others,
        )
        d_y, gradients = pull_back(d_y.astype(y.dtype))

    parameters = norm.parameters(arrays)
    reads = {"x": norm.tiling.pack(x), "d_out": norm.tiling.pack(d_y.astype(x.dtype))}
    reads |= {name: arrays[name].reshape(norm.statistics_shape) for name in norm.statistics}
    reads["weight"] = parameters["weight"]
    writes = {f"d_{name}": like for name, like in {"x": reads["x"], **parameters}.items()}
    written = norm.launch("norm_backward", reads, writes, request)

    d_x = norm.tiling.unpack(written.pop("d_x"), x.shape)
    gradients |= dict.fromkeys(("x", "pre_add"), d_x + arrays.get("d_sum", 0))
    one_row = dataclasses.replace(norm.tiling, shape=norm.parameter_shape)
    for name in sorted(parameters.keys() & arrays.keys()) if norm.is_fused else ():
        gradients[name] = one_row.unpack(written[f"d_{name}"], arrays[name].shape)
    return {n: gradients[primal(n)].astype(arrays[primal(n)].dtype) for n in request.wanted}


@dataclasses.dataclass(frozen=True)
class _Norm:
    mode: str
    tiling: Tiling
    options: Options
    is_fused: bool
    """Whether cuDNN does all of it."""

    @classmethod
    def of(cls, arrays: Arrays, options: Options, request: Request) -> "_Norm":
        x, mode = definition.normalized_input(arrays), request.op.name.removesuffix("_norm")
        if x.dtype.name not in FLOATS or x.size >= 2**31:
            raise Unsupported(f"it takes fewer than 2**31 elements of {', '.join(FLOATS)}")
        is_per_row = mode in ("layer", "rms")
        tiling = (Tiling.of_rows if is_per_row else Tiling.of_columns)(x.shape, options.axes)
        parameters = [arrays[name] for name in ("weight", "bias") if name in arrays]
        is_fused = (
            arrays.keys().isdisjoint({"gate", "skip"} | ({"bias"} if mode == "rms" else set()))
            and (options.activation, options.out_dtype) == ("identity", x.dtype.name)
            and all(tiling.span(each.shape) == "shared" for each in parameters)
        )
        if not is_fused and request.settings.implementation is None:
            raise Unsupported("it fuses only a weight and a bias for each channel")
        if not is_per_row:
            mode = "batch" if tiling.sizes[0] == 1 else "instance"
        return cls(mode, tiling, options, is_fused)

    @property
    def is_per_row(self) -> bool:
        return self.mode in ("layer", "rms")

    @property
    def statistics(self) -> tuple[str, ...]:
        return ("inverse",) if self.mode == "rms" else ("mean", "inverse")

    @property
    def statistics_shape(self) -> tuple[int, int, int]:
        groups, rows, columns = self.tiling.sizes
        return (groups, rows, 1) if self.is_per_row else (groups, 1, columns)

    @property
    def parameter_shape(self) -> tuple[int, ...]:
        sizes = enumerate(self.tiling.shape)
        return tuple(size if axis in self.tiling.column_axes else 1 for axis, size in sizes)

    def parameters(self, arrays: Arrays) -> Arrays:
        """In float32. cuDNN needs a weight, and except in an RMS norm a bias."""
        given = arrays if self.is_fused else {}
        ones = jnp.ones(self.parameter_shape, jnp.float32)
        weight = ones
        if "weight" in given:
            weight = given["weight"].astype(jnp.float32) + self.options.weight_offset
        bias = given.get("bias", 0 * ones).astype(jnp.float32)
        both = {"weight": weight} | ({} if self.mode == "rms" else {"bias": bias})
        return {name: self.tiling.pack(x) for name, x in both.items()}

    def launch(
        self,
        kind: str,
        reads: Arrays,
        writes: Mapping[str, Any],
        request: Request,
        **attributes: Attribute,
    ) -> Arrays:
        def tensor(name: str, x: Any) -> Tensor:
            *outer, columns = x.shape
            outer = [math.prod(outer), 1] if self.is_per_row else outer
            return Tensor.view(name, x.dtype.name, (*outer, 1, columns), (0, 3, 1, 2))

        operands, results = (tuple(map(tensor, each, each.values())) for each in (reads, writes))
        inputs, outputs = ({_PORTS.get(n, n): n for n in each} for each in (reads, writes))
        node = Node(kind, inputs, outputs, {"mode": self.mode, **attributes})
        buffers = {t.name: reads[t.name].reshape(t.shape) for t in operands}
        written = request.launch(Step(operands, results, (node,)), buffers)
        return {name: written[name].reshape(like.shape) for name, like in writes.items()}
