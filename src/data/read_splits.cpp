#include "data/read_splits.h"

#include <algorithm>
#include <map>

#include "data/bad_files.h"
#include "data/decode.h"
#include "data/sampler.h"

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
    const std::vector<std::string>& names = contents.class_names;
    rare.push_back(
        fmt::format("'{}' ({})", names.empty() ? std::to_string(label) : names[label], size));
  }
  if (rare.empty()) return;
  if (const size_t count = rare.size(); count > BadFiles::kMostNamed) {
    rare.resize(BadFiles::kMostNamed);
    rare.push_back(fmt::format("and {} more", count - rare.size()));
  }
  contents.remarks.push_back(fmt::format(
      "warning: these classes have very few training images, where others have about {}: {}. Look "
      "for a slip in their labels",
      usual, fmt::join(rare, ", ")));
}

void remark_on_labels(Contents& contents) {
  const Dataset& train = contents.train.set;
  ClassSizes sizes;
  for (int i = 0; i < train.count; ++i) ++sizes[train.labels.get()[i]];
  if (train.classes > 2 * std::ssize(sizes) + 10) {
    contents.remarks.push_back(
        fmt::format("warning: the labels go up to {}, but only {} of those classes have an image",
                    train.classes - 1, sizes.size()));
  }
  for (const auto& [name, set] :
       {std::pair("validation", contents.validation.set), std::pair("test", contents.test.set)}) {
    const auto strangers = std::count_if(set.labels.get(), set.labels.get() + set.count,
                                         [&](int32_t label) { return !sizes.contains(label); });
    if (strangers == 0) continue;
    contents.remarks.push_back(fmt::format(
        "warning: {} of the {} images are of classes that no training image has", strangers, name));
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
  contents.remarks.push_back(fmt::format("the pixels are {}, and were scaled to 0 to 255",
                                         has_fractions ? "fractions from 0 to 1" : "all 0 or 1"));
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

SampleList part_of(const SampleList& whole, const std::vector<int32_t>& members) {
  SampleList part{whole.set.subset(members)};
  for (size_t i = 0; !whole.files.empty() && i < members.size(); ++i)
    part.files.push_back(whole.files[members[i]]);
  return part;
}

// The same images whatever the seed, so that `eval` tests on them too.
void hold_out_test_set(Contents& contents, const File& place) {
  const int count = contents.train.set.count;
  if (count < 2) throw bad_input("{} has one image and no test set. Add more.", place.shown());
  const Partition parts = hold_out((count + 9) / 10, count, /*seed=*/UINT64_MAX);
  contents.test = part_of(contents.train, parts.validation);
  contents.train = part_of(contents.train, parts.train);
  contents.remarks.push_back(fmt::format(
      "there is no test set with labels, so {} of the {} training images are held out as one",
      contents.test.set.count, count));
}

// To --image-size and the model's channels.
void convert_arrays(Contents& contents, const ReadOptions& options) {
  const Dataset from = contents.train.set;
  const auto is_usual = [](int channels) { return channels == 1 || channels == 3; };
  const int channels =
      is_usual(options.channels) && is_usual(from.channels) ? options.channels : from.channels;
  const std::vector<int> size =
      options.image_size.empty() ? std::vector{from.height, from.width} : options.image_size;
  if (channels < from.channels)
    contents.remarks.emplace_back("images in colour were made grey, as the model takes them");
  for (SampleList* split : contents.splits()) {
    Dataset& set = split->set;
    if (set.count == 0) continue;
    if (set.height == 1 && set.width == size[0] * size[1])  // stored flat
      std::tie(set.height, set.width) = std::tie(size[0], size[1]);
    if (channels != set.channels || size != std::vector{set.height, set.width})
      set = converted(set, channels, size[0], size[1]);
  }
}

}  // namespace

Splits read_splits(const Match& match, const ReadOptions& options) {
  Contents contents = match.samples();
  const bool is_of_arrays = contents.train.files.empty();
  if (is_of_arrays) {
    require_one_shape(contents, match.place);
    scale_to_bytes(contents);
  }
  if (contents.test.set.count == 0) std::swap(contents.test, contents.validation);
  const bool tests_on_all = contents.test.set.count == 0 && options.testing && contents.is_test_set;
  if (!tests_on_all) remark_on_labels(contents);
  if (!tests_on_all && contents.test.set.count == 0) hold_out_test_set(contents, match.place);
  const int full_scale = is_of_arrays ? 0 : decode_files(contents, options);
  if (is_of_arrays) convert_arrays(contents, options);

  const bool has_validation = contents.validation.set.count > 0;
  return {.train = contents.train.set,
          .test = (tests_on_all ? contents.train : contents.test).set,
          .class_names = std::move(contents.class_names),
          .remarks = std::move(contents.remarks),
          .validation = has_validation ? contents.validation.set : Dataset(),
          .full_scale = full_scale,
          .was_read_otherwise = contents.was_read_otherwise || has_validation};
}

}  // namespace ddp
