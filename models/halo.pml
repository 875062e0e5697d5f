/* The two halves of a halo plan's inbox: ops/halo/device/round.hpp, exchange.hpp and neighbour_step.hpp, with
 * dense_packets.hpp.
 *
 * The ranks stand in a row or in a ring, and wait only for their neighbours, so the ends of a row can be two rounds
 * apart. A face goes each way between neighbours. With ONE_WAY it goes only to the higher rank, and the greeting alone
 * holds its writer back. A rank may send before it greets, as `begin` does, or after. Faces of the reverse exchange use
 * the same slots in the same way. */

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
#ifdef ONE_ARRIVAL_SLOT
#define arrival(from, to) between(from, to, 2 * FACE)
#else
#define arrival(from, to) between(from, to, 2 * FACE + round % 2)
#endif
#define count(from, to) between(from, to, 2 * FACE + 2)
#define flag (LAP | round)
#define greeting (LAP | round)

#define peer other(me, n % (RANKS - 1))
#define is_neighbour(rank) (periodic || (rank) == me + 1 || (rank) + 1 == me)

#ifdef ONE_WAY
#define sends_to(rank) (is_neighbour(rank) && (rank) > me)
#define hears_from(rank) (is_neighbour(rank) && (rank) < me)
#else
#define sends_to(rank) is_neighbour(rank)
#define hears_from(rank) is_neighbour(rank)
#endif

#ifdef MEETS_ONLY_SENDERS
#define meets(rank) hears_from(rank)
#else
#define meets(rank) is_neighbour(rank)
#endif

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
      for (j : 1 .. sends_to(k) * length) { store(face(me, k, j - 1), FRESH | packets * flag) }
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
         :: sends_to(other(me, i)) -> store(count(me, other(me, i)), round)
         :: else
         fi
       }
       skip
     }
  fi
}

inline greet() {
  d_step {
    for (i : 0 .. RANKS - 2) {
      if
      :: is_neighbour(other(me, i)) -> store(arrival(me, other(me, i)), greeting)
      :: else
      fi
    }
    skip
  }
}

proctype Rank(byte me; bool packets; bool periodic) {
  byte round = 1, n;

  do
  :: if
     :: send_faces(); greet()
     :: greet(); send_faces()
     fi;

#define next_word face(peer, me, n / (RANKS - 1))
     atomic {
       for (n : 0 .. RANKS - 2) {
         if
         :: meets(peer) -> await(arrival(peer, me), seen[arrival(peer, me)] == greeting)
         :: else
         fi
       }
       for (n : 0 .. (RANKS - 1) * length - 1) {
         if
         :: hears_from(peer) && packets -> await(next_word, value(next_word) == flag); take(next_word)
         :: hears_from(peer) && !packets -> await(count(peer, me), has_come(count(peer, me))); take(next_word)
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
