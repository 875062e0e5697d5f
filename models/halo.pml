/* The two halves of a halo plan's inbox: ops/halo/device/round.hpp and exchange.hpp, with dense_packets.hpp.
 *
 * The ranks stand in a row or in a ring, and a face goes each way between neighbours. A rank may send before its step,
 * as `begin` does, or within it. Faces of the reverse exchange use the same slots in the same way. */

#define LAP 4
#define FACE 2 /* words */
#define WORDS (RANKS * (2 * FACE + 3))
#include "common.pml"

#ifdef ONE_HALF
#define half 0
#else
#define half (round % 2)
#endif

#define between(from, to, index) word(from, (to) * (2 * FACE + 3) + (index))
#define face(from, to, at) between(from, to, half * FACE + (at))
#define call(from, to) between(from, to, 2 * FACE + round % 2)
#define count(from, to) between(from, to, 2 * FACE + 2)
#define flag (LAP | round)

#define peer other(me, n % (RANKS - 1))
#define is_neighbour(rank) (periodic || (rank) == me + 1 || (rank) + 1 == me)

/* The twin leaves a word as it is for a lap, as if a face could shrink. */
#ifdef SHRINKING_FACE
#define length (FACE - (round != 1))
#else
#define length FACE
#endif

#ifdef EQUAL_COUNT
#define has_come(w) (seen[w] == round)
#else
#define has_come(w) reached(seen[w], round, LAP)
#endif

inline send_faces() {
  d_step {
    for (i : 0 .. RANKS - 2) {
      k = other(me, i);
      for (j : 1 .. is_neighbour(k) * length) { store(face(me, k, j - 1), FRESH | packets * flag) }
    }
    skip
  }
  if
  :: packets
  :: d_step {
       !packets ->
#ifndef NO_RELEASE
       fence(me);
#endif
       for (i : 0 .. RANKS - 2) {
         if
         :: is_neighbour(other(me, i)) -> store(count(me, other(me, i)), round)
         :: else
         fi
       }
       skip
     }
  fi
}

inline post_call() {
  d_step { for (i : 0 .. RANKS - 2) { store(call(me, other(me, i)), flag) }; skip }
}

proctype Rank(byte me; bool packets; bool periodic) {
  byte round = 1, n;

  do
  :: if
     :: send_faces(); post_call()
     :: post_call(); send_faces()
     fi;

#define next_word face(peer, me, n / (RANKS - 1))
     atomic {
       for (n : 0 .. RANKS - 2) { await(call(peer, me), seen[call(peer, me)] == flag) }
       for (n : 0 .. (RANKS - 1) * length - 1) {
         if
         :: is_neighbour(peer) && packets -> await(next_word, value(next_word) == flag); take(next_word)
         :: is_neighbour(peer) && !packets -> await(count(peer, me), has_come(count(peer, me))); take(next_word)
         :: else
         fi
       }
       n = 0;
       round = (round + 1) % LAP
     }
  od
}

init {
  bool packets, periodic;
  byte rank;
  atomic {
    select (rank : 0 .. 3);
    packets = rank % 2;
    periodic = rank / 2 || RANKS == 2;
    for (rank : 0 .. RANKS - 1) { run Rank(rank, packets, periodic) }
  }
}
