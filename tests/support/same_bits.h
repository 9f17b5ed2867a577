// For the tests of --reproducible.
#pragma once

#include "support/photos.h"
#include "support/program.h"
#include "support/toy_text.h"

namespace ddp {

// Of ProgramTest's 103 images, a step has four micro-batches, and an epoch's last has two. Each
// ends with a short one.
inline const Words kReproducible = words(
    "--reproducible --batch_size 12 --global-batch-size 40 --max-steps 4 --log-every 1 --seed 3");

// A recipe for each family of models, between them with all that could depend on the ranks.
inline std::map<std::string, Words> recipes_of_all_models(const fs::path& folder) {
  write_file(folder / "vocab.txt", toy_vocabulary());
  write_file(folder / "text.txt", toy_text(60));
  write_members(folder / "photos", toy_photos("train/", 63));
  write_members(folder / "photos", toy_photos("test/", 30));
  const std::string sizes = " --num-layers 1 --hidden-size 16 --num-attention-heads 2";
  return {
      {"linear", words("--lr 0.05 --data_dir photos --image-size 8 --augment rrc,flip --cutmix 1")},
      {"mlp", words("--model mlp --hidden 37,9 --dropout 0.2 --opt adamw --clip-grad 0.1 "
                    "--model-ema --val-split 0.1")},
      {"cnn",
       words("--model cnn --augment crop,flip --mixup 1 --reprob 0.5 --lr 0.05 --momentum 0.9")},
      {"resnet18", words("--model resnet18 --augment flip --lr 0.01")},
      {"vit", words("--model vit --patch-size 4 --drop-path 0.2 --opt adamw" + sizes)},
      {"binary", words("--model vit --model-type extra-res --patch-size 4 --opt adamw" + sizes)},
      {"bert", words("--model bert --vocab-file vocab.txt --data-path text.txt --seq-length 16 "
                     "--split 4,1 --eval-iters 1" +
                     sizes)}};
}

// The model, and every figure of the logs that is not of the machine.
inline void expect_same_bits(const fs::path& run, const fs::path& other) {
  EXPECT_TRUE(read_file(run / "model.safetensors") == read_file(other / "model.safetensors"))
      << run;
  const auto figures = [](const fs::path& folder) {
    std::vector<nlohmann::json> lines;
    std::istringstream stream(read_file(folder / "metrics.jsonl") +
                              read_file(folder / "steps.jsonl"));
    for (std::string line; std::getline(stream, line);) {
      lines.push_back(nlohmann::json::parse(line));
      for (const char* field : {"world_size", "train_seconds", "samples_per_second",
                                "tokens_per_second", "data_wait_seconds"})
        lines.back().erase(field);
    }
    return lines;
  };
  EXPECT_EQ(figures(run), figures(other)) << run;
}

}  // namespace ddp
