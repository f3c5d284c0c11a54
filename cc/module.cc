// What Python sees of the runtime. python/cudnn_jax/_runtime/_extension.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "callback.h"
#include "cudnn_graph.h"
#include "errors.h"
#include "handlers.h"
#include "libraries.h"
#include "plan.h"
#include "sequence.h"

namespace nb = nanobind;
using namespace cudnn_jax;

namespace {

nb::dict Stages(XLA_FFI_Handler* execute) {
  nb::dict stages;
  stages["instantiate"] = nb::capsule(reinterpret_cast<void*>(Instantiate));
  stages["initialize"] = nb::capsule(reinterpret_cast<void*>(Initialize));
  stages["execute"] = nb::capsule(reinterpret_cast<void*>(execute));
  return stages;
}

std::vector<std::string> Texts(const std::vector<Engine>& engines) {
  std::vector<std::string> texts;
  for (const Engine& engine : engines) texts.push_back(engine.Text());
  return texts;
}

}  // namespace

NB_MODULE(_extension, module) {
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

  nb::set_leak_warnings(false);  // Caches hold sequences until the process ends.
  nb::exception<BadStep>(module, "BadStep", PyExc_ValueError);
  nb::exception<Refusal>(module, "Refusal");
  nb::exception<LibraryError>(module, "LibraryError", PyExc_OSError);

  module.def("capturable_stages", [] { return Stages(Execute); });
  module.def("scratch_stages", [] { return Stages(ExecuteWithScratch); });
  module.def("state_type", [] {
    nb::dict type;
    type["type_id"] = nb::capsule(CallSiteTypeId());
    type["type_info"] = nb::capsule(CallSiteTypeInfo());
    return type;
  });

  module.def("handler_calling", [](nb::callable function) {
    return nb::capsule(reinterpret_cast<void*>(HandlerCalling(std::move(function))));
  });

  module.def("stop_calling", StopCalling, WithoutGil());

  module.def("set_library_folders", SetLibraryFolders);
  module.def("set_plan_folder", SetPlanFolder);
  module.def("library_paths", [] { return Libraries::Get().paths; }, WithoutGil());
  module.def("platform", [](int device) { return Device::Get(device).platform(); }, WithoutGil());

  module.def(
      "compute_capability", [](int device) { return Device::Get(device).compute_capability(); },
      WithoutGil());

  module.def(
      "plan",
      [](const std::string& step, int device, int64_t workspace_limit) {
        const PlanChoice choice =
            ChoosePlan(Device::Get(device), Step::Parse(step), workspace_limit);
        return std::tuple(choice.engine.Text(), choice.plan->workspace_bytes());
      },
      WithoutGil());
  module.def(
      "build",
      [](const std::string& step, const std::string& engine, int device) {
        return GetPlan(Device::Get(device), Step::Parse(step), Engine::Parse(engine))
            ->workspace_bytes();
      },
      WithoutGil());
  module.def(
      "engines",
      [](const std::string& step, int device) {
        return Texts(Engines(Device::Get(device), Step::Parse(step)));
      },
      WithoutGil());
  module.def(
      "supporting_engines",
      [](const std::string& step, const std::string& device_properties) {
        return Texts(SupportingEngines(Step::Parse(step), device_properties));
      },
      WithoutGil());
  module.def("devices_of", [](const Sequence::Addresses& addresses) {
    std::vector<int> ordinals;
    for (const uintptr_t address : addresses) ordinals.push_back(Device::OrdinalOf(address));
    return ordinals;
  });

  nb::class_<Sequence>(module, "Sequence")
      .def(
          "launch",
          [](Sequence& sequence, const Sequence::Addresses& buffers, uintptr_t stream,
             bool may_capture) {
            sequence.Launch(buffers, reinterpret_cast<CUstream>(stream), may_capture);
          },
          WithoutGil());
  module.def("sequence", [](int device, const std::vector<Sequence::Entry>& entries, size_t buffers,
                            const std::vector<nb::bytes>& constants) {
    std::vector<std::string> copies;
    for (const nb::bytes& bytes : constants) copies.emplace_back(bytes.c_str(), bytes.size());
    nb::gil_scoped_release without_gil;
    return std::make_shared<Sequence>(Device::Get(device), entries, buffers, copies);
  });

  module.def("cache_info", [] {
    const CacheInfo info = GetCacheInfo();
    return std::tuple(info.built, info.loaded, info.hits, info.evictions, info.size,
                      info.build_seconds);
  });
}
