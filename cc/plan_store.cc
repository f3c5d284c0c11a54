#include "plan_store.h"

#include <cstdint>
#include <cstdio>
#include <fstream>
#include <random>
#include <sstream>
#include <string_view>

#include "errors.h"

namespace cudnn_jax {
namespace {

constexpr int kStoreFormat = 1;
constexpr size_t kDigestSize = 16;

// FNV-1a. It names files and detects damage; the whole key is compared besides.
std::string Digest(std::string_view bytes) {
  unsigned long long hash = 0xcbf29ce484222325;
  for (const unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  char hex[kDigestSize + 1];
  std::snprintf(hex, sizeof hex, "%016llx", hash);
  return hex;
}

// A file is this header, the plan's digest, and the plan.
std::string Header(const std::string& key) {
  return Concat("cudnn-jax plan ", kStoreFormat, "\n", key, "\n");
}

}  // namespace

std::filesystem::path PlanStore::PathFor(const std::string& key) const {
  return folder_ / (Digest(Header(key)) + ".plan");
}

std::optional<std::string> PlanStore::Read(const std::string& key) const {
  if (folder_.empty()) return std::nullopt;
  std::ostringstream contents;
  contents << std::ifstream(PathFor(key), std::ios::binary).rdbuf();
  const std::string file = contents.str(), header = Header(key);
  if (file.size() < header.size() + kDigestSize || file.compare(0, header.size(), header) != 0) {
    return std::nullopt;
  }
  std::string plan = file.substr(header.size() + kDigestSize);
  if (file.compare(header.size(), kDigestSize, Digest(plan)) != 0) return std::nullopt;
  return plan;
}

void PlanStore::Write(const std::string& key, const std::string& plan) const {
  if (folder_.empty()) return;
  std::error_code error;
  std::filesystem::create_directories(folder_, error);
  std::random_device random;
  const std::filesystem::path path = PathFor(key);
  const std::filesystem::path draft = Concat(path.string(), ".", random(), "-", random());
  std::ofstream file(draft, std::ios::binary);
  file << Header(key) << Digest(plan) << plan;
  file.close();
  if (file) std::filesystem::rename(draft, path, error);
  if (!file || error) std::filesystem::remove(draft, error);
}

}  // namespace cudnn_jax
