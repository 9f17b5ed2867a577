#include "app/job/class_matching.h"

#include <set>

#include "app/data/class_order.h"
#include "app/model_files/lazy_tensors.h"
#include "app/tasks/parameters_of.h"
#include "app/util/strings.h"
#include "engine/core/error.h"

namespace ddp {
namespace {

// Classes beyond the named ones go by their numbers.
Texts with_numbers(Texts names, int classes) {
  while (std::ssize(names) < classes) names.push_back(std::to_string(names.size()));
  return names;
}

// The index in `known` of each wanted name, or -1. An equal name comes before one that is only
// spelled alike, and a name that stands for two classes on either side matches neither.
std::vector<int> indices_of(const Texts& wanted, const Texts& known) {
  std::vector<int> indices(wanted.size(), -1);
  for (const bool folds : {true, false}) {
    std::map<std::string, std::pair<Ints, Ints>> by_name;
    const auto holders = [&](const std::string& name) -> std::pair<Ints, Ints>& {
      return by_name[folds ? folded_name(name) : name];
    };
    for (int i = 0; i < std::ssize(wanted); ++i) holders(wanted[i]).first.push_back(i);
    for (int i = 0; i < std::ssize(known); ++i) holders(known[i]).second.push_back(i);
    for (const auto& [name, both] : by_name) {
      if (both.first.size() == 1 && both.second.size() == 1)
        indices[both.first[0]] = both.second[0];
    }
  }
  return indices;
}

// Where labels are numbers, only those that occur are classes.
std::set<int> classes_in(const Splits& data) {
  std::set<int> classes;
  for (int c = 0; c < std::ssize(data.class_names); ++c) classes.insert(c);
  for (const Dataset* part : {&data.train, &data.validation, &data.test})
    classes.insert(part->labels.get(), part->labels.get() + part->count);
  return classes;
}

// Whether the two sides call the same classes by other names: one has numbers and the other words,
// or a pretrained model has ImageNet's words and the data has ImageNet's folders, such as
// n01440764.
bool needs_order(const SavedModel& saved, const Splits& data, const std::vector<int>& rows) {
  const std::set<int> classes = classes_in(data);
  const auto known = std::ranges::count_if(classes, [&](int c) { return rows[c] >= 0; });
  const bool are_as_many = saved.description->classes == data.classes();
  if (known == std::ssize(classes)) return false;
  if (saved.description->class_names.empty() != data.class_names.empty())
    return known == 0 || are_as_many;
  return saved.is_pretrained && known == 0 && are_as_many;
}

std::string ambiguity_of_order(const Texts& names) {
  for (const char* order : {"torchvision", "timm"}) {
    const Texts theirs = in_class_order(names, order);
    const auto [own, other] = std::ranges::mismatch(names, theirs);
    if (own == names.end()) continue;
    return fmt::format("Here {:?} comes before {:?}, and in {} after it", *own, *other, order);
  }
  return "";
}

// Row r is row rows[r] of `saved`, or where that is -1, its own row of `fresh`.
LazyTensor with_rows(const LazyTensor& saved, const LazyTensor& fresh,
                     const std::vector<int>& rows) {
  const int64_t width = fresh.size() / fresh.shape[0];
  return tensor_of_blocks(fresh.shape, width, [=](int64_t row, int64_t first, auto values) {
    if (rows[row] < 0) return fresh.read(row * width + first, values);
    saved.read(rows[row] * width + first, values);
  });
}

}  // namespace

void ClassMatch::require_certain(const std::string& path) const {
  if (ambiguity.empty()) return;
  throw bad_input(
      "{} does not name these classes, and programs number them differently. {}. Give the "
      "--class-order that it was trained with: torchvision (ImageFolder's), timm or natural.",
      printable(path), ambiguity);
}

ClassMatch match_classes(const SavedModel& saved, const ModelDescription& model, const Splits& data,
                         int classes, const std::optional<std::string>& order) {
  const Texts wanted = with_numbers(data.class_names, std::max(classes, data.classes()));
  const auto head = saved.weights.find(head_prefix(model) + "weight");
  ClassMatch match{.rows = {}};
  if (head != saved.weights.end() && head->second.shape.size() == 2)
    match.model_classes = static_cast<int>(std::min<int64_t>(head->second.shape[0], kMostClasses));

  // Our own models of numbered labels have those numbers for names.
  if (saved.description && !(saved.is_pretrained && saved.description->class_names.empty())) {
    const Texts& names = saved.description->class_names;
    match.rows = indices_of(wanted, with_numbers(names, saved.description->classes));
    match.is_by_name = !needs_order(saved, data, match.rows);
    if (match.is_by_name) return match;
    match.remark = names.empty() || data.class_names.empty()
                       ? "only one side names its classes, so they are matched by their order"
                       : "the classes have other names in the model, so they are matched by their "
                         "order";
  }
  const Texts in_order = in_class_order(data.class_names, order.value_or("natural"));
  match.rows = indices_of(wanted, with_numbers(in_order, static_cast<int>(wanted.size())));
  if (!order) match.ambiguity = ambiguity_of_order(data.class_names);
  return match;
}

std::optional<std::string> given_class_order(const Settings& settings) {
  if (!settings.is_given(Flag::class_order)) return std::nullopt;
  return settings.description.class_order;
}

void renumber_classes(Splits& data, const ClassMatch& match, const ModelDescription& model) {
  const Texts names = with_numbers(data.class_names, data.classes());
  Texts unknown;
  for (const int c : classes_in(data)) {
    if (match.rows[c] < 0) unknown.push_back(names[c]);
  }
  // Where both have numbers, fit_to_data() names the highest.
  if (!unknown.empty() && data.class_names.empty() && model.class_names.empty()) return;
  if (!unknown.empty()) {
    throw bad_input(
        "the model's classes are {}, and the data has others: {}. Check --data_dir; for a new run "
        "on other classes, use --init.",
        some_of(with_numbers(model.class_names, model.classes)), some_of(unknown));
  }
  std::vector<int32_t> labels(data.test.labels.get(), data.test.labels.get() + data.test.count);
  for (int32_t& label : labels) label = match.rows[label];
  if (match.is_by_name) data.train.classes = data.validation.classes = data.test.classes = 0;
  data.test.set_labels(std::move(labels));
  data.class_names = model.class_names;
}

void take_rows_of_head(StateDict& weights, const ClassMatch& match, const std::string& head,
                       const StateDict& fresh) {
  for (const char* part : {"weight", "bias"}) {
    const LazyTensor& own = fresh.at(head + part);
    std::vector<int64_t> shape = own.shape;
    shape[0] = match.model_classes;
    const auto tensor = weights.find(head + part);
    if (tensor != weights.end() && tensor->second.shape == shape &&
        std::ranges::max(match.rows) < match.model_classes)
      tensor->second = with_rows(tensor->second, own, match.rows);
  }
}

}  // namespace ddp
