#include "device.h"

#include <limits>

#include "errors.h"
#include "libraries.h"
#include "once_cache.h"

// The extra expansion lets cuda.h rename a function first (cuMemAlloc is cuMemAlloc_v2).
#define NAME_OF(function) #function
#define LOADED(library, function)                                                                  \
  [] {                                                                                             \
    static auto* symbol = Symbol<decltype(function)>(Libraries::Get().library, NAME_OF(function)); \
    return symbol;                                                                                 \
  }()
#define CALL(library, function, ...) Check(LOADED(library, function)(__VA_ARGS__), #function)

namespace cudnn_jax {
namespace {

std::string Describe(CUresult status, const char* call) {
  const char* reason = nullptr;
  LOADED(driver, cuGetErrorString)(status, &reason);
  return Concat(call, " failed: ", reason ? reason : "CUDA error", " (", status, ")");
}

void Check(CUresult status, const char* call) {
  if (status != CUDA_SUCCESS) throw std::runtime_error(Describe(status, call));
}

void Check(cudnnStatus_t status, const char* call) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  throw std::runtime_error(Concat(call, " failed: ", LOADED(cudnn, cudnnGetErrorString)(status)));
}

cudnnHandle_t CreateHandle() {
  cudnnHandle_t handle;
  CALL(cudnn, cudnnCreate, &handle);
  return handle;
}

std::shared_ptr<void> Allocate(size_t bytes) {
  CUdeviceptr address;
  CALL(driver, cuMemAlloc, &address, bytes);
  return {reinterpret_cast<void*>(address),
          [address, free = LOADED(driver, cuMemFree)](void*) { free(address); }};
}

}  // namespace

Device& Device::Get(int ordinal) {
  static auto* devices = new OnceCache<int, Device>(std::numeric_limits<size_t>::max());
  return *devices->Get(ordinal, [&] { return std::shared_ptr<Device>(new Device(ordinal)); });
}

Device::Device(int ordinal) : ordinal_(ordinal) {
  CUdevice device;
  char name[256];
  CALL(driver, cuInit, 0);
  CALL(driver, cuDeviceGet, &device, ordinal);
  CALL(driver, cuDeviceGetName, name, sizeof name, device);
  const auto attribute = [&](CUdevice_attribute which) {
    int value;
    CALL(driver, cuDeviceGetAttribute, &value, which, device);
    return value;
  };
  const int multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  compute_capability_ = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                        attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  CALL(driver, cuDevicePrimaryCtxRetain, &context_, device);
  const Libraries& libraries = Libraries::Get();
  platform_ = Concat(name, " (", multiprocessors, " SMs), cuDNN ", libraries.cudnn_version,
                     ", CUDA ", libraries.cuda_major);
  const auto active = Activate();
  launch_handle_ = CreateHandle();
}

std::shared_ptr<void> Device::Activate() const {
  CALL(driver, cuCtxPushCurrent, context_);
  return {context_, [pop = LOADED(driver, cuCtxPopCurrent)](CUcontext popped) { pop(&popped); }};
}

std::shared_ptr<cudnnContext> Device::LeaseHandle() {
  cudnnHandle_t handle = nullptr;
  if (std::lock_guard lock(pool_mutex_); !idle_handles_.empty()) {
    handle = idle_handles_.back();
    idle_handles_.pop_back();
  }
  return {handle ? handle : CreateHandle(), [this](cudnnHandle_t returned) {
            std::lock_guard lock(pool_mutex_);
            idle_handles_.push_back(returned);
          }};
}

void Device::BindLaunchHandle(CUstream stream) {
  CALL(cudnn, cudnnSetStream, launch_handle_, stream);
}

std::shared_ptr<void> Device::AllocateFilled(size_t count, int32_t value) const {
  const auto memory = Allocate(count * sizeof value);
  const auto address = reinterpret_cast<CUdeviceptr>(memory.get());
  CALL(driver, cuMemsetD32Async, address, value, count, CU_STREAM_PER_THREAD);
  CALL(driver, cuStreamSynchronize, CU_STREAM_PER_THREAD);
  return memory;
}

std::shared_ptr<void> Device::AllocateCopy(const std::string& bytes) const {
  const auto memory = Allocate(bytes.size());
  const auto address = reinterpret_cast<CUdeviceptr>(memory.get());
  CALL(driver, cuMemcpyHtoDAsync, address, bytes.data(), bytes.size(), CU_STREAM_PER_THREAD);
  CALL(driver, cuStreamSynchronize, CU_STREAM_PER_THREAD);
  return memory;
}

void Device::ZeroAsync(void* memory, size_t bytes, CUstream stream) {
  CALL(driver, cuMemsetD8Async, reinterpret_cast<CUdeviceptr>(memory), 0, bytes, stream);
}

void Device::CopyAsync(void* to, const void* from, size_t bytes, CUstream stream) {
  CALL(driver, cuMemcpyDtoDAsync, reinterpret_cast<CUdeviceptr>(to),
       reinterpret_cast<CUdeviceptr>(from), bytes, stream);
}

std::shared_ptr<CUfunc_st> Device::Load(const Kernel& kernel) {
  // Other failures, such as a lack of memory, may pass, and so must not decide what runs.
  const auto require = [&](CUresult status, const char* call) {
    if (status == CUDA_ERROR_NO_BINARY_FOR_GPU || status == CUDA_ERROR_INVALID_IMAGE ||
        status == CUDA_ERROR_INVALID_SOURCE || status == CUDA_ERROR_INVALID_VALUE) {
      throw Refusal(Concat(
          "the kernel ", kernel.name,
          " is for another kind of GPU, or needs more shared memory: ", Describe(status, call)));
    }
    Check(status, call);
  };
  CUmodule loaded;
  require(LOADED(driver, cuModuleLoadData)(&loaded, kernel.binary.data()), "cuModuleLoadData");
  const std::shared_ptr<CUmod_st> module(loaded, LOADED(driver, cuModuleUnload));
  CUfunction function;
  CALL(driver, cuModuleGetFunction, &function, loaded, kernel.name.c_str());
  require(LOADED(driver, cuFuncSetAttribute)(
              function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes),
          "cuFuncSetAttribute");
  return {module, function};
}

void Device::Launch(CUfunction function, const Kernel& kernel, void** arguments, CUstream stream) {
  const auto [x, y, z] = kernel.grid;
  CALL(driver, cuLaunchKernel, function, x, y, z, kernel.threads, 1, 1, kernel.shared_bytes, stream,
       arguments, nullptr);
}

bool Device::IsCapturing(CUstream stream) {
  CUstreamCaptureStatus status;
  CALL(driver, cuStreamIsCapturing, stream, &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

std::shared_ptr<CUgraphExec_st> Device::Capture(const std::function<void(CUstream)>& enqueue) {
  CUstream stream;
  CALL(driver, cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  const std::shared_ptr<CUstream_st> own_stream(stream, LOADED(driver, cuStreamDestroy));
  CALL(driver, cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_RELAXED);
  bool is_whole = true;
  try {
    enqueue(stream);
  } catch (const std::exception&) {
    is_whole = false;  // If it fails outside a capture too, the caller hears of it then.
  }
  CUgraph graph;
  if (LOADED(driver, cuStreamEndCapture)(stream, &graph) != CUDA_SUCCESS) return nullptr;
  const std::shared_ptr<CUgraph_st> own_graph(graph, LOADED(driver, cuGraphDestroy));
  CUgraphExec ready;
  if (!is_whole || LOADED(driver, cuGraphInstantiateWithFlags)(&ready, graph, 0) != CUDA_SUCCESS) {
    return nullptr;
  }
  return {ready, LOADED(driver, cuGraphExecDestroy)};
}

void Device::Launch(CUgraphExec graph, CUstream stream) {
  CALL(driver, cuGraphLaunch, graph, stream);
}

int Device::OrdinalOf(uintptr_t address) {
  [[maybe_unused]] static const bool is_started = (CALL(driver, cuInit, 0), true);
  CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                 CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  unsigned kind = 0;
  int ordinal = -1;
  void* answers[] = {&kind, &ordinal};
  CALL(driver, cuPointerGetAttributes, 2, asked, answers, address);
  return kind == CU_MEMORYTYPE_DEVICE ? ordinal : -1;
}

}  // namespace cudnn_jax
