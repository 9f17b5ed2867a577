// The slowest rank sets a step's pace, so samples of different lengths are dealt to even out the
// tokens. That changes who takes a sample of the global batch, and not what is learnt.
#pragma once

#include <functional>
#include <vector>

namespace ddp {

// Ranks deal among so many neighbours, so that none has to look up the lengths of a huge batch.
constexpr int kRanksThatDealTogether = 16;

struct Deal {
  int global_batch_size;
  int rank, ranks;
  int micro_batch_size;
};

// The indices in the global batch of this rank's samples: micro-batch after micro-batch, and in
// each the longest first. It has as many as rank_batch_size() says.
std::vector<int> deal_by_length(const Deal& deal, const std::function<int(int index)>& length_of);

}  // namespace ddp
