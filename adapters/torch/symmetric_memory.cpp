// The back end for PyTorch's symmetric memory. It keeps the books, and leaves the rest to the functions in `Hooks`,
// which peerheap/torch/_symmetric_memory.py fills in.
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/symm_mem/SymmetricMemory.hpp>

namespace {

namespace symm = c10d::symmetric_memory;

constexpr int rank_limit = 64;

// That file repeats these two.

struct Meeting {
  int rank;
  int size;
  long communicator;
  void* mappings;  // for `let_go`
  void* buffers[rank_limit];
  int global_ranks[rank_limit];
};

/// `gpu` is -1 for the CPU. The first three take no lock of Python's, and the others return null or an error.
struct Hooks {
  void* (*allocate)(std::size_t bytes, int gpu, int memory);
  void (*release)(void* block, std::size_t bytes, int gpu, void* stream);
  void (*let_go)(void* mappings);
  const char* (*raise_to_most)(const char* group, std::size_t* number);
  const char* (*meet)(void* data, std::size_t bytes, int gpu, const char* group, Meeting*);
  const char* (*signal)(long communicator, int action, void* pad, std::size_t pad_bytes, int peer, int channel,
                        std::size_t timeout_ms);
  int memory;
};

Hooks hooks;

void check(const char* error) { TORCH_CHECK(error == nullptr, error); }

std::shared_ptr<char> allocate(std::size_t bytes, c10::Device device) {
  void* data = hooks.allocate(bytes, device.index(), hooks.memory);
  TORCH_CHECK_WITH(OutOfMemoryError, data != nullptr, "peerheap cannot allocate ", bytes,
                   " bytes of symmetric memory on ", device);
  return {static_cast<char*>(data), [gpu = device.index()](char* block) { hooks.release(block, 0, gpu, nullptr); }};
}

/// What kernels read of a handle. It lies in peerheap's memory too, which is not reused under a running kernel.
struct Tables {
  void* buffers[rank_limit];
  void* pads[rank_limit];
  int global_ranks[rank_limit];
};

/// The data, and behind it pad slots for its first groups. Each has a signal pad, so that groups cannot take each
/// other's signals, and its tables.
struct Block {
  static constexpr std::size_t pad_slots = 4;

  std::shared_ptr<char> data;
  std::size_t bytes;
  std::size_t pad_bytes;
  c10::Device device;

  static std::size_t aligned(std::size_t offset) { return (offset + 15) / 16 * 16; }
  [[nodiscard]] std::size_t pad_slot_bytes() const { return aligned(pad_bytes) + sizeof(Tables); }
  [[nodiscard]] std::size_t pad_slot_offset(std::size_t pad_slot) const {
    return aligned(bytes) + (pad_slot * pad_slot_bytes());
  }
};

/// Every rank's copy of some bytes.
struct Copies : Meeting {
  Copies(char* own, std::size_t bytes, c10::Device device, const std::string& group) : Meeting{} {
    check(hooks.meet(own, bytes, device.index(), group.c_str(), this));
    owner.reset(mappings, hooks.let_go);
  }

  std::shared_ptr<void> owner;
};

/// One block, among the ranks of one group, which all give the same pad slot.
struct Peers {
  Peers(Block shared, const std::string& group, std::size_t pad_slot)
      : group_name(group),
        block(std::move(shared)),
        meeting(block.data.get(), block.bytes, block.device, group),
        pad(pad_slot < Block::pad_slots
                ? std::shared_ptr<char>(block.data, block.data.get() + block.pad_slot_offset(pad_slot))
                : allocate(block.pad_slot_bytes(), block.device)),
        pad_copies(pad.get(), block.pad_bytes, block.device, group),
        buffers(meeting.buffers, meeting.buffers + meeting.size),
        pads(pad_copies.buffers, pad_copies.buffers + meeting.size),
        global_ranks(meeting.global_ranks, meeting.global_ranks + meeting.size),
        tables(reinterpret_cast<Tables*>(pad.get() + Block::aligned(block.pad_bytes))) {
    Tables on_host{};
    std::ranges::copy(buffers, on_host.buffers);
    std::ranges::copy(pads, on_host.pads);
    std::ranges::copy(global_ranks, on_host.global_ranks);
    view(tables, block.device).copy_(view(&on_host, c10::kCPU));
  }

  static at::Tensor view(Tables* place, c10::Device device) {
    const std::int64_t bytes = sizeof(Tables);
    return at::for_blob(place, bytes).options(at::dtype(at::kByte).device(device)).target_device(device).make_tensor();
  }

  std::string group_name;
  Block block;
  Copies meeting;
  std::shared_ptr<char> pad;
  Copies pad_copies;
  std::vector<void*> buffers;
  std::vector<void*> pads;
  std::vector<int> global_ranks;
  Tables* tables;  // on the device
};

class Handle final : public symm::SymmetricMemory {
 public:
  Handle(std::shared_ptr<Peers> peers, std::size_t offset) : peers_(std::move(peers)), offset_(offset) {}

  std::vector<void*> get_buffer_ptrs() override { return peers_->buffers; }
  std::vector<void*> get_signal_pad_ptrs() override { return peers_->pads; }
  void** get_buffer_ptrs_dev() override { return peers_->tables->buffers; }
  void** get_signal_pad_ptrs_dev() override { return peers_->tables->pads; }
  std::size_t get_buffer_size() override { return peers_->block.bytes; }
  std::size_t get_offset() override { return offset_; }
  bool has_multicast_support() override { return false; }
  void* get_multicast_ptr() override { return nullptr; }
  int get_rank() override { return peers_->meeting.rank; }
  int get_world_size() override { return peers_->meeting.size; }
  c10::Device get_device() override { return peers_->block.device; }
  const std::vector<int>& get_rank_to_global_rank() override { return peers_->global_ranks; }
  int* get_rank_to_global_rank_dev() override { return peers_->tables->global_ranks; }
  bool world_within_direct_access() override { return true; }
  std::string get_group_name() { return peers_->group_name; }  // no `override`: PyTorch 2.11 lacks it

  void put_signal(int peer, int channel, std::size_t timeout_ms) override { signal(0, peer, channel, timeout_ms); }
  void wait_signal(int peer, int channel, std::size_t timeout_ms) override { signal(1, peer, channel, timeout_ms); }
  void barrier(int channel, std::size_t timeout_ms) override { signal(2, get_rank(), channel, timeout_ms); }

 private:
  void signal(int action, int peer, int channel, std::size_t timeout_ms) const {
    check(hooks.signal(peers_->meeting.communicator, action, peers_->pad.get(), peers_->block.pad_bytes, peer, channel,
                       timeout_ms));
  }

  std::shared_ptr<Peers> peers_;
  std::size_t offset_;
};

/// No hook is called under the lock, since one may wait for a thread that wants it.
class Allocator final : public symm::SymmetricMemoryAllocator {
 public:
  explicit Allocator(c10::DeviceType type) : type_(type) {}

  void* alloc(std::size_t bytes, int index, const std::optional<std::string>& group) override {
    c10::Device device(type_, static_cast<c10::DeviceIndex>(type_ == c10::kCPU ? -1 : index));
    if (device.is_cuda() && index < 0) device = c10::impl::VirtualGuardImpl(type_).getDevice();
    Block block{nullptr, bytes, symm::get_signal_pad_size(), device};
    block.data = allocate(block.pad_slot_offset(Block::pad_slots), device);
    const std::scoped_lock lock(mutex_);
    entries_.emplace(block.data.get(), Entry{block, group});
    return block.data.get();
  }

  /// Handles keep the memory.
  void free(void* data) override {
    std::unique_lock lock(mutex_);
    const auto entry = entries_.extract(static_cast<char*>(data));
    lock.unlock();
  }

  std::size_t get_alloc_size(void* data) override {
    const std::scoped_lock lock(mutex_);
    const Entry* entry = holding(data);
    TORCH_CHECK(entry != nullptr, "the address is not in peerheap's symmetric memory");
    return entry->block.bytes;
  }

  bool has_allocation(void* data) {  // no `override`: PyTorch 2.11 lacks it
    const std::scoped_lock lock(mutex_);
    return holding(data) != nullptr;
  }

  /// PyTorch's operators call this each time, and take null to mean ordinary memory.
  c10::intrusive_ptr<symm::SymmetricMemory> rendezvous(void* data, const std::optional<std::string>& named) override {
    Entry* entry = nullptr;
    {
      const std::scoped_lock lock(mutex_);
      entry = holding(data);  // the caller's tensor keeps it there
    }
    if (entry == nullptr) return nullptr;
    const auto& name = named && !named->empty() ? named : entry->group;
    TORCH_CHECK(name.has_value(), "rendezvous: name a group, since the tensor was allocated without one");
    const auto offset = static_cast<std::size_t>(static_cast<char*>(data) - entry->block.data.get());
    const auto group = c10d::resolve_process_group(*name);  // a later group may have the name of an earlier one
    const GroupKey key(group);
    std::unique_lock lock(mutex_);
    if (!entry->groups.contains(key)) {
      std::size_t pad_slot = entry->free_pad_slot;
      lock.unlock();
      check(hooks.raise_to_most(name->c_str(), &pad_slot));
      auto peers = std::make_shared<Peers>(entry->block, *name, pad_slot);
      lock.lock();
      entry->free_pad_slot = pad_slot + 1;
      entry->groups[key].peers = std::move(peers);
    }
    auto& [peers, handles] = entry->groups[key];
    if (!handles[offset]) handles[offset] = c10::make_intrusive<Handle>(peers, offset);
    return handles[offset];
  }

  bool has_multicast_support(int /*index*/) override { return false; }
  c10::DeviceType supported_device_type() override { return type_; }
  std::string name() override { return "PEERHEAP"; }

 private:
  using GroupKey = c10::weak_intrusive_ptr<c10d::ProcessGroup>;

  struct InGroup {
    std::shared_ptr<Peers> peers;
    std::map<std::size_t, c10::intrusive_ptr<Handle>> handles;  // by offset
  };

  struct Entry {
    Block block;
    std::optional<std::string> group;
    std::map<GroupKey, InGroup> groups{};
    std::size_t free_pad_slot = 0;
  };

  Entry* holding(void* data) {
    const auto after = entries_.upper_bound(static_cast<char*>(data));
    if (after == entries_.begin()) return nullptr;
    auto& [start, entry] = *std::prev(after);
    return data == start || data < start + entry.block.bytes ? &entry : nullptr;
  }

  c10::DeviceType type_;
  std::mutex mutex_;
  std::map<char*, Entry> entries_;
};

}  // namespace

extern "C" [[gnu::visibility("default")]] void peerheap_install(const Hooks* given) {
  hooks = *given;
  for (const c10::DeviceType type : {c10::kCPU, c10::kCUDA}) {
    const auto allocator = c10::make_intrusive<Allocator>(type);
    symm::register_allocator(type, allocator);
    if (type == c10::kCUDA) symm::register_availability(allocator->name(), allocator);
    c10::raw::intrusive_ptr::incref(allocator.get());  // what is left at exit is the system's to free
  }
}
