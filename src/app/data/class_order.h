// Programs number named classes in different orders, and a file of weights rarely says which.
#pragma once

#include <string>
#include <vector>

namespace ddp {

// From the natural order, in which they are read, to that of a --class-order.
std::vector<std::string> in_class_order(std::vector<std::string> names, const std::string& order);

// What stays of a name without its case, the way that it is composed, and how its words are joined.
std::string folded_name(const std::string& name);

}  // namespace ddp
