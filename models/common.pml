/* What the models share: memory in which stores land late and in any order, and the names of the properties.
 *
 * A word has one writer and one reader. `latest` is what the writer has stored, and `seen` what the reader finds.
 * A store lands when the reader chooses to let it, or at its writer's next fence. Nobody else could tell the
 * difference, so that covers every order of landing, and a burst of stores can be one transition. So can a
 * run of waits, since a reader that is late for all of them is the worst case.
 *
 * A model defines WORDS, how many each writer has, and WRITERS if those are not the ranks. */

#ifndef RANKS
#define RANKS 2
#endif
#ifndef WRITERS
#define WRITERS RANKS
#endif

/* Always 0. They put the name of a property into the message of its assertion. */
hidden byte stale_data, overwritten, wrong_message, left_early, spoilt_result, false_blame, unreported, model_limit;
#define require(property, condition) assert(property || (condition))

/* For loops that neither block nor choose, within a d_step or an atomic. */
hidden byte i, j, k, fenced;

#define has(set, member) (((set) >> (member)) & 1)
#define EVERYONE ((1 << RANKS) - 1)
#define other(rank, index) (((rank) + 1 + (index)) % RANKS)

/* As `reached` in atomics.hpp, for a counter that wraps at `lap`. */
#define reached(counter, target, lap) (((counter) + (lap) - (target)) % (lap) < (lap) / 2)

byte seen[WRITERS * WORDS];
byte latest[WRITERS * WORDS];

#define word(writer, index) ((writer) * WORDS + (index))
#define in_flight(w) (seen[w] != latest[w])

/* Stands for the payload: set in a word that has been written and is yet to be read. No protocol looks at it. */
#define FRESH 128
#define value(w) (seen[w] & (FRESH - 1))

inline land(w) { seen[w] = latest[w] }

/* A word has room for one store in flight, so a second hides the first. With STRICT, that is shown never to happen. */
inline store(w, v) {
  require(overwritten, latest[w] < FRESH);
#ifdef STRICT
  require(model_limit, !in_flight(w));
#endif
  latest[w] = v
}

/* A release is this and then a store. */
inline fence(writer) {
  for (fenced : word(writer, 0) .. word(writer, WORDS - 1)) { land(fenced) }
  skip
}

/* Uses the payload of a word. */
inline take(w) {
  require(stale_data, seen[w] >= FRESH);
  seen[w] = value(w);
  latest[w] = seen[w]
}

/* A wait that never gives up. It blocks where the code polls, so that Spin sees a deadlock. */
inline await(w, ready) {
  do
  :: ready -> break
  :: d_step { in_flight(w) -> land(w) }
  od
}
