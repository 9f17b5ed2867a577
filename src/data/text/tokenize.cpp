#include "data/text/tokenize.h"

#include <deque>
#include <fstream>
#include <future>
#include <nlohmann/json.hpp>
#include <random>
#include <regex>

#include "data/text/corpus.h"
#include "util/progress.h"
#include "util/text.h"

namespace ddp {
namespace {

// A sentence ends at . ! or ?, perhaps within quotes, where blanks and no small letter follow.
// After one letter, as in "J. Smith" and "e.g. Paris", it goes on. The Chinese marks need no blank.
size_t end_of_sentence(std::string_view text) {
  for (size_t at = 0; (at = text.find_first_of(".!?\xe3\xef", at)) != std::string::npos; ++at) {
    if (const std::string_view wide = text.substr(at, 3);
        wide == "\u3002" || wide == "\uff01" || wide == "\uff1f")
      return at + 3;
    if ((text[at] & 0x80) != 0) continue;
    const size_t end = text.find_first_not_of("\"')]", at + 1);
    const size_t next = text.find_first_not_of(" \t", end);
    const bool is_initial = text[at] == '.' && at > 0 &&
                            std::isalpha(static_cast<uint8_t>(text[at - 1])) != 0 &&
                            (at == 1 || text[at - 2] == ' ' || text[at - 2] == '.');
    if (next != std::string::npos && next > end &&
        std::islower(static_cast<uint8_t>(text[next])) == 0 && !is_initial)
      return end;
  }
  return text.size();
}

struct LineTokenizer {
  void add_sentence(std::string_view text) {
    const size_t before = done.ids.size();
    tokenizer.encode(text, done.ids);
    if (done.ids.size() > before)
      done.lengths.push_back(static_cast<int32_t>(done.ids.size() - before));
  }

  void add_sentences(std::string_view line) {
    while (!line.empty()) {
      const size_t end = layout.splits_sentences ? end_of_sentence(line) : line.size();
      add_sentence(line.substr(0, end));
      line.remove_prefix(end);
    }
  }

  void add_text_line(std::string_view line) {
    const size_t before = done.ids.size();
    add_sentences(line);
    if (done.ids.size() == before) done.lengths.push_back(TokenizedLines::kEndOfDocument);
  }

  void add_json_line(std::string_view line) try {
    if (line.find_first_not_of(" \t\r") == std::string::npos) return;
    const auto fields = nlohmann::json::parse(line);
    if (!fields.is_object())
      throw bad_input("it is no JSON object. Write one object a line, with no list round them");
    if (!fields.contains(layout.json_key))
      throw bad_input("it has no key \"{}\". Name the text's key with --json-keys",
                      printable(layout.json_key));
    const nlohmann::json& text = fields[layout.json_key];
    if (text.is_array()) {
      for (const auto& sentence : text) add_sentence(sentence.get_ref<const std::string&>());
    } else {
      for (std::string_view rest = text.get_ref<const std::string&>(); !rest.empty();)
        add_sentences(take_line(rest));
    }
    done.lengths.push_back(TokenizedLines::kEndOfDocument);
  } catch (const nlohmann::json::type_error&) {
    throw bad_input(
        "its \"{}\" is neither a string nor a list of strings. Mend the line, or remove it",
        printable(layout.json_key));
  } catch (const nlohmann::json::exception& error) {
    const std::string_view cause = error.what();
    throw bad_input(
        "it is not JSON ({}). Write each object on one line, not pretty-printed, and in UTF-8, not "
        "UTF-16",
        printable(cause.substr(cause.find(' ') + 1, 160)));
  }

  const TextLayout& layout;
  const WordPiece& tokenizer;
  TokenizedLines done{};
};

// A piece of about a megabyte, which ends with a line.
std::string lines_from(const OpenFile& file, uint64_t offset, const std::string& name,
                       int64_t number) {
  for (uint64_t size = 1 << 20; size <= 1 << 26; size *= 2) {
    std::string text = file.text(offset, std::min(size, file.size - offset));
    if (offset + size < file.size && text.back() == '\r') text.pop_back();  // its \n may follow
    mend_line_ends(text);
    if (offset + size < file.size) text.erase(text.rfind('\n') + 1);
    if (!text.empty()) return text;
  }
  throw bad_input(
      "{}:{}: the line is over the limit of 64 MB. Put each sentence on a line of its own.", name,
      number);
}

bool has_json_lines(const fs::path& path, const OpenFile& file) {
  const std::string suffix = lower_case(path.extension().string());
  if (suffix == ".csv" || suffix == ".tsv")
    throw bad_input("{} is a table. Save its column of text as JSON lines.",
                    printable(path.string()));
  return suffix == ".json" || suffix == ".jsonl" || suffix == ".ndjson" ||
         std::regex_search(file.text(0, std::min<uint64_t>(file.size, 200)),
                           std::regex("^(\xef\xbb\xbf)?\\s*\\{\\s*\""));
}

// Threads tokenize pieces of the files, and `take` gets them in their order.
void for_each_piece(const std::vector<fs::path>& files, const TextLayout& layout,
                    const WordPiece& tokenizer, int threads,
                    const std::function<void(const TokenizedLines&)>& take) {
  int64_t total = 0;
  for (const fs::path& path : files) total += static_cast<int64_t>(open_file(path).size);
  Progress progress("Tokenizing");
  std::deque<std::future<TokenizedLines>> running;
  const auto finish_all_but = [&](size_t count) {
    for (; running.size() > count; running.pop_front()) take(running.front().get());
  };
  for (int64_t done = 0; const fs::path& path : files) {
    const OpenFile file = open_file(path);
    const std::string name = printable(path.string());
    const bool is_json = has_json_lines(path, file);
    int64_t number = 1;
    for (uint64_t offset = 0; offset < file.size;) {
      std::string lines = lines_from(file, offset, name, number);
      const int64_t first = std::exchange(number, number + std::ranges::count(lines, '\n'));
      const bool is_last = (offset += lines.size()) == file.size;
      progress.show(done += std::ssize(lines), total);
      finish_all_but(threads - 1);
      running.push_back(
          std::async(std::launch::async, [=, &layout, &tokenizer, lines = std::move(lines)] {
            TokenizedLines piece = tokenize_lines(lines, is_json, layout, tokenizer, name, first);
            if (is_last) piece.lengths.push_back(TokenizedLines::kEndOfDocument);
            return piece;
          }));
    }
  }
  finish_all_but(0);
}

template <class T>
std::string_view raw_bytes(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

// The index's arrays lie at offsets that follow from its counts. So until those are known, the
// sentences' lengths wait in a file without a name.
class IndexWriter {
 public:
  IndexWriter(const std::string& path, uint8_t type) : path_(path), header_{.type = type} {
    const std::string spool = fmt::format("{}.{:08x}.tmp", path, std::random_device()());
    spool_.open(spool, std::ios::in | std::ios::out | std::ios::trunc | std::ios::binary);
    fs::remove(spool);
  }

  void add(const std::vector<int32_t>& lengths) {
    std::vector<int32_t> kept;
    for (const int32_t length : lengths) {
      const bool ends = length == TokenizedLines::kEndOfDocument;
      if (std::exchange(is_between_documents_, ends) && ends) continue;  // no document is empty
      header_.document_bounds += ends ? 1 : 0;
      header_.sentences += ends ? 0 : 1;
      kept.push_back(length);
    }
    require_written((spool_ << raw_bytes(kept)).flush().good(), path_);
  }

  bool is_empty() const { return header_.sentences == 0; }

  void write(const WriteAt& write) {
    write(0, {reinterpret_cast<const char*>(&header_), sizeof header_});
    const int width = header_.type == IndexHeader::kUint16 ? 2 : 4;
    spool_.seekg(0);
    std::vector<int32_t> piece(1 << 16);
    std::vector<int64_t> bounds{0};
    for (int64_t sentence = 0, document = 0, offset = 0; spool_;) {
      spool_.read(reinterpret_cast<char*>(piece.data()), std::ssize(raw_bytes(piece)));
      std::vector<int32_t> lengths;
      std::vector<int64_t> offsets;
      for (const int32_t length : std::span(piece.data(), spool_.gcount() / 4)) {
        if (length == TokenizedLines::kEndOfDocument) {
          bounds.push_back(sentence + std::ssize(lengths));
        } else {
          lengths.push_back(length);
          offsets.push_back(std::exchange(offset, offset + int64_t{length} * width));
        }
      }
      write(sizeof header_ + 4 * sentence, raw_bytes(lengths));
      write(sizeof header_ + 4 * header_.sentences + 8 * sentence, raw_bytes(offsets));
      write(sizeof header_ + 12 * header_.sentences + 8 * document, raw_bytes(bounds));
      sentence += std::ssize(lengths);
      document += std::ssize(std::exchange(bounds, {}));
    }
  }

 private:
  std::string path_;
  IndexHeader header_;
  std::fstream spool_;
  bool is_between_documents_ = true;
};

}  // namespace

TokenizedLines tokenize_lines(std::string_view lines, bool is_json, const TextLayout& layout,
                              const WordPiece& tokenizer, const std::string& file, int64_t number) {
  LineTokenizer all{layout, tokenizer};
  try {
    for (; !lines.empty(); ++number)
      is_json ? all.add_json_line(take_line(lines)) : all.add_text_line(take_line(lines));
  } catch (const Error& error) {
    throw bad_input("{}:{}: {}.", file, number, error.what());
  }
  return std::move(all.done);
}

std::vector<fs::path> text_files(const fs::path& path) try {
  if (!fs::is_directory(path)) return {path};
  std::vector<fs::path> files;
  fs::recursive_directory_iterator entry(path, fs::directory_options::follow_directory_symlink);
  for (; entry != end(entry); ++entry) {
    const std::string name = entry->path().filename();
    if (name.starts_with('.') || name == "__MACOSX" || name == "lost+found" ||
        name.ends_with('~') || name == "desktop.ini" || name == "Thumbs.db") {
      entry.disable_recursion_pending();
    } else if (!entry->is_directory()) {
      files.push_back(*entry);
    }
  }
  std::ranges::sort(files, in_natural_order);
  return files;
} catch (const fs::filesystem_error& error) {
  throw bad_input("cannot look into {}: {}. Check its permissions and links.",
                  printable(path.string()), error.code().message());
}

void write_corpus(const std::vector<fs::path>& files, const TextLayout& layout,
                  const WordPiece& tokenizer, int threads, const std::string& prefix) {
  // What a killed run has left may be gigabytes.
  const std::string half_written = fmt::format(".{}.bin.", fs::path(prefix).filename().string());
  for (const fs::path& file : fs::directory_iterator(fs::path(prefix).parent_path() / ".")) {
    if (file.filename().string().starts_with(half_written) && file.extension() == ".tmp")
      fs::remove(file);
  }
  const bool is_narrow = tokenizer.size() < 65'500;  // Megatron's limit
  IndexWriter index(prefix + ".idx", is_narrow ? IndexHeader::kUint16 : IndexHeader::kInt32);
  write_file_in_pieces(prefix + ".bin", [&](const WriteAt& write) {
    uint64_t size = 0;
    for_each_piece(files, layout, tokenizer, threads, [&](const TokenizedLines& piece) {
      const std::vector<uint16_t> narrow(piece.ids.begin(), piece.ids.end());
      const std::string_view bytes = is_narrow ? raw_bytes(narrow) : raw_bytes(piece.ids);
      write(std::exchange(size, size + bytes.size()), bytes);
      index.add(piece.lengths);
    });
    if (index.is_empty()) {
      throw bad_input(
          "there is no text in {}. Name a file of text or JSON lines, or a folder of such.",
          files.size() == 1 ? printable(files[0].string()) : "the folder");
    }
    write_file_in_pieces(prefix + ".idx",
                         [&](const WriteAt& write_index) { index.write(write_index); });
  });
}

}  // namespace ddp
