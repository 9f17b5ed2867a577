#include "fuzz/parsers.h"

#include <sys/mman.h>

#include <algorithm>

#include "cli/config.h"
#include "data/cifar.h"
#include "data/csv.h"
#include "data/idx.h"
#include "data/image.h"
#include "dist/greeting.h"
#include "dist/pmi_server.h"
#include "dist/slurm.h"
#include "dist/socket.h"
#include "output/formats.h"
#include "output/torch_file.h"
#include "support/tensors.h"
#include "util/error.h"

namespace ddp {
namespace {

using namespace std::string_literals;

class FileInMemory {
 public:
  explicit FileInMemory(std::string_view bytes) : file_(memfd_create("input", 0)) {
    if (write(file_.get(), bytes.data(), bytes.size()) != std::ssize(bytes)) std::abort();
  }
  fs::path path() const { return fmt::format("/proc/self/fd/{}", file_.get()); }

 private:
  Descriptor file_;
};

void require(bool holds) {
  if (!holds) throw std::logic_error("the result contradicts itself");
}

void use(const Dataset& data) {
  require(std::count(data.image(0), data.image(data.count), 0) <=
          int64_t{data.count} * data.features());
  for (int i = 0; i < data.count; ++i) {
    require(data.features() > 0 && data.labels.get()[i] >= 0 &&
            data.labels.get()[i] < data.classes);
  }
}

// Two files in one input.
std::pair<std::string, std::string> halves(const std::string& bytes) {
  const size_t cut = std::min(bytes.find("~~"), bytes.size());
  return {bytes.substr(0, cut), bytes.substr(std::min(cut + 2, bytes.size()))};
}

void parse_idx(const std::string& bytes) {
  const auto [images, labels] = halves(bytes);
  use(read_idx(FileInMemory(images).path(), FileInMemory(labels).path()));
}

void parse_csv(const std::string& bytes) {
  const auto [train, test] = halves(bytes);
  const Splits data =
      read_csv(FileInMemory(train).path(), test.empty() ? "" : FileInMemory(test).path(), {});
  use(data.train);
  use(data.test);
}

std::string tar_of(const std::string& batch) {
  std::string archive;
  for (const std::string_view name : kCifarBatches) {
    std::string header(512, '\0');
    header.replace(0, name.size(), name)
        .replace(124, 11, fmt::format("{:011o}", batch.size()))
        .replace(257, 5, "ustar");
    archive += header + batch + std::string(-batch.size() % 512, '\0');
  }
  return archive;
}

// An archive, or the one batch of which one is made.
void parse_cifar(const std::string& bytes) {
  use(read_cifar(FileInMemory(bytes.starts_with("data_") ? bytes : tar_of(bytes)).path()).train);
}

// A tensor whose strides are 0 can be far larger than its file, so only the ends are read.
void read_ends(const StateDict& tensors) {
  for (const auto& [name, tensor] : tensors) {
    std::vector<float> end(std::min<int64_t>(tensor.size(), 100));
    if (end.empty()) continue;
    for (const int64_t first : {int64_t{0}, tensor.size() - std::ssize(end)})
      tensor.read(first, end);
  }
}

void parse_safetensors(const std::string& bytes) {
  is_newer_format(as_file(bytes));
  const TensorFile file = decode_safetensors(bytes);
  file.metadata.contains("recipe") ? void(read_checkpoint(file)) : void(read_model(file));
  read_ends(file.tensors);
}

void parse_torch_file(const std::string& bytes) {
  if (is_torch_file(as_file(bytes))) read_ends(read_torch_file(as_file(bytes)).tensors);
}

void parse_config(const std::string& bytes) { read_config(FileInMemory(bytes).path()); }

// Without its checksum, which no changed input would get past.
std::string unsealed(const TensorFile& file) {
  std::string bytes = encode_safetensors(file);
  return bytes.replace(bytes.find("crc32"), 3, "abc");
}

void parse_node_lists(const std::string& bytes) {
  const auto [nodes, tasks] = halves(bytes);
  const Environment environment{
      {"NODES", nodes}, {"SLURM_STEP_NUM_TASKS", "7"}, {"SLURM_STEP_TASKS_PER_NODE", tasks}};
  slurm_tasks_per_node(environment);
  for (const std::string& host : slurm_hosts(environment, "NODES")) require(!host.empty());
}

// What a stranger may send to the port, and what a rank may send once it is in.
void parse_meeting(const std::string& bytes) {
  auto [own_end, other_end] = socket_pair();
  LineSocket(std::move(other_end)).send(bytes.substr(0, 1 << 14));
  LineSocket socket(std::move(own_end));
  PmiServer server({"a", "b"}, "job");
  const Signature signature{"token", "rank", "challenge"};
  while (const auto line = socket.read()) {
    if (const auto text = signature.verify(*line)) require(signature.sign(*text) == *line);
    server.answer(*line);
  }
}

void parse_picture(const std::string& bytes) {
  const Image picture = read_image(FileInMemory(bytes).path());
  require(picture.pixels.size() == picture.channels * picture.area());
}

}  // namespace

std::map<std::string, Parser> parsers() {
  const std::string record = "\3" + std::string(3072, 'p');
  const std::string pickle =
      "\x80\2}(U\6labels]K\7aU\4datacm\n_reconstruct\n)R(K\1K\1M\0\x0c\x86"s +
      "cm\ndtype\nU\2u1\x85Rq\1\x89T\0\x0c\0\0"s + record.substr(1) + "tbu.";
  Checkpoint checkpoint{{{"mlp", {2}, 2, {1, 1, 2}}, {.global_batch_size = 1}, "data", {{}}},
                        {0, {1}},
                        lazily({{"w", {{2}, {1, 2}}}, {"n", {{}, {3}, true}}}),
                        {},
                        {}};
  return {
      {"idx",
       {{"\0\0\x08\3\0\0\0\2\0\0\0\1\0\0\0\2abcd~~\0\0\x08\1\0\0\0\2\1\2"s,
         "\0\0\x0d\4\0\0\0\1\0\0\0\1\0\0\0\2\0\0\0\1\x3f\0\0\0\0\0\0\0~~\0\0\x0b\1\0\0\0\1\1\2"s},
        parse_idx}},
      {"csv",
       {{"label,1x1,1x2,2x1,2x2\n1,0,255,3,4\n0,1,2,3,4\n~~1x1,1x2,2x1,2x2\n1,2,3,4\n",
         "\xef\xbb\xbfTitle\r\n\r\n0,5;0;1;\"0,25\";\"a "
         "\"\"b\"\"\"\r\n0;0;1;1;cat\r\n~~0;0;0;1;cat"},
        parse_csv}},
      {"cifar", {{record, pickle, tar_of(record)}, parse_cifar}},
      {"safetensors",
       {{unsealed(checkpoint_file(checkpoint)), unsealed({checkpoint.weights, {}})},
        parse_safetensors}},
      {"torch",
       {{read_file(DDP_TESTS_DIR "/fuzz/seeds/zip.pt"),
         read_file(DDP_TESTS_DIR "/fuzz/seeds/row.pt")},
        parse_torch_file}},
      {"config",
       {{"model = mlp # a\nhidden = 256,128\n'lr' = 1e-3\ninit = \"caf\\u00e9\"\nmirror = [a,\n "
         "'b\xe9']\n"},
        parse_config}},
      {"node-lists", {{"gpu[01-03,07]-a[1-2],login~~2(x3),1"}, parse_node_lists}},
      {"meeting",
       {{Signature{"token", "rank", "challenge"}.sign("123 1 host"),
         "cmd=init pmi_version=1\ncmd=put kvsname=job key=a value=b\ncmd=barrier_in\ncmd=get "
         "kvsname=job key=a"},
        parse_meeting}},
      {"pictures", {{png_of({3, 2, 2, std::vector<uint8_t>(12, 9)})}, parse_picture}}};
}

}  // namespace ddp
