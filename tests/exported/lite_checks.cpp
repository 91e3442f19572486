// Checks holdall/lite.hpp, on a model that doubles a float32 'x' into 'y' and was exported for 2x3 and 4x3.
#include <holdall/lite.hpp>
#include <iostream>
#include <numeric>

using namespace lite;
using Numbers = std::vector<float>;

#define CHECK(...) ((__VA_ARGS__) ? void() : throw std::logic_error("line " + std::to_string(__LINE__)))
#define REFUSED(words, ...) CHECK(refusal([&] { __VA_ARGS__; }).find(words) != std::string::npos)

namespace {

template <class Action>
std::string refusal(const Action& action) try {
  action();
  return "";
} catch (const Error& error) {
  return error.what();
}

Numbers numbers(const Tensor& tensor) {
  Tensor dense;
  dense.copy_from(tensor);
  const float* start = static_cast<float*>(dense.get_memory_ptr());
  return {start, start + dense.get_tensor_total_size_in_byte() / sizeof(float)};
}

Tensor counting(size_t rows, size_t columns) {
  Tensor tensor(LITE_CPU, Layout{{rows, columns}, 2});
  float* start = static_cast<float*>(tensor.get_memory_ptr());
  std::iota(start, start + rows * columns, 0.f);
  return tensor;
}

void tensors() {
  Tensor unset, grid = counting(3, 4), alias;
  REFUSED("no layout", unset.get_memory_ptr());
  REFUSED("LITE_CPU", Tensor{LITE_CUDA});
  REFUSED("too large", unset.set_layout({{SIZE_MAX, 2}, 2}));
  CHECK(*static_cast<float*>(grid.get_memory_ptr({2, 1})) == 9);
  REFUSED("outside", grid.get_memory_ptr({3}));

  const auto rows = grid.slice({1}, {2}), corners = grid.slice({0, 0}, {3, 4}, {2, 3});
  CHECK(rows->is_continue_memory() && numbers(*rows) == Numbers{4, 5, 6, 7});
  CHECK(!corners->is_continue_memory() && numbers(*corners) == Numbers{0, 3, 8, 11});
  CHECK(numbers(*corners->slice({1}, {2})) == Numbers{8, 11});
  REFUSED("outside", grid.slice({0}, {4}));
  REFUSED("no gaps", corners->reshape({4}));
  corners->copy_from(counting(2, 2));
  rows->fill_zero();
  alias.share_memory_with(grid);
  CHECK(numbers(alias) == Numbers{0, 1, 2, 1, 0, 0, 0, 0, 2, 9, 10, 3});

  grid.reshape({2, -1, 3});
  CHECK(grid.get_layout() == Layout{{2, 2, 3}, 3} && grid.get_memory_ptr() == alias.get_memory_ptr());
  REFUSED("number of elements", grid.reshape({5, -1}));
  REFUSED("only one", grid.reshape({-1, -1}));
  float few[3];
  REFUSED("too small", grid.reset(few, sizeof few));
}

void networks(const std::string& folder) {
  auto first = std::make_shared<Network>();
  REFUSED("load_model first", first->forward());
  REFUSED("cannot open", first->load_model(folder + "/absent"));
  Runtime::set_cpu_threads_number(first, 1);
  first->load_model(folder);
  REFUSED("already", first->load_model(folder));
  CHECK(Runtime::get_cpu_threads_number(first) == 1);
  CHECK(first->get_all_input_name() == std::vector<std::string>{"x"} && first->get_output_name(0) == "y");
  REFUSED("no such", first->get_io_tensor("x", LITE_OUTPUT));
  REFUSED("no tensor 1", first->get_input_tensor(1));
  CHECK(Runtime::get_model_io_info(folder).outputs.at(0).config_layout == Layout{{2, 3}, 2});

  const auto x = first->get_io_tensor("x"), y = first->get_output_tensor(0);
  std::string events;
  first->set_start_callback([&](const auto& inputs) { events += inputs.at("x").first.name; });
  first->set_finish_callback([&](const auto& outputs) { events += outputs.at("y").first.name; });
  x->share_memory_with(*counting(2, 6).slice({0, 0}, {2, 6}, {1, 2}));
  first->forward();
  first->wait();
  first->wait();
  CHECK(events == "xy" && numbers(*y) == Numbers{0, 4, 8, 12, 16, 20});

  Numbers lent(6);
  y->reset(lent.data(), y->get_layout());
  x->set_layout({{3, 3}, 2});
  REFUSED("'x' float32[3,3], but the plans are for float32[2,3], or float32[4,3]", first->forward());
  x->copy_from(counting(4, 3));
  REFUSED("needs memory for float32[4,3]", first->forward());
  x->copy_from(counting(2, 3));
  first->forward();
  CHECK(lent == Numbers{0, 2, 4, 6, 8, 10});

  const auto second = std::make_shared<Network>(NetworkIO{{{"x", true, LITE_IO_VALUE, {{4, 3}, 2}}}});
  Runtime::shared_weight_with_network(second, first);
  first.reset();
  CHECK(second->get_output_tensor(0)->get_layout() == Layout{{4, 3}, 2});
  second->get_input_tensor(0)->copy_from(counting(4, 3));
  second->set_async_callback([&] { events = "done"; }).forward();
  CHECK(events == "done" && numbers(*second->get_output_tensor(0)).back() == 22);
  REFUSED("no such", Network(NetworkIO{{{"z"}}}).load_model(folder));
}

}  // namespace

int main(int, char** arguments) {
  tensors();
  networks(arguments[1]);
}
