// From text to BERT's samples. system/bert.py holds the tokenizer against the reference.
#include <fstream>
#include <set>

#include "app/data/text/masking.h"
#include "app/data/text/raw_text.h"
#include "app/data/text/tokenize.h"
#include "app/data/text/training_history.h"
#include "engine/train/sampler.h"
#include "support/scratch.h"
#include "support/toy_text.h"

namespace ddp {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Sentences = std::vector<std::vector<int32_t>>;

class TextCorpus : public testing::Test {
 protected:
  // The .idx and the .bin.
  std::pair<std::string, std::string> tokenized(const std::string& text,
                                                const char* name = "text.txt",
                                                const TextLayout& layout = {},
                                                int threads = 1) const {
    write_file(folder_ / name, text);
    const NewCorpus made =
        tokenize_files({folder_ / name}, layout, tokenizer_, threads, folder_ / "out");
    return {read_file(made.index.handle()), read_file(made.ids.handle())};
  }

  static Corpus opened(const std::pair<std::string, std::string>& files, int vocabulary = 45) {
    return {"out", as_file(files.first), as_file(files.second), vocabulary};
  }

  // Documents with sentences of so many tokens.
  Corpus with_lengths(const std::vector<std::vector<int>>& documents) const {
    std::string text;
    for (const auto& lengths : documents) {
      for (const int length : lengths) text += std::string(length, '.') + '\n';
      text += '\n';
    }
    return opened(tokenized(text));
  }

  Scratch folder_;
  WordPiece tokenizer_{toy_vocabulary(), /*is_cased=*/false};
};

TEST_F(TextCorpus, TheFilesHaveMegatronsBytes) {
  using namespace std::string_literals;
  const auto [index, ids] = tokenized("W8s.\nw9\n\n\ue000w8 w10ing\n");
  EXPECT_EQ(ids, "\x08\0\6\0\5\0\x09\0\1\0\x0a\0\7\0"s);
  const auto i64 = [](char value) { return value + std::string(7, '\0'); };
  EXPECT_EQ(index, "MMIDIDX\0\0"s + i64(1) + '\x08' + i64(3) + i64(3) +
                       "\3\0\0\0\1\0\0\0\3\0\0\0"s + i64(0) + i64(6) + i64(8) + i64(0) + i64(2) +
                       i64(3));
  EXPECT_THAT(names_in(folder_.path()), ElementsAre("text.txt"));
}

TEST_F(TextCorpus, TextAsPeopleSaveItGivesTheSameFiles) {
  const auto clean = tokenized("w8 w9.\nW10\n\nw11\nw12\n");
  EXPECT_EQ(tokenized("w8 w9.\rW10\r\rw11\rw12\r"), clean);
  EXPECT_EQ(tokenized("\n{ \"text\": \"w8 w9.\\nW10\"}\r{\"text\": \"w11\\nw12\"}"), clean);
  EXPECT_EQ(tokenized("\xef\xbb\xbf\r\nw8\tw9 .\r\nW10 \r\n \r\n\r\nw11\r\nw12"), clean);
  EXPECT_EQ(tokenized("{\"text\": [\"w8 w9.\", \"W10\"]}\n\n{\"id\": 1, \"text\": \"w11\\nw12\"}",
                      "wiki_00"),
            clean);
  EXPECT_EQ(tokenized("\xef\xbb\xbf{ \"body\": \"w8 w9. W10\"}\r\n{\"body\": []}\r\n{\"body\": "
                      "\"w11\\n\\nw12\"}\r\n",
                      "a.JSONL", {"body", /*splits_sentences=*/true}),
            clean);
}

TEST_F(TextCorpus, Utf16IsRead) {
  using namespace std::string_literals;
  EXPECT_EQ(tokenized("\xff\xfew\0008\0\r\0\n\0w\0009\0"s), tokenized("w8\nw9"));
}

// Python's tokenizer keeps half a surrogate pair in its word, which is then unknown.
TEST_F(TextCorpus, JsonLinesAreReadAsPythonWritesThem) {
  const Corpus corpus = opened(
      tokenized(R"({"a": NaN, "b": [-Infinity, Infinity], "text": ["w8 w9\ud83d w10 \uDE00",)"
                R"( "\ud83d\ud83d\ude00 NaN \\ud83d w11"]})"));
  EXPECT_EQ(corpus.read_sentences(0, 2), (Sentences{{8, 1, 10, 1}, {1, 1, 1, 1, 11}}));
}

TEST_F(TextCorpus, WhatIsNoTextIsRefusedByItsKind) {
  EXPECT_THAT(refusal([&] { tokenized(gzip("w8"), "a.jsonl.gz"); }), HasSubstr("is compressed"));
  EXPECT_THAT(refusal([&] { tokenized("PAR1", "a.parquet"); }), HasSubstr("is a table"));
  EXPECT_THAT(refusal([&] { tokenized(std::string("w8\0\0w9", 6)); }), HasSubstr("is not UTF-8"));
  EXPECT_THAT(refusal([&] { tokenized("{\"a\": " + std::string(1'000'000, '[')); }),
              HasSubstr("text.txt:1: it is over the limit of 1000000 values"));
}

TEST_F(TextCorpus, AnIndexMayEndWithMegatronsModes) {
  const auto [index, ids] = tokenized("w8\nw9\n");
  EXPECT_EQ(opened({index + std::string(2, '\0'), ids}).read_sentences(0, 2),
            (Sentences{{8}, {9}}));
}

TEST_F(TextCorpus, AFileThatChangesWhileItIsReadIsRefused) {
  const fs::path path = folder_ / "text.txt";
  for (const std::string later : {"w8", "w8\nw7\n", "w8\nw9\nw10\n"}) {
    write_file(path, "w8\nw9\n");
    fs::last_write_time(path, fs::last_write_time(path) - std::chrono::seconds(1));
    RawText text(path);
    std::ofstream(path) << later;
    EXPECT_THAT(refusal([&] { text.take_lines(); }), HasSubstr("changed while it was read"));
  }
}

// Of 3000 training documents only some have a digest.
TEST_F(TextCorpus, TrainingDocumentsAreRecognisedWhereverTheyHaveMoved) {
  const auto numbered = [&](int first, int end) {
    std::string text;
    for (int d = first; d < end; ++d)
      text += fmt::format("w{} w{}\nw{}\n\n", 8 + d % 30, 8 + d / 30 % 30, 8 + d / 900);
    return opened(tokenized(text));
  };
  const Corpus own = numbered(0, 3100);
  TrainingHistory first("");
  first.add(own, "30,1", 3000);
  const TrainingHistory history(first.text());
  EXPECT_EQ(history.split(), "30,1");
  EXPECT_FALSE(history.overlaps(own, 3000, 3100));
  EXPECT_TRUE(history.overlaps(own, 1, 2));
  const Corpus shifted = numbered(1, 3100);
  EXPECT_FALSE(history.overlaps(shifted, 2999, 3099));
  EXPECT_TRUE(history.overlaps(shifted, 2998, 3099));
  EXPECT_TRUE(history.overlaps(shifted, 1000, 1003));
}

TEST_F(TextCorpus, ThreadsAndPiecesChangeNothing) {
  const std::string one = toy_text(7) + std::string(70'000, ' ') + "w8\n";
  std::string text;
  for (int i = 0; i < 32; ++i) text += one;
  const Corpus corpus = opened(tokenized(text, "text.txt", {}, /*threads=*/3));
  const Corpus part = opened(tokenized(one));
  ASSERT_EQ(corpus.sentences(), 32 * part.sentences());
  EXPECT_EQ(corpus.documents(), 32 * 7 + 1);
  for (int64_t first = 0; first < corpus.sentences(); first += part.sentences())
    EXPECT_EQ(corpus.read_sentences(first, first + part.sentences()),
              part.read_sentences(0, part.sentences()));
}

TEST_F(TextCorpus, BadTextIsRefusedWithItsPlaceAndLeavesNoFiles) {
  for (const auto& [text, message] : std::map<std::string, std::string>{
           {"w8\n\nw9 caf\xe9\n", "text.txt:3: byte 7 is not UTF-8"},
           {"{\"text\": \"w8\"}\n{\"text\": w8}\n", "text.txt:2: it is not JSON"},
           {"{\"text\": \"w8\xff\"}\n", "text.txt:1: it is not JSON"},
           {"{\"text\": \"w8\"}\n\n{\"body\": \"w8\"}\n", "text.txt:3: it has no key \"text\""},
           {"{\"text\": [\"w8\", 9]}\n", "text.txt:1: its \"text\" is neither a string nor a list"},
           {" \n\n", "there is no text in"}}) {
    EXPECT_THAT(refusal([&, &text = text] { tokenized(text); }), HasSubstr(message));
    EXPECT_THAT(names_in(folder_.path()), ElementsAre("text.txt"));
  }
}

TEST_F(TextCorpus, FilesThatAreCutOrNoPairAreRefused) {
  const auto files = tokenized("w8 w9\nw10\n\nw44\n");
  const auto with_byte = [&](size_t at, char value) {
    auto changed = files;
    changed.first[at] = value;
    return refusal([&] { opened(changed).read_sentences(0, 3); });
  };
  for (size_t size = 0; size < files.first.size(); ++size)
    EXPECT_THAT(refusal([&] {
                  opened({files.first.substr(0, size), files.second});
                }),
                HasSubstr("out.idx is cut"));
  EXPECT_THAT(refusal([&] {
                opened({files.first, "1234"});
              }),
              HasSubstr("8 bytes of ids, and out.bin has 4: that is cut"));
  EXPECT_THAT(refusal([&] {
                opened({files.first, files.second + "12"});
              }),
              HasSubstr("they are no pair"));
  EXPECT_THAT(refusal([&] { opened(files, 44); }), HasSubstr("the id 44 as token 3, at byte 6"));
  EXPECT_THAT(with_byte(0, 'N'), HasSubstr("does not start with MMIDIDX"));
  EXPECT_THAT(with_byte(17, 6), HasSubstr("has the type 6"));
  EXPECT_THAT(with_byte(34 + 12 + 8, 2),
              HasSubstr("the offset and the length of sentence 0 disagree"));
  EXPECT_THAT(with_byte(34 + 36 + 8, 9), HasSubstr("document 1 is to start at sentence 9 of 3"));
}

TEST_F(TextCorpus, AVocabularyIsCleanedOrRefused) {
  const auto read = [&](const std::string& text) {
    write_file(folder_ / "vocab.txt", text);
    return read_vocabulary(folder_ / "vocab.txt");
  };
  const std::string clean = "[PAD]\n[UNK]\n\n[CLS]\n[SEP]\n[MASK]\n";
  EXPECT_EQ(read("\xef\xbb\xbf[PAD]\r\n[UNK] \r\n\r\n[CLS]\r\n[SEP]\r\n[MASK]\r\n\r\n"), clean);
  EXPECT_THAT(refusal([&] { read(clean + "\xe9\n"); }),
              HasSubstr("vocab.txt:7: the line is not UTF-8"));
  EXPECT_THAT(refusal([&] { read("{\"[PAD]\": 0}"); }),
              HasSubstr("vocab.txt: the vocabulary has no line [PAD]"));
  EXPECT_THAT(refusal([&] { WordPiece(std::string(1 << 20, '\n') + clean, false); }),
              HasSubstr("over the limit of 1048576 tokens"));
}

TEST_F(TextCorpus, ALargeVocabularyGetsWideIds) {
  tokenizer_ = WordPiece(toy_vocabulary() + std::string(70'000, '\n') + "last\n", false);
  const auto files = tokenized("last w8\n");
  EXPECT_EQ(files.second.size(), 8);
  EXPECT_EQ(opened(files, tokenizer_.size()).read_sentences(0, 1), (Sentences{{70'045, 8}}));
}

TEST(SplitDocuments, IsMegatrons) {
  EXPECT_THAT(split_documents(1000, {949, 50, 1}), ElementsAre(0, 949, 999, 1000));
  EXPECT_THAT(split_documents(10, {1, 1, 1}), ElementsAre(0, 4, 7, 10));
  EXPECT_THAT(split_documents(10, {3, 1}), ElementsAre(0, 8, 10, 10));  // 2.5 goes to even
  EXPECT_THAT(split_documents(3, {0, 1, 1}), ElementsAre(0, 0, 1, 3));
}

TEST_F(TextCorpus, PassagesFollowMegatronsRules) {
  const Passages passages(
      with_lengths({{9}, {20, 1, 4, 6, 3, 3}, {3, 513, 3}, {5, 5, 5}, {512, 1}}), 0, 5, {10});
  std::vector<std::pair<int64_t, int64_t>> found(passages.count());
  for (int i = 0; i < passages.count(); ++i) found[i] = {passages[i].first, passages[i].end};
  EXPECT_THAT(found, ElementsAre(std::pair(1, 3), std::pair(3, 5), std::pair(5, 7),
                                 std::pair(10, 13), std::pair(13, 15)));
  EXPECT_EQ(passages.skipped().too_short, 1);
  EXPECT_EQ(passages.skipped().too_long, 1);
}

TEST_F(TextCorpus, PassagesCoverALongDocumentAndATenthAreShort) {
  const Passages passages(with_lengths({{2, 2}, std::vector(9000, 3)}), 1, 2, {30, 0.1, 1});
  int64_t next = 2;
  std::multiset<int> targets;
  for (int i = 0; i < passages.count(); ++i) {
    const Passage passage = passages[i];
    EXPECT_EQ(std::exchange(next, passage.end), passage.first);
    targets.insert(passage.target);
  }
  EXPECT_EQ(next, 9002);
  EXPECT_EQ(*targets.begin(), 2);
  EXPECT_NEAR(static_cast<double>(targets.count(30)) / static_cast<double>(targets.size()), 0.9,
              0.03);
}

TEST(Permuted, TakesEachOnceInAnOrderOfItsKey) {
  for (const int count : {1, 2, 63, 64, 65, 1000}) {
    std::vector<int32_t> orders[2];
    for (int i = 0; i < 2 * count; ++i)
      orders[i % 2].push_back(
          static_cast<int32_t>(permuted(i / 2, count, Random(0, Purpose::shuffle, i % 2))));
    EXPECT_THAT(std::set(orders[0].begin(), orders[0].end()),
                testing::ElementsAreArray(file_order(count)));
    EXPECT_TRUE(count < 3 || orders[0] != orders[1]);
  }
  EXPECT_GT(permuted(0, int64_t{1} << 40, Random(0, Purpose::shuffle, 0)), INT_MAX);
}

TEST_F(TextCorpus, APairIsCutAtASentenceSwappedByChanceAndShortenedAtItsLongerHalf) {
  std::map<std::vector<int32_t>, bool> pairs;
  for (int i = 0; i < 200; ++i) {
    const TextSample sample = masked_pair({{10}, {11}, {12, 13, 14}}, 4, 1e-6, tokenizer_,
                                          Random(0, Purpose::masking, i));
    EXPECT_EQ(sample.ids[sample.first_segment - 1], tokenizer_.sep);
    EXPECT_LT(sample.first_segment, 7);
    pairs[sample.ids] = sample.is_swapped;
  }
  const decltype(pairs) expected{
      {{2, 10, 3, 11, 12, 13, 3}, false}, {{2, 10, 3, 12, 13, 14, 3}, false},
      {{2, 10, 11, 3, 12, 13, 3}, false}, {{2, 10, 11, 3, 13, 14, 3}, false},
      {{2, 11, 12, 13, 3, 10, 3}, true},  {{2, 12, 13, 14, 3, 10, 3}, true},
      {{2, 12, 13, 3, 10, 11, 3}, true},  {{2, 13, 14, 3, 10, 11, 3}, true}};
  EXPECT_EQ(pairs, expected);
}

TEST_F(TextCorpus, WholeWordsAreMaskedWithMegatronsOdds) {
  Sentences sentences(2);
  for (int i = 0; i < 200; ++i)
    std::ranges::copy(i % 4 == 0 ? std::vector{9, 6} : std::vector{8},
                      std::back_inserter(sentences[i % 2]));
  std::map<std::string, double> counts;
  for (int i = 0; i < 200; ++i) {
    const TextSample sample =
        masked_pair(sentences, 250, 0.15, tokenizer_, Random(0, Purpose::masking, i));
    EXPECT_EQ(std::ranges::count(sample.labels, TextSample::kNoLabel), 253 - 37);
    for (size_t t = 1; t < sample.ids.size(); ++t) {
      const int32_t label = sample.labels[t];
      EXPECT_EQ(label == 6, sample.labels[t - 1] == 9);
      if (label < 0) continue;
      EXPECT_GT(label, 5);
      counts[sample.ids[t] == tokenizer_.mask ? "masked"
             : sample.ids[t] == label         ? "kept"
                                              : "random"] += 1.0 / (200 * 37);
      if (label != 6) ++counts[sample.labels[t - 1] < 0 ? "first words" : "later words"];
    }
  }
  EXPECT_NEAR(counts["masked"], 0.8, 0.02);
  EXPECT_NEAR(counts["kept"], 0.1, 0.015);
  EXPECT_NEAR(counts["random"], 0.1, 0.015);
  // Spans of 18/11 words, of which some touch. Single words would give 1.17.
  EXPECT_NEAR(1 + counts["later words"] / counts["first words"], 1.72, 0.1);
}

}  // namespace
}  // namespace ddp
