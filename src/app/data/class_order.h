// Programs number named classes in different orders, and a file of weights rarely says which.
#pragma once

#include <string>
#include <vector>

namespace ddp {

// Sorts names, which come in natural order, as that --class-order asks.
std::vector<std::string> in_class_order(std::vector<std::string> names, const std::string& order);

// A form for comparing names, which ignores case, Unicode composition, leading zeros, and whether
// words are joined by _, - or a space.
std::string folded_name(const std::string& name);

}  // namespace ddp
