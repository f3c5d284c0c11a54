// The XLA FFI handlers. Both targets share the first two stages.
#pragma once

#include "xla/ffi/api/c_api.h"

namespace cudnn_jax {

XLA_FFI_TypeId* CallSiteTypeId();
const XLA_FFI_TypeInfo* CallSiteTypeInfo();

XLA_FFI_Error* Instantiate(XLA_FFI_CallFrame* frame);
XLA_FFI_Error* Initialize(XLA_FFI_CallFrame* frame);

// Takes its workspace as the last result, and may be captured in a CUDA graph.
XLA_FFI_Error* Execute(XLA_FFI_CallFrame* frame);

// For programs lowered with no GPU to ask: takes its workspace from XLA's scratch allocator.
XLA_FFI_Error* ExecuteWithScratch(XLA_FFI_CallFrame* frame);

}  // namespace cudnn_jax
