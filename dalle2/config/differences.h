// Compares two config messages key by key.
#pragma once

#include <string>
#include <vector>

#include "google/protobuf/message.h"

namespace dalle2 {

struct Difference {
  std::string key;  // Such as "optimizer.lr" or "data.sources[1].weight".
  std::string before;
  std::string now;
  // Whether the key, or a section that holds it, has these options of options.proto.
  bool may_change = false;
  bool may_amend = false;
  bool tied_to_weights = false;

  // "optimizer.lr: 0.001, now 0.0005"
  std::string Describe() const;
};

// Whether leaving the key out means something else than 0 does.
bool UnsetIsNotZero(const google::protobuf::FieldDescriptor& field);

// Any other field that is left unset equals one that is set to its default. URLs are shown as they are, so remove their
// credentials first.
std::vector<Difference> Differences(const google::protobuf::Message& before, const google::protobuf::Message& now);

}  // namespace dalle2
