// Precompiled for every file that depends on //dalle2/base:torch.
#pragma once

#include "ATen/ATen.h"
#include "ATen/Parallel.h"
#include "ATen/autocast_mode.h"
#include "torch/csrc/autograd/autograd.h"
#include "torch/csrc/distributed/c10d/Backend.hpp"
