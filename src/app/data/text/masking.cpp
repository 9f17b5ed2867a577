#include "app/data/text/masking.h"

#include <cmath>

#include "app/data/draws.h"
#include "engine/train/sampler.h"

namespace ddp {
namespace {

TextSample pair_of(const std::vector<std::vector<int32_t>>& sentences, size_t target,
                   const WordPiece& tokenizer, Draws& draw) {
  const size_t cut = 1 + draw.below(sentences.size() - 1);
  std::vector<int32_t> halves[2];
  for (size_t s = 0; s < sentences.size(); ++s)
    std::ranges::copy(sentences[s], std::back_inserter(halves[s < cut ? 0 : 1]));
  TextSample sample{.ids = {tokenizer.cls}, .labels = {}, .is_swapped = draw.uniform() < 0.5};
  if (sample.is_swapped) std::swap(halves[0], halves[1]);

  std::span<const int32_t> a = halves[0];
  std::span<const int32_t> b = halves[1];
  while (a.size() + b.size() > target) {
    auto& longer = a.size() > b.size() ? a : b;
    longer = longer.subspan(draw.below(2), longer.size() - 1);
  }
  for (const auto half : {a, b}) {
    sample.first_segment = static_cast<int>(sample.ids.size());
    sample.ids.insert(sample.ids.end(), half.begin(), half.end());
    sample.ids.push_back(tokenizer.sep);
  }
  sample.labels.assign(sample.ids.size(), TextSample::kNoLabel);
  return sample;
}

// The positions of each word's tokens in the sample.
std::vector<std::vector<int>> whole_words(const std::vector<int32_t>& ids,
                                          const WordPiece& tokenizer) {
  std::vector<std::vector<int>> words;
  for (int at = 0; at < std::ssize(ids); ++at) {
    if (ids[at] == tokenizer.cls || ids[at] == tokenizer.sep) continue;
    if (words.empty() || !tokenizer.continues_a_word(ids[at])) words.emplace_back();
    words.back().push_back(at);
  }
  return words;
}

void mask_words(TextSample& sample, size_t budget, const WordPiece& tokenizer, Draws& draw) {
  const auto words = whole_words(sample.ids, tokenizer);
  std::vector<int32_t> starts = file_order(static_cast<int>(words.size()));
  for (size_t i = 0; i < starts.size() && budget > 0; ++i) {
    std::swap(starts[i], starts[i + draw.below(starts.size() - i)]);
    const int odds = draw.below(11);  // 6 : 3 : 2 for one, two or three words
    const int span = odds < 6 ? 1 : odds < 9 ? 2 : 3;
    const size_t end = std::min<size_t>(starts[i] + span, words.size());
    std::vector<int> positions;
    for (size_t w = starts[i]; w < end && positions.size() + words[w].size() <= budget; ++w)
      positions.insert(positions.end(), words[w].begin(), words[w].end());
    if (std::ranges::any_of(positions,
                            [&](int at) { return sample.labels[at] != TextSample::kNoLabel; }))
      continue;
    budget -= positions.size();
    for (const int at : positions) {
      sample.labels[at] = sample.ids[at];
      const float chance = draw.uniform();  // 80% become [MASK], 10% a random token, and 10% stay
      if (chance < 0.9)
        sample.ids[at] = chance < 0.8 ? tokenizer.mask : draw.below(tokenizer.size());
    }
  }
}

}  // namespace

TextSample masked_pair(const std::vector<std::vector<int32_t>>& sentences, int target,
                       double mask_probability, const WordPiece& tokenizer, const Random& random) {
  Draws draw{random};
  TextSample sample = pair_of(sentences, target, tokenizer, draw);
  const long wanted =
      std::max(std::lrint(mask_probability * static_cast<double>(sample.ids.size())), 1L);
  mask_words(sample, std::min<long>(wanted, most_masked(mask_probability, target)), tokenizer,
             draw);
  return sample;
}

Passage TextSamples::passage_at(int64_t position) const {
  const int64_t count = passages.count();
  const Random order(seed, Purpose::shuffle, position / count);
  return passages[shuffles ? permuted(position % count, count, order) : position % count];
}

int TextSamples::length_at(int64_t position) const {
  const Passage passage = passage_at(position);
  FileArray<int32_t> lengths = passages.corpus().lengths(passage.end - passage.first);
  int tokens = 0;
  for (int64_t s = passage.first; s < passage.end; ++s) tokens += lengths[s];
  return std::min(tokens, passage.target) + 3;
}

TextSample TextSamples::operator[](int64_t position) const {
  const Passage passage = passage_at(position);
  return masked_pair(passages.corpus().read_sentences(passage.first, passage.end), passage.target,
                     mask_probability, tokenizer, Random(seed, Purpose::masking, position));
}

}  // namespace ddp
