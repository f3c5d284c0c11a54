#include "cudnn_graph.h"

#include <algorithm>

#include "errors.h"
#include "libraries.h"
#include "nodes/attention.h"
#include "nodes/norms.h"
#include "nodes/products.h"
#include "once_cache.h"

void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace cudnn_jax {
namespace {

// What the frontend allows only to a subclass.
struct Graph : fe::graph::Graph {
  bool MayRun(int64_t index) { return plans.check_support_at_index(index).is_good(); }

  // By itself it passes the cache on only to the plans that its heuristics suggest.
  void ShareKernels(const std::shared_ptr<fe::KernelCache>& kernels) {
    set_kernel_cache(kernels);
    plans.set_kernel_cache(kernels);
  }
};

// Kernels that were compiled for any shape of one family of steps, on one device.
struct Family {
  std::mutex mutex;
  std::shared_ptr<fe::KernelCache> kernels = std::make_shared<fe::KernelCache>();
};

constexpr size_t kCachedFamilies = 256;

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
  static const auto* builders = new std::map<std::string, void (*)(fe::graph::Graph&, NodeReader&)>{
      {"conv", AddConvolution},
      {"conv_data_gradient", AddConvolution},
      {"conv_weight_gradient", AddConvolution},
      {"grouped_matmul", AddGroupedMatmul},
      {"matmul", AddMatmul},
      {"norm", AddNorm},
      {"norm_backward", AddNormBackward},
      {"pool", AddPool},
      {"reduce", AddReduction},
      {"sdpa", AddSdpa},
      {"sdpa_backward", AddSdpaBackward},
      {"sdpa_fp8", AddSdpaFp8},
      {"sdpa_fp8_backward", AddSdpaFp8Backward},
  };
  const auto builder = builders->find(node.kind);
  NodeReader reader(node, tensors);
  (builder == builders->end() ? AddPointwise : builder->second)(graph, reader);
  reader.RequireAllRead();
}

fe::graph::Tensor_attributes Attributes(const Tensor& tensor) {
  return fe::graph::Tensor_attributes()
      .set_name(tensor.name)
      .set_data_type(DataType(tensor.dtype))
      .set_dim(tensor.dims)
      .set_stride(tensor.strides);
}

std::shared_ptr<Graph> Translate(const Step& step, std::shared_ptr<Graph> graph = NewGraph()) {
  graph->set_io_data_type(DataType(step.tensors.front().dtype))
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  FrontendTensors tensors;
  for (const Tensor& tensor : step.tensors) {
    const auto attributes = Attributes(tensor).set_uid(Uid(tensor));
    const bool is_result = tensor.slot >= step.operands.size() &&
                           tensor.slot < step.operands.size() + step.results.size();
    // A result joins the graph through the node that writes it.
    tensors[tensor.name] = is_result ? std::make_shared<fe::graph::Tensor_attributes>(attributes)
                                     : graph->tensor(attributes);
  }
  for (const Tensor& tensor : step.tensors) {
    if (!tensor.ragged.empty()) tensors[tensor.name]->set_ragged_offset(tensors[tensor.ragged]);
  }
  for (const Tensor& tensor : step.virtuals) {
    tensors[tensor.name] = std::make_shared<fe::graph::Tensor_attributes>(Attributes(tensor));
  }
  if (!step.family.empty()) graph->set_dynamic_shape_enabled(true);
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

void Exclude(const Step& step, Graph& graph) {
  using Note = fe::NumericalNote_t;
  static const auto* notes = new std::map<std::string, std::vector<Note>>{
      {"tensor_cores", {Note::TENSOR_CORE}},
      {"nondeterministic", {Note::NONDETERMINISTIC}},
      {"low_precision",
       {Note::DOWN_CONVERT_INPUTS, Note::REDUCED_PRECISION_REDUCTION, Note::FFT, Note::WINOGRAD}},
  };
  for (const std::string& name : step.excluded) {
    const auto found = notes->find(name);
    if (found == notes->end()) {
      throw BadStep(Concat("damaged step description: cannot exclude '", name, "'"));
    }
    graph.deselect_numeric_notes(found->second);
  }
}

std::vector<Engine> QueryEngines(const Step& step, Graph& graph) {
  // A family shares one kernel only if its engine does not depend on the sizes.
  using Modes = std::vector<fe::HeurMode_t>;
  Check(graph.create_execution_plans(step.family.empty()
                                         ? Modes{fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}
                                         : Modes{fe::HeurMode_t::FALLBACK}));
  Check(graph.check_support());
  Exclude(step, graph);
  std::vector<Engine> engines;
  for (int64_t index = 0; index < graph.get_execution_plan_count(); ++index) {
    const auto engine = graph.MayRun(index) ? EngineAt(graph, index) : std::nullopt;
    const auto is_same = [&](const Engine& other) {
      return other.id == engine->id && other.knobs == engine->knobs;
    };
    if (engine && std::none_of(engines.begin(), engines.end(), is_same)) engines.push_back(*engine);
  }
  if (engines.empty()) {
    throw Refusal(step.excluded.empty()
                      ? "cuDNN offers no engine that can be recorded"
                      : "its engines are nondeterministic, or less precise than was asked");
  }
  return engines;
}

}  // namespace

std::vector<Engine> SupportingEngines(const Step& step, cudnnHandle_t handle) {
  const auto graph = Translate(step);
  Check(graph->validate());
  Check(graph->build_operation_graph(handle));
  return QueryEngines(step, *graph);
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
  return QueryEngines(step, *graph);
}

CudnnGraph CudnnGraph::Build(const Step& step, const Engine& engine, int device,
                             cudnnHandle_t handle) {
  static auto* families = new OnceCache<std::pair<int, std::string>, Family>(kCachedFamilies);
  std::unordered_map<fe::KnobType_t, int64_t> knobs;
  for (const auto& [number, value] : engine.knobs) {
    knobs[fe::convert_from_backend_knob_type(static_cast<cudnnBackendKnobType_t>(number))] = value;
  }
  auto graph = Translate(step);
  std::shared_ptr<Family> family;
  std::unique_lock<std::mutex> lock;
  if (!step.family.empty()) {
    family = families->Get({device, step.family}, [] { return std::make_shared<Family>(); });
    lock = std::unique_lock(family->mutex);
    graph->ShareKernels(family->kernels);
  }
  Check(graph->validate());
  Check(graph->build_operation_graph(handle));
  Check(graph->create_execution_plan(engine.id, knobs));
  Exclude(step, *graph);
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
