#include "app/tasks/classification.h"

#include <algorithm>
#include <numeric>

#include "app/models/models.h"
#include "app/ops/augment.h"
#include "app/tasks/parameters_of.h"

namespace ddp {

Classification::Classification(const ModelDescription& description, const Recipe& recipe)
    : ClassificationTask({description.input[0], description.input[1], description.input[2]},
                         [description, recipe](Variable images) {
                           images.tape->seed = recipe.seed;
                           images.tape->is_frozen = frozen_by(recipe, description);
                           return architecture_of(description).forward(images, description, recipe);
                         },
                         {recipe.loss == "mse" ? Criterion::mse : Criterion::cross_entropy,
                          static_cast<float>(recipe.label_smoothing)}),
      recipe_(recipe),
      classes_(description.classes) {}

Gather Classification::gather_augmented(Tape& tape, bool of_partners) const {
  const Augment augment{.crop = recipe_.augment.starts_with("crop"),
                        .flip = recipe_.augment.ends_with("flip"),
                        .seed = recipe_.seed};
  const Gather batch = gather(tape, augment, /*is_reversed=*/of_partners);
  if (recipe_.reprob != 0) tape.run(Erase{batch, static_cast<float>(recipe_.reprob)});
  return batch;
}

Inputs Classification::inputs(Tape& tape) const {
  if (!tape.training) return ClassificationTask::inputs(tape);
  const Gather own = gather_augmented(tape, /*of_partners=*/false);
  const Variable x{own.x, &tape};
  const auto with_weights = [&](Inputs batch, Tensor mix, Tensor partners) {
    if (recipe_.class_weights == "none") return batch;
    const Variable weights = tape.like(own.labels.with_type(Tensor::f32));
    tape.run(
        WeighSamples{.labels = own.labels, .mix = mix, .partners = partners, .weights = weights});
    batch["sample_weights"] = weights;
    return batch;
  };
  if (!recipe_.mixes())
    return with_weights({{"pixel_values", x}, {"labels", {own.labels, &tape}}}, {}, {});
  const Gather partners = gather_augmented(tape, /*of_partners=*/true);
  const Tensor mix = tape.for_all_samples({DrawMix::kFields});
  const Variable mixed = tape.like(x);
  const Variable targets = tape.input({tape.micro_batch_size, classes_});
  tape.run(DrawMix{.mixup = recipe_.mixup,
                   .cutmix = recipe_.cutmix,
                   .seed = recipe_.seed,
                   .height = x.height(),
                   .width = x.width(),
                   .mix = mix});
  tape.run(MixImages{.mix = mix, .x = x, .partners = partners.x, .y = mixed});
  tape.run(MixLabels{.smoothing = static_cast<float>(recipe_.label_smoothing),
                     .mix = mix,
                     .labels = own.labels,
                     .partners = partners.labels,
                     .targets = targets});
  return with_weights({{"pixel_values", mixed}, {"labels", targets}}, mix, partners.labels);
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
