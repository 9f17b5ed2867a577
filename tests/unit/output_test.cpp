#include <fstream>

#include "app/job/model_file.h"
#include "app/output/formats.h"
#include "app/output/output_folder.h"
#include "engine/core/staged_writer.h"
#include "support/process.h"

namespace ddp {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TensorFile small_model() {
  ModelDescription description;
  description.classes = 2;
  description.input = {1, 1, 2};
  return model_file(lazily({{"w", {{2, 2}, {1, -2, 3.5, 0}}}, {"b", {{1}, {7}}}}), description);
}

// As another program would write it.
std::string foreign_file(const std::string& header, size_t data_bytes) {
  return static_cast<char>(header.size()) + std::string(7, '\0') + header +
         std::string(data_bytes, '\0');
}

TEST(Safetensors, KeepsTensorsAndMetadata) {
  const TensorFile read = decode_safetensors(encode_safetensors(small_model()));
  EXPECT_EQ(on_host(read.tensors), on_host(small_model().tensors));
  EXPECT_EQ(read.metadata, small_model().metadata);
}

// The sizes put a file's end before, at and behind the end of each of the two buffers.
TEST(Safetensors, KeepsTensorsThatFillItsBuffersSeveralTimes) {
  const auto tensors_of = [](int64_t floats) {
    std::vector<float> values(floats);
    std::iota(values.begin(), values.end(), 0.0F);
    return Tensors{{"a", {{floats}, values}}};
  };
  const auto header = std::ssize(encode_safetensors({lazily(tensors_of(200'000)), {}})) - 800'000;
  for (const int64_t halves : {1, 2, 5}) {
    for (const int more : {-1, 0, 1}) {
      const Tensors tensors =
          tensors_of((halves * int64_t{StagedWriter::kStagingBytes} / 2 - header) / 4 + more);
      EXPECT_EQ(on_host(decode_safetensors(encode_safetensors({lazily(tensors), {}})).tensors),
                tensors);
    }
  }
  for (const uint64_t full_from : {0, 600'000, 1'500'000}) {
    const WriteAt write = [&](uint64_t offset, std::string_view bytes) {
      if (offset + bytes.size() > full_from) throw failure("full");
    };
    EXPECT_THROW(write_safetensors({lazily(tensors_of(400'000)), {}}, write), Error);
  }
}

TEST(Safetensors, ASavedFileMayBeTouchedButNotChanged) {
  const Scratch scratch;
  const SavedTensors saved = RunFolder(scratch.path(), {}).save_best(small_model());
  const fs::path path = scratch / "best.safetensors";
  const auto touch = [&] {
    fs::last_write_time(path, fs::last_write_time(path) + std::chrono::seconds(5));
  };
  EXPECT_FALSE(saved.was_written_to());
  touch();
  EXPECT_TRUE(saved.was_written_to());
  EXPECT_NO_THROW(saved.require_unchanged());
  std::fstream(path).seekp(-1, std::ios::end).put('x');
  touch();
  EXPECT_THROW(saved.require_unchanged(), Error);
}

TEST(Safetensors, NoFlippedBitOrCutChangesWhatIsRead) {
  const std::string whole = encode_safetensors(small_model());
  const size_t key = whole.find("crc32");  // without it, the file is valid and has no checksum
  for (size_t i = 0; i < whole.size(); ++i) {
    refusal([&] { decode_safetensors(whole.substr(0, i)); });
    for (int bit = 0; bit < 8 && (i < key || i >= key + 5); ++bit) {
      std::string flipped = whole;
      flipped[i] = static_cast<char>(flipped[i] ^ (1 << bit));
      refusal([&] { decode_safetensors(flipped); });
    }
  }
}

TEST(Safetensors, ReadsOtherProgramsFilesOrSaysWhyNot) {
  const auto file = [](const std::string& type, const std::string& shape, int end) {
    return foreign_file(fmt::format(R"({{"w":{{"dtype":"{}","shape":{},"data_offsets":[0,{}]}}}})",
                                    type, shape, end),
                        8);
  };
  EXPECT_EQ(on_host(decode_safetensors(file("F32", "[2]", 8)).tensors).at("w"),
            (HostTensor{{2}, {0, 0}}));
  for (const auto& bad : std::map<std::string, std::string>{
           {file("I32", "[2]", 8), "w is I32, not F32, F64, F16 or BF16"},
           {file("F32", std::string(20, '[') + std::string(20, ']'), 8), "header is damaged"},
           {file("F16", "[2]", 8), "does not fit its shape"},
           {file("F32", "[3]", 8), "does not fit its shape"},
           {file("F32", "[-1,-2]", 8), "does not fit its shape"},
           {file("F32", "[4611686018427387906]", 8), "does not fit its shape"},
           {file("F32", "[3]", 12), "cut short within w"},
           {file("F32", "[1]", 4), "do not fill it exactly"},
           {file("F32", "null", 8), "header is damaged"},
           {"some other kind of file", "safetensors.torch.save_file"}}) {
    EXPECT_THAT(refusal([&] { on_host(decode_safetensors(bad.first).tensors); }),
                HasSubstr(bad.second));
  }
}

TEST(Safetensors, WidensHalfPrecisionExactly) {
  const auto read = [](const char* type, const std::vector<uint16_t>& bits) {
    std::string file =
        foreign_file(fmt::format(R"({{"w":{{"dtype":"{}","shape":[{}],"data_offsets":[0,{}]}}}})",
                                 type, bits.size(), 2 * bits.size()),
                     0);
    file.append(reinterpret_cast<const char*>(bits.data()), 2 * bits.size());
    return decode_safetensors(file).tensors.at("w").values();
  };
  EXPECT_THAT(read("F16", {0, 1, 0x03ff, 0x0400, 0x3c01, 0xc000, 0x7bff, 0xfc00, 0x7e00}),
              ElementsAre(0, 0x1p-24, 0x3ffp-24, 0x1p-14, 0x1.004p0, -2, 65504, -INFINITY,
                          testing::IsNan()));
  EXPECT_THAT(read("BF16", {0x3f81, 0xc000, 0x7f80}), ElementsAre(0x1.02p0, -2, INFINITY));
}

TEST(Formats, ACheckpointServesAsAModelFile) {
  const SavedModel model = read_model(small_model());
  RunRecord record;
  record.description = model.description.value();
  const StateDict other = lazily({{"b", {{1}, {0}}}});
  const SavedModel saved = read_model(checkpoint_file({.metadata = metadata_of(record),
                                                       .weights = model.weights,
                                                       .optimizer = other,
                                                       .best = other}));
  EXPECT_EQ(on_host(saved.weights), on_host(small_model().tensors));
  EXPECT_EQ(saved.description.value().classes, 2);
}

TEST(ModelFile, AnyPrefixIsTakenOffPyTorchsNames) {
  const auto unwrapped = [](const ModelDescription& model, const std::string& prefix,
                            const Words& names) {
    StateDict weights{{"criterion.weight", {}}};
    for (const std::string& name : names) weights[prefix + name];
    unwrap_names(weights, model);
    Words result;
    for (const auto& entry : weights) result.push_back(entry.first);
    return result;
  };
  for (const std::string prefix : {"net.", "module.net.", "_orig_mod.module.net.", "fc."}) {
    EXPECT_EQ(unwrapped({}, prefix, words("bias weight")),
              words("criterion.weight net.bias net.weight"));
    EXPECT_EQ(unwrapped({.model = "mlp", .hidden = {9}}, prefix,
                        words("0.bias 0.weight 2.bias 2.weight")),
              words("criterion.weight net.0.bias net.0.weight net.2.bias net.2.weight"));
  }
  EXPECT_THAT(unwrapped({}, "", words("bias weight")), testing::Contains("net.weight"));
  const Words two = words("a.bias a.weight b.bias b.weight");
  EXPECT_THAT(refusal([&] { unwrapped({}, "", two); }), HasSubstr(R"(["a.", "b."])"));
}

TEST(Formats, ANewerVersionOrADamagedDescriptionIsRefused) {
  TensorFile file = small_model();
  file.metadata["description"] = "{}";
  EXPECT_THAT(refusal([&] { read_model(file); }), HasSubstr("description is damaged"));
  file.metadata["format_version"] = "2";
  EXPECT_THAT(refusal([&] { read_model(file); }), HasSubstr("Use a newer ddp_mnist"));
}

TEST(Formats, ACheckpointKeepsItsRecord) {
  RunRecord record{read_model(small_model()).description.value(), {}, "some data"};
  record.recipe = {.augment = "flip",
                   .val_split = 0.04,
                   .scale = {0.3, 0.9},
                   .ratio = {0.5, 2},
                   .color_jitter = 0.11,
                   .reprob = 0.12,
                   .mixup = 0.13,
                   .cutmix = 0.14,
                   .dropout = 0.03,
                   .freeze = "a,b",
                   .epochs = 6,
                   .max_steps = 7,
                   .batch_size = 4,
                   .global_batch_size = 5,
                   .drop_last = true,
                   .seed = 8,
                   .no_shuffle = true,
                   .loss = "mse",
                   .label_smoothing = 0.02,
                   .optimizer = "adam",
                   .lr = 0.1,
                   .momentum = 0.2,
                   .nesterov = true,
                   .betas = {0.4, 0.5},
                   .eps = 0.6,
                   .weight_decay = 0.3,
                   .decay_all = false,
                   .clip_grad = 0.7,
                   .schedule = "cosine",
                   .warmup_steps = 9,
                   .warmup_epochs = 1.5,
                   .min_lr = 0.01,
                   .model_ema = true,
                   .model_ema_decay = 0.15,
                   .precision = "tf32"};
  std::vector<EpochMetrics> metrics(2);
  metrics[1].validation = {0.25, 0.75};
  const RunProgress progress{3, {7, 0.1, 9, 0, 0.3F, {1, 0, 2}, {3, 0, 4}}, 2.5, true, 1.5};
  const StateDict weights = small_model().tensors;
  const StateDict other = lazily({{"b", {{1}, {0}}}});
  for (const StateDict& best : {weights, other, StateDict()}) {
    const bool is_latest = best.size() == weights.size();
    const TensorFile file = checkpoint_file({.metadata = metadata_of(record),
                                             .metrics = metrics,
                                             .progress = progress,
                                             .weights = weights,
                                             .optimizer = other,
                                             .best = best,
                                             .best_is_latest = is_latest});
    EXPECT_EQ(file.tensors.size(), best.size() == other.size() ? 4 : 3);
    using testing::FieldsAre;
    const Checkpoint read = read_run(file);
    const auto state =
        FieldsAre(7, 0.1, 9, 0, 0.3F, ElementsAre(1, 0, 2, 0), ElementsAre(3, 0, 4, 0));
    EXPECT_THAT(read.progress, FieldsAre(3, state, 2.5, true, 1.5));
    EXPECT_THAT(file.metadata.at("progress"), HasSubstr(R"("step_apart":1.0,"step_loss")"));
    EXPECT_EQ(on_host(read.weights), on_host(weights));
    EXPECT_EQ(on_host(read.optimizer), on_host(other));
    EXPECT_EQ(on_host(read.best.value()), on_host(best));
  }
  const auto saved_and_read = [&] {
    return read_run(checkpoint_file({metadata_of(record), metrics, progress}));
  };
  const SavedRun read = saved_and_read();
  EXPECT_EQ(read.record.recipe, record.recipe);
  EXPECT_EQ(metrics_lines(read.metrics), metrics_lines(metrics));
  EXPECT_EQ(read.metrics.at(1).accuracy(), 0.75);
  EXPECT_THAT(refusal([] { read_run(small_model()); }), HasSubstr("no checkpoint"));
  record.recipe.global_batch_size = 0;
  EXPECT_THAT(refusal(saved_and_read), HasSubstr("damaged"));
}

TEST(Formats, WhatTheFirstReleaseDidNotWriteHasItsDefault) {
  TensorFile file = small_model();
  file.metadata["data"] = "some data";
  file.metadata["recipe"] =
      R"({"batch_size":64,"epochs":10,"global_batch_size":128,"lr":0.5,"max_steps":0,)"
      R"("momentum":0.0,"optimizer":"sgd","precision":"fp32","seed":0,"shuffle":true,)"
      R"("weight_decay":0.0})";
  file.metadata["metrics"] =
      R"({"device":"cpu","epoch":0,"lr":0.5,"samples_per_second":1.0,"step":2,)"
      R"("test_accuracy":0.5,"test_loss":1.0,"train_loss":2.0,"train_seconds":3.0,"world_size":2})"
      "\n";
  file.metadata["progress"] = R"({"epoch":0,"loss_sum":1.0,"position":3,"step":2})";
  const SavedRun run = read_run(file);
  EXPECT_EQ(run.record.recipe, (Recipe{.global_batch_size = 128, .lr = 0.5}));
  EXPECT_EQ(metrics_lines(run.metrics), file.metadata["metrics"]);
}

TEST(RunFolder, AppendsStepsButNotToAnEarlierRuns) {
  const Scratch scratch;
  {
    OutputFolder first(scratch.path(), {});
    first.save_recipe("first");
    first.append_step("1\n");
    fs::create_hard_link(scratch / "steps.jsonl", scratch / "reader");
    first.append_step("2\n");
    EXPECT_EQ(read_file(scratch / "reader"), "1\n2\n");
  }
  OutputFolder second(scratch.path(), {});
  second.save_recipe("second");
  EXPECT_EQ(read_file(scratch / "recipe.toml"), "first");
  for (const char* line : {"3\n", "4\n"}) second.append_step(line);
  EXPECT_EQ(read_file(scratch / "steps.jsonl"), "3\n4\n");
  EXPECT_EQ(read_file(scratch / "recipe.toml"), "second");

  fs::remove(scratch / "steps.jsonl");
  fs::create_symlink("/dev/full", scratch / "steps.jsonl");
  EXPECT_THROW(second.append_step("5\n"), Error);
}

TEST(Formats, StepLinesEndAtTheStepOrWhereTheyAreCut) {
  const std::string two = step_line({0, 3, 1, 1}) + step_line({0, 6, 1, 1});
  EXPECT_EQ(step_lines_until(two + step_line({0, 9, 1, 1}), 8), two);
  EXPECT_EQ(step_lines_until(two + R"({"epoch":0,"step":7)", 8), two);
  EXPECT_EQ(step_lines_until(two + std::string(9, '\0') + "\n", 8), two);
  EXPECT_EQ(step_lines_until(two, 2), "");
}

TEST(RunFolder, KeepsTheNewestTwoCheckpoints) {
  const Scratch scratch;
  for (RunFolder folder(scratch.path(), {}); const int step : {8, 9, 10, 10}) {
    folder.save_checkpoint(step, small_model());
  }
  EXPECT_THAT(checkpoints_in(scratch.path()), ElementsAre(scratch / "checkpoint-10.safetensors",
                                                          scratch / "checkpoint-9.safetensors"));
}

TEST(RunFolder, ReplacesARunOnlyOnceThereIsANewOne) {
  const Scratch scratch;
  write_file(scratch / "notes.txt", "");
  write_file(scratch / ".best.safetensors.0123abcd.tmp", "");
  write_file(scratch / ".probe.0123abcd.tmp", "");
  RunFolder(scratch.path(), {}).save_checkpoint(99, small_model());
  EXPECT_TRUE(RunFolder(scratch.path(), {}).holds_earlier_run());
  EXPECT_THAT(names_in(scratch.path()), ElementsAre("checkpoint-99.safetensors", "notes.txt"));
  RunFolder(scratch.path(), {}).save_best(small_model());
  EXPECT_THAT(names_in(scratch.path()), ElementsAre("best.safetensors", "notes.txt"));
}

TEST(RunFolder, WritesOnlyIntoTheFolderThatItLocked) {
  const Scratch scratch;
  RunFolder first(scratch / "run", {});
  first.save_checkpoint(1, small_model());
  fs::rename(scratch / "run", scratch / "moved");
  RunFolder second(scratch / "run", {});
  second.save_checkpoint(7, small_model());
  for (const int step : {2, 3}) first.save_checkpoint(step, small_model());
  first.append_step("3\n");
  EXPECT_EQ(first.last_good_checkpoint(),
            fs::canonical(scratch / "moved/checkpoint-3.safetensors"));
  EXPECT_THAT(names_in(scratch / "run"), ElementsAre(".lock", "checkpoint-7.safetensors"));

  for (const char* removed : {"moved", "run/.lock"}) fs::remove_all(scratch / removed);
  for (RunFolder* folder : {&first, &second}) {
    EXPECT_THAT([&] { folder->save_best(small_model()); },
                testing::ThrowsMessage<Error>(HasSubstr("was removed")));
  }
  EXPECT_THAT(names_in(scratch / "run"), ElementsAre("checkpoint-7.safetensors"));
}

TEST(FolderLock, GivesWayOnlyToALaterStartOfItsJob) {
  const Scratch scratch;
  std::optional<FolderLock> first(std::in_place, scratch.path(), LockOwner{"the first", 7, 1});
  for (const LockOwner& other : {LockOwner{}, LockOwner{"", 7, 1}, LockOwner{"", 8, 2}}) {
    EXPECT_THAT(refusal([&] { FolderLock(scratch.path(), other); }), HasSubstr("run: the first."));
  }
  const FolderLock requeued(scratch.path(), {"the second", 7, 2});
  first.reset();
  EXPECT_THAT(refusal([&] { FolderLock(scratch.path(), {}); }), HasSubstr("the second"));
}

TEST(Files, AWriteReplacesTheFileAndLeavesItsOldContentWhole) {
  const Scratch scratch;
  write_file(scratch / "file", "old");
  fs::create_hard_link(scratch / "file", scratch / "reader");
  write_file(scratch / "file", "new");
  EXPECT_EQ(read_file(scratch / "file"), "new");
  EXPECT_EQ(read_file(scratch / "reader"), "old");
}

TEST(Files, SuggestedCommandsQuotePaths) {
  EXPECT_EQ(shell_word("./data-1/x_y"), "./data-1/x_y");
  EXPECT_EQ(shell_word("it's $(x)"), R"('it'\''s $(x)')");
}

}  // namespace
}  // namespace ddp
