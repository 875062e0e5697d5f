// Is linked into the tests' copy of the library, where it replaces a weak definition.
#include "peer/stand_in.hpp"

namespace peerheap {
namespace {

thread_local peer::Machine* stand_in = nullptr;

}  // namespace

peer::Machine& peer::Machine::current() { return stand_in != nullptr ? *stand_in : own(); }

void test::stand_in_on_this_thread(peer::Machine* machine) { stand_in = machine; }

}  // namespace peerheap
