// How a family's configs and weights are stored by the Python trainer that it comes from. `dalle2 convert` and the
// config loader are written against this class. A family overrides the parts that its trainer has.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/base/status.h"
#include "dalle2/compat/export_plan.h"
#include "dalle2/compat/json_section.h"
#include "dalle2/compat/python_weights.h"
#include "dalle2/compat/version.h"
#include "dalle2/config/checkpoint.pb.h"
#include "dalle2/training/task.h"

namespace dalle2 {

class FrozenT5;
class FrozenVae;

struct ImportRequest {
  Path from;
  const absl::StatusOr<TorchFile>& file;  // An error if `from` is not a file that torch.save wrote.
  Path config;                            // May be empty.
  std::vector<std::string> overrides;
  Path out;
  std::function<absl::StatusOr<ModelLayout>(const Config&)> lay_out;  // LayOut of make_task.h.
  std::optional<Version> saved_by;                                    // If the user has said so.
};

// One network of a file that needs a config.
struct NetworkRequest {
  const TorchFile& file;
  const ModelLayout& layout;
  int64_t stage;  // Its place among the config's stages of this family, from PythonFormat::FirstPlace.
  Version version;
};

// The versions of a trainer whose files are imported.
struct Versions {
  std::string project;
  // The first version of each stretch that has the same parameters and the same mathematics, oldest first.
  std::vector<Version> starts;
  Version newest;
  Version likely;  // That of most published files that name none.
};

// A run that is yet to be written.
struct ImportedStage {
  Path folder;
  Config config;
  Imported imported;
  std::vector<FrozenModel> frozen = {};
  Config given = config;  // Without the model's derived defaults.
};

struct ImportedRuns {
  std::vector<ImportedStage> stages;
  std::optional<Recipe> recipe = {};  // If the stages are those of a recipe.
};

// Gives the VAE that a model was trained with.
using LoadVae = std::function<absl::StatusOr<std::shared_ptr<const FrozenVae>>()>;

// All that goes into one exported file.
struct PlanRequest {
  std::vector<Config> stages;       // With their models' defaults written out.
  std::optional<std::string> clip;  // What encoder.clip names, if the file is to hold it.
  LoadVae load_vae;
};

// One stage of that.
struct ExportRequest {
  ModelLayout layout;
  TensorMap weights;
  int64_t stage = 0;  // Its place in the cascade, from 0.
  Version version;    // The plan's.
  LoadVae load_vae;
};

// A model that is to become a pipeline of diffusers.
struct PipelineRequest {
  Config config;  // With the model's defaults written out.
  TensorMap weights;
  // Those that it was trained with, if any.
  std::shared_ptr<const FrozenT5> t5;
  std::shared_ptr<const FrozenVae> vae;
  Path folder;  // It is new, and empty.
};

class PythonFormat {
 public:
  struct Traits {
    bool imports_with_config = false;  // ImportWithConfig works.
    bool exports_checkpoint = false;   // As a .pt, beside the state_dict as a .safetensors.
    bool may_hold_clip = false;        // Python's model keeps its frozen CLIP in its own state_dict.
    bool exports_pipeline = false;     // Its one way out is ExportPipeline.
  };

  virtual ~PythonFormat() = default;

  virtual Traits traits() const { return {}; }
  // Adds what Python stores beside the parameters, such as the noise schedule.
  virtual void Describe(const Task& /*task*/, ModelLayout& /*layout*/) const {}

  // JSON configs. ReadJson adds a line to `notes` for each key that has no effect here.

  virtual bool RecognizesJson(const Json& /*json*/) const { return false; }
  virtual absl::StatusOr<Recipe> ReadJson(const Json& /*json*/, std::vector<std::string>& /*notes*/) const {
    return Unsupported();
  }

  // Writes into a JSON config of this family the defaults that an old version had, where the newest has others.
  virtual void AddOldDefaults(const Version& /*version*/, Json& /*json*/) const {}

  // Weights that need the user's config.

  virtual int64_t CountNetworks(const TorchFile& /*file*/) const { return 0; }
  // The place in Python's cascade of a config's first stage.
  virtual int64_t FirstPlace(const Config& /*first*/) const { return 0; }
  // A cascade's file may hold only the stages that were trained.
  virtual bool HoldsStage(const TorchFile& /*file*/, int64_t /*stage*/) const { return true; }
  // The config that the trainer stored beside the weights, as ReadJson takes it. It is null if there is none.
  virtual absl::StatusOr<Json> StoredConfig(const TorchFile& /*file*/, std::vector<std::string>& /*notes*/) const {
    return Json();
  }
  virtual Versions versions() const { return {}; }
  // Sets the options that give that version's mathematics, unless the config has set them. An error says why that
  // version's model of this config cannot be had. `config` is valid.
  virtual absl::Status AdaptTo(const Version& /*version*/, Config& /*config*/,
                               std::vector<std::string>& /*notes*/) const {
    return absl::OkStatus();
  }
  virtual absl::StatusOr<Imported> ImportWithConfig(const NetworkRequest& /*request*/) const { return Unsupported(); }

  // Weights that carry their own config.

  virtual bool RecognizesWeights(const ImportRequest& /*request*/) const { return false; }
  virtual absl::StatusOr<ImportedRuns> Import(const ImportRequest& /*request*/) const { return Unsupported(); }

  // Export. The plan is made before any weights are read. Export gives a stage's part of Python's state_dict.

  virtual absl::StatusOr<ExportPlan> PlanExport(const PlanRequest& /*request*/) const { return Unsupported(); }
  virtual absl::StatusOr<TensorMap> Export(const ExportRequest& /*request*/) const { return Unsupported(); }
  // Writes a folder that diffusers loads. Returns the line of Python that samples as the config does.
  virtual absl::StatusOr<std::string> ExportPipeline(const PipelineRequest& /*request*/) const { return Unsupported(); }

 private:
  static absl::Status Unsupported() { return BadInput("this model has no such Python format."); }
};

}  // namespace dalle2
