// A model on a hub on loopback is read as its folder is.
#include "app/data/download.h"
#include "app/util/strings.h"
#include "support/photos.h"
#include "support/program.h"
#include "support/toy_text.h"
#include "support/web_server.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::Each;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

class Hub : public ProgramTest {
 protected:
  Hub() { write_members(folder_ / "photos", toy_photos("", 20)); }

  // Serves ./model at any revision.
  std::string answer(const std::string& target) {
    const fs::path file = folder_ / "model" / fs::path(target).filename();
    const std::string commit(
        40, has_moved_on_ && target.find("/main/") != std::string::npos ? 'b' : 'a');
    const std::string header = "X-Repo-Commit: " + commit + "\r\n";
    if (!fs::exists(file)) return http_response(404, "", header);
    const std::string bytes = read_file(file);
    std::string whole = http_response(
        200, bytes,
        fmt::format("{}ETag: \"{}\"\r\nRetry-After: 0\r\n", header, hex_digest("sha256", bytes)));
    if (!is_shaky_) return whole;
    switch (times_asked_[target]++) {
      case 0:
        return http_response(429, "", "Retry-After: 0\r\n");
      case 2:
        return http_response(503, "", "Retry-After: 0\r\n");
      case 3:
        return whole.substr(0, whole.size() - 1);
      default:
        return whole;
    }
  }

  Words online(const std::string& more = "") const {
    return Words{"no_proxy=127.0.0.1", "HF_HOME=hf", "HF_ENDPOINT=" + hub_.url()} + words(more);
  }

  // A small ViT of timm's, with these keys in its config. Returns its weights.
  Tensors save_vit(const std::string& keys = R"("num_classes": 3)") const {
    Tensors weights =
        train("vit", words("--data_dir photos --model vit --num-layers 1 --hidden-size 12 "
                           "--num-attention-heads 3 --patch-size 4 --image-size 8 --max-steps 1"));
    write_members(folder_ / "model", {{"config.json", "{" + keys + R"(,
        "architecture": "vit_tiny_patch16_224", "mean": [0.5], "std": [0.5], "crop_pct": 1,
        "model_args": {"depth": 1, "embed_dim": 12, "patch_size": 4, "img_size": 8}})"}});
    save("model.safetensors", weights);
    return weights;
  }

  void save(const std::string& file, const Tensors& weights, const std::string& prefix = "") const {
    StateDict wrapped;
    put_under(prefix, lazily(weights), wrapped);
    write_file(folder_ / "model" / file, encode_safetensors({wrapped, {}}));
  }

  // Cased, although its vocabulary has no capitals, and without a vocab.txt.
  void save_bert() const {
    write_file(folder_ / "vocab.txt", toy_vocabulary());
    write_file(folder_ / "text.txt", toy_text(20));
    train(
        "model",
        words(
            "--model bert --num-layers 1 --hidden-size 8 --num-attention-heads 2 --seq-length 24 "
            "--vocab-file vocab.txt --data-path text.txt --split 1 --train-iters 1 --batch_size 2 "
            "--tokenizer-type BertWordPieceCase --device cpu"));
    nlohmann::json tokenizer;
    const std::string lines = toy_vocabulary();
    int id = 0;
    for (std::string_view rest = lines; !rest.empty(); ++id)
      tokenizer["model"]["vocab"][std::string(take_line(rest))] = id;
    write_file(folder_ / "model/tokenizer.json", tokenizer.dump());
    fs::remove(folder_ / "model/vocab.txt");
  }

  Outcome predict(const std::string& model, const Words& variables = {},
                  const std::string& input = "photos/0/0.png") const {
    Outcome outcome = run({"predict", "--json", "--checkpoint", model, input}, variables);
    EXPECT_EQ(outcome.status, 0) << outcome;
    return outcome;
  }

  std::atomic<bool> is_shaky_ = false;
  std::atomic<bool> has_moved_on_ = false;
  std::map<std::string, int> times_asked_;
  WebServer hub_{[this](const std::string& target) { return answer(target); }};
};

TEST_F(Hub, ABertIsReadAsItsFolderIsAlsoFromTheCacheAlone) {
  save_bert();
  const std::string text = "W9 [MASK]";
  const std::string expected = predict("model", {}, text).out;
  EXPECT_EQ(predict("hf-hub:own/bert", online(), text).out, expected);
  const size_t requests = hub_.requests().size();
  for (const char* more : {"", "HF_HUB_OFFLINE=1"}) {
    const Outcome cached = predict("hf-hub:own/bert", online(more), text);
    EXPECT_EQ(cached.out, expected);
    EXPECT_THAT(cached.err, Not(HasSubstr("warning")));
  }
  EXPECT_EQ(hub_.requests().size(), requests);

  // Other clients do not note all files that a model lacks.
  fs::remove_all(folder_ / "hf/hub/models--own--bert/.no_exist");
  for (const char* more : {"TRANSFORMERS_OFFLINE=1", "HF_ENDPOINT=http://127.0.0.1:1"}) {
    const Outcome cached = predict("hf-hub:own/bert", online(more), text);
    EXPECT_EQ(cached.out, expected);
    EXPECT_THAT(cached.err, HasSubstr("without any special_tokens_map.json or added_tokens.json"));
  }
  EXPECT_EQ(hub_.requests().size(), requests);

  fs::remove(folder_ / "model/tokenizer_config.json");
  EXPECT_NE(predict("model", {}, text).out, expected);
  EXPECT_EQ(predict("hf-hub:own/plain", online(), text).out, predict("model", {}, text).out);
}

TEST_F(Hub, WrappedShardedAndOtherwiseNamedWeightsLoad) {
  Tensors weights = save_vit();
  const std::string expected = predict("model").out;
  for (const char* prefix : {"_orig_mod.", "module.", "timm_model."}) {
    save("model.safetensors", weights, prefix);
    EXPECT_EQ(predict("model").out, expected) << prefix;
  }
  fs::rename(folder_ / "model/model.safetensors", folder_ / "model/mine.pth");
  EXPECT_EQ(predict("model").out, expected);

  nlohmann::json index;
  std::map<std::string, Tensors> shards;
  for (const auto& entry : weights) {
    const std::string shard = entry.first < "h" ? "one.safetensors" : "two.safetensors";
    index["weight_map"][entry.first] = shard;
    shards[shard].insert(entry);
  }
  for (const auto& [shard, tensors] : shards) save(shard, tensors);
  write_file(folder_ / "model/model.safetensors.index.json", index.dump());
  EXPECT_EQ(predict("model").out, expected);
  EXPECT_EQ(predict("hf-hub:own/vit", online()).out, expected);
  EXPECT_EQ(predict("hf-hub:own/vit", online("HF_HUB_OFFLINE=1")).out, expected);
  fs::remove(folder_ / "model/two.safetensors");
  EXPECT_THAT(one_error({run(words("download --init hf-hub:own/cut"), online())}, 2),
              HasSubstr("has no two.safetensors"));
}

TEST_F(Hub, AModelWithoutClassesGetsAHeadOrSaysThatItHasNone) {
  Tensors backbone = save_vit(R"("num_classes": 0)");
  std::erase_if(backbone, [](const auto& entry) { return entry.first.starts_with("head."); });
  save("model.safetensors", backbone, "module.");
  const Tensors trained =
      train("run", words("--init model --data_dir photos --lr 0 --max-steps 1"), mpiexec(2));
  EXPECT_THAT(trained.at("head.weight").shape, testing::ElementsAre(3, 12));
  EXPECT_EQ(trained.at("pos_embed"), backbone.at("pos_embed"));
  for (const char* command : {"eval --data_dir photos", "predict photos/0/0.png"})
    EXPECT_THAT(one_error({run(words(command) + words("--checkpoint model"))}, 2),
                HasSubstr("has no head"));
}

TEST_F(Hub, ThePreprocessorsSizeIsTheOneThatRuns) {
  save_vit();
  write_members(folder_ / "model", {{"config.json", R"({"model_type": "vit", "image_size": 8,
      "patch_size": 4, "hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 3,
      "intermediate_size": 48, "num_labels": 3})"},
                                    {"preprocessor_config.json", "{}"}});
  const std::string expected =
      run(words("predict --json --checkpoint model --image-size 16 photos/0/0.png")).out;
  EXPECT_NE(predict("model").out, expected);
  write_file(folder_ / "model/preprocessor_config.json", R"({"size": 16})");
  EXPECT_EQ(predict("model").out, expected);
}

TEST_F(Hub, ABusyHubAndABrokenDownloadAreTriedAgain) {
  save_vit();
  is_shaky_ = true;
  const Outcome outcome = predict("hf-hub:own/vit", online());
  EXPECT_EQ(outcome.out, predict("model").out);
  EXPECT_EQ(occurrences(outcome.err, "trying again"), 6) << outcome;
}

TEST_F(Hub, ARevisionMayHaveSlashesAndAModelIsOfOneCommit) {
  save_vit();
  predict("hf-hub:own/vit@refs/pr/1", online());
  EXPECT_THAT(hub_.requests(), Each(HasSubstr("/own/vit/resolve/refs%2Fpr%2F1/")));
  const fs::path cache = folder_ / "hf/hub/models--own--vit";
  const std::string commit = read_file(cache / "refs/refs/pr/1");
  predict("hf-hub:own/vit@" + commit, online("HF_HUB_OFFLINE=1"));

  write_file(cache / "refs/main", commit);
  fs::remove(cache / "snapshots" / commit / "model.safetensors");
  has_moved_on_ = true;
  predict("hf-hub:own/vit", online());
  EXPECT_THAT(hub_.requests().back(), EndsWith(commit + "/model.safetensors"));
  EXPECT_THAT(names_in(cache / "snapshots"), testing::ElementsAre(commit));
}

TEST_F(Hub, TheVariablesAreThoseOfHuggingFacesClient) {
  save_vit();
  predict("hf-hub:own/a", online("HF_TOKEN=secret HF_HUB_DISABLE_IMPLICIT_TOKEN=1"));
  EXPECT_THAT(hub_.requests(), Each(Not(HasSubstr("secret"))));
  predict("hf-hub:b",
          online("HF_TOKEN= HUGGING_FACE_HUB_TOKEN=old PLACE=fast HF_HOME=$PLACE/${PLACE}"));
  EXPECT_THAT(hub_.requests().back(), EndsWith("by Bearer old"));
  EXPECT_TRUE(fs::exists(folder_ / "fast/fast/hub/models--b/refs/main"));
}

TEST_F(Hub, NoSecretOfAnAddressIsShownOrHandedOn) {
  save_vit();
  const WebServer other(always(http_response(403, "")));
  const WebServer mirror(
      always(http_response(302, "", "Location: " + other.url() + "/?sig=secret\r\n")));
  const auto with_user = [](const WebServer& server) {
    return fmt::format("http://me:secret@127.0.0.1:{}", server.port());
  };
  const Words data = words("download --dataset mnist --data_dir new --mirror");
  for (const Outcome& outcome :
       {predict("hf-hub:own/vit", online("HF_ENDPOINT=" + with_user(hub_))),
        run(data + Words{with_user(mirror) + "/a?key=secret"}, online()),
        run(data + Words{mirror.url()},
            {"no_proxy=", "NO_PROXY=", "http_proxy=http://me:secret@127.0.0.1:x"})}) {
    EXPECT_THAT(outcome.out + outcome.err,
                AllOf(HasSubstr("***@127.0.0.1"), Not(HasSubstr("secret"))));
  }
  EXPECT_THAT(mirror.requests(),
              Contains(HasSubstr("/a/train-images-idx3-ubyte.gz?key=secret by Basic")));
  EXPECT_THAT(other.requests(), AllOf(Not(IsEmpty()), Each(Not(HasSubstr(" by ")))));
}

}  // namespace
}  // namespace ddp
