#include "app/settings/command_line.h"

#include "app/output/formats.h"
#include "app/settings/toml.h"
#include "support/process.h"

namespace ddp {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(Options, DefaultsAreTheTutorials) {
  const Request request = parse_command_line({});
  EXPECT_EQ(request.command, Command::train);
  EXPECT_EQ(request.data_dir, "./data");
  // A checkpoint that lacks a field means its default, so none of these may ever change.
  EXPECT_EQ(request.recipe, (Recipe{.augment = "none",
                                    .val_split = 0,
                                    .scale = {0.08, 1},
                                    .ratio = {0.75, 4.0 / 3},
                                    .color_jitter = 0,
                                    .reprob = 0,
                                    .mixup = 0,
                                    .cutmix = 0,
                                    .dropout = 0,
                                    .freeze = "",
                                    .epochs = 10,
                                    .max_steps = 0,
                                    .batch_size = 64,
                                    .global_batch_size = 0,
                                    .drop_last = false,
                                    .seed = 0,
                                    .no_shuffle = false,
                                    .loss = "cross-entropy",
                                    .label_smoothing = 0,
                                    .optimizer = "sgd",
                                    .lr = 0.001,
                                    .momentum = 0,
                                    .nesterov = false,
                                    .betas = {0.9, 0.999},
                                    .eps = 1e-8,
                                    .weight_decay = 0,
                                    .decay_all = true,
                                    .clip_grad = 0,
                                    .schedule = "constant",
                                    .warmup_steps = 0,
                                    .warmup_epochs = 0,
                                    .min_lr = 0,
                                    .model_ema = false,
                                    .model_ema_decay = 0.9998,
                                    .precision = "fp32"}));
  EXPECT_EQ(request.description.model, "linear");
}

TEST(Options, TakeDashesUnderscoresAndAliases) {
  const Request request = parse_command_line({"--batch_size", "010", "--data-path=my_data", "--opt",
                                              "adam", "--weight_decay=1e-2", "--hidden", "30, 20",
                                              "--no_shuffle", "--lr", "-1", "--lr", ".5"});
  EXPECT_EQ(request.recipe, (Recipe{.batch_size = 10,
                                    .no_shuffle = true,
                                    .optimizer = "adam",
                                    .lr = 0.5,
                                    .weight_decay = 0.01}));
  EXPECT_EQ(request.data_dir, "my_data");
  EXPECT_THAT(request.description.hidden, ElementsAre(30, 20));
}

TEST(Options, LaunchHandsOnWhatFollowsTwoDashes) {
  const Request request =
      parse_command_line({"launch", "--nproc_per_node=gpu", "--", "eval", "--checkpoint", "--a_b"});
  EXPECT_EQ(request.nproc_per_node, 0);
  EXPECT_THAT(request.operands, ElementsAre("eval", "--checkpoint", "--a_b"));
  EXPECT_THAT(refusal([] {
                parse_command_line({"launch", "--lr", "1"});
              }),
              HasSubstr("after two dashes"));
  EXPECT_THAT(refusal([] { parse_command_line({"launch", "--", "--lr", "x"}); }), HasSubstr("'x'"));
  EXPECT_THAT(refusal([] {
                parse_command_line({"launch", "--nproc-per-node", "0"});
              }),
              HasSubstr("or gpu"));
  EXPECT_THAT(refusal([] { parse_command_line({"--nnodes", "2"}); }), HasSubstr("is for launch"));
}

TEST(Options, BadOnesStillSayWhereTheRendezvousIs) {
  const Request request =
      parse_rendezvous_flags({"--lr", "x", "--port=5", "--launcher", "env", "-?"});
  EXPECT_EQ(request.port, 5);
  EXPECT_EQ(request.launcher, "env");
}

TEST(Options, MaxStepsAloneIsTheOnlyLimit) {
  EXPECT_EQ(parse_command_line({"--max-steps", "5"}).recipe.epochs, 0);
  EXPECT_EQ(parse_command_line({"--max-steps", "5", "--epochs", "2"}).recipe.epochs, 2);
}

TEST(Options, FlagsGoBeforeOrAfterTheCommand) {
  const Request request = parse_command_line({"--mirror", "a", "download", "--mirror", "b"});
  EXPECT_EQ(request.command, Command::download);
  EXPECT_THAT(request.mirror, ElementsAre("a", "b"));
  EXPECT_THAT(parse_command_line({"eval", "--help"}).help, HasSubstr("--checkpoint"));
}

TEST(Options, TakeTimmsPairsAsTwoWords) {
  EXPECT_EQ(
      parse_command_line({"--scale", ".5", "1", "--ratio", "1,2", "--augment", "flip,rrc"}).recipe,
      (Recipe{.augment = "rrc,flip", .scale = {0.5, 1}, .ratio = {1, 2}}));
}

TEST(Options, HelpAllAddsTheRareFlags) {
  EXPECT_THAT(parse_command_line({"--help"}).help, testing::Not(HasSubstr("--decay-all")));
  EXPECT_THAT(parse_command_line({"--help-all"}).help,
              testing::AllOf(HasSubstr("--decay-all"), HasSubstr("--lr")));
}

TEST(Options, ABadValueIsNamed) {
  for (const auto& bad : std::map<Words, std::string>{
           {{"--epochs", "0"}, "--epochs: '0' is not a whole number"},
           {{"--batch_size", "1.5"}, "'1.5' is not a whole number"},
           {{"--batch_size", "99999999999"}, "--batch-size"},
           {{"--seed", "-1"}, "--seed"},
           {{"--lr", "nan"}, "'nan' is not a number"},
           {{"--lr", "0,1"}, "'0,1' is not a number"},
           {{"--std", "0"}, "--std"},
           {{"--hidden", "8,,4"}, "--hidden"},
           {{"--hidden", ""}, "--hidden"},
           {{"--model", "gpt"}, "{bert,megatron-bert,cnn,linear,mlp,resnet18,"},
           {{"--output-dir", ""}, "empty"},
           {{"--epoch", "3"}, "--epoch is no flag"},
           {{"download", "--epoch", "3"}, "--epoch is no flag"},
           {{"predict"}, "predict needs a model"},
           {{"--opt", "adam", "--momentum", ".9"}, "is for sgd"},
           {{"eval"}, "--checkpoint"},
           {{"--checkpoint", "f"}, "use --init"}}) {
    EXPECT_THAT(refusal([&] { parse_command_line(bad.first); }), HasSubstr(bad.second));
  }
}

TEST(Options, ABadRecipeIsRefusedWithTheRange) {
  for (const auto& bad : std::map<Words, std::string>{
           {{"--dropout", "1"}, "--dropout: '1' is not a number from 0 to below 1"},
           {{"--val-split", "1"}, "from 0 to below 1"},
           {{"--betas", "0.9,1"}, "--betas: '1' is not a number from 0 to below 1"},
           {{"--betas", "0.9"}, "two numbers"},
           {{"--eps", "0"}, "from 1e-16 to"},
           {{"--clip-grad", "-1"}, "from 0 to"},
           {{"--label-smoothing", "1.1"}, "from 0 to 1"},
           {{"--warmup-steps", "0.5"}, "whole number from 0"},
           {{"--warmup-epochs", "-1"}, "from 0 to"},
           {{"--log-every", "0"}, "from 1 to"},
           {{"--eval-every", "0"}, "from 1 to"},
           {{"--sched", "step"}, "{constant,cosine,linear}"},
           {{"--loss", "l1"}, "{cross-entropy,mse}"},
           {{"--min-lr", "0.01"}, "from 0 to 0.001"},
           {{"--aa", "rand-m9-mstd0.5"}, "RandAugment"},
           {{"--augment", "rrc,randaugment"}, "RandAugment is not offered"},
           {{"--augment", "rrc,crop"}, "rrc,flip or none"},
           {{"--scale", "1", "0.5"}, "the lesser first"},
           {{"--interpolation", "random"}, "{bilinear,bicubic}"},
           {{"--freeze", "a,,b"}, "empty"},
           {{"--nesterov"}, "--momentum above 0"},
           {{"--warmup-steps", "1", "--warmup-epochs", "1"}, "Make one of them 0"},
           {{"--loss", "mse", "--label-smoothing", "0.1"}, "is for cross-entropy"}}) {
    EXPECT_THAT(refusal([&] { parse_command_line(bad.first); }), HasSubstr(bad.second));
  }
}

Request parse_with_config(const std::string& text, const Words& flags = {}) {
  const Scratch scratch;
  write_file(scratch / "my.toml", text);
  return parse_command_line(flags + Words{"--config", scratch / "my.toml"});
}

TEST(Config, GivesWhatTheCommandLineDoesNot) {
  const Request request = parse_with_config(
      "\xef\xbb\xbf"
      "batch_size = 32  # it's small\r\n\r\n"
      "max-steps=10_000\r\nsched = \"cosine\"\r\nlr = 0.5\r\ndrop_last = true\r\nno-shuffle = "
      "true\r\n"
      "hidden = [\r\n  30,  # [\r\n  20,\r\n]\r\nbetas = '0.5,0.75'\r\n"
      "mirror = ['a', 'b']\r\ndata_path = \"run #1, [a] = b\"",
      {"--lr", "0.25", "--drop-last=false"});
  EXPECT_EQ(request.recipe, (Recipe{.epochs = 0,
                                    .max_steps = 10000,
                                    .batch_size = 32,
                                    .no_shuffle = true,
                                    .lr = 0.25,
                                    .betas = {0.5, 0.75},
                                    .schedule = "cosine"}));
  EXPECT_THAT(request.description.hidden, ElementsAre(30, 20));
  EXPECT_THAT(request.mirror, ElementsAre("a", "b"));
  EXPECT_EQ(request.data_dir, "run #1, [a] = b");
}

TEST(Config, AMistakeIsNamedWithItsLine) {
  for (const auto& bad : std::map<std::string, std::string>{
           {"epoch = 3", ":2: epoch is no flag"},
           {"config = 'other.toml'", ":2: config is no flag"},
           {"lr = -1", ":2: --lr: '-1' is not a number from 0"},
           {"lr =", ":2: --lr: '' is not a number"},
           {"lr = 0,1", ":2: lr takes one value"},
           {"mean = 0,5", ":2: mean takes one value"},
           {"data_dir = my data", ":2: data_dir takes one value"},
           {"lr: 0.1", ":2: Error while parsing key-value pair: expected '=', saw ':'"},
           {"[train]", ":2: train is a table"},
           {"nesterov = 2", ":2: nesterov is '2'. Write true or false"},
           {"hidden = [8]\nhidden = [4]",
            ":3: Error while parsing key-value pair: cannot redefine"},
           {"opt = sgd\noptimizer = adam", ":3: optimizer is there twice"},
           {"a = 1\nb = 2", ":3: b is no flag"},
           {"hidden = [8,\nlr = 1", ":3: "},
           {"# note\rlr = x", ":3: --lr: 'x' is not"},
           {"lr = ,5", ":2: Error while parsing"},
           {"init = 'a", ":2: Error while parsing"},
           {std::string(30'000, 'a'), ":2: the line is over the limit"},
           {std::string("l\0r\0", 4), " is not UTF-8"}}) {
    EXPECT_THAT(refusal([&] { parse_with_config("seed = 1\n" + bad.first); }),
                HasSubstr("my.toml" + bad.second));
  }
}

TEST(Config, LinesOfAnArrayDoNotRunTogether) {
  EXPECT_THAT(refusal([] { parse_with_config("hidden = [\n16\n8\n]"); }), HasSubstr("my.toml:3: "));
  EXPECT_EQ(parse_with_config("lr = +0.5").recipe.lr, 0.5);
}

TEST(Config, IsTomlAndTakesBareWordsToo) {
  for (const auto& [written, meant] :
       std::map<std::string, std::string>{{R"("caf\u00e9\t")", "caf\u00e9\t"},
                                          {"'''\nit's'''", "it's"},
                                          {"/data/it's-1 # why", "/data/it's-1"},
                                          {"1.10", "1.10"},
                                          {R"("C:\data\new")", R"(C:\data\new)"},
                                          {"2026-01-02", "2026-01-02"},
                                          {"caf\u00e9", "caf\u00e9"},
                                          {"'caf\xe9'", "caf\xe9"}}) {
    EXPECT_EQ(parse_with_config("data_dir = " + written).data_dir, meant);
  }
  const Request request = parse_with_config(
      "model = mlp\r\nhidden = 256,128\nbetas = .5 .75\nseed = 18446744073709551615\nepochs = 010\n"
      "batch_size = 0x10\naugment = [crop,\n flip]\nmirror = http://a/, http://b/\nimage_size = "
      "3x4");
  EXPECT_THAT(request.description.hidden, ElementsAre(256, 128));
  EXPECT_THAT(request.description.image_size, ElementsAre(3, 4));
  EXPECT_THAT(request.mirror, ElementsAre("http://a/", "http://b/"));
  EXPECT_EQ(
      request.recipe,
      (Recipe{.augment = "crop,flip", .batch_size = 16, .seed = UINT64_MAX, .betas = {0.5, 0.75}}));
}

TEST(Config, NoListNeedsBrackets) {
  const Request request = parse_with_config(
      "split = 8,1,1 # why\r\nmean = 0.1, 0.2, 0.3\nscale = 0.5 1\nfreeze = 'a b', c\n");
  EXPECT_EQ(request.recipe, (Recipe{.scale = {0.5, 1}, .split = "8,1,1", .freeze = "a b,c"}));
  EXPECT_THAT(request.description.mean, ElementsAre(0.1, 0.2, 0.3));
}

TEST(Config, AStringOfSeveralLinesIsLeftAsItIs) {
  EXPECT_EQ(parse_with_config("data_dir = \"\"\"a\nlr = b # \\\"c\"\"\"\nseed = 1").data_dir,
            "a\nlr = b # \"c");
}

TEST(Config, AnyPathComesBack) {
  for (const std::string path :
       {"/a\nb\x1b'\"\\", "/caf\u00e9", "/caf\xe9\xff\x80", "/\uf7e9", "/'''"}) {
    EXPECT_EQ(
        parse_with_config(config_text(parse_command_line({"--data-dir", path}), {}, 1)).data_dir,
        path);
  }
}

TEST(Config, WhatARunWritesGivesItsSettingsBack) {
  const Recipe sgd{.augment = "crop",
                   .val_split = 0.04,
                   .scale = {0.3, 0.9},
                   .ratio = {0.5, 2},
                   .color_jitter = 0.11,
                   .reprob = 0.12,
                   .mixup = 0.13,
                   .cutmix = 0.14,
                   .dropout = 0.03,
                   .freeze = "a,b",
                   .epochs = 0,
                   .max_steps = 7,
                   .batch_size = 4,
                   .global_batch_size = 5,
                   .drop_last = true,
                   .seed = UINT64_MAX,
                   .no_shuffle = true,
                   .loss = "cross-entropy",
                   .label_smoothing = 0.02,
                   .optimizer = "sgd",
                   .lr = 1.0 / 3,
                   .momentum = 0.2,
                   .nesterov = true,
                   .betas = {0.4, 0.5},
                   .eps = 0.6,
                   .weight_decay = 0.3,
                   .decay_all = false,
                   .clip_grad = 0.7,
                   .schedule = "cosine",
                   .warmup_steps = 9,
                   .warmup_epochs = 0,
                   .min_lr = 0.01,
                   .model_ema = true,
                   .model_ema_decay = 0.15,
                   .precision = "tf32"};
  const Recipe adam{
      .global_batch_size = 1, .loss = "mse", .optimizer = "adam", .warmup_epochs = 1.5};
  const ModelDescription description{.dataset = "synthetic",
                                     .mean = {0.1},
                                     .std = {0.2},
                                     .model = "mlp",
                                     .hidden = {3, 2},
                                     .classes = 7};
  Request typed = parse_command_line({"--data-dir", "/it's \"#1\"", "--init", "a\\b", "--reference",
                                      "--threads", "3", "--log-every", "5", "--output-dir", "run",
                                      "--overwrite"});
  for (const Recipe& recipe : {sgd, adam}) {
    typed.description = description;
    typed.recipe = recipe;
    const Request read = parse_with_config(config_text(typed, {}, 1));
    EXPECT_EQ(read.recipe, recipe);
    EXPECT_EQ(settings_text(read.description, {}), settings_text(description, {}));
    EXPECT_EQ(read.data_dir, typed.data_dir);
    EXPECT_EQ(read.init, "a\\b");
    EXPECT_TRUE(read.reference);
    EXPECT_EQ(read.log_every, 5);
    EXPECT_EQ(read.threads, 3);
    EXPECT_EQ(read.output_dir, "");
    EXPECT_FALSE(read.overwrite);
  }
}

}  // namespace
}  // namespace ddp
