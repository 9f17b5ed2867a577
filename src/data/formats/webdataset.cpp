// WebDataset's shards: tars in which KEY.jpg is an image and KEY.cls the number of its class. A
// word in a shard's name, or else in its folder's, gives its split.
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "data/bad_files.h"
#include "data/formats/named_files.h"
#include "util/log.h"
#include "util/text.h"

namespace ddp {
namespace {

bool is_class_file(std::string_view name) { return lower_case(name).ends_with(".cls"); }

// By its first members alone: any folder may hold a large archive that is not the data.
bool is_shard(const File& file) try {
  return std::ranges::any_of(ArchiveCursor(file.path(), {}).first_names(16), is_class_file);
} catch (const Error&) {
  return false;
}

std::vector<File> shards_in(const File& folder) {
  std::vector<File> tars = folder.entries();
  std::erase_if(tars, [](const File& file) {
    return file.is_member() || !file.is_archive() ||
           lower_case(file.name()).find(".t", file.stem().size()) == std::string::npos;
  });
  const auto looked_at = tars.begin() + std::min<ptrdiff_t>(std::ssize(tars), 3);
  return std::any_of(tars.begin(), looked_at, is_shard) ? tars : std::vector<File>();
}

// NOLINTNEXTLINE(misc-no-recursion): an archive's depth is limited
void collect_members(const File& folder, std::vector<File>& members) {
  for (File& entry : folder.entries()) {
    entry.is_folder() ? collect_members(entry, members) : members.push_back(std::move(entry));
  }
}

// The path up to the first dot of the name.
std::string_view key_of(const File& member) {
  const std::string_view path = member.path();
  return path.substr(0, path.find('.', path.rfind('/')));
}

int32_t label_in(std::string_view text, const File& file) {
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  text.remove_prefix(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
  text = text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
  int32_t label = -1;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), label).ptr;
  if (end == text.data() + text.size() && label >= 0 && label < kMostClasses) return label;
  throw bad_input("{} holds '{}'. Write its class there, as a number from 0 to {}.", file.shown(),
                  printable(text.substr(0, 20)), kMostClasses - 1);
}

SampleList samples_in(const std::vector<File>& shards) {
  SampleList samples;
  std::vector<int32_t> labels;
  BadFiles bad;
  size_t seen = 0;
  for (const File& shard : shards) {
    std::vector<File> members;
    const File opened = shard.opened();
    collect_members(opened, members);
    if (shard.is_file()) opened.free_index();
    std::ranges::sort(members, {}, &File::reading_order);
    FileReader reader;
    std::map<std::string_view, std::vector<int32_t>> labels_by_key;
    std::map<std::string_view, int> images_by_key;
    for (const File& member : members) {
      if (is_image(member.name())) ++images_by_key[key_of(member)];
    }
    for (const File& member : members) {
      if (!is_class_file(member.name())) continue;
      std::vector<int32_t>& own = labels_by_key[key_of(member)];
      own.push_back(0);
      bad.attempt(seen++, [&] {
        own.back() = label_in(reader.read(member).view, member);
        if (!images_by_key.contains(key_of(member)))
          throw bad_input("{} has no image. Add one, or remove it.", member.shown());
      });
    }
    for (const File& member : members) {
      if (!is_image(member.name())) continue;
      bad.attempt(seen++, [&] {
        const std::vector<int32_t>& own = labels_by_key[key_of(member)];
        if (own.size() != 1 || images_by_key[key_of(member)] != 1) {
          throw bad_input(
              "{} is of a sample with {} and {}. Give each one of both; a sample's name ends at "
              "the first dot.",
              member.shown(), count_of(images_by_key[key_of(member)], "image"),
              count_of(std::ssize(own), ".cls file"));
        }
        samples.files.push_back(member);
        labels.push_back(own[0]);
      });
    }
  }
  bad.throw_if_any();
  samples.set.set_labels(std::move(labels));
  return samples;
}

// A tar has no count, so only timm's _info.json can tell that a shard is missing or cut short.
void compare_with_info(const File& place, Contents& contents) {
  const File file(fs::path(place.path()) / "_info.json");
  if (!file.is_file()) return;
  const auto info =
      nlohmann::json::parse(read_whole(file.path()), nullptr, /*allow_exceptions=*/false);
  if (!info.contains("splits")) return;
  for (const auto& entry : info["splits"].items()) {
    const std::optional<Split> split = split_in(entry.key());
    if (!split || !entry.value().contains("num_samples")) continue;
    const int count = contents.splits().at(static_cast<int>(*split))->set.count;
    if (count == 0 || entry.value()["num_samples"] == count) continue;
    contents.remarks.push_back(
        fmt::format("warning: {} counts {} samples in {}, and the shards hold {}. Look for one "
                    "that is missing or cut short",
                    file.path(), entry.value()["num_samples"].dump(), entry.key(), count));
  }
}

}  // namespace

std::optional<Match> recognise_webdataset(const File& place, const ReadOptions& options) {
  std::map<Split, std::vector<File>> shards;
  if (const File whole(place.path()); place.is_member() && whole.is_file() && is_shard(whole)) {
    shards[Split::train] = {place};
  } else if (!place.is_member()) {
    for (const File& shard : shards_in(place))
      shards[split_in(shard.stem()).value_or(Split::train)].push_back(shard);
    for (const File& folder : place.entries()) {
      const std::optional<Split> split = split_in(folder.name());
      if (!split || !folder.is_folder() || shards.contains(*split) ||
          access(folder.path().c_str(), R_OK) != 0)
        continue;
      if (std::vector<File> own = shards_in(folder); !own.empty()) shards[*split] = std::move(own);
    }
  }
  if (shards.empty()) return std::nullopt;
  const bool is_test_set = !shards.contains(Split::train);
  const auto samples = [=]() mutable {
    if (is_test_set && !options.testing) {
      throw bad_input("{} has shards to test on, and none with 'train' in its name. Add those.",
                      place.shown());
    }
    if (is_test_set) shards = {{Split::train, shards.rbegin()->second}};
    Contents contents{samples_in(shards[Split::train]),
                      samples_in(shards[Split::validation]),
                      samples_in(shards[Split::test]),
                      {},
                      {},
                      is_test_set || is_for_testing(place)};
    if (!is_test_set) compare_with_info(place, contents);
    return contents;
  };
  return Match{Format::webdataset, place, samples, !is_test_set || options.testing};
}

}  // namespace ddp
