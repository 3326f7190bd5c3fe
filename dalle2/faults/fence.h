// Keeps a start that has been given up for dead out of its run. A frozen rank 0 still holds the folder's lock, and any
// frozen rank may wake up after the run has gone on without it.
//
// So a start that can be restarted writes its name into the lock file. The next job takes the lock over if the record
// has a fault of that start. Before a rank changes a file, it checks that this has not happened to its own start.
#pragma once

#include "dalle2/io/file.h"

namespace dalle2 {

// From now on this process exits with status 1, instead of changing any file, once its start has a fault and another
// job has taken the lock of FaultFolder(). It reads the lock file at most once a second.
void EnableFence();

// Call it with the lock file that has just been locked. Without EnableFence it only erases an earlier holder's name.
void SignLock(File& lock);

// Whether the lock of this run or stage was signed by a start that has failed.
bool LockHolderHasFailed(const Path& folder);

}  // namespace dalle2
