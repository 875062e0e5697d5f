#include <algorithm>
#include <cstring>

#include "bench/race.hpp"
#include "ops/halo/plan.hpp"
#include "support/pack.hpp"

namespace peerheap::tool {
namespace {

using support::Sample;

/// Every image that is split along one axis is such a field: [outer][length][inner], with a halo of 1 on `length`.
struct Case {
  std::string name;
  std::size_t outer;
  std::size_t length;
  std::size_t inner;
};

std::vector<Case> apex_cases() {
  std::vector<Case> cases;
  for (const auto& [channels, split, across] :
       std::vector<std::array<std::size_t, 3>>{{64, 168, 200}, {128, 84, 100}, {256, 42, 50}, {512, 21, 25}}) {
    const std::size_t length = split + 2;
    // channels_last and NHWC differ in the order of their shapes, and not in memory.
    cases.push_back({text('C', channels, " NCHW by H"), channels, length, across});
    cases.push_back({text('C', channels, " NCHW by W"), channels * across, length, 1});
    cases.push_back({text('C', channels, " NHWC by H"), 1, length, across * channels});
    cases.push_back({text('C', channels, " NHWC by W"), across, length, channels});
  }
  return cases;
}

class Race {
 public:
  Race(const Track& track, const Case& shape)
      : track_(track),
        shape_(shape),
        row_(shape.inner * size_of(track.type)),
        face_(shape.outer * row_),
        bytes_(face_ * shape.length),
        fresh_(track.processor.allocate(bytes_)),
        field_(track.processor.allocate(bytes_)),
        packed_(track.processor.allocate(4 * face_)) {}

  void add_rows(std::vector<Row>& rows) const {
    const auto nccl = track_.nccl != nullptr ? std::optional(time([this] { through_nccl(); })) : std::nullopt;
    const double copy = track_.time_copy(packed_, fresh_, 2 * face_);
    for (const Algorithm algorithm : track_.options.algorithms) {
      for (const int max_blocks : track_.options.max_blocks) {
        Halo halo(track_.comm, {{track_.type, {shape_.outer, shape_.length, shape_.inner}}},
                  {{}, {track_.comm.size(), 1, Boundary::periodic}, {}},
                  {.algorithm = algorithm, .max_blocks = max_blocks});
        const HaloFields field = ArrayRef(field_, bytes_ / size_of(track_.type), track_.type);
        const double ours = time([&] { halo.exchange(field, track_.processor.stream()); });
        const detail::HaloPlan& plan = detail::plan_of(halo);
        rows.push_back({face_, "ordinary", to_string(plan.buffer_layout().algorithm),
                        static_cast<int>(plan.buffer_layout().blocks), plan.buffer_layout().bytes_sent, ours, nccl,
                        CaseFigures{shape_.name, plan.buffer_layout().face_bytes, plan.workspace_bytes(), copy}});
      }
    }
  }

 private:
  [[nodiscard]] int neighbour(int step) const {
    return (track_.comm.rank() + track_.comm.size() + step) % track_.comm.size();
  }

  [[nodiscard]] Sample sample(std::uint64_t seed) const {
    Sample made{track_.values(bytes_, track_.comm.rank(), seed), {}};
    made.expected = made.input;
    const auto below = track_.values(bytes_, neighbour(-1), seed);
    const auto above = track_.values(bytes_, neighbour(1), seed);
    for (std::size_t at = 0; at < bytes_; at += shape_.length * row_) {
      std::memcpy(&made.expected[at], &below[at + ((shape_.length - 2) * row_)], row_);
      std::memcpy(&made.expected[at + ((shape_.length - 1) * row_)], &above[at + row_], row_);
    }
    return made;
  }

  /// Each run starts from a fresh field, whose halos hold other values than they should get.
  [[nodiscard]] double time(const support::Work& exchange) const {
    return track_.stopwatch.measure({.type = track_.type,
                                     .input = fresh_,
                                     .output = field_,
                                     .sample = [this](std::uint64_t seed) { return sample(seed); },
                                     .call = exchange,
                                     .reset = [this] { track_.processor.enqueue_copy(field_, fresh_, bytes_); }});
  }

  void through_nccl() const {
    const auto row = [&](std::size_t index) { return support::Rows{field_ + (index * row_), shape_.length * row_}; };
    const std::array edges{row(1), row(shape_.length - 2)};
    const std::array halos{row(0), row(shape_.length - 1)};
    const auto send_and_receive = [&](const auto& out, const auto& in) {
      track_.nccl->exchange({{{neighbour(-1), out[0].first, in[0].first}, {neighbour(1), out[1].first, in[1].first}}},
                            face_, track_.processor.stream());
    };
    if (shape_.outer == 1) return send_and_receive(edges, halos);
#if defined(PEERHEAP_HAS_CUDA)
    const auto slot = [&](std::size_t index) { return support::Rows{packed_ + (index * face_), row_}; };
    const std::array out{slot(0), slot(1)};
    const std::array in{slot(2), slot(3)};
    support::enqueue_pack(out, edges, row_, shape_.outer, track_.processor.stream());
    send_and_receive(out, in);
    support::enqueue_pack(halos, in, row_, shape_.outer, track_.processor.stream());
#endif
  }

  const Track& track_;
  const Case& shape_;
  std::size_t row_;
  std::size_t face_;
  std::size_t bytes_;
  std::byte* fresh_;
  std::byte* field_;
  std::byte* packed_;
};

}  // namespace

std::vector<Row> race_halos(const Track& track) {
  std::vector<Case> cases = track.options.apex_shapes ? apex_cases() : std::vector<Case>();
  for (const std::size_t bytes : track.options.sizes)
    cases.push_back({"contiguous", 1, 4, bytes / size_of(track.type)});
  std::vector<Row> rows;
  for (const Case& shape : cases) Race(track, shape).add_rows(rows);
  return rows;
}

}  // namespace peerheap::tool
