#include "data/read_splits.h"

#include <algorithm>
#include <set>

#include "data/cifar.h"
#include "data/csv.h"
#include "data/idx.h"
#include "data/picture_folders.h"
#include "data/sampler.h"
#include "util/error.h"

namespace ddp {
namespace {

// A slip in one label can make thousands of classes.
void remark_on_labels(Splits& data) {
  const std::set<int32_t> known(data.train.labels.get(),
                                data.train.labels.get() + data.train.count);
  const auto strangers =
      std::count_if(data.test.labels.get(), data.test.labels.get() + data.test.count,
                    [&](int32_t label) { return !known.contains(label); });
  if (data.train.classes > 2 * std::ssize(known) + 10) {
    data.remarks.push_back(
        fmt::format("warning: the labels go up to {}, but only {} of those classes have an image",
                    data.train.classes - 1, known.size()));
  }
  if (strangers > 0) {
    data.remarks.push_back(fmt::format(
        "warning: {} of the test images are of classes that no training image has", strangers));
  }
}

// A file of fractions may by chance hold only 0 and 1.
void scale_alike(Splits& data) {
  if (!data.train.from_fractions && !data.test.from_fractions) return;
  data.remarks.emplace_back("the pixels are fractions from 0 to 1, and were scaled to 0 to 255");
  for (Dataset* part : {&data.train, &data.test}) {
    const Dataset old = *part;
    if (old.from_fractions ||
        std::any_of(old.image(0), old.image(old.count), [](int p) { return p > 1; }))
      continue;
    std::transform(old.image(0), old.image(old.count), part->allocate_pixels(),
                   [](int p) { return p * 255; });
  }
}

// The same images whatever the seed, so that `eval` tests on them too.
void hold_out_test_set(Splits& data, const fs::path& place) {
  const int count = data.train.count;
  if (count < 2) throw bad_input("{} has one image and no test set. Add more.", place.string());
  const Partition parts = hold_out((count + 9) / 10, count, /*seed=*/UINT64_MAX);
  data.test = data.train.subset(parts.validation);
  data.train = data.train.subset(parts.train);
  data.remarks.push_back(fmt::format(
      "there is no test set with labels, so {} of the {} training images are held out as one",
      data.test.count, count));
}

Splits read_idx_files(const DataFiles& files) {
  const std::vector<fs::path>& paths = files.paths;
  const std::string subset = files.subsets.at(0);
  for (size_t i = 0; i < paths.size(); ++i) {
    if (!paths[i].empty()) continue;
    throw bad_input(
        "{}{} is missing (with or without .gz). Copy it there, or download the whole set into "
        "another --data_dir.",
        (files.place / (subset.empty() ? "" : subset + "-")).string(), kIdxNames[i]);
  }
  Splits data{read_idx(paths[0], paths[1]), read_idx(paths[2], paths[3])};
  const auto size = [](const Dataset& d) { return std::vector{d.channels, d.height, d.width}; };
  if (size(data.train) != size(data.test)) {
    throw bad_input("{} has images of {} and {} of {}. Take all four files from one data set.",
                    paths[0].string(), fmt::join(size(data.train), "x"), paths[2].string(),
                    fmt::join(size(data.test), "x"));
  }
  return data;
}

}  // namespace

Splits read_splits(const DataFiles& files, const ReadOptions& options) {
  const auto& [kind, place, paths, complete, subsets] = files;
  if (subsets.size() > 1) {
    throw bad_input("{} holds several data sets: {}. Pick one with --subset.", place.string(),
                    fmt::join(subsets, ", "));
  }
  Splits data = kind == DataFiles::idx     ? read_idx_files(files)
                : kind == DataFiles::cifar ? read_cifar(place)
                : kind == DataFiles::csv   ? read_csv(paths[0], paths[1], options)
                                           : read_picture_folders(paths[0], paths[1], options);
  if (!subsets.empty() && subsets[0].starts_with("emnist")) {
    data.remarks.emplace_back(
        "EMNIST's images are stored transposed, and are used so, as in torchvision. Transpose what "
        "you give `predict`");
  }
  scale_alike(data);
  if (data.test.count == 0 && options.testing && is_for_testing(paths[0])) data.test = data.train;
  if (data.test.count == 0) hold_out_test_set(data, place);
  remark_on_labels(data);
  for (const std::vector<int>& size = options.image_size;
       Dataset * part : {&data.train, &data.test}) {
    if (size.empty() || size == std::vector{part->height, part->width}) continue;
    if (part->height > 1 || part->width != size[0] * size[1])
      *part = resized(*part, size[0], size[1]);
    part->height = size[0];  // rows that were stored flat just take the shape
    part->width = size[1];
  }
  return data;
}

}  // namespace ddp
