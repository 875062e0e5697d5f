#include "peer/link_probe.hpp"

#include <algorithm>
#include <map>

#include "base/text.hpp"
#include "peer/probe.hpp"

namespace peerheap::peer {
namespace {

using bootstrap::Part;
using peer::Probe;

constexpr const char* choose_linked_gpus =
    "give the ranks GPUs that are linked to each other, which `peerheap info` shows";
constexpr const char* mend_pcie = "turn off ACS on the PCIe switches, and the IOMMU or its translation (iommu=pt)";
constexpr const char* show_all_gpus =
    "let each rank see all of the job's GPUs: with srun, use --gpus-per-node in place of --gpus-per-task, or add "
    "--gres-flags=allow-task-sharing; in a container, pass them all in";

/// The GPUs of a host group's ranks, as one of them sees them.
class Peers {
 public:
  Peers(bootstrap::HostGroup& host_group, const char* operation, peer::Driver& driver, int gpu)
      : host_group_(host_group), operation_(operation), driver_(driver), gpu_(gpu) {
    uuids_ = host_group.agree(operation, [&] {
      for (int other = driver.gpu_count(); other-- > 0;) visible_[driver.uuid(other)] = other;
      return Part{driver.uuid(gpu)};
    });
  }

  [[nodiscard]] std::string describe(int rank) const {
    return text("rank ", host_group_.name(rank), " (", uuid(rank), ')');
  }
  [[nodiscard]] std::string describe(int from, int to) const { return describe(from) + " to " + describe(to); }

  /// The slowest link and the first fault that any rank has found.
  LinkProbe worst(const std::function<LinkProbe()>& step) const {
    LinkProbe all{Link::same_gpu};
    for (const Part& part : host_group_.agree(operation_, [&] {
           const LinkProbe mine = step();
           return Part{bootstrap::pack(mine.slowest, mine.fault, mine.remedy)};
         })) {
      bootstrap::Reader in(part.bytes);
      all.slowest = slower_of(all.slowest, in.get<Link>());
      if (all.fault.empty()) all = {all.slowest, in.get<std::string>(), in.get<std::string>()};
    }
    return all;
  }

  /// A GPU that is hidden from this process cannot be asked about, and counts as one on PCIe.
  [[nodiscard]] LinkProbe advertised() const {
    Link slowest = Link::same_gpu;
    for (int rank = 0; rank < host_group_.size(); ++rank) {
      if (uuid(rank) == uuid(host_group_.rank())) continue;
      const peer::Reach reach = is_hidden(rank) ? peer::Reach::plain : driver_.reach(gpu_, visible_.at(uuid(rank)));
      if (reach == peer::Reach::none)
        return {Link::pinned, "there is no peer access from " + describe(host_group_.rank(), rank), choose_linked_gpus};
      slowest = slower_of(slowest, reach == peer::Reach::atomics ? Link::nvlink : Link::pcie);
    }
    return {slowest};
  }

  [[nodiscard]] LinkProbe unmapped(const std::string& refusal) const {
    const std::string fault = text("rank ", host_group_.name(), " cannot map its peers' memory");
    for (int rank = 0; rank < host_group_.size(); ++rank) {
      if (is_hidden(rank))
        return {Link::pinned, text(fault, ", since the GPU of ", describe(rank), " is hidden from it (", refusal, ')'),
                show_all_gpus};
    }
    return {Link::pinned, fault + ": " + refusal, choose_linked_gpus};
  }

 private:
  [[nodiscard]] const std::string& uuid(int rank) const { return uuids_[static_cast<std::size_t>(rank)].bytes; }
  [[nodiscard]] bool is_hidden(int rank) const { return !visible_.contains(uuid(rank)); }

  bootstrap::HostGroup& host_group_;
  const char* operation_;
  peer::Driver& driver_;
  int gpu_;
  std::map<std::string, int> visible_;
  std::vector<Part> uuids_;
};

/// A rank that cannot share or map memory says so and goes on, which a window's maker would take for a failure of all.
class Forgiving final : public memory::Backend {
 public:
  explicit Forgiving(std::unique_ptr<memory::Backend> backend) : backend_(std::move(backend)) {}

  [[nodiscard]] std::size_t granularity() const override { return backend_->granularity(); }
  os::Fd create(std::size_t bytes) override { return backend_->create(bytes); }

  std::shared_ptr<std::byte> map(std::span<const int> fds, std::size_t bytes) override {
    try {
      return backend_->map(fds, bytes);
    } catch (const OutOfMemory&) {
      throw;
    } catch (const Error& error) {
      refusal = error.what();
      return nullptr;
    }
  }

  std::string refusal;

 private:
  std::unique_ptr<memory::Backend> backend_;
};

}  // namespace

LinkProbe rate_links(bootstrap::HostGroup& host_group, const char* operation, peer::Driver& driver, int gpu) {
  const Peers peers(host_group, operation, driver, gpu);
  return peers.worst([&] { return peers.advertised(); });
}

LinkProbe probe_links(bootstrap::HostGroup& host_group, const char* operation, peer::Driver& driver, int gpu) {
  const int self = host_group.rank();
  const auto ranks = static_cast<std::size_t>(host_group.size());
  if (ranks == 1) return {Link::same_gpu};
  const Peers peers(host_group, operation, driver, gpu);
  std::unique_ptr<Forgiving> backend;
  LinkProbe claimed = peers.worst([&] {
    backend = std::make_unique<Forgiving>(driver.shared_memory(gpu));
    return peers.advertised();
  });
  if (!claimed.fault.empty()) return claimed;

  const memory::Window window = memory::make_window(host_group, operation, *backend, ranks * sizeof(Probe::Token));
  LinkProbe mapped = peers.worst([&] { return window.first ? claimed : peers.unmapped(backend->refusal); });
  if (!mapped.fault.empty()) return mapped;

  std::unique_ptr<Probe> probe;
  std::vector<std::byte*> words(ranks);
  for (int rank = 0; std::byte*& word : words)
    word = window.of(rank++) + (static_cast<std::size_t>(self) * sizeof(Probe::Token));
  const Probe::Token token = Probe::new_token();
  const std::vector<Part> tokens = host_group.agree(operation, [&] {
    probe = std::make_unique<Probe>(driver, gpu);
    probe->write_by_kernel(words, token);
    return Part{bootstrap::pack(token)};
  });
  LinkProbe written = peers.worst([&] {
    const std::vector<Probe::Token> arrived = probe->read(window.of(self), ranks);
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      if (bootstrap::pack(arrived[rank]) == tokens[rank].bytes) continue;
      const std::string link = peers.describe(static_cast<int>(rank), self);
      return LinkProbe{Link::pinned, "writes from " + link + " are lost, though CUDA offers peer access", mend_pcie};
    }
    return claimed;
  });
  if (!written.fault.empty()) return written;
  return peers.worst([&] {
    const std::vector<Probe::Token> back = probe->read_by_kernel(words);
    const auto wrong = std::ranges::find_if(back, [&](auto got) { return got != token; });
    if (wrong == back.end()) return claimed;
    const std::string link = peers.describe(self, static_cast<int>(wrong - back.begin()));
    return LinkProbe{Link::pinned, "reads by " + link + " give wrong data", mend_pcie};
  });
}

}  // namespace peerheap::peer
