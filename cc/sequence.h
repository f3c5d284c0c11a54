// Several plans, launched in turn for a caller other than XLA.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "plan.h"

namespace cudnn_jax {

class Sequence : public std::enable_shared_from_this<Sequence> {
 public:
  // A buffer and an offset in bytes. The caller's buffers come first, and then the constants.
  using Place = std::pair<size_t, int64_t>;
  // A step, its engine, and the places of its operands, its results and its workspace.
  using Entry = std::tuple<std::string, std::string, std::vector<Place>>;
  using Addresses = std::vector<uintptr_t>;

  Sequence(Device& device, const std::vector<Entry>& entries, size_t buffers,
           const std::vector<std::string>& constants);
  ~Sequence();

  // Only enqueues. If `stream` is being captured, the sequence lives until the process ends.
  // With `may_capture`, it makes graphs of its own for addresses that come again.
  void Launch(const Addresses& buffers, CUstream stream, bool may_capture);

 private:
  struct Replay {
    uint64_t sightings = 0;
    std::shared_ptr<CUgraphExec_st> graph;
  };

  void LaunchEach(const Addresses& buffers, CUstream stream) const;
  CUgraphExec GraphFor(const Addresses& buffers, bool may_capture);

  Device& device_;
  size_t buffers_;
  std::vector<std::pair<std::shared_ptr<const Plan>, std::vector<Place>>> launches_;
  std::vector<std::shared_ptr<void>> constants_;
  bool is_one_kernel_ = false;
  std::mutex mutex_;  // Guards the fields below.
  std::map<Addresses, Replay> replays_;
  uint64_t sightings_needed_ = 2;
  std::shared_ptr<Sequence> pinned_;
};

}  // namespace cudnn_jax
