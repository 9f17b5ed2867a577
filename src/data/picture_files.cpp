// PNG by libpng, and JPEG by libjpeg.
#include <png.h>

#include <algorithm>
#include <csetjmp>
#include <cstdio>  // before jpeglib.h, which needs it

// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include "data/image.h"
#include "data/unpack.h"
#include "util/memory.h"

namespace ddp {
namespace {

// Red, green, blue and opacity for each pixel.
struct Rgba {
  size_t height = 0;
  size_t width = 0;
  std::vector<uint8_t> bytes{};
  int orientation = 1;  // as Exif numbers them

  void allocate(size_t rows, size_t cols, const fs::path& path) {
    constexpr size_t kMostPixels = 1 << 27;
    if (rows * cols > kMostPixels) {
      throw bad_input("{} has more than {} pixels. Scale it down.", path.string(), kMostPixels);
    }
    require_memory(8.0 * static_cast<double>(rows * cols), path);
    bytes.resize(4 * (height = rows) * (width = cols));
  }
};

Error bad_picture(const fs::path& path, const char* cause) {
  return bad_input(
      "cannot decode {}: {}. Save it again as a grey or RGB PNG or JPEG, or remove it.",
      path.string(), cause);
}

// Phones store a photo as the sensor saw it, and its turn as tag 0x112 of a TIFF directory.
int exif_orientation(const uint8_t* bytes, size_t size) {
  std::string_view tiff(reinterpret_cast<const char*>(bytes), size);
  if (tiff.starts_with("Exif") && tiff.size() > 6) tiff.remove_prefix(6);
  if (!tiff.starts_with("II") && !tiff.starts_with("MM")) return 1;
  const auto number = [&](size_t at, size_t width) {
    size_t value = 0;
    for (size_t i = 0; at + width <= tiff.size() && i < width; ++i) {
      value = value << 8 | static_cast<uint8_t>(tiff[at + (tiff[0] == 'I' ? width - 1 - i : i)]);
    }
    return value;
  };
  const size_t directory = number(4, 4);
  for (size_t i = 0, entry = directory + 2; i < number(directory, 2); ++i, entry += 12) {
    if (number(entry, 2) == 0x112) return static_cast<int>(number(entry + 8, 2));
  }
  return 1;
}

// Some tools store values up to 255 in 16 bits. Those stay as they are, and others are scaled.
void narrow_to_bytes(std::vector<uint8_t>& bytes) {
  bool deep = false;
  for (size_t i = 0; i < bytes.size(); i += 2) deep |= i % 8 != 6 && bytes[i] != 0;
  for (size_t i = 0; i < bytes.size() / 2; ++i)
    bytes[i] = bytes[2 * i + (deep || i % 4 == 3 ? 0 : 1)];
}

// Both libraries leave an error by longjmp, so nothing made after a setjmp may need destroying.
// libpng's simpler interface would apply the file's gamma, which other readers do not.
void decode_png(std::string_view file, const fs::path& path, Rgba& image) {
  struct Reader {
    std::string_view rest;
    std::string message{};
    png_structp png = nullptr;
    png_infop info = nullptr;
    ~Reader() { png_destroy_read_struct(&png, &info, nullptr); }
  } reader{file};
  const auto fail = [](png_structp png, const char* message) {
    static_cast<Reader*>(png_get_error_ptr(png))->message = message;
    png_longjmp(png, 1);
  };
  reader.png =
      png_create_read_struct(PNG_LIBPNG_VER_STRING, &reader, fail, [](png_structp, const char*) {});
  reader.info = png_create_info_struct(reader.png);
  if (reader.info == nullptr) throw std::bad_alloc();
  if (setjmp(png_jmpbuf(reader.png)) != 0) throw bad_picture(path, reader.message.c_str());

  png_set_read_fn(reader.png, &reader.rest, [](png_structp png, png_bytep to, size_t size) {
    auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(png));
    if (size > rest.size()) png_error(png, "it is cut short");
    rest.remove_prefix(rest.copy(reinterpret_cast<char*>(to), size));
  });
  png_read_info(reader.png, reader.info);
  image.allocate(png_get_image_height(reader.png, reader.info),
                 png_get_image_width(reader.png, reader.info), path);
  const size_t depth = png_get_bit_depth(reader.png, reader.info) == 16 ? 2 : 1;
  image.bytes.resize(depth * image.bytes.size());
  png_set_expand(reader.png);
  png_set_gray_to_rgb(reader.png);
  png_set_add_alpha(reader.png, 0xffff, PNG_FILLER_AFTER);
  const size_t passes = png_set_interlace_handling(reader.png);
  png_read_update_info(reader.png, reader.info);
  for (size_t i = 0; i < passes * image.height; ++i) {
    png_read_row(reader.png, &image.bytes[i % image.height * image.width * 4 * depth], nullptr);
  }
  if (depth == 2) narrow_to_bytes(image.bytes);
  png_uint_32 size = 0;
  png_bytep exif = nullptr;
  if (png_get_eXIf_1(reader.png, reader.info, &size, &exif) != 0)
    image.orientation = exif_orientation(exif, size);
}

void decode_jpeg(std::string_view file, const fs::path& path, Rgba& image) {
  struct Errors : jpeg_error_mgr {
    std::jmp_buf back;
    char message[JMSG_LENGTH_MAX];
  } errors{};
  jpeg_decompress_struct jpeg{};
  jpeg.err = jpeg_std_error(&errors);
  errors.error_exit = [](j_common_ptr failed) {
    failed->err->format_message(failed, static_cast<Errors*>(failed->err)->message);
    std::longjmp(static_cast<Errors*>(failed->err)->back, 1);
  };
  // Of its warnings, only a file cut short leaves much of the picture wrong.
  errors.emit_message = [](j_common_ptr warned, int /*level*/) {
    if (warned->err->msg_code == JWRN_JPEG_EOF) warned->err->error_exit(warned);
  };
  const std::unique_ptr<jpeg_decompress_struct, decltype(&jpeg_destroy_decompress)> owner(
      &jpeg, jpeg_destroy_decompress);
  if (setjmp(errors.back) != 0) throw bad_picture(path, errors.message);

  jpeg_create_decompress(&jpeg);
  jpeg_mem_src(&jpeg, reinterpret_cast<const uint8_t*>(file.data()), file.size());
  jpeg_save_markers(&jpeg, JPEG_APP0 + 1, 0xffff);
  jpeg_read_header(&jpeg, TRUE);
  if (const auto* exif = jpeg.marker_list) {
    image.orientation = exif_orientation(exif->data, exif->data_length);
  }
  image.allocate(jpeg.image_height, jpeg.image_width, path);
  jpeg.out_color_space = JCS_EXT_RGBA;
  jpeg_start_decompress(&jpeg);
  while (jpeg.output_scanline < jpeg.output_height) {
    uint8_t* row = &image.bytes[4 * image.width * jpeg.output_scanline];
    jpeg_read_scanlines(&jpeg, &row, 1);
  }
}

Image upright_on(const Rgba& image, int background) {
  const int turn = image.orientation >= 1 && image.orientation <= 8 ? image.orientation : 1;
  const bool transposed = turn >= 5;
  const bool mirror_rows = turn == 3 || turn == 4 || turn == 6 || turn == 7;
  const bool mirror_cols = turn == 2 || turn == 3 || turn == 7 || turn == 8;
  Image picture{3, static_cast<int>(image.height), static_cast<int>(image.width)};
  if (transposed) std::swap(picture.height, picture.width);
  picture.pixels.resize(3 * picture.area());
  const uint8_t* from = image.bytes.data();
  for (size_t r = 0; r < image.height; ++r) {
    for (size_t c = 0; c < image.width; ++c, from += 4) {
      const size_t row = mirror_rows ? image.height - 1 - r : r;
      const size_t col = mirror_cols ? image.width - 1 - c : c;
      uint8_t* to =
          &picture.pixels[transposed ? col * image.height + row : row * image.width + col];
      for (int k = 0; k < 3; ++k) {
        to[k * picture.area()] = (from[k] * from[3] + background * (255 - from[3]) + 127) / 255;
      }
    }
  }
  return picture;
}

}  // namespace

Image read_image(const fs::path& path) {
  const Bytes file = read_unpacked(path);
  Rgba image;
  if (file.view.starts_with("\x89PNG")) {
    decode_png(file.view, path, image);
  } else if (file.view.starts_with("\xff\xd8")) {
    decode_jpeg(file.view, path, image);
  } else {
    throw bad_picture(path,
                      is_web_page(file.view) ? "it is a web page" : "it is neither PNG nor JPEG");
  }
  Image picture = upright_on(image, 255);
  // A white figure would vanish on white.
  if (std::ranges::min(picture.pixels) == 255) picture = upright_on(image, 0);
  const auto green = picture.pixels.begin() + static_cast<ptrdiff_t>(picture.area());
  const bool grey = std::equal(green, picture.pixels.end(), picture.pixels.begin());
  return with_channels(std::move(picture), grey ? 1 : 3);
}

std::string png_of(const Image& picture) {
  const int channels = picture.channels == 3 ? 3 : 1;
  std::vector<uint8_t> rows(channels * picture.area());
  for (size_t i = 0; i < rows.size(); ++i)
    rows[i] = picture.pixels[i % channels * picture.area() + i / channels];
  png_image png{};
  png.version = PNG_IMAGE_VERSION;
  png.height = picture.height;
  png.width = picture.width;
  png.format = channels == 3 ? PNG_FORMAT_RGB : PNG_FORMAT_GRAY;
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(png);
  std::string file(size, '\0');
  if (png_image_write_to_memory(&png, file.data(), &size, 0, rows.data(), 0, nullptr) == 0) {
    throw failure("libpng failed: {}", png.message);
  }
  return file.substr(0, size);
}

}  // namespace ddp
