#include <gtest/gtest.h>

#include "engine/core/text.h"

namespace ddp {
namespace {

TEST(Secrets, TheUserAndTheQueryOfEachUrlAreMasked) {
  for (const auto& [text, shown] :
       {std::pair("--mirror http://me:pw@a/b --lr 1", "--mirror http://***@a/b --lr 1"),
        {"https://token@a\nhttp://b/c?key=pw: 403", "https://***@a\nhttp://b/c?***: 403"},
        {"--mirror='http://me:p@s/s@a/?key=pw'", "--mirror='http://***@a/?***'"},
        {"http://me:p?w@a/", "http://***"},
        {"--mirror=me:pw@a:80/b", "--mirror=***@a:80/b"},
        {"in 'http://me:p w@a' or b@c", "in 'http://***@a' or b@c"},
        {"me:pw@a", "***@a"}}) {
    EXPECT_EQ(without_secrets(text), shown);
  }
}

TEST(Secrets, OtherTextStays) {
  for (const char* text : {"", " why?  me@home ", "hf-hub:own/net@v1", "hf-hub:net@v1",
                           "http://127.0.0.1:80/a", "runs/12:30@night"}) {
    EXPECT_EQ(without_secrets(text), text);
  }
}

}  // namespace
}  // namespace ddp
