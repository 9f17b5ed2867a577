#include "app/data/hold_out.h"

#include <sys/stat.h>

#include <map>
#include <set>
#include <sstream>

#include "app/data/bad_files.h"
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
constexpr double kTestShare = 0.1;
constexpr Scoring kTestScoring{UINT64_MAX, 0x9e3779b9};  // the golden ratio
constexpr uint32_t kValidationStride = 0x6a09e667;       // the square root of two

using SampleScores = std::vector<uint32_t>;  // in units of 2^-32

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

// For a sample without a name. Whether pixels of 0 and 1 are scaled to 255 depends on the other
// rows, so that must not count.
uint32_t checksum_of_row(const Dataset& set, size_t i) {
  std::string pixels(reinterpret_cast<const char*>(set.image(i)), set.features());
  if (std::ranges::all_of(pixels, [](char pixel) { return pixel == 0 || pixel == 1; }))
    std::ranges::replace(pixels, '\1', '\xff');
  return crc32_of_bytes(pixels);
}

SampleScores scores_of(const Contents& contents, const SampleList& samples,
                       Scoring scoring = kTestScoring) {
  SampleScores scores(samples.set.count);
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
void join_links(const std::vector<File>& files, Scoring scoring, SampleScores& scores) {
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
  SampleScores scores = scores_of(contents, contents.train, scoring);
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

using Digests = std::set<uint64_t>;

Digests parse_digests(const std::string& text) {
  Digests digests;
  std::istringstream words(text);
  for (uint64_t digest = 0; words >> std::hex >> digest;) digests.insert(digest);
  return digests;
}

bool has_score(const Digests& digests, uint32_t score) {
  const auto next = digests.lower_bound(uint64_t{score} << 32);
  return next != digests.end() && *next >> 32 == score;
}

// From each digest to its sample. A file that cannot be read is left out, and reported later.
std::map<uint64_t, int32_t> digests_of(const SampleList& samples, const SampleScores& scores,
                                       std::vector<int32_t> members) {
  const std::vector<File>& files = samples.files;
  if (!files.empty())
    std::ranges::sort(members, {}, [&](int32_t i) { return files[i].reading_order(); });
  FileReader reader;
  const auto checksum_of = [&](int32_t i) {
    if (files.empty()) return checksum_of_row(samples.set, i);
    return crc32_of_bytes(reader.read(files[i]).view);
  };
  std::map<uint64_t, int32_t> digests;
  for (const int32_t i : members)
    BadFiles().attempt(i, [&] { digests.emplace(uint64_t{scores[i]} << 32 | checksum_of(i), i); });
  return digests;
}

// Only those samples are read whose score is that of a wanted digest.
std::map<uint64_t, int32_t> members_among(const Contents& contents, const SampleList& samples,
                                          std::vector<int32_t> members, const Digests& wanted) {
  if (wanted.empty() || members.empty()) return {};
  const SampleScores scores = scores_of(contents, samples);
  std::erase_if(members, [&](int32_t i) { return !has_score(wanted, scores[i]); });
  std::map<uint64_t, int32_t> found = digests_of(samples, scores, members);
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

std::string digests_of_training_set(const Contents& contents, const std::vector<int32_t>& trained) {
  constexpr size_t kOfEachKind = 32;
  const SampleScores scores = scores_of(contents, contents.train);
  std::vector<int32_t> by_score = trained;
  std::ranges::stable_sort(by_score, {}, [&](int32_t i) { return scores[i]; });
  std::vector<int32_t> kept;
  const size_t stride = 1 + by_score.size() / kOfEachKind;
  for (size_t i = 0; i < by_score.size(); i += i < kOfEachKind ? 1 : stride)
    kept.push_back(by_score[i]);
  Digests digests;
  for (const auto& [digest, i] : digests_of(contents.train, scores, kept)) digests.insert(digest);
  // A copy of a sample that was in the test set from the start must not raise the alarm later.
  const SampleList& test = contents.test;
  for (const auto& [digest, i] : members_among(contents, test, file_order(test.set.count), digests))
    digests.erase(digest);
  return fmt::format("{:016x}", fmt::join(digests, " "));
}

std::string find_trained(const Contents& contents, const SampleList& samples,
                         const std::vector<int32_t>& members, const std::string& digests) {
  const auto found = members_among(contents, samples, members, parse_digests(digests));
  if (found.empty()) return "";
  return samples.files.empty() ? "a row" : samples.files[found.begin()->second].shown();
}

std::string find_renamed(const Contents& contents, const std::string& digests) {
  const Digests wanted = parse_digests(digests);
  const SampleList& test = contents.test;
  const auto is_known = [&](uint32_t score) { return has_score(wanted, score); };
  if (wanted.empty() || test.files.empty() ||
      std::ranges::any_of(scores_of(contents, contents.train), is_known))
    return "";
  const std::set<uint32_t> checksums(wanted.begin(), wanted.end());  // their lower halves
  for (const auto& [digest, i] :
       digests_of(test, scores_of(contents, test), file_order(test.set.count))) {
    if (checksums.contains(static_cast<uint32_t>(digest))) return test.files[i].shown();
  }
  return "";
}

bool has_digest_on_test_side(const std::string& digests) {
  const Digests all = parse_digests(digests);
  return !all.empty() && static_cast<double>(*all.begin()) < kTestShare * 0x1p64;
}

}  // namespace ddp
