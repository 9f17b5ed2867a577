// For a language model that predicts each next token.
#pragma once

#include "engine/nn/layers.h"
#include "engine/train/sampler.h"
#include "engine/train/task.h"

namespace ddp {

// Keeps one long text in backend memory. Sample i is its ids from i x length on, and one more.
class TokenLoader final : public Loader {
 public:
  TokenLoader(Backend& backend, const std::shared_ptr<const std::vector<uint16_t>>& ids, int length)
      : backend_(backend) {
    const size_t count = ids->empty() ? 0 : (ids->size() - 1) / length;
    if (count > INT_MAX) throw bad_input("the text has 2^31 samples or more. Make them longer.");
    ids_ = backend.place({ids, ids->data()}, ids->size() * sizeof(uint16_t));
    order_ = backend.make<int32_t>(count + 1);
    samples_ = {.inputs = static_cast<const uint8_t*>(ids_.get()),
                .order = order_.get(),
                .slots = order_.get(),
                .count = static_cast<int>(count),
                .features = length * static_cast<int>(sizeof(uint16_t))};
    set_order(file_order(samples_.count));
  }

  const Samples& samples() const override { return samples_; }
  void shuffle(uint64_t seed, int64_t epoch) override {
    set_order(shuffled_order(count(), seed, epoch));
  }

 private:
  void set_order(const std::vector<int32_t>& order) {
    if (!order.empty()) backend_.upload(order_.get(), order.data(), order.size() * sizeof(int32_t));
  }

  Backend& backend_;
  std::shared_ptr<const void> ids_;
  std::shared_ptr<int32_t> order_;
  Samples samples_;
};

// For a TrainingSetup.
std::function<Loaders(Backend&)> token_loaders(std::shared_ptr<const std::vector<uint16_t>> ids,
                                               int length);

// Its loss is the mean cross-entropy over all tokens.
class NextTokenTask final : public Task {
 public:
  // From ids, (count, length), to logits, (count, length, vocabulary).
  using Network = std::function<Variable(Variable)>;

  NextTokenTask(int length, Network network) : length_(length), network_(std::move(network)) {}

  Inputs inputs(Tape& tape) const override {
    const Variable ids = tape.input({tape.micro_batch_size, length_}, Tensor::i32);
    const Variable labels = tape.like(ids);
    tape.run(GatherTokens{.ids = ids, .labels = labels});
    return {{"input_ids", ids}, {"labels", labels}};
  }

  Tensor forward(Tape& tape) const override {
    const Inputs batch = inputs(tape);
    const Variable logits = network_(batch.at("input_ids"));
    add_loss(tape, {.weight = 1.0F / static_cast<float>(length_),
                    .logits = logits,
                    .labels = batch.at("labels")});
    return {};
  }

  Evaluation metrics(std::span<const Sums> scores, int count) const override {
    return {.loss = scores[0].first / count, .accuracy = scores[0].second / count};
  }

 private:
  int length_;
  Network network_;
};

}  // namespace ddp
