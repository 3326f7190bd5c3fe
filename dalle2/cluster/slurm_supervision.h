// The part of a job script that is the same for every job. It runs the training step, passes signals on, and after a
// fault picks the nodes to go on with, or requeues the job.
//
// The lines before it define the variables output_dir, stage, nodes, ranks_per_node, spare_nodes, min_nodes,
// unfit_counts and max_restarts, and three functions. `train` and `doctor` take options of srun, and `restarts` flags
// of `dalle2 restarts`.
#pragma once

#include <string_view>

namespace dalle2 {

std::string_view SlurmSupervision();

}  // namespace dalle2
