/* Messages through a pair's two buffers: ops/p2p/device/buffered.hpp and tally.hpp.
 *
 * One rank sends another a few messages with one tag, one in each call. Each end has two blocks, and a buffer has a
 * word for each. A block may give up at any time, and the progress engine then gets the message. The sender's engine
 * announces it, and its data takes no buffer. The receiver's takes whichever header comes next.
 *
 * A header or a `consumed` that lands late is the same as a block that looks late or gives up. */

#ifndef MESSAGES
#define MESSAGES 4
#endif
#define BLOCKS 2
#define BUFFERS 2
#define SENDER 0
#define RECEIVER 1

/* Each sending block is a writer, so a release orders only its own part. The headers are a third. */
#define WRITERS (BLOCKS + 1)
#define WORDS MESSAGES
#include "common.pml"

#define part(at, b) word(b, (at) % BUFFERS)
#define header(at) word(BLOCKS, at)

/* A header and each part hold the message's number, from 1, for the receiver to check. */
#define BUFFERED 64
#define number_in(at) (seen[header(at)] % BUFFERED)

/* For each end. */
byte call[2] = 1; /* the message that its kernel has */
byte position[2]; /* of its Cursor */
byte waiting[2];  /* a bit for each message that its engine has */
byte arrivals[2], setbacks[2];

byte consumed;

/* No protocol looks at these. */
bool unread[BUFFERS];
byte copied; /* parts, by the receiver's kernel */

#ifdef NO_CREDIT
#define is_free(at) true
#else
#define is_free(at) ((at) < consumed + BUFFERS)
#endif

#ifdef NO_WAITING_COUNT
#define is_usable (side == RECEIVER || waiting[side] == 0)
#else
#define is_usable (waiting[side] == 0)
#endif

#ifdef NO_SETBACKS
#define is_done (arrivals[side] == BLOCKS)
#else
#define is_done (arrivals[side] == BLOCKS && setbacks[side] == 0)
#endif

#ifdef FIRST_WRITES_HEADER
#define writes_header (arrivals[side] == 1 && ok)
#else
#define writes_header is_done
#endif

#ifdef FIRST_CONSUMES
#define consumes (arrivals[side] == 1 && ok)
#else
#define consumes is_done
#endif

inline read_part(at, b, number) {
  require(wrong_message, number_in(at) == number);
  require(stale_data, seen[part(at, b)] == number)
}

inline forget(w) { latest[w] = 0; land(w) }

/* What has been read is cleared here to save states. */
inline deliver(at) {
  if
  :: seen[header(at)] >= BUFFERED -> unread[at % BUFFERS] = false; forget(part(at, 0)); forget(part(at, 1))
  :: else
  fi;
  forget(header(at));
  position[RECEIVER]++
}

inline send_part() {
  require(overwritten, !unread[at % BUFFERS]);
  store(part(at, block), call[side])
}

inline receive_part() {
  land(header(at));
  read_part(at, block, call[side]);
  copied++
}

inline arrive() {
#ifndef NO_RELEASE
  if
  :: side == SENDER && ok -> fence(block)
  :: else
  fi;
#endif
  arrivals[side]++;
  setbacks[side] = setbacks[side] + !ok;
  if
  :: side == SENDER && writes_header ->
     fence(block);
     store(header(at), BUFFERED | call[side]);
     unread[at % BUFFERS] = true
  :: side == RECEIVER && consumes -> consumed = at + 1
  :: else
  fi;
  if
  :: side == SENDER && is_done -> position[side] = at + 1
  :: side == RECEIVER && is_done -> require(stale_data, copied == BLOCKS); deliver(at)
  :: arrivals[side] == BLOCKS && !is_done -> waiting[side] = waiting[side] | (1 << call[side])
  :: else
  fi;
  if
  :: arrivals[side] == BLOCKS ->
     arrivals[side] = 0; setbacks[side] = 0; copied = (side == SENDER -> copied : 0); call[side]++
  :: else
  fi;
  at = 0; may_try = false; ok = false
}

proctype Block(bit side; bit block) {
  byte calls, at;
  bool may_try, ok;

  do
  :: calls == MESSAGES -> break
  :: d_step { calls < MESSAGES && calls < call[side] -> calls++; at = position[side]; may_try = is_usable }
     if
     :: d_step { may_try && side == SENDER && is_free(at) -> send_part(); ok = true }
        d_step { arrive() }
     :: d_step { may_try && side == RECEIVER && latest[header(at)] >= BUFFERED -> receive_part(); ok = true }
        d_step { arrive() }
     :: d_step { arrive() } /* it gives up */
     fi
  od
}

/* Sets `i` to the earliest message that an engine has, and takes it out. */
inline take_earliest(side) {
  for (j : 1 .. MESSAGES) { i = (has(waiting[side], MESSAGES + 1 - j) -> MESSAGES + 1 - j : i) }
  waiting[side] = waiting[side] ^ (1 << i)
}

/* It ends only when every message has passed, so a lost one is a deadlock. */
proctype Engines() {
#define next position[RECEIVER]
  do
  :: d_step { waiting[SENDER] != 0 -> take_earliest(SENDER); store(header(position[SENDER]), i); position[SENDER]++ }
  :: d_step {
       waiting[RECEIVER] != 0 && next < MESSAGES && latest[header(next)] != 0 ->
       land(header(next));
       take_earliest(RECEIVER);
       require(wrong_message, number_in(next) == i);
       if
       :: seen[header(next)] >= BUFFERED -> read_part(next, 0, i); read_part(next, 1, i)
       :: else
       fi;
       deliver(next);
       consumed = next
     }
  :: next == MESSAGES && call[RECEIVER] > MESSAGES && waiting[SENDER] == 0 && waiting[RECEIVER] == 0 -> break
  od
}

init {
  atomic { run Block(SENDER, 0); run Block(SENDER, 1); run Block(RECEIVER, 0); run Block(RECEIVER, 1); run Engines() }
}
