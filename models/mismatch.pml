/* How calls that differ are found: `stalled_calls` in call_state.hpp and error_path.hpp, with step.hpp and
 * ops/halo/device/neighbour_step.hpp.
 *
 * Each rank makes a few calls of its own choice: a Step, or an exchange of one of two halo plans. The ranks of plan p
 * stand in a row with rank p in the middle. Nobody has a deadline, so a mismatch that is not found is a deadlock.
 *
 * A lane waits for each peer, and may stall at any time until it has seen what it waits for. So a call or a greeting
 * that lands late is the same as a lane that looks late, and only `stalled_calls` needs the memory of common.pml. It
 * has one word for all of a rank's peers. */

#ifndef CALLS
#define CALLS 3
#endif
#define LAP (RANKS + 1) /* of a packet's flag */
#define WORDS 1
#include "common.pml"

/* The calls. */
#define STEP 1
#define FORWARD 2
#define REVERSE 3
#define OTHER_PLAN 4
#define KINDS 5

/* Steps and the two plans each count their own rounds, and have two halves for what ranks post. */
#define area (call == STEP -> 2 : call == OTHER_PLAN)
#define is_awaited(rank) (call == STEP || me == area || (rank) == area)

/* A word that has been read is never accepted again, and is cleared here to save states. */
byte posts[3 * 2 * RANKS * RANKS];
#define post(from, to) posts[((area * 2 + has(halves, area)) * RANKS + (from)) * RANKS + (to)]
#define posted(sequence, call) ((sequence) * KINDS + (call))
#define sequence_in(w) ((w) / KINDS)
#define call_in(w) ((w) % KINDS)

#if defined(UNNUMBERED_GREETING)
#define is_greeting(w) (call_in(w) == call)
#elif defined(NO_DIRECTION)
#define is_greeting(w) ((w) != 0 && sequence_in(w) == sequence)
#else
#define is_greeting(w) ((w) == posted(sequence, call))
#endif

/* A Step's flag has the number of the step, and says nothing of the sequence. */
#define has_come(w) (call == STEP -> (w) != 0 : is_greeting(w))

#define stalled_call(rank) word(rank, 0)
#define own_stalled_call posted(sequence % LAP, call)

#ifdef ANY_SEQUENCE
#define is_comparable(w) true
#else
#define is_comparable(w) (sequence_in(w) == sequence % LAP)
#endif
#define differs(w) ((w) != 0 && is_comparable(w) && call_in(w) != call)

#ifdef STEPS_DO_NOT_LOOK
#define looks (call != STEP)
#else
#define looks true
#endif

/* A lane that has done clears what another still needs, so that one posts it again. */
#if defined(NO_STALLED_CALLS)
#define would_post(n) false
#elif defined(POSTS_ONCE)
#define would_post(n) !has(stalled, n)
#else
#define would_post(n) (!has(stalled, n) || latest[stalled_call(me)] == 0)
#endif

bool reported;

/* No protocol looks at these: the first call with each sequence number until all have made theirs, and who has. */
byte first_call[CALLS], callers[CALLS];
bool have_differed;

inline begin_call() {
  have_differed = have_differed || callers[sequence] != 0 && first_call[sequence] != call;
  callers[sequence] = (callers[sequence] + 1) % RANKS;
  first_call[sequence] = (callers[sequence] == 0 -> 0 : (callers[sequence] == 1 -> call : first_call[sequence]));
  for (i : 0 .. RANKS - 2) {
    if
    :: is_awaited(other(me, i)) -> post(me, other(me, i)) = posted(sequence, call); lanes = lanes | (1 << i)
    :: else
    fi
  }
  skip
}

/* Nothing flushes a clear. It is taken to land by the end of its writer's next call, which is within a lap. */
inline end_call() {
  if
  :: sequence_in(seen[stalled_call(me)]) != sequence % LAP -> land(stalled_call(me))
  :: else
  fi;
  halves = halves ^ (1 << area);
  sequence++;
  call = 0
}

#define theirs(n) post(other(me, n), me)

inline end_wait(n) {
  require(wrong_message, call == STEP || theirs(n) == posted(sequence, call));
  theirs(n) = 0;
#ifndef NO_CLEARING
  latest[stalled_call(me)] = (has(stalled, n) -> 0 : latest[stalled_call(me)]);
#endif
  stalled = stalled & ~(1 << n);
  lanes = lanes & ~(1 << n);
  if
  :: lanes == 0 -> end_call()
  :: else
  fi
}

inline stall(n) {
  stalled = stalled | (1 << n);
  latest[stalled_call(me)] = own_stalled_call;
  land(stalled_call(me))
}

#define waits(n) (!reported && has(lanes, n))
#define lane(n) \
  :: d_step { waits(n) && has_come(theirs(n)) -> end_wait(n) } \
  :: d_step { waits(n) && call != STEP && would_post(n) -> stall(n) }

#define look_at(n) \
  :: d_step { \
       !reported && lanes != 0 && looks && differs(seen[stalled_call(other(me, n))]) -> \
       require(false_blame, have_differed); reported = true \
     }

proctype Rank(byte me) {
  byte sequence, call;
  byte halves, lanes, stalled; /* sets */

  do
  :: atomic {
       !reported && call == 0 && sequence < CALLS ->
       select (call : STEP .. OTHER_PLAN);
       d_step { begin_call() }
     }
  :: d_step { !reported && in_flight(stalled_call(me)) -> land(stalled_call(me)) }
  lane(0)
  look_at(0)
#if RANKS == 3
  lane(1)
  look_at(1)
#endif
  :: reported || sequence == CALLS -> break
  od
}

init {
  byte rank;
  atomic { for (rank : 0 .. RANKS - 1) { run Rank(rank) } }
  _nr_pr == 1;
  require(unreported, reported || !have_differed)
}
