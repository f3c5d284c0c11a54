#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

namespace cudnn_jax {

// A bounded map whose values are made once, however many threads ask. Different keys are made in
// parallel. A failure is not remembered. Whoever holds an evicted value keeps it alive.
template <typename Key, typename Value>
class OnceCache {
 public:
  struct Counts {
    uint64_t hits = 0;
    uint64_t evictions = 0;
    size_t size = 0;
  };

  explicit OnceCache(size_t capacity) : capacity_(capacity) {}

  template <typename Make>
  std::shared_ptr<Value> Get(const Key& key, Make make) {
    std::shared_ptr<Slot> slot;
    std::shared_ptr<Slot> evicted;  // Declared first, so destroyed with no lock held.
    {
      std::lock_guard lock(mutex_);
      auto& entry = slots_[key];
      if (!entry) entry = std::make_shared<Slot>();
      slot = entry;
      slot->last_use = ++clock_;
      if (slots_.size() > capacity_) evicted = EvictOldest();
    }
    std::lock_guard making(slot->mutex);
    if (slot->value) {
      std::lock_guard lock(mutex_);
      ++counts_.hits;
    } else {
      slot->value = make();
    }
    return slot->value;
  }

  Counts counts() const {
    std::lock_guard lock(mutex_);
    return {counts_.hits, counts_.evictions, slots_.size()};
  }

 private:
  struct Slot {
    std::mutex mutex;
    std::shared_ptr<Value> value;
    uint64_t last_use = 0;
  };

  std::shared_ptr<Slot> EvictOldest() {
    const auto oldest = std::min_element(slots_.begin(), slots_.end(), [](auto& a, auto& b) {
      return a.second->last_use < b.second->last_use;
    });
    ++counts_.evictions;
    return std::move(slots_.extract(oldest).mapped());
  }

  const size_t capacity_;
  mutable std::mutex mutex_;
  std::map<Key, std::shared_ptr<Slot>> slots_;
  uint64_t clock_ = 0;
  Counts counts_;
};

}  // namespace cudnn_jax
