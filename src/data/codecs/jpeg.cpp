#include <csetjmp>
#include <cstdio>  // before jpeglib.h, which needs it

// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include "data/codecs/raster.h"
#include "util/error.h"

namespace ddp {
namespace {

struct JpegReader : jpeg_error_mgr {
  jpeg_decompress_struct jpeg;
  std::jmp_buf back;
  char message[JMSG_LENGTH_MAX];

  ~JpegReader() { jpeg_destroy_decompress(&jpeg); }

  // libjpeg leaves an error by longjmp, so nothing that `step` makes may need destroying.
  template <class Step>
  void run(const Step& step) {
    if (setjmp(back) != 0) throw bad_input("{}", +message);
    step();
  }
};

}  // namespace

Raster decode_jpeg(std::string_view file) {
  JpegReader reader{};
  jpeg_decompress_struct& jpeg = reader.jpeg;
  jpeg.err = jpeg_std_error(&reader);
  reader.error_exit = [](j_common_ptr failed) {
    failed->err->format_message(failed, static_cast<JpegReader*>(failed->err)->message);
    std::longjmp(static_cast<JpegReader*>(failed->err)->back, 1);
  };
  // Of its warnings, only a file cut short leaves much of the image wrong.
  reader.emit_message = [](j_common_ptr warned, int /*level*/) {
    if (warned->err->msg_code == JWRN_JPEG_EOF) warned->err->error_exit(warned);
  };
  reader.run([&] {
    jpeg_create_decompress(&jpeg);
    jpeg_mem_src(&jpeg, reinterpret_cast<const uint8_t*>(file.data()), file.size());
    jpeg_save_markers(&jpeg, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(&jpeg, TRUE);
  });

  Raster raster(jpeg.image_height, jpeg.image_width);
  for (const auto* marker = jpeg.marker_list; marker != nullptr; marker = marker->next) {
    const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (!data.starts_with("Exif")) continue;  // XMP has the same marker
    raster.orientation = exif_orientation(data);
    raster.has_late_exif = raster.orientation != 1 && marker != jpeg.marker_list;
    break;
  }
  const bool is_ink = jpeg.num_components == 4;
  reader.run([&] {
    jpeg.out_color_space = is_ink ? JCS_CMYK : JCS_EXT_RGBA;
    jpeg_start_decompress(&jpeg);
    while (jpeg.output_scanline < jpeg.output_height) {
      uint8_t* row = &raster.rgba[4 * raster.width * jpeg.output_scanline];
      jpeg_read_scanlines(&jpeg, &row, 1);
    }
  });
  if (is_ink) {
    for (uint8_t& value : raster.rgba) value = 255 - value;  // Adobe stores it inverted
    raster.convert_from_cmyk();
  }
  return raster;
}

}  // namespace ddp
