#include "app/tasks/classification.h"

#include <algorithm>
#include <numeric>

#include "app/models/models.h"
#include "app/ops/augment.h"
#include "app/tasks/parameters_of.h"

namespace ddp {

// The images and their labels.
std::pair<Variable, Variable> Classification::gather(Tape& tape, bool of_partners) const {
  const ImageShape image{description_.input[0], description_.input[1], description_.input[2]};
  const Variable x = tape.input({tape.micro_batch_size, image.height, image.width, image.channels});
  const Variable labels = tape.input({tape.micro_batch_size, 1}, Tensor::i32);
  const Gather gather{.image = image,
                      .augment = {.crop = tape.training && recipe_.augment.starts_with("crop"),
                                  .flip = tape.training && recipe_.augment.ends_with("flip"),
                                  .seed = recipe_.seed},
                      .x = x,
                      .labels = labels,
                      .is_reversed = of_partners};
  tape.run(gather);
  if (tape.training && recipe_.reprob != 0)
    tape.run(Erase{gather, static_cast<float>(recipe_.reprob)});
  return {x, labels};
}

Inputs Classification::inputs(Tape& tape) const {
  const auto [x, labels] = gather(tape, /*of_partners=*/false);
  if (!tape.training || !recipe_.mixes()) return {{"pixel_values", x}, {"labels", labels}};
  const auto [partners, their_labels] = gather(tape, /*of_partners=*/true);
  const Tensor mix = tape.like(tape.loss(), {DrawMix::kFields});
  const Variable mixed = tape.like(x);
  const Variable targets = tape.input({tape.micro_batch_size, description_.classes});
  tape.run(DrawMix{.mixup = recipe_.mixup,
                   .cutmix = recipe_.cutmix,
                   .seed = recipe_.seed,
                   .height = x.height(),
                   .width = x.width(),
                   .mix = mix});
  tape.run(MixImages{.mix = mix, .x = x, .partners = partners, .y = mixed});
  tape.run(MixLabels{.smoothing = static_cast<float>(recipe_.label_smoothing),
                     .mix = mix,
                     .labels = labels,
                     .partners = their_labels,
                     .targets = targets});
  return {{"pixel_values", mixed}, {"labels", targets}};
}

Variable Classification::logits_of(Variable images) const {
  images.tape->seed = recipe_.seed;
  images.tape->is_frozen = frozen_by(recipe_, description_);
  return architecture_of(description_).forward(images, description_, recipe_);
}

void Classification::add_label_loss(Variable logits, Tensor labels, float weight) const {
  add_loss(logits, labels,
           {recipe_.loss == "mse" ? Criterion::mse : Criterion::cross_entropy,
            static_cast<float>(recipe_.label_smoothing)},
           weight);
}

Tensor Classification::forward(Tape& tape) const {
  const Inputs batch = inputs(tape);
  const Variable logits = logits_of(batch.at("pixel_values"));
  add_label_loss(logits, batch.at("labels"));
  if (!tape.training && logits.cols() > 5)
    tape.run(
        TopK{.k = 5, .score = tape.new_score(), .logits = logits, .labels = batch.at("labels")});
  return logits;
}

Evaluation Classification::metrics(std::span<const Sums> scores, int count) const {
  return {.loss = scores[0].first / count,
          .accuracy = scores[0].second / count,
          .top5 = scores.size() > 1 ? std::optional(scores[1].second / count) : std::nullopt};
}

std::vector<float> softmax(std::span<const float> logits) {
  std::vector<float> powers(logits.begin(), logits.end());
  const float largest = std::ranges::max(powers);
  for (float& power : powers) power = std::exp(power - largest);
  const double sum = std::accumulate(powers.begin(), powers.end(), 0.0);
  for (float& power : powers) power = static_cast<float>(power / sum);
  return powers;
}

std::vector<int> ranking_of(std::span<const float> probabilities) {
  std::vector<int> ranking(probabilities.size());
  std::iota(ranking.begin(), ranking.end(), 0);
  std::ranges::stable_sort(ranking, std::greater(), [&](int i) { return probabilities[i]; });
  return ranking;
}

}  // namespace ddp
