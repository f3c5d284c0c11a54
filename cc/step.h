// A step as plain data. python/cudnn_jax/_runtime/step.py writes this format.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace cudnn_jax {

inline constexpr int64_t kStepFormat = 3;

struct Buffer {
  std::string name;
  int64_t bytes = 0;
  bool zeroed = false;          // Results only: cleared before every launch.
  std::optional<size_t> alias;  // Results only: the operand whose contents it starts with.
};

// Device memory that the plan owns: `count` copies of one int32.
struct Constant {
  std::string name;
  int64_t count = 0;
  int32_t value = 0;
};

// A strided view of the buffer or constant with the same name.
struct Tensor {
  std::string name;
  std::string dtype;
  std::vector<int64_t> dims;
  std::vector<int64_t> strides;
  int64_t start_byte = 0;
  // If set, the operand that holds, in elements, where each entry of the first dimension starts.
  std::string ragged;
  size_t slot = 0;  // Index among the operands, then results, then constants.
};

using Attribute = std::variant<bool, int64_t, double, std::string, std::vector<int64_t>>;

struct Node;

// A function that a node applies to one of its inner values. Its tensors have no memory.
struct Body {
  std::string name;
  std::string input;
  std::vector<Node> nodes;
  std::string output;
};

struct Node {
  std::string kind;
  std::map<std::string, std::string> inputs;   // Port to tensor name.
  std::map<std::string, std::string> outputs;  // Port to tensor name.
  std::map<std::string, Attribute> attributes;
  std::vector<Body> bodies;  // Each may read the tensors of those before it.
};

// A compiled kernel, and how to launch it.
struct Kernel {
  std::string name;
  std::string binary;
  std::vector<size_t> arguments;  // Slots.
  std::array<unsigned, 3> grid = {};
  unsigned threads = 0;
  unsigned shared_bytes = 0;
  int64_t scratch_bytes = 0;
};

// Either `nodes` or a `kernel`.
struct Step {
  std::string text;  // The description it was read from, which is its identity.
  std::vector<Buffer> operands;
  std::vector<Buffer> results;
  std::vector<Constant> constants;
  std::vector<Tensor> tensors;
  std::vector<Tensor> virtuals;  // Values that pass between nodes, and have no memory.
  std::vector<Node> nodes;
  std::vector<std::string> excluded;  // Engines with one of these numerical notes may not run it.
  std::string family;                 // If set, steps of one family share compiled kernels.
  std::optional<Kernel> kernel;

  // Throws BadStep unless every tensor lies inside its buffer. Where a ragged tensor or a page lies
  // is known only at run time, so whoever computes those operands must keep them in range.
  static Step Parse(std::string_view text);
};

// One way to run a step. Ids and knobs mean nothing on another `platform`.
struct Engine {
  std::string platform;
  int64_t id = 0;
  std::vector<std::pair<int64_t, int64_t>> knobs;

  static Engine Parse(std::string_view text);
  std::string Text() const;
};

}  // namespace cudnn_jax
