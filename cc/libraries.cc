#include "libraries.h"

#include <dlfcn.h>
#include <link.h>

#include <cstdlib>
#include <filesystem>
#include <mutex>

#include "errors.h"

namespace cudnn_jax {
namespace {

namespace fs = std::filesystem;

constexpr size_t kOldestCudnn = 91100;
constexpr char kCudnnCure[] = "Install it with: pip install 'cudnn-jax[cuda13]' (or [cuda12]).";
constexpr char kRuntimeVariable[] = "CUDNN_FRONTEND_CUDART_LIB_NAME";

struct SearchPath {
  std::mutex mutex;
  std::vector<std::string> folders;
};

SearchPath& GlobalSearchPath() {
  static auto* path = new SearchPath;
  return *path;
}

std::string VersionText(size_t version) {
  return Concat(version / 10000, ".", version / 100 % 100, ".", version % 100);
}

fs::path PathOf(void* library) {
  link_map* map = nullptr;
  if (dlinfo(library, RTLD_DI_LINKMAP, &map) != 0) throw LibraryError(dlerror());
  return map->l_name;
}

// The copy that the process already has (JAX's), else the first in `folders`, else the system's.
void* Open(const std::string& name, const std::vector<std::string>& folders,
           const std::string& cure, Libraries& found) {
  void* library = dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  for (auto folder = folders.begin(); !library && folder != folders.end(); ++folder) {
    library = dlopen((fs::path(*folder) / name).c_str(), RTLD_LAZY);
  }
  if (!library) library = dlopen(name.c_str(), RTLD_LAZY);
  if (!library) throw LibraryError(Concat("cannot load ", name, " (", dlerror(), "). ", cure));
  found.paths[name] = PathOf(library);
  return library;
}

// libcudnn opens its parts by name, so LD_LIBRARY_PATH could hand it those of another version.
void OpenCudnnParts(Libraries& found) {
  const fs::path main = PathOf(found.cudnn);
  for (const std::string part : {"graph", "engines_runtime_compiled", "engines_precompiled",
                                 "engines_tensor_ir", "heuristic"}) {
    const std::string name = "libcudnn_" + part + ".so.9";
    const fs::path own = main.parent_path() / name;
    const bool required = part == "graph" || part == "engines_runtime_compiled";
    if (!required && !fs::exists(own)) continue;
    const fs::path loaded = PathOf(Open(name, {main.parent_path()}, kCudnnCure, found));
    std::error_code ignored;
    // Copies of one release have one size; these parts export no version to compare.
    if (fs::exists(own) && fs::file_size(own, ignored) != fs::file_size(loaded, ignored)) {
      throw LibraryError(Concat("two cuDNN installations are mixed: ", main.string(), " and ",
                                loaded.string(), ". Remove ", loaded.parent_path().string(),
                                " from LD_LIBRARY_PATH, or uninstall one of them."));
    }
  }
}

Libraries Load(const std::vector<std::string>& folders) {
  Libraries found;
  found.driver = Open("libcuda.so.1", {}, "Install NVIDIA's driver.", found);
  found.cudnn = Open("libcudnn.so.9", folders, kCudnnCure, found);
  OpenCudnnParts(found);
  const size_t version = Symbol<size_t()>(found.cudnn, "cudnnGetVersion")();
  found.cudnn_version = VersionText(version);
  if (version < kOldestCudnn) {
    throw LibraryError(Concat(found.paths["libcudnn.so.9"], " is cuDNN ", found.cudnn_version,
                              ", and cudnn-jax needs ", VersionText(kOldestCudnn), " or later. ",
                              kCudnnCure));
  }

  found.cuda_major = Symbol<size_t()>(found.cudnn, "cudnnGetCudartVersion")() / 1000;
  const std::string cure =
      Concat("Install it with: pip install 'cudnn-jax[cuda", found.cuda_major, "]'.");
  for (const char* stem : {"libcudart", "libnvrtc", "libcublasLt"}) {
    Open(Concat(stem, ".so.", found.cuda_major), folders, cure, found);
  }
  // Left alone, the frontend takes CUDA 12's runtime whenever it can see one.
  setenv(kRuntimeVariable, Concat("libcudart.so.", found.cuda_major).c_str(), /*replace=*/0);
  return found;
}

}  // namespace

void SetLibraryFolders(std::vector<std::string> folders) {
  SearchPath& path = GlobalSearchPath();
  std::lock_guard lock(path.mutex);
  path.folders = std::move(folders);
}

const Libraries& Libraries::Get() {
  static const Libraries* libraries = [] {
    SearchPath& path = GlobalSearchPath();
    std::lock_guard lock(path.mutex);
    return new Libraries(Load(path.folders));
  }();
  return *libraries;
}

void* FindSymbol(void* library, const char* name) {
  if (void* symbol = dlsym(library, name)) return symbol;
  throw LibraryError(
      Concat(PathOf(library).string(), " has no ", name, ": it is too old, or damaged."));
}

}  // namespace cudnn_jax
