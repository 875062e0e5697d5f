#include <algorithm>

#include "bench/race.hpp"
#include "ops/p2p/launch_plan.hpp"
#include "ops/p2p/messenger.hpp"
#include "peerheap/messages.hpp"
#include "runtime/context.hpp"

namespace peerheap::tool {
namespace {

class MessageRace {
 public:
  explicit MessageRace(const Track& track)
      : track_(track),
        me_(track.comm.rank()),
        partner_(std::min(me_ ^ 1, track.comm.size() - 1)),
        out_(track.processor.allocate(std::ranges::max(track.options.sizes))),
        in_(track.processor.allocate(std::ranges::max(track.options.sizes))) {
    connect(track.comm, partner_);
  }

  void add_rows(std::vector<Row>& rows, std::size_t bytes, bool two_way) const {
    const bool sends = two_way || me_ <= partner_;
    const bool receives = two_way || me_ >= partner_;
    const auto time = [&](const support::Work& call) {
      const auto sample = [&](std::uint64_t seed) {
        return support::Sample{track_.values(bytes, me_, seed), track_.values(receives ? bytes : 0, partner_, seed)};
      };
      return track_.stopwatch.measure({track_.type, out_, in_, sample, call});
    };
    std::optional<double> nccl;
    if (track_.nccl != nullptr) {
      nccl = time([&] {
        track_.nccl->send_and_receive(partner_, sends ? out_ : nullptr, receives ? in_ : nullptr, bytes,
                                      track_.processor.stream());
      });
    }
    const double copy = track_.time_copy(in_, out_, receives ? bytes : 0);

    ops::Connections& connections = ops::Messenger::of(detail::context_of(track_.comm)).connections();
    const bool eager = bytes <= eager_limit;
    const std::size_t sent = eager ? divide_up(bytes, kernel::item_bytes) * kernel::DensePackets::sent_bytes : bytes;
    const auto add = [&](const char* algorithm, int blocks, bool copy_engine) {
      const double ours = time([&] { transfer(bytes, sends, receives, copy_engine); });
      rows.push_back({bytes, "ordinary", algorithm, blocks, sent, ours, nccl,
                      CaseFigures{two_way ? "two-way" : "one-way", bytes, connections.bytes_for(partner_), copy}});
    };
    const auto most = static_cast<std::size_t>(connections.quick_blocks());
    const std::size_t both = two_way && most > 1 ? 2 : 1;
    if (eager) {
      add("eager", static_cast<int>(both * ops::blocks_for_eager(bytes, most / both)), false);
    } else if (ops::Messenger::of(detail::context_of(track_.comm)).may_buffer(bytes, two_way ? 2 * bytes : 0)) {
      add("buffered", connections.quick_blocks(), false);
    } else {
      add("ring", connections.blocks(), false);
    }
    if (!eager && !two_way && track_.comm.gpu() && track_.comm.size() % 2 == 0) add("engine", 1, true);
  }

 private:
  void transfer(std::size_t bytes, bool sends, bool receives, bool copy_engine) const {
    const StreamRef stream = track_.processor.stream();
    const ArrayRef out(out_, bytes / size_of(track_.type), track_.type);
    const ArrayRef in(in_, out.count(), track_.type);
    if (sends && receives) return batch(track_.comm, {Send{out, partner_}, Recv{in, partner_}}, stream).wait(stream);
    if (sends) return send(track_.comm, out, partner_, 0, stream, {.copy_engine = copy_engine});
    recv(track_.comm, in, partner_, 0, stream, {.copy_engine = copy_engine});
  }

  const Track& track_;
  int me_;
  int partner_;
  std::byte* out_;
  std::byte* in_;
};

}  // namespace

std::vector<Row> race_messages(const Track& track) {
  const MessageRace race(track);
  std::vector<Row> rows;
  for (const bool two_way : {true, false}) {
    for (const std::size_t bytes : track.options.sizes) race.add_rows(rows, bytes, two_way);
  }
  return rows;
}

}  // namespace peerheap::tool
