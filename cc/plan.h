// Steps made ready to launch on one device, and the process's cache of them.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cudnn_graph.h"
#include "device.h"
#include "step.h"

namespace cudnn_jax {

class Plan {
 public:
  // A step that is a kernel has no graph.
  Plan(Device& device, Step step, std::optional<CudnnGraph> graph);
  ~Plan();

  int64_t workspace_bytes() const { return workspace_bytes_; }

  // Only enqueues, so it may be captured. `buffers` are the step's operands, then its results.
  void Launch(CUstream stream, std::vector<void*> buffers, void* workspace) const;

 private:
  Device& device_;
  Step step_;
  std::optional<CudnnGraph> graph_;
  std::shared_ptr<CUfunc_st> kernel_;
  int64_t workspace_bytes_;
  std::vector<std::shared_ptr<void>> constants_;
};

struct PlanChoice {
  Engine engine;
  std::shared_ptr<const Plan> plan;
};

// In cuDNN's order of preference. A kernel is its own engine. Throws Refusal if there is none.
std::vector<Engine> Engines(Device& device, const Step& step);

// The plan for this engine: from memory, else from disk, else compiled.
std::shared_ptr<const Plan> GetPlan(Device& device, const Step& step, const Engine& engine);

// The first of cuDNN's suggestions that builds and fits the workspace. Throws Refusal if none does.
PlanChoice ChoosePlan(Device& device, const Step& step, int64_t workspace_limit = INT64_MAX);

void SetPlanFolder(const std::string& folder);

struct CacheInfo {
  uint64_t built, loaded, hits, evictions, size;
  double build_seconds;
};

CacheInfo GetCacheInfo();

}  // namespace cudnn_jax
