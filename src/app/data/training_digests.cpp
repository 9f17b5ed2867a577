#include "app/data/training_digests.h"

#include <map>
#include <set>
#include <sstream>

#include "app/data/bad_files.h"
#include "app/data/hold_out.h"

namespace ddp {
namespace {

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
std::map<uint64_t, int32_t> digests_of(const SampleList& samples,
                                       const std::vector<uint32_t>& scores,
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
  const std::vector<uint32_t> scores = test_scores(contents, samples);
  std::erase_if(members, [&](int32_t i) { return !has_score(wanted, scores[i]); });
  std::map<uint64_t, int32_t> found = digests_of(samples, scores, members);
  std::erase_if(found, [&](const auto& sample) { return !wanted.contains(sample.first); });
  return found;
}

}  // namespace

std::string digests_of_training_set(const Contents& contents, const std::vector<int32_t>& trained) {
  constexpr size_t kOfEachKind = 32;
  const std::vector<uint32_t> scores = test_scores(contents, contents.train);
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
      std::ranges::any_of(test_scores(contents, contents.train), is_known))
    return "";
  const std::set<uint32_t> checksums(wanted.begin(), wanted.end());  // their lower halves
  for (const auto& [digest, i] :
       digests_of(test, test_scores(contents, test), file_order(test.set.count))) {
    if (checksums.contains(static_cast<uint32_t>(digest))) return test.files[i].shown();
  }
  return "";
}

bool has_digest_on_test_side(const std::string& digests) {
  const Digests all = parse_digests(digests);
  return !all.empty() && static_cast<double>(*all.begin()) < kTestShare * 0x1p64;
}

}  // namespace ddp
