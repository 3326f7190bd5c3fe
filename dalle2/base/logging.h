// The one place that LOG and CHECK come from. c10 defines macros of the same names; ours are glog's.
// Include c10 headers that define them (anything under torch/csrc) before this one, or through base/torch.h.
#pragma once

#undef CHECK
#undef DCHECK
#undef DLOG
#undef LOG
#undef LOG_IF
#undef VLOG
#undef VLOG_IF
#undef VLOG_IS_ON

#include "glog/logging.h"

namespace dalle2 {

// Sends the log to standard error, as plain lines for people: "warning: ..." with no time or source line.
void InitLogging(const char* program);

// In a job of several ranks only rank 0 prints LOG(INFO), and warnings name their rank.
void SetLoggingRank(int rank, int size);

}  // namespace dalle2
