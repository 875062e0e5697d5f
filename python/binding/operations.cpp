// The calls that go on a stream. A stream is its handle, or None on the CPU.
#include <nanobind/stl/optional.h>

#include "array.hpp"
#include "ops/all_reduce.hpp"
#include "peerheap/one_sided.hpp"
#include "rank.hpp"

namespace peerheap::python {
namespace {

using namespace nb::literals;
using Stream = std::optional<std::uintptr_t>;

class Operation {
 public:
  Operation(const char* name, Rank& rank, Stream stream) : rank_(rank), site_{name, rank.gpu(), stream} {}

  [[nodiscard]] Array array(const char* name, nb::handle value, Use use) const { return {site_, name, value, use}; }
  [[nodiscard]] int integer(const char* name, nb::handle value) const {
    return to_integer(site_.operation, name, value);
  }

  template <class Enum>
  [[nodiscard]] Enum choice(const char* name, nb::handle value, std::initializer_list<Enum> choices) const {
    return to_choice(site_.operation, name, value, choices);
  }

  /// Calls `function(communicator, arguments..., stream)`.
  template <class Function, class... Arguments>
  void run(const Function& function, const Arguments&... arguments) const {
    const StreamRef stream(reinterpret_cast<CUstream_st*>(site_.stream.value_or(0)));
    rank_.use(site_.operation, [&](Communicator& comm) { function(comm, arguments..., stream); }, Interrupted::fails);
  }

 private:
  Rank& rank_;
  CallSite site_;
};

void reduce_all(Rank& rank, nb::handle x, nb::handle out, nb::handle op, nb::handle algorithm, nb::handle max_blocks,
                Stream stream) {
  const Operation call("all_reduce", rank, stream);
  const AllReduceOptions options{
      .op = call.choice("op", op, {ReduceOp::sum, ReduceOp::average, ReduceOp::min, ReduceOp::max, ReduceOp::product}),
      .algorithm = call.choice("algorithm", algorithm,
                               {Algorithm::automatic, Algorithm::push, Algorithm::one_shot, Algorithm::two_shot}),
      .max_blocks = call.integer("max_blocks", max_blocks)};
  const Array input = call.array("x", x, out.is_none() ? Use::write : Use::read);
  input.check_reducible();
  std::optional<Array> output;
  if (!out.is_none()) output.emplace(call.array("out", out, Use::write)).check_like(input);

  const std::uint32_t layout = input.geometry().layout();
  call.run([&](Communicator& comm, ArrayRef from, ArrayRef to,
               StreamRef on) { ops::all_reduce(comm, from, to, on, options, layout); },
           input.elements(), (output ? *output : input).elements());
}

/// `rest` are the integers that follow the arrays.
template <class Function, class... Integers>
void transfer(const Operation& call, const Function& function, nb::handle dst, nb::handle src, Integers... rest) {
  const Array to = call.array("dst", dst, Use::write);
  const Array from = call.array("src", src, Use::read);
  to.check_like(from);
  call.run(function, to.elements(), from.elements(), rest...);
}

void synchronize(Rank& rank, Stream stream, bool all_operations) {
  rank.use("synchronize", [&](Communicator& comm) {
    comm.synchronize(reinterpret_cast<CUstream_st*>(stream.value_or(0)));
    if (all_operations) comm.synchronize();
  });
}

}  // namespace

void bind_operations(RankClass& rank) {
  const auto bind_copy = [&](const char* name, decltype(&put) function) {
    rank.def(
        name,
        [=](Rank& self, nb::handle dst, nb::handle src, nb::handle peer, Stream stream) {
          const Operation call(name, self, stream);
          transfer(call, function, dst, src, call.integer("peer", peer));
        },
        "dst"_a.none(), "src"_a.none(), "peer"_a.none(), "stream"_a.none());
  };
  const auto bind_signal = [&](const char* name, decltype(&wait_signal) function) {
    rank.def(
        name,
        [=](Rank& self, nb::handle peer, nb::handle channel, Stream stream) {
          const Operation call(name, self, stream);
          call.run(function, call.integer("peer", peer), call.integer("channel", channel));
        },
        "peer"_a.none(), "channel"_a.none(), "stream"_a.none());
  };
  bind_copy("put", &put);
  bind_copy("get", &get);
  bind_signal("signal", &signal);
  bind_signal("wait_signal", &wait_signal);
  rank.def(
          "put_signal",
          [](Rank& self, nb::handle dst, nb::handle src, nb::handle peer, nb::handle channel, Stream stream) {
            const Operation call("put_signal", self, stream);
            transfer(call, &put_signal, dst, src, call.integer("peer", peer), call.integer("channel", channel));
          },
          "dst"_a.none(), "src"_a.none(), "peer"_a.none(), "channel"_a.none(), "stream"_a.none())
      .def(
          "barrier", [](Rank& self, Stream stream) { Operation("barrier", self, stream).run(&barrier); },
          "stream"_a.none())
      .def("all_reduce", &reduce_all, "x"_a.none(), "out"_a.none(), "op"_a.none(), "algorithm"_a.none(),
           "max_blocks"_a.none(), "stream"_a.none())
      .def("synchronize", &synchronize, "stream"_a.none(), "all_operations"_a);
}

}  // namespace peerheap::python
