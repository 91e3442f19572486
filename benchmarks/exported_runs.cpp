// Runs an exported model so many times on the inputs in files, and prints JSON: when each run ended, and the peak.
#include <chrono>
#include <fstream>
#include <holdall/lite.hpp>
#include <iostream>

int main(int count, char** arguments) {
  lite::Network network;
  network.load_model(arguments[1]);
  for (int index = 3; index < count; ++index) {
    const auto input = network.get_input_tensor(index - 3);
    std::ifstream(arguments[index], std::ios::binary)
        .read(static_cast<char*>(input->get_memory_ptr()), input->get_tensor_total_size_in_byte());
  }
  std::cout << "{\"ends_ns\": [";
  for (int run = 0; run < std::atoi(arguments[2]); ++run) {
    network.forward();
    std::cout << (run ? ", " : "")
              << std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }
  const auto output = network.get_output_tensor(0);
  std::ofstream("first.bin", std::ios::binary)
      .write(static_cast<const char*>(output->get_memory_ptr()), output->get_tensor_total_size_in_byte());
  std::ifstream status("/proc/self/status");
  long peak_kib = 0;
  for (std::string word; status >> word && word != "VmHWM:";) continue;
  status >> peak_kib;
  std::cout << "], \"peak_kib\": " << peak_kib << "}\n";
}
