#include "app/data/hold_out.h"

#include <sys/stat.h>

#include <map>

#include "app/util/parallel.h"

namespace ddp {
namespace {

// A name's score grows by `stride` times the number in it. An irrational stride spreads numbered
// files evenly, so that even a small class gives up its share. The two strides make unrelated
// choices.
struct Scoring {
  uint64_t seed;
  uint32_t stride;
};
constexpr Scoring kTestScoring{UINT64_MAX, 0x9e3779b9};  // the golden ratio
constexpr uint32_t kValidationStride = 0x6a09e667;       // the square root of two

using Scores = std::vector<uint32_t>;  // in units of 2^-32

// A sample's path below its class's folder or its archive, without the suffix. So a sample keeps
// its side when it is relabelled, converted or repacked.
std::string sample_key(const Contents& contents, const SampleList& samples, size_t i) {
  const std::string& path = samples.files[i].path();
  const auto& classes = contents.class_names;
  const std::string folder = classes.empty() ? "" : '/' + classes[samples.set.labels.get()[i]];
  size_t start = 0;
  for (const std::string& mark : {folder + '/', folder + ".t", folder + ".zip"}) {
    const size_t at = mark == "/" ? std::string::npos : path.rfind(mark, path.rfind('/') - 1);
    if (at != std::string::npos) start = std::max(start, path.find('/', at + 1) + 1);
  }
  if (start == 0) start = path.rfind('/') + 1;
  return path.substr(start, path.rfind('.') - start);
}

uint32_t score_of(uint32_t key, Scoring scoring) {
  return Random(scoring.seed, Purpose::validation, key).bits(0) >> 32;
}

uint32_t score_of_name(std::string name, Scoring scoring) {
  uint32_t number = 0;
  const size_t end = name.find_last_of("0123456789") + 1;
  const size_t start = end == 0 ? 0 : name.find_last_not_of("0123456789", end - 1) + 1;
  for (size_t i = start; i < end; ++i) number = 10 * number + (name[i] - '0');
  name.erase(start, end - start);
  return score_of(crc32_of_bytes(name), scoring) + number * scoring.stride;
}

Scores scores_of(const Contents& contents, const SampleList& samples, Scoring scoring) {
  Scores scores(samples.set.count);
  for (size_t i = 0; i < scores.size(); ++i) {
    scores[i] = samples.files.empty() ? score_of(checksum_of_row(samples.set, i), scoring)
                                      : score_of_name(sample_key(contents, samples, i), scoring);
  }
  return scores;
}

struct FileIdentity {
  std::vector<int64_t> content{};  // equal for all links to one file; empty for a broken link
  bool is_symbolic_link = false;
};

// One call a file, made from all CPUs, since a shared file system answers slowly.
std::vector<FileIdentity> identities_of(const std::vector<File>& files) {
  std::vector<FileIdentity> all(files.size());
  in_parallel(files.size(), [&](size_t i) {
    const char* path = files[i].path().c_str();
    struct stat status {};
    all[i].content = files[i].reading_order();
    if (files[i].is_member() || lstat(path, &status) != 0) return;
    all[i].is_symbolic_link = S_ISLNK(status.st_mode);
    if (all[i].is_symbolic_link && stat(path, &status) != 0) return;
    all[i].content = {static_cast<int64_t>(status.st_dev), static_cast<int64_t>(status.st_ino)};
  });
  return all;
}

// Links to one file get one score. A symbolic link takes its target's, or that of the target's name
// if the target is no sample. Hard links are held out only if each of their names would be.
void join_links(const std::vector<File>& files, Scoring scoring, Scores& scores) {
  const std::vector<FileIdentity> identities = identities_of(files);
  std::map<std::vector<int64_t>, std::vector<size_t>> by_content;
  for (size_t i = 0; i < files.size(); ++i) {
    if (identities[i].content.empty()) continue;
    by_content[identities[i].content].push_back(i);
    if (identities[i].is_symbolic_link)
      scores[i] = score_of_name(fs::canonical(files[i].path()).stem(), scoring);
  }
  for (const auto& [content, links] : by_content) {
    const size_t decider = std::ranges::max(
        links, {}, [&](size_t i) { return std::pair(!identities[i].is_symbolic_link, scores[i]); });
    for (const size_t i : links) scores[i] = scores[decider];
  }
}

// Neither part is left empty: it gets the samples whose scores are nearest to it.
Partition partition_by_score(const Contents& contents, double share, Scoring scoring) {
  Scores scores = scores_of(contents, contents.train, scoring);
  join_links(contents.train.files, scoring, scores);
  const auto [lowest, highest] = std::ranges::minmax(scores);
  const double bound = std::min<double>(std::max(share * 0x1p32, lowest + 1.0), highest);
  Partition parts;
  for (int i = 0; i < std::ssize(scores); ++i) {
    const bool is_held_out = lowest == highest ? i == 0 : scores[i] < bound;
    (is_held_out ? parts.held_out : parts.train).push_back(i);
  }
  return parts;
}

}  // namespace

// Whether pixels of 0 and 1 are scaled to 255 depends on the other rows, so it must not count.
uint32_t checksum_of_row(const Dataset& set, size_t i) {
  std::string pixels(reinterpret_cast<const char*>(set.image(i)), set.features());
  if (std::ranges::all_of(pixels, [](char pixel) { return pixel == 0 || pixel == 1; }))
    std::ranges::replace(pixels, '\1', '\xff');
  return crc32_of_bytes(pixels);
}

std::vector<uint32_t> test_scores(const Contents& contents, const SampleList& samples) {
  return scores_of(contents, samples, kTestScoring);
}

Partition hold_out_for_testing(const Contents& contents) {
  return partition_by_score(contents, kTestShare, kTestScoring);
}

Partition hold_out_for_validation(const Contents& contents, double share, uint64_t seed) {
  return partition_by_score(contents, share, {seed, kValidationStride});
}

std::vector<std::string> links_to_training_set(const Contents& contents) {
  std::multimap<std::vector<int64_t>, const File*> scored;
  for (const SampleList* part : {&contents.validation, &contents.test}) {
    const std::vector<FileIdentity> identities = identities_of(part->files);
    for (size_t i = 0; i < identities.size(); ++i) {
      if (!identities[i].content.empty()) scored.emplace(identities[i].content, &part->files[i]);
    }
  }
  if (scored.empty()) return {};
  std::vector<std::string> links;
  for (const FileIdentity& trained : identities_of(contents.train.files)) {
    while (const auto link = scored.extract(trained.content))
      links.push_back(link.mapped()->path());
  }
  return links;
}

}  // namespace ddp
