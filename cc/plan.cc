#include "plan.h"

#include <cudnn_frontend_version.h>

#include <chrono>
#include <mutex>

#include "errors.h"
#include "once_cache.h"
#include "plan_store.h"

namespace cudnn_jax {
namespace {

constexpr size_t kCachedPlans = 1024;

struct Planner {
  OnceCache<std::pair<int, std::string>, const Plan> plans{kCachedPlans};
  std::mutex mutex;  // Guards the fields below.
  PlanStore store;
  uint64_t built = 0;
  uint64_t loaded = 0;
  double seconds = 0;
};

// Leaked: when static objects are destroyed, CUDA may be gone already.
Planner& GlobalPlanner() {
  static auto* planner = new Planner;
  return *planner;
}

std::shared_ptr<const Plan> MakePlan(Device& device, const Step& step, const Engine& engine,
                                     const std::string& key) {
  const auto start = std::chrono::steady_clock::now();
  Planner& planner = GlobalPlanner();
  std::unique_lock lock(planner.mutex);
  const PlanStore store = planner.store;
  lock.unlock();

  const auto active = device.Activate();
  if (step.kernel) return std::make_shared<const Plan>(device, step, std::nullopt);
  const auto handle = device.LeaseHandle();
  std::optional<CudnnGraph> graph;
  if (const auto bytes = store.Read(key)) graph = CudnnGraph::Deserialize(*bytes, handle.get());
  const bool loaded = graph.has_value();
  if (!loaded) {
    graph = CudnnGraph::Build(step, engine, device.ordinal(), handle.get());
    if (const auto bytes = graph->Serialize()) store.Write(key, *bytes);
  }
  auto plan = std::make_shared<const Plan>(device, step, std::move(graph));

  lock.lock();
  ++(loaded ? planner.loaded : planner.built);
  planner.seconds +=
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  lock.unlock();
  return plan;
}

}  // namespace

Plan::Plan(Device& device, Step step, std::optional<CudnnGraph> graph)
    : device_(device),
      step_(std::move(step)),
      graph_(std::move(graph)),
      kernel_(graph_ ? nullptr : Device::Load(*step_.kernel)),
      workspace_bytes_(graph_ ? graph_->workspace_bytes() : step_.kernel->scratch_bytes) {
  for (const Constant& constant : step_.constants) {
    constants_.push_back(device.AllocateFilled(constant.count, constant.value));
  }
}

Plan::~Plan() {
  try {
    const auto active = device_.Activate();
    graph_.reset();
    kernel_.reset();
    constants_.clear();
  } catch (const std::exception&) {
    // CUDA has shut down, and has freed everything itself.
  }
}

void Plan::Launch(CUstream stream, std::vector<void*> buffers, void* workspace) const {
  for (size_t i = 0; i < step_.results.size(); ++i) {
    const Buffer& result = step_.results[i];
    void* memory = buffers[step_.operands.size() + i];
    if (result.zeroed) Device::ZeroAsync(memory, result.bytes, stream);
    // In a loop, XLA may give a call slices of two arrays where it was promised one buffer.
    if (result.alias && buffers[*result.alias] != memory) {
      Device::CopyAsync(memory, buffers[*result.alias], result.bytes, stream);
    }
  }
  for (const auto& constant : constants_) buffers.push_back(constant.get());
  if (kernel_) {
    std::vector<void*> arguments;
    for (const size_t slot : step_.kernel->arguments) arguments.push_back(&buffers[slot]);
    void* profile = nullptr;  // Triton gives every kernel these two further arguments.
    arguments.insert(arguments.end(), {&workspace, &profile});
    return Device::Launch(kernel_.get(), *step_.kernel, arguments.data(), stream);
  }
  device_.WithStream(
      stream, [&](cudnnHandle_t handle) { graph_->Execute(step_, handle, buffers, workspace); });
}

std::shared_ptr<const Plan> GetPlan(Device& device, const Step& step, const Engine& engine) {
  const std::string key =
      Concat("frontend ", CUDNN_FRONTEND_VERSION, "\n", engine.Text(), "\n", step.text);
  return GlobalPlanner().plans.Get({device.ordinal(), key},
                                   [&] { return MakePlan(device, step, engine, key); });
}

std::vector<Engine> Engines(Device& device, const Step& step) {
  const auto active = device.Activate();
  std::vector<Engine> engines =
      step.kernel ? std::vector<Engine>(1) : SupportingEngines(step, device.LeaseHandle().get());
  for (Engine& engine : engines) engine.platform = device.platform();
  return engines;
}

PlanChoice ChoosePlan(Device& device, const Step& step, int64_t workspace_limit) {
  std::string first_reason;
  for (const Engine& engine : Engines(device, step)) {
    try {
      auto plan = GetPlan(device, step, engine);
      if (plan->workspace_bytes() <= workspace_limit) return {engine, std::move(plan)};
      throw Refusal(Concat("it needs ", plan->workspace_bytes(), " bytes of workspace, and has ",
                           workspace_limit));
    } catch (const Refusal& refusal) {
      if (first_reason.empty()) first_reason = refusal.what();
    }
  }
  throw Refusal(first_reason);
}

void SetPlanFolder(const std::string& folder) {
  Planner& planner = GlobalPlanner();
  std::lock_guard lock(planner.mutex);
  planner.store = PlanStore(folder);
}

CacheInfo GetCacheInfo() {
  Planner& planner = GlobalPlanner();
  const auto counts = planner.plans.counts();
  std::lock_guard lock(planner.mutex);
  return {planner.built,    planner.loaded, counts.hits,
          counts.evictions, counts.size,    planner.seconds};
}

}  // namespace cudnn_jax
