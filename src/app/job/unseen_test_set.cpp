#include "app/job/unseen_test_set.h"

#include <sstream>

#include "app/job/class_matching.h"
#include "app/util/strings.h"
#include "engine/core/log.h"
#include "engine/train/run_folder.h"

namespace ddp {
namespace {

// What a checkpoint remembers of its data.
struct SeenData {
  int64_t train = 0;
  int64_t test = 0;
  std::string listing;  // empty before version 0.4.0

  // Otherwise a tenth was held out.
  bool had_own_test_set() const { return test != (train + test + 9) / 10; }
  bool is_as_large_as(const Splits& data) const {
    return train == data.train.count && test == data.test.count;
  }
};

// As text, in which the files of all releases agree. Empty if the file has none.
std::string description_in(const Metadata& metadata) try {
  const std::optional<ModelDescription> description = read_model({{}, metadata}).description;
  return description ? settings_text(*description, {}) : "";
} catch (const Error&) {
  return "";
}

// Only checkpoints remember their data. This looks at the file itself, and then at the checkpoints
// of the same model beside it, or at those in a run's folder.
std::optional<SeenData> data_seen_by(const fs::path& model) {
  std::error_code absent;
  const bool is_folder = is_a_folder(model);
  if (!is_folder && !fs::is_regular_file(model, absent)) return std::nullopt;
  std::vector<fs::path> paths = checkpoints_in(is_folder ? model : model.parent_path() / ".");
  if (!is_folder) paths.insert(paths.begin(), model);
  if (paths.empty()) return std::nullopt;
  const std::string description = description_in(peek_metadata(open_file(paths[0])));
  for (const fs::path& path : paths) {
    Metadata metadata = peek_metadata(open_file(path));
    SeenData seen{.listing = metadata["listing"]};
    std::istringstream fingerprint(metadata["data"]);  // starts as 60000+10000
    fingerprint >> seen.train >> seen.test;
    if (!fingerprint.fail() && description_in(metadata) == description) return seen;
  }
  return std::nullopt;
}

}  // namespace

bool is_of_other_data(const SavedModel& saved, const std::string& path, const Splits& data) {
  const ModelDescription& model = saved.description.value();
  const std::optional<SeenData> seen = data_seen_by(path);
  if (seen && seen->is_as_large_as(data)) return false;
  if (model.dataset != kOwnData && model.class_names.empty())
    return seen ? seen->had_own_test_set() : !data.class_names.empty();
  const ClassMatch match = match_classes(saved, model, data, data.classes(), model.class_order);
  return match.is_by_name ? std::ranges::max(match.rows) < 0 : model.classes != data.classes();
}

void remember_training_set(std::string& trained_on, const Splits& data, bool resumes) {
  constexpr int kMostEarlier = 3;
  std::string_view earlier = trained_on;
  if (resumes) take_line(earlier);
  std::string lines = data.training_digests;
  for (int kept = 0; kept < kMostEarlier && !earlier.empty();) {
    const std::string_view line = take_line(earlier);
    if (line.empty() || line == data.training_digests) continue;
    lines += fmt::format("\n{}", line);
    ++kept;
  }
  trained_on = lines;
}

void require_unseen_test_set(const ModelDescription& model, const std::string& path,
                             const Splits& data, const Settings& settings) {
  const std::string shown = printable(path);
  const std::string& known = data.trained_test_sample;
  if (!data.holds_out_test_set) {
    if (!known.empty())
      note("warning: the score is too high, as {} was trained on test samples, such as {}", shown,
           known);
    return;
  }
  if (!known.empty()) {
    throw bad_input(
        "{} was trained on samples that would be held out for its test, such as {}. Give the data "
        "a test set: that of the model's run, or new images in a folder or file named test.",
        shown, known);
  }
  if (settings.description.hold_out != model.hold_out) {
    return note(
        "warning: {} held its test set out by {}, and this job does by {}. Unless the data is new "
        "to it, the test set has samples that it was trained on",
        shown, model.hold_out, settings.description.hold_out);
  }
  if (model.hold_out != "position") return;
  const std::optional<SeenData> seen = data_seen_by(path);
  if (!seen) {
    return note(
        "warning: {} held its test set out by position, and no checkpoint beside it shows from "
        "what. If the data has changed since, the test set has samples that it was trained on",
        shown);
  }
  if (seen->is_as_large_as(data) &&
      (seen->listing.empty() || seen->listing == std::to_string(data.listing)))
    return;
  throw bad_input(
      "{} held its test set out by position, and the data's listing has changed since: {} samples "
      "then, and {} now. The test set would have samples that it was trained on. Restore the data, "
      "or give it a test set of new images; if all of it is new to the model, add --hold-out name.",
      shown, seen->train + seen->test, data.train.count + data.test.count);
}

}  // namespace ddp
