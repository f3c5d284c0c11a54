// Turns a step's nodes into cudnn-frontend nodes. Only cudnn_graph.cc may include this.
#pragma once

#include <cudnn_frontend.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <optional>
#include <string>

#include "errors.h"
#include "step.h"

namespace cudnn_jax {

namespace fe = cudnn_frontend;

using FrontendTensor = std::shared_ptr<fe::graph::Tensor_attributes>;
using FrontendTensors = std::map<std::string, FrontendTensor>;

// Hands out a node's ports and attributes, each once, so that none can be silently ignored.
class NodeReader {
 public:
  NodeReader(Node node, FrontendTensors& tensors) : node_(std::move(node)), tensors_(tensors) {}

  bool HasInput(const std::string& port) const { return node_.inputs.count(port); }
  bool HasOutput(const std::string& port) const { return node_.outputs.count(port); }
  bool HasAttribute(const std::string& name) const { return node_.attributes.count(name); }

  FrontendTensor Input(const std::string& port) { return tensors_.at(Take(node_.inputs, port)); }

  // The frontend makes most outputs itself; give the one it made the declared layout.
  void Output(const std::string& port, const FrontendTensor& made) {
    FrontendTensor& declared = tensors_.at(Take(node_.outputs, port));
    made->set_output(true)
        .set_name(declared->get_name())
        .set_uid(declared->get_uid())
        .set_data_type(declared->get_data_type())
        .set_dim(declared->get_dim())
        .set_stride(declared->get_stride());
    declared = made;
  }

  template <typename Value>
  Value Get(const std::string& name) {
    const Attribute attribute = Take(node_.attributes, name);
    if (const Value* value = std::get_if<Value>(&attribute)) return *value;
    throw BadStep(Problem("has the wrong type for", name));
  }

  // Gives each port's dimensions as letters, and demands one size per letter. A capital may also be
  // 1. cuDNN takes sizes from some tensors, and never looks at those of the others.
  void RequireDims(std::initializer_list<std::pair<std::string, std::string>> declared) const {
    std::map<char, int64_t> sizes = {{'1', 1}};
    for (const auto& [port, letters] : declared) {
      if (!HasInput(port) && !HasOutput(port)) continue;
      const auto& ports = HasInput(port) ? node_.inputs : node_.outputs;
      const auto dims = tensors_.at(ports.at(port))->get_dim();
      const auto fits = [&](char letter, int64_t size) {
        if (std::isupper(letter) && size == 1) return true;
        return sizes.try_emplace(std::tolower(letter), size).first->second == size;
      };
      if (!std::equal(letters.begin(), letters.end(), dims.begin(), dims.end(), fits)) {
        throw BadStep(Problem("has the wrong dimensions for", port));
      }
    }
  }

  void RequireAllRead() const {
    if (!node_.inputs.empty()) throw BadStep(Problem("takes no", node_.inputs.begin()->first));
    if (!node_.outputs.empty()) throw BadStep(Problem("gives no", node_.outputs.begin()->first));
    if (!node_.attributes.empty()) {
      throw BadStep(Problem("has no attribute", node_.attributes.begin()->first));
    }
  }

 private:
  template <typename Map>
  typename Map::mapped_type Take(Map& map, const std::string& key) {
    auto entry = map.extract(key);
    if (entry.empty()) throw BadStep(Problem("lacks", key));
    return std::move(entry.mapped());
  }

  std::string Problem(const char* verb, const std::string& name) const {
    return Concat("damaged step description: node '", node_.kind, "' ", verb, " '", name, "'");
  }

  Node node_;
  FrontendTensors& tensors_;
};

template <typename Attributes>
Attributes ReadAttentionOptions(NodeReader& node) {
  node.RequireDims({{"q", "bnth"},
                    {"k", "bksh"},
                    {"v", "bksv"},
                    {"o", "bntv"},
                    {"stats", "bnt1"},
                    {"dq", "bnth"},
                    {"dk", "bksh"},
                    {"dv", "bksv"},
                    {"do", "bntv"},
                    {"bias", "BNts"},
                    {"dbias", "BNts"},
                    {"seq_len_q", "b111"},
                    {"seq_len_kv", "b111"}});
  Attributes options;
  options.set_attn_scale(static_cast<float>(node.Get<double>("scale")));
  if (node.HasInput("bias")) options.set_bias(node.Input("bias"));
  if (node.HasInput("seq_len_q")) {
    options.set_padding_mask(true)
        .set_seq_len_q(node.Input("seq_len_q"))
        .set_seq_len_kv(node.Input("seq_len_kv"));
  }
  options.set_diagonal_alignment(fe::DiagonalAlignment_t::TOP_LEFT);
  if (node.HasAttribute("left_bound")) {
    options.set_diagonal_band_left_bound(node.Get<int64_t>("left_bound"));
  }
  if (node.HasAttribute("right_bound")) {
    options.set_diagonal_band_right_bound(node.Get<int64_t>("right_bound"));
  }
  return options;
}

inline void AddSdpa(fe::graph::Graph& graph, NodeReader& node) {
  auto options = ReadAttentionOptions<fe::graph::SDPA_attributes>(node);
  options.set_generate_stats(node.HasOutput("stats"));
  auto [o, stats] = graph.sdpa(node.Input("q"), node.Input("k"), node.Input("v"), options);
  node.Output("o", o);
  if (stats) node.Output("stats", stats);
}

inline void AddSdpaBackward(fe::graph::Graph& graph, NodeReader& node) {
  auto options = ReadAttentionOptions<fe::graph::SDPA_backward_attributes>(node);
  options.set_deterministic_algorithm(node.Get<bool>("deterministic"));
  if (node.HasOutput("dbias")) {
    auto dbias = graph.tensor(fe::graph::Tensor_attributes());
    node.Output("dbias", dbias);
    options.set_dbias(dbias);
  }
  auto [dq, dk, dv] =
      graph.sdpa_backward(node.Input("q"), node.Input("k"), node.Input("v"), node.Input("o"),
                          node.Input("do"), node.Input("stats"), options);
  node.Output("dq", dq);
  node.Output("dk", dk);
  node.Output("dv", dv);
}

inline void AddNode(fe::graph::Graph& graph, const Node& node, FrontendTensors& tensors) {
  static const auto* builders = new std::map<std::string, void (*)(fe::graph::Graph&, NodeReader&)>{
      {"sdpa", AddSdpa},
      {"sdpa_backward", AddSdpaBackward},
  };
  const auto builder = builders->find(node.kind);
  if (builder == builders->end()) {
    throw BadStep(Concat("damaged step description: unknown node '", node.kind, "'"));
  }
  NodeReader reader(node, tensors);
  builder->second(graph, reader);
  reader.RequireAllRead();
}

}  // namespace cudnn_jax
