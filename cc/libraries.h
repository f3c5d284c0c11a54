// Opens NVIDIA's libraries at run time: the extension links none of them.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace cudnn_jax {

// Where NVIDIA's wheels keep their libraries. Takes effect until the first successful load.
void SetLibraryFolders(std::vector<std::string> folders);

struct Libraries {
  void* driver = nullptr;
  void* cudnn = nullptr;
  std::string cudnn_version;
  int cuda_major = 0;
  std::map<std::string, std::string> paths;

  // Loads all that cuDNN will want, so that a missing file is a LibraryError and not an abort.
  static const Libraries& Get();
};

void* FindSymbol(void* library, const char* name);

template <typename Function>
Function* Symbol(void* library, const char* name) {
  return reinterpret_cast<Function*>(FindSymbol(library, name));
}

}  // namespace cudnn_jax
