#include "app/commands/train.h"
#include "app/job/inputs.h"
#include "app/job/model_file.h"
#include "app/job/text_data.h"
#include "app/model_files/bert_files.h"
#include "app/settings/table.h"
#include "app/tasks/masked_language.h"
#include "app/tasks/parameters_of.h"
#include "engine/core/log.h"

namespace ddp {
namespace {

// All at once, and only where they would have changed something. The others get a warning.
void refuse_flags_of_images(Options options) {
  Options defaults;
  const std::vector<Setting> unchanged = flags_of(defaults);
  Texts given;
  for (size_t i = 0; const Setting& setting : flags_of(options)) {
    const bool is_changed = setting.text() != unchanged[i++].text();
    if (is_changed && setting.is(kNotForText) && options.given.contains(setting.flag()))
      given.push_back(setting.flag());
  }
  if (given.empty()) return;
  throw bad_input("--model {} reads text, and does not take {}. Leave that out.",
                  options.description.model, fmt::join(given, ", "));
}

// A model for one task, such as BertForMaskedLM, lacks the other's head.
void load_pretrained_text_model(Model& model, SavedModel saved, const RunRecord& record,
                                const std::string& path) {
  Texts added;
  for (const char* head : {"bert.pooler", "cls.predictions", "cls.seq_relationship"}) {
    if (add_missing_module(saved.weights, fmt::format("{}.", head),
                           model.random_state_dict(record.recipe.seed)))
      added.emplace_back(head);
  }
  load_weights(model, std::move(saved), record.description, path);
  if (!added.empty())
    note("--init: drawn afresh, since {} lacks them: {}", path, fmt::join(added, ", "));
}

}  // namespace

void train_on_text(World& world, Options options, TimeLimit time_limit, RunStart& start,
                   SavedModel saved) {
  world.together([&] {
    refuse_flags_of_images(options);
    if (!start.resumes()) take_defaults_of_model(options);
    check_recipe(options.recipe);
  });
  if (!start.resumes()) take_split_of_model(world, options);
  const WordPiece tokenizer = settle_tokenizer(world, options);
  settle_text_model(world, options.description, tokenizer, saved.weights);
  world.together([&] { check_model(options.description, options.recipe); });
  const TextData data(world, options, tokenizer);
  options.description.trained_on = data.trained_on(world);
  RunRecord record;
  Recipe& recipe = record.recipe;
  world.together([&] {
    data.require(TextData::train);
    record = start.record(options, data.fingerprint());
    settle_global_batch(recipe, world.size(), INT_MAX);
  });
  require_same_on_all_ranks(world, record.data + "\n" + settings_text(record.description, recipe));

  const MaskedLanguage task(record.description, recipe, tokenizer.pad);
  const int64_t evaluated = int64_t{options.eval_iters} * recipe.global_batch_size;
  const auto prepare = [&](const Replica& replica) {
    return Loaders{data.training_loader(replica, recipe.global_batch_size),
                   data.evaluation_loader(replica, TextData::validation, evaluated)};
  };
  const auto finish = [&](const Replica& replica) {
    const auto loader = data.evaluation_loader(replica, TextData::test, evaluated);
    if (!loader) return;
    const Evaluation result = evaluate(replica, task, *loader);
    world.on_root([&] {
      print_line(stdout, fmt::format("On the test part, Loss: {:.4f}{}, Accuracy: {:.4f}",
                                     result.loss, terms_text(result.terms), result.accuracy));
    });
  };
  const auto load_init = [&](Model& model) {
    load_pretrained_text_model(model, std::move(saved), record, options.init);
  };
  train(world, options, time_limit, start,
        {.task = task,
         .record = record,
         .samples = data.count(TextData::train),
         .largest_global_batch = recipe.global_batch_size,
         .facts = {.has_tokenized_corpus = names_tokenized_corpus(options.data_dir)},
         .load_init = load_init,
         .prepare = prepare,
         .files = files_for_transformers(record.description, recipe, tokenizer.pad),
         .finish = finish});
}

}  // namespace ddp
