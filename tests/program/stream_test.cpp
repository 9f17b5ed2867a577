// Images that are decoded while training.
#include <csignal>
#include <regex>
#include <thread>

#include "app/data/download.h"
#include "support/photos.h"
#include "support/program.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

const Words kSmallPhotos = words("--image-size 8 --global-batch-size 10 --epochs 2 --lr 0.05");
const Words kAllAugmented =
    kSmallPhotos + words(
                       "--augment rrc,flip --color-jitter 0.3 --reprob 0.5 --mixup 0.5 --cutmix 1 "
                       "--label-smoothing 0.1 --val-split 0.1 --dump-batches 99");

class Stream : public PlainSrunTest {
 protected:
  Stream() {
    for (auto& photo : toy_photos("test/", 7)) photos_.push_back(photo);
    write_members(folder_ / "photos", photos_);
  }

  // The checksum of each batch that a run has dumped.
  Words batches(const std::string& output) const {
    Words all;
    for (const std::string& name : names_in(folder_ / output)) {
      if (name.starts_with("batch-"))
        all.push_back(hex_digest("md5", read_file(folder_ / output / name)));
    }
    return all;
  }

  Members photos_ = toy_photos("train/", 37);
};

TEST_F(Stream, GivesWhatMemoryGives) {
  for (const char* more :
       {"--augment crop,flip --val-split 0.2",
        "--crop-pct 0.8 --interpolation bicubic --mixup 1 --color-jitter 0.2 --drop-last"}) {
    const Words flags =
        kSmallPhotos + words(more) + words("--data_dir photos --dump-batches 5 --overwrite");
    const Tensors in_memory = train("memory", flags, mpiexec(2));
    EXPECT_EQ(train("streamed", flags + Words{"--stream"}, mpiexec(2)), in_memory);
    EXPECT_EQ(batches("streamed"), batches("memory"));
    EXPECT_EQ(batches("memory").size(), 5);
    EXPECT_EQ(metrics("streamed")[1]["test_loss"], metrics("memory")[1]["test_loss"]);
    EXPECT_EQ(metrics("memory")[1]["data_wait_seconds"] > 0, occurrences(more, "jitter") > 0);
    EXPECT_GT(metrics("streamed")[1]["data_wait_seconds"], 0);
  }
  const Words eval = words("eval --data_dir photos --checkpoint memory/model.safetensors");
  EXPECT_THAT(run(eval + Words{"--stream"}, mpiexec(3)).out,
              AllOf(run(eval).out, HasSubstr(" of 7)")));
}

// The ring holds a few megabytes, so here it is used many times over.
TEST_F(Stream, LargeImagesOfAnArrayGoRoundTheRing) {
  const Words flags = words("--image-size 300 --batch_size 5 --epochs 2 --lr 1e-5 --no-shuffle");
  EXPECT_EQ(train("streamed", flags + Words{"--stream"}), train("memory", flags));
  EXPECT_EQ(metrics("streamed")[1]["test_loss"], metrics("memory")[1]["test_loss"]);
}

TEST_F(Stream, GlobalBatchesAreTheSameOnAnyRanksAndWorkersAndAfterAResume) {
  const Words flags = kAllAugmented + words("--data_dir photos");
  const Tensors alone = train("alone", flags + words("--num-workers 1"));
  const Words expected = batches("alone");
  const Tensors last = read_tensors(folder_ / "alone/batch-3.safetensors");
  EXPECT_THAT(last.at("pixel_values").shape, testing::ElementsAre(4, 3, 8, 8));
  EXPECT_THAT(last.at("labels").shape, testing::ElementsAre(4, 3));
  for (const int ranks : {2, 5}) {
    EXPECT_LE(largest_difference(
                  train("many", flags + words("--num-workers 5 --batch_size 2 --overwrite"),
                        mpiexec(ranks)),
                  alone),
              1e-6);
    EXPECT_EQ(batches("many"), expected) << ranks;
  }
  EXPECT_GE(train_stepwise("resumed", flags, {}), 7);
  EXPECT_EQ(batches("resumed"), expected);
  expect_same_run("resumed", "alone");
  train("alone", flags + words("--seed 1 --dump-batches 1 --overwrite"));
  EXPECT_THAT(batches("alone"), testing::ElementsAre(Not(expected[0])));
}

TEST_F(Stream, AnArchiveOrShardsGiveWhatTheirFolderGives) {
  // The shards' samples have other names.
  const Words flags = kAllAugmented + words("--hold-out position");
  train("folder", flags + words("--data_dir photos"));
  std::map<std::string, Members> classes;
  std::map<std::string, Members> shards;
  for (size_t i = 0; const auto& [path, content] : photos_) {
    const fs::path name = path;
    classes[name.parent_path().string() + ".tar"].emplace_back(name.filename(), content);
    Members& shard = shards[fmt::format("{}-{}.tar", name.begin()->string(), i / 4)];
    shard.emplace_back(fmt::format("a.b/{}.cls", 99 - i),
                       name.parent_path().filename().string() + "\n");
    shard.emplace_back(fmt::format("a.b/{}.rgb.png", 99 - i), content);
    shard.emplace_back(fmt::format("a.b/{}.json", 99 - i++), "{}");
  }
  Members nested;
  for (const auto& [name, members] : classes)
    nested.emplace_back(name, archive_of(members, ".tar"));
  for (const auto& [name, members] : shards)
    write_members(folder_ / "shards", {{name, archive_of(members, ".tar")}});
  write_members(folder_.path(), {{"nested.tar", archive_of(nested, ".tar")},
                                 {"nested.zip", archive_of(nested, ".zip")}});
  for (const std::string suffix : {".tar", ".zip", ".tar.gz", ".tar.xz"}) {
    write_file(folder_ / ("packed" + suffix), archive_of(photos_, suffix.c_str()));
  }
  for (const std::string place : {"shards", "packed.tar", "packed.zip", "nested.tar",
                                  "packed.tar.gz", "packed.tar.xz", "nested.zip"}) {
    const Outcome outcome =
        run(flags + words("--output-dir run --overwrite --data_dir " + place), mpiexec(2));
    EXPECT_EQ(outcome.status, 0) << outcome;
    EXPECT_EQ(batches("run"), batches("folder")) << place;
    EXPECT_EQ(occurrences(outcome.err, "are copied") > 0,
              place.ends_with('z') || place == "nested.zip")
        << outcome;
    EXPECT_THAT(outcome.err, Not(HasSubstr("warning")));
  }
}

TEST_F(Stream, AShardsMistakesAreNamed) {
  const std::string png = photos_[0].second;
  write_file(folder_ / "train.tar", archive_of({{"0.cls", "1"},
                                                {"0.png", png},
                                                {"1.cls", "cat"},
                                                {"1.png", png},
                                                {"2.png", png},
                                                {"3.cls", "0"}},
                                               ".tar"));
  EXPECT_THAT(one_error({run(words("--data_dir train.tar"))}, 2),
              AllOf(HasSubstr("1.cls holds 'cat'"),
                    HasSubstr("2.png is of a sample with 1 image and 0 .cls"),
                    HasSubstr("3.cls has no image")));
}

TEST_F(Stream, ABadFileIsNamedAndTheWorkSoFarIsSaved) {
  const Words flags = kSmallPhotos + words("--data_dir photos --stream --no-shuffle --resume auto");
  train("unbroken", flags, mpiexec(2));
  for (const auto& [index, checkpoint] :
       {std::pair(25, "saved in run/checkpoint-"), {40, "checkpoint-4"}}) {
    const auto& [name, content] = photos_[index];
    write_file(folder_ / "photos" / name, content.substr(0, 60));
    const Words own = flags + words("--output-dir run");
    EXPECT_THAT(one_error(run_ranks({own, own}), 2),
                AllOf(HasSubstr(name), HasSubstr(checkpoint), HasSubstr("--resume auto")));
    EXPECT_THAT(one_error({run(words("download --stream --data_dir photos --image-size 8"))}, 2),
                HasSubstr(name));
    write_file(folder_ / "photos" / name, content);
  }
  train("run", flags, mpiexec(2));
  expect_same_run("run", "unbroken");
  fs::rename(folder_ / "photos/train/0/0.png", folder_ / "photos/train/0/0a.png");
  EXPECT_THAT(one_error({run(flags + words("--output-dir run"))}, 2),
              HasSubstr("cannot change the data"));
}

// Of 300 images, those that give the data's shape at the start are every fourth.
TEST_F(Stream, AStalledFileSystemIsNoLostRank) {
  write_members(folder_ / "more", toy_photos("train/", 300));
  write_members(folder_ / "more", toy_photos("test/", 3));
  write_file(folder_ / "stall", "");
  program_ = Words{"env", "LD_PRELOAD=" DDP_SLOW_FILES, "STALLED_FILE=/35.png"} + program_;
  const Words flags =
      kSmallPhotos +
      words("--data_dir more --stream --no-shuffle --output-dir run --resume auto --timeout 4");
  EXPECT_THAT(one_error(run_ranks({flags, flags}), 1),
              AllOf(HasSubstr("on rank 1: the file system has stalled"), HasSubstr("/35.png"),
                    HasSubstr("saved in run/checkpoint-")));

  // The signal reaches the rank that is not stalled.
  const Words patient = flags + words("--timeout 99 --time-limit 999");
  const auto ranks = start_ranks({patient, patient});
  ranks[0]->wait_for_output("resuming from");
  std::this_thread::sleep_for(std::chrono::seconds(1));
  kill(ranks[0]->id(), SIGTERM);
  for (const auto& rank : ranks) EXPECT_EQ(rank->wait().status, 75);
  EXPECT_THAT(run(patient + words("--time-limit 3 --output-dir timed")).err,
              HasSubstr("stopped by the time limit; saved"));
  fs::remove(folder_ / "stall");
  EXPECT_EQ(run(flags).status, 0);
}

TEST_F(Stream, SaysOnceWhenLoadingIsTheBottleneck) {
  const Outcome outcome =
      run(kSmallPhotos +
              words("--data_dir photos --stream --num-workers 1 --epochs 3 --output-dir run"),
          {"LD_PRELOAD=" DDP_SLOW_FILES, "SLOW_SECONDS=0.025"});
  EXPECT_EQ(occurrences(outcome.err, "loading is the bottleneck"), 1) << outcome;
  EXPECT_THAT(outcome.err, HasSubstr("The file system is slow"));
  EXPECT_GE(metrics("run")[0]["data_wait_seconds"], 0.5);
}

// A linear model on tiny crops leaves nearly all the time to decoding.
TEST_F(Stream, SaysHowManyCoresWouldKeepUp) {
  fs::create_directories(folder_ / "large/train/0");
  fs::create_directories(folder_ / "large/train/1");
  write_file(folder_ / "large/train/0/0.ppm",
             "P6 600 600 255\n" + std::string(size_t{3} * 600 * 600, 'c'));
  for (int i = 1; i < 200; ++i)
    fs::create_hard_link(folder_ / "large/train/0/0.ppm",
                         folder_ / fmt::format("large/train/{}/{}.ppm", i % 2, i));
  fs::copy(folder_ / "large/train", folder_ / "large/test",
           fs::copy_options::recursive | fs::copy_options::create_hard_links);
  Process process(program_ + words("--data_dir large --stream --image-size 8 --batch_size 2 "
                                   "--num-workers 1 --epochs 9999"),
                  folder_.path());
  process.wait_for_output("loading is the bottleneck");
  kill(process.id(), SIGTERM);
  const std::string notes = process.wait().err;
  std::smatch found;
  ASSERT_TRUE(std::regex_search(
      notes, found, std::regex(R"(gives (\d+) images .* take (\d+)\. Give each rank (\d+) cores)")))
      << notes;
  const double cores = std::stod(found[2]) / std::stod(found[1]);
  EXPECT_NEAR(std::stod(found[3]), cores, 1 + cores / 20);
}

TEST_F(Stream, FourWorkersACoreAreTheMostAndNoMoreAreAdvised) {
  const Outcome outcome =
      run(kSmallPhotos +
              words("--data_dir photos --stream --num-workers=40 --epochs 1 --output-dir run"),
          {"LD_PRELOAD=" DDP_SLOW_FILES, "SLOW_SECONDS=0.15", "OMP_NUM_THREADS=1"});
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("4 workers are the most"), Not(HasSubstr("raise"))));
}

TEST_F(Stream, IsChosenWhereImagesDoNotFitAndAResumeMayChangeToIt) {
  write_members(folder_ / "more", toy_photos("", 900));
  const Words flags = words(
      "--data_dir more --image-size 200 --batch_size 4 --lr 1e-5 --threads 1 --output-dir run "
      "--resume auto --max-steps");
  EXPECT_THAT(run(flags + Words{"1"}).err, Not(HasSubstr("while training")));
  fs::rename(folder_ / "more/0", folder_ / "more/3");
  EXPECT_THAT(one_error({run(flags + words("2 --stream"))}, 2),
              HasSubstr("cannot change the data"));
  fs::rename(folder_ / "more/3", folder_ / "more/0");
  const Outcome outcome = run(flags + Words{"2"}, {"SLURM_MEM_PER_NODE=150"});
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("decoded while training"), HasSubstr("now streamed")));
  EXPECT_LE(outcome.peak_bytes, 100 << 20);
  EXPECT_THAT(run(flags + Words{"3"}),
              testing::FieldsAre(0, HasSubstr("Epoch"), Not(HasSubstr("warning")), testing::_));
}

TEST_F(Stream, MemoryDoesNotGrowWithTheData) {
  const auto peak_with = [&](int count) {
    Members copies;
    for (int i = 0; i < count; ++i)
      copies.emplace_back(fmt::format("train/{}/image_{}.png", i % 9, i), photos_[i % 9].second);
    write_members(folder_ / "more", copies);
    const Outcome outcome = run(
        words("--data_dir more --stream --image-size 32 --model cnn --max-steps 9 --device cpu"));
    EXPECT_EQ(outcome.status, 0) << outcome;
    return static_cast<double>(outcome.peak_bytes);
  };
  const double small = peak_with(2000);
  EXPECT_LE(peak_with(20000), 1.1 * small);
}

}  // namespace
}  // namespace ddp
