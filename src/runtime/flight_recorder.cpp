#include "runtime/flight_recorder.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace peerheap::runtime {

std::string FlightRecorder::Slot::describe() const {
  const int kind = type.load(relaxed);
  const int other = peer.load(relaxed);
  return text(name.load(relaxed), '(',
              kind < 0 ? "" : text(count.load(relaxed), ' ', to_string(static_cast<DataType>(kind))),
              kind >= 0 && other >= 0 ? ", " : "", other < 0 ? "" : text("peer ", other), ')');
}

std::string FlightRecorder::describe() const {
  const std::uint64_t end = calls_.load(relaxed);
  if (end == 0) return "no calls";
  const auto call = [this](std::uint64_t number) { return slots_[number % slots_.size()].describe(); };
  std::string list;
  for (std::uint64_t first = end - std::min<std::uint64_t>(end, slots_.size()); first < end;) {
    std::uint64_t repeats = 1;
    while (first + repeats < end && call(first + repeats) == call(first)) ++repeats;
    list += text(list.empty() ? "" : ", ", repeats > 1 ? text(repeats, " x ") : "", call(first));
    first += repeats;
  }
  return text(end, end == 1 ? " call" : " calls", end > slots_.size() ? ", ending with " : ": ", list);
}

}  // namespace peerheap::runtime
