// An embedding's backward. It sorts the tokens by id, adds up each id's run in pieces, and then the
// pieces of the longer runs. So the sums have one order, and many blocks share a frequent id.
#pragma once

#include "cuda/loops.cuh"
#include "engine/ops/tokens.h"

namespace ddp::cuda {

constexpr int kPieceTokens = 32;
constexpr int kSortedAtOnce = 8192;  // since the sort's time grows with the square of the tokens

struct alignas(16) SortedToken {
  int token, id;
  int before, count;  // tokens with this id: before this one, and in all
};

struct EmbeddingJob {
  EmbeddingBackward op;
  int first, tokens;  // that are taken now
  SortedToken* sorted;
  Tensor pieces;

  // The row for the piece that starts at that place. At most two start in any kPieceTokens places.
  __device__ static int piece_at(int place, bool is_first) {
    return place / kPieceTokens * 2 + (is_first ? 1 : 0);
  }
};

// A token's place is the number of those that come before it, which a warp counts.
static __global__ void sort_tokens_kernel(EmbeddingJob job) {
  const int32_t* ids = job.op.ids.as<int32_t>() + job.first;
  const int token = first_row();
  if (token >= job.tokens) return;
  const int id = ids[token];
  int smaller = 0;
  int before = 0;
  int count = 0;
  _Pragma("unroll 8") for (int other = lane(); other < job.tokens; other += kLanes) {
    smaller += ids[other] < id ? 1 : 0;
    before += ids[other] == id && other < token ? 1 : 0;
    count += ids[other] == id ? 1 : 0;
  }
  const SortedToken own{job.first + token, id, Warp::sum(before), Warp::sum(count)};
  const int place = Warp::sum(smaller) + own.before;
  if (lane() == 0) job.sorted[place] = own;
}

// to = from[row_of(0)] + ... + from[row_of(terms - 1)] + (to, if it `adds`), by one block.
template <class RowOf>
__device__ void add_rows(float* to, bool adds, const Tensor& from, int terms, RowOf row_of) {
  for (int c = 4 * threadIdx.x; c < from.cols(); c += 4 * kThreads) {
    const Vector old = adds ? vector_at(to + c) : Vector{};
    Vector sum{};
    _Pragma("unroll 8") for (int i = 0; i < terms; ++i) sum += vector_at(from[row_of(i)] + c);
    sum += old;
    vector_at(to + c) = sum;
  }
}

// A block for each place.
static __global__ void add_pieces_kernel(EmbeddingJob job) {
  const SortedToken own = job.sorted[blockIdx.x];
  if (own.before % kPieceTokens != 0 || own.id == job.op.padding_id) return;
  const bool is_whole = own.count <= kPieceTokens;
  float* to = is_whole ? job.op.dtable[own.id]
                       : job.pieces[EmbeddingJob::piece_at(blockIdx.x, own.before == 0)];
  add_rows(to, is_whole, job.op.dy, min(kPieceTokens, own.count - own.before),
           [&](int i) { return job.sorted[blockIdx.x + i].token; });
}

// A block for every kPieceTokens-th place. A long run has at least one, and the first takes it.
static __global__ void add_runs_kernel(EmbeddingJob job) {
  const int place = blockIdx.x * kPieceTokens;
  const SortedToken own = job.sorted[place];
  if (own.count <= kPieceTokens || own.before >= kPieceTokens || own.id == job.op.padding_id)
    return;
  add_rows(
      job.op.dtable[own.id], /*adds=*/true, job.pieces, (own.count - 1) / kPieceTokens + 1,
      [&](int i) { return EmbeddingJob::piece_at(place - own.before + i * kPieceTokens, i == 0); });
}

// The workspace holds the sorted tokens, and then the pieces.
inline Tensor pieces_for(const EmbeddingBackward& op, void* memory) {
  return matrix_at(memory, 2 * kSortedAtOnce / kPieceTokens, op.dy.cols(), op.dy.stride);
}

inline bool suits_tuned(const EmbeddingBackward& op) {
  return !op.sums_columns() && op.dy.is_aligned() && op.dtable.is_aligned() &&
         kSortedAtOnce * sizeof(SortedToken) + pieces_for(op, nullptr).bytes() <= kWorkspaceBytes;
}

inline void run_tuned(const GpuLoops& on, const EmbeddingBackward& op) {
  if (!op.dtable.accumulate)
    check(cudaMemsetAsync(op.dtable.data, 0, op.dtable.bytes(), on.stream), "clearing memory");
  auto* sorted = static_cast<SortedToken*>(on.blas->workspace());
  for (int first = 0; first < op.dy.rows(); first += kSortedAtOnce) {
    const int tokens = std::min<int>(op.dy.rows() - first, kSortedAtOnce);
    const EmbeddingJob job{op, first, tokens, sorted, pieces_for(op, sorted + kSortedAtOnce)};
    launch(sort_tokens_kernel, blocks_for(tokens, kWarps), kThreads, on.stream, job);
    launch_tuned(add_pieces_kernel, tokens, kThreads, 0, on.stream, job);
    launch_tuned(add_runs_kernel, blocks_for(tokens, kPieceTokens), kThreads, 0, on.stream, job);
  }
}

}  // namespace ddp::cuda
