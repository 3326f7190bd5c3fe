// Compares two ways to train over a single step from the same checkpoint. Whole runs cannot be compared closely,
// because Adam and cosine attention magnify a rounding error with every step.
#pragma once

#include "dalle2/io/file.h"
#include "dalle2/testing/process.h"
#include "gtest/gtest.h"

namespace dalle2 {

// Overrides that make a run keep a checkpoint of every step.
inline Arguments KeepEveryStep() { return {"checkpoint.every_steps=1", "checkpoint.keep_last=0"}; }

// Whether the metrics and the checkpoints of this step agree to rounding. Both runs must have started the step from the
// same state, and use AdamW's default betas and eps.
testing::AssertionResult SameStep(const Path& run, const Path& expected, int step, double metric_tolerance = 2e-5);

// Takes a step of `run` again, in this process, on one thread and in one micro-batch. Returns the folder of that copy.
Path RepeatStep(const Path& run, int step);

// Whether SameStep holds between the run and RepeatStep's copy, for each of these steps.
testing::AssertionResult StepsRepeatInOneProcess(const Path& run, const std::vector<int>& steps);

}  // namespace dalle2
