// What every builder of a cudnn-frontend node uses. Only cudnn_graph.cc may include these headers.
#pragma once

#include <cudnn_frontend.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <optional>
#include <string>

#include "../errors.h"
#include "../step.h"

namespace cudnn_jax {

namespace fe = cudnn_frontend;

using FrontendTensor = std::shared_ptr<fe::graph::Tensor_attributes>;
using FrontendTensors = std::map<std::string, FrontendTensor>;

inline fe::DataType_t DataType(const std::string& dtype) {
  static const auto* types = new std::map<std::string, fe::DataType_t>{
      {"bool", fe::DataType_t::BOOLEAN},
      {"int32", fe::DataType_t::INT32},
      {"int64", fe::DataType_t::INT64},
      {"float8_e4m3fn", fe::DataType_t::FP8_E4M3},
      {"float8_e5m2", fe::DataType_t::FP8_E5M2},
      {"bfloat16", fe::DataType_t::BFLOAT16},
      {"float16", fe::DataType_t::HALF},
      {"float32", fe::DataType_t::FLOAT},
      {"int8", fe::DataType_t::INT8},
  };
  const auto type = types->find(dtype);
  if (type == types->end())
    throw BadStep(Concat("damaged step description: unknown dtype '", dtype, "'"));
  return type->second;
}

// Hands out a node's ports and attributes, each once, so that none can be silently ignored.
class NodeReader {
 public:
  NodeReader(Node node, FrontendTensors& tensors) : node_(std::move(node)), tensors_(tensors) {}

  bool HasInput(const std::string& port) const { return node_.inputs.count(port); }
  bool HasOutput(const std::string& port) const { return node_.outputs.count(port); }
  bool HasAttribute(const std::string& name) const { return node_.attributes.count(name); }

  const std::string& kind() const { return node_.kind; }
  const FrontendTensors& tensors() const { return tensors_; }

  FrontendTensor Input(const std::string& port) { return tensors_.at(Take(node_.inputs, port)); }

  bool IsDeclared(const std::string& port) const {
    return HasOutput(port) && tensors_.count(node_.outputs.at(port));
  }

  // The frontend makes most outputs itself; give the one it made the declared layout.
  void Output(const std::string& port, const FrontendTensor& made) {
    if (HasOutput(port) && !IsDeclared(port)) throw BadStep(Problem("has no tensor for", port));
    FrontendTensor& declared = tensors_.at(Take(node_.outputs, port));
    if (declared->has_uid()) made->set_output(true).set_uid(declared->get_uid());
    made->set_name(declared->get_name())
        .set_data_type(declared->get_data_type())
        .set_dim(declared->get_dim())
        .set_stride(declared->get_stride())
        .set_ragged_offset(declared->get_ragged_offset());
    declared = made;
  }

  // An output that the frontend expects us to make.
  FrontendTensor NewOutput(const std::string& port, fe::graph::Graph& graph) {
    FrontendTensor made = graph.tensor(fe::graph::Tensor_attributes());
    Output(port, made);
    return made;
  }

  // An output with no memory.
  void Define(const std::string& port, FrontendTensor made) {
    tensors_[Take(node_.outputs, port)] = std::move(made);
  }

  // Bodies come in the order of their use.
  std::optional<Body> NextBody(const std::string& name) {
    if (node_.bodies.empty() || node_.bodies.front().name != name) return std::nullopt;
    Body body = std::move(node_.bodies.front());
    node_.bodies.erase(node_.bodies.begin());
    return body;
  }

  template <typename Value>
  Value Get(const std::string& name) {
    const Attribute attribute = Take(node_.attributes, name);
    if (const Value* value = std::get_if<Value>(&attribute)) return *value;
    throw BadStep(Problem("has the wrong type for", name));
  }

  int GetInt(const std::string& name) {
    const int64_t value = Get<int64_t>(name);
    if (value < INT32_MIN || value > INT32_MAX) throw BadStep(Problem("has too large a", name));
    return static_cast<int>(value);
  }

  // One integer, at least `lowest`, for each of `count` axes.
  std::vector<int64_t> GetPerAxis(const std::string& name, size_t count, int64_t lowest) {
    const auto values = Get<std::vector<int64_t>>(name);
    const auto is_low = [&](int64_t value) { return value < lowest; };
    if (values.size() != count || std::any_of(values.begin(), values.end(), is_low)) {
      throw BadStep(Problem("has a wrong", name));
    }
    return values;
  }

  template <typename Value>
  Value GetChoice(const std::string& name, const std::map<std::string, Value>& choices) {
    const auto choice = choices.find(Get<std::string>(name));
    if (choice == choices.end()) throw BadStep(Problem("has an unknown", name));
    return choice->second;
  }

  // The rank of the tensor at an input port.
  size_t Rank(const std::string& port, size_t lowest, size_t highest) const {
    const size_t rank = HasInput(port) ? tensors_.at(node_.inputs.at(port))->get_dim().size() : 0;
    if (rank < lowest || rank > highest)
      throw BadStep(Problem("has the wrong dimensions for", port));
    return rank;
  }

  // Gives each port's dimensions as letters, and demands one size per letter. A capital may also be
  // 1. cuDNN takes sizes from some tensors, and never looks at those of the others.
  void RequireDims(std::initializer_list<std::pair<std::string, std::string>> declared) const {
    std::map<char, int64_t> sizes = {{'1', 1}};
    for (const auto& [port, letters] : declared) {
      if (!HasInput(port) && !HasOutput(port)) continue;
      const auto& ports = HasInput(port) ? node_.inputs : node_.outputs;
      if (!tensors_.count(ports.at(port))) throw BadStep(Problem("has no tensor for", port));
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
    if (!node_.bodies.empty()) throw BadStep(Problem("has no body", node_.bodies.front().name));
    if (!node_.attributes.empty()) {
      throw BadStep(Problem("has no attribute", node_.attributes.begin()->first));
    }
  }

  std::string Problem(const char* verb, const std::string& name) const {
    return Concat("damaged step description: node '", node_.kind, "' ", verb, " '", name, "'");
  }

 private:
  template <typename Map>
  typename Map::mapped_type Take(Map& map, const std::string& key) {
    auto entry = map.extract(key);
    if (entry.empty()) throw BadStep(Problem("lacks", key));
    return std::move(entry.mapped());
  }

  Node node_;
  FrontendTensors& tensors_;
};

}  // namespace cudnn_jax
