#include "app/data/download.h"

#include "support/scratch.h"
#include "support/web_server.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class Download : public testing::Test {
 protected:
  Download() { setenv("no_proxy", "127.0.0.1", 1); }

  void fetch(const std::vector<std::string>& mirrors) const {
    const std::string digest = hex_digest("sha256", "content");
    download({"", {}, mirrors, "sha256", {{"a.gz", digest}, {"b.gz", digest}}}, {"a.gz", "b.gz"},
             folder_.path());
  }

  Scratch folder_;
  WebServer good_{always(http_response(200, "content"))};
};

TEST(Digest, MatchesThePublishedExamples) {
  EXPECT_EQ(hex_digest("md5", "abc"), "900150983cd24fb0d6963f7d28e17f72");
  EXPECT_EQ(hex_digest("sha256", "abc"),
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}

TEST_F(Download, TriesTheNextMirrorAndThenStaysWithIt) {
  const WebServer refusing(always(http_response(403, "")));
  fetch({refusing.url(), good_.url() + "/mnist/"});
  EXPECT_THAT(refusing.requests(), ElementsAre("GET /a.gz"));
  EXPECT_THAT(good_.requests(), ElementsAre("GET /mnist/a.gz", "GET /mnist/b.gz"));
  EXPECT_THAT(names_in(folder_.path()), ElementsAre("a.gz", "b.gz"));
  EXPECT_EQ(read_file(folder_ / "b.gz"), "content");
}

TEST_F(Download, ABusyMirrorIsAskedAgainOnlyIfNoOtherServes) {
  const WebServer refusing(always(http_response(404, "")));
  int times = 0;
  const WebServer busy([&](const std::string& /*target*/) {
    return ++times < 3 ? http_response(503, "", "Retry-After: 0\r\n")
                       : http_response(200, "content");
  });
  fetch({busy.url(), good_.url()});
  EXPECT_THAT(busy.requests(), ElementsAre("GET /a.gz"));
  fetch({refusing.url(), busy.url()});
  EXPECT_THAT(refusing.requests(), ElementsAre("GET /a.gz"));
  EXPECT_THAT(busy.requests(), ElementsAre("GET /a.gz", "GET /a.gz", "GET /a.gz", "GET /b.gz"));
}

TEST_F(Download, FollowsRedirects) {
  const WebServer moved(always(http_response(302, "", "Location: " + good_.url() + "/x\r\n")));
  fetch({moved.url()});
  EXPECT_EQ(read_file(folder_ / "a.gz"), "content");
}

TEST_F(Download, ListsEachFailureAndKeepsNothing) {
  const std::string whole = http_response(200, "content", "Retry-After: 0\r\n");
  const std::map<std::string, std::string> responses{
      {"/404/a.gz", http_response(404, "")},
      {"/503/a.gz", http_response(503, "")},
      {"/page/a.gz", http_response(200, "<!DOCTYPE html>")},
      {"/other/a.gz", http_response(200, "contend")},
      {"/short/a.gz", whole.substr(0, whole.size() - 2)},
      {"/silent/a.gz", ""}};
  const WebServer server([&](const std::string& target) { return responses.at(target); });
  std::vector<std::string> mirrors{"http://127.0.0.1:1"};
  for (const auto& response : responses) {
    mirrors.push_back(server.url() + fs::path(response.first).parent_path().string());
  }
  EXPECT_THAT(refusal([&] { fetch(mirrors); }),
              AllOf(HasSubstr("no mirror has a.gz"), HasSubstr(":1/a.gz: "), HasSubstr(": 404"),
                    HasSubstr(": 503"), HasSubstr("page/a.gz: it sent a web page"),
                    HasSubstr("other/a.gz: its 7 bytes have the wrong checksum"),
                    HasSubstr("short/a.gz: "), HasSubstr("silent/a.gz: Operation too slow")));
  EXPECT_THAT(names_in(folder_.path()), IsEmpty());
}

TEST_F(Download, GoesThroughTheProxy) {
  const WebServer proxy(always(http_response(407, "")));
  setenv("no_proxy", "nothing.invalid", 1);
  setenv("https_proxy", proxy.url().c_str(), 1);
  EXPECT_THAT(refusal([&] { fetch({"https://127.0.0.1:1"}); }), HasSubstr("407"));
  EXPECT_THAT(proxy.requests(), ElementsAre("CONNECT 127.0.0.1:1"));
}

}  // namespace
}  // namespace ddp
