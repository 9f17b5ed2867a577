#include "app/data/text/corpus.h"

#include <cstring>
#include <map>

#include "app/data/unpack.h"
#include "app/util/strings.h"

namespace ddp {
namespace {

constexpr int64_t kScannedAtOnce = 1 << 16;

template <class T>
std::vector<int64_t> widened(std::string_view bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  std::ranges::copy(bytes, reinterpret_cast<char*>(values.data()));
  return {values.begin(), values.end()};
}

struct IdType {
  int width;
  std::vector<int64_t> (*read)(std::string_view);
};

// By the header's code for the type. Those left out are floats.
const std::map<int, IdType> kIdTypes{{1, {1, widened<uint8_t>}}, {2, {1, widened<int8_t>}},
                                     {3, {2, widened<int16_t>}}, {4, {4, widened<int32_t>}},
                                     {5, {8, widened<int64_t>}}, {8, {2, widened<uint16_t>}}};

}  // namespace

Corpus::Corpus(const std::string& prefix, OpenFile index, OpenFile ids, int vocabulary_size)
    : prefix_(printable(prefix)),
      index_(std::move(index)),
      ids_(std::move(ids)),
      vocabulary_size_(vocabulary_size) {
  read_header();
  check_index();
  // A wrong vocabulary shows in these. Later ids are checked when they are used.
  const int64_t checked = std::min<int64_t>(tokens(), 1 << 26);
  uint32_t crc = 0;
  for (int64_t first = 0; first < checked; first += kScannedAtOnce)
    crc =
        crc32_of_bytes(raw_bytes(read_ids(first, std::min(kScannedAtOnce, checked - first))), crc);
  fingerprint_ = fmt::format("{} documents of {} sentences and {} tokens, crc32 {:08x}",
                             documents(), sentences(), tokens(), crc);
}

double Corpus::share_of(int32_t id) const {
  const std::vector<int32_t> ids = read_ids(0, std::min<int64_t>(tokens(), 1 << 20));
  return static_cast<double>(std::ranges::count(ids, id)) /
         static_cast<double>(std::max<size_t>(ids.size(), 1));
}

Error Corpus::damaged(const std::string& cause) const {
  return bad_input("{}.idx {}. Copy both files again, or make them anew with `ddp_mnist tokenize`.",
                   prefix_, cause);
}

void Corpus::read_header() {
  const std::string head = index_.text(0, std::min<uint64_t>(index_.size, sizeof header_));
  if (head.starts_with("TNTIDX"))
    throw damaged("is of --dataset-impl lazy or cached, and only mmap is offered");
  if (!std::string_view(header_.magic, sizeof header_.magic)
           .starts_with(head.substr(0, sizeof header_.magic)))
    throw damaged("does not start with MMIDIDX, as Megatron's index does");
  if (head.size() < sizeof header_)
    throw damaged(fmt::format("is cut at byte {}, within its header", head.size()));
  std::memcpy(&header_, head.data(), sizeof header_);
  if (header_.version != 1)
    throw damaged(fmt::format("has version {}, and only 1 is known", uint64_t{header_.version}));
  const int type = header_.type;
  if (!kIdTypes.contains(type))
    throw damaged(fmt::format("has the type {} at byte 17, which is no integer's", type));
  width_ = kIdTypes.at(type).width;

  const double needed = sizeof header_ + 12.0 * header_.sentences + 8.0 * header_.document_bounds;
  // With --multimodal, Megatron adds a byte for each sentence, which its BERT does not read.
  const double spare = static_cast<double>(index_.size) - needed;
  if (header_.document_bounds == 0 ||
      (spare != 0 && spare != static_cast<double>(header_.sentences))) {
    throw damaged(fmt::format("{}: it has {} bytes, and its header's counts need {:.0f}",
                              spare < 0 ? "is cut" : "is damaged", index_.size, needed));
  }
}

// This skips the offsets, which are two thirds of the index, and are checked when they are used.
void Corpus::check_index() const {
  FileArray<int64_t> bounds = document_bounds(kScannedAtOnce);
  for (int64_t d = 0, previous = 0; d <= documents(); ++d) {
    const int64_t least = d == documents() ? sentences() : previous;
    const int64_t most = d == 0 ? 0 : sentences();
    if (bounds[d] < least || bounds[d] > most)
      throw damaged(fmt::format("is damaged: document {} is to start at sentence {} of {}", d,
                                bounds[d], sentences()));
    previous = bounds[d];
  }
  FileArray<int32_t> length = lengths(kScannedAtOnce);
  uint64_t bytes = 0;
  for (int64_t s = 0; s < sentences(); ++s) {
    if (length[s] < 0)
      throw damaged(fmt::format("is damaged: sentence {} has a length of {}", s, length[s]));
    bytes += int64_t{length[s]} * width_;
  }
  if (bytes == ids_.size) return;
  throw damaged(
      fmt::format("counts {} bytes of ids, and {}.bin has {}: {}", bytes, prefix_, ids_.size,
                  bytes > ids_.size ? "that is cut, or they are no pair" : "they are no pair"));
}

std::vector<int32_t> Corpus::read_ids(int64_t first, int64_t count) const {
  const std::vector<int64_t> ids =
      kIdTypes.at(header_.type).read(ids_.text(first * width_, count * width_));
  const auto bad =
      std::ranges::find_if(ids, [&](int64_t id) { return id < 0 || id >= vocabulary_size_; });
  if (bad == ids.end()) return {ids.begin(), ids.end()};
  const int64_t token = first + (bad - ids.begin());
  throw bad_input(
      "{}.bin has the id {} as token {}, at byte {}, and the vocabulary ends at {}. Give the "
      "--vocab-file that it was made with.",
      prefix_, *bad, token, token * width_, vocabulary_size_ - 1);
}

std::vector<std::vector<int32_t>> Corpus::read_sentences(int64_t first, int64_t end) const {
  FileArray<int32_t> length = lengths(end - first);
  FileArray<int64_t> offsets(index_, sizeof header_ + 4 * header_.sentences, sentences(),
                             end - first + 1);
  const int64_t start = offsets[first] / width_;
  int64_t count = 0;
  for (int64_t s = first; s < end; ++s) {
    const bool is_in_place =
        start >= 0 && start <= tokens() && offsets[s] == (start + count) * width_;
    count += length[s];
    const int64_t next = s + 1 < sentences() ? offsets[s + 1] : tokens() * width_;
    if (!is_in_place || start + count > tokens() || next != (start + count) * width_)
      throw damaged(
          fmt::format("is damaged: the offset and the length of sentence {} disagree", s));
  }
  const std::vector<int32_t> ids = read_ids(start, count);
  std::vector<std::vector<int32_t>> all;
  all.reserve(end - first);
  for (auto next = ids.begin(); first < end; ++first) {
    all.emplace_back(next, next + length[first]);
    next += length[first];
  }
  return all;
}

}  // namespace ddp
