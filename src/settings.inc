// Every setting, in the order of --help. A row makes its field and its flag, its key in config files,
// recipe.toml and checkpoints, and its line in the manual.
//
//   MODEL    what a model is and expects. Model files carry it, so that they need no flags.
//   RECIPE   all else that decides what a run learns. Checkpoints carry it, and one that lacks a
//            field means its default: so a default must never change.
//   RUN      how a run goes about its work.
//
// (type, name, default, what it accepts, help, and .traits or .alias as config/table.h has them).
// A default that the flag would not accept stands for "not given".
// clang-format off

GROUP("Options")
RUN(Text, config, "", not_empty, "A TOML file of flag = value; the command line beats it")

GROUP("Data")
RUN(Text, data_dir, "./data", not_empty, "Where the data is, or is to go", .traits = kRepeated, .alias = "data-path")
MODEL(Text, dataset, "mnist", one_of(dataset_names()), "What to download if it is not there, or to make up", .traits = kAllRanks)
RUN(Texts, mirror, {}, anything, "Download from this URL instead; may be repeated")
RUN(Text, subset, "", anything, "Of several data sets in one folder, such as emnist-letters", .traits = kRepeated)
RUN(Text, label_column, "", anything, "Of a CSV file: a name, first or last", .traits = kRepeated)
MODEL(Text, class_order, "natural", one_of({"natural", "torchvision"}), "How class folders are numbered: 2 before 10, or as ImageFolder sorts them", .traits = kRare)
MODEL(Ints, image_size, {}, height_and_width, "Resize the images: N, or HEIGHTxWIDTH")
MODEL(double, crop_pct, 0, within(0.1, 1.0), "Resize the short side to size / this, and crop the centre; by default 0.875 with rrc, else squash", .traits = kRare)
MODEL(Text, interpolation, "bilinear", one_of({"bilinear", "bicubic"}), "Of every resize", .traits = kRare)
MODEL(Doubles, mean, {0.5}, list_of(within(-1e6, 1e6)), "The input is (pixel/255 - mean)/std; cifar10 has its own")
MODEL(Doubles, std, {0.5}, list_of(within(1e-6, 1e6)), "Each is one number, or one a channel")
RECIPE(Text, augment, "none", augmentations, "crop (after padding by 4) or rrc (random resized crop), flip, or both, as rrc,flip", .traits = kList)
RECIPE(double, val_split, 0, fraction(), "Hold out this part of the training set, to pick the best model")
RUN(bool, stream, false, anything, "Decode while training; chosen by itself with rrc, or where the images do not fit in memory", .traits = kRare | kRepeated)
RUN(int, num_workers, -1, count_or_auto, "Threads a rank that decode while training; -1 is one a core, from 2 to 16. At most 4 a core start", .traits = kRare, .alias = "workers")
MODEL(Ints, input, {}, anything, "Channels, height and width", .traits = kNoFlag)
MODEL(Texts, class_names, {}, anything, "Empty where the labels are numbers", .traits = kNoFlag)
MODEL(double, figure_size, 0, anything, "See data/figure.h", .traits = kNoFlag)
MODEL(int, full_scale, 0, anything, "See Splits", .traits = kNoFlag)

GROUP("Augmentation, as in timm")
RECIPE(Doubles, scale, Doubles({0.08, 1}), range_within(1e-6, 1.0), "For rrc: the least and the most of an image's area", .traits = kRare | kPair)
RECIPE(Doubles, ratio, Doubles({0.75, 4.0 / 3}), range_within(1e-3, 1e3), "For rrc: the least and the most of width / height", .traits = kRare | kPair)
RECIPE(Text, train_interpolation, "", one_of({"bilinear", "bicubic"}), "For rrc; by default --interpolation", .traits = kRare)
RECIPE(double, color_jitter, 0, within(0.0, 10.0), "Vary brightness, contrast and saturation by up to this part", .traits = kRare)
RECIPE(double, reprob, 0, within(0.0, 1.0), "The probability that a box of an image is erased with noise", .traits = kRare)
RECIPE(double, mixup, 0, within(0.0, 1e3), "Blend pairs of images; the alpha of the Beta distribution", .traits = kRare)
RECIPE(double, cutmix, 0, within(0.0, 1e3), "Paste a box of one into the other; with --mixup, in half of the steps", .traits = kRare)
RUN(Text, aa, "", no_policy, "none, or DeiT's noaug: a bilinear rrc,flip and ImageNet's normalisation. RandAugment is not offered", .traits = kRare)

GROUP("Model")
MODEL(Text, model, "linear", model_or_folder(), "The architecture, or a folder with the config.json of a Hugging Face ViT")
MODEL(bool, small_stem, false, anything, "For a ResNet: a 3x3 stem that keeps the image whole")
MODEL(Ints, hidden, Ints({256, 128}), list_of(within(1, 1 << 20)), "The mlp's hidden widths")
MODEL(int, num_layers, 0, within(1, 1024), "For vit: its blocks; by default 12")
MODEL(int, hidden_size, 0, within(1, 1 << 16), "For vit: the width of a token; by default 768")
MODEL(int, num_attention_heads, 0, within(1, 1 << 16), "For vit; by default 12")
MODEL(int, patch_size, 0, within(1, 256), "For vit: the side of a patch, in pixels; by default 16")
MODEL(int, ffn_hidden_size, 0, within(1, 1 << 18), "For vit: the width within a block's MLP; by default 4 x --hidden-size", .traits = kRare)
MODEL(Text, hidden_act, "", one_of({"gelu", "gelu_new", "gelu_pytorch_tanh", "relu"}), "For vit; by default gelu, which the next two approximate by tanh", .traits = kRare)
MODEL(double, layer_norm_eps, 0, within(1e-30, 1.0), "For vit; by default 1e-6", .traits = kRare)
MODEL(bool, no_qkv_bias, false, anything, "For vit: queries, keys and values have no bias", .traits = kRare)
MODEL(Text, model_type, "", offered({"extra-res"}), "For vit: BinaryViT's student, with one-bit weights and inputs", .traits = kRare)
RUN(Text, weight_bits, "", offered({"1", "32"}), "1 with --model-type extra-res, and else 32; not needed", .traits = kRare)
RUN(Text, input_bits, "", offered({"1", "32"}), "The same", .traits = kRare)
RUN(Text, att_prob_quantizer_type, "", offered({"bit"}), "That of --model-type extra-res; not needed", .traits = kRare)
MODEL(int, classes, 0, within(1, 1 << 20), "By default, as many as the labels have")
RECIPE(double, dropout, 0, fraction(), "After each hidden linear layer's ReLU, while training")
RECIPE(double, drop_path, 0, fraction(), "For a ViT or DeiT: the last block skips a branch for this part of the samples, and earlier ones for less", .traits = kRare)
RUN(Text, init, "", not_empty, "Start from a safetensors or torch.save file, a folder with config.json, or hf-hub:OWNER/NAME", .traits = kRepeated | kAllOrNoRanks)
RECIPE(Text, teacher_model_file, "", not_empty, "Distil from this model, of any kind that --init takes", .traits = kFreeOnResume)
RECIPE(Text, teacher_model, "", model_or_folder(), "The teacher's --model, where its file does not tell", .traits = kRare | kFreeOnResume)
RECIPE(Text, freeze, "", prefixes, "Do not train the tensors whose names start with one of these; backbone is all but the head", .traits = kRare | kList)

GROUP("Training")
RECIPE(int64_t, epochs, 10, within(1, INT_MAX), "Passes over the training set", .traits = kFreeOnResume)
RECIPE(int64_t, max_steps, 0, from(1), "End after so many optimizer steps; without --epochs, the only limit", .traits = kFreeOnResume)
RECIPE(int, batch_size, 64, within(1, INT_MAX), "The micro-batch: samples that a rank takes at once", .traits = kFreeOnResume)
RECIPE(int, global_batch_size, 0, within(1, INT_MAX), "Samples a step; by default ranks x batch size. With more, ranks accumulate")
RECIPE(bool, drop_last, false, anything, "Leave out an epoch's last global batch if it is short")
RECIPE(uint64_t, seed, 0, within<uint64_t>(0, UINT64_MAX), "For the first weights, the shuffle, dropout, crops and the split")
RECIPE(bool, no_shuffle, false, anything, "Take the samples in file order")
RECIPE(Text, loss, "cross-entropy", one_of({"cross-entropy", "mse"}), "CrossEntropyLoss, or MSELoss against one-hot labels")
RECIPE(double, label_smoothing, 0, within(0.0, 1.0), "For cross-entropy")

GROUP("Optimizer")
RECIPE(Text, optimizer, "sgd", one_of({"sgd", "adam", "adamw"}), "In PyTorch's arithmetic", .alias = "opt")
RECIPE(double, lr, 0.001, within(0.0, 3e38), "Learning rate")
RECIPE(double, momentum, 0, within(0.0, 1.0), "For sgd")
RECIPE(bool, nesterov, false, anything, "For sgd with momentum")
RECIPE(Doubles, betas, Doubles({0.9, 0.999}), two_fractions, "For adam and adamw")
// With less, a weight whose gradient is zero or underflows would be divided by nothing.
RECIPE(double, eps, 1e-8, within(1e-16, 1e6), "For adam and adamw")
RECIPE(double, weight_decay, 0, within(0.0, 1e6), "L2 for sgd and adam, and decoupled for adamw")
RECIPE(bool, decay_all, true, anything, "On by default, except for transformers. With --decay-all=false, biases, norms, positions and the class token get no weight decay", .traits = kRare)
RECIPE(double, clip_grad, 0, within(0.0, 3e38), "The largest norm of the global batch's gradients; 0 is no limit")
RECIPE(Text, schedule, "constant", one_of({"constant", "cosine", "linear"}), "Of the learning rate, after the warm-up", .alias = "sched")
RECIPE(int64_t, warmup_steps, 0, from(0), "Rise to --lr over so many steps")
RECIPE(double, warmup_epochs, 0, within(0.0, 1e9), "Or over so many epochs, rounded to steps")
RECIPE(double, min_lr, 0, within(0.0, 3e38), "Where the schedule ends")
RECIPE(bool, model_ema, false, anything, "Evaluate and save a moving average of the weights", .traits = kRare)
RECIPE(double, model_ema_decay, 0.9998, fraction(), "The part of that average which each step keeps", .traits = kRare)

GROUP("Output")
RUN(Text, output_dir, "", not_empty, "By default, a new folder under runs/")
RUN(bool, overwrite, false, anything, "Replace a run that is in that folder")
RUN(Text, resume, "", not_empty, "Go on from a checkpoint file, or with auto from that folder's newest valid one")
RUN(double, time_limit, INFINITY, within(1e-6, 1e9), "Save and stop within so many seconds; by default the SLURM job's")
RUN(int64_t, checkpoint_every, 0, from(1), "Save every so many steps, as well as each epoch", .traits = kRepeated | kAllRanks)
RUN(bool, tensorboard, false, anything, "Write scalars for TensorBoard too", .traits = kRepeated)
RUN(Text, trace, "", not_empty, "Write a few steps of every rank to this file, for Perfetto", .traits = kAllOrNoRanks)
RUN(int64_t, log_every, 0, from(1), "Write the loss and learning rate to steps.jsonl every so many steps", .traits = kRepeated | kAllRanks)
RUN(int64_t, eval_every, 0, from(1), "The same, with the test and validation scores", .traits = kRepeated | kAllRanks)
RUN(int64_t, dump_batches, 0, from(0), "Write the first so many global batches to batch-STEP.safetensors", .traits = kRare | kAllRanks)

GROUP("Machine")
RUN(Text, device, "auto", one_of({"auto", "cpu", "cuda"}), "Where to compute", .traits = kRepeated | kAllRanks)
RECIPE(Text, precision, "fp32", one_of({"fp32", "tf32", "bf16"}), "On a GPU: tf32 rounds the factors of products, and bf16 is mixed precision, as under autocast")
RUN(double, bucket_mb, 25, within(0.0, 1e9), "MiB of gradients whose all-reduce starts while backward goes on", .traits = kRepeated | kAllRanks)
RUN(int, threads, 0, within(1, 1024), "For each rank; by default as many as help", .traits = kRepeated)
RUN(bool, no_sync, false, anything, "Skip the all-reduce of the gradients, to watch the replicas drift", .traits = kRepeated | kAllRanks)
RUN(bool, reference, false, anything, "The plain, slow path: no fusion, no graph, one all-reduce", .traits = kRepeated | kAllRanks)

GROUP(kRanksGroup)
RUN(Text, launcher, "auto", one_of(launcher_names()), "Whose variables give the rank")
RUN(double, timeout, 300, within(0.1, 1e6), "Longest wait for a silent rank or a streamed file, or with all ranks waiting, in seconds")
RUN(int, port, 0, within(1, 65535), "Of the rendezvous; by default from the job's id")
RUN(Text, local_rank, "", anything, "What torch.distributed.launch adds; not needed", .traits = kRare)

GROUP("For eval and predict")
RUN(Text, checkpoint, "", anything, "A model file, a checkpoint, or any model that --init takes")
RUN(bool, as_is, false, anything, "Only resize an image: do not find and redraw its figure")
RUN(bool, json, false, anything, "Print JSON, from eval, predict and check")

GROUP("For check")
RUN(double, min_bandwidth, 0, within(0.0, 1e9), "Fail below this bus bandwidth, in GB/s", .traits = kAllRanks)
RUN(double, seconds, 0, within(0.0, 1e9), "Repeat the checks for so long", .traits = kAllRanks)

GROUP(kLaunchGroup)
RUN(int, nproc_per_node, 1, count_or_gpu, "Ranks on each node: a number, or gpu for one a GPU")
RUN(int, nnodes, 0, within(1, 65536), "By default SLURM's, or 1")
RUN(int, node_rank, -1, within(0, 65535), "This node's number; by default SLURM's")
RUN(Text, master_addr, "", not_empty, "Node 0's name; by default SLURM's")
RUN(int, master_port, 0, within(1, 65535), "The same on all nodes; by default 29500")

#undef MODEL
#undef RECIPE
#undef RUN
