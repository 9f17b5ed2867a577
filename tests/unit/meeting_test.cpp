#include "dist/meeting.h"

#include <future>

#include "dist/pmi_server.h"
#include "support/scratch.h"
#include "support/web_server.h"

namespace ddp {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

Launch task(int rank, int size, const std::string& step = "0") {
  Launch launch;
  launch.rank = rank;
  launch.size = size;
  launch.job = fmt::format("{}.{}", getpid(), step);
  launch.meeting_host = "localhost";
  return launch;
}

std::future<std::vector<Descriptor>> host(const Launch& launch, MeetingOptions options = {}) {
  return std::async(std::launch::async, host_meeting, launch, options);
}

TEST(Meeting, StepsOfOneJobGetOtherPorts) {
  const std::vector<int> ports = meeting_ports(task(0, 2), {});
  EXPECT_THAT(ports, testing::AllOf(testing::SizeIs(4), testing::Each(testing::Lt(32768))));
  EXPECT_NE(ports, meeting_ports(task(0, 2, "1"), {}));
  EXPECT_THAT(meeting_ports(task(0, 2), {.port = 1234}), testing::ElementsAre(1234));
}

TEST(Meeting, MovesOnFromAPortThatIsTaken) {
  const Descriptor squatter = listen_on(meeting_ports(task(0, 2), {})[0]);
  auto server = host(task(0, 2));
  EXPECT_TRUE(join_meeting(task(1, 2), {}));
  EXPECT_TRUE(server.get()[1]);
}

TEST(Meeting, DropsStrangersAndThenClosesItsPort) {
  const MeetingOptions options{.port = WebServer(always("")).port()};  // one that is free
  auto server = host(task(0, 2), options);
  std::string cause;
  Descriptor silent;
  while (!(silent = connect_to("localhost", options.port, cause))) std::this_thread::yield();
  for (const std::string& garbage : {std::string("GET / HTTP/1.1"), std::string(100000, 'x')}) {
    send_line(connect_to("localhost", options.port, cause), garbage);
  }
  for (const Launch& stranger : {task(1, 2, "other"), task(1, 3), task(0, 2), task(2, 2)}) {
    EXPECT_THAT([&] { join_meeting(stranger, {.timeout = 0, .port = options.port}); },
                ThrowsMessage<Error>(HasSubstr("another program or job has the port")));
  }
  EXPECT_TRUE(join_meeting(task(1, 2), options));
  EXPECT_TRUE(server.get()[1]);
  EXPECT_FALSE(connect_to("localhost", options.port, cause));
}

TEST(Meeting, NamesWhoIsMissing) {
  EXPECT_THAT([] { host_meeting(task(1, 3), {.timeout = 0.1}); },
              ThrowsMessage<Error>(HasSubstr("rank 0, 2 did not come to localhost port")));
  EXPECT_THAT([] { join_meeting(task(1, 3), {.timeout = 0.1}); },
              ThrowsMessage<Error>(HasSubstr("found no meeting at localhost port")));
}

TEST(PmiServer, SharesKeysAcrossItsBarrierAndReportsARankThatLeaves) {
  auto meeting = host(task(0, 2));
  LineSocket own;
  LineSocket other;
  other.socket = join_meeting(task(1, 2), {});
  std::promise<int> lost;
  PmiServer server(meeting.get(), 0, "job", [&](int rank) { lost.set_value(rank); });
  own.socket = server.take_own_socket();
  const auto ask = [](LineSocket& rank, const std::string& request) {
    send_line(rank.socket, request);
    return rank.read_line(60);
  };

  EXPECT_EQ(ask(own, "cmd=get kvsname=k key=a"), "cmd=get_result rc=-1 msg=not_found");
  send_line(own.socket, "cmd=barrier_in");
  EXPECT_EQ(ask(other, "cmd=put kvsname=k key=a value=segments=2"), "cmd=put_result rc=0");
  EXPECT_EQ(own.read_line(0.05), std::nullopt);
  EXPECT_EQ(ask(other, "cmd=barrier_in"), "cmd=barrier_out");
  EXPECT_EQ(own.read_line(60), "cmd=barrier_out");
  EXPECT_EQ(ask(own, "cmd=get kvsname=k key=a"), "cmd=get_result rc=0 value=segments=2");
  other.socket = {};
  EXPECT_EQ(lost.get_future().get(), 1);
}

}  // namespace
}  // namespace ddp
