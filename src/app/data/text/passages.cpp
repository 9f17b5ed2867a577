#include "app/data/text/passages.h"

#include <cmath>
#include <numeric>

namespace ddp {

std::array<int64_t, 4> split_documents(int64_t documents, std::vector<double> shares) {
  shares.resize(3);
  const double sum = std::accumulate(shares.begin(), shares.end(), 0.0);
  // Rounding's excess comes off the first part, and halves go to even, as in Megatron.
  std::array<int64_t, 4> bounds{0, 0, 0, documents};
  for (int part = 2; part > 0; --part)
    bounds[part] = std::max<int64_t>(
        bounds[part + 1] - std::llrint(shares[part] / sum * static_cast<double>(documents)), 0);
  return bounds;
}

// Visits passages until `visit` returns false. The index is read `piece` entries at a time.
template <class Visit>
Passages::Skipped Passages::walk(Cursor from, int64_t piece, const Visit& visit) const {
  FileArray<int64_t> bounds = corpus_.document_bounds(piece);
  FileArray<int32_t> length = corpus_.lengths(piece);
  const Random random(rules_.seed, Purpose::passage, 0);
  Skipped skipped;
  for (; from.document < end_document_; from = {from.document + 1}) {
    int64_t next = from.sentence < 0 ? bounds[from.document] : from.sentence;
    const int64_t end = bounds[from.document + 1];
    int64_t checked = from.sentence < 0 ? next : end;
    while (checked < end && length[checked] <= kLongestSentence) ++checked;
    if (end - next < 2 || checked < end) {
      ++(end - next < 2 ? skipped.too_short : skipped.too_long);
      continue;
    }
    while (next < end) {
      const int64_t first = next;
      const bool is_short = random.uniform(2 * first) < rules_.short_probability;
      const int target =
          is_short ? 2 + random.below(2 * first + 1, rules_.longest - 1) : rules_.longest;
      // A pair needs two sentences, and so does the rest of the document.
      for (int tokens = 0; next < end && (tokens < target || next - first < 2 || end - next < 2);)
        tokens += length[next++];
      if (!visit({.document = from.document, .first = first, .end = next, .target = target}))
        return skipped;
    }
  }
  return skipped;
}

Passages::Passages(Corpus corpus, int64_t first_document, int64_t end_document, Rules rules)
    : corpus_(std::move(corpus)), end_document_(end_document), rules_(rules) {
  skipped_ = walk({first_document}, 1 << 16, [&](const Passage& passage) {
    if (count_ % kSpacing == 0) anchors_.push_back({passage.document, passage.first});
    ++count_;
    return true;
  });
}

Passage Passages::operator[](int64_t i) const {
  Passage found{};
  int64_t before = i % kSpacing;
  walk(anchors_[i / kSpacing], 1 << 11, [&](const Passage& passage) {
    found = passage;
    return before-- > 0;
  });
  return found;
}

}  // namespace ddp
