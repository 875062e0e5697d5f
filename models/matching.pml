/* Matching sends with receives (sender.hpp and receiver.hpp).
 *
 * Senders post messages to one rank, each with any tag, eager or large. That rank posts receives with any tag, and with
 * two senders also from any source. A wait only puts off a rank's later posts, and its kernel runs the same engine. So
 * the model has no waits: posts come at any time or never, and whenever the engines can do no more, all that can be
 * matched must be complete.
 *
 * The engines take their steps in any order. Headers, acks and credits arrive at once, since to see one late is to act
 * late, or to pass over a slot that is free, and the model allows both. slots.pml and ring.pml have the words. */

#ifndef MESSAGES
#define MESSAGES 3 /* in all, and as many receives */
#endif
#ifndef TAGS
#define TAGS 2
#endif
#ifndef DEPTH
#define DEPTH 2
#endif
#ifndef IDS
#define IDS MESSAGES
#endif
#define WORDS 1
#include "common.pml"

#define SENDERS (RANKS - 1)
#define ANY SENDERS /* as a source */
#define NOBODY 255

/* With OWN_QUEUE, sender s has given tag s a queue. So one tag can come through both kinds of queue. */
#define SHARED_QUEUE 0
#define TAG_QUEUE 1
#ifdef OWN_QUEUE
#define queue_of(m) (tag[m] == sender[m])
#else
#define queue_of(m) SHARED_QUEUE
#endif
#define queue(s, q) (2 * (s) + (q))

/* A pair has one slot of each kind, and its ring is one more. */
#define NO_SLOT 0
#define SHARED_SLOT 1
#define RESERVED_SLOT 2
#define OWN_SLOT 3
#define RING 4
byte contents[SENDERS * RING] = NOBODY; /* a message, until it is read */
#define in(s, slot) contents[(s) * RING + (slot) - 1]
#define is_free(s, slot) (in(s, slot) == NOBODY)

/* Messages and receives are numbered as they are posted. A header holds a message's number in place of its tag, size
 * and id, and the protocol may look only at those. */
byte sends, receives;
byte sender[MESSAGES], tag[MESSAGES];
byte large, unmatched; /* sets of messages */
#define id(m) ((m) % IDS) /* as if each were announced */
#define name(m) (id(m) * TAGS + tag[m])

mtype = { with_data, announcement, late_data };
chan headers[2 * SENDERS] = [DEPTH] of { mtype, byte, byte }; /* with the message and the slot */
byte clear_to_send[SENDERS] = NOBODY;                         /* a name, until the sender has dealt with it */

/* The senders'. Their lists are in the order of posting, so sets will do. */
byte backlog, announced;

/* The receiver's. */
mtype = { posted, awaiting, cleared, arriving };
mtype stage[MESSAGES]; /* 0 unless the receive is pending */
byte source[MESSAGES], wanted_tag[MESSAGES], matched[MESSAGES], slot_of[MESSAGES];
chan unexpected[SENDERS] = [MESSAGES] of { byte, byte }; /* a message and its slot */
chan awaiting_line[SENDERS] = [MESSAGES] of { byte };
byte cleared_one[SENDERS] = NOBODY;
byte held[SENDERS] = NOBODY; /* the receive whose header stays in the tag's queue until its data is read */

hidden byte peer, step_number, can, found, kind, message, place, entry, entry_slot, entries;
bool stuck;

/* The first message or receive n for which holds(n, x). There are at most five. */
#define is(n, holds, x) ((n) < MESSAGES && holds((n) % MESSAGES, x))
#define first(holds, x) \
  (is(0, holds, x) -> 0 : (is(1, holds, x) -> 1 : (is(2, holds, x) -> 2 : (is(3, holds, x) -> 3 : \
  (is(4, holds, x) -> 4 : NOBODY)))))
#define exists(holds, x) (is(0, holds, x) || is(1, holds, x) || is(2, holds, x) || is(3, holds, x) || is(4, holds, x))
#define add(set, member) set = set | (1 << (member))
#define remove(set, member) set = set & ~(1 << (member))

/* Sending. */

#define has_room(s, q) (len(headers[queue(s, q)]) < DEPTH)
#define is_in_backlog(m, at) (has(backlog, m) && queue(sender[m], queue_of(m)) == (at))
#define is_unfilled(m, s) (has(announced, m) && !has(large, m) && sender[m] == (s))
#define is_pending(m, s) (has(backlog | announced, m) && sender[m] == (s))
#ifdef NO_ID
#define is_asked_for(m, s) (has(announced, m) && sender[m] == (s) && tag[m] == clear_to_send[s] % TAGS)
#else
#define is_asked_for(m, s) (has(announced, m) && sender[m] == (s) && name(m) == clear_to_send[s])
#endif

inline fill(s, slot, m) {
  require(overwritten, is_free(s, slot));
  in(s, slot) = m
}

inline send(s, q, m, slot) {
  remove(backlog, m);
  if
  :: slot == NO_SLOT -> add(announced, m); headers[queue(s, q)]!announcement, m, NO_SLOT
  :: else -> fill(s, slot, m); headers[queue(s, q)]!with_data, m, slot
  fi
}

inline send_late(s, m, slot) {
  remove(announced, m);
  fill(s, slot, m);
  headers[queue(s, SHARED_QUEUE)]!late_data, m, slot
}

#ifdef NO_ANNOUNCEMENTS
#define may_announce(m) has(large, m)
#else
#define may_announce(m) (has(large, m) || queue_of(m) == SHARED_QUEUE)
#endif

#ifdef NO_RESERVED_SLOT
#define ASKED_SLOT SHARED_SLOT
#else
#define ASKED_SLOT RESERVED_SLOT
#endif

/* Like receiver_step, it sets `can` to whether the step is possible, and takes it if `acts`. */
inline sender_step(s, step, acts) {
  if
  :: step < 5 -> /* Sender::send. In either queue it may announce or take the shared slot; step 4 takes the own. */
     place = (step < 4 -> step % 2 : OWN_SLOT);
     kind = (step < 2 -> SHARED_QUEUE : TAG_QUEUE);
     message = first(is_in_backlog, queue(s, kind));
     can = message != NOBODY && has_room(s, kind) &&
           (place == NO_SLOT -> may_announce(message) : !has(large, message)) &&
           (place != SHARED_SLOT || is_free(s, SHARED_SLOT)) &&
           (place != OWN_SLOT || len(headers[queue(s, TAG_QUEUE)]) == 0);
     if
     :: can && acts -> send(s, kind, message, place)
     :: else
     fi
  :: step == 5 -> /* late data, unasked */
     message = first(is_unfilled, s);
     can = message != NOBODY && has_room(s, SHARED_QUEUE) && is_free(s, SHARED_SLOT);
     if
     :: can && acts -> send_late(s, message, SHARED_SLOT)
     :: else
     fi
  :: step == 6 -> /* Sender::answer_receiver */
     message = first(is_asked_for, s);
     can = clear_to_send[s] != NOBODY && exists(is_pending, s) &&
           (message == NOBODY || has(large, message) || has_room(s, SHARED_QUEUE) && is_free(s, ASKED_SLOT));
     if
     :: can && acts ->
        clear_to_send[s] = NOBODY;
        if
        :: message == NOBODY /* its late data has crossed the clear-to-send */
        :: message != NOBODY && has(large, message) ->
           require(wrong_message, cleared_one[s] != NOBODY && matched[cleared_one[s]] == message);
           remove(announced, message);
           fill(s, RING, message)
        :: else -> send_late(s, message, ASKED_SLOT)
        fi
     :: else
     fi
  fi
}
#define SENDER_STEPS 7

/* Receiving. */

#define listens_to(r, s) (stage[r] != 0 && (source[r] == (s) || source[r] == ANY))
#define accepts(r, m) (stage[r] == posted && listens_to(r, sender[m]) && wanted_tag[r] == tag[m])
#define accepts_by_name(r, m) (accepts(r, m) && source[r] != ANY)
#define is_rival(m, of) (has(unmatched, m) && sender[m] == sender[of] && tag[m] == tag[of])
#define is_announced_as(m, of) (sender[m] == sender[of] && name(m) == name(of))
#define awaits(r, m) ((stage[r] == awaiting || stage[r] == cleared) && is_announced_as(matched[r], m))

/* MPI's order: a sender's earliest message with a tag goes first, and to the earliest receive that accepts it. */
inline match(s, r, m, slot) {
  require(wrong_message, first(is_rival, m) == m && first(accepts, m) == r);
  remove(unmatched, m);
  matched[r] = m;
  slot_of[r] = slot;
  wanted_tag[r] = 0;
  if
  :: slot == NO_SLOT -> stage[r] = awaiting; awaiting_line[s]!r
  :: else -> stage[r] = arriving
  fi
}

/* It forgets the message and the receive, so that the states of different pasts are one. */
inline deliver(s, r, slot) {
  message = matched[r];
  require(wrong_message, in(s, slot) == message);
  in(s, slot) = NOBODY;
  sender[message] = 0; tag[message] = 0; remove(large, message);
  stage[r] = 0; source[r] = 0; matched[r] = 0; slot_of[r] = 0
}

inline take_late_data(s, m, slot) {
  found = first(awaits, m);
  if
  :: found != NOBODY ->
     if
     :: cleared_one[s] == found -> cleared_one[s] = NOBODY
     :: else -> awaiting_line[s]??eval(found)
     fi;
     stage[found] = arriving;
     slot_of[found] = slot
  :: else ->
     entries = len(unexpected[s]);
     for (j : 1 .. entries) {
       unexpected[s]?entry, entry_slot;
       if
       :: found == NOBODY && entry_slot == NO_SLOT && is_announced_as(entry, m) ->
          found = entry;
#ifndef LATE_DATA_QUEUES_AGAIN
          unexpected[s]!m, slot
#endif
       :: else -> unexpected[s]!entry, entry_slot
       fi
     }
#ifdef LATE_DATA_QUEUES_AGAIN
     unexpected[s]!m, slot
#else
     skip
#endif
  fi
}

#ifdef NO_UNEXPECTED_LIST
#define may_keep(q) false
#else
#define may_keep(q) ((q) == SHARED_QUEUE)
#endif

inline read_header(s, q, acts) {
  headers[queue(s, q)]?<kind, message, place>;
  found = first(accepts, message);
#ifdef NAMED_SOURCE_FIRST
  found = (exists(accepts_by_name, message) -> first(accepts_by_name, message) : found);
#endif
  can = kind == late_data || found != NOBODY || may_keep(q);
  if
  :: can && acts ->
     if
     :: kind == late_data -> take_late_data(s, message, place)
     :: kind != late_data && found != NOBODY -> match(s, found, message, place)
     :: else -> unexpected[s]!message, place
     fi;
     if
     :: q == TAG_QUEUE && kind == with_data -> held[s] = found
     :: else -> headers[queue(s, q)]?_, _, _
     fi
  :: else
  fi
}

inline receiver_step(s, step, acts) {
  can = false;
  if
  :: step < 2 && exists(listens_to, s) && len(headers[queue(s, step)]) != 0 &&
     (step == SHARED_QUEUE || held[s] == NOBODY) -> /* the engine skips a peer from which it expects nothing */
     read_header(s, step, acts)
  :: step == 2 && cleared_one[s] == NOBODY && len(awaiting_line[s]) != 0 -> /* Receiver::clear_to_send */
     can = true;
     if
     :: acts ->
        awaiting_line[s]?found;
        cleared_one[s] = found;
        stage[found] = cleared;
        clear_to_send[s] = name(matched[found])
     :: else
     fi
  :: step > 2 && !is_free(s, step - 2) -> /* reads a slot or the ring */
     place = step - 2;
#define reads(r, s) \
  (place == RING -> cleared_one[s] == r : stage[r] == arriving && sender[matched[r]] == s && slot_of[r] == place)
     found = first(reads, s);
     can = found != NOBODY;
     if
     :: can && acts ->
        if
        :: place == RING -> cleared_one[s] = NOBODY
        :: held[s] == found -> held[s] = NOBODY; headers[queue(s, TAG_QUEUE)]?_, _, _
        :: else
        fi;
        deliver(s, found, place)
     :: else
     fi
  :: else
  fi
}
#define STEPS (SENDER_STEPS + 3 + RING)

inline engine_step(n, acts) {
  peer = (n) / STEPS;
  step_number = (n) % STEPS;
  if
  :: step_number < SENDER_STEPS -> sender_step(peer, step_number, acts)
  :: else -> step_number = step_number - SENDER_STEPS; receiver_step(peer, step_number, acts)
  fi
}

/* Ids take far longer to come round than a header or a clear-to-send can stay on its way. */
#define is_quiet (backlog == 0 && len(headers[queue(0, SHARED_QUEUE)]) == 0 && clear_to_send[0] == NOBODY)

active proctype Ranks() {
  byte choice;

  do
  :: atomic { /* any step of any engine */
       select (choice : 0 .. SENDERS * STEPS - 1);
       d_step { engine_step(choice, true); choice = 0 }
     }
  :: atomic { /* Sender::post */
       sends < MESSAGES && (sends < IDS || is_quiet) ->
       select (choice : 0 .. SENDERS * TAGS * 2 - 1);
       d_step {
         sender[sends] = choice / 2 / TAGS;
         tag[sends] = choice / 2 % TAGS;
         large = large | (choice % 2 << sends);
         add(backlog, sends);
         add(unmatched, sends);
         sends++;
         choice = 0
       }
     }
  :: atomic { /* Receiver::post, which may begin with either sender */
       receives < MESSAGES ->
       select (choice : 0 .. (SENDERS == 1 -> TAGS : 4 * TAGS) - 1);
       d_step {
         stage[receives] = posted;
         wanted_tag[receives] = choice % TAGS;
         source[receives] = (choice / TAGS < SENDERS -> choice / TAGS : ANY);
         for (i : 0 .. SENDERS - 1) {
           peer = (choice / TAGS + i) % SENDERS;
           entries = len(unexpected[peer]);
           for (j : 1 .. entries) {
             unexpected[peer]?entry, entry_slot;
             if
             :: accepts(receives, entry) -> match(peer, receives, entry, entry_slot)
             :: else -> unexpected[peer]!entry, entry_slot
             fi
           }
         }
         receives++;
         choice = 0
       }
     }
  :: atomic { /* This blocks for good if work is left and no engine has a step, whatever is posted later. */
       d_step {
         for (i : 0 .. MESSAGES - 1) {
           stuck = stuck || stage[i] != 0 && stage[i] != posted || has(unmatched, i) && exists(accepts, i)
         }
         for (i : 0 .. SENDERS * STEPS - 1) {
           if
           :: stuck -> engine_step(i, false); stuck = !can
           :: else
           fi
         }
         skip
       }
       !stuck
     }
  od
}
