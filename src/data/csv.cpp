#include "data/csv.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <set>

#include "data/csv_rows.h"
#include "util/log.h"
#include "util/text.h"

namespace ddp {
namespace {

int side_of(size_t pixels) {
  const auto side = static_cast<size_t>(std::sqrt(static_cast<double>(pixels)));
  return side * side == pixels ? static_cast<int>(side) : 0;
}

std::string shown(std::string_view cell) { return valid_utf8(std::string(cell.substr(0, 40))); }

bool is_label_name(const std::string& name) {
  return std::set<std::string>{"label", "labels", "class", "target", "y", "digit", "category"}
      .contains(name);
}

// As pandas, R and Kaggle name the column that numbers the rows.
bool is_index_name(const std::string& name) {
  return std::set<std::string>{"", "id", "index", "imageid", "image_id", "unnamed: 0"}.contains(
      name);
}

size_t count_filled(const Cells& row) { return row.size() - std::ranges::count(row, ""); }
size_t count_numbers(const Cells& row) {
  return std::ranges::count_if(row,
                               [](std::string_view cell) { return number_in(cell).has_value(); });
}

// Mostly words; or numbers that count up, as pandas names columns that have no names.
bool is_header(const Cells& row) {
  size_t counting = 0;
  for (size_t i = 1; i < row.size(); ++i) {
    if (number_in(row[i]) == number_in(row[i - 1]).value_or(NAN) + 1) ++counting;
  }
  const size_t words = count_filled(row) - count_numbers(row);
  return 2 * words > count_filled(row) || (counting > 8 && counting + 3 >= row.size());
}

// How often each value stands in a column.
struct Tally {
  std::map<std::string_view, size_t> counts;
  size_t rows = 0;

  size_t words() const {
    size_t sum = 0;
    for (const auto& [cell, count] : counts) sum += number_in(cell) ? 0 : count;
    return sum;
  }

  // Classes are names, or a few small numbers with few gaps.
  bool may_be_labels() const {
    const auto is_class = [this](const auto& entry) {
      const double value = number_in(entry.first).value_or(0);
      if (!std::isfinite(value)) return true;  // a slip, to be named with its line
      return value == std::floor(value) && value < std::min<double>(2 * counts.size() + 10, 100);
    };
    return 2 * words() > rows || (counts.size() > 1 && std::ranges::all_of(counts, is_class));
  }

  double commonest_share() const {
    size_t most = 0;
    for (const auto& [cell, count] : counts) most = std::max(most, count);
    return static_cast<double>(most) / static_cast<double>(rows);
  }
};

class Table {
 public:
  explicit Table(const fs::path& path) : body_(path) {
    std::vector<Cells> early;
    CsvRows ahead = body_;
    size_t widest = 0;
    for (Cells row; early.size() < 32 && ahead.next(row); early.push_back(row)) {
      widest = std::max(widest, count_filled(row));
    }
    const auto is_title = [&](const Cells& row) {
      return 2 * count_filled(row) < widest &&
             (count_filled(row) == 1 || count_numbers(row) < count_filled(row));
    };
    Cells skipped;
    for (; !early.empty() && is_title(early[0]); early.erase(early.begin())) body_.next(skipped);
    if (!early.empty() && is_header(early[0])) {
      body_.next(skipped);
      for (const std::string_view name : skipped) {  // NumPy puts # before a header
        names_.push_back(
            lower_case(name.substr(std::min(name.size(), name.find_first_not_of("# ")))));
      }
      early.erase(early.begin());
    }
    if (early.empty()) throw no_images();

    std::ranges::sort(early, {}, &Cells::size);
    width_ = early[early.size() / 2].size();
    if (!names_.empty() && names_.size() != width_) {
      throw body_.bad_row(
          fmt::format("{} names for rows of {} cells. Name each column", names_.size(), width_));
    }
    for (size_t c = 0; c < width_; ++c) {
      const auto is_empty = [c](const Cells& row) { return c >= row.size() || row[c].empty(); };
      const bool is_margin = columns_.empty() && std::ranges::all_of(early, is_empty);
      if (names_.empty() ? !is_margin : !is_index_name(names_[c])) columns_.push_back(c);
    }
    if (columns_.size() < 2) throw no_images();
    order_numbered_columns();
  }

  size_t column_count() const { return columns_.size(); }
  std::string name() const { return body_.path().string(); }

  // By --label-column or by the header, as an index among the columns that count.
  std::optional<size_t> named_label(const std::string& wanted) const {
    if (wanted == "first") return 0;
    if (wanted == "last") return columns_.size() - 1;
    std::optional<size_t> found;
    for (size_t i = 0; i < columns_.size() && !names_.empty(); ++i) {
      const std::string& name = names_[columns_[i]];
      if (wanted.empty() ? !is_label_name(name) : name != lower_case(wanted)) continue;
      if (found) {
        throw bad_input("{} has the columns '{}' and '{}'. Keep only one label beside the pixels.",
                        this->name(), shown(names_[columns_[*found]]), shown(name));
      }
      found = i;
    }
    return found;
  }

  Tally tally(size_t column) const {
    Tally tally;
    CsvRows rows = body_;
    for (Cells row; next(rows, row); ++tally.rows) {
      if (tally.counts.size() < kMostClasses) ++tally.counts[row[columns_[column]]];
    }
    return tally;
  }

  // Not if it counts the rows, nor if it is constant where the other end is not.
  bool may_have_labels(size_t column) const {
    const Tally own = tally(column);
    if (own.rows > 20 && own.counts.size() == own.rows) return false;
    return own.counts.size() > 1 || !tally(columns_.size() - 1 - column).may_be_labels();
  }

  // The first or the last column, where their values leave no doubt.
  size_t guess_label() const {
    const Tally first = tally(0);
    const Tally last = tally(columns_.size() - 1);
    // A corner pixel may have few values too, but then nearly always one.
    const auto beats = [](const Tally& a, const Tally& b) {
      return a.may_be_labels() &&
             (!b.may_be_labels() || (b.commonest_share() > 0.9 && a.commonest_share() < 0.6));
    };
    if (beats(first, last)) return 0;
    if (beats(last, first)) return columns_.size() - 1;
    throw bad_input(
        "cannot tell which column of {} has the labels. Give --label-column first or last, or a "
        "header that names it 'label'.",
        name());
  }

  // Empty without a header.
  std::string column_name(size_t i) const { return names_.empty() ? "" : names_[columns_[i]]; }

  std::vector<std::string> pixel_names(size_t label) const {
    std::vector<std::string> names;
    for (size_t i = 0; i < columns_.size() && !names_.empty(); ++i) {
      if (i != label) names.push_back(names_[columns_[i]]);
    }
    return names;
  }

  // Calls take_label(cell, rows) for each row. Returns the pixels.
  template <class TakeLabel>
  PixelBuffer read(size_t label, const TakeLabel& take_label) const {
    PixelBuffer pixels(body_.bytes_left() / 2 + 1);
    CsvRows rows = body_;
    for (Cells row; next(rows, row);) {
      take_label(row[columns_[label]], rows);
      try {
        for (size_t i = 0; i < columns_.size(); ++i) {
          if (i == label) continue;
          const std::optional<double> value = number_in(row[columns_[i]]);
          if (!value) {
            throw bad_input("'{}' in column {}. Put a number there, or remove the line",
                            shown(row[columns_[i]]), columns_[i] + 1);
          }
          pixels.add(*value);
        }
      } catch (const Error& error) {
        throw rows.bad_row(error.what());
      }
    }
    return pixels;
  }

 private:
  // Tools that sort columns by name leave pixel10 before pixel2.
  void order_numbered_columns() {
    if (names_.empty()) return;
    const auto stem = [this](size_t c) {
      return names_[c].substr(0, names_[c].find_last_not_of("0123456789") + 1);
    };
    const std::string common = stem(columns_[columns_.size() / 2]);
    const auto is_numbered = [&](size_t c) { return stem(c) == common && names_[c] != common; };
    std::vector<size_t> numbered;
    std::ranges::copy_if(columns_, std::back_inserter(numbered), is_numbered);
    if (numbered.size() + 1 < columns_.size()) return;
    std::ranges::stable_sort(numbered, {},
                             [&](size_t c) { return number_in(names_[c].substr(common.size())); });
    for (auto next = numbered.begin(); size_t & column : columns_) {
      if (is_numbered(column)) column = *next++;
    }
  }

  Error no_images() const {
    return bad_input(
        "{} has no rows of a label and pixels. Separate them by commas, semicolons or tabs.",
        name());
  }

  bool next(CsvRows& rows, Cells& row) const {
    if (!rows.next(row)) return false;
    if (row.size() == width_ &&
        (!names_.empty() || columns_[0] == 0 || row[columns_[0] - 1].empty()))
      return true;
    throw rows.bad_row(fmt::format("{} where the others have {}. Mend or remove it",
                                   count_of(count_filled(row), "cell"),
                                   names_.empty() ? columns_.size() : width_));
  }

  CsvRows body_;                    // before the first image
  std::vector<std::string> names_;  // in lower case; empty without a header
  size_t width_ = 0;
  std::vector<size_t> columns_;  // of the label and the pixels
};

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
