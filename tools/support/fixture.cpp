#include "support/fixture.hpp"

#include <cmath>
#include <utility>

#include "base/data_types.hpp"
#include "base/text.hpp"

namespace peerheap::support {

Fixture::Fixture(Communicator& comm, Processor& processor, std::byte* ordinary)
    : processor_(processor), symmetric_(comm.allocate<std::byte>(room)), ordinary_(ordinary) {}

ArrayRef Fixture::lay(DataType type, bool symmetric, std::size_t shift, const Bytes& before, Bytes after,
                      AfterFailure if_failed, double tolerance) {
  auto& expectations = calls_.back().expectations;
  const std::size_t slot = ((calls_.size() - 1) * arrays_of_call) + (expectations.size() / 3);
  if (slot >= std::min(calls_.size() * arrays_of_call, arrays) || before.size() > array_limit)
    throw std::length_error("the table is full");
  const Bytes guard(256, std::byte{0xA5});
  std::byte* data =
      (symmetric ? symmetric_.data() : ordinary_) + (slot * (room / arrays)) + guard.size() + (shift * size_of(type));
  for (std::byte* place : {data - guard.size(), data + before.size()}) {
    processor_.write(place, guard);
    expectations.push_back({place, DataType::byte, guard, AfterFailure::the_same, 0});
  }
  processor_.write(data, before);
  expectations.push_back({data, type, std::move(after), if_failed, tolerance});
  return {data, before.size() / size_of(type), type};
}

bool Fixture::holds(const Expectation& expectation, bool failed) const {
  const auto& [data, type, values, if_failed, tolerance] = expectation;
  const Bytes actual = processor_.read(data, values.size());
  if (first_difference(type, values, actual, tolerance) == values.size() / size_of(type)) return true;
  if (!failed || if_failed == AfterFailure::the_same) return false;
  if (!is_floating(type)) return true;
  const auto wanted = to_doubles(type, values);
  const auto found = to_doubles(type, actual);
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (if_failed == AfterFailure::nan_where_not_zero && wanted[i] == 0) continue;
    if (std::abs(found[i] - wanted[i]) > tolerance) return false;  // which a NaN is not
  }
  return true;
}

void Fixture::check(bool failed) {
  for (const Call& call : std::exchange(calls_, {})) {
    for (int index = 0; const Expectation& it : call.expectations) {
      const bool judged =
          !failed || it.if_failed == AfterFailure::the_same || (call.queued && it.if_failed != AfterFailure::anything);
      if (judged && !holds(it, failed)) {
        throw Broken(text(index % 3 == 2 ? "a wrong value in" : "a write beside", " array ", index / 3, " of ",
                          call.name, failed ? ", after a failure" : ""));
      }
      ++index;
    }
  }
}

}  // namespace peerheap::support
