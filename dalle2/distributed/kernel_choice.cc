#include "dalle2/distributed/kernel_choice.h"

#include "absl/strings/str_cat.h"
#include "dalle2/distributed/comm/sockets.h"
#include "dalle2/kernels/dispatch.h"
#include "dalle2/kernels/self_check.h"

namespace dalle2 {

std::vector<std::string> ChooseKernels(Communicator& group, TrainConfig::Kernels wanted, at::Device device,
                                       at::ScalarType precision) {
  if (wanted == TrainConfig::plain) UseOnlyPlainForms();
  if (wanted != TrainConfig::checked || !gpu::HasKernels(device)) return {};
  const std::map<gpu::Kernel, std::string> faults = CheckKernels(device, precision);
  gpu::KernelSet own;
  for (const auto& [kernel, fault] : faults) own.set(kernel);
  const gpu::KernelSet failed = group.Vote(own.to_ulong());
  gpu::EnableOnly(~failed);

  std::vector<std::string> warnings;
  for (int kernel = 0; kernel < gpu::kKernelCount; ++kernel) {
    if (!failed[kernel]) continue;
    std::string text;
    if (own[kernel]) {
      text = absl::StrCat("On ", HostName(), ", rank ", group.rank(), ", the GPU kernel for ",
                          gpu::kKernelNames[kernel], " ", faults.at(static_cast<gpu::Kernel>(kernel)), ".");
    }
    std::vector<std::string> texts = group.AllGather(text);
    std::erase(texts, "");
    warnings.push_back(absl::StrCat(texts[0],
                                    texts.size() > 1 ? absl::StrCat(" It fails on ", texts.size(), " ranks.") : "",
                                    " All ranks use its plain form, which is slower. If only one node has this fault, "
                                    "leave that node out."));
  }
  return warnings;
}

}  // namespace dalle2
