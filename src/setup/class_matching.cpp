#include "setup/class_matching.h"

#include <set>

#include "tasks/parameters_of.h"
#include "util/error.h"

namespace ddp {
namespace {

std::map<std::string, int32_t> numbers_by_name(const ModelDescription& description) {
  std::map<std::string, int32_t> numbers;
  for (int c = 0; c < description.classes; ++c) numbers[description.name_of(c)] = c;
  return numbers;
}

// Where the labels are numbers, those are the names.
std::string name_of(int label, const Splits& data) {
  return data.class_names.empty() ? std::to_string(label) : data.class_names[label];
}

bool knows_all(const ModelDescription& description, const Splits& data) {
  const auto numbers = numbers_by_name(description);
  for (const Dataset* part : {&data.train, &data.test}) {
    for (const int label : std::set(part->labels.get(), part->labels.get() + part->count)) {
      if (!numbers.contains(name_of(label, data))) return false;
    }
  }
  return std::ranges::all_of(data.class_names, [&](auto& name) { return numbers.contains(name); });
}

// Row r is row rows[r] of `saved`, or where that is -1, its own row of `fresh`.
LazyTensor with_rows(const LazyTensor& saved, const LazyTensor& fresh,
                     const std::vector<int>& rows) {
  const int64_t width = fresh.size() / fresh.shape[0];
  const auto read = [=](int64_t first, std::span<float> values) {
    while (!values.empty()) {
      const int row = rows[first / width];
      const std::span part = values.first(std::min<size_t>(values.size(), width - first % width));
      row < 0 ? fresh.read(first, part) : saved.read(row * width + first % width, part);
      first += std::ssize(part);
      values = values.subspan(part.size());
    }
  };
  return {fresh.shape, read};
}

}  // namespace

void renumber_classes(Splits& data, const ModelDescription& description) {
  if (!knows_all(description, data)) return;
  const auto numbers = numbers_by_name(description);
  std::vector<int32_t> labels(data.test.labels.get(), data.test.labels.get() + data.test.count);
  for (int32_t& label : labels) label = numbers.at(name_of(label, data));
  data.test.set_labels(std::move(labels));
  data.class_names = description.class_names;
}

bool are_named_otherwise(const SavedModel& saved, const Splits& data) {
  if (!saved.is_pretrained || !saved.description || data.class_names.empty() ||
      saved.description->class_names.size() != data.class_names.size()) {
    return false;
  }
  const auto numbers = numbers_by_name(*saved.description);
  return std::ranges::none_of(data.class_names, [&](auto& name) { return numbers.contains(name); });
}

bool matches_by_name(const SavedModel& saved, const Splits& data) {
  if (are_named_otherwise(saved, data)) return false;
  if (!saved.description || (saved.is_pretrained && saved.description->class_names.empty()))
    return false;
  const ModelDescription& own = *saved.description;
  const int classes = data.classes();
  if (own.class_names.empty() && data.class_names.empty()) return classes > own.classes;
  // Numbers and as many names that have nothing in common can only be meant in their order.
  return own.class_names.empty() == data.class_names.empty() || classes != own.classes ||
         knows_all(own, data);
}

std::string match_head(SavedModel& saved, const ModelDescription& wanted, const StateDict& fresh) {
  const ModelDescription& own = saved.description.value();
  const auto numbers = numbers_by_name(own);
  std::vector<int> rows;
  for (int c = 0; c < wanted.classes; ++c) {
    const auto found = numbers.find(wanted.name_of(c));
    rows.push_back(found != numbers.end() ? found->second : -1);
  }
  for (const char* part : {"weight", "bias"}) {
    const std::string name = head_prefix(wanted) + part;
    std::vector<int64_t> shape = fresh.at(name).shape;
    shape[0] = own.classes;
    const auto tensor = saved.weights.find(name);
    if (tensor == saved.weights.end() || tensor->second.shape != shape)
      return "";  // loading says why
    tensor->second = with_rows(tensor->second, fresh.at(name), rows);
  }
  const auto added = std::ranges::count(rows, -1);
  const auto kept = wanted.classes - added;
  if (added == 0 && kept == own.classes) return "";
  return fmt::format("--init: classes are matched by name, with {} kept, {} new and {} left out",
                     kept, added, own.classes - kept);
}

std::string renew_head(StateDict& weights, const ModelDescription& wanted, const StateDict& fresh) {
  const std::string head = head_prefix(wanted);
  const auto saved = weights.find(head + "weight");
  // A Sequential that lacks its last index is of another depth. Loading says what does not fit.
  const bool is_missing =
      saved == weights.end() && weights.contains(parameters_of(wanted).front().name);
  const std::vector<int64_t> shape =
      saved != weights.end() ? saved->second.shape : std::vector<int64_t>();
  const bool is_of_others = shape.size() == 2 && shape[0] != wanted.classes &&
                            shape[1] == fresh.at(head + "weight").shape[1];
  if (!is_of_others && !(is_missing && !head.starts_with("net."))) return "";
  take_under(head, weights);
  for (const char* part : {"weight", "bias"}) weights[head + part] = fresh.at(head + part);
  return fmt::format(
      "--init: the head, {}*, is {}, so a new one is drawn for these {}", head,
      is_missing ? "missing or no single layer" : fmt::format("for {} classes", shape[0]),
      wanted.classes);
}

std::string warning_of_class_order(const Splits& data, const std::string& path) {
  const auto pair = std::ranges::adjacent_find(data.class_names, std::greater());
  if (pair == data.class_names.end()) return "";
  return fmt::format(
      "warning: {} does not name its classes. Here {} comes before {}, and in PyTorch's "
      "ImageFolder after it. If the file was trained with that, add --class-order torchvision",
      path, pair[0], pair[1]);
}

}  // namespace ddp
