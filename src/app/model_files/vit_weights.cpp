#include "app/model_files/vit_weights.h"

#include <fmt/format.h>

#include <regex>
#include <utility>

#include "app/data/preprocessing.h"
#include "app/model_files/lazy_tensors.h"

namespace ddp {
namespace {

LazyTensor stacked(const std::vector<LazyTensor>& parts) {
  std::vector<int64_t> shape = parts[0].shape;
  shape[0] *= std::ssize(parts);
  return tensor_of_blocks(shape, parts[0].size(), [=](int64_t part, int64_t first, auto values) {
    parts[part].read(first, values);
  });
}

void join_qkv(StateDict& weights, const std::string& attention, const std::string& kind) {
  const auto name_of = [&](const char* part) { return attention + part + kind; };
  std::vector<LazyTensor> parts;
  for (const char* part : {"query.", "key.", "value."}) {
    const auto found = weights.find(name_of(part));
    if (found == weights.end() || found->second.shape.empty()) return;
    if (!parts.empty() && found->second.shape != parts[0].shape) return;  // loading says why
    parts.push_back(found->second);
  }
  for (const char* part : {"query.", "key.", "value."}) weights.erase(name_of(part));
  weights[name_of("qkv.")] = stacked(parts);
}

// (outer, from, inner) -> (outer, to, inner)
std::vector<float> resampled(const std::vector<float>& values, int from, int to, int64_t inner) {
  const int64_t outer = std::ssize(values) / from / inner;
  std::vector<float> result(outer * to * inner);
  for (int place = 0; place < to; ++place) {
    FilterTaps taps;
    taps.place(from, to, place, /*is_bicubic=*/true);
    for (int64_t i = 0; i < outer * inner; ++i) {
      double sum = 0;
      for (int j = taps.first; const double weight : taps.weights)
        sum += weight * values[(i / inner * from + j++) * inner + i % inner];
      result[(i / inner * to + place) * inner + i % inner] = static_cast<float>(sum);
    }
  }
  return result;
}

}  // namespace

void rename_from_hugging_face(StateDict& weights) {
  const auto is_theirs = [](const auto& entry) {
    return entry.first.ends_with("embeddings.cls_token");
  };
  if (std::ranges::none_of(weights, is_theirs)) return;
  // The second of each pair of forms is that of transformers 5, in a state_dict().
  const std::vector<std::pair<std::regex, std::string>> rules{
      {std::regex(R"((^|\.)vit\.(?=embeddings|encoder|layers|layernorm|pooler))"), "$1"},
      {std::regex(R"(embeddings\.cls_token)"), "cls_token"},
      {std::regex(R"(embeddings\.position_embeddings)"), "pos_embed"},
      {std::regex(R"(embeddings\.patch_embeddings\.projection)"), "patch_embed.proj"},
      {std::regex(R"((encoder\.layer|layers)(?=\.\d))"), "blocks"},
      {std::regex("layernorm_before"), "norm1"},
      {std::regex("layernorm_after"), "norm2"},
      {std::regex("layernorm"), "norm"},
      {std::regex(R"(attention\.(attention\.query|q_proj))"), "attn.query"},
      {std::regex(R"(attention\.(attention\.key|k_proj))"), "attn.key"},
      {std::regex(R"(attention\.(attention\.value|v_proj))"), "attn.value"},
      {std::regex(R"(attention\.(output\.dense|o_proj))"), "attn.proj"},
      {std::regex(R"(intermediate\.dense)"), "mlp.fc1"},
      {std::regex(R"(output\.dense)"), "mlp.fc2"},
      {std::regex(R"(classifier(?=\.(weight|bias)$))"), "head"}};
  Texts attentions;
  StateDict renamed;
  for (auto& [old_name, tensor] : weights) {
    std::string name = old_name;
    for (const auto& [theirs, ours] : rules) {
      if (name.size() < 1000) name = std::regex_replace(name, theirs, ours);
    }
    if (name.ends_with("attn.query.weight"))
      attentions.push_back(name.substr(0, name.rfind("query")));
    renamed[name] = std::move(tensor);
  }
  weights = std::move(renamed);
  for (const std::string& attention : attentions) {
    for (const char* kind : {"weight", "bias"}) join_qkv(weights, attention, kind);
  }
}

std::string resample_positions(StateDict& weights, const Ints& trained_on, const Ints& wanted) {
  if (!weights.contains("pos_embed") || !weights.contains("patch_embed.proj.weight")) return "";
  LazyTensor& positions = weights["pos_embed"];
  const std::vector<int64_t>& filters = weights["patch_embed.proj.weight"].shape;
  if (positions.shape.size() != 3 || positions.size() == 0 || positions.shape[0] != 1 ||
      filters.size() != 4 || filters[3] < 1) {
    return "";
  }
  const auto grid_of = [&](const Ints& input) {
    return std::pair<int, int>(input[1] / filters[3], input[2] / filters[3]);
  };
  const int64_t patches = positions.shape[1] - 1;  // behind the class token
  const auto side = static_cast<int>(std::lround(std::sqrt(patches)));
  const auto [rows, cols] = grid_of(wanted);
  const auto fits = [&](const Ints& input) {
    return !input.empty() && patches == int64_t{grid_of(input).first} * grid_of(input).second;
  };
  const bool fits_as_it_is = !fits(trained_on) && fits(wanted);
  const auto [old_rows, old_cols] = fits(trained_on) ? grid_of(trained_on) : std::pair(side, side);
  if (fits_as_it_is || (old_rows == rows && old_cols == cols) || patches == 0 ||
      patches != int64_t{old_rows} * old_cols) {
    return "";
  }
  const int64_t width = positions.shape[2];
  std::vector<float> all = positions.values();
  const std::vector<float> across =
      resampled({all.begin() + width, all.end()}, old_cols, cols, width);
  all.resize(width);
  std::ranges::copy(resampled(across, old_rows, rows, cols * width), std::back_inserter(all));
  positions = tensor_of_values({1, int64_t{rows} * cols + 1, width}, std::move(all));
  return fmt::format("the positions of {}x{} patches are resampled to {}x{}", old_rows, old_cols,
                     rows, cols);
}

}  // namespace ddp
