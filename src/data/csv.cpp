#include "data/csv.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <set>

#include "data/csv_table.h"

namespace ddp {
namespace {

using csv::shown;
using csv::Table;
using csv::Tally;

int side_of(size_t pixels) {
  const auto side = static_cast<size_t>(std::sqrt(static_cast<double>(pixels)));
  return side * side == pixels ? static_cast<int>(side) : 0;
}

// Labels are all numbers or all names. The training table decides which, and has every name.
class Classes {
 public:
  Classes(const Table& train, size_t label, std::vector<std::string>& names) {
    const Tally tally = train.tally(label);
    // A few words among numbers are slips, and not classes.
    if (5 * tally.words() < tally.rows) return;
    for (const auto& [cell, count] : tally.counts) {
      if (!cell.empty()) names.emplace_back(cell);
    }
    std::ranges::sort(names, in_natural_order);
    for (int number = 0; std::string & name : names) {
      numbers_[name] = number++;
      for (size_t at = 0; (at = name.find("\"\"", at)) != std::string::npos;) name.erase(at++, 1);
      name = valid_utf8(name);
    }
  }

  int32_t number_of(std::string_view cell, const CsvRows& rows) const {
    if (const auto found = numbers_.find(cell); found != numbers_.end()) return found->second;
    const double value = numbers_.empty() ? number_in(cell).value_or(-1) : -1;
    if (value >= 0 && value < kMostClasses && value == std::floor(value))
      return static_cast<int32_t>(value);
    throw rows.bad_row(fmt::format("the label '{}'. Use {}", shown(cell),
                                   numbers_.empty()
                                       ? "whole numbers from 0 up, or names for all classes"
                                       : "a name that the training table has"));
  }

 private:
  std::map<std::string, int32_t, std::less<>> numbers_;  // of the names
};

Dataset read_table(const Table& table, size_t label, const Classes& classes, Dataset shape) {
  std::vector<int32_t> labels;
  const auto take_label = [&](std::string_view cell, const CsvRows& rows) {
    if (labels.size() == INT_MAX) throw rows.bad_row("one image too many. Use fewer");
    labels.push_back(classes.number_of(cell, rows));
  };
  table.read(label, take_label).give_to(shape);
  shape.set_labels(std::move(labels));
  return shape;
}

size_t find_label(const Table& train, const ReadOptions& options,
                  std::vector<std::string>& remarks) {
  if (const auto named = train.named_label(options.label_column)) return *named;
  if (!options.label_column.empty()) {
    throw bad_input(
        "{} has no column named '{}'. Give --label-column a name from its header, first or last.",
        train.name(), options.label_column);
  }
  if (const int side = side_of(train.column_count()); side != 0) {
    throw bad_input(
        "{0} has no labels: its {1} columns are just the pixels of {2}x{2}. Add a column of "
        "labels, or name the one that is with --label-column.",
        train.name(), train.column_count(), side);
  }
  const size_t label = train.guess_label();
  remarks.push_back(fmt::format(
      "by its values, the {} column of {} has the labels; --label-column overrides that",
      label == 0 ? "first" : "last", train.name()));
  return label;
}

// As --image-size has it, or a header that ends in the likes of 28x28; else square.
Dataset find_shape(const Table& train, size_t label, const ReadOptions& options,
                   std::vector<std::string>& remarks) {
  const auto pixels = static_cast<int64_t>(train.column_count()) - 1;
  if (pixels > kMostFeatures) {
    throw bad_input("{} has images of more than {} pixels. Scale them down.", train.name(),
                    kMostFeatures);
  }
  std::vector<std::vector<int>> sizes{options.image_size, {0, 0}, std::vector(2, side_of(pixels))};
  if (const auto names = train.pixel_names(label); !names.empty()) {
    std::sscanf(names.back().c_str(), "%5dx%5d", sizes[1].data(), &sizes[1][1]);
  }
  for (const std::vector<int>& size : sizes) {
    if (size.empty() || size[0] < 1 || int64_t{size[0]} * size[1] != pixels) continue;
    return {.pixels = {}, .labels = {}, .height = size[0], .width = size[1]};
  }
  if (!options.image_size.empty() ||
      (pixels > 9 && (side_of(pixels - 1) != 0 || side_of(pixels + 1) != 0))) {
    throw bad_input(
        "{} has {} pixels a row, which is no {}. Look for a column too many or too few, or give "
        "their "
        "--image-size HEIGHTxWIDTH.",
        train.name(), pixels,
        options.image_size.empty() ? "square" : "square and not --image-size");
  }
  remarks.push_back(
      fmt::format("{} pixels are no square, so an image is one row; --image-size HEIGHTxWIDTH "
                  "gives its shape",
                  pixels));
  return {.pixels = {}, .labels = {}, .height = 1, .width = static_cast<int>(pixels)};
}

// Empty if the table has no labels.
std::optional<size_t> find_test_label(const Table& test, const Table& train, size_t trains_label,
                                      const ReadOptions& options) {
  const bool by_place = options.label_column == "first" || options.label_column == "last";
  const std::optional<size_t> named = test.named_label(by_place ? "" : options.label_column);
  if (!named && test.column_count() + 1 == train.column_count()) return std::nullopt;
  if (test.column_count() != train.column_count()) {
    throw bad_input("{} has {} columns and {} has {}. Take both from one data set.", test.name(),
                    test.column_count(), train.name(), train.column_count());
  }
  const std::string trains_name = train.column_name(trains_label);
  const auto alike = trains_name.empty() ? std::nullopt : test.named_label(trains_name);
  const size_t label = named.value_or(alike.value_or(trains_label));
  if (!named && !alike && !by_place) {
    // The labels' place has something else, such as the rows' numbers.
    if (!trains_name.empty() && test.pixel_names(label) == train.pixel_names(label))
      return std::nullopt;
    if (!test.may_have_labels(label)) {
      throw bad_input(
          "column {} of {} does not look like the labels of {}. Lay both out alike; if they are, "
          "give --label-column first or last.",
          label + 1, test.name(), train.name());
    }
  }
  const auto own = test.pixel_names(label);
  const auto trains = train.pixel_names(trains_label);
  if (own != trains &&
      std::multiset(own.begin(), own.end()) == std::multiset(trains.begin(), trains.end())) {
    throw bad_input("{} has its pixels in another order than {}. Order them alike.", test.name(),
                    train.name());
  }
  return label;
}

}  // namespace

Splits read_csv(const fs::path& train_path, const fs::path& test_path, const ReadOptions& options) {
  Splits data;
  const Table train(train_path);
  const size_t label = find_label(train, options, data.remarks);
  const Dataset shape = find_shape(train, label, options, data.remarks);
  const Classes classes(train, label, data.class_names);
  data.train = read_table(train, label, classes, shape);
  if (test_path.empty()) return data;

  const Table test(test_path);
  if (const auto test_label = find_test_label(test, train, label, options)) {
    data.test = read_table(test, *test_label, classes, shape);
  } else {
    data.remarks.push_back(
        test.name() + " has pixels but no labels, as in a Kaggle competition, and is not used");
  }
  return data;
}

}  // namespace ddp
