// The steps for images and for text, which resolve() puts in order.
#pragma once

#include "app/job/job.h"

namespace ddp {

// image_steps.cpp
void open_teacher(World& world, Job& job);
void take_deits_pipeline(Job& job);
void take_defaults_of_random_crops(Job& job);
void open_images(World& world, Job& job);
void fit_run_to_images(World& world, Job& job);
void fit_test_set_to_model(World& world, Job& job);
void take_input_from_weights(World& world, Job& job);
void check_input_to_classify(World& world, Job& job);

// text_steps.cpp
void take_split_of_model(World& world, Job& job);
void open_tokenizer(World& world, Job& job);
void take_sizes_of_tables(Job& job);
void complete_text_model(Job& job);
void open_corpus_to_train_on(World& world, Job& job);
void open_corpus_to_test_on(World& world, Job& job);
void find_blanks(Job& job);

}  // namespace ddp
