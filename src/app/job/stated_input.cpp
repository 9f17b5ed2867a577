#include "app/job/stated_input.h"

#include "app/settings/table.h"
#include "app/util/strings.h"
#include "engine/core/error.h"
#include "engine/core/log.h"

namespace ddp {

std::vector<Flag> unstated_input(const SavedModel& saved, const Settings& settings) {
  if (saved.description) return {};
  std::vector flags{Flag::image_size, Flag::mean, Flag::std};
  std::erase_if(flags, [&](Flag flag) { return settings.is_given(flag); });
  return flags;
}

void require_stated_input(const SavedModel& saved, const Settings& settings,
                          const ModelDescription& model, const std::string& path, bool is_root) {
  const std::vector<Flag> unstated = unstated_input(saved, settings);
  if (unstated.empty()) return;
  if (is_for_mnist(model) || settings.is_given(Flag::dataset)) {
    if (is_root) tell_input_taken(unstated, model, path);
    return;
  }
  throw bad_input(
      "{} does not say how its images are prepared. Give the {} that it was trained with. Most "
      "models of ImageNet take --image-size 224 --crop-pct 0.875 --mean 0.485,0.456,0.406 --std "
      "0.229,0.224,0.225.",
      printable(path), names_of(unstated));
}

void tell_input_taken(const std::vector<Flag>& unstated, const ModelDescription& model,
                      const std::string& path) {
  if (unstated.empty()) return;
  const Ints size = model.input.empty() ? model.image_size : Ints{model.input[1], model.input[2]};
  note("{} does not say how its images are prepared, so it takes {} --mean {} --std {}",
       printable(path),
       size.empty() ? "their own size," : fmt::format("--image-size {}", fmt::join(size, "x")),
       fmt::join(model.mean, ","), fmt::join(model.std, ","));
}

}  // namespace ddp
