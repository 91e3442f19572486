// Eight threads load a model, and make, run and drop networks that share weights. Every run of a plan must agree.
#include <holdall/lite.hpp>
#include <iostream>
#include <map>
#include <mutex>
#include <random>
#include <thread>

namespace {

constexpr int kThreads = 8;

std::mutex mutex;
std::shared_ptr<lite::Network> latest;  // Each new network shares with it, and then takes its place.
std::map<size_t, std::string> results;
int runs = 0;

void run(lite::Network& network, const holdall_model* model, size_t number) {
  const holdall_plan* plan = holdall_plan_at(model, number);
  for (size_t index = 0; index < plan->input_count; ++index) {
    const auto input = network.get_input_tensor(index);
    input->set_layout(lite::detail::layout_of(plan->inputs[index]));
    input->fill_zero();
    *static_cast<char*>(input->get_memory_ptr()) = 1;
  }
  network.forward();
  const auto output = network.get_output_tensor(0);
  const std::string result(static_cast<char*>(output->get_memory_ptr()), output->get_tensor_total_size_in_byte());
  const std::lock_guard<std::mutex> lock(mutex);
  if (results.emplace(number, result).first->second != result) throw std::runtime_error("two runs differ");
  ++runs;
}

void churn(const char* folder, const holdall_model* model, int rounds, std::mt19937 random) {
  for (int round = 0; round < rounds; ++round) {
    auto network = std::make_shared<lite::Network>();
    lite::Runtime::set_cpu_threads_number(network, 1 + random() % 3);
    std::unique_lock<std::mutex> lock(mutex);
    auto source = latest;
    lock.unlock();
    if (source == nullptr || random() % 4 == 0) {
      network->load_model(folder);
    } else {
      lite::Runtime::shared_weight_with_network(network, std::move(source));
    }
    lock.lock();
    source = std::exchange(latest, network);
    lock.unlock();
    source.reset();
    for (int left = random() % 3; left > 0; --left) run(*network, model, random() % holdall_plan_count(model));
  }
}

}  // namespace

int main(int, char** arguments) {
  holdall_model* model;
  lite::detail::check(holdall_load_model(arguments[1], &model));
  std::vector<std::thread> threads;
  for (int seed = 0; seed < kThreads; ++seed) {
    threads.emplace_back(churn, arguments[1], model, std::atoi(arguments[2]), std::mt19937(seed));
  }
  for (std::thread& thread : threads) thread.join();
  latest.reset();
  holdall_free_model(model);
  std::cout << runs << " runs agree\n";
}
