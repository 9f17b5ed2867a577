#include "app/job/inputs.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "engine/dist/shared_memory.h"
#include "engine/launch/host.h"

namespace ddp {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(FileList, names_size)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Preprocessing, channels, height, width, crop_pct, is_bicubic,
                                   full_scale, any_size)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Dataset, count, height, width, classes, channels, is_streamed,
                                   preprocessing, files)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Splits, train, test, class_names, remarks, validation,
                                   full_scale, is_users_own, was_read_otherwise, listing, format,
                                   holds_out_test_set, training_digests, trained_test_sample,
                                   validation_samples)

namespace {

// The shared file is the sizes and names as JSON, and then the arrays. Calls
// visit(array, offset, bytes) for each, and returns the file's size. A test set alone stands for
// the training set too, and is stored once.
template <class Visit>
size_t for_each_array(Splits& data, size_t json_bytes, bool is_one_set, const Visit& visit) {
  size_t end = json_bytes + 1;
  const auto place = [&](auto& array, size_t bytes) {
    const size_t offset = (end + 255) / 256 * 256;
    visit(array, offset, bytes);
    end = offset + bytes;
  };
  for (Dataset* part : {&data.train, &data.validation, &data.test}) {
    if (part == &data.test && is_one_set) {
      data.test = data.train;
      break;
    }
    place(part->pixels, part->pixel_count());
    place(part->labels, part->count * sizeof(int32_t));
    if (part->files.names_size == 0) continue;
    place(part->files.entries, part->count * sizeof(FileList::Entry));
    place(part->files.names, part->files.names_size);
  }
  return end;
}

template <class T>
void point_into(const std::shared_ptr<void>& memory, size_t offset,
                std::shared_ptr<const T>& array) {
  array = {memory, reinterpret_cast<const T*>(static_cast<const char*>(memory.get()) + offset)};
}

// Gives back each piece's pages once it is copied, so that the data is never there twice.
void move_bytes(const void* from, char* to, size_t size) {
  constexpr uintptr_t kPiece = 2 << 20;  // a huge page
  for (const char* next = static_cast<const char*>(from); size > 0;) {
    const size_t piece = std::min(size, kPiece - reinterpret_cast<uintptr_t>(next) % kPiece);
    std::memcpy(to, next, piece);
    if (piece == kPiece) madvise(const_cast<char*>(next), piece, MADV_DONTNEED);
    next += piece;
    to += piece;
    size -= piece;
  }
}

void move_to_file(Splits& data, std::optional<MemoryFile>& file) {
  const bool is_one_set = data.test.labels == data.train.labels;
  const std::string text = nlohmann::json{{"splits", data}, {"is_one_set", is_one_set}}.dump();
  file.emplace(for_each_array(data, text.size(), is_one_set, [](auto&&...) {}));
  const std::shared_ptr<void> memory = MemoryFile::map(file->offer());
  if (!memory) return;
  auto* bytes = static_cast<char*>(memory.get());
  text.copy(bytes, text.size());
  for_each_array(data, text.size(), is_one_set, [&](auto& array, size_t offset, size_t size) {
    move_bytes(array.get(), bytes + offset, size);
    point_into(memory, offset, array);
  });
}

std::optional<Splits> from_file(const std::string& offer) {
  const std::shared_ptr<void> memory = MemoryFile::map(offer);
  const std::string text = memory ? static_cast<const char*>(memory.get()) : "";
  if (text.empty()) return std::nullopt;
  const auto json = nlohmann::json::parse(text);
  auto data = json["splits"].get<Splits>();
  for_each_array(
      data, text.size(), json["is_one_set"],
      [&](auto& array, size_t offset, size_t /*bytes*/) { point_into(memory, offset, array); });
  return data;
}

}  // namespace

std::vector<int> ranks_sharing(World& world, const std::string& source) {
  const std::string own = host_name() + " " + source;
  const std::vector<std::string> all = world.gather(own);
  std::vector<int> ranks;
  for (int rank = 0; rank < world.size(); ++rank) {
    if (all[rank] == own) ranks.push_back(rank);
  }
  return ranks;
}

Splits load_once_a_node(World& world, const std::string& source,
                        const std::function<Splits()>& load) {
  const std::vector<int> sharing = ranks_sharing(world, source);
  const int first = sharing[0];
  std::optional<Splits> data;
  std::optional<MemoryFile> file;
  world.together_patiently([&] {
    if (first != world.rank()) return;
    data = load();
    if (sharing.size() > 1) move_to_file(*data, file);
  });
  const std::vector<std::string> offers = world.gather(file ? file->offer() : "");
  world.together([&] {
    if (!data) data = from_file(offers[first]);
    if (!data) data = load();  // as from another container
  });
  return std::move(data).value();
}

}  // namespace ddp
