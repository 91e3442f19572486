// Runs two networks on one copy of a model's weights, and says how much memory each adds to the process.
//
//     shared_weights exported/model [INPUT ...]
//
// Each INPUT is a file with one input's bytes, as NumPy's `tofile` writes them. Without any, the inputs are zeros.
// The networks' first outputs go to first.bin and second.bin.
#include <fstream>
#include <holdall/lite.hpp>
#include <iostream>

namespace {

long resident_kib() {
  std::ifstream status("/proc/self/status");
  long kib = 0;
  for (std::string word; status >> word && word != "VmRSS:";) continue;
  status >> kib;
  return kib;
}

void fill(lite::Tensor& tensor, const std::string& path) {
  const size_t bytes = tensor.get_tensor_total_size_in_byte();
  std::ifstream file(path, std::ios::binary);
  if (!file.read(static_cast<char*>(tensor.get_memory_ptr()), bytes) || file.peek() != EOF) {
    throw std::runtime_error(path + " is not a file of " + std::to_string(bytes) + " bytes");
  }
}

void run(lite::Network& network, const std::vector<std::string>& inputs, const std::string& name) {
  const long before = resident_kib();
  for (size_t index = 0; index < inputs.size(); ++index) fill(*network.get_input_tensor(index), inputs[index]);
  network.forward();
  network.wait();
  std::cout << "the " << name << " network adds " << resident_kib() - before << " KiB\n";

  const std::shared_ptr<lite::Tensor> output = network.get_output_tensor(0);
  std::ofstream(name + ".bin", std::ios::binary)
      .write(static_cast<const char*>(output->get_memory_ptr()), output->get_tensor_total_size_in_byte());
}

}  // namespace

int main(int count, char** arguments) try {
  if (count < 2) throw std::runtime_error("usage: shared_weights exported/model [INPUT ...]");
  const std::vector<std::string> inputs(arguments + 2, arguments + count);

  const auto first = std::make_shared<lite::Network>();
  first->load_model(arguments[1]);
  run(*first, inputs, "first");

  const auto second = std::make_shared<lite::Network>();
  lite::Runtime::shared_weight_with_network(second, first);  // Takes the place of load_model.
  run(*second, inputs, "second");
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
