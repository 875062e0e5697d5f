#include "support/nccl.hpp"

#include <array>
#include <cstdlib>

#include "base/data_types.hpp"
#include "base/os/process.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "nccl/library.hpp"
#include "peerheap/peerheap.hpp"
#include "support/hosts.hpp"

namespace peerheap::support {
namespace {

constexpr int first_to_share_a_gpu = 23000;
constexpr int nccl_sum = 0;
constexpr int nccl_max = 2;

void suggest(const char* name, const std::string& value) {
  setenv(name, value.c_str(), /*replace=*/0);  // NOLINT(concurrency-mt-unsafe): our threads read no variable by now
}

}  // namespace

void Nccl::keep_to_loopback() {
  suggest("NCCL_SOCKET_IFNAME", "lo");
  suggest("NCCL_IB_DISABLE", "1");
}

void Nccl::prepare_to_share_gpus(int blocks) {
  suggest("NCCL_MULTI_RANK_GPU_ENABLE", "1");
  suggest("NCCL_NVLS_ENABLE", "0");
  if (blocks != 0) suggest("NCCL_MAX_CTAS", text(blocks));
}

/// The race takes any release of NCCL 2, which has kept these calls as they are.
struct Nccl::Library : nccl::SharedObject {
  using SharedObject::SharedObject;

  template <class... Args>
  void call(const char* name, Args... args) const {
    if (const int result = find<int (*)(Args...)>(name)(args...); result != nccl::success)
      throw Error(text(name, ": ", find<const char* (*)(int)>("ncclGetErrorString")(result)));
  }
};

std::unique_ptr<Nccl> Nccl::open(Communicator& hosts, Processor& processor, const Settings& settings,
                                 std::string& note) {
  std::unique_ptr<Library> library;
  std::string obstacle = "another rank cannot load NCCL";
  try {
    library = settings.drop_in.empty() ? std::make_unique<Library>(Library::default_file())
                                       : std::make_unique<Library>(settings.drop_in, nccl::DropIn::wanted);
  } catch (const Error& error) {
    obstacle = error.what();
  }
  const int version = -static_cast<int>(most_of_hosts(hosts, library ? -library->version() : 0));
  note = settings.drop_in.empty() ? nccl::version_text(version) : "peerheap's drop-in";
  if (version == 0 || (settings.drop_in.empty() && settings.ranks_on_gpu > 1 && version < first_to_share_a_gpu)) {
    note = version == 0 ? "not run: " + obstacle
                        : text("not run: ", note, " refuses ranks that share a GPU; 2.30 takes them");
    return nullptr;
  }
  if (settings.ranks_on_gpu > 1) prepare_to_share_gpus(settings.blocks);
  if (hosts.machines() == 1) keep_to_loopback();
  if (settings.blocks != 0 && settings.drop_in.empty()) {
    suggest("NCCL_MAX_CTAS", text(settings.blocks));
    note += text(", at most ", settings.blocks, " blocks");
  }
  return std::unique_ptr<Nccl>(new Nccl(std::move(library), hosts, processor, settings.most_bytes));
}

const char* Nccl::memory_note() const {
  return window_ != nullptr ? ", the faster of ordinary memory and registered windows" : ", ordinary memory";
}

Nccl::Nccl(std::unique_ptr<Library> library, Communicator& hosts, Processor& processor, std::size_t bytes)
    : library_(std::move(library)), ranks_(hosts.size()), stream_(processor.stream()) {
  std::array<char, sizeof(nccl::Id)> id{};
  if (hosts.rank() == 0) library_->call("ncclGetUniqueId", &id);
  gather_from_hosts(hosts, {id.data(), id.size()}).front().copy(id.data(), id.size());
  library_->call("ncclCommInitRank", &comm_, hosts.size(), id, hosts.rank());
  arrays_.push_back({processor.allocate(bytes), processor.allocate(bytes)});

  if (!library_->has("ncclCommWindowRegister")) return;
  const std::size_t half = round_up(bytes + 1, 4096);
  void* memory = nullptr;
  library_->call("ncclMemAlloc", &memory, 2 * half);
  library_->call("ncclCommWindowRegister", comm_, memory, 2 * half, &window_, nccl::symmetric_window);
  arrays_.push_back({memory, static_cast<std::byte*>(memory) + half});
}

// The communicator is left to the end of the process: destroying it would wait for the graphs that captured it.
Nccl::~Nccl() = default;

std::vector<Workload> Nccl::ways_to(Operation operation, const Workload& ours, std::size_t count) const {
  using enum peerheap::Operation;
  const bool reduces = operation == all_reduce || operation == reduce || operation == reduce_scatter;
  std::vector<Workload> workloads;
  if (operation == all_to_all && !library_->has("ncclAlltoAll")) return workloads;
  for (const Arrays& arrays : arrays_) {
    const auto call = [this, operation, arrays, count, type = info_of(ours.type).nccl_code] {
      run(operation, arrays, count, type);
    };
    workloads.push_back({ours.type, arrays.input, arrays.output, ours.sample, call,
                         reduces ? reordering_tolerance(ours.type, ranks_) : 0});
  }
  return workloads;
}

void Nccl::run(Operation operation, const Arrays& arrays, std::size_t count, int type) const {
  const auto call = [&](const char* name, auto... more) {
    library_->call(name, arrays.input, arrays.output, count, type, more..., comm_, stream_.cuda());
  };
  switch (operation) {
    case Operation::all_gather: return call("ncclAllGather");
    case Operation::reduce_scatter: return call("ncclReduceScatter", nccl_sum);
    case Operation::all_to_all: return call("ncclAlltoAll");
    case Operation::broadcast: return call("ncclBroadcast", 0);
    case Operation::reduce: return call("ncclReduce", nccl_sum, 0);
    default: return call("ncclAllReduce", nccl_sum);
  }
}

void Nccl::exchange(const std::array<Side, 2>& sides, std::size_t bytes, StreamRef stream) const {
  library_->call("ncclGroupStart");
  // Crosswise, since both neighbours may be one rank, and NCCL pairs its messages by their order.
  for (const auto& [to, from] : {std::pair(sides[0], sides[1]), std::pair(sides[1], sides[0])}) {
    if (to.peer != nobody) library_->call("ncclSend", to.out, bytes, nccl::uint8_type, to.peer, comm_, stream.cuda());
    if (from.peer != nobody)
      library_->call("ncclRecv", from.in, bytes, nccl::uint8_type, from.peer, comm_, stream.cuda());
  }
  library_->call("ncclGroupEnd");
}

void Nccl::send_and_receive(int peer, const void* out, void* in, std::size_t bytes, StreamRef stream) const {
  library_->call("ncclGroupStart");
  if (out != nullptr) library_->call("ncclSend", out, bytes, nccl::uint8_type, peer, comm_, stream.cuda());
  if (in != nullptr) library_->call("ncclRecv", in, bytes, nccl::uint8_type, peer, comm_, stream.cuda());
  library_->call("ncclGroupEnd");
}

void Nccl::find_largest(const float* own, float* largest, StreamRef stream) const {
  library_->call("ncclAllReduce", own, largest, std::size_t{1}, info_of(DataType::float32).nccl_code, nccl_max, comm_,
                 stream.cuda());
}

}  // namespace peerheap::support
