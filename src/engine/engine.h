// All that a program needs to define a model and train it. examples/own_model.cpp shows how.
// nvcc compiles this header with the program's operations, so it includes neither JSON nor MPI.
#pragma once

#include "engine/cpu/host_loops.h"
#include "engine/nn/layers.h"
#include "engine/nn/transformer.h"
#include "engine/ops/gpu_form.h"
#include "engine/train/classification_task.h"
#include "engine/train/image_loader.h"
#include "engine/train/token_loader.h"
#include "engine/train/train_main.h"
