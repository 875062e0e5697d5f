/* A tag's own queue: headers, slots and packets (wire.hpp, slot.hpp, eager.hpp, sender.hpp and receiver.hpp).
 *
 * One rank sends another messages with one tag. A message has one word of packets or two. With WITH_LARGE it has one,
 * or is large and has only a header. The eager kernel may try a message first, and hands it to the engine if either of
 * its two blocks finds the slot busy. */

#define SHARED 1
#define OWN 2
#define SLOTS (OWN + SHARED)
#define DEPTH 4
#define USES 4                 /* a lap of the packets' flags */
#define POSITIONS (OWN * USES) /* and two laps of the queue */
#define LARGE 0                /* as a size */
#ifdef WITH_LARGE
#define SMALLEST LARGE
#define ROOM 1
#else
#define SMALLEST 1
#define ROOM 2
#endif

/* Each slot and each header counts as a writer, so a release orders only the clearing of one slot. */
#define WRITERS (SLOTS + DEPTH + 1)
#define WORDS 2
#include "common.pml"

#define packet(s, at) word(s, at)
#define header(at, part) word(SLOTS + (at) % DEPTH, part)
#define ack(s) word(SLOTS + DEPTH, (s) - OWN)

/* The sender's. */
byte position, clean, waiting; /* its Cursor */
byte uses[SHARED];
byte consumed;    /* as far as it has landed */
byte handed_size; /* of a message that the eager kernel has handed over */
byte handed_sent; /* and the words of it that are written */

/* The receiver's. */
byte read; /* what it has stored in `consumed` */

byte on_their_way;

#define after(at) (((at) + 1) % POSITIONS)
#define flag(use) (USES | (use))
#define own_slot (position % OWN)
#define own_use (position / OWN)

#define lead ((position + POSITIONS - consumed) % POSITIONS)
#ifdef UNSIGNED_CREDIT
#define is_within(depth) (lead < (depth))
#else
#define is_within(depth) (lead < (depth) || lead == POSITIONS - 1)
#endif

#ifdef NO_CREDIT
#define has_room true
#else
#define has_room is_within(DEPTH)
#endif

#ifdef NO_ACK
#define is_acked(s) true
#else
#define is_acked(s) (seen[ack(s)] == uses[(s) - OWN])
#endif

/* Both words of a header start with the lap. The first goes on with the message's number, for the receiver to check,
 * and the second with the size, the slot and its use. A word that has been read keeps only its lap. */
#ifdef NO_LAPS
#define lap(at) 1
#else
#define lap(at) (1 + (at) / DEPTH)
#endif
#define lap_in(w) (value(w) % 3)
#define rest_of(w) (value(w) / 3)
#define described(size, slot, use) ((size) == LARGE -> 0 : (size) + ROOM * ((use) + USES * (slot)))

#ifdef ONE_LAP_A_HEADER
#define has_header (lap_in(header(read, 0)) == lap(read))
#else
#define has_header (lap_in(header(read, 0)) == lap(read) && lap_in(header(read, 1)) == lap(read))
#endif

inline write_header(number, size, slot, use) {
  store(header(position, 0), FRESH | (lap(position) + 3 * (number)));
  store(header(position, 1), FRESH | (lap(position) + 3 * described(size, slot, use)))
}

inline write_packet(number, slot, use, at) { store(packet(slot, at), FRESH | (number) * 2 * USES | flag(use)) }

#define land_credit d_step { consumed != read -> consumed = after(consumed) }
#define land_ack(s) d_step { in_flight(ack(s)) -> land(ack(s)) }

/* The code forgets which slots are clean four times in a lap of the flags, and the model twice. The model also forgets
 * what credit it has seen, which is the worst case and saves states. */
inline advance() {
  position = after(position);
  consumed = (position + POSITIONS - DEPTH) % POSITIONS;
  if
  :: position % (POSITIONS / 2) == 0 -> clean = 0
  :: else
  fi
}

#define HEADER 2 /* as a member of `handed_sent` */

#ifdef NO_WAITING_COUNT
#define is_usable (waiting < 2)
#else
#define is_usable (waiting == 0)
#endif
#define number ((position + waiting) % POSITIONS)

/* Block b has word b if there is one, and block 0 the header too. */
inline run_block(b) {
  looked = looked | (1 << b);
  if
  :: is_within(OWN) ->
     if
     :: b == 0 -> write_header(number, size, own_slot, own_use); written = written | (1 << HEADER)
     :: else
     fi;
     if
     :: b < size -> write_packet(number, own_slot, own_use, b); written = written | (1 << b)
     :: else
     fi
  :: else -> setback = true
  fi
}

/* Each block looks in its own time. */
inline look() {
  do
  :: land_credit
  :: d_step { !has(looked, 0) -> run_block(0) }; break
  :: d_step { !has(looked, 1) -> run_block(1) }; break
  od
}

/* The host runs a tag's calls one after another, and the engine may run beside them. */
proctype Calls() {
  byte size, looked, written;
  bool setback;

  /* A call that finds a send waiting joins the backlog, which is the same as to come when the engine has sent that. */
  do
  :: d_step { waiting == 0 -> waiting++; on_their_way++ } /* straight to the engine */
  :: atomic { is_usable && has(clean, own_slot) -> select (size : 1 .. ROOM); on_their_way++ }
     atomic { look() }
     atomic {
       look();
       if
       :: setback -> waiting++; handed_size = size; handed_sent = written
       :: else -> advance()
       fi;
       size = 0; looked = 0; written = 0; setback = false
     }
  od
}
#undef number

#ifdef SHARED_SLOT_FIRST
#define may_share true
#else
#define may_share !is_within(OWN)
#endif
#define takes_shared(s) \
  has_room && size != LARGE && may_share && is_acked(s) -> \
  slot = s; use = (uses[s - OWN] + 1) % USES; uses[s - OWN] = use; clears = use % (USES / 2) == 1

proctype SendingEngine() {
  byte size, slot, use;
  bool clears;

end:
  do
  :: atomic {
       waiting != 0 ->
       if
       :: handed_size != 0 -> size = handed_size
       :: else -> select (size : SMALLEST .. ROOM)
       fi;
       do
       :: land_credit
       :: land_ack(OWN)
       :: has_room && size == LARGE -> break
       :: has_room && size != LARGE && is_within(OWN) ->
          slot = own_slot; use = own_use; clears = !has(clean, slot); clean = clean | (1 << slot); break
       :: takes_shared(OWN); break
       od;
       skip;
       d_step {
#ifndef NO_CLEARING
         if
         :: clears ->
            for (i : 0 .. ROOM - 1) { store(packet(slot, i), 0) }
#ifndef UNRELEASED_CLEAR
            fence(slot)
#endif
         :: else
         fi;
#endif
         /* A word that is written again changes nothing, provided that it is the same word in the same place. */
         require(overwritten, handed_sent == 0 || slot == own_slot && !clears);
         if
         :: !has(handed_sent, HEADER) -> write_header(position, size, slot, use)
         :: else
         fi;
         for (i : 0 .. size - 1) {
           if
           :: !has(handed_sent, i) -> write_packet(position, slot, use, i)
           :: else
           fi
         }
         advance();
         waiting--;
         handed_sent = 0; handed_size = 0; size = 0; use = 0; clears = false; slot = 0
       }
     }
  od
}

/* The eager kernel accepts no header or packet that the engine would not, so one receiver stands for both. */
proctype Receiver() {
  byte size, slot, use, at, number;

end:
  do
  :: atomic {
       on_their_way != 0 ->
       do
       :: has_header -> break
       :: d_step { in_flight(header(read, 0)) -> land(header(read, 0)) }
       :: d_step { in_flight(header(read, 1)) -> land(header(read, 1)) }
       od;
       skip;
       d_step {
         take(header(read, 0));
         take(header(read, 1));
         number = rest_of(header(read, 0));
         require(wrong_message, number == read);
         i = rest_of(header(read, 1));
         if
         :: i != 0 -> size = (i - 1) % ROOM + 1; use = (i - 1) / ROOM % USES; slot = (i - 1) / ROOM / USES
         :: else
         fi;
         for (i : header(read, 0) .. header(read, 1)) { latest[i] = lap_in(i); land(i) }
#ifdef EARLY_CREDIT
         read = after(read)
#else
         skip
#endif
       }
       for (at : 0 .. size - 1) {
         await(packet(slot, at), value(packet(slot, at)) % (2 * USES) == flag(use));
         take(packet(slot, at));
         require(wrong_message, value(packet(slot, at)) / (2 * USES) == number);
         latest[packet(slot, at)] = flag(use);
         land(packet(slot, at))
       }
       if
       :: slot >= OWN -> store(ack(slot), use)
       :: else
       fi;
#ifndef EARLY_CREDIT
       read = after(read);
#endif
       on_their_way--;
       size = 0; slot = 0; use = 0; at = 0; number = 0
     }
  od
}

init {
  atomic {
#ifndef NO_CLEARING /* that twin starts clean, and goes wrong a lap later */
    /* A new inbox may hold anything, such as the flag of each slot's first use. */
    for (i : 0 .. SLOTS * WORDS - 1) { latest[i] = flag((i < OWN * WORDS -> 0 : 1)); land(i) }
#endif
    run Calls(); run SendingEngine(); run Receiver()
  }
}
