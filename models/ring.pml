/* Large messages: the ring, its clear-to-send, and the blocks that claim its chunks (ring.hpp).
 *
 * One rank sends another MESSAGES messages of 1 to ROWS rows. Each end has BLOCKS blocks, which may claim from any
 * strand. The first of them also runs the engine, which begins and ends a transfer. Stamps never come round. */

#ifndef BLOCKS
#define BLOCKS 2
#endif
#ifndef STRANDS
#define STRANDS 1
#endif
#ifndef MESSAGES
#define MESSAGES 2
#endif
#ifndef ROWS
#define ROWS 4
#endif
#define PLACES 2

#define WRITERS 2
#define WORDS (2 * PLACES * STRANDS)
#include "common.pml"

#define SENDER 0
#define RECEIVER 1

/* An end's flags are `filled` or `drained`. A block's fence covers its chunk, and here not even its earlier flags. */
#define place(s, row) ((s) * PLACES + (row) % PLACES)
#define flag(end, s, row) word(end, place(s, row))
#define chunk(row) word(SENDER, PLACES * STRANDS + place(strand, row))
#define clear_to_send word(RECEIVER, PLACES * STRANDS)

/* Each end's Transfer. */
byte count[2], rows[2], moved[2]; /* `rows` is 0 between messages */
byte next_row[2 * STRANDS];
#define next_of(s) next_row[me * STRANDS + (s)]
#define NONE 0

byte announced; /* the rows of the message that the receiver has cleared */

#ifdef UNNUMBERED_STAMPS
#define stamp(row) ((row) + 1)
#else
#define stamp(row) (count[me] * ROWS + (row) + 1)
#endif
#define row_of(stamp) (((stamp) - 1) % ROWS)
#define contents(row) (counted * ROWS + (row))

#ifdef NO_CREDIT
#define has_room(s, next) true
#else
#define has_room(s, next) (row_of(next) < PLACES || seen[flag(RECEIVER, s, row_of(next))] == (next) - PLACES)
#endif
#define can_move(s, next) (me == SENDER -> has_room(s, next) : seen[flag(SENDER, s, row_of(next))] == (next))
#define awaited_flag(s, next) flag(1 - me, s, row_of(next))

#ifdef ENDS_WHEN_CLAIMED
#define is_complete (next_of(0) == NONE && next_of(STRANDS - 1) == NONE)
#else
#define is_complete (moved[me] == rows[me] * STRANDS)
#endif

inline begin() {
  count[me]++;
  rows[me] = announced;
  moved[me] = 0;
  for (i : 0 .. STRANDS - 1) { next_of(i) = stamp(0) }
  skip
}

/* The sender waits for no `drained` stamp of a message's last PLACES rows, so the receiver leaves those out. A block has
 * no fence after its last stamp, which could otherwise land on top of another block's for the next message. The model
 * lets two blocks' stamps land in order, except with STAMPS_OVERTAKE. */
#ifdef STAMPS_OVERTAKE
byte stamper[PLACES * STRANDS];
inline land_own_stamps() {
  for (i : 0 .. PLACES * STRANDS - 1) {
    if
    :: me == RECEIVER && stamper[i] == block -> land(word(RECEIVER, i)); stamper[i] = 0
    :: else
    fi
  }
  skip
}
#else
#define land_own_stamps() skip
#endif

#ifndef STAMPS_EVERY_ROW
#define is_stamped(row) ((row) + PLACES < rows[me])
#else
#define is_stamped(row) true
#endif

inline stamp_drained(row) {
  land_own_stamps();
  if
  :: !is_stamped(row)
#ifdef STAMPS_OVERTAKE
  :: is_stamped(row) && in_flight(flag(RECEIVER, strand, row)) -> seen[flag(RECEIVER, strand, row)] = next
  :: else -> store(flag(RECEIVER, strand, row), next); stamper[place(strand, row)] = block
#else
  :: else -> land(flag(RECEIVER, strand, row)); store(flag(RECEIVER, strand, row), next)
#endif
  fi
}

inline move(row) {
  if
  :: me == SENDER ->
     store(chunk(row), FRESH | contents(row));
#ifndef NO_RELEASE
     land(chunk(row));
#endif
     store(flag(SENDER, strand, row), next)
  :: else ->
     take(chunk(row));
     require(wrong_message, value(chunk(row)) == contents(row));
     latest[chunk(row)] = 0;
     land(chunk(row));
     stamp_drained(row)
  fi;
  moved[me]++
}

#ifdef CLAIM_THEN_WAIT
#define may_claim(s, next) true
#else
#define may_claim(s, next) can_move(s, next)
#endif

#define can_look(s) (next_of(s) != NONE && may_claim(s, next_of(s)))
#define land_flag(s, next) d_step { next != NONE && in_flight(awaited_flag(s, next)) -> land(awaited_flag(s, next)) }

#ifdef NO_COMPARE_AND_SWAP
#define wins true
#else
#define wins (next_of(strand) == next)
#endif

#ifdef NO_CLEAR_TO_SEND
#define may_begin (announced != 0 && count[me] < MESSAGES)
#define FEWEST_ROWS ROWS /* so that the sender knows the size without being cleared */
#else
#define may_begin (seen[clear_to_send] != count[me])
#define FEWEST_ROWS 1
#endif

proctype Block(byte me; byte block) {
  byte strand, next, counted;

  do
  /* Ring::claim. Once it has looked, another block may get there first. */
  :: atomic {
       if
       :: can_look(0) -> strand = 0
       :: STRANDS > 1 && can_look(STRANDS - 1) -> strand = STRANDS - 1
       fi;
       next = next_of(strand)
     }
     atomic {
       if
       :: wins -> next_of(strand) = (row_of(next) + 1 < rows[me] -> next + 1 : NONE); counted = count[me]
       :: else -> next = NONE; strand = 0
       fi
     }
     atomic {
       if
       :: next != NONE ->
#ifdef CLAIM_THEN_WAIT
          do
          :: can_move(strand, next) -> break
          :: land_flag(strand, next)
          od;
          skip;
#endif
          d_step { move(row_of(next)); next = NONE; strand = 0; counted = 0 }
       :: else
       fi
     }
  :: land_flag(0, next_of(0))
  :: land_flag(STRANDS - 1, next_of(STRANDS - 1))

  /* The engine. */
  :: atomic {
       block == 0 && me == RECEIVER && rows[me] == 0 && count[me] < MESSAGES ->
       select (announced : FEWEST_ROWS .. ROWS);
       d_step { land_own_stamps(); begin(); store(clear_to_send, count[me]) }
     }
  :: d_step { block == 0 && me == SENDER && rows[me] == 0 && in_flight(clear_to_send) -> land(clear_to_send) }
  :: d_step { block == 0 && me == SENDER && rows[me] == 0 && may_begin -> begin() }
  :: d_step { block == 0 && rows[me] != 0 && is_complete -> rows[me] = 0; moved[me] = 0 }
  :: rows[me] == 0 && count[me] == MESSAGES -> break
  od
}

init {
  atomic { for (i : 0 .. BLOCKS - 1) { run Block(SENDER, i); run Block(RECEIVER, i) } }
}
