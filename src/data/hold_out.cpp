#include "data/hold_out.h"

#include <libdeflate.h>
#include <sys/stat.h>

#include <map>
#include <set>
#include <sstream>

#include "data/bad_files.h"

namespace ddp {
namespace {

// A number in a name moves its score on by so much. An irrational stride spreads numbered files
// evenly, so that even a small class gives up its share. The two strides make unrelated choices.
struct Scoring {
  uint64_t seed;
  uint32_t stride;
};
constexpr double kTestShare = 0.1;
constexpr Scoring kTestScoring{UINT64_MAX, 0x9e3779b9};  // the golden ratio
constexpr uint32_t kValidationStride = 0x6a09e667;       // the square root of two

using Scores = std::vector<uint32_t>;  // in units of 2^-32

uint32_t checksum(std::string_view bytes) {
  return libdeflate_crc32(0, bytes.data(), bytes.size());
}

// Whether pixels of 0 and 1 are scaled to 255 depends on the other rows, so it must not count.
uint32_t checksum_of_row(const Dataset& set, size_t i) {
  std::string pixels(reinterpret_cast<const char*>(set.image(i)), set.features());
  if (std::ranges::all_of(pixels, [](char pixel) { return pixel == 0 || pixel == 1; }))
    std::ranges::replace(pixels, '\1', '\xff');
  return checksum(pixels);
}

// Its path below its class's folder or its archive, without the suffix. So a sample keeps its side
// when it is relabelled, converted or repacked.
std::string own_name(const Contents& contents, const SampleList& samples, size_t i) {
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
  return score_of(checksum(name), scoring) + number * scoring.stride;
}

Scores scores_of(const Contents& contents, const SampleList& samples, Scoring scoring) {
  Scores scores(samples.set.count);
  for (size_t i = 0; i < scores.size(); ++i) {
    scores[i] = samples.files.empty() ? score_of(checksum_of_row(samples.set, i), scoring)
                                      : score_of_name(own_name(contents, samples, i), scoring);
  }
  return scores;
}

// Links to one file get one score. A symbolic link takes its target's, or that of the target's name
// if the target is no sample. Hard links are held out only if each of their names would be.
void join_links(const std::vector<File>& files, Scoring scoring, Scores& scores) {
  std::map<std::vector<int64_t>, std::vector<size_t>> by_content;
  std::vector<bool> is_symbolic(files.size());
  for (size_t i = 0; i < files.size(); ++i) {
    const char* path = files[i].path().c_str();
    if (files[i].is_member()) by_content[files[i].reading_order()].push_back(i);
    struct stat status {};
    if (files[i].is_member() || lstat(path, &status) != 0) continue;
    is_symbolic[i] = S_ISLNK(status.st_mode);
    if (is_symbolic[i] && stat(path, &status) != 0) continue;
    if (is_symbolic[i]) scores[i] = score_of_name(fs::canonical(path).stem(), scoring);
    by_content[{static_cast<int64_t>(status.st_dev), static_cast<int64_t>(status.st_ino)}]
        .push_back(i);
  }
  for (const auto& [content, links] : by_content) {
    const size_t decider = std::ranges::max(
        links, {}, [&](size_t i) { return std::pair(!is_symbolic[i], scores[i]); });
    for (const size_t i : links) scores[i] = scores[decider];
  }
}

// Neither side is left empty: the samples nearest to it go there.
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

// A digest is a sample's score and the checksum of its content. Files that cannot be read have
// none, and are named when they are decoded.
std::map<uint64_t, int32_t> digests_of(const SampleList& samples, const Scores& scores,
                                       std::vector<int32_t> members) {
  const std::vector<File>& files = samples.files;
  if (!files.empty())
    std::ranges::sort(members, {}, [&](int32_t i) { return files[i].reading_order(); });
  std::map<uint64_t, int32_t> digests;
  FileReader reader;
  for (const int32_t i : members) {
    BadFiles().attempt(i, [&] {
      const uint32_t content =
          files.empty() ? checksum_of_row(samples.set, i) : checksum(reader.read(files[i]).view);
      digests.emplace(uint64_t{scores[i]} << 32 | content, i);
    });
  }
  return digests;
}

std::set<uint64_t> parse_digests(const std::string& text) {
  std::set<uint64_t> digests;
  std::istringstream words(text);
  for (uint64_t digest = 0; words >> std::hex >> digest;) digests.insert(digest);
  return digests;
}

// Only those samples are read whose score is that of a wanted digest.
std::map<uint64_t, int32_t> samples_among(const Contents& contents, const SampleList& samples,
                                          const std::set<uint64_t>& wanted) {
  if (wanted.empty()) return {};
  const Scores scores = scores_of(contents, samples, kTestScoring);
  std::vector<int32_t> suspects = file_order(samples.set.count);
  std::erase_if(suspects, [&](int32_t i) {
    const auto next = wanted.lower_bound(uint64_t{scores[i]} << 32);
    return next == wanted.end() || *next >> 32 != scores[i];
  });
  std::map<uint64_t, int32_t> found = digests_of(samples, scores, suspects);
  std::erase_if(found, [&](const auto& sample) { return !wanted.contains(sample.first); });
  return found;
}

}  // namespace

Partition hold_out_for_testing(const Contents& contents) {
  return partition_by_score(contents, kTestShare, kTestScoring);
}

Partition hold_out_for_validation(const Contents& contents, double share, uint64_t seed) {
  return partition_by_score(contents, share, {seed, kValidationStride});
}

std::string digests_of_training_set(const Contents& contents) {
  constexpr size_t kKept = 32;
  const Scores scores = scores_of(contents, contents.train, kTestScoring);
  std::vector<int32_t> nearest = file_order(contents.train.set.count);
  std::ranges::stable_sort(nearest, {}, [&](int32_t i) { return scores[i]; });
  nearest.resize(std::min(nearest.size(), kKept));
  std::set<uint64_t> digests;
  for (const auto& [digest, i] : digests_of(contents.train, scores, nearest))
    digests.insert(digest);
  // A twin that is in the test set from the start is no sign of a change.
  for (const auto& [digest, i] : samples_among(contents, contents.test, digests))
    digests.erase(digest);
  return fmt::format("{:016x}", fmt::join(digests, " "));
}

std::string find_samples(const Contents& contents, const SampleList& samples,
                         const std::string& digests) {
  const std::map<uint64_t, int32_t> found =
      samples_among(contents, samples, parse_digests(digests));
  if (found.empty()) return "";
  return samples.files.empty() ? "a row" : samples.files[found.begin()->second].shown();
}

bool has_digest_on_test_side(const std::string& digests) {
  const std::set<uint64_t> all = parse_digests(digests);
  return !all.empty() && static_cast<double>(*all.begin()) < kTestShare * 0x1p64;
}

}  // namespace ddp
