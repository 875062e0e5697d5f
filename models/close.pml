/* Closing: Engine::report_unread, and `find_unread` in sender.hpp and receiver.hpp.
 *
 * One rank sends another up to two eager messages through the shared queue, and each rank closes when it likes. The
 * receiver may have received a message by then, have kept it as unexpected, or not have seen it. */

#define MESSAGES 2
#define WORDS MESSAGES
#include "common.pml"

#define SENDER 0
#define RECEIVER 1
#define header(at) word(SENDER, at)
#define consumed word(RECEIVER, 0)
#define closed word(RECEIVER, 1)

byte sent, received, ended;
bool reported;

inline end_rank() {
  ended++;
  require(unreported, ended < 2 || received == sent || reported);
  require(false_blame, ended < 2 || received != sent || !reported)
}

active proctype Sender() {
  do
  :: d_step { sent < MESSAGES -> store(header(sent), 1); sent++ }
  :: break
  od;
#ifndef UNFLUSHED_HEADER
  atomic { fence(SENDER) }
#endif
  do
  :: d_step { in_flight(closed) -> land(closed) }
  :: d_step { in_flight(consumed) -> seen[consumed]++ }
  :: break
  od;
#ifndef NO_SENDER_LOOK
  reported = reported || seen[closed] != 0 && seen[consumed] != sent;
#endif
  atomic { end_rank() }
}

#define position latest[consumed]
#define has_header (position < MESSAGES && seen[header(position)] != 0)

active proctype Receiver() {
  byte unexpected;

  do
  :: d_step { position < MESSAGES && in_flight(header(position)) -> land(header(position)) }
  :: d_step { has_header -> position++; received++ }
  :: d_step { has_header -> position++; unexpected++ }
  :: d_step { unexpected != 0 -> unexpected--; received++ }
  :: break
  od;
#ifndef UNRELEASED_CLOSE
  atomic { fence(RECEIVER) }
#endif
  atomic { store(closed, 1) }
#ifndef UNFLUSHED_CLOSE
  atomic { fence(RECEIVER) }
#endif
#ifndef NO_UNEXPECTED_LOOK
  reported = reported || unexpected != 0;
#endif
  reported = reported || has_header;
  atomic { end_rank() }
}
