#include "peer/gatherer.hpp"

#include <algorithm>
#include <bit>

#include "base/sizes.hpp"
#include "base/text.hpp"
#include "exec/host/copy.hpp"
#include "peer/launches.hpp"
#include "peer/routes.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::peer {
namespace {

std::size_t packed_pitch(const exec::Copy& copy) { return round_up(copy.bytes, 16); }
std::size_t packed_bytes(const exec::Copy& copy) { return round_up(packed_pitch(copy) * copy.slabs, 256); }

}  // namespace

/// One call with a target on a GPU. Making it plans the routes and does all that may be refused, and queues nothing.
class Gatherer::Trip {
 public:
  Trip(Gatherer& gatherer, const Call& call, const std::set<int>& sources)
      : gatherer_(gatherer),
        driver_(gatherer.driver_),
        call_(call),
        target_(stream_of(call, call.target)),
        carriers_(choose_carriers(driver_, gatherer.access_, sources, call.target)) {}

  static Stream stream_of(const Call& call, int gpu) {
    return {gpu, gpu < std::ssize(call.streams) ? call.streams[static_cast<std::size_t>(gpu)].cuda() : nullptr};
  }

  void plan(const Delivery& delivery) {
    const exec::Copy& copy = delivery.copy;
    if (delivery.source == cpu_device) return from_host_.push_back(copy);
    const std::optional<int> carrier = carriers_.at(delivery.source);
    grant(carrier.value_or(delivery.source), copy.source, extent(copy.slabs, copy.bytes, copy.source_pitch));
    grant(carrier.value_or(call_.target), copy.destination, extent(copy.slabs, copy.bytes, copy.destination_pitch));
    by_source_[delivery.source].push_back(copy);
    if (!carrier) staged_bytes_ += packed_bytes(copy);
  }

  /// For a source that the target's kernel is to read where it is.
  void plan_to_read(int source, const void* data, std::size_t bytes) {
    grant(call_.target, data, bytes);
    read_in_place_.insert(source);
  }

  /// For the use of this call.
  std::byte* scratch(int device, std::size_t bytes) {
    Scratch& room = gatherer_.scratch_[device];
    if (bytes > room.bytes) {
      room.blocks.push_back(driver_.allocate(device, call_.target, std::bit_ceil(bytes)));
      room.bytes = std::bit_ceil(bytes);
    }
    used_.push_back(&room);
    return room.blocks.back().get();
  }

  /// Queues the copies, and then `at_target`.
  template <class AtTarget>
  void go(AtTarget at_target) {
    std::byte* staging = staged_bytes_ != 0 ? scratch(cpu_device, staged_bytes_) : nullptr;
    for (const Scratch* room : used_) {
      if (room->last_use) driver_.wait(target_, room->last_use);
    }
    // All others start from where the target is now, and it waits for them only at the end, so they run side by side.
    Mark start;
    std::vector<Mark> arrivals;
    std::vector<exec::Copy> at_home = std::move(by_source_[call_.target]);
    by_source_.erase(call_.target);
    for (auto& [source, copies] : by_source_) {
      const std::optional<int> carrier = carriers_.at(source);
      if (carrier == call_.target) {
        at_home.insert(at_home.end(), copies.begin(), copies.end());
        read_in_place_.insert(source);
        continue;
      }
      if (!start) start = driver_.mark(target_);
      for (std::size_t i = 0; !carrier && i < copies.size(); staging += packed_bytes(copies[i++])) {
        exec::Copy& copy = copies[i];
        at_home.push_back(
            {copy.destination, staging, copy.bytes, copy.slabs, copy.destination_pitch, packed_pitch(copy)});
        copy = {staging, copy.source, copy.bytes, copy.slabs, packed_pitch(copy), copy.source_pitch};
      }
      arrivals.push_back(carry(source, carrier.value_or(source), copies, start));
    }
    read_in_place_.erase(call_.target);
    for (const int source : read_in_place_) arrivals.push_back(driver_.mark(stream_of(call_, source)));
    for (const exec::Copy& copy : from_host_) driver_.copy_with_host(target_, copy);

    // What is at the target already goes beside the others, unless it shares a launch with what has to wait for them.
    const bool home_first = read_in_place_.empty() && staged_bytes_ == 0;
    if (home_first) driver_.copy_by_kernel(target_, at_home);
    for (const Mark& arrival : arrivals) driver_.wait(target_, arrival);
    if (!home_first) driver_.copy_by_kernel(target_, at_home);
    at_target(target_);

    if (read_in_place_.empty() && used_.empty()) return;
    const Mark end = driver_.mark(target_);
    for (const int source : read_in_place_) driver_.wait(stream_of(call_, source), end);
    for (Scratch* room : used_) room->last_use = end;
  }

 private:
  Mark carry(int source, int carrier, std::span<const exec::Copy> copies, const Mark& start) {
    const Stream own = stream_of(call_, source);
    Stream stream = own;
    if (carrier != source) {
      auto& relay = gatherer_.relays_[carrier];
      if (!relay) relay = driver_.make_stream(carrier);
      stream = {carrier, relay.get()};
      driver_.wait(stream, driver_.mark(own));
    }
    driver_.wait(stream, start);
    driver_.copy_by_kernel(stream, copies);
    Mark done = driver_.mark(stream);
    if (carrier != source) driver_.wait(own, done);
    return done;
  }

  void grant(int gpu, const void* data, std::size_t bytes) const {
    if (!gatherer_.access_.enable(call_.operation, "an array", gpu, data, bytes))
      throw InvalidArgument(text(call_.operation, ": GPU ", gpu, " cannot reach all of an array"), -1, call_.operation);
  }

  Gatherer& gatherer_;
  Driver& driver_;
  const Call& call_;
  Stream target_;
  std::map<int, std::optional<int>> carriers_;
  std::map<int, std::vector<exec::Copy>> by_source_;
  std::vector<exec::Copy> from_host_;
  std::set<int> read_in_place_;
  std::size_t staged_bytes_ = 0;
  std::vector<Scratch*> used_;
};

void Gatherer::check_capture(const Call& call, std::set<int> devices) const {
  devices.insert(call.target);
  const auto is_captured = [&](int device) {
    return device != cpu_device && driver_.is_capturing(Trip::stream_of(call, device));
  };
  if (devices.size() > 1 && std::ranges::any_of(devices, is_captured))
    throw InvalidArgument(text(call.operation, ": a graph can capture it only if all its arrays are on one GPU"), -1,
                          call.operation);
}

void Gatherer::deliver(const Call& call, const std::vector<Delivery>& deliveries) {
  std::set<int> sources;
  for (const Delivery& delivery : deliveries) sources.insert(delivery.source);
  check_capture(call, sources);
  sources.erase(cpu_device);
  if (call.target != cpu_device) {
    const std::scoped_lock lock(mutex_);
    Trip trip(*this, call, sources);
    for (const Delivery& delivery : deliveries) trip.plan(delivery);
    return trip.go([](Stream /*target*/) {});
  }

  for (const auto& [copy, source] : deliveries)
    source == cpu_device ? exec::copy_on_cpu(copy) : driver_.copy_with_host(Trip::stream_of(call, source), copy);
  for (const int source : sources) driver_.synchronize(Trip::stream_of(call, source));
}

void Gatherer::add_up(const Call& call, Sum sum, const std::vector<int>& sources) {
  check_capture(call, {sources.begin(), sources.end()});
  std::unique_lock lock(mutex_, std::defer_lock);
  if (call.target != cpu_device) lock.lock();
  const auto is_local = [&](int source) {
    return source == call.target ||
           (source != cpu_device && call.target != cpu_device && access_.link_works(call.target, source));
  };
  const exec::Copy shape{nullptr, nullptr, sum.row_bytes, sum.rows};
  const auto far = static_cast<std::size_t>(std::ranges::count_if(sources, std::not_fn(is_local)));
  // Has the addends that are far away copied into `room`, and read from there.
  const auto bring_into = [&](std::byte* room) {
    std::vector<Delivery> deliveries;
    for (std::size_t i = 0; i < sources.size(); ++i) {
      if (is_local(sources[i])) continue;
      const auto [data, pitch] = std::exchange(sum.addends[i], {room, packed_pitch(shape)});
      deliveries.push_back({{room, data, sum.row_bytes, sum.rows, packed_pitch(shape), pitch}, sources[i]});
      room += packed_bytes(shape);
    }
    return deliveries;
  };

  if (call.target == cpu_device) {
    std::vector<std::byte> room(far * packed_bytes(shape));
    deliver(call, bring_into(room.data()));
    return launch_sum(sum, &run_on_cpu);
  }
  std::set<int> far_gpus;
  std::ranges::copy_if(sources, std::inserter(far_gpus, far_gpus.end()),
                       [&](int source) { return source != cpu_device && !is_local(source); });
  Trip trip(*this, call, far_gpus);
  trip.plan_to_read(call.target, sum.output, extent(sum.rows, sum.row_bytes, sum.pitch));
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const auto [data, pitch] = sum.addends[i];
    if (is_local(sources[i])) trip.plan_to_read(sources[i], data, extent(sum.rows, sum.row_bytes, pitch));
  }
  for (const Delivery& delivery : bring_into(far != 0 ? trip.scratch(call.target, far * packed_bytes(shape)) : nullptr))
    trip.plan(delivery);
  trip.go([&](Stream target) { driver_.sum_by_kernel(target, sum); });
}

}  // namespace peerheap::peer
