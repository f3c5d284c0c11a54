"""From a call to its launches: what cuDNN refuses, which kernel runs, and on which layout."""

import contextlib
import functools

import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax._primitive.precision import allows_tensor_cores
from cudnn_jax._runtime.step import FLOATS, FP8, Unsupported
from cudnn_jax.ops._sdpa import dropout, fp8, positions, scores, sinks
from cudnn_jax.ops._sdpa.cudnn import fp8_kernels, launches, layouts, parts, sequences
from cudnn_jax.ops._sdpa.options import Options

_MAX_BACKWARD_HEAD_DIM = 256
_MAX_FLOAT32_HEAD_DIM = 128  # cuDNN 9.19 accepts wider ones, and gets them wrong.
_GRADIENTS = ("d_query", "d_key", "d_value")


def forward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    check(arrays["query"].dtype, options)
    _check_positions(arrays)
    if arrays["query"].dtype == jnp.float32:
        _check_head_size(arrays, _MAX_FLOAT32_HEAD_DIM, "float32 kernel")
    arrays, options = _with_fixed_alignment(arrays, options)
    if fp8.is_fp8(arrays["query"]):
        with contextlib.suppress(Unsupported):
            return fp8_kernels.forward(arrays, options, request)
    wanted = {"out", *request.wanted, *(["lse"] if "sinks" in arrays else [])} - {"amax"}
    attend = functools.partial(_attend, options=options, request=request.wanting(*sorted(wanted)))
    with_sinks = functools.partial(sinks.forward, attend, options=options)
    return fp8.forward(with_sinks, arrays, jnp.bfloat16)


def backward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    check(arrays["query"].dtype, options)
    _check_positions(arrays)
    _check_backward(arrays, options, request)
    arrays, options = _with_fixed_alignment(arrays, options)
    if fp8.is_fp8(arrays["query"]):
        with contextlib.suppress(Unsupported):
            return fp8_kernels.backward(arrays, options, request)
    wanted = (*_GRADIENTS, *{"d_bias"}.intersection(request.wanted))
    attend = functools.partial(_attend, options=options, request=request.wanting(*wanted))
    with_sinks = functools.partial(sinks.backward, attend, options=options)
    return fp8.backward(with_sinks, arrays, jnp.bfloat16)


def check(dtype: jnp.dtype, options: Options) -> None:
    name = "bfloat16" if dtype.name in FP8 else dtype.name
    if name not in FLOATS:
        raise Unsupported(f"it has no {name} kernel; use bfloat16 or float16")
    if not allows_tensor_cores(options.precision, name):
        raise Unsupported(
            f"its {name} kernel uses tensor cores, which precision={options.precision} forbids"
        )
    if options.scale <= 0:
        raise Unsupported("scale must be positive; multiply the query by it instead")
    if min(options.keys_before or 0, options.keys_after or 0) < 0:
        raise Unsupported("local_window_size must not be negative; pass a mask instead")


def _check_positions(arrays: Arrays) -> None:
    if arrays.keys() & {"query_positions", "key_positions"}:
        raise Unsupported("it takes neither query_positions nor key_positions")


def _check_head_size(arrays: Arrays, limit: int, kernel: str) -> None:
    if (size := max(arrays["key"].shape[3], arrays["value"].shape[3])) > limit:
        raise Unsupported(
            f"its {kernel} takes a head size of at most {limit}, not {size}; "
            "use more heads of a smaller size"
        )


def _check_backward(arrays: Arrays, options: Options, request: Request) -> None:
    if arrays["query"].dtype == jnp.float32:
        raise Unsupported("it has no float32 backward pass; use bfloat16 or float16")
    _check_head_size(arrays, _MAX_BACKWARD_HEAD_DIM, "backward pass")
    logits = arrays["query"].shape[1] * arrays["key"].shape[1]
    if "d_bias" in request.wanted and logits >= parts.INDEX_LIMIT:
        raise Unsupported(
            "it has no bias gradient for 2**31 logits a head; use jax.lax.stop_gradient(bias)"
        )
    if any(f"d_{name}" in request.wanted for name in scores.operands(arrays, options)):
        raise Unsupported(
            "it has no gradient for alibi_slopes, or for what score_mod closes over; "
            "use jax.lax.stop_gradient, or a bias"
        )


def _with_fixed_alignment(arrays: Arrays, options: Options) -> tuple[Arrays, Options]:
    """Top-left alignment where it can be had: only there does the backward pass skip tiles."""
    if not options.bottom_right:
        return arrays, options
    shifted = options.replace(
        bottom_right=False, origin=(arrays["key"].shape[1] - arrays["query"].shape[1], 0)
    )
    if positions.PADDING.isdisjoint(arrays) and all(
        reach is None or reach >= 0 for reach in shifted.band
    ):
        return arrays, shifted
    if options.band == (None, None) and not scores.uses_positions(arrays, options):
        return arrays, options.replace(bottom_right=False)
    return arrays | {"key_lengths": positions.length("key", arrays)}, options


def _attend(arrays: Arrays, options: Options, request: Request) -> Arrays:
    if _suits_ragged(arrays, request):
        try:
            return parts.in_parts(
                functools.partial(_launch, request, True), arrays, options, request
            )
        except Unsupported:
            # The other pass might not be refused, and would draw otherwise. And segments would
            # become a mask of quadratic size, which our own kernel does without.
            if arrays.keys() & {"seeds", "query_segments"}:
                raise
    if "query_segments" in arrays:
        arrays, options = _with_segments_as_mask(arrays, options)
    return parts.in_parts(functools.partial(_launch, request, False), arrays, options, request)


def _suits_ragged(arrays: Arrays, request: Request) -> bool:
    if positions.PADDING.isdisjoint(arrays) or arrays.keys() & {"bias", "mask"}:
        return False
    if arrays["query"].shape[1] == 1 and "query_segments" not in arrays:
        return False  # Only the dense layout reaches the decoding kernel.
    # A reproducible backward pass would store the logits of every slot, at full length.
    return not (request.settings.reproducible and arrays.keys() & {"d_out", "seeds"})


def _with_segments_as_mask(arrays: Arrays, options: Options) -> tuple[Arrays, Options]:
    if scores.uses_positions(arrays, options):
        raise Unsupported(
            "with a bias, a mask or a reproducible backward pass, segment ids become a mask, and "
            "then alibi_slopes and score_mod lack their positions; leave one of these out"
        )
    masked = {name: x for name, x in arrays.items() if name not in positions.PADDING}
    masked |= positions.without_padding(arrays, options)
    masked["mask"] = positions.visible(arrays, options)
    return masked, options.replace(keys_before=None, keys_after=None, bottom_right=False)


def _launch(request: Request, is_ragged: bool, arrays: Arrays, options: Options) -> Arrays:
    """Runs one part of a call."""
    is_backward = "d_out" in arrays
    run = launches.backward if is_backward else launches.forward
    draws: Arrays = {}
    if "seeds" in arrays:
        seeds = arrays["seeds"]
        draws["draw"] = jnp.broadcast_to(seeds[0, 0, 0] | 1, seeds.shape[:2])
        arrays = dropout.checked(arrays, draws["draw"])
        request = request.wanting(*(name for name in request.wanted if name != "draw"))

    def run_ragged(arrays: Arrays, some: sequences.Sequences) -> Arrays:
        return run(layouts.ragged(arrays, options, some, is_backward=is_backward), arrays, request)

    if is_ragged:
        return sequences.run_all(run_ragged, arrays, options, request) | draws
    with_bias = "d_bias" in request.wanted
    layout = layouts.dense(arrays, options, is_backward=is_backward, with_bias_gradient=with_bias)
    return run(layout, arrays, request) | draws
