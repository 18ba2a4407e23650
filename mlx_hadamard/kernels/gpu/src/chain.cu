// Runs the thread groups of several kernels, the links, in one launch. chain.py writes the rest.
//
// Each resident thread group draws tickets, and a ticket names a link and a group of that link.
// A group may start at once, but at AWAIT it waits until all groups of earlier links are done.
// Those have lower tickets, so they are running: it cannot wait forever, however few are resident.
constexpr int DRAWN = 0, DONE = 32;  // a cache line apart
SHARED unsigned drawn;
unsigned* const shared_counters = (unsigned*)counters;
auto draw = [&](bool finished) -> int {
  BARRIER();
  if (threadIdx.x == 32 && finished) count_releasing(shared_counters + DONE);
  if (threadIdx.x == 0) drawn = atomicAdd(shared_counters + DRAWN, 1);
  BARRIER();
  return drawn;
};
#define LINK(groups, function, ...)                                           \
  for (; ticket < earlier + groups; ticket = draw(true))                      \
    function(__VA_ARGS__, ticket - earlier, shared_counters + DONE, earlier); \
  earlier += groups;

if (blockIdx.x == 0 && threadIdx.x == 0) next_counters[DRAWN] = next_counters[DONE] = 0;
int ticket = draw(false), earlier = 0;
LINKS
