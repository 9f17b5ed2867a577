#include "tasks/classification.h"

#include <algorithm>

#include "models/models.h"

namespace ddp {

Tensor Classification::forward(Tape& tape) const {
  const ImageShape image{description_.input[0], description_.input[1], description_.input[2]};
  const Augment augment{tape.training && recipe_.augment.starts_with("crop"),
                        tape.training && recipe_.augment.ends_with("flip"), recipe_.seed};
  const Variable x = tape.input({tape.micro_batch_size, image.height, image.width, image.channels});
  const Tensor labels = tape.input({tape.micro_batch_size, 1}, Tensor::i32);
  tape.seed = recipe_.seed;
  tape.run(Gather{{}, image, augment, x, labels});

  const std::vector<Architecture> all = architectures();
  const auto model = std::ranges::find(all, description_.model, &Architecture::name);
  const Variable logits = all.at(model - all.begin()).forward(x, description_, recipe_);
  add_loss(logits, labels,
           {recipe_.loss == "mse" ? Criterion::mse : Criterion::cross_entropy,
            static_cast<float>(recipe_.label_smoothing)});
  return logits;
}

Answer Classification::answer(std::span<const float> logits) const {
  const std::vector<float> probabilities = softmax(logits);
  const auto likeliest = std::ranges::max_element(probabilities);
  return {static_cast<int32_t>(likeliest - probabilities.begin()), *likeliest};
}

std::vector<float> softmax(std::span<const float> logits) {
  std::vector<float> powers(logits.begin(), logits.end());
  const float largest = std::ranges::max(powers);
  double sum = 0;
  for (float& power : powers) sum += power = std::exp(power - largest);
  for (float& power : powers) power = static_cast<float>(power / sum);
  return powers;
}

}  // namespace ddp
