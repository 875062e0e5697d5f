/* Flag-in-data with changing sizes: ops/all_reduce/push.hpp on step.hpp, packet.hpp and error_path.hpp.
 *
 * Each step pushes any number of packets, to everyone or to rank 0 alone. A step with none stands for any algorithm
 * that does not use the inbox. */

#ifndef PACKETS
#define PACKETS 2
#endif
#define LAP 8
#define SLOT (2 * PACKETS)
#define WORDS (2 * RANKS * (1 + SLOT))
#include "common.pml"

#ifdef ONE_HALF
#define half(step) 0
#else
#define half(step) ((step) % 2)
#endif

#ifdef CLEAR_ONCE_A_LAP
#define CLEARING_PERIOD LAP
#else
#define CLEARING_PERIOD (LAP / 2)
#endif

#ifdef NO_TOP_BIT
#define flag(step) (step)
#else
#define flag(step) (LAP | (step))
#endif

#define call(from, to, step) word(from, (2 * (to) + (step) % 2) * (1 + SLOT))
#define inbox(from, to, step, at) word(from, (2 * (to) + half(step)) * (1 + SLOT) + 1 + (at))

#ifdef ONE_FLAG_A_PACKET
#define arrived(w, at) ((at) % 2 == 1 || value(w) == flag(step))
#else
#define arrived(w, at) (value(w) == flag(step))
#endif

/* The program, which the first rank to come to a step makes up. */
typedef Call { byte begun; byte words; byte receivers }
Call program[LAP];

#define received (has(receivers, me) * words)

inline clear_inbox(of_step, from) {
  for (i : 0 .. RANKS - 2) {
    for (j : from .. SLOT - 1) {
      k = inbox(other(me, i), me, of_step, j);
      require(overwritten, latest[k] < FRESH);
      seen[k] = 0;
      latest[k] = 0
    }
  }
  skip
}

active [RANKS] proctype Rank() {
  byte me = _pid, step, words, receivers, n;
#ifdef UNFLUSHED_CLEAR
  byte late_clear = SLOT;
#endif

  do
  :: atomic {
       !has(program[step].begun, me);
       if
       :: program[step].begun == 0 ->
          select (words : 0 .. PACKETS);
          program[step].words = 2 * words;
          if
          :: program[step].receivers = EVERYONE
#ifdef REDUCE
          :: words != 0 -> program[step].receivers = 1
#endif
          fi
       :: else
       fi;
       d_step {
         words = program[step].words;
         receivers = program[step].receivers;
         program[step].begun = program[step].begun | (1 << me);
         if
         :: program[step].begun == EVERYONE ->
            program[step].begun = 0; program[step].words = 0; program[step].receivers = 0
         :: else
         fi;

         for (i : 0 .. RANKS - 2) {
           k = other(me, i);
           for (j : 1 .. has(receivers, k) * words) { store(inbox(me, k, step, j - 1), FRESH | flag(step)) }
#ifndef NO_CALLS
           store(call(me, k, step), FRESH | flag(step))
#endif
         }
         skip
       }
     }

#ifdef UNFLUSHED_CLEAR
     d_step { clear_inbox(step + 1, late_clear); late_clear = SLOT }
#endif

#define next_call call(other(me, n), me, step)
#define next_word inbox(other(me, n % (RANKS - 1)), me, step, n / (RANKS - 1))
     atomic {
#ifndef NO_CALLS
       for (n : 0 .. RANKS - 2) { await(next_call, value(next_call) == flag(step)); take(next_call) }
#endif
       for (n : 0 .. received * (RANKS - 1) - 1) {
         await(next_word, arrived(next_word, n / (RANKS - 1)));
         take(next_word)
       }
       if
       :: step % CLEARING_PERIOD < 2 ->
#ifdef UNFLUSHED_CLEAR
          late_clear = received
#else
          clear_inbox(step, received)
#endif
       :: else
       fi;
       step = (step + 1) % LAP;
       words = 0; receivers = 0; n = 0
     }
  od
}
