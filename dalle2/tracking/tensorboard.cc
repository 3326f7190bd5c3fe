#include "dalle2/tracking/tensorboard.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "crc32c/crc32c.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"
#include "dalle2/io/image/image.h"
#include "dalle2/io/subfolder.h"
#include "dalle2/tracking/hyperparameters.h"
#include "dalle2/tracking/run_events.h"
#include "dalle2/tracking/tensorboard_event.pb.h"

namespace dalle2 {
namespace {

template <typename T>
std::string BytesOf(T number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

std::string WithChecksum(const std::string& bytes) {
  return bytes + BytesOf<uint32_t>(std::rotr(crc32c::Crc32c(bytes), 15) + 0xa282ead8);
}

// In TFRecord's framing.
std::string Framed(const TensorboardEvent& event) {
  const std::string bytes = event.SerializeAsString();
  return WithChecksum(BytesOf<uint64_t>(bytes.size())) + WithChecksum(bytes);
}

// TensorBoard groups its charts by what is before the slash.
std::string TagOf(const std::string& name) {
  if (name.starts_with("val_") || name.starts_with("test_"))
    return name.substr(0, name.find('_')) + "/" + name.substr(name.find('_') + 1);
  if (name.ends_with("_s")) return "speed/" + name;
  return (std::set<std::string>{"loss", "lr", "grad_norm", "samples", "temperature"}.contains(name) ? "train/"
                                                                                                    : "scores/") +
         name;
}

// As `hparams_pb` of tensorboard/plugins/hparams/summary_v2.py. With no group name, each run is a row of its own.
TensorboardEvent HparamsEvent(const std::vector<Hyperparameter>& config) {
  TensorboardHparams content;
  for (const Hyperparameter& entry : config) {
    TensorboardHparams::Entry& hparam = *content.mutable_session_start_info()->add_hparams();
    hparam.set_key(entry.key);
    TensorboardHparams::Value& value = *hparam.mutable_value();
    if (const auto* flag = std::get_if<bool>(&entry.value)) value.set_bool_value(*flag);
    if (const auto* number = std::get_if<double>(&entry.value)) value.set_number_value(*number);
    if (const auto* text = std::get_if<std::string>(&entry.value)) value.set_string_value(*text);
  }
  TensorboardEvent event;
  event.set_wall_time(SecondsSince1970());
  TensorboardEvent::Value& value = *event.mutable_summary()->add_value();
  value.set_tag("_hparams_/session_start_info");
  value.mutable_metadata()->mutable_plugin_data()->set_plugin_name("hparams");
  value.mutable_metadata()->mutable_plugin_data()->set_content(content.SerializeAsString());
  value.mutable_tensor()->set_dtype(TensorboardEvent::Tensor::DT_FLOAT);
  value.mutable_tensor()->mutable_tensor_shape()->add_dim()->set_size(0);
  return event;
}

TensorboardEvent ChangeEvent(const RunChange& change) {
  TensorboardEvent event;
  event.set_wall_time(SecondsSince1970());
  event.set_step(change.step);
  TensorboardEvent::Value& value = *event.mutable_summary()->add_value();
  value.set_tag("changes");
  value.mutable_metadata()->mutable_plugin_data()->set_plugin_name("text");
  value.mutable_tensor()->set_dtype(TensorboardEvent::Tensor::DT_STRING);
  // TensorBoard renders Markdown, in which indented lines stay as they are.
  value.mutable_tensor()->add_string_val("    " + absl::StrReplaceAll(change.text, {{"\n", "\n    "}}));
  return event;
}

}  // namespace

absl::StatusOr<TensorboardLog> TensorboardLog::Open(const Path& run_folder) {
  const Path folder = run_folder / "tensorboard";
  RETURN_IF_ERROR(MakeSubfolder(folder));
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder));
  for (const std::string& name : names) {
    if (name.starts_with("events.out.tfevents.") && name.ends_with(".dalle2"))
      RETURN_IF_ERROR(RemoveTree(folder / name));
  }
  ASSIGN_OR_RETURN(File file,
                   File::Create(folder / absl::StrFormat("events.out.tfevents.%.3f.dalle2", SecondsSince1970())));
  TensorboardLog log(run_folder, std::move(file));
  TensorboardEvent event;
  event.set_wall_time(SecondsSince1970());
  event.set_file_version("brain.Event:2");
  log.unwritten_ = Framed(event);
  // A TensorBoard that is running then forgets what it has read.
  event.clear_file_version();
  event.mutable_session_log()->set_status(1);
  log.unwritten_ += Framed(event);
  const absl::StatusOr<std::vector<Hyperparameter>> config = ReadHyperparameters(run_folder);
  if (config.ok()) log.unwritten_ += Framed(HparamsEvent(*config));
  LOG_IF(WARNING, !config.ok()) << "TensorBoard gets no hyperparameters: " << config.status().message();
  return log;
}

absl::Status TensorboardLog::Add(const LoggedStep& logged) {
  TensorboardEvent event;
  event.set_step(logged.step);
  event.set_wall_time(logged.values.contains("time") ? logged.values.at("time") : SecondsSince1970());
  for (const auto& [name, number] : logged.values) {
    if (name == "time") continue;
    TensorboardEvent::Value& value = *event.mutable_summary()->add_value();
    value.set_tag(TagOf(name));
    value.set_simple_value(static_cast<float>(number));
  }
  const std::string png =
      logged.values.contains(kEvaluationTime) ? ReadFile(GridFile(folder_, logged.step)).value_or("") : "";
  if (const absl::StatusOr<EncodedImage> grid = EncodedImage::Open(png); grid.ok()) {
    TensorboardEvent::Value& value = *event.mutable_summary()->add_value();
    value.set_tag("samples");
    value.mutable_image()->set_height(grid->height());
    value.mutable_image()->set_width(grid->width());
    value.mutable_image()->set_colorspace(3);
    value.mutable_image()->set_encoded_image_string(png);
  }
  unwritten_ += Framed(event);
  return unwritten_.size() > (1 << 20) ? Flush() : absl::OkStatus();
}

void TensorboardLog::AddChanges(const std::vector<RunChange>& changes) {
  const auto first_new = std::ranges::mismatch(changes, changes_).in1;
  for (auto change = first_new; change != changes.end(); ++change) unwritten_ += Framed(ChangeEvent(*change));
  changes_ = changes;
}

absl::Status TensorboardLog::Flush() { return file_.Write(std::exchange(unwritten_, "")); }

}  // namespace dalle2
