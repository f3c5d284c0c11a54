// One GPU: its context, its cuDNN handles, and the few driver calls that plans need.
#pragma once

#include <cuda.h>
#include <cudnn.h>

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "step.h"

namespace cudnn_jax {

class Device {
 public:
  // Devices live until the process ends.
  static Device& Get(int ordinal);

  int ordinal() const { return ordinal_; }

  // What an engine id and a serialized plan depend on: the GPU and the library versions.
  const std::string& platform() const { return platform_; }

  // 90 for an H100.
  int compute_capability() const { return compute_capability_; }

  // Makes this device current on the calling thread while the result lives.
  [[nodiscard]] std::shared_ptr<void> Activate() const;

  // Lends a handle for planning. Plans may refer to it later, so it is never destroyed.
  std::shared_ptr<cudnnContext> LeaseHandle();

  // Calls `launch(handle)` with the handle bound to `stream`. Neither a handle nor a plan may
  // serve two threads at once; a launch only enqueues, so one lock per device covers both.
  template <typename Launch>
  void WithStream(CUstream stream, Launch launch) {
    std::lock_guard lock(launch_mutex_);
    BindLaunchHandle(stream);
    launch(launch_handle_);
  }

  std::shared_ptr<void> AllocateFilled(size_t count, int32_t value) const;
  std::shared_ptr<void> AllocateCopy(const std::string& bytes) const;
  static void ZeroAsync(void* memory, size_t bytes, CUstream stream);
  static void CopyAsync(void* to, const void* from, size_t bytes, CUstream stream);

  // It stays loaded while the result lives. Throws Refusal if the binary is for another GPU.
  static std::shared_ptr<CUfunc_st> Load(const Kernel& kernel);
  static void Launch(CUfunction function, const Kernel& kernel, void** arguments, CUstream stream);

  static bool IsCapturing(CUstream stream);
  // What `enqueue` puts on the stream that it is given, or null if that cannot be captured.
  static std::shared_ptr<CUgraphExec_st> Capture(const std::function<void(CUstream)>& enqueue);
  static void Launch(CUgraphExec graph, CUstream stream);

  // The device whose memory this is, or -1.
  static int OrdinalOf(uintptr_t address);

 private:
  explicit Device(int ordinal);
  void BindLaunchHandle(CUstream stream);

  int ordinal_;
  CUcontext context_ = nullptr;
  std::string platform_;
  int compute_capability_ = 0;
  std::mutex launch_mutex_;
  cudnnHandle_t launch_handle_ = nullptr;  // Made ahead: a launch may run under capture.
  std::mutex pool_mutex_;
  std::vector<cudnnHandle_t> idle_handles_;
};

}  // namespace cudnn_jax
