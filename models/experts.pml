/* The slots of dispatch and combine (round.hpp). A plan's rounds take the halves of its inbox in turn.
 *
 * In each round a rank sends each peer no chunk of data, one or two, as the routing has it. It raises its flag after each,
 * and once even if it has none. The first flag says how many there are. A rank sends all before it receives, as the
 * halves of a call do, which lets it run furthest ahead. */

#define LAP 4
#define CHUNKS 2
#define WORDS (2 * (CHUNKS + 1) * RANKS)
#include "common.pml"

#ifdef ONE_HALF
#define half 0
#else
#define half (round % 2)
#endif
#ifdef ONE_FLAG
#define flags_half 0
#else
#define flags_half half
#endif
#define place(from, to, in_half, index) word(from, ((to) * 2 + (in_half)) * (CHUNKS + 1) + (index))
#define data(from, to, chunk) place(from, to, half, chunk)
#define flag(from, to) place(from, to, flags_half, CHUNKS)

/* The round, how many chunks there are, and how many have gone. */
#define flag_of(total, gone) (round * 16 + (total) * 4 + (gone))
#ifdef NO_ROUND
#define is_of_round(w) true
#else
#define is_of_round(w) (seen[w] / 16 == round)
#endif
#define has_reached(w, gone) (is_of_round(w) && seen[w] % 4 >= (gone))

proctype Rank(byte me) {
  byte round, total, chunk, n;

  do
  :: atomic { select (total : 0 .. CHUNKS) }
     do
     :: atomic {
          chunk == 0 || chunk < total ->
          for (i : 0 .. RANKS - 2) {
            if
            :: chunk < total -> store(data(me, other(me, i), chunk), FRESH | round)
            :: else
            fi
          }
#ifndef NO_RELEASE
          fence(me);
#else
          for (i : 0 .. RANKS - 2) { land(flag(me, other(me, i))) }
#endif
          chunk++;
          for (i : 0 .. RANKS - 2) {
#ifdef SILENT_IF_EMPTY
            if
            :: total == 0
            :: else ->
#endif
            store(flag(me, other(me, i)), flag_of(total, chunk))
#ifdef SILENT_IF_EMPTY
            fi
#endif
          }
          skip
        }
     :: else -> break
     od;
     do
     :: atomic {
          n < RANKS - 1 ->
          await(flag(other(me, n), me), has_reached(flag(other(me, n), me), 1));
          total = seen[flag(other(me, n), me)] / 4 % 4;
          chunk = 0
        }
        do
        :: atomic {
             chunk < total ->
             await(flag(other(me, n), me), has_reached(flag(other(me, n), me), chunk + 1));
             take(data(other(me, n), me, chunk));
             require(wrong_message, seen[data(other(me, n), me, chunk)] == round);
             latest[data(other(me, n), me, chunk)] = 0;
             land(data(other(me, n), me, chunk));
             chunk++
           }
        :: else -> n++; break
        od
     :: else -> break
     od;
     atomic { n = 0; total = 0; chunk = 0; round = (round + 1) % LAP }
  od
}

init {
  byte rank;
  atomic { for (rank : 0 .. RANKS - 1) { run Rank(rank) } }
}
