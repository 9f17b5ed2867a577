#include "app/commands/commands.h"

#include <nlohmann/json.hpp>

#include "app/data/bad_files.h"
#include "app/data/figure.h"
#include "app/job/engine_config.h"
#include "app/job/model_file.h"
#include "app/job/stated_input.h"
#include "app/tasks/classification.h"
#include "app/tasks/image_loader.h"
#include "engine/core/log.h"
#include "engine/core/text.h"
#include "engine/train/evaluation.h"

namespace ddp {
namespace {

// The size of a figure in the model's data, if that is one of the catalogue's sets of figures; else
// 0. In other data, the size and the place of a figure may be what tells its class.
double size_of_figures(const Options& options, const SavedModel& saved) {
  const ModelDescription& model = options.description;
  if (model.input[0] != 1) return 0;
  const bool is_named = options.given.contains("--dataset");
  if (!is_named && saved.description)
    return model.dataset == kOwnData || !model.class_names.empty() ? 0 : model.figure_size;
  if (model.figure_size != 0) return model.figure_size;
  const bool has_mnists_shape = !options.given.contains("--image-size") && model.classes == 10;
  return model.dataset == "mnist" && (is_named || has_mnists_shape) ? kMnistFigureSize : 0;
}

Image as_input(Image image, const ModelDescription& description, const std::string& file) {
  const auto [channels, height, width] =
      std::tie(description.input[0], description.input[1], description.input[2]);
  const Preprocessing to{channels, height, width, description.crop_pct,
                         description.interpolation == "bicubic"};
  if (description.figure_size == 0) return preprocessed(std::move(image), to);
  image = with_channels(std::move(image), channels);
  const bool like_the_data = image.height == height && image.width == width && !is_on_paper(image);
  if (like_the_data) return preprocessed(std::move(image), to);
  note("{} is redrawn to look like {}. To only resize it, add --as-is", printable(file),
       description.dataset);
  return as_figure(std::move(image), height, width, description.figure_size);
}

Dataset read_inputs(const Options& options, const ModelDescription& description) {
  if (const int channels = description.input[0]; channels != 1 && channels != 3) {
    throw bad_input(
        "the model takes {} channels, which no image file has. Use `eval` on IDX files.", channels);
  }
  Dataset data{.pixels = {},
               .labels = {},
               .height = description.input[1],
               .width = description.input[2],
               .channels = description.input[0]};
  data.set_labels(std::vector<int32_t>(options.operands.size()));
  uint8_t* pixels = data.allocate_pixels();
  BadFiles bad;
  for (size_t i = 0; i < options.operands.size(); ++i) {
    bad.attempt(i, [&] {
      const Image image = read_image(options.operands[i], description.full_scale);
      std::ranges::copy(as_input(image, description, options.operands[i]).pixels,
                        pixels + i * data.features());
    });
  }
  bad.throw_if_any();
  return data;
}

}  // namespace

std::string predict(Options options, SavedModel saved) {
  complete_description(options.description, saved.weights);
  const double figure_size = size_of_figures(options, saved);
  if (options.as_is && figure_size == 0)
    note("warning: --as-is has no effect, as nothing is redrawn for this model");
  options.description.figure_size = options.as_is ? 0 : figure_size;
  const ModelDescription& description = options.description;
  require_stated_input(saved, options, description, options.checkpoint,
                       /*is_root=*/true);
  const Dataset data = read_inputs(options, description);
  World alone({}, {}, nullptr);
  const Classification task(description, {});
  Device device = open_device(alone, options, task, data.count);
  load_weights(device.replica().model, std::move(saved), description, options.checkpoint);

  nlohmann::json results = nlohmann::json::array();
  std::vector<std::string> lines;
  const auto report = [&](int i, std::span<const float> logits) {
    const std::vector<float> probabilities = softmax(logits);
    const std::vector<int> ranking = ranking_of(probabilities);
    const std::string& file = options.operands[i];
    results.push_back({{"file", valid_utf8(file)},
                       {"class", ranking[0]},
                       {"name", description.name_of(ranking[0])},
                       {"probability", probabilities[ranking[0]]},
                       {"probabilities", probabilities}});
    std::vector<std::string> likeliest;
    for (size_t k = 0; k < std::min<size_t>(ranking.size(), 3); ++k) {
      likeliest.push_back(fmt::format("{} ({:.4f})", printable(description.name_of(ranking[k])),
                                      probabilities[ranking[k]]));
    }
    lines.push_back(fmt::format("{}: {}", printable(file), fmt::join(likeliest, ", ")));
  };
  ImageLoader images(device.replica().backend, data, description);
  evaluate(device.replica(), task, images, {.observe = report});
  return options.json ? results.dump() : fmt::format("{}", fmt::join(lines, "\n"));
}

}  // namespace ddp
