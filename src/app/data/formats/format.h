// A format tells whether a place holds a data set of its kind, and what the samples are. A new one
// is a file in this folder, a function here and a row in recognise().
#pragma once

#include <array>
#include <functional>
#include <optional>

#include "app/data/dataset.h"
#include "app/data/file.h"

namespace ddp {

// One split's samples. Sample i has the label set.labels[i]. Its image is set.image(i) where the
// format keeps all in one array, and else files[i], which has not been read yet.
struct SampleList {
  Dataset set{};
  std::vector<File> files{};
};

// What a format finds in a place.
struct Contents {
  SampleList train{};
  SampleList validation{};
  SampleList test{};
  std::vector<std::string> class_names{};  // empty where the labels are numbers
  std::vector<std::string> remarks{};
  bool is_test_set = false;         // `train` has a test set's name
  bool was_read_otherwise = false;  // see Splits

  // The files and folders that were read, or that a remark names. All else is named as unused.
  std::vector<File> sources{};

  std::array<SampleList*, 3> splits() { return {&train, &validation, &test}; }

  std::string class_name(int32_t label) const {
    return class_names.empty() ? std::to_string(label) : class_names[label];
  }

  template <class... Args>
  void remark(fmt::format_string<Args...> format, Args&&... args) {
    remarks.push_back(fmt::format(format, std::forward<Args>(args)...));
  }
};

// A data set that has been recognised, and is yet to be read.
struct Match {
  Format format;
  File place;
  std::function<Contents()> samples;
  bool is_complete = true;  // if not, samples() says what is missing
};

// These go by names, and read little. `place` is a folder, an opened archive or a table.
std::optional<Match> recognise_idx(const File& place, const ReadOptions& options);
std::optional<Match> recognise_cifar(const File& place, const ReadOptions& options);
std::optional<Match> recognise_csv(const File& place, const ReadOptions& options);
std::optional<Match> recognise_npz(const File& place, const ReadOptions& options);
std::optional<Match> recognise_webdataset(const File& place, const ReadOptions& options);
std::optional<Match> recognise_image_folder(const File& place, const ReadOptions& options);

// Classes whose images all lie deeper down. Any folder of data sets looks so, and it takes long to
// tell, so this is only for a place that is known to hold the user's data.
std::optional<Match> recognise_nested_classes(const File& place, const ReadOptions& options);

std::vector<Match> recognise(const File& place, const ReadOptions& options);

// A pair of IDX files, of any element type. Their first bytes tell whether they are gzipped.
Dataset read_idx(const File& images, const File& labels);

// These go by the name alone.
bool is_table(std::string_view name);
bool is_image(std::string_view name);
bool is_for_testing(const File& file);

}  // namespace ddp
