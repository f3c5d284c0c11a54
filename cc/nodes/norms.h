// Normalisations. x is [n, c, h, w], and the statistics have size 1 where they are reduced.
#pragma once

#include "reader.h"

namespace cudnn_jax {

enum class Norm { kLayer, kRms, kBatch, kInstance };

inline Norm ReadNorm(NodeReader& node) {
  const Norm norm = node.GetChoice<Norm>("mode", {{"layer", Norm::kLayer},
                                                  {"rms", Norm::kRms},
                                                  {"batch", Norm::kBatch},
                                                  {"instance", Norm::kInstance}});
  const bool is_per_row = norm == Norm::kLayer || norm == Norm::kRms;
  const char* x = is_per_row ? "nc11" : "nchw";
  const char* statistic = is_per_row ? "n111" : norm == Norm::kBatch ? "1c11" : "nc11";
  node.RequireDims({{"x", x},
                    {"y", x},
                    {"dy", x},
                    {"dx", x},
                    {"weight", "1c11"},
                    {"bias", "1c11"},
                    {"dweight", "1c11"},
                    {"dbias", "1c11"},
                    {"mean", statistic},
                    {"inverse", statistic}});
  return norm;
}

// RMS norm has no mean and no bias.
inline void AddNorm(fe::graph::Graph& graph, NodeReader& node) {
  using namespace fe::graph;
  const Norm norm = ReadNorm(node);
  const FrontendTensor x = node.Input("x"), weight = node.Input("weight");
  auto epsilon =
      std::make_shared<Tensor_attributes>(static_cast<float>(node.Get<double>("epsilon")));
  const auto training = [&](auto options) {
    return options.set_forward_phase(fe::NormFwdPhase_t::TRAINING).set_epsilon(epsilon);
  };
  const auto give = [&](const auto& made) {
    node.Output("y", made[0]);
    if (norm != Norm::kRms) node.Output("mean", made[1]);
    node.Output("inverse", made[norm == Norm::kRms ? 1 : 2]);
  };
  if (norm == Norm::kRms) return give(graph.rmsnorm(x, weight, training(Rmsnorm_attributes())));
  const FrontendTensor bias = node.Input("bias");
  if (norm == Norm::kLayer) {
    give(graph.layernorm(x, weight, bias, training(Layernorm_attributes())));
  } else if (norm == Norm::kInstance) {
    give(graph.instancenorm(x, weight, bias, training(Instancenorm_attributes())));
  } else {
    give(graph.batchnorm(x, weight, bias, Batchnorm_attributes().set_epsilon(epsilon)));
  }
}

inline void AddNormBackward(fe::graph::Graph& graph, NodeReader& node) {
  using namespace fe::graph;
  const Norm norm = ReadNorm(node);
  const FrontendTensor dy = node.Input("dy"), x = node.Input("x"), weight = node.Input("weight");
  const FrontendTensor inverse = node.Input("inverse");
  const auto saved = [&](auto options) {
    return options.set_saved_mean_and_inv_variance(node.Input("mean"), inverse);
  };
  const auto [dx, dweight, dbias] =
      norm == Norm::kRms ? graph.rmsnorm_backward(dy, x, weight, inverse,
                                                  Rmsnorm_backward_attributes().has_dbias(false))
      : norm == Norm::kLayer
          ? graph.layernorm_backward(dy, x, weight, saved(Layernorm_backward_attributes()))
      : norm == Norm::kInstance
          ? graph.instancenorm_backward(dy, x, weight, saved(Instancenorm_backward_attributes()))
          : graph.batchnorm_backward(dy, x, weight, saved(Batchnorm_backward_attributes()));
  node.Output("dx", dx);
  node.Output("dweight", dweight);
  if (norm != Norm::kRms) node.Output("dbias", dbias);
}

}  // namespace cudnn_jax
