#include "sequence.h"

#include "errors.h"

namespace cudnn_jax {
namespace {

constexpr size_t kReplays = 256;

}  // namespace

Sequence::Sequence(Device& device, const std::vector<Entry>& entries, size_t buffers,
                   const std::vector<std::string>& constants)
    : device_(device), buffers_(buffers) {
  for (const auto& [text, engine, places] : entries) {
    const Step step = Step::Parse(text);
    bool fits = places.size() == step.operands.size() + step.results.size() + 1;
    for (const Place& place : places) fits &= place.first < buffers + constants.size();
    if (!fits) throw BadStep("a step's places do not fit its buffers");
    launches_.emplace_back(GetPlan(device, step, Engine::Parse(engine)), places);
    is_one_kernel_ = entries.size() == 1 && step.kernel;
  }
  const auto active = device.Activate();
  for (const std::string& bytes : constants) constants_.push_back(device.AllocateCopy(bytes));
}

Sequence::~Sequence() {
  try {
    const auto active = device_.Activate();
    replays_.clear();
    constants_.clear();
  } catch (const std::exception&) {
    // CUDA has shut down, and has freed everything itself.
  }
}

void Sequence::Launch(const Addresses& buffers, CUstream stream, bool may_capture) {
  if (buffers.size() != buffers_) {
    throw BadStep(Concat("it takes ", buffers_, " buffers, and has ", buffers.size()));
  }
  const auto active = device_.Activate();
  std::lock_guard lock(mutex_);
  if (Device::IsCapturing(stream)) {
    pinned_ = shared_from_this();  // The caller's graph uses our kernels and constants.
  } else if (const CUgraphExec graph = GraphFor(buffers, may_capture)) {
    return Device::Launch(graph, stream);
  }
  LaunchEach(buffers, stream);
}

void Sequence::LaunchEach(const Addresses& buffers, CUstream stream) const {
  for (const auto& [plan, places] : launches_) {
    std::vector<void*> addresses;
    for (const auto& [buffer, offset] : places) {
      void* start = buffer < buffers_ ? reinterpret_cast<void*>(buffers[buffer])
                                      : constants_[buffer - buffers_].get();
      addresses.push_back(static_cast<char*>(start) + offset);
    }
    void* workspace = addresses.back();
    addresses.pop_back();
    plan->Launch(stream, std::move(addresses), workspace);
  }
}

// A loop meets the same addresses again, and a graph takes the host less time than cuDNN does.
CUgraphExec Sequence::GraphFor(const Addresses& buffers, bool may_capture) {
  if (is_one_kernel_ || launches_.empty()) return nullptr;
  if (replays_.size() == kReplays && !replays_.count(buffers)) {
    // Addresses keep changing, so fewer of them should cost a capture.
    replays_.clear();
    sightings_needed_ += sightings_needed_ < kReplays ? sightings_needed_ : 0;
  }
  Replay& replay = replays_[buffers];
  if (may_capture && ++replay.sightings == sightings_needed_) {
    replay.graph = Device::Capture([&](CUstream stream) { LaunchEach(buffers, stream); });
  }
  return replay.graph.get();
}

}  // namespace cudnn_jax
