#include "cli/node_data.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "dist/host.h"
#include "dist/shared_memory.h"

namespace ddp {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Dataset, count, height, width, classes, channels)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Splits, train, test, class_names)

namespace {

// The shared file is the sizes and names as JSON, and then the arrays. Calls
// visit(array, offset, bytes) for each, and returns the file's size.
template <class Visit>
size_t for_each_array(Splits& data, size_t json_bytes, const Visit& visit) {
  size_t end = json_bytes + 1;
  const auto place = [&](auto& array, size_t bytes) {
    const size_t offset = (end + 255) / 256 * 256;
    visit(array, offset, bytes);
    end = offset + bytes;
  };
  for (Dataset* part : {&data.train, &data.test}) {
    place(part->pixels, part->pixel_count());
    place(part->labels, part->count * sizeof(int32_t));
  }
  return end;
}

template <class T>
void point_into(const std::shared_ptr<void>& memory, size_t offset,
                std::shared_ptr<const T>& array) {
  array = {memory, reinterpret_cast<const T*>(static_cast<const char*>(memory.get()) + offset)};
}

void move_to_file(Splits& data, std::optional<MemoryFile>& file) {
  const std::string text = nlohmann::json(data).dump();
  file.emplace(for_each_array(data, text.size(), [](auto&&...) {}));
  const std::shared_ptr<void> memory = MemoryFile::map(file->offer());
  if (!memory) return;
  auto* bytes = static_cast<char*>(memory.get());
  text.copy(bytes, text.size());
  for_each_array(data, text.size(), [&](auto& array, size_t offset, size_t size) {
    std::memcpy(bytes + offset, array.get(), size);
    point_into(memory, offset, array);
  });
}

std::optional<Splits> from_file(const std::string& offer) {
  const std::shared_ptr<void> memory = MemoryFile::map(offer);
  const std::string text = memory ? static_cast<const char*>(memory.get()) : "";
  if (text.empty()) return std::nullopt;
  auto data = nlohmann::json::parse(text).get<Splits>();
  for_each_array(data, text.size(), [&](auto& array, size_t offset, size_t /*bytes*/) {
    point_into(memory, offset, array);
  });
  return data;
}

}  // namespace

Splits load_once_a_node(World& world, const std::string& source,
                        const std::function<Splits()>& load) {
  const std::string own = host_name() + " " + source;
  const std::vector<std::string> all = world.gather(own);
  const auto first = std::ranges::find(all, own) - all.begin();
  std::optional<Splits> data;
  std::optional<MemoryFile> file;
  world.together_patiently([&] {
    if (first != world.rank()) return;
    data = load();
    if (std::ranges::count(all, own) > 1) move_to_file(*data, file);
  });
  const std::vector<std::string> offers = world.gather(file ? file->offer() : "");
  world.together([&] {
    if (!data) data = from_file(offers[first]);
    if (!data) data = load();  // as from another container
  });
  return std::move(data).value();
}

}  // namespace ddp
