// Elementwise nodes, and the bodies that are made of them.
#pragma once

#include <cstring>

#include "reader.h"

namespace cudnn_jax {

struct PointwiseKind {
  fe::PointwiseMode_t mode;
  int arity;
};

inline const PointwiseKind& FindPointwise(const std::string& kind) {
  using Mode = fe::PointwiseMode_t;
  static const auto* kinds = new std::map<std::string, PointwiseKind>{
      {"abs", {Mode::ABS, 1}},
      {"ceil", {Mode::CEIL, 1}},
      {"cos", {Mode::COS, 1}},
      {"erf", {Mode::ERF, 1}},
      {"exp", {Mode::EXP, 1}},
      {"gelu", {Mode::GELU_APPROX_TANH_FWD, 1}},
      {"gelu_exact", {Mode::GELU_FWD, 1}},
      {"silu", {Mode::SWISH_FWD, 1}},
      {"floor", {Mode::FLOOR, 1}},
      {"identity", {Mode::IDENTITY, 1}},
      {"index", {Mode::GEN_INDEX, 1}},
      {"log", {Mode::LOG, 1}},
      {"logistic", {Mode::SIGMOID_FWD, 1}},
      {"neg", {Mode::NEG, 1}},
      {"not", {Mode::LOGICAL_NOT, 1}},
      {"reciprocal", {Mode::RECIPROCAL, 1}},
      {"rsqrt", {Mode::RSQRT, 1}},
      {"sin", {Mode::SIN, 1}},
      {"sqrt", {Mode::SQRT, 1}},
      {"tan", {Mode::TAN, 1}},
      {"tanh", {Mode::TANH_FWD, 1}},
      {"add", {Mode::ADD, 2}},
      {"and", {Mode::LOGICAL_AND, 2}},
      {"div", {Mode::DIV, 2}},
      {"eq", {Mode::CMP_EQ, 2}},
      {"ge", {Mode::CMP_GE, 2}},
      {"gt", {Mode::CMP_GT, 2}},
      {"le", {Mode::CMP_LE, 2}},
      {"lt", {Mode::CMP_LT, 2}},
      {"max", {Mode::MAX, 2}},
      {"min", {Mode::MIN, 2}},
      {"mul", {Mode::MUL, 2}},
      {"ne", {Mode::CMP_NEQ, 2}},
      {"or", {Mode::LOGICAL_OR, 2}},
      {"pow", {Mode::POW, 2}},
      {"rem", {Mode::MOD, 2}},
      {"sub", {Mode::SUB, 2}},
      {"select", {Mode::BINARY_SELECT, 3}},
  };
  const auto found = kinds->find(kind);
  if (found == kinds->end()) {
    throw BadStep(Concat("damaged step description: unknown node '", kind, "'"));
  }
  return found->second;
}

// A float32 is given by its bits, since JSON has no infinity.
inline void AddScalar(NodeReader& node) {
  if (node.IsDeclared("y")) throw BadStep(node.Problem("cannot store", "y"));
  const std::string dtype = node.Get<std::string>("dtype");
  const int32_t bits = node.GetInt("bits");
  if (dtype == "int32")
    return node.Define("y", std::make_shared<fe::graph::Tensor_attributes>(bits));
  if (dtype != "float32") throw BadStep(node.Problem("cannot have the dtype", dtype));
  float value;
  std::memcpy(&value, &bits, sizeof value);
  node.Define("y", std::make_shared<fe::graph::Tensor_attributes>(value));
}

inline void AddPointwise(fe::graph::Graph& graph, NodeReader& node) {
  if (node.kind() == "scalar") return AddScalar(node);
  const auto [mode, arity] = FindPointwise(node.kind());
  auto options = fe::graph::Pointwise_attributes().set_mode(mode).set_compute_data_type(
      DataType(node.Get<std::string>("compute")));
  if (mode == fe::PointwiseMode_t::GEN_INDEX) options.set_axis(node.GetInt("axis"));
  const FrontendTensor a = node.Input("a");
  const FrontendTensor y = arity == 1 ? graph.pointwise(a, options)
                           : arity == 2
                               ? graph.pointwise(a, node.Input("b"), options)
                               : graph.pointwise(a, node.Input("b"), node.Input("c"), options);
  y->set_data_type(DataType(node.Get<std::string>("dtype")));
  node.IsDeclared("y") ? node.Output("y", y) : node.Define("y", y);
}

// The frontend calls this long after the node was added. The bodies of a node share `tensors`.
inline auto AsCallback(Body body, std::shared_ptr<FrontendTensors> tensors) {
  return [body = std::move(body), tensors](std::shared_ptr<fe::graph::Graph> graph,
                                           FrontendTensor input) {
    (*tensors)[body.input] = std::move(input);
    for (const Node& node : body.nodes) {
      NodeReader reader(node, *tensors);
      AddPointwise(*graph, reader);
      reader.RequireAllRead();
    }
    return tensors->at(body.output);
  };
}

}  // namespace cudnn_jax
