// The steps that resolve.cpp puts in order, by the files that have them.
#pragma once

#include "app/job/job.h"

namespace ddp {

// common_steps.cpp
void take_normalisation_of_dataset(Job& job);
void take_checkpoint(World& world, Job& job);
void refuse_flags_that_clash(const Job& job);
void open_first_weights(World& world, Job& job);
void download_inputs(World& world, Job& job);
void refuse_flags_of_other_data(const Job& job);
void take_defaults_of_model(Job& job);
void take_global_batch(World& world, Job& job);
void record_run(Job& job);
void require_same_job_on_all_ranks(World& world, const Job& job);
void choose_task(Job& job);

// image_steps.cpp
void open_teacher(World& world, Job& job);
void take_deits_pipeline(Job& job);
void take_input_of_teacher(World& world, Job& job);
void take_defaults_of_random_crops(Job& job);
void open_images(World& world, Job& job);
void fit_run_to_images(World& world, Job& job);
void fit_test_set_to_model(World& world, Job& job);
void take_input_from_weights(World& world, Job& job);
void read_images_to_classify(World& world, Job& job);

// text_steps.cpp
void take_split_of_model(World& world, Job& job);
void open_tokenizer(World& world, Job& job);
void take_sizes_of_tables(Job& job);
void complete_text_model(Job& job);
void open_corpus_to_train_on(World& world, Job& job);
void open_corpus_to_test_on(World& world, Job& job);
void find_blanks(Job& job);

}  // namespace ddp
