#include "cudnn_graph.h"

#include <algorithm>

#include "errors.h"
#include "libraries.h"
#include "nodes/attention.h"

void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace cudnn_jax {
namespace {

using fe::graph::Graph;

template <typename Error = Refusal>
void Check(fe::error_t status) {
  if (status.is_bad()) throw Error(status.get_message());
}

std::shared_ptr<Graph> NewGraph() {
  [[maybe_unused]] static void* const loaded = fe::cudnn_dlhandle = Libraries::Get().cudnn;
  return std::make_shared<Graph>();
}

int64_t Uid(const Tensor& tensor) { return static_cast<int64_t>(tensor.slot) + 1; }

void AddNode(Graph& graph, const Node& node, FrontendTensors& tensors) {
  static const auto* builders = new std::map<std::string, void (*)(Graph&, NodeReader&)>{
      {"sdpa", AddSdpa},
      {"sdpa_backward", AddSdpaBackward},
      {"sdpa_fp8", AddSdpaFp8},
      {"sdpa_fp8_backward", AddSdpaFp8Backward},
  };
  const auto builder = builders->find(node.kind);
  if (builder == builders->end()) {
    throw BadStep(Concat("damaged step description: unknown node '", node.kind, "'"));
  }
  NodeReader reader(node, tensors);
  builder->second(graph, reader);
  reader.RequireAllRead();
}

std::shared_ptr<Graph> Translate(const Step& step, std::shared_ptr<Graph> graph = NewGraph()) {
  graph->set_io_data_type(DataType(step.tensors.front().dtype))
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  FrontendTensors tensors;
  for (const Tensor& tensor : step.tensors) {
    auto attributes = fe::graph::Tensor_attributes()
                          .set_name(tensor.name)
                          .set_uid(Uid(tensor))
                          .set_data_type(DataType(tensor.dtype))
                          .set_dim(tensor.dims)
                          .set_stride(tensor.strides);
    const bool is_result = tensor.slot >= step.operands.size() &&
                           tensor.slot < step.operands.size() + step.results.size();
    // A result joins the graph through the node that writes it.
    tensors[tensor.name] = is_result ? std::make_shared<fe::graph::Tensor_attributes>(attributes)
                                     : graph->tensor(attributes);
  }
  for (const Tensor& tensor : step.tensors) {
    if (!tensor.ragged.empty()) tensors[tensor.name]->set_ragged_offset(tensors[tensor.ragged]);
  }
  for (const Node& node : step.nodes) AddNode(*graph, node, tensors);
  return graph;
}

std::optional<Engine> EngineAt(Graph& graph, int64_t index) {
  Engine engine;
  std::unordered_map<fe::KnobType_t, int64_t> knobs;
  if (graph.get_engine_and_knobs_at_index(index, engine.id, knobs).is_bad()) return std::nullopt;
  for (const auto& [type, value] : knobs) {
    // The back end's numbers are stable; the frontend's change with its version.
    cudnnBackendKnobType_t number;
    if (fe::convert_to_backend_knob_type(type, number) != CUDNN_STATUS_SUCCESS) return std::nullopt;
    engine.knobs.emplace_back(number, value);
  }
  std::sort(engine.knobs.begin(), engine.knobs.end());
  return engine;
}

std::vector<Engine> QueryEngines(Graph& graph) {
  Check(graph.create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}));
  Check(graph.check_support());
  std::vector<Engine> engines;
  for (int64_t index = 0; index < graph.get_execution_plan_count(); ++index) {
    if (auto engine = EngineAt(graph, index)) engines.push_back(*engine);
  }
  if (engines.empty()) throw Refusal("cuDNN offers no engine that can be recorded");
  return engines;
}

}  // namespace

std::vector<Engine> SupportingEngines(const Step& step, cudnnHandle_t handle) {
  const auto graph = Translate(step);
  Check(graph->validate());
  Check(graph->build_operation_graph(handle));
  return QueryEngines(*graph);
}

std::vector<Engine> SupportingEngines(const Step& step, const std::string& device_properties) {
  const auto graph = NewGraph();
  auto properties = std::make_shared<fe::DeviceProperties>();
  Check<std::invalid_argument>(
      properties->deserialize({device_properties.begin(), device_properties.end()}));
  graph->set_device_properties(properties);
  graph->set_sm_version(nlohmann::json::parse(device_properties).at("deviceVer").get<int>() / 10);
  Translate(step, graph);  // Only now: each node copies the graph's SM version when it is made.
  Check(graph->validate());
  Check(graph->build_operation_graph());
  return QueryEngines(*graph);
}

CudnnGraph CudnnGraph::Build(const Step& step, const Engine& engine, cudnnHandle_t handle) {
  std::unordered_map<fe::KnobType_t, int64_t> knobs;
  for (const auto& [number, value] : engine.knobs) {
    knobs[fe::convert_from_backend_knob_type(static_cast<cudnnBackendKnobType_t>(number))] = value;
  }
  auto graph = Translate(step);
  Check(graph->validate());
  Check(graph->build_operation_graph(handle));
  Check(graph->create_execution_plan(engine.id, knobs));
  Check(graph->check_support());
  Check(graph->build_plans());
  return CudnnGraph(std::move(graph));
}

std::optional<CudnnGraph> CudnnGraph::Deserialize(const std::string& bytes, cudnnHandle_t handle) {
  auto graph = NewGraph();
  try {
    // The warm-up is off because it allocates.
    Check(graph->deserialize(handle, std::vector<uint8_t>(bytes.begin(), bytes.end()),
                             /*enforce_precompiled=*/false, /*run_warmup=*/false));
  } catch (const std::exception&) {
    return std::nullopt;
  }
  return CudnnGraph(std::move(graph));
}

std::optional<std::string> CudnnGraph::Serialize() const {
  std::vector<uint8_t> bytes;
  try {
    Check(graph_->serialize(bytes, /*serialize_structure=*/false));
  } catch (const std::exception&) {
    return std::nullopt;
  }
  return std::string(bytes.begin(), bytes.end());
}

int64_t CudnnGraph::workspace_bytes() const {
  int64_t bytes = 0;
  Check<std::runtime_error>(graph_->get_workspace_size(bytes));
  return bytes;
}

void CudnnGraph::Execute(const Step& step, cudnnHandle_t handle, const std::vector<void*>& slots,
                         void* workspace) const {
  std::unordered_map<int64_t, void*> addresses;
  for (const Tensor& tensor : step.tensors) {
    addresses[Uid(tensor)] = static_cast<char*>(slots[tensor.slot]) + tensor.start_byte;
  }
  Check<std::runtime_error>(graph_->execute(handle, addresses, workspace));
}

}  // namespace cudnn_jax
