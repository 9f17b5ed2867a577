// What BERT is trained on and scored on, and the files of a corpus.
#include <csignal>
#include <fstream>
#include <thread>

#include "support/program.h"
#include "support/toy_text.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

class TextFiles : public ProgramTest {
 protected:
  TextFiles() {
    write_file(folder_ / "vocab.txt", toy_vocabulary());
    write_file(folder_ / "text.txt", toy_text(60));
  }

  static Words bert(const std::string& more) {
    return words(
        "--device cpu --model bert --num-layers 1 --hidden-size 8 --num-attention-heads 2 "
        "--seq-length 24 --vocab-file vocab.txt --data-path text.txt --split 8,1,1 --eval-iters 1 "
        "--batch_size 4 --train-iters 1 --schedule constant " +
        more);
  }

  static Words tokenize(const std::string& more = "") {
    return words("tokenize --input text.txt --vocab-file vocab.txt --output-prefix tokens/a " +
                 more);
  }

  static Words eval(const std::string& more) {
    return words("eval --json --device cpu --checkpoint out/model.safetensors " + more);
  }

  Outcome ends_with(int status, const Words& flags, const Words& launcher = {}) const {
    Outcome outcome = run(flags, launcher);
    EXPECT_EQ(outcome.status, status) << outcome;
    return outcome;
  }

  void write_swapped_vocabulary() const {
    std::string tokens = toy_vocabulary();
    write_file(folder_ / "swapped.txt", tokens.replace(tokens.find("w8\nw9"), 5, "w9\nw8"));
  }

  // Once it has a file open in that folder.
  int signalled(const Words& command, const std::string& folder, int signal) const {
    Process process(command, folder_.path());
    const auto is_writing = [&] {
      std::error_code gone;
      for (const auto& fd :
           fs::directory_iterator(fmt::format("/proc/{}/fd", process.id()), gone)) {
        const fs::path file = fs::read_symlink(fd, gone);
        if (file.parent_path().filename() == folder && fs::file_size(fd, gone) > 0 && !gone)
          return true;
      }
      return false;
    };
    for (int i = 0; i < 30'000 && !is_writing(); ++i)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    kill(process.id(), signal);
    return process.wait().status;
  }
};

TEST_F(TextFiles, ACorpusIsTrainedOnWithItsOwnTokenizerAlone) {
  ends_with(0, tokenize());
  write_swapped_vocabulary();
  const Words flags = bert("--data-path tokens/a --overwrite --save out");
  EXPECT_THAT(ends_with(2, flags + words("--vocab-file swapped.txt")).err,
              HasSubstr("tokens/a_text_sentence was tokenized with another vocabulary"));
  EXPECT_THAT(ends_with(2, flags + words("--tokenizer-type BertWordPieceCase")).err,
              HasSubstr("was tokenized with --tokenizer-type BertWordPieceLowerCase"));
  write_file(folder_ / "longer.txt", toy_vocabulary() + "w45\n");
  EXPECT_THAT(ends_with(0, flags + words("--vocab-file longer.txt")).err,
              Not(HasSubstr("warning")));

  // Another program replaces the pair, and knows nothing of the checksum.
  ends_with(0, tokenize("--vocab-file swapped.txt --output-prefix b"));
  for (const std::string suffix : {"_text_sentence.bin", "_text_sentence.idx"})
    fs::rename(folder_ / ("b" + suffix), folder_ / ("tokens/a" + suffix));
  EXPECT_THAT(ends_with(0, flags + words("--vocab-file swapped.txt")).err,
              HasSubstr("is left from another corpus"));
}

TEST_F(TextFiles, AModelKeepsItsVocabulary) {
  train("out", bert("--vocab-size 46"));
  write_swapped_vocabulary();
  for (const Words& command : {eval("--data-path text.txt"), bert("--init out"),
                               words("predict --checkpoint out [MASK]")}) {
    EXPECT_THAT(ends_with(2, command + words("--vocab-file swapped.txt")).err,
                HasSubstr("swapped.txt is not the vocabulary that the model was trained with"));
  }
  write_file(folder_ / "longer.txt", toy_vocabulary() + "w45\n");
  train("more", bert("--init out --vocab-file longer.txt"));
}

TEST_F(TextFiles, TokenizeReplacesACorpusOnlyWithOverwrite) {
  ends_with(0, tokenize());
  const fs::path ids = folder_ / "tokens/a_text_sentence.bin";
  const std::string before = read_file(ids);
  write_file(folder_ / "text.txt", toy_text(70));
  EXPECT_THAT(ends_with(2, tokenize()).err, HasSubstr("add --overwrite"));
  EXPECT_EQ(read_file(ids), before);
  ends_with(0, tokenize("--overwrite"));
  EXPECT_GT(read_file(ids).size(), before.size());
}

TEST_F(TextFiles, ASignalLeavesTheOldCorpusAndNothingElse) {
  ends_with(0, tokenize());
  const std::string before = read_file(folder_ / "tokens/a_text_sentence.bin");
  const std::string piece = toy_text(1000);
  std::ofstream long_text(folder_ / "text.txt");
  for (int i = 0; i < 400; ++i) long_text << piece;
  long_text.close();
  fs::create_directory(folder_ / "scratch");
  for (const int signal : {SIGTERM, SIGKILL}) {
    EXPECT_EQ(signalled(program_ + tokenize("--overwrite --threads 1"), "tokens", signal),
              128 + signal);
    EXPECT_THAT(names_in(folder_ / "tokens"),
                ElementsAre("a_text_sentence.bin", "a_text_sentence.idx",
                            "a_text_sentence.vocab-checksum"));
    EXPECT_EQ(read_file(folder_ / "tokens/a_text_sentence.bin"), before);
    EXPECT_NE(signalled(Words{"TMPDIR=scratch"} + program_ + bert("--train-iters 1000000"),
                        "scratch", signal),
              0);
    EXPECT_THAT(names_in(folder_ / "scratch"), ElementsAre());
  }
}

TEST_F(TextFiles, ARunWithinTheFolderOfItsTextResumes) {
  const Tensors unbroken = train("unbroken", bert("--train-iters 2"));
  for (const std::string output : {"texts/out", "texts"}) {
    fs::remove_all(folder_ / "texts");
    fs::create_directory(folder_ / "texts");
    fs::copy(folder_ / "text.txt", folder_ / "texts");
    const Words flags = bert("--data-path texts --resume auto --log-every 1 --tensorboard");
    train(output, flags);
    write_file(folder_ / "texts/slurm-12.out", "w8\nw9\n");
    EXPECT_EQ(train(output, flags + words("--train-iters 2")), unbroken) << output;
  }
}

TEST_F(TextFiles, WhatLiesInTheFolderUnusedIsNamed) {
  ends_with(0, tokenize());
  write_file(folder_ / "tokens/new.txt", toy_text(3));
  EXPECT_THAT(ends_with(0, bert("--data-path tokens")).err,
              HasSubstr("not used, as the data is tokens/a_text_sentence: tokens/new.txt\n"));
  EXPECT_THAT(
      ends_with(0, tokenize("--input tokens --output-prefix b")).err,
      HasSubstr("not used as text: tokens/a_text_sentence.bin, tokens/a_text_sentence.idx\n"));
}

TEST_F(TextFiles, MegatronsOtherNameAndItsCacheAreTaken) {
  const Tensors raw = train("raw", bert(""));
  ends_with(0, tokenize());
  for (const std::string suffix : {".bin", ".idx"})
    fs::rename(folder_ / ("tokens/a_text_sentence" + suffix),
               folder_ / ("a_text_document" + suffix));
  fs::create_directories(folder_ / "a_text_document/cache");
  for (const std::string path : {"a", "a_text_document"})
    EXPECT_EQ(train("out", bert("--overwrite --data-path " + path)), raw) << path;
  EXPECT_THAT(ends_with(2, bert("--data-path 0.3 a 0.7 b")).err, HasSubstr("no list or blend"));
}

TEST_F(TextFiles, ACorpusThatChangesEndsTheRun) {
  ends_with(0, tokenize());
  Process process(program_ + bert("--data-path tokens --train-iters 1000000 --eval-interval 1"),
                  folder_.path());
  process.wait_for_output("Step 1,");
  std::fstream(folder_ / "tokens/a_text_sentence.bin") << '\x09';
  const Outcome outcome = process.wait();
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, HasSubstr("a_text_sentence.bin changed while it was read"));
}

TEST_F(TextFiles, TrainingDocumentsAreNeverScored) {
  train("out", bert(""));
  const std::string own = ends_with(0, eval("--data-path text.txt --split 8,1,1")).out;
  EXPECT_EQ(ends_with(0, eval("--data-path text.txt")).out, own);
  EXPECT_EQ(ends_with(0, eval("--data-path text.txt --checkpoint out --seq-length 24")).out, own);
  const auto is_refused = HasSubstr("would score documents that the model was trained on");
  for (const Words& command : {eval("--data-path text.txt"), bert("--init out")}) {
    EXPECT_THAT(ends_with(2, command + words("--split 1,1")).err,
                AllOf(is_refused, HasSubstr("the model's own --split 8,1,1")));
  }

  // Fewer documents move the validation part onto training ones, and more move it away.
  write_file(folder_ / "fewer.txt", toy_text(58));
  write_file(folder_ / "more.txt", toy_text(70));
  EXPECT_THAT(ends_with(2, eval("--data-path fewer.txt")).err, is_refused);
  ends_with(0, eval("--data-path more.txt"));
  EXPECT_THAT(ends_with(0, eval("--data-path fewer.txt --split 0,1")).err,
              HasSubstr("warning: the model was trained on documents of fewer.txt"));

  // A model remembers what it was trained on before --init.
  write_file(folder_ / "other.txt", "w40\nw41\n");
  train("tuned", bert("--init out --data-path other.txt --split 1"));
  EXPECT_THAT(ends_with(2, eval("--checkpoint tuned --data-path text.txt --split 1,1")).err,
              is_refused);
}

TEST_F(TextFiles, AModelWithoutARecordTakesItsSplitFromItsCheckpoint) {
  train("out", bert(""));
  const std::string own = ends_with(0, eval("--data-path text.txt")).out;
  for (const char* name : {"out/model.safetensors", "out/checkpoint-1.safetensors"}) {
    TensorFile file = read_safetensors(as_file(read_file(folder_ / name)));
    auto description = nlohmann::json::parse(file.metadata.at("description"));
    description.erase("trained_on");
    file.metadata["description"] = description.dump();
    write_file(folder_ / name, encode_safetensors(file));
  }
  EXPECT_EQ(ends_with(0, eval("--data-path text.txt")).out, own);
  EXPECT_THAT(ends_with(2, eval("--data-path text.txt --split 1,1")).err,
              HasSubstr("the model's own --split 8,1,1"));
  write_file(folder_ / "fewer.txt", toy_text(58));
  EXPECT_THAT(ends_with(0, eval("--data-path fewer.txt")).err,
              HasSubstr("warning: fewer.txt is not the corpus that the model was trained on"));
  train("out", words("--resume auto --train-iters 2 --data-path text.txt --device cpu"));
  ends_with(2, eval("--data-path fewer.txt"));
}

TEST_F(TextFiles, AModelWithoutTheHeadOfOrderIsScoredOnItsTokens) {
  train("out", bert(""));
  const Words flags = eval("--checkpoint out --data-path text.txt --split 8,1,1");
  const auto whole = nlohmann::json::parse(ends_with(0, flags).out);
  Tensors weights = read_tensors(folder_ / "out/model.safetensors");
  std::erase_if(weights, [](const auto& entry) {
    return entry.first.starts_with("bert.pooler.") || entry.first.starts_with("cls.seq_");
  });
  write_file(folder_ / "out/model.safetensors", encode_safetensors({lazily(weights), {}}));
  const auto part = nlohmann::json::parse(ends_with(0, flags, mpiexec(2)).out);
  EXPECT_FALSE(part.contains("test_sop_loss"));
  EXPECT_NEAR(part["test_loss"], whole["test_lm_loss"], 1e-6);
  EXPECT_EQ(part["test_accuracy"], whole["test_accuracy"]);
}

}  // namespace
}  // namespace ddp
