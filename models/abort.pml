/* Failure: the `failed_peer` rule of call_state.hpp and error_path.hpp, in the all-reduces that use flags.hpp, and the
 * watchdog.
 *
 * Ranks run any sequence of AllReduceOneShot, AllReduceTwoShot and both forms of AllReduceDirect. Up to FAULTS times,
 * one of them times out, dies, or begins a step after a failure elsewhere. One that gives up warns its peers, and then
 * spoils all that it can: its input, with NaN or by whatever its stream runs next, and its slots in all staging areas
 * with the copies that it had queued. Nobody else has a deadline, so the others must end by the abort word.
 *
 * A staged result lies with its writer, where all peers fetch it. Here it has a word for each, to tell who has. */

#ifndef FAULTS
#define FAULTS 1
#endif
#define LAP 4
#define WORDS (9 * RANKS)
#include "common.pml"

#define between(from, to, index) word(from, 9 * (to) + (index))
#define call(from, to) between(from, to, step % 2)
#define staged_input(from, to) between(from, to, 2 + step % 2)
#define staged_result(from, to) between(from, to, 4 + step % 2)
#define output(from, to) between(from, to, 6)
#define flag(from, to) between(from, to, 7)
#define failed_peer(from, to) between(from, to, 8)

#define SPOILT 1

mtype = { one_shot, two_shot, direct_one_shot, direct_two_shot };
mtype program[2]; /* the first rank to come to a step makes it up */
byte begun[2];

bool intact[RANKS]; /* the rank's buffer holds its input for this step */
byte faults;        /* that may yet happen */
bool alarm;         /* a kernel has posted a fault, or a process has died */

#define peer other(me, n)
#define for_peers for (i : 0 .. RANKS - 2)
#define each other(me, i)
#define is_warned (seen[failed_peer(other(me, 0), me)] || seen[failed_peer(other(me, RANKS - 2), me)])

/* Ranks and steps are alike under rotation, so let the first fault be rank 0's, in a step that begins a lap. */
#define may_fail (faults != 0 && (alarm || me == 0 && step == 0))

/* The watchdogs tell each other of an alarm, and each sets its abort word. A wait may notice as late as it likes. */
#ifdef NO_NEWS
#define is_aborted false
#else
#define is_aborted alarm
#endif

inline wait_for(w, ready) {
  do
  :: ready -> break
  :: d_step { in_flight(w) -> land(w) }
  :: !(ready) && is_aborted -> goto give_up
  :: !(ready) && may_fail -> faults--; goto give_up
  :: may_fail -> faults--; alarm = true; goto gone
  od
}

inline stop_if_warned() {
  if
  :: is_warned -> is_aborted; goto give_up
  :: else
  fi
}

inline post_call() {
  d_step { for_peers { store(call(me, each), LAP | step) }; skip }
}

inline check_calls() {
  for (n : 0 .. RANKS - 2) { wait_for(call(peer, me), seen[call(peer, me)] == (LAP | step)) }
  n = 0
}

inline raise_flags() {
  count = (count + 1) % LAP;
  for_peers { store(flag(me, each), count) }
  skip
}

inline arrive() {
  d_step { fence(me); raise_flags() }
}

inline meet() {
  for (n : 0 .. RANKS - 2) { wait_for(flag(peer, me), reached(seen[flag(peer, me)], count, LAP)) }
  n = 0
}

#define send(area) d_step { for_peers { store(area(me, each), FRESH | spoilt) }; skip }
#define read(area) d_step { for_peers { take(area(each, me)); spoilt = spoilt | value(area(each, me)) }; skip }

inline close_staging() {
#ifndef NO_LOOK_AFTER_STAGING
  stop_if_warned();
#endif
  skip
}

/* `open_buffers` looks at `failed_peer` too, but neither form relies on that. */
inline read_inputs() {
  d_step { for_peers { spoilt = spoilt | !intact[each] }; skip }
}

/* Up to its `meet`. It has no fence. */
inline close_buffers() {
  d_step { raise_flags() }
#ifndef NO_LOOK_AT_CLOSE
  stop_if_warned();
#endif
  skip
}

inline finish() {
  require(spoilt_result, !spoilt);
  intact[me] = false;
  algorithm = 0;
  step = (step + 1) % LAP
}

inline spoil(w) { latest[w] = FRESH | SPOILT; land(w) }

proctype Rank(byte me) {
  byte step, count, n;
  bit spoilt;
  mtype algorithm;

next:
  do
  :: atomic { may_fail -> faults--; goto give_up }
  :: atomic {
       if
       :: begun[step % 2] == 0 ->
          if
          :: program[step % 2] = one_shot
          :: program[step % 2] = two_shot
          :: program[step % 2] = direct_one_shot
          :: program[step % 2] = direct_two_shot
          fi
       :: begun[step % 2] != 0 /* an `else` would also give way to the option above */
       fi;
       algorithm = program[step % 2];
       begun[step % 2] = (begun[step % 2] + 1) % RANKS;
       program[step % 2] = (begun[step % 2] == 0 -> 0 : algorithm);
       if
       :: algorithm == one_shot || algorithm == two_shot -> post_call(); send(staged_input); arrive()
       :: algorithm == direct_one_shot || algorithm == direct_two_shot -> intact[me] = true; post_call()
       fi;
       skip
     }
     atomic {
       check_calls();
       if
       :: algorithm == one_shot -> meet(); read(staged_input); close_staging(); finish(); goto next
       :: algorithm == two_shot -> meet(); read(staged_input); send(staged_result); arrive()
       :: algorithm == direct_one_shot -> read_inputs(); close_buffers()
       :: algorithm == direct_two_shot ->
          read_inputs();
          send(output);
#ifndef NO_LOOK_BEFORE_FLAG
          stop_if_warned();
#endif
          arrive()
       fi;
       skip
     }
     atomic {
       meet();
       if
       :: algorithm == two_shot -> read(staged_result); close_staging()
       :: algorithm == direct_one_shot
       :: algorithm == direct_two_shot -> read(output)
       fi;
       finish()
     }
  od;

give_up:
  atomic { alarm = true; n = 0; step = 0; count = 0; spoilt = 0; algorithm = 0 }
#ifdef WARN_ONE_PEER
#define WARNED 1
#else
#define WARNED (RANKS - 1)
#endif
  do
  :: d_step {
       n < WARNED ->
       store(failed_peer(me, peer), 1);
#ifndef UNFLUSHED_WARNING
       fence(me);
#endif
       n++
     }
  :: else -> break
  od;
  atomic {
    intact[me] = false;
    for_peers { for (j : 2 .. 5) { spoil(between(me, each, j)) } }
    skip
  }
gone:
  skip
}

init {
  byte rank;
  atomic {
    select (faults : 0 .. FAULTS);
    for (rank : 0 .. RANKS - 1) { run Rank(rank) }
  }
}
