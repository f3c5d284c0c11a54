#include "step.h"

#include <algorithm>
#include <initializer_list>
#include <limits>
#include <set>

#include "cudnn_frontend/thirdparty/nlohmann/json.hpp"
#include "errors.h"

namespace cudnn_jax {
namespace {

using nlohmann::json;

constexpr size_t kMaxTextBytes = 1 << 23;
constexpr int kMaxDepth = 10;
constexpr size_t kMaxRank = 8;
constexpr int64_t kMaxConstantCount = 1 << 24;
constexpr int64_t kMaxInteger = std::numeric_limits<int64_t>::max();

template <typename... Parts>
void Require(bool condition, const Parts&... problem) {
  if (!condition) throw BadStep(Concat("damaged step description: ", problem...));
}

// Runs `read` on the parsed text, and turns the JSON library's errors into ours.
template <typename Read>
auto ReadJson(std::string_view text, Read read) {
  Require(text.size() <= kMaxTextBytes, "longer than ", kMaxTextBytes, " bytes");
  try {
    return read(json::parse(text, [](int depth, json::parse_event_t, json&) {
      Require(depth <= kMaxDepth, "nested too deeply");
      return true;
    }));
  } catch (const json::exception& error) {
    throw BadStep(Concat("damaged step description: ", error.what()));
  }
}

// An unknown field might change the result, so it is never skipped.
void RequireFields(const json& object, std::initializer_list<std::string_view> fields) {
  for (const auto& [key, value] : object.get_ref<const json::object_t&>()) {
    Require(std::find(fields.begin(), fields.end(), key) != fields.end(), "unknown field '", key,
            "'");
  }
}

const json::array_t& List(const json& object, const char* field) {
  return object.at(field).get_ref<const json::array_t&>();
}

int64_t Integer(const json& value, int64_t low = 0, int64_t high = kMaxInteger) {
  Require(value.is_number_integer(), "expected an integer, got ", value.type_name());
  const bool wraps = value.is_number_unsigned() && value.get<uint64_t>() > uint64_t{kMaxInteger};
  const auto number = value.get<int64_t>();
  Require(!wraps && low <= number && number <= high, value, " is out of range");
  return number;
}

int64_t ElementBytes(const std::string& dtype) {
  if (dtype == "float8_e4m3fn" || dtype == "float8_e5m2" || dtype == "int8") return 1;
  if (dtype == "int64") return 8;
  if (dtype == "bfloat16" || dtype == "float16") return 2;
  Require(dtype == "float32" || dtype == "int32", "unknown dtype '", dtype, "'");
  return 4;
}

int64_t SpannedBytes(const Tensor& tensor) {
  int64_t span = 1;
  bool overflows = false;
  for (size_t axis = tensor.ragged.empty() ? 0 : 1; axis < tensor.dims.size(); ++axis) {
    int64_t reach;
    overflows |= __builtin_mul_overflow(tensor.dims[axis] - 1, tensor.strides[axis], &reach);
    overflows |= __builtin_add_overflow(span, reach, &span);
  }
  overflows |= __builtin_mul_overflow(span, ElementBytes(tensor.dtype), &span);
  overflows |= __builtin_add_overflow(span, tensor.start_byte, &span);
  Require(!overflows, "the size of tensor '", tensor.name, "' overflows");
  return span;
}

Tensor ReadTensor(const json& entry) {
  RequireFields(entry, {"name", "dtype", "dims", "strides", "start", "ragged"});
  Tensor tensor{entry.at("name"), entry.at("dtype"), {}, {}, 0, entry.value("ragged", "")};
  const int64_t start = Integer(entry.value("start", json(0)), 0, kMaxInteger / 8);
  tensor.start_byte = start * ElementBytes(tensor.dtype);
  for (const json& dim : List(entry, "dims")) tensor.dims.push_back(Integer(dim, 1));
  for (const json& stride : List(entry, "strides")) tensor.strides.push_back(Integer(stride));
  const size_t rank = tensor.dims.size();
  Require(0 < rank && rank <= kMaxRank && rank == tensor.strides.size(), "tensor '", tensor.name,
          "' needs 1 to ", kMaxRank, " dims, and as many strides");
  return tensor;
}

Node ReadNode(const json& entry) {
  RequireFields(entry, {"kind", "inputs", "outputs", "attributes", "bodies"});
  Node node{entry.at("kind"), entry.at("inputs"), entry.at("outputs"), {}, {}};
  for (const auto& [name, value] : entry.at("attributes").get_ref<const json::object_t&>()) {
    if (value.is_boolean()) {
      node.attributes[name] = value.get<bool>();
    } else if (value.is_number_float()) {
      node.attributes[name] = value.get<double>();
    } else if (value.is_string()) {
      node.attributes[name] = value.get<std::string>();
    } else if (value.is_array()) {
      std::vector<int64_t> integers;
      for (const json& each : value) integers.push_back(Integer(each, 0, INT32_MAX));
      node.attributes[name] = integers;
    } else {
      node.attributes[name] = Integer(value, -kMaxInteger);
    }
  }
  if (!entry.contains("bodies")) return node;
  for (const json& body : List(entry, "bodies")) {
    RequireFields(body, {"name", "input", "nodes", "output"});
    node.bodies.push_back({body.at("name"), body.at("input"), {}, body.at("output")});
    for (const json& inner : List(body, "nodes"))
      node.bodies.back().nodes.push_back(ReadNode(inner));
  }
  return node;
}

std::string FromHex(const std::string& hex) {
  const auto digit = [](char c) {
    Require(('0' <= c && c <= '9') || ('a' <= c && c <= 'f'), "the binary is not hexadecimal");
    return c <= '9' ? c - '0' : c - 'a' + 10;
  };
  std::string bytes(hex.size() / 2, 0);
  for (size_t i = 0; i < bytes.size(); ++i)
    bytes[i] = digit(hex[2 * i]) * 16 + digit(hex[2 * i + 1]);
  return bytes;
}

Kernel ReadKernel(const json& entry, const Step& step) {
  RequireFields(
      entry, {"name", "binary", "arguments", "grid", "threads", "shared_bytes", "scratch_bytes"});
  Kernel kernel;
  kernel.name = entry.at("name");
  kernel.binary = FromHex(entry.at("binary"));
  for (const json& name : List(entry, "arguments")) {
    const auto tensor = std::find_if(step.tensors.begin(), step.tensors.end(),
                                     [&](const Tensor& each) { return each.name == name; });
    Require(tensor != step.tensors.end(), "the kernel takes the unknown tensor ", name);
    kernel.arguments.push_back(tensor->slot);
  }
  const json::array_t& grid = List(entry, "grid");
  Require(grid.size() == 3, "a grid has 3 sizes");
  for (size_t axis = 0; axis < 3; ++axis) kernel.grid[axis] = Integer(grid[axis], 1, INT32_MAX);
  kernel.threads = Integer(entry.at("threads"), 1, 1024);
  kernel.shared_bytes = Integer(entry.at("shared_bytes"), 0, INT32_MAX);
  kernel.scratch_bytes = Integer(entry.at("scratch_bytes"));
  return kernel;
}

void BindTensorsToBuffers(Step& step) {
  std::map<std::string, std::pair<size_t, int64_t>> slots;
  const auto add = [&](const std::string& name, int64_t bytes) {
    Require(slots.try_emplace(name, slots.size(), bytes).second, "two buffers named '", name, "'");
  };
  for (const Buffer& operand : step.operands) add(operand.name, operand.bytes);
  for (const Buffer& result : step.results) add(result.name, result.bytes);
  for (const Constant& constant : step.constants) add(constant.name, constant.count * 4);

  for (Tensor& tensor : step.tensors) {
    const auto found = slots.extract(tensor.name);
    Require(!found.empty(), "tensor '", tensor.name, "' has no buffer of its own");
    const auto [slot, bytes] = found.mapped();
    Require(SpannedBytes(tensor) <= bytes, "tensor '", tensor.name, "' overruns its buffer");
    tensor.slot = slot;
  }
  Require(slots.empty(), "a buffer has no tensor");
}

void CheckRaggedOffsets(const Step& step) {
  for (const Tensor& tensor : step.tensors) {
    if (tensor.ragged.empty()) continue;
    const auto fits = [&](const Tensor& offsets) {
      return offsets.name == tensor.ragged && offsets.slot < step.operands.size() &&
             offsets.ragged.empty() && offsets.dtype == "int64" &&
             offsets.dims[0] - 1 == tensor.dims[0];
    };
    Require(std::any_of(step.tensors.begin(), step.tensors.end(), fits), "tensor '", tensor.name,
            "' lacks its ragged offsets");
  }
}

void CheckReads(const Node& node, const std::set<std::string>& readable) {
  for (const auto& [port, name] : node.inputs) {
    Require(readable.count(name), "node '", node.kind, "' reads the unknown tensor '", name, "'");
  }
}

void CheckBodies(const Node& node, std::set<std::string> readable,
                 const std::set<std::string>& results) {
  const auto define = [&](const std::string& name) {
    Require(!results.count(name) && readable.insert(name).second, "two tensors named '", name, "'");
  };
  for (const Body& body : node.bodies) {
    define(body.input);
    for (const Node& inner : body.nodes) {
      CheckReads(inner, readable);
      for (const auto& [port, name] : inner.outputs) define(name);
    }
    Require(readable.count(body.output), "body '", body.name, "' has no output");
  }
}

// Nodes read only what exists by then, and write each tensor exactly once.
void CheckDataFlow(const Step& step) {
  std::set<std::string> readable, unwritten;
  for (const Buffer& operand : step.operands) readable.insert(operand.name);
  for (const Constant& constant : step.constants) readable.insert(constant.name);
  for (const Buffer& result : step.results) unwritten.insert(result.name);
  for (const Tensor& tensor : step.virtuals) {
    Require(!readable.count(tensor.name) && unwritten.insert(tensor.name).second,
            "two tensors named '", tensor.name, "'");
    Require(tensor.ragged.empty() && SpannedBytes(tensor), "a virtual tensor cannot be ragged");
  }
  for (const Node& node : step.nodes) {
    CheckReads(node, readable);
    CheckBodies(node, readable, unwritten);
    for (const auto& [port, name] : node.outputs) {
      Require(readable.insert(name).second, "node '", node.kind, "' may not write '", name, "'");
      unwritten.erase(name);
    }
  }
  Require(!step.nodes.empty() && unwritten.empty(), "a result is never written");
}

Step ReadStep(const json& root) {
  const int64_t format = Integer(root.at("format"), 1);
  if (format > kStepFormat) {
    throw BadStep(Concat("this program holds a step of format ", format,
                         ", and this cudnn-jax reads formats up to ", kStepFormat,
                         ". Upgrade cudnn-jax, or export the program again with this version."));
  }
  RequireFields(root, {"format", "operands", "results", "constants", "tensors", "virtuals", "nodes",
                       "excluded", "family", "kernel"});
  Step step;
  for (const json& entry : List(root, "operands")) {
    RequireFields(entry, {"name", "bytes"});
    step.operands.push_back({entry.at("name"), Integer(entry.at("bytes"), 1), false, {}});
  }
  for (const json& entry : List(root, "results")) {
    RequireFields(entry, {"name", "bytes", "zeroed", "alias"});
    Buffer result{entry.at("name"), Integer(entry.at("bytes"), 1), entry.at("zeroed"), {}};
    if (entry.contains("alias")) {
      result.alias = Integer(entry.at("alias"), 0, static_cast<int64_t>(step.operands.size()) - 1);
      Require(step.operands[*result.alias].bytes == result.bytes, "an alias has another size");
    }
    step.results.push_back(result);
  }
  for (const json& entry : List(root, "constants")) {
    RequireFields(entry, {"name", "count", "value"});
    step.constants.push_back(
        {entry.at("name"), Integer(entry.at("count"), 1, kMaxConstantCount),
         static_cast<int32_t>(Integer(entry.at("value"), INT32_MIN, INT32_MAX))});
  }
  for (const json& entry : List(root, "tensors")) step.tensors.push_back(ReadTensor(entry));
  for (const json& entry : List(root, "nodes")) step.nodes.push_back(ReadNode(entry));
  if (root.contains("virtuals")) {
    for (const json& entry : List(root, "virtuals")) step.virtuals.push_back(ReadTensor(entry));
  }
  step.excluded = root.value("excluded", std::vector<std::string>());
  step.family = root.value("family", "");
  Require(!step.results.empty(), "it has no result");
  BindTensorsToBuffers(step);
  CheckRaggedOffsets(step);
  if (root.contains("kernel")) {
    Require(step.nodes.empty(), "it has both nodes and a kernel");
    step.kernel = ReadKernel(root.at("kernel"), step);
  } else {
    CheckDataFlow(step);
  }
  return step;
}

}  // namespace

Step Step::Parse(std::string_view text) {
  Step step = ReadJson(text, ReadStep);
  step.text = text;
  return step;
}

Engine Engine::Parse(std::string_view text) {
  return ReadJson(text, [](const json& root) {
    RequireFields(root, {"platform", "id", "knobs"});
    Engine engine{root.at("platform"), Integer(root.at("id"), 0, INT32_MAX), {}};
    for (const json& knob : List(root, "knobs")) {
      engine.knobs.emplace_back(Integer(knob.at(0), 0, 1023), Integer(knob.at(1), -kMaxInteger));
    }
    return engine;
  });
}

std::string Engine::Text() const {
  return json{{"platform", platform}, {"id", id}, {"knobs", knobs}}.dump();
}

}  // namespace cudnn_jax
