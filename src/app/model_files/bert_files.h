// BERT's files, as Hugging Face's transformers reads and writes them.
#pragma once

#include "app/settings/settings.h"
#include "engine/core/state_dict.h"

namespace ddp {

// Gives older files' tensors today's names, and leaves out the copies of tied ones. An error's
// message continues "cannot load FILE: ".
void rename_for_bert(StateDict& weights);

// Whether they have the modules that tell the order of two passages, which BertForMaskedLM lacks.
bool can_tell_order(const StateDict& weights);

// Takes from `fresh` the tensors that start with `prefix`, if the weights have none of them.
bool add_missing_module(StateDict& weights, const std::string& prefix, StateDict fresh);

// What from_pretrained() wants beside model.safetensors, by the files' names.
// `weights` names their file, unless that is model.safetensors.
std::map<std::string, std::string> files_for_transformers(const ModelDescription& description,
                                                          const Recipe& recipe, int padding_id,
                                                          const std::string& weights = "");

}  // namespace ddp
