#include "dalle2/tests/thread_ranks.h"

#include <thread>

#include "absl/strings/strip.h"
#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "dalle2/distributed/comm/c10d_group.h"
#include "dalle2/distributed/comm/sockets.h"
#include "dalle2/families/make_task.h"
#include "dalle2/testing/files.h"
#include "dalle2/training/trainer.h"

namespace dalle2 {

void OnRanks(int ranks, const Config& config, const std::function<void(const Job&)>& work) {
  const Listener listener = ranks > 1 ? Listen("127.0.0.1", 0).value() : Listener{-1, 0};
  const std::map<TrainConfig::Precision, at::ScalarType> types = {
      {TrainConfig::fp32, at::kFloat}, {TrainConfig::bf16, at::kBFloat16}, {TrainConfig::fp16, at::kHalf}};
  std::vector<std::jthread> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      UseOneComputeThread();
      const World world = {.rank = rank, .size = ranks, .master_port = listener.port, .master_socket = listener.socket};
      const Job job = {.group = Connect(world, std::chrono::minutes(2)).value(),
                       .precision = types.at(config.train().precision())};
      work(job);
      job.group->Close();
    });
  }
}

absl::Status TrainOnThreads(const Path& config_file, const Path& folder, const Arguments& arguments) {
  Config config;
  RETURN_IF_ERROR(ParseText(Contents(config_file), config_file.string(), config));
  RunOptions options = {.folder = folder};
  int ranks = 1;
  for (std::string_view argument : arguments) {
    if (absl::ConsumePrefix(&argument, "--nproc=")) {
      ranks = std::stoi(std::string(argument));
    } else if (absl::ConsumePrefix(&argument, "--max_steps=")) {
      options.max_steps = std::stoi(std::string(argument));
    } else if (absl::ConsumePrefix(&argument, "--from=")) {
      options.from = argument;
    } else if (absl::ConsumePrefix(&argument, "--replay=")) {
      options.replay = argument;
    } else if (argument == "--amend") {
      options.amend = true;
    } else {
      RETURN_IF_ERROR(ApplyOverrides({std::string(argument)}, config));
    }
  }
  absl::Status status;
  OnRanks(ranks, config, [&](const Job& job) {
    const absl::StatusOr<Task> task = MakeTask(config, at::kCPU);
    const absl::Status own = task.ok() ? Train(*task, job, options).status() : task.status();
    if (job.group->rank() == 0) status = own;
  });
  return status;
}

}  // namespace dalle2
