#include <doctest/doctest.h>

#include <future>
#include <numeric>
#include <random>

#include "exchange/engine.h"
#include "tests/fake_network.h"

namespace mxrec {
namespace {

constexpr int kRanks = 3;

// What one rank sends another in exchange `number`: nothing, a little, or too much to enclose.
std::string Payload(int number, int from, int to) {
  const int64_t sizes[] = {0, 5, Protocol::kEnclosedBytes, Protocol::kEnclosedBytes + 1};
  return std::string(sizes[(number + from * to + to) % 4], 'a' + (number + 3 * from + to) % 26);
}

class Probe final : public Exchange {
 public:
  Probe(int rank, int number, int64_t in_step) : outcome(promise_.get_future()) {
    name = Text("exchange ", number);
    step = in_step;
    columns.push_back({1, {}});
    for (int peer = 0; peer < kRanks; ++peer) {
      sent_[peer] = Payload(number, rank, peer);
      expected_ += Payload(number, peer, rank);
      columns[0].parts.push_back({sent_[peer].data(), static_cast<int64_t>(sent_[peer].size())});
    }
  }

  char* Allocate(int, const std::vector<int64_t>& entries) override {
    received_.resize(std::accumulate(entries.begin(), entries.end(), int64_t{0}));
    return received_.data();
  }

  void Finish(const std::optional<Error>& error) noexcept override {
    promise_.set_value(error ? error->what() : received_ == expected_ ? "right" : "wrong");
  }

 private:
  std::string sent_[kRanks], expected_, received_;
  std::promise<std::string> promise_;

 public:
  std::future<std::string> outcome;
};

// Protocols that the test polls by hand.
struct Job {
  Job() {
    for (int rank = 0; rank < kRanks; ++rank) {
      ranks.push_back(std::make_unique<Protocol>(network.Connect(rank), rank, kRanks));
    }
  }

  std::shared_ptr<Probe> Offer(int rank, int number, int64_t step = Exchange::kNoStep) {
    const auto probe = std::make_shared<Probe>(rank, number, step);
    ranks[rank]->Offer(probe);
    return probe;
  }

  std::string Outcome(const std::shared_ptr<Probe>& probe) {
    for (int round = 0; round < 20; ++round) {
      for (const auto& rank : ranks) {
        rank->Poll();
        for (const auto& ended : rank->TakeOutcomes()) ended.exchange->Finish(ended.error);
      }
    }
    const bool ready = probe->outcome.wait_for(Clock::duration()) == std::future_status::ready;
    return ready ? probe->outcome.get() : "waiting";
  }

  FakeNetwork network;
  std::vector<std::unique_ptr<Protocol>> ranks;
};

TEST_CASE("small exchanges that are ready together share one message per rank") {
  Job job;
  std::vector<std::shared_ptr<Probe>> probes;
  for (int rank = 0; rank < kRanks; ++rank) {
    for (int table = 0; table < 26; ++table) probes.push_back(job.Offer(rank, 4 * table));
  }
  for (const auto& probe : probes) CHECK_EQ(job.Outcome(probe), "right");
  CHECK_EQ(job.ranks[0]->traffic().messages, kRanks - 1);
  for (const auto& rank : job.ranks) CHECK_FALSE(rank->busy());
}

TEST_CASE("a failure stops just the exchanges that the failed rank had not reached") {
  Job job;
  const auto reached = job.Offer(1, 0, 7);
  job.ranks[1]->Abandon(7, Error(Code::kResourceExhausted, "full"));
  const std::string refused = "<exchange 1> failed: rank 1: full";
  CHECK_EQ(job.Outcome(job.Offer(1, 1, 7)), refused);
  const auto next_step = job.Offer(1, 1, 8);

  const auto slow = job.Offer(0, 0, 7);
  CHECK_EQ(job.Outcome(slow), "waiting");
  CHECK_EQ(job.Outcome(job.Offer(2, 0, 7)), "right");
  CHECK_EQ(job.Outcome(slow), "right");
  CHECK_EQ(job.Outcome(reached), "right");
  for (const int rank : {0, 2}) CHECK_EQ(job.Outcome(job.Offer(rank, 1, 7)), refused);
  for (const int rank : {0, 2}) job.Offer(rank, 1, 8);
  CHECK_EQ(job.Outcome(next_step), "right");
}

TEST_CASE("an interrupted rank returns at once, and late ranks still get what it offered") {
  Job job;
  job.ranks[1]->Interrupt(false);  // With nothing waiting, this changes nothing.
  for (int number = 0; number < 4; ++number) {
    auto offered = job.Offer(1, number, 7 + number);
    job.ranks[1]->Interrupt(false);
    job.ranks[1]->Interrupt(true);  // They have been told already.
    job.ranks[1]->set_timeout(-1);  // Nobody waits for it any more.
    CHECK_EQ(job.Outcome(offered), Text("<exchange ", number, "> failed: rank 1 was interrupted"));
    offered.reset();

    const auto late = job.Offer(0, number);
    CHECK_EQ(job.Outcome(job.Offer(2, number)), "right");
    CHECK_EQ(job.Outcome(late), "right");
    for (const int rank : {0, 2}) {
      CHECK_EQ(job.Outcome(job.Offer(rank, 9)), "<exchange 9> failed: rank 1 was interrupted");
    }
    job.ranks[1]->set_timeout(300);
    for (const int rank : {0, 2}) job.Offer(rank, 9);
    CHECK_EQ(job.Outcome(job.Offer(1, 9)), "right");
  }
  for (const auto& rank : job.ranks) CHECK_FALSE(rank->busy());
}

TEST_CASE("a time-out reaches the ranks that were missing") {
  Job job;
  job.ranks[0]->set_timeout(-1);
  CHECK_NE(job.Outcome(job.Offer(0, 0)).find("missing ranks: 1, 2."), std::string::npos);
  CHECK_NE(job.Outcome(job.Offer(2, 0)).find("rank 0 gave up"), std::string::npos);
  for (const auto& rank : job.ranks) CHECK(rank->broken());
}

// One step on one rank: two threads start its exchanges in a random order. Gives those that failed.
int RunStep(Engine& engine, int rank, int step, bool fails) {
  std::vector<std::shared_ptr<Probe>> probes;
  for (int number = 0; number < 6; ++number) {
    probes.push_back(std::make_shared<Probe>(rank, number, step));
  }
  std::shuffle(probes.begin(), probes.end(), std::mt19937(step * kRanks + rank));
  std::thread other([&] {
    for (int i = 0; i < 3; ++i) engine.Start(probes[i]);
  });
  if (fails) engine.Abandon(step, Error(Code::kResourceExhausted, "full"));
  for (int i = 3; i < 6; ++i) engine.Start(probes[i]);
  other.join();
  int failed = 0;
  for (const auto& probe : probes) {
    const std::string outcome = probe->outcome.get();
    failed += outcome != "right";
    if (outcome != "right") CHECK_NE(outcome.find(": full"), std::string::npos);
  }
  return failed;
}

TEST_CASE("engines finish exchanges in any order, recover from failures, and part") {
  FakeNetwork network;
  std::vector<std::thread> ranks;
  for (int rank = 0; rank < kRanks; ++rank) {
    ranks.emplace_back([&network, rank] {
      Engine engine(network.Connect(rank), rank, kRanks);
      for (int step = 1; step <= 100; ++step) {
        const bool any_fails = step % 3 == 0;
        const bool fails = any_fails && (step % 2 == 0 ? rank != 0 : rank == 0);
        CHECK_EQ(RunStep(engine, rank, step, fails) > 0, any_fails);
      }
      engine.Leave("has exited");
      while (engine.Parted() == Engine::Parting::kWaiting) std::this_thread::yield();
      CHECK(engine.Parted() == Engine::Parting::kDone);
    });
  }
  for (std::thread& rank : ranks) rank.join();
}

}  // namespace
}  // namespace mxrec
