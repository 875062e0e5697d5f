// Sends, receives and their requests.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <deque>

#include "array.hpp"
#include "base/data_types.hpp"
#include "dtype.hpp"
#include "kernel/layout_code.hpp"
#include "operation.hpp"
#include "ops/p2p/post.hpp"
#include "request.hpp"

namespace peerheap::python {
namespace {

using namespace nb::literals;

/// Whether it sends; then the array, peer, tag, up_to, length and copy_engine.
using Arguments = std::tuple<bool, nb::handle, nb::handle, nb::handle, bool, nb::handle, bool>;

/// The arrays of one call, and what the library needs to know of them.
class P2pOps {
 public:
  P2pOps(const CallSite& site, bool numbered) : site_(site), numbered_(numbered) {}

  void add(const Arguments& arguments) {
    const auto& [sends, x, peer, tag, up_to, length, copy_engine] = arguments;
    const Array& array = arrays_.emplace_back(site_, name("x"), x, sends ? Use::read : Use::write);
    ops::P2pOp op(Recv{array.elements(),
                       peer.is_none() && !sends ? any_source : to_integer(site_.operation, name("peer"), peer),
                       to_integer(site_.operation, name("tag"), tag),
                       {up_to, length.is_none() ? nullptr : word_of(length), copy_engine}});
    op.sends = sends;
    op.element = element_for(array.tensor().dtype);
    op.layout = up_to ? 0 : array.geometry().layout_or_shape();
    if (up_to && array.geometry().layout() != 0)
      refuse(site_.operation, name("x"), " must be row-major for a receive with up_to");
    if (up_to && op.element == 0 && item_bytes(array.tensor().dtype) != 1)
      refuse(site_.operation, name("x"), " has a dtype whose elements a receive with up_to cannot count");
    all.push_back(op);
  }

  std::vector<ops::P2pOp> all;

 private:
  const char* name(const char* argument) {
    return numbered_ ? names_.emplace_back(text("message ", all.size(), "'s ", argument)).c_str() : argument;
  }

  std::int64_t* word_of(nb::handle length) {
    const Array& array = arrays_.emplace_back(site_, name("length"), length, Use::write);
    if (array.elements().type() != DataType::int64 || array.elements().count() != 1)
      refuse(site_.operation, name("length"), " must be an array of one int64");
    return reinterpret_cast<std::int64_t*>(array.data());
  }

  CallSite site_;
  bool numbered_;
  std::deque<Array> arrays_;
  std::deque<std::string> names_;
};

PyRequest post(Rank& rank, const std::string& name, const std::vector<Arguments>& messages, Stream stream) {
  constexpr std::array names{"send", "recv", "isend", "irecv", "batch"};
  const char* operation = names.at(static_cast<std::size_t>(std::ranges::find(names, name) - names.begin()));
  P2pOps p2p_ops({operation, rank.gpu(), stream}, name == "batch");
  for (const Arguments& message : messages) p2p_ops.add(message);
  const ops::Flow flow = name == "send" || name == "recv" ? ops::Flow::in_stream : ops::Flow::async;
  Request request;
  rank.use(
      operation,
      [&](Communicator& comm) { request = ops::post(operation, comm, p2p_ops.all, to_stream(stream), flow); },
      Interrupted::fails);
  return PyRequest(request);
}

/// Each stage of a pipeline tells the next what step it begins, in an empty message that only its own matches.
void open_step(Rank& rank, int tag, std::uint64_t microbatches, std::uint64_t chunks, bool forward_only,
               Stream stream) {
  constexpr const char* operation = "pipeline";
  const std::uint64_t step = (microbatches << 7) | (chunks % 64 << 1) | (forward_only ? 1 : 0);
  rank.use(
      operation,
      [&](Communicator& comm) {
        std::vector<ops::P2pOp> p2p_ops;
        if (comm.rank() + 1 < comm.size()) p2p_ops.emplace_back(Send{{}, comm.rank() + 1, tag});
        if (comm.rank() > 0) p2p_ops.emplace_back(Recv{{}, comm.rank() - 1, tag});
        for (ops::P2pOp& op : p2p_ops) op.layout = layout_code(kernel::LayoutKind::schedule, step);
        ops::post(operation, comm, p2p_ops, to_stream(stream), ops::Flow::in_stream);
      },
      Interrupted::fails);
}

}  // namespace

void bind_messages(nb::module_& module, RankClass& rank) {
  nb::class_<PyRequest>(module, "Request")
      .def(
          "wait",
          [](const PyRequest& self, Rank& owner, Stream stream) {
            self.use(owner, "wait", [&](const Request& request) { request.wait(to_stream(stream)); });
          },
          "rank"_a, "stream"_a.none())
      .def(
          "done",
          [](const PyRequest& self, Rank& owner) {
            bool done = false;
            self.use(owner, "done", [&](const Request& request) { done = request.done(); });
            return done;
          },
          "rank"_a)
      .def(
          "length",
          [](const PyRequest& self, Rank& owner, nb::handle index) {
            const auto which = to_integer<std::size_t>("length", "index", index);
            std::size_t length = 0;
            self.use(owner, "length", [&](const Request& request) { length = request.length(which); });
            return length;
          },
          "rank"_a, "index"_a.none())
      .def(
          "source",
          [](const PyRequest& self, Rank& owner, nb::handle index) {
            const auto which = to_integer<std::size_t>("source", "index", index);
            int source = 0;
            self.use(owner, "source", [&](const Request& request) { source = request.source(which); });
            return source;
          },
          "rank"_a, "index"_a.none())
      .def_prop_ro("over", &PyRequest::over);
  rank.def("open_step", &open_step, "tag"_a, "microbatches"_a, "chunks"_a, "forward_only"_a, "stream"_a.none())
      .def("post", &post, "operation"_a, "messages"_a, "stream"_a.none())
      .def(
          "connect",
          [](Rank& self, nb::handle peer) {
            const int other = to_integer("connect", "peer", peer);
            self.use("connect", [&](Communicator& comm) { connect(comm, other); });
          },
          "peer"_a.none());
  module.def("keep_for_ever", [](nb::handle object) { object.inc_ref(); }, "object"_a);
}

}  // namespace peerheap::python
