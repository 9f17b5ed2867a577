// The rendezvous and the watchdogs, with threads for ranks.
#include "engine/launch/rendezvous.h"

#include <future>

#include "engine/core/stopwatch.h"
#include "engine/launch/handshake.h"
#include "engine/launch/watchdog.h"
#include "support/program.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

Launch task(int rank, int size, const std::string& step = "0") {
  Launch launch;
  launch.rank = rank;
  launch.size = size;
  launch.job = fmt::format("{}.{}", getpid(), step);
  launch.rendezvous_host = "localhost";
  launch.may_serve = rank == 0;
  launch.node = fmt::format("n{}", rank);
  return launch;
}

std::future<Rendezvous> arrive(const Launch& launch, RendezvousOptions options = {}) {
  return std::async(std::launch::async, run_rendezvous, launch, options);
}

// A connection to the server, and its banner.
std::pair<LineSocket, std::string> call(int port) {
  for (;; std::this_thread::yield()) {
    LineSocket socket(connect_to("127.0.0.1", port));
    if (const auto line = socket.read(60)) return {std::move(socket), *line};
  }
}

TEST(Rendezvous, StepsOfOneJobGetOtherPorts) {
  const std::vector<int> ports = rendezvous_ports(task(0, 2), {});
  EXPECT_THAT(ports, AllOf(testing::SizeIs(4), testing::Each(testing::Lt(32768))));
  EXPECT_NE(ports, rendezvous_ports(task(0, 2, "1"), {}));
  EXPECT_THAT(rendezvous_ports(task(0, 2), {.port = 1234}), testing::ElementsAre(1234));
}

TEST(Rendezvous, MovesOnFromAPortThatIsTaken) {
  const Descriptor squatter = listen_on(rendezvous_ports(task(0, 2), {})[0]);
  auto server = arrive(task(0, 2));
  EXPECT_EQ(run_rendezvous(task(1, 2), {}).to_server.name(), "rank 0 on n0");
  EXPECT_EQ(server.get().ranks.at(1).name(), "rank 1 on n1");
}

TEST(Rendezvous, HasOneServerWhereSeveralMayServe) {
  std::vector<std::future<Rendezvous>> ranks;
  for (int rank = 0; rank < 4; ++rank) {
    Launch launch = task(rank, 4);
    launch.may_serve = rank > 0;
    ranks.push_back(arrive(launch));
  }
  size_t served = 0;
  std::vector<Rendezvous> finished;
  for (auto& rank : ranks) served += finished.emplace_back(rank.get()).ranks.size();
  EXPECT_EQ(served, 4);
}

TEST(Rendezvous, DropsStrangersAndThenClosesItsPort) {
  const RendezvousOptions options{.port = free_port(), .token = "secret"};
  auto server = arrive(task(0, 2), options);
  const auto silent = call(options.port);
  for (const std::string& garbage : {std::string("GET / HTTP/1.1"), std::string(9000, 'x')}) {
    LineSocket stranger = call(options.port).first;
    stranger.send(garbage);
    while (stranger.read(60)) continue;
    EXPECT_TRUE(stranger.closed());
  }
  for (const auto& [stranger, token, cause] :
       std::vector<std::tuple<Launch, std::string, std::string>>{
           {task(1, 2, "other"), "secret", "another program or job has the port"},
           {task(1, 3), "secret", "another WORLD_SIZE"},
           {task(1, 2), "", "another DDP_MNIST_TOKEN"},
           {task(1, 2), "secreT", "another DDP_MNIST_TOKEN"}}) {
    auto refused = arrive(stranger, {.timeout = 0, .port = options.port, .token = token});
    EXPECT_THAT([&] { refused.get(); }, ThrowsMessage<Error>(HasSubstr(cause)));
  }
  EXPECT_EQ(run_rendezvous(task(1, 2), options).to_server.rank, 0);
  EXPECT_EQ(server.get().ranks.size(), 2);
  EXPECT_EQ(LineSocket(connect_to("127.0.0.1", options.port)).read(60), std::nullopt);
}

TEST(Rendezvous, AProofServesForOneChallengeAndOneSide) {
  const Signer signature{"secret", "rank", random_word()};
  const std::string line = signature.sign("1 n1");
  EXPECT_EQ(signature.verify(line), "1 n1");
  EXPECT_THAT(line, testing::Not(HasSubstr("secret")));
  EXPECT_FALSE(signature.verify(line + "0"));
  EXPECT_FALSE(signature.verify(""));
  EXPECT_FALSE((Signer{"secret", "rank", random_word()}.verify(line)));
  EXPECT_FALSE((Signer{"secret", "server", signature.challenge}.verify(line)));
}

TEST(Rendezvous, NamesWhoIsMissing) {
  Launch server = task(1, 3);
  server.may_serve = true;
  server.tasks_of_node = {{"n1", 1}, {"n2", 2}};
  EXPECT_THAT([&] { host_rendezvous(listen_on(0), server, {.timeout = 0.1}); },
              ThrowsMessage<Error>(HasSubstr("rank 0, 2 on n2 did not come to localhost port")));
  EXPECT_THAT([] { run_rendezvous(task(1, 3), {.timeout = 0.1}); },
              ThrowsMessage<Error>(HasSubstr("found no rendezvous at localhost port")));
}

TEST(PmiServer, SharesKeysAcrossItsBarrier) {
  using Answer = PmiServer::Answer;
  PmiServer server({"a", "b"}, "job");
  EXPECT_EQ(server.answer("cmd=get kvsname=k key=a").line, "cmd=get_result rc=-1 msg=not_found");
  EXPECT_EQ(server.answer("cmd=put key=a value=segments=2").line, "cmd=put_result rc=0");
  for (const Answer::To to : {Answer::nobody, Answer::all, Answer::nobody}) {
    EXPECT_EQ(server.answer("cmd=barrier_in").to, to);
  }
  EXPECT_EQ(server.answer("cmd=get key=a").line, "cmd=get_result rc=0 value=segments=2");
  EXPECT_EQ(server.answer("cmd=spawn").to, Answer::abort);
  EXPECT_THAT(server.answer("cmd=init pmi_version=2").line, HasSubstr("asks for PMI-2"));
}

TEST(PmiServer, TellsWhichRanksShareAHost) {
  const auto mapping = [](const char* hosts) { return process_mapping(words(hosts)); };
  EXPECT_EQ(mapping("a a a"), "(vector,(0,1,1))");
  EXPECT_EQ(mapping("b b a a"), "(vector,(0,2,2))");
  EXPECT_EQ(mapping("a b c a b c a"), "(vector,(0,3,1))");
  EXPECT_EQ(mapping("a a b b c"), "(vector,(0,2,2),(2,1,1))");
  EXPECT_EQ(mapping("a b b a c"), "(vector,(0,1,1),(1,1,2),(0,1,1),(2,1,1))");
}

TEST(PmiCache, ForgetsAtABarrier) {
  PmiCache cache;
  cache.keep("ahead a-1 x=1");
  cache.keep("ahead a-2 y");
  EXPECT_EQ(cache.answer("cmd=get kvsname=k key=a-1"), "cmd=get_result rc=0 value=x=1");
  EXPECT_EQ(cache.answer("cmd=barrier_in"), std::nullopt);
  EXPECT_EQ(cache.answer("cmd=get kvsname=k key=a-2"), std::nullopt);
}

TEST(HeartbeatMonitor, TellsSlowFromSilentFromDeadlocked) {
  const RankState waiting{0, "a", 0, "an all-reduce", 1000};
  const RankState working{1, "b", 0, "", 0};
  const RankState frozen{2, "c", 31, "an all-reduce", 1000};
  const RankState frozen_too{3, "c", 29.8, "", 0};
  EXPECT_EQ(reason_to_stop({waiting, working}, 30), "");
  EXPECT_EQ(reason_to_stop({waiting, {1, "b", 0, "a gather", 29}}, 30), "");
  EXPECT_THAT(
      reason_to_stop({waiting, {1, "b", 0, "a gather", 31}}, 30),
      AllOf(HasSubstr("deadlock"), HasSubstr("rank 1 in a gather; rank 0 in an all-reduce")));
  EXPECT_THAT(reason_to_stop({waiting, working, frozen, frozen_too}, 30),
              HasSubstr("lost rank 2, 3 on c: silent for 30 s"));
  EXPECT_THAT(reason_to_stop({waiting}, 30),
              HasSubstr("gave up on the other ranks after 30 s in an all-reduce"));

  EXPECT_EQ(describe_delay({{0, "a", 0, "an all-reduce", 9}, working}), "");
  EXPECT_EQ(describe_delay({waiting, working}),
            "waiting for rank 1 on b, still at work: rank 0 in an all-reduce");
  EXPECT_EQ(describe_delay({waiting, working, frozen}),
            "waiting for rank 2 on c, silent: rank 0 in an all-reduce");
}

class Watchdogs : public testing::Test {
 protected:
  static constexpr double kTimeout = 2;

  Watchdogs() {
    auto server = arrive(task(0, 2));
    second_.emplace(run_rendezvous(task(1, 2), {}), 1, kTimeout,
                    [this](Status s) { left_[1].set_value(s); });
    first_.emplace(server.get(), 0, kTimeout, [this](Status s) { left_[0].set_value(s); });
  }

  std::array<std::promise<Status>, 2> left_;
  std::optional<Watchdog> first_;
  std::optional<Watchdog> second_;
};

TEST_F(Watchdogs, WaitForARankThatWorksLongerThanTheTimeOut) {
  std::jthread waiter([this] { first_->finish(); });
  std::this_thread::sleep_for(Seconds(1.5 * kTimeout));
  second_->finish();
  waiter.join();
  EXPECT_FALSE(first_->is_leaving() || second_->is_leaving());
}

TEST_F(Watchdogs, EndRanksThatAllWait) {
  const Watchdog::Wait one(*first_, "an all-reduce");
  const Watchdog::Wait other(*second_, "a gather");
  for (auto& left : left_) EXPECT_EQ(left.get_future().get(), Status::failed);
}

}  // namespace
}  // namespace ddp
