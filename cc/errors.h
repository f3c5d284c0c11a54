#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace cudnn_jax {

// The description is damaged, too new, or does not fit the buffers.
struct BadStep : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The description is sound, but cuDNN has no engine for it on this GPU.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A library is missing, or clashes with another.
struct LibraryError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <typename... Parts>
std::string Concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

}  // namespace cudnn_jax
