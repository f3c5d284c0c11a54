#include "callback.h"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <mutex>
#include <shared_mutex>

#include "xla/ffi/api/ffi.h"

namespace cudnn_jax {
namespace {

namespace ffi = xla::ffi;
namespace nb = nanobind;

// Leaked, since a program may run while the interpreter shuts down.
nb::handle callback;
auto& calls = *new std::shared_mutex;
std::atomic<bool> is_stopped = false;

ffi::Error Call(ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view request) {
  std::vector<uintptr_t> addresses;
  const auto add = [&](void* address) {
    addresses.push_back(reinterpret_cast<uintptr_t>(address));
  };
  for (size_t i = 0; i < operands.size(); ++i) add(operands.get<ffi::AnyBuffer>(i)->untyped_data());
  for (size_t i = 0; i < results.size(); ++i)
    add((*results.get<ffi::AnyBuffer>(i))->untyped_data());
  std::shared_lock lock(calls);
  if (is_stopped) return ffi::Error::Internal("cudnn-jax: Python is exiting");
  nb::gil_scoped_acquire gil;
  try {
    callback(request, addresses);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

XLA_FFI_DEFINE_HANDLER(
    kCall, Call,
    ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<std::string_view>("request"));

}  // namespace

XLA_FFI_Handler* HandlerCalling(nb::callable function) {
  callback = function.release();
  return kCall;
}

void StopCalling() {
  is_stopped = true;
  std::unique_lock after_the_last(calls);
}

}  // namespace cudnn_jax
