// The one door to cudnn-frontend, whose header is too costly to include twice.
#pragma once

#include <cudnn.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "step.h"

namespace cudnn_frontend::graph {
class Graph;
}

namespace cudnn_jax {

// The engines that support `step`, in cuDNN's order of preference, with no platform set.
// Compiles nothing. Throws Refusal if there is none.
std::vector<Engine> SupportingEngines(const Step& step, cudnnHandle_t handle);

// The same for a GPU that is only described, by its properties in cuDNN's JSON.
std::vector<Engine> SupportingEngines(const Step& step, const std::string& device_properties);

// A step's graph, compiled for one engine.
class CudnnGraph {
 public:
  static CudnnGraph Build(const Step& step, const Engine& engine, int device, cudnnHandle_t handle);
  static std::optional<CudnnGraph> Deserialize(const std::string& bytes, cudnnHandle_t handle);

  // Empty for the engines that cuDNN cannot serialize.
  std::optional<std::string> Serialize() const;

  int64_t workspace_bytes() const;

  // `slots` holds the address of each Tensor::slot of the step.
  void Execute(const Step& step, cudnnHandle_t handle, const std::vector<void*>& slots,
               void* workspace) const;

 private:
  explicit CudnnGraph(std::shared_ptr<cudnn_frontend::graph::Graph> graph)
      : graph_(std::move(graph)) {}

  std::shared_ptr<cudnn_frontend::graph::Graph> graph_;
};

}  // namespace cudnn_jax
