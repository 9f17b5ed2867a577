#include "setup/hold_outs.h"

#include <sstream>

#include "output/run_folder.h"
#include "util/log.h"
#include "util/text.h"

namespace ddp {
namespace {

// What a checkpoint remembers of its data.
struct SeenData {
  int64_t train = 0;
  int64_t test = 0;
  std::string listing;  // empty before version 0.4.0
};

// A model's file does not remember it, but a checkpoint of the same model beside it does.
std::optional<SeenData> data_seen_by(const fs::path& model) {
  std::error_code absent;
  if (!fs::is_regular_file(model, absent)) return std::nullopt;
  std::vector<fs::path> paths = checkpoints_in(model.parent_path() / ".");
  paths.insert(paths.begin(), model);
  const std::string description = peek_metadata(open_file(model))["description"];
  for (const fs::path& path : paths) {
    Metadata metadata = peek_metadata(open_file(path));
    SeenData seen{.listing = metadata["listing"]};
    if (metadata["description"] == description &&
        std::istringstream(metadata["data"]) >> seen.train >> seen.test)
      return seen;
  }
  return std::nullopt;
}

}  // namespace

bool is_of_other_data(const ModelDescription& model, const std::string& path, const Splits& data) {
  const std::set<std::string> known(model.class_names.begin(), model.class_names.end());
  if (!known.empty() || !data.class_names.empty())
    return std::ranges::none_of(data.class_names, [&](auto& name) { return known.contains(name); });
  const std::optional<SeenData> seen = data_seen_by(path);
  return seen && model.dataset != kOwnData && seen->test != (seen->train + seen->test + 9) / 10;
}

void require_unseen_test_set(const ModelDescription& model, const std::string& path,
                             const Splits& data, const Options& options) {
  const std::string shown = printable(path);
  if (!data.trained_test_sample.empty()) {
    throw bad_input(
        "{} was trained on samples that would be held out for its test, such as {}. Give the data "
        "a test set: that of the model's run, or new images in a folder or file named test.",
        shown, data.trained_test_sample);
  }
  if (model.hold_out != "position") return;
  const std::optional<SeenData> seen = data_seen_by(path);
  if (!seen || options.description.hold_out != model.hold_out) {
    return note(
        "warning: {} held its test set out by position, and {}. Unless the data is new to it{}, "
        "the test set has samples that it was trained on",
        shown, seen ? "this job holds it out by name" : "no checkpoint beside it shows from what",
        options.description.hold_out == model.hold_out ? " or unchanged" : "");
  }
  if (seen->train == data.train.count && seen->test == data.test.count &&
      (seen->listing.empty() || seen->listing == std::to_string(data.listing)))
    return;
  throw bad_input(
      "{} held its test set out by position, and the data's listing has changed since: {} samples "
      "then, and {} now. The test set would have samples that it was trained on. Restore the data, "
      "or give it a test set of new images; if all of it is new to the model, add --hold-out name.",
      shown, seen->train + seen->test, data.train.count + data.test.count);
}

Partition split_for_validation(const Splits& data, const Recipe& recipe) {
  const int count = data.train.count;
  if (recipe.val_split == 0) return {file_order(count), {}};
  const auto wanted = static_cast<int>(std::lround(recipe.val_split * count));
  if (wanted == 0 || wanted == count) {
    throw bad_input(
        "--val-split {} holds out {} of the {} training images. Leave some in each part.",
        recipe.val_split, wanted, count);
  }
  if (data.validation_samples.empty()) return hold_out_by_position(wanted, count, recipe.seed);
  Partition parts{.train = {}, .held_out = data.validation_samples};
  std::ranges::set_difference(file_order(count), parts.held_out, std::back_inserter(parts.train));
  return parts;
}

}  // namespace ddp
