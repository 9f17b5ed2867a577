// Fine-tuning, from a folder and from a hub on loopback. system/ holds it against timm.
#include "app/data/download.h"
#include "support/photos.h"
#include "support/program.h"
#include "support/web_server.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

class Pretrained : public ProgramTest {
 protected:
  Pretrained() {
    write_members(folder_ / "photos", toy_photos("", 20));
    first_ = train(
        "first",
        words("--data_dir photos --model cnn --image-size 8 --classes 11 --max-steps 1 --seed 9"));
    write_members(folder_ / "model",
                  {{"config.json", config_.dump()},
                   {"model.safetensors", encode_safetensors({lazily(first_), {}})}});
  }

  // As the real one, it sends the weights from another server.
  WebServer::Handler hub() const {
    return [this](const std::string& target) {
      const fs::path file = folder_ / "model" / fs::path(target).filename();
      if (!target.starts_with("/own/net/resolve/main/") || !fs::exists(file))
        return http_response(404, "");
      const std::string commit = "X-Repo-Commit: " + kCommit + "\r\n";
      if (target.ends_with(".json"))
        return http_response(200, read_file(file),
                             commit + "ETag: W/\"" + std::string(40, 'b') + "\"\r\n");
      return http_response(302, "moved",
                           fmt::format("{}X-Linked-ETag: \"{}\"\r\nLocation: {}/blob\r\n", commit,
                                       hex_digest("sha256", read_file(file)), storage_.url()));
    };
  }

  Words variables() const {
    return {"no_proxy=127.0.0.1", "HF_HOME=hf", "HF_TOKEN=secret", "HF_ENDPOINT=" + hub_.url()};
  }

  inline static const std::string kCommit = std::string(40, 'a');
  nlohmann::json config_{{"architecture", "cnn"},
                         {"num_classes", 11},
                         {"pretrained_cfg",
                          {{"input_size", {3, 8, 8}},
                           {"test_input_size", {3, 9, 9}},
                           {"mean", {0.1, 0.2, 0.3}},
                           {"std", {0.4, 0.5, 0.6}},
                           {"crop_pct", 0.9},
                           {"interpolation", "bicubic"}}}};
  Tensors first_;
  std::atomic<bool> spoils_ = false;
  WebServer storage_{[this](const std::string&) {
    return http_response(200,
                         read_file(folder_ / "model/model.safetensors") + (spoils_ ? "x" : ""));
  }};
  WebServer hub_{hub()};
};

TEST_F(Pretrained, TheConfigGivesTheModelAndItsPreprocessingUnlessFlagsDo) {
  const Outcome outcome =
      run(words("--init model --data_dir photos --std 0.7 --lr 0 --epochs 1 --output-dir run"),
          mpiexec(2));
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("images of 8x8"),
                                 HasSubstr("for 11 classes, so a new one is drawn for these 3")));
  EXPECT_THAT(read_file(folder_ / "run/recipe.toml"),
              AllOf(HasSubstr("mean = [0.1, 0.2, 0.3]"), HasSubstr("std = [0.7]"),
                    HasSubstr("crop-pct = 0.9\n"), HasSubstr("'bicubic'")));
  Tensors weights = read_tensors(folder_ / "run/model.safetensors");
  EXPECT_THAT(weights.at("net.9.weight").shape, ElementsAre(3, 128));
  EXPECT_NE(weights["net.9.bias"].values[0], first_["net.9.bias"].values[0]);
  EXPECT_EQ(weights["net.7.weight"], first_["net.7.weight"]);
  EXPECT_EQ(train("again", words("--config run/recipe.toml")), weights);
}

TEST_F(Pretrained, ABackboneWithoutAHeadGetsOne) {
  const Words flags =
      words("--model resnet18 --data_dir photos --image-size 8 --max-steps 1 --lr 0");
  Tensors backbone = train("whole", flags + words("--seed 1"));
  backbone.erase("fc.weight");
  backbone["fc.1.bias"] = backbone.extract("fc.bias").mapped();
  write_file(folder_ / "backbone", encode_safetensors({lazily(backbone), {}}));
  EXPECT_THAT(run(flags + words("--init backbone --output-dir run")).err,
              HasSubstr("is missing or no single layer"));
  EXPECT_EQ(read_tensors(folder_ / "run/model.safetensors").at("conv1.weight"),
            backbone["conv1.weight"]);
}

TEST_F(Pretrained, OtherDataThanWasMeantIsNotTakenSilently) {
  EXPECT_THAT(one_error({run(words("--init model --data_dir photso"))}, 2),
              HasSubstr("no images in photso"));
  EXPECT_THAT(one_error({run(words("--data_dir train-{0..9}.tar"))}, 2), HasSubstr("is a pattern"));
  EXPECT_FALSE(fs::exists(folder_ / "photso"));
  fs::rename(folder_ / "photos/2", folder_ / "photos/cat");
  EXPECT_THAT(run(words("eval --checkpoint model --data_dir photos")).err,
              HasSubstr("these 3 are taken for its first"));
}

TEST_F(Pretrained, AConfigThatIsNotOfferedIsRefusedByName) {
  for (const auto& [change, message] : std::map<std::string, std::string>{
           {R"({"architecture": "convnext_tiny"})", "convnext_tiny not in"},
           {R"({"architecture": null})", "no `architecture`"},
           {R"({"architecture": null, "model_type": "resnet"})", "its model_type is resnet"},
           {R"({"pretrained_cfg": {"crop_mode": "border"}})", "crop_mode is border"},
           {R"({"pretrained_cfg": {"interpolation": "lanczos"}})", "lanczos not in"},
           {R"({"pretrained_cfg": {"mean": null}})", "'mean' not found"},
           {R"({"pretrained_cfg": {"mean": [0, 1]}})", "mean has 2 numbers"},
           {R"({"global_pool": "max"})", "global_pool"}}) {
    nlohmann::json config = config_;
    config.merge_patch(nlohmann::json::parse(change));
    write_file(folder_ / "model/config.json", config.dump());
    EXPECT_THAT(one_error({run(words("--init model --data_dir photos"))}, 2),
                AllOf(HasSubstr("config.json"), HasSubstr(message)));
  }
  EXPECT_THAT(one_error({run(words("--init photos"))}, 2), HasSubstr("has no config.json"));
}

TEST_F(Pretrained, ABadValueInAConfigIsNamedByItsKey) {
  const auto expect_named = [&](const char* file, nlohmann::json config, const std::string& key,
                                const nlohmann::json& value) {
    (config.contains("pretrained_cfg") ? config["pretrained_cfg"] : config)[key] = value;
    write_file(folder_ / "model" / file, config.dump());
    EXPECT_THAT(one_error({run(words("--init model --data_dir photos"))}, 2),
                HasSubstr(fmt::format("model/{}: its {}", file, key)));
  };
  const auto each = [](const char* text) {
    return nlohmann::json::parse(text).get<std::map<std::string, nlohmann::json>>();
  };
  for (const auto& [key, value] :
       each(R"({"input_size": "8", "mean": ["a"], "std": 0, "crop_pct": "all", "crop_mode": 1})"))
    expect_named("config.json", config_, key, value);
  const nlohmann::json vit{{"model_type", "vit"}};
  for (const auto& [key, value] : each(R"({"num_hidden_layers": 0, "intermediate_size": "wide",
      "hidden_act": 5, "qkv_bias": "no", "num_channels": null, "id2label": {"1": "cat"}})"))
    expect_named("config.json", vit, key, value);
  write_file(folder_ / "model/config.json", vit.dump());
  for (const auto& [key, value] :
       each(R"({"resample": "cubic", "image_mean": "grey", "image_std": 0})"))
    expect_named("preprocessor_config.json", nlohmann::json::object(), key, value);
}

TEST_F(Pretrained, OneRankDownloadsIntoTheHubsCacheAndTheTokenStaysAtHome) {
  const Words flags = words("--data_dir photos --epochs 1 --overwrite --init");
  const Tensors expected = train("run", flags + Words{"model"}, mpiexec(2));
  EXPECT_EQ(train("run", flags + Words{"hf-hub:own/net"}, variables() + mpiexec(2)), expected);
  EXPECT_THAT(hub_.requests(),
              AllOf(testing::SizeIs(4), Each(testing::EndsWith(" by Bearer secret"))));
  EXPECT_THAT(storage_.requests(), ElementsAre("GET /blob"));
  const fs::path cache = folder_ / "hf/hub/models--own--net";
  EXPECT_EQ(read_file(cache / "refs/main"), kCommit);
  EXPECT_EQ(fs::read_symlink(cache / "snapshots" / kCommit / "config.json"),
            "../../blobs/" + std::string(40, 'b'));

  EXPECT_EQ(train("again", words("--config run/recipe.toml"),
                  variables() + Words{"HF_HUB_OFFLINE=1"} + mpiexec(2)),
            expected);
  EXPECT_THAT(run(words("predict --checkpoint hf-hub:own/net photos/0/0.png"), variables()).out,
              HasSubstr("0.png: "));
  EXPECT_EQ(hub_.requests().size(), 4);
}

TEST_F(Pretrained, ADownloadThatFailsSaysWhyAndKeepsNoWeights) {
  const auto error_of = [&](const std::string& model, const Words& more = {}) {
    return one_error({run({"download", "--init", model}, variables() + more)}, 2);
  };
  EXPECT_THAT(
      error_of("hf-hub:own/net", {"HF_HUB_OFFLINE=True"}),
      AllOf(HasSubstr("HF_HUB_OFFLINE"), HasSubstr("ddp_mnist download --init hf-hub:own/net")));
  EXPECT_THAT(error_of("hf-hub:../net"), HasSubstr("Write hf-hub:OWNER/NAME"));
  EXPECT_THAT(hub_.requests(), testing::IsEmpty());
  EXPECT_THAT(error_of("hf-hub:own/other"),
              AllOf(HasSubstr("status 404"), HasSubstr("HF_TOKEN"), Not(HasSubstr("secret"))));
  spoils_ = true;
  EXPECT_THAT(error_of("hf-hub:own/net"), HasSubstr("wrong checksum"));
  EXPECT_THAT(names_in(folder_ / "hf/hub/models--own--net/blobs"),
              ElementsAre(std::string(40, 'b')));
  spoils_ = false;
  EXPECT_EQ(run(words("download --init hf-hub:own/net"), variables()).status, 0);
}

TEST_F(Pretrained, FrozenTensorsStayAndHaveNoMoments) {
  const Words flags = words(
      "--init model --data_dir photos --opt adamw --weight-decay 0.1 --epochs 1 --overwrite "
      "--freeze");
  for (const auto& [frozen, trained] : {std::pair("backbone", "9"), {"net.0,net.7", "39"}}) {
    for (const auto& [name, tensor] : train("run", flags + Words{frozen}, mpiexec(2))) {
      const bool is_trained = std::string(trained).find(name[4]) != std::string::npos;
      EXPECT_EQ(tensor != first_[name], is_trained) << name;
      EXPECT_EQ(read_tensors(folder_ / "run/checkpoint-1.safetensors")
                    .contains("optimizer.exp_avg." + name),
                is_trained);
    }
  }
  EXPECT_THAT(one_error({run(flags + Words{"net.0,layer9"})}, 2),
              HasSubstr("layer9 names no parameter"));
  EXPECT_THAT(one_error({run(flags + Words{"net"})}, 2), HasSubstr("nothing to train"));
}

TEST_F(Pretrained, TheMovingAverageIsWhatIsTestedAndSavedAndItResumes) {
  const Words flags =
      words("--model mlp --hidden 5 --classes 6 --lr 0.5 --freeze net.0.bias --batch_size 30");
  Tensors expected = train("start", flags + words("--max-steps 1 --lr 0"));
  for (const char* steps : {"1", "2"}) {
    for (const auto& [name, tensor] : train(steps, flags + Words{"--max-steps", steps})) {
      for (size_t i = 0; float& e : expected[name].values)
        e = 0.75F * e + 0.25F * tensor.values[i++];
    }
  }
  const Words averaged = flags + words("--model-ema --model-ema-decay 0.75");
  EXPECT_LE(largest_difference(train("ema", averaged + words("--max-steps 2")), expected), 1e-7);
  const auto tested = nlohmann::json::parse(
      run(words("eval --json --checkpoint ema/checkpoint-2.safetensors")).out);
  EXPECT_NEAR(tested["test_loss"], metrics("ema")[0]["test_loss"], 1e-6);
  EXPECT_EQ(tested.at("test_top5"), metrics("ema")[0].at("test_top5"));
  EXPECT_FALSE(metrics("first")[0]["test_top5"].is_null());

  train("unbroken", averaged + words("--epochs 2"), mpiexec(2));
  EXPECT_GT(train_stepwise("resumed", averaged + words("--epochs 2"), mpiexec(2)), 2);
  expect_same_run("resumed", "unbroken");
}

}  // namespace
}  // namespace ddp
