// The solvers. Each takes one step of SampleLoop, and returns x at the next point of the grid.
#pragma once

#include "dalle2/diffusion/process.h"
#include "dalle2/diffusion/sample_loop.h"

namespace dalle2 {

// Ho et al. (2020), algorithm 2, with the network's own variance if it learns one. The grid must hold every timestep.
at::Tensor Ddpm(const DiffusionProcess& process, const SolverStep& step);

// The same in continuous time, on any grid: Kingma et al. (2021), equation 33. The levels must be those of LevelAtTime.
at::Tensor Ancestral(const SolverStep& step);

// Song et al. (2021), equations 12 and 16. `eta` is the share of fresh noise, and 0 is deterministic.
at::Tensor Ddim(double eta, const SolverStep& step);
// The same, but the noise that it keeps is the network's own, whatever clipping did to the estimate of x_0.
at::Tensor DdimWithUnclippedNoise(double eta, const SolverStep& step);

// DPM-Solver++(2M): Lu et al. (2022), algorithm 2. It is DDIM with an estimate of x_0 that is extrapolated from the
// last.
at::Tensor DpmSolver(const SolverStep& step);

// Karras et al. (2022), algorithm 2, on a grid of `steps` steps whose times are sigmas.
at::Tensor Heun(const ElucidatedConfig& config, int steps, const SolverStep& step);

}  // namespace dalle2
