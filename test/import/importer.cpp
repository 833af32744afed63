// Does with imported models what a Python test asks, in a process that has no Python.
//
//   importer COMMANDS RESULTS
//
// COMMANDS is a list of tuples from `torch.save`. Rank 0 writes a list with the result of each: a
// value, or the text of an error. driver.py is the other side.

#include <fmt/format.h>
#include <fsdp/fsdp.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/torch.h>

#include <fstream>
#include <iostream>

namespace {

using c10::IValue;
using Options = c10::impl::GenericDict;

const fsdp::World& world() {
  static const fsdp::World joined = [] {
    const auto device = c10::utils::get_env("FSDP_TEST_DEVICE");
    fsdp::World made =
        fsdp::init({.device = device ? std::optional(c10::Device(*device)) : std::nullopt});
    made.set_resident_budget(0);
    return made;
  }();
  return joined;
}

IValue with_tensors(const IValue& value, const std::function<at::Tensor(at::Tensor)>& change) {
  if (value.isTensor()) {
    return change(value.toTensor());
  }
  if (value.isTuple()) {
    std::vector<IValue> elements;
    for (const IValue& each : value.toTupleRef().elements()) {
      elements.push_back(with_tensors(each, change));
    }
    return c10::ivalue::Tuple::create(elements);
  }
  if (value.isList()) {
    c10::impl::GenericList list(c10::AnyType::get());
    for (const IValue& each : value.toListRef()) {
      list.push_back(with_tensors(each, change));
    }
    return list;
  }
  if (!value.isGenericDict()) {
    return value;
  }
  Options dict(c10::StringType::get(), c10::AnyType::get());
  for (const auto& entry : value.toGenericDict()) {
    dict.insert(entry.key(), with_tensors(entry.value(), change));
  }
  return dict;
}

std::string text(const Options& options, const std::string& key) {
  return options.contains(key) ? options.at(key).toStringRef() : "";
}

// A name with a capital letter is a class.
fsdp::wrap::Policy policy(const std::string& name) {
  if (name.empty()) {
    return {};
  }
  return std::isupper(name[0]) != 0 ? fsdp::wrap::by_class(name) : fsdp::wrap::by_name(name);
}

std::int64_t number_in(const char* path, const std::string& key) {
  std::ifstream file(path);
  for (std::string word; file >> word && word != key;) {
  }
  std::int64_t number = 0;
  file >> number;
  return number;
}

class Session {
 public:
  IValue obey(const std::string& verb, const std::vector<IValue>& arguments) {
    if (!model_ && verb != "load" && verb != "hold" && verb != "counts") {
      return "there is no model";
    }
    if (verb == "load") {
      load(arguments[0].toStringRef(), arguments[1].toGenericDict());
    } else if (verb == "hold") {
      hold(arguments[0].toStringRef(), arguments[1].toTupleRef().elements().vec());
    } else if (verb == "shard") {
      return shard(arguments[0].toGenericDict());
    } else if (verb == "step" || verb == "call") {
      return call(arguments[0], arguments[1], /*steps=*/verb == "step");
    } else if (verb == "weights") {
      return weights();
    } else if (verb == "counts") {
      return counts();
    } else {
      change(verb, arguments.empty() ? "" : arguments[0].toStringRef());
    }
    return {};
  }

 private:
  void adopt(std::shared_ptr<fsdp::ImportedModel> model) {
    optimizer_.reset();
    model_ = std::move(model);
    is_sharded_ = false;
  }

  void load(const std::string& path, const Options& given) {
    fsdp::LoadModelOptions options{.activation_checkpoint = policy(text(given, "recompute")),
                                   .eval_file = text(given, "eval_file"),
                                   .differentiate_custom_functions = given.contains("custom")};
    if (given.contains("ties")) {
      for (const auto& tie : given.at("ties").toGenericDict()) {
        options.ties[tie.key().toStringRef()] = tie.value().toStringRef();
      }
    }
    adopt(nullptr);
    adopt(fsdp::load_model(fmt::format(fmt::runtime(path), world().rank()), options));
  }

  // Several calls let the JIT profile and fuse.
  void hold(const std::string& path, const std::vector<IValue>& inputs) {
    torch::jit::Module module = torch::jit::load(path);
    for (int i = 0; i < 4; ++i) {
      module.forward(inputs);
    }
    adopt(fsdp::as_module(module));
  }

  IValue shard(const Options& given) {
    fsdp::ShardOptions options{.sync_batch_norm = true};
    if (given.contains("wrap")) {
      options.auto_wrap = policy(text(given, "wrap"));
    }
    if (given.contains("bf16")) {
      options.mp_policy = {.param_dtype = torch::kBFloat16, .reduce_dtype = torch::kFloat};
    }
    const std::string table = c10::str(fsdp::fully_shard(model_, options));
    is_sharded_ = true;
    return table;
  }

  // Each rank of a sharded model takes its part of the batch.
  IValue call(const IValue& positional, const IValue& named, bool steps) {
    const auto own_part = [&](const at::Tensor& tensor) {
      const bool splits = is_sharded_ && steps;
      return (splits ? tensor.chunk(world().size())[world().rank()] : tensor)
          .to(is_sharded_ ? world().device() : torch::kCPU);
    };
    fsdp::ImportedModel::Keywords keywords;
    for (const auto& entry : named.toGenericDict()) {
      keywords[entry.key().toStringRef()] = with_tensors(entry.value(), own_part);
    }
    const std::vector<IValue> results =
        model_->forward(with_tensors(positional, own_part).toTupleRef().elements().vec(), keywords);
    if (!steps) {
      return with_tensors(c10::ivalue::Tuple::create(results),
                          [](const at::Tensor& tensor) { return tensor.detach().cpu(); });
    }
    const at::Tensor first = results.at(0).toTensor();
    const at::Tensor loss = first.dim() == 0 ? first : first.sub(1).square().mean();
    optimizer().zero_grad();
    loss.backward();
    optimizer().step();
    return (is_sharded_ ? fsdp::mean_over_ranks(loss.detach()) : loss).item<double>();
  }

  torch::optim::SGD& optimizer() {
    if (!optimizer_) {
      std::vector<at::Tensor> distinct;
      for (const at::Tensor& p : model_->parameters()) {
        if (std::ranges::none_of(distinct, [&](const at::Tensor& q) { return q.is_same(p); })) {
          distinct.push_back(p);
        }
      }
      optimizer_.emplace(distinct, torch::optim::SGDOptions(0.01).momentum(0.5));
    }
    return *optimizer_;
  }

  [[nodiscard]] IValue weights() const {
    c10::Dict<std::string, at::Tensor> state;
    for (const auto& table : {model_->named_parameters(), model_->named_buffers()}) {
      for (const auto& entry : table) {
        const at::Tensor own = entry.value().detach();
        state.insert(entry.key(), at::empty(own.sizes(), own.scalar_type()).copy_(own));
      }
    }
    return state;
  }

  // Bytes that this rank has read, the most that it has held since the last time, and holds now.
  static IValue counts() {
    const std::int64_t peak = number_in("/proc/self/status", "VmHWM:") * 1024;
    std::ofstream("/proc/self/clear_refs") << "5";
    return c10::ivalue::Tuple::create(number_in("/proc/self/io", "rchar:"), peak,
                                      number_in("/proc/self/status", "VmRSS:") * 1024);
  }

  void change(const std::string& verb, const std::string& word) {
    if (verb == "eval" || verb == "train") {
      (word.empty() ? *model_ : *model_->named_modules("", false)[word]).train(verb == "train");
    } else if (verb == "pretrained") {
      fsdp::load_pretrained(word, model_);
    } else if (verb == "save") {
      fsdp::save_checkpoint(word, model_, optimizer());
    } else if (verb == "double") {
      model_->to(torch::kDouble);
    } else if (verb == "replace") {
      model_->replace_module(word, torch::nn::Linear(1, 1));
    } else if (verb == "touch") {
      if (world().rank() == 0) {
        model_->named_parameters()[word].detach().mul_(2);
      }
    } else if (verb == "overwrite") {
      std::ofstream(word, std::ios::app) << "more";
    } else {
      throw std::logic_error("there is no command " + verb);
    }
  }

  std::shared_ptr<fsdp::ImportedModel> model_;
  std::optional<torch::optim::SGD> optimizer_;
  bool is_sharded_ = false;
};

}  // namespace

int main(int /*argc*/, char** argv) try {
  std::ifstream input(argv[1], std::ios::binary);
  const IValue commands = torch::pickle_load({std::istreambuf_iterator<char>(input), {}});
  Session session;
  c10::impl::GenericList results(c10::AnyType::get());
  for (const IValue& command : commands.toListRef()) {
    const auto& words = command.toTupleRef().elements();
    const auto failed = [&](const char* kind, const char* what) {
      results.push_back(fmt::format("{}: {}", kind, what));
    };
    try {
      results.push_back(
          session.obey(words[0].toStringRef(), std::vector(words.begin() + 1, words.end())));
    } catch (const fsdp::CheckpointError& error) {
      failed("CheckpointError", error.what());
    } catch (const fsdp::UsageError& error) {
      failed("UsageError", error.what());
    } catch (const c10::Error& error) {
      failed("TorchError", error.what_without_backtrace());
    }
  }
  if (world().rank() == 0) {
    const std::vector<char> bytes = torch::pickle_save(results);
    std::ofstream(argv[2], std::ios::binary).write(bytes.data(), std::ssize(bytes));
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}
