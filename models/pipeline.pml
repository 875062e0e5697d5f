/* The cells of a pipeline: pipeline.hpp and flags.hpp, as ops/reduce_scatter/pipelined.hpp and ops/all_reduce/ring.hpp
 * use them.
 *
 * One block of each rank runs a step of CHUNKS chunks. Every stage but the last writes to all peers, or with RING to the
 * next. A cell holds the number of its chunk. */

#ifndef CHUNKS
#define CHUNKS 5
#endif
#ifndef RANKS
#define RANKS 2
#endif

#ifdef RING
#define STAGES (2 * RANKS - 1)
#define TARGETS 1
#else
#define STAGES 3
#define TARGETS (RANKS - 1)
#endif

#define CELLS (3 * (STAGES - 1))
#define WORDS (TARGETS * CELLS + RANKS)
#include "common.pml"

#ifdef TWO_FIRST_CELLS
#define depth(stage) 2
#elif defined(ONE_LATER_CELL)
#define depth(stage) ((stage) % 2 == 0 -> 3 : 1)
#else
#define depth(stage) ((stage) % 2 == 0 -> 3 : 2)
#endif

/* `target` counts as `other` does, from the sender. */
#define cell(from, target, stage, chunk) word(from, (target) * CELLS + 3 * (stage) + (chunk) % depth(stage))
#define flag(from, to) word(from, TARGETS * CELLS + (to))
#define sender(target) ((me + RANKS - 1 - (target)) % RANKS)
#define is_busy(stage) (turn >= (stage) && turn - (stage) < CHUNKS)

#ifdef RING
#define is_partner(index) ((index) == 0 || (index) == RANKS - 2)
#else
#define is_partner(index) true
#endif

/* The twin waits for the rank that writes to it, and not for the one that it writes to. */
#ifdef NO_CREDIT
#define is_awaited(index) ((index) == RANKS - 2)
#else
#define is_awaited(index) is_partner(index)
#endif

inline write(stage) {
  for (j : 0 .. TARGETS - 1) { store(cell(me, j, stage, turn - (stage)), FRESH | (turn - (stage))) }
}

inline first_stage() {
  d_step {
    if
    :: is_busy(0) -> write(0)
    :: else
    fi;
    skip
  }
}

/* Peers learn of neither the writes nor the reads before the flag, so all three can be one transition. */
inline later_stages_and_flag() {
  d_step {
    for (i : 1 .. STAGES - 2) {
      if
      :: is_busy(i) -> write(i)
      :: else
      fi
    }
    for (i : 1 .. STAGES - 1) {
      for (j : 0 .. is_busy(i) * TARGETS - 1) {
        k = cell(sender(j), j, i - 1, turn - i);
        take(k);
        require(wrong_message, value(k) == turn - i)
      }
    }
#ifndef NO_RELEASE
    fence(me);
#endif
    for (i : 0 .. RANKS - 2) { latest[flag(me, other(me, i))] = is_partner(i) * (turn + 1) }
    turn++
  }
}

proctype Rank(byte me) {
  byte turn, n;

  do
  :: atomic { turn < CHUNKS + STAGES - 1 -> first_stage() }
     atomic {
       for (n : 0 .. RANKS - 2) { await(flag(other(me, n), me), !is_awaited(n) || seen[flag(other(me, n), me)] >= turn) }
       n = 0;
       later_stages_and_flag()
     }
  :: else -> break
  od
}

init {
  byte rank;
  atomic { for (rank : 0 .. RANKS - 1) { run Rank(rank) } }
}
