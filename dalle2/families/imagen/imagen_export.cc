// ImagenFormat's export.

#include "dalle2/compat/unet_weights.h"
#include "dalle2/families/imagen/imagen_format.h"

namespace dalle2 {

absl::StatusOr<Exported> ImagenFormat::Export(const ExportRequest& request) const {
  return Exported{UnetStateDict(ImagenNames(request.layout, request.stage), request.weights)};
}

}  // namespace dalle2
