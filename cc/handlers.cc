#include "handlers.h"

#include <memory>
#include <optional>

#include "errors.h"
#include "once_cache.h"
#include "plan.h"
#include "xla/ffi/api/ffi.h"

namespace cudnn_jax {
namespace {

namespace ffi = xla::ffi;

constexpr size_t kWorkspaceAlignment = 256;

// One custom call of one executable. It is shared by all devices, and keeps their plans alive.
class CallSite {
 public:
  static inline ffi::TypeId id = {};

  CallSite(std::string_view step, std::string_view engine, int64_t workspace_bytes)
      : step_(Step::Parse(step)), workspace_bytes_(workspace_bytes) {
    if (!engine.empty()) engine_ = Engine::Parse(engine);
  }

  const Step& step() const { return step_; }

  const Plan& PlanFor(int ordinal) {
    return *plans_.Get(ordinal, [&] { return Prepare(Device::Get(ordinal)); });
  }

 private:
  std::shared_ptr<const Plan> Prepare(Device& device) const {
    if (!engine_) return ChoosePlan(device, step_).plan;
    if (engine_->platform == device.platform()) return GetPlan(device, step_, *engine_);
    try {
      return ChoosePlan(device, step_, workspace_bytes_).plan;
    } catch (const Refusal& refusal) {
      throw Refusal(Concat("this program was lowered for ", engine_->platform,
                           ", and cannot run on ", device.platform(), ": ", refusal.what(),
                           ". Lower or export it again here, or on a machine with no GPU."));
    }
  }

  Step step_;
  std::optional<Engine> engine_;
  int64_t workspace_bytes_;
  OnceCache<int, const Plan> plans_{SIZE_MAX};
};

// No exception may cross into XLA.
template <typename Body>
ffi::Error Guarded(Body body) {
  const auto error = [](ffi::ErrorCode code, const char* text) {
    return ffi::Error(code, Concat("cudnn-jax: ", text));
  };
  try {
    body();
    return ffi::Error::Success();
  } catch (const BadStep& bad) {
    return error(ffi::ErrorCode::kInvalidArgument, bad.what());
  } catch (const Refusal& refusal) {
    return error(ffi::ErrorCode::kUnimplemented, refusal.what());
  } catch (const LibraryError& missing) {
    return error(ffi::ErrorCode::kFailedPrecondition, missing.what());
  } catch (const std::exception& other) {
    return error(ffi::ErrorCode::kInternal, other.what());
  } catch (...) {
    return error(ffi::ErrorCode::kInternal, "unknown exception");
  }
}

template <typename Value>
Value Unwrap(ffi::ErrorOr<Value> value) {
  if (value.has_error()) throw BadStep(value.error().message());
  return *value;
}

// Sizes are compared in bytes: that is all that memory safety needs.
std::vector<void*> CheckedBuffers(const Step& step, ffi::RemainingArgs operands,
                                  ffi::RemainingRets results, size_t extra_results) {
  if (operands.size() != step.operands.size() ||
      results.size() != step.results.size() + extra_results) {
    throw BadStep(Concat("the step takes ", step.operands.size(), " operands and ",
                         step.results.size() + extra_results, " results, and the call has ",
                         operands.size(), " and ", results.size()));
  }
  std::vector<void*> addresses;
  const auto add = [&](const Buffer& declared, const ffi::AnyBuffer& given) {
    if (static_cast<int64_t>(given.size_bytes()) != declared.bytes) {
      throw BadStep(Concat("buffer '", declared.name, "' has ", given.size_bytes(),
                           " bytes, and the step expects ", declared.bytes));
    }
    addresses.push_back(given.untyped_data());
  };
  for (size_t i = 0; i < step.operands.size(); ++i) {
    add(step.operands[i], Unwrap(operands.get<ffi::AnyBuffer>(i)));
  }
  for (size_t i = 0; i < step.results.size(); ++i) {
    add(step.results[i], *Unwrap(results.get<ffi::AnyBuffer>(i)));
  }
  return addresses;
}

ffi::ErrorOr<std::unique_ptr<CallSite>> InstantiateSite(std::string_view step,
                                                        std::string_view engine,
                                                        int64_t workspace_bytes) {
  std::unique_ptr<CallSite> site;
  ffi::Error error =
      Guarded([&] { site = std::make_unique<CallSite>(step, engine, workspace_bytes); });
  if (error.failure()) return ffi::Unexpected(std::move(error));
  return site;
}

ffi::Error InitializeSite(CallSite* site, int32_t device, ffi::RemainingArgs, ffi::RemainingRets,
                          ffi::Dictionary) {
  return Guarded([&] { site->PlanFor(device); });
}

ffi::Error ExecuteSite(CallSite* site, int32_t device, CUstream stream, ffi::RemainingArgs operands,
                       ffi::RemainingRets results, ffi::Dictionary) {
  return Guarded([&] {
    std::vector<void*> buffers = CheckedBuffers(site->step(), operands, results, 1);
    const auto workspace = *Unwrap(results.get<ffi::AnyBuffer>(results.size() - 1));
    const Plan& plan = site->PlanFor(device);
    if (static_cast<int64_t>(workspace.size_bytes()) < plan.workspace_bytes()) {
      throw BadStep(Concat("the workspace has ", workspace.size_bytes(),
                           " bytes, and the plan needs ", plan.workspace_bytes()));
    }
    plan.Launch(stream, std::move(buffers), workspace.untyped_data());
  });
}

ffi::Error ExecuteSiteWithScratch(CallSite* site, int32_t device, CUstream stream,
                                  ffi::ScratchAllocator scratch, ffi::RemainingArgs operands,
                                  ffi::RemainingRets results, ffi::Dictionary) {
  return Guarded([&] {
    std::vector<void*> buffers = CheckedBuffers(site->step(), operands, results, 0);
    const Plan& plan = site->PlanFor(device);
    // XLA refuses to promise this much alignment, so we ask for room to align it ourselves.
    size_t room = plan.workspace_bytes() + kWorkspaceAlignment;
    std::optional<void*> workspace = scratch.Allocate(room);
    if (!workspace) {
      throw std::runtime_error(
          Concat("out of memory for a workspace of ", plan.workspace_bytes(), " bytes"));
    }
    plan.Launch(stream, std::move(buffers),
                std::align(kWorkspaceAlignment, plan.workspace_bytes(), *workspace, room));
  });
}

XLA_FFI_DEFINE_HANDLER(kInstantiate, InstantiateSite,
                       ffi::Ffi::BindInstantiate()
                           .Attr<std::string_view>("step")
                           .Attr<std::string_view>("engine")
                           .Attr<int64_t>("workspace_bytes"));

XLA_FFI_DEFINE_HANDLER(kInitialize, InitializeSite,
                       ffi::Ffi::BindInitialize()
                           .Ctx<ffi::State<CallSite>>()
                           .Ctx<ffi::DeviceOrdinal>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs());

XLA_FFI_DEFINE_HANDLER(kExecute, ExecuteSite,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::State<CallSite>>()
                           .Ctx<ffi::DeviceOrdinal>()
                           .Ctx<ffi::PlatformStream<CUstream>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs(),
                       {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER(kExecuteWithScratch, ExecuteSiteWithScratch,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::State<CallSite>>()
                           .Ctx<ffi::DeviceOrdinal>()
                           .Ctx<ffi::PlatformStream<CUstream>>()
                           .Ctx<ffi::ScratchAllocator>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs());

}  // namespace

XLA_FFI_TypeId* CallSiteTypeId() { return &CallSite::id; }

const XLA_FFI_TypeInfo* CallSiteTypeInfo() {
  static constexpr XLA_FFI_TypeInfo info = ffi::MakeTypeInfo<CallSite>();
  return &info;
}

XLA_FFI_Error* Instantiate(XLA_FFI_CallFrame* frame) { return kInstantiate(frame); }
XLA_FFI_Error* Initialize(XLA_FFI_CallFrame* frame) { return kInitialize(frame); }
XLA_FFI_Error* Execute(XLA_FFI_CallFrame* frame) { return kExecute(frame); }
XLA_FFI_Error* ExecuteWithScratch(XLA_FFI_CallFrame* frame) { return kExecuteWithScratch(frame); }

}  // namespace cudnn_jax
