// Puts a test, and all that it starts, under SCHED_BATCH, where a thread that wakes up preempts no other.
//
// Tests run more ranks than there are cores. Gloo's I/O thread then often preempts the thread that holds the lock of
// its socket, and spins for the rest of its time slice.

#include <sched.h>

namespace {

[[gnu::constructor]] void UseBatchScheduling() {
  const sched_param parameters = {};
  sched_setscheduler(0, SCHED_BATCH, &parameters);
}

}  // namespace
