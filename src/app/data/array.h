// Arrays of numbers, as IDX and NumPy files hold them.
#pragma once

#include "app/data/dataset.h"
#include "app/data/unpack.h"

namespace ddp {

struct Array {
  std::string path{};
  std::vector<int> shape{};
  char type = 'u';  // as NumPy's: unsigned, signed ('i') or floating ('f')
  int width = 1;    // of an element, in bytes
  bool is_big_endian = true;
  bool is_column_major = false;
  Bytes elements{};

  // The size that the shape implies. It is a double, which no header can make overflow.
  double promised_bytes() const;

  // Element i in row-major order, whatever the file's.
  double operator[](size_t i) const;
};

// `images` is (count, pixels), (count, height, width), or that with channels first or last.
Dataset labelled_images(const Array& images, const Array& labels);

}  // namespace ddp
