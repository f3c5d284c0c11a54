// Serialized plans on disk. A missing, damaged or read-only store costs time and nothing else.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace cudnn_jax {

class PlanStore {
 public:
  // An empty folder turns the store off.
  explicit PlanStore(std::filesystem::path folder = {}) : folder_(std::move(folder)) {}

  std::optional<std::string> Read(const std::string& key) const;
  void Write(const std::string& key, const std::string& plan) const;

 private:
  std::filesystem::path PathFor(const std::string& key) const;

  std::filesystem::path folder_;
};

}  // namespace cudnn_jax
