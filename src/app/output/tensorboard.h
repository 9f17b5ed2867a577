// TensorBoard's event files, as far as scalars go.
#pragma once

#include <string>

namespace ddp {

// What such a file starts with.
std::string events_header();

// An event for each line of metrics.jsonl or steps.jsonl, with `prefix` before its fields' names.
std::string events_of(const std::string& lines, const std::string& prefix);

}  // namespace ddp
