#include "dalle2/training/decision.h"

#include "dalle2/config/fields.h"
#include "dalle2/testing/status.h"

namespace dalle2 {
namespace {

using Action = Decision::Action;

TEST(VoteTest, TheOrOfTheBitsIsTheOrOfTheFlags) {
  const uint32_t bits =
      Vote{.data_fault = true}.ToBits() | Vote{.still_writing = true, .time_to_validate = true}.ToBits();
  EXPECT_THAT(Vote::FromBits(bits), testing::FieldsAre(true, false, true, false, true, false, false));
  EXPECT_THAT(Vote::FromBits(~bits), testing::FieldsAre(false, true, false, true, false, true, true));
}

TEST(DecideTest, FollowsTheTable) {
  Config config;
  ASSERT_OK(
      ParseText(R"(train { steps: 100 global_batch_size: 1 } log { every_steps: 10 } checkpoint { every_steps: 25 }
                         validation { every_steps: 33 } grid { every_steps: 44 } evaluate { every_steps: 47 })",
                "", config));
  const Plan plan(config, 0);
  // A job that resumed after step 2, and has --max_steps=57.
  const auto before = [](int64_t step, LoopState state = {}) {
    state.step = step - 1;
    state.first_step = 3;
    state.last_step = 57;
    return state;
  };
  const Decision step = {.commit_checkpoint = true};
  const Decision print = {.commit_checkpoint = true, .read_loss = true};
  const Decision log = {.commit_checkpoint = true, .read_loss = true, .log = true};
  const Decision validate = {.commit_checkpoint = true, .read_loss = true, .log = true, .validate = true};
  const Decision save = {.commit_checkpoint = true, .read_loss = true, .save = true};
  const Decision log_and_save = {.commit_checkpoint = true, .read_loss = true, .log = true, .save = true};
  const Decision stop = {.action = Action::kSaveAndStop, .commit_checkpoint = true};
  const Decision fail = {.action = Action::kSaveAndFail};

  const std::vector<std::tuple<const char*, LoopState, Vote, Decision>> table = {
      {"an ordinary step never waits for the device", before(4), {}, step},
      {"the job's first step", before(3), {}, print},
      {"log.every_steps", before(10), {}, log},
      {"checkpoint.every_steps", before(25), {}, save},
      {"validation.every_steps", before(33), {}, validate},
      {"a grid", before(44, {.has_grid = true}), {}, log},
      {"a model with no grid", before(44), {}, step},
      {"metrics", before(47, {.has_scores = true}), {}, log},
      {"a run with no metrics", before(47), {}, step},
      {"--max_steps", before(57), {}, log_and_save},
      {"checkpoint.every_seconds", before(4), {.time_to_save = true}, save},
      {"validation.every_seconds", before(4), {.time_to_validate = true}, validate},
      {"a save that a bad loss put off", before(26, {.save_due = true}), {}, save},
      {"a checkpoint that is not yet written", before(26), {.still_writing = true}, {}},
      {"a signal", before(4), {.stop_signal = true}, stop},
      {"a signal before the job's first step", before(3), {.stop_signal = true}, save},
      {"a signal, after a step that could not be saved", before(4, {.stopping = true}), {.stop_signal = true}, save},
      {"a folder that is no longer ours",
       before(4),
       {.data_fault = true, .folder_lost = true},
       {.action = Action::kAbandon}},
      {"a data fault", before(4), {.data_fault = true}, fail},
      {"a data fault and a signal", before(4), {.data_fault = true, .stop_signal = true}, fail}};
  for (const auto& [name, state, vote, expected] : table) EXPECT_EQ(Decide(plan, state, vote), expected) << name;
}

}  // namespace
}  // namespace dalle2
