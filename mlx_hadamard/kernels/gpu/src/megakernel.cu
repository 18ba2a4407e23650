// Runs the thread groups of many kernels, its instructions, in one launch.
// backends/cuda/megakernel.py writes the rest.
//
// Each resident thread group draws tickets, and a ticket names a group of an instruction.
// A group may start at once, but at AWAIT it waits until all groups of earlier waves are done.
// Those have lower tickets, so they are running: it cannot wait forever, however few are resident.
// No group ends before its AWAIT, so one count of those that are done says when a wave is.
// AWAIT_EARLY waits only for the waves that write the inputs which a launch calls early.
//
// `program` has FIELDS entries for each instruction: its function, tickets and arguments. Each
// is a number, plus the word of this kernel's own parameters that it names, if it names one.
constexpr int DRAWN = 0, DONE = 32;  // a cache line apart
constexpr int FUNCTION_FIELD = 0, FIRST_TICKET = 1, END_TICKET = 2, AWAITED = 3, AWAITED_EARLY = 4;
constexpr int GUESSES = 5;
SHARED int drawn, instruction, passed;  // the last: how many groups this one has awaited, or -1
SHARED i64 fields[FIELDS];
static_assert(FIELDS == 2 * 32 && END_TICKET % 2 == 0);
unsigned* const tallies = (unsigned*)counters;
const int* const entries = (const int*)program;
if (blockIdx.x == 0) prefetch_all(entries, 2 * FIELDS * count);
if (threadIdx.x == 0) instruction = 0, fields[AWAITED] = -1;
BARRIER();

for (;;) {
  const int t = thread_index(), lane = t % 32;
  // The last warp has the least to do at an instruction's end, so it draws while the others finish.
  const bool draws = t >= GROUP_THREADS - 32;
  const int known = (int)fields[AWAITED];
  int ticket = 0, at = instruction;
  uint4 guesses[GUESSES] = {};  // two fields each of the instructions that the ticket may be for
  auto guess = [&] {
    UNROLL for (int i = 0; i < GUESSES; i++) guesses[i] = ((const uint4*)entries)[min(at + i, count) * (FIELDS / 2) + lane];
  };
  if (t == GROUP_THREADS - 32) ticket = atomicAdd(tallies + DRAWN, 1);
  if (draws) guess();
  BARRIER();
  if (t == 0 && known >= 0) count_releasing(tallies + DONE);
  if (draws) {
    ticket = SHUFFLE(ticket, 0);
    uint4 two = {};
    for (;; guess()) {
      int behind = 0;
      UNROLL for (int i = GUESSES - 1; i >= 0; i--)
        if ((int)SHUFFLE(guesses[i].y, END_TICKET / 2) > ticket) two = guesses[i];
        else behind++;
      at += behind;
      if (behind < GUESSES) break;
    }
    fields[2 * lane] = (int)two.y + ((int)two.x < 0 ? 0 : parameter(program, two.x));
    fields[2 * lane + 1] = (int)two.w + ((int)two.z < 0 ? 0 : parameter(program, two.z));
    if (lane == 0) drawn = ticket, instruction = at, passed = known;
  }
  BARRIER();
  const int group = drawn - (int)fields[FIRST_TICKET], early = (int)fields[AWAITED_EARLY];
  const Awaited awaited = {tallies + DONE, (unsigned)fields[AWAITED], early > passed ? (unsigned)early : 0};
#define INSTRUCTION(index, ...)              \
  case index:                                \
    run##index(__VA_ARGS__, group, awaited); \
    break;
  switch ((int)fields[FUNCTION_FIELD]) {
    CASES
    default: return;
  }
}
