#include "app/data/read_splits.h"

#include <algorithm>
#include <map>
#include <set>

#include "app/data/decode.h"
#include "app/data/hold_out.h"
#include "app/util/strings.h"

namespace ddp {
namespace {

using ClassSizes = std::map<int32_t, int64_t>;

// A slip in a label makes a class of its own, beside others that are far larger.
void remark_on_rare_classes(Contents& contents, const ClassSizes& sizes) {
  int64_t usual = 0;  // the size of a sample's class, on average
  for (const auto& [label, size] : sizes) usual += size * size;
  usual /= contents.train.set.count;
  std::vector<std::string> rare;
  for (const auto& [label, size] : sizes) {
    if (3 * size > usual || size > std::max<int64_t>(2, usual / 100)) continue;
    rare.push_back(fmt::format("'{}' ({})", contents.class_name(label), size));
  }
  if (rare.empty()) return;
  contents.remark(
      "warning: these classes have very few training images, where others have about {}: {}. Look "
      "for a slip in their labels",
      usual, some_of(rare));
}

void remark_on_labels(Contents& contents) {
  const Dataset& train = contents.train.set;
  ClassSizes sizes;
  for (const int32_t label : train.all_labels()) ++sizes[label];
  if (train.classes > 2 * std::ssize(sizes) + 10) {
    contents.remark("warning: the labels go up to {}, but only {} of those classes have an image",
                    train.classes - 1, sizes.size());
  }
  for (const auto& [name, set] :
       {std::pair("validation", contents.validation.set), std::pair("test", contents.test.set)}) {
    const auto unknown = std::ranges::count_if(
        set.all_labels(), [&](int32_t label) { return !sizes.contains(label); });
    if (unknown == 0) continue;
    contents.remark("warning: {} of the {} images are of classes that no training image has",
                    unknown, name);
  }
  remark_on_rare_classes(contents, sizes);
}

// Arrays that hold only 0 and 1 mean black and white, as fractions do.
void scale_to_bytes(Contents& contents) {
  bool has_fractions = false;
  bool has_bits = false;
  for (SampleList* split : contents.splits()) {
    const Dataset old = split->set;
    has_fractions |= old.from_fractions;
    const uint8_t* end = old.image(old.count);
    if (old.from_fractions || std::any_of(old.image(0), end, [](int p) { return p > 1; }) ||
        std::find(old.image(0), end, 1) == end)
      continue;
    has_bits = true;
    std::transform(old.image(0), end, split->set.allocate_pixels(), [](int p) { return p * 255; });
  }
  if (!has_fractions && !has_bits) return;
  contents.remark("the pixels are {}, and were scaled to 0 to 255",
                  has_fractions ? "fractions from 0 to 1" : "all 0 or 1");
  contents.was_read_otherwise |= !has_fractions;
}

void require_one_shape(Contents& contents, const File& place) {
  const auto shape = [](const Dataset& set) {
    return std::vector{set.channels, set.height, set.width};
  };
  for (const SampleList* split : contents.splits()) {
    if (split->set.count == 0 || shape(split->set) == shape(contents.train.set)) continue;
    throw bad_input("{} has training images of {} and {} images of {}. Take all from one data set.",
                    place.shown(), fmt::join(shape(contents.train.set), "x"),
                    split == &contents.test ? "test" : "validation",
                    fmt::join(shape(split->set), "x"));
  }
}

SampleList take_part(SampleList& whole, const std::vector<int32_t>& members) {
  SampleList part{whole.set.subset(members)};
  if (whole.files.empty()) return part;
  part.files.reserve(members.size());
  for (const int32_t member : members) part.files.push_back(std::move(whole.files[member]));
  return part;
}

// The names of the classes that `set` has and `other` lacks, for a message.
std::string classes_only_in(const Dataset& set, const Dataset& other, const Contents& contents) {
  std::set<int32_t> labels(set.all_labels().begin(), set.all_labels().end());
  for (const int32_t label : other.all_labels()) labels.erase(label);
  std::vector<std::string> classes;
  classes.reserve(labels.size());
  for (const int32_t label : labels) classes.push_back(contents.class_name(label));
  return some_of(classes);
}

void hold_out_test_set(Contents& contents, const File& place, const ReadOptions& options) {
  const int count = contents.train.set.count;
  if (count < 2) throw bad_input("{} has one image and no test set. Add more.", place.shown());
  const Partition parts = options.holds_out_by_position
                              ? hold_out_by_position((count + 9) / 10, count, /*seed=*/UINT64_MAX)
                              : hold_out_for_testing(contents);
  contents.test = take_part(contents.train, parts.held_out);
  contents.train = take_part(contents.train, parts.train);
  contents.remark(
      "there is no test set with labels, so {} of the {} training images are held out as one{}",
      contents.test.set.count, count,
      options.testing ? ". To score them all, add --score-all" : "");
  const Dataset& train = contents.train.set;
  const Dataset& test = contents.test.set;
  if (const std::string untested = classes_only_in(train, test, contents); !untested.empty())
    contents.remark("these classes have no test image: {}", untested);
  if (const std::string untrained = classes_only_in(test, train, contents); !untrained.empty())
    contents.remark("warning: all images of these classes are held out: {}", untrained);
}

// Holds nothing out where --val-split goes by position. IDX and CIFAR are the formats of published
// sets, which are not edited, so a position is as good as a name there.
Partition set_validation_aside(const Contents& contents, const Splits& data,
                               const ReadOptions& options) {
  const bool is_published =
      !data.holds_out_test_set && (data.format == Format::idx || data.format == Format::cifar);
  if (options.val_split == 0 || options.holds_out_by_position || is_published)
    return {file_order(contents.train.set.count), {}};
  return hold_out_for_validation(contents, options.val_split, options.seed);
}

// Warns of training samples that the user has put among the validation or test samples.
void warn_of_trained_samples(Contents& contents, const Splits& data,
                             const std::string& trained_on) {
  const auto warn = [&](const char* what, const std::string& samples) {
    if (!samples.empty()) contents.remark("warning: a score is too high, as {}: {}", what, samples);
  };
  warn(
      "the model was trained on validation samples, which --val-split avoids only with the model's "
      "own share and --seed. One of them",
      find_trained(contents, contents.train, data.validation_samples, trained_on));
  if (data.holds_out_test_set) {
    warn("the model was trained on test samples under other names. One of them",
         find_renamed(contents, trained_on));
  } else {
    warn("these are links to training images", some_of(links_to_training_set(contents)));
  }
}

uint32_t checksum_of_listing(Contents& contents) {
  uint32_t crc = 0;
  for (const SampleList* split : contents.splits()) {
    for (const File& file : split->files) crc = crc32_of_bytes(file.name() + '\0', crc);
    if (split->set.count > 0) crc = crc32_of_bytes(raw_bytes(split->set.all_labels()), crc);
  }
  return crc;
}

}  // namespace

Splits read_splits(const Match& match, Contents contents, const ReadOptions& options,
                   bool is_users_own) {
  const bool is_of_arrays = contents.train.files.empty();
  if (is_of_arrays) {
    require_one_shape(contents, match.place);
    scale_to_bytes(contents);
  }
  if (contents.test.set.count == 0) std::swap(contents.test, contents.validation);
  const bool tests_on_all = contents.test.set.count == 0 && options.testing &&
                            (contents.is_test_set || options.scores_all);
  if (!tests_on_all) remark_on_labels(contents);
  if (!tests_on_all && options.testing && options.scores_all)
    contents.remark("warning: --score-all has no effect, since the data has a test set");
  const bool holds_out = !tests_on_all && contents.test.set.count == 0;
  if (holds_out) hold_out_test_set(contents, match.place, options);

  Splits data{.is_users_own = is_users_own,
              .listing = checksum_of_listing(contents),
              .format = match.format,
              .holds_out_test_set = holds_out};
  const Partition parts = set_validation_aside(contents, data, options);
  data.validation_samples = parts.held_out;
  if (!options.testing && (is_users_own || holds_out || !is_of_arrays))
    data.training_digests = digests_of_training_set(contents, parts.train);
  const SampleList& tested = tests_on_all ? contents.train : contents.test;
  data.trained_test_sample =
      find_trained(contents, tested, file_order(tested.set.count), options.trained_on);
  warn_of_trained_samples(contents, data, options.trained_on);

  for (const File& file : options.testing ? std::span<const File>() : tested.files)
    data.test_files.push_back(file.path());

  data.full_scale = prepare_images(contents, options);

  const bool has_validation = contents.validation.set.count > 0;
  data.train = contents.train.set;
  data.test = tested.set;
  if (has_validation) data.validation = contents.validation.set;
  data.class_names = std::move(contents.class_names);
  data.remarks = std::move(contents.remarks);
  data.was_read_otherwise = contents.was_read_otherwise || has_validation;
  return data;
}

}  // namespace ddp
