// The runtime's two caches, which need no GPU. test_caches.py builds this and runs each case.
#include <atomic>
#include <cstdio>
#include <fstream>
#include <functional>
#include <future>
#include <thread>
#include <vector>

#include "once_cache.h"
#include "plan_store.h"

#define EXPECT(condition) \
  if (!(condition)) throw std::logic_error("line " + std::to_string(__LINE__) + ": " #condition)

using namespace cudnn_jax;
using namespace std::chrono_literals;
namespace fs = std::filesystem;

auto Constant(int value) {
  return [value] { return std::make_shared<int>(value); };
}

void MadeOnce() {
  OnceCache<int, int> cache(4);
  std::atomic<int> made = 0, total = 0;
  std::vector<std::thread> threads;
  for (int i = 0; i < 8; ++i) {
    threads.emplace_back([&] {
      total += *cache.Get(0, [&] {
        std::this_thread::sleep_for(20ms);
        return std::make_shared<int>(++made);
      });
    });
  }
  for (auto& thread : threads) thread.join();
  EXPECT(made == 1 && total == 8 && cache.counts().hits == 7);
}

void KeysAreMadeInParallel() {
  OnceCache<int, int> cache(4);
  std::future<std::shared_ptr<int>> other;
  cache.Get(0, [&] {
    other = std::async(std::launch::async, [&] { return cache.Get(1, Constant(1)); });
    EXPECT(other.wait_for(20s) == std::future_status::ready);
    return std::make_shared<int>(0);
  });
}

void LeastRecentlyUsedIsEvicted() {
  OnceCache<int, int> cache(2);
  cache.Get(0, Constant(0));
  const auto held = cache.Get(1, Constant(1));
  cache.Get(0, Constant(-1));
  cache.Get(2, Constant(2));
  EXPECT(cache.counts().evictions == 1 && cache.counts().size == 2);
  EXPECT(*held == 1 && held.use_count() == 1);
  EXPECT(*cache.Get(0, Constant(-1)) == 0 && *cache.Get(1, Constant(-1)) == -1);
}

void FailureIsNotRemembered() {
  OnceCache<int, int> cache(2);
  try {
    cache.Get(0, []() -> std::shared_ptr<int> { throw std::runtime_error("refused"); });
    EXPECT(false);
  } catch (const std::runtime_error&) {
  }
  EXPECT(*cache.Get(0, Constant(7)) == 7);
}

void StoreKeepsPlans() {
  const std::string plan("a\0\nb", 4);
  PlanStore("new/plans").Write("key", plan);
  EXPECT(PlanStore("new/plans").Read("key") == plan);
  EXPECT(!PlanStore("new/plans").Read("other key"));
  EXPECT(std::distance(fs::directory_iterator("new/plans"), {}) == 1);
}

void StoreNoticesAnyDamage() {
  const PlanStore store("plans");
  store.Write("key", "the plan");
  const fs::path path = *fs::directory_iterator("plans");
  const std::string good(std::istreambuf_iterator<char>(std::ifstream(path).rdbuf()), {});
  for (size_t i = 0; i < good.size(); ++i) {
    std::string flipped = good;
    flipped[i] ^= 1;
    for (const std::string& damaged : {flipped, good.substr(0, i)}) {
      std::ofstream(path) << damaged;
      EXPECT(!store.Read("key"));
    }
  }
  store.Write("key", "the plan");
  EXPECT(store.Read("key") == "the plan");
}

void StoreThatCannotWrite() {
  std::ofstream("file") << "not a folder";
  for (const PlanStore& store : {PlanStore("file/plans"), PlanStore()}) {
    store.Write("key", "the plan");
    EXPECT(!store.Read("key"));
  }
  EXPECT(std::distance(fs::directory_iterator("."), {}) == 1);
}

int main(int, char** arguments) {
#define CASE(name) \
  {                \
    #name, name    \
  }
  const std::map<std::string, std::function<void()>> cases{
      CASE(MadeOnce),
      CASE(KeysAreMadeInParallel),
      CASE(LeastRecentlyUsedIsEvicted),
      CASE(FailureIsNotRemembered),
      CASE(StoreKeepsPlans),
      CASE(StoreNoticesAnyDamage),
      CASE(StoreThatCannotWrite),
  };
  cases.at(arguments[1])();
}
