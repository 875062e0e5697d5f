#include "nccl/library.hpp"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <span>
#include <vector>

#include "base/os/process.hpp"
#include "base/text.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::nccl {
namespace {

constexpr const char* stand_in_mark = "ncclWorksOnHostMemory";

bool is_stand_in(void* handle) { return dlsym(handle, stand_in_mark) != nullptr; }

bool is_drop_in(void* handle) { return dlsym(handle, "peerheapIsDropIn") != nullptr; }

/// Those that are loaded, and then those that the loader would have found for any library of the process.
std::vector<std::string> files_that_may_be_nccl() {
  std::vector<std::string> loaded;
  dl_iterate_phdr(
      [](dl_phdr_info* info, std::size_t /*size*/, void* names) {
        static_cast<std::vector<std::string>*>(names)->emplace_back(info->dlpi_name);
        return 0;
      },
      &loaded);
  std::vector<std::string> files;
  std::ranges::copy_if(loaded, std::back_inserter(files),
                       [](const std::string& file) { return file.find("/libnccl.so") != std::string::npos; });
  // PyTorch needs its own release, to which its RPATH leads.
  std::ranges::stable_partition(loaded, [](const std::string& file) { return file.ends_with("/libtorch_cuda.so"); });
  for (const std::string& file : loaded) {
    void* handle = dlopen(file.empty() ? nullptr : file.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    Dl_serinfo sizes{};
    if (handle == nullptr || dlinfo(handle, RTLD_DI_SERINFOSIZE, &sizes) != 0) continue;
    std::vector<Dl_serinfo> room((sizes.dls_size / sizeof(sizes)) + 1, sizes);
    dlinfo(handle, RTLD_DI_SERINFO, room.data());
    for (const Dl_serpath& folder : std::span(&room.front().dls_serpath[0], sizes.dls_cnt))
      files.push_back(text(folder.dls_name, "/libnccl.so.2"));
    dlclose(handle);
  }
  files.emplace_back("libnccl.so");  // the loader's cache has no other name that the drop-in does not
  return files;
}

void* open_nccl(const std::string& file, DropIn drop_in) {
  void* handle = dlopen(file.c_str(), RTLD_NOW);
  if (handle == nullptr) {
    throw Error(text("NCCL cannot be loaded: ", dlerror(),  // NOLINT(concurrency-mt-unsafe): glibc's is per thread
                     ". Put it on LD_LIBRARY_PATH, or name it in PEERHEAP_NCCL_LIBRARY"));
  }
  if (drop_in == DropIn::wanted || !is_drop_in(handle)) return handle;
  for (const std::string& other : files_that_may_be_nccl()) {
    handle = dlopen(other.c_str(), RTLD_NOW);
    if (handle != nullptr && !is_drop_in(handle)) return handle;
  }
  throw Error(text("NCCL cannot be loaded: ", file, " is peerheap's drop-in. Name NVIDIA's in PEERHEAP_NCCL_LIBRARY"));
}

/// NCCL calls its own public functions by name, so a second copy would hand its structs to the first. The drop-in
/// hands such calls back.
void refuse_second_copy(const std::string& file, void* handle) {
  const void* present = dlsym(RTLD_DEFAULT, "ncclGetVersion");
  if (present == nullptr || present == dlsym(handle, "ncclGetVersion") || is_drop_in(RTLD_DEFAULT) ||
      is_drop_in(handle))
    return;
  if (is_stand_in(handle) != is_stand_in(RTLD_DEFAULT)) return;
  Dl_info first{};
  dladdr(present, &first);
  throw Error(text("the process already has NCCL from ", first.dli_fname, ", and ", file,
                   " cannot work beside it; unset PEERHEAP_NCCL_LIBRARY, or put that file in LD_PRELOAD"));
}

}  // namespace

std::string version_text(int version) {
  const int major = version < 10000 ? 1000 : 10000;  // the code grew a digit with 2.9
  return text(version / major, '.', version % major / 100, '.', version % 100);
}

std::string SharedObject::default_file() { return os::env("PEERHEAP_NCCL_LIBRARY").value_or("libnccl.so.2"); }

SharedObject::SharedObject(std::string file, DropIn drop_in)
    : file_(std::move(file)), handle_(open_nccl(file_, drop_in)) {
  find<int (*)(int*)>("ncclGetVersion")(&version_);
  refuse_second_copy(file_, handle_);
}

bool SharedObject::has(const char* function) const { return dlsym(handle_, function) != nullptr; }

void* SharedObject::address_of(const char* function) const {
  if (!has(function)) throw Error(text(file_, " is not NCCL as peerheap knows it: it has no ", function));
  return dlsym(handle_, function);
}

Library Library::load(const std::string& file) {
  const SharedObject object(file);
  Library loaded;
  loaded.version = object.version();
  if (loaded.version < oldest_version) {
    throw Error(text("NCCL ", version_text(loaded.version), " is too old; peerheap needs ",
                     version_text(oldest_version), " or later"));
  }
#define PEERHEAP_FIND(name, ...) loaded.name = object.find<decltype(loaded.name)>(#name);
  PEERHEAP_NCCL_CALLS(PEERHEAP_FIND)
  PEERHEAP_FIND(ncclGetErrorString)
  PEERHEAP_FIND(ncclGetLastError)
  if (loaded.version >= first_with_stable_abi) PEERHEAP_FIND(ncclGetLsaDevicePointer)
#undef PEERHEAP_FIND
  loaded.works_on_host_memory = object.has(stand_in_mark);
  return loaded;
}

std::string Library::describe(int result) const {
  const std::string detail = ncclGetLastError(nullptr);
  return text(ncclGetErrorString(result), detail.empty() ? "" : ": ", detail.substr(0, detail.find('\n')));
}

void Library::check(int result, const char* what) const {
  if (result != success) throw Error(text(what, ": NCCL says ", describe(result)));
}

void Library::check_headers(int header_version) const {
  const bool stable = header_version >= first_with_stable_abi;
  if (stable ? version >= header_version : version == header_version) return;
  throw InvalidArgument(text("the program was built with NCCL ", version_text(header_version), " and runs with ",
                             version_text(version), ", whose device API differs; it needs ",
                             stable ? "that release or a later one" : "that very release"));
}

const Library& library() {
  static const Library loaded = Library::load(SharedObject::default_file());
  return loaded;
}

}  // namespace peerheap::nccl
