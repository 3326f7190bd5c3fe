// Turns lanes into batches, ahead of the trainer: one thread picks the samples in order, and others decode them.
#pragma once

#include <memory>

#include "dalle2/config/config.pb.h"
#include "dalle2/data/loader/lane.h"
#include "dalle2/data/source.h"

namespace dalle2 {

// Each slot of a batch draws one of `plans` by weight. `reading.cursor` holds the lanes to go on from, and its other
// fields are passed on in each batch's cursor.
std::unique_ptr<Source> StartLaneSource(std::vector<LanePlan> plans, Reading reading);

}  // namespace dalle2
