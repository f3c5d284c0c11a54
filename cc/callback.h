// A handler for the CPU that hands its buffers to Python, where kernels are emulated. JAX's own
// callbacks do not survive XLA's partitioner.
#pragma once

#include <nanobind/nanobind.h>

#include "xla/ffi/api/c_api.h"

namespace cudnn_jax {

// The handler calls `function(request, addresses)`: its one attribute, and where the operands and
// then the results lie.
XLA_FFI_Handler* HandlerCalling(nanobind::callable function);

// Waits for the calls under way, and fails later ones. A thread that asks for the GIL while Python
// exits is killed, and that would abort the process.
void StopCalling();

}  // namespace cudnn_jax
