// Runs the thread groups of many kernels, its instructions, in one launch.
// backends/cuda/megakernel.py writes the rest.
//
// Each resident thread group draws tickets, and a ticket names a group of an instruction.
// A group may start at once, but at AWAIT it waits until all groups of earlier waves are done.
// Those have lower tickets, so they are running: it cannot wait forever, however few are resident.
// No group ends before its AWAIT, so one count of those that are done says when a wave is.
//
// `program` has FIELDS entries for each instruction: its function, tickets and arguments. Each
// is a number, plus the word of this kernel's own parameters that it names, if it names one.
constexpr int DRAWN = 0, DONE = 32;  // a cache line apart
constexpr int FUNCTION_FIELD = 0, FIRST_TICKET = 1, END_TICKET = 2, AWAITED = 3;
SHARED unsigned drawn;
SHARED i64 fields[FIELDS];
unsigned* const tallies = (unsigned*)counters;
const int* const entries = (const int*)program;
if (blockIdx.x == 0) prefetch_all(entries, 2 * FIELDS * count);

bool finished = false;
for (int at = 0;; at++) {
  const int t = thread_index();
  BARRIER();
  if (t == FIELDS && finished) count_releasing(tallies + DONE);
  if (t == FIELDS + 32) drawn = atomicAdd(tallies + DRAWN, 1);
  int ticket;
  for (;;) {  // the guess is the next instruction, so that its fields load while the ticket does
    if (t < FIELDS) {
      const int word = entries[2 * (at * FIELDS + t)], number = entries[2 * (at * FIELDS + t) + 1];
      fields[t] = number + (word < 0 ? 0 : parameter(program, word));
    }
    BARRIER();
    ticket = drawn;
    const int move = ticket < (int)fields[FIRST_TICKET] ? -1 : ticket >= (int)fields[END_TICKET];
    if (!move) break;
    at += move;
    BARRIER();
  }
  const int group = ticket - (int)fields[FIRST_TICKET], earlier = (int)fields[AWAITED];
#define INSTRUCTION(index, ...)                             \
  case index:                                               \
    run##index(__VA_ARGS__, group, tallies + DONE, earlier); \
    break;
  switch ((int)fields[FUNCTION_FIELD]) {
    CASES
    default: return;
  }
  finished = true;
}
