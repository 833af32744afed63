#include "import/program.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

namespace fsdp::detail::importing {
namespace {

// Version 8.0 to 8.n are compatible: a later one only adds fields and kinds of arguments.
constexpr std::int64_t kSchemaVersion = 8;
constexpr std::int64_t kMaxGraphBytes = 500'000'000;
constexpr std::int64_t kMaxGraphValues = 10'000'000;

std::string program_name_in(ZipFile& zip) {
  if (const std::string version = zip.read("archive_version", kMaxHeaderBytes); version != "0") {
    throw Malformed("its archive has version {:.20?}; expected 0", version);
  }
  constexpr std::string_view kFolder = "models/";
  constexpr std::string_view kSuffix = ".json";
  std::vector<std::string> names;
  bool is_compiled = false;
  for (const std::string& record : zip.records()) {
    is_compiled |= record.starts_with("data/aotinductor/");
    if (record.starts_with(kFolder) && record.ends_with(kSuffix)) {
      names.push_back(
          record.substr(kFolder.size(), record.size() - kFolder.size() - kSuffix.size()));
    }
  }
  if (names.empty() && is_compiled) {
    throw Malformed(
        "it is a package of AOTInductor, whose compiled code can't be trained. Save the exported "
        "program itself, with torch.export.save");
  }
  if (names.size() != 1) {
    throw Malformed("it holds {} exported programs; expected one, as torch.export.save writes",
                    names.size());
  }
  return names.front();
}

std::int64_t static_size_in(const Json& size) {
  return count_in(size.at("as_int"));
}

Sizes static_sizes_in(const Json& list) {
  Sizes sizes;
  std::ranges::transform(list_in(list), std::back_inserter(sizes), static_size_in);
  return sizes;
}

// Where the weights and the constants lie.
class Payloads {
 public:
  Payloads(ModelFile& file, const std::string& program) : file_(&file) {
    for (const std::string kind : {"weights", "constants"}) {
      const std::string table = fmt::format("data/{0}/{1}_{0}_config.json", kind, program);
      if (!file.zip().has(table)) {
        throw Malformed("it has no table of {}. Export it with PyTorch 2.9 or later", kind);
      }
      const Json json = parse_json(file.zip().read(table, kMaxGraphBytes), kMaxGraphValues);
      for (const auto& [name, entry] : object_in(json.at("config"))) {
        entries_[name] = {fmt::format("data/{}/{}", kind, text_in(entry.at("path_name"))), entry};
      }
    }
  }

  // The parameters and persistent buffers, whether or not the graph takes them.
  [[nodiscard]] std::vector<Lifted> state() const {
    std::vector<Lifted> tensors;
    for (const auto& [name, entry] : entries_) {
      if (entry.first.starts_with("data/weights/")) {
        const bool is_parameter = entry.second.at("is_param").get<bool>();
        tensors.push_back(
            {.kind = is_parameter ? Lifted::Kind::Parameter : Lifted::Kind::Buffer, .name = name});
      }
    }
    return tensors;
  }

  // Returns the device that it was on.
  c10::Device describe(Lifted& tensor) const {
    if (!entries_.contains(tensor.name)) {
      throw Malformed("the graph takes it, but the archive lacks it");
    }
    const auto& [record, entry] = entries_.at(tensor.name);
    constexpr int kStrided = 7;
    if (entry.at("use_pickle").get<bool>() || entry.at("tensor_meta").at("layout") != kStrided) {
      throw Malformed("it is sparse or a Python object, such as a subclass of Tensor");
    }
    const Json& meta = entry.at("tensor_meta");
    StoredTensor& stored = tensor.stored;
    stored.type = {.dtype = dtype_in(meta.at("dtype")), .sizes = static_sizes_in(meta.at("sizes"))};
    stored.strides = static_sizes_in(meta.at("strides"));
    const TensorType skipped{.dtype = stored.type.dtype,
                             .sizes = {static_size_in(meta.at("storage_offset"))}};
    check_magnitude(stored.type);
    check_magnitude(skipped);
    if (stored.strides.size() != stored.type.sizes.size()) {
      throw Malformed("its strides don't match its dimensions");
    }
    stored.offset = skipped.bytes();
    const ByteRange storage = file_->zip().extent_of(record);
    tensor.has_values = storage.bytes > 0 || stored.type.bytes() == 0;
    if (tensor.has_values) {
      stored = placed_in(storage, stored, tensor.name, file_->file().size());
    }
    tensor.requires_grad =
        meta.at("requires_grad").get<bool>() &&
        (c10::isFloatingType(stored.type.dtype) || c10::isComplexType(stored.type.dtype));
    return device_in(meta.at("device"));
  }

 private:
  ModelFile* file_;
  std::map<std::string, std::pair<std::string, Json>> entries_;  // Each with its record.
};

std::optional<Lifted> lifted_in(const Json& spec) {
  const auto [kind, input] = variant_in(spec);
  if (kind == "parameter") {
    return Lifted{.kind = Lifted::Kind::Parameter, .name = text_in(input.at("parameter_name"))};
  }
  if (kind == "buffer") {
    return Lifted{
        .kind = input.at("persistent").get<bool>() ? Lifted::Kind::Buffer : Lifted::Kind::Scratch,
        .name = text_in(input.at("buffer_name"))};
  }
  if (kind == "tensor_constant") {
    return Lifted{.name = text_in(input.at("tensor_constant_name"))};
  }
  if (kind != "user_input" && kind != "constant_input") {
    throw Malformed("its graph has an input of the kind '{:.60}', which is not supported", kind);
  }
  return std::nullopt;
}

// The device of the export is that of the first parameter, or else of the first tensor at all.
c10::Device read_lifted(const Json& module, const Payloads& payloads, std::vector<Lifted>& lifted) {
  const Json::array_t& specs = list_in(module.at("signature").at("input_specs"));
  std::vector<c10::Device> devices;
  for (std::size_t i = 0; i < specs.size(); ++i) {
    if (std::optional<Lifted> tensor = lifted_in(specs[i]); tensor && i == lifted.size()) {
      devices.push_back(concerning("tensor", tensor->name.substr(0, 200),
                                   [&] { return payloads.describe(*tensor); }));
      lifted.push_back(*tensor);
    }
  }
  const Json::object_t& values = object_in(module.at("graph").at("tensor_values"));
  c10::Device device = values.empty() ? c10::kCPU : device_in(values.begin()->second.at("device"));
  device = devices.empty() ? device : devices.front();
  for (std::size_t i = 0; i < lifted.size(); ++i) {
    lifted[i].stays_on_host =
        lifted[i].kind == Lifted::Kind::Constant && devices[i].is_cpu() && !device.is_cpu();
  }
  return device;
}

std::vector<Mutation> mutations_in(const Json& module, const std::vector<Lifted>& lifted) {
  const Json::array_t& inputs = list_in(module.at("graph").at("inputs"));
  std::vector<Mutation> mutations;
  for (const Json& spec : list_in(module.at("signature").at("output_specs"))) {
    const auto [kind, output] = variant_in(spec);
    if (kind == "user_output" || kind == "loss_output") {
      break;
    }
    std::ptrdiff_t input = std::ssize(inputs);
    if (kind == "user_input_mutation") {
      const Json wanted = {{"as_tensor", {{"name", output.at("user_input_name")}}}};
      input = std::ranges::find(inputs, wanted) - inputs.begin();
    } else if (kind == "buffer_mutation" || kind == "parameter_mutation") {
      const auto found = std::ranges::find(
          lifted, text_in(output.at(kind == "buffer_mutation" ? "buffer_name" : "parameter_name")),
          &Lifted::name);
      input = found == lifted.end() ? input : found - lifted.begin();
    }
    if (input == std::ssize(inputs)) {
      throw Malformed("its graph has an output of the kind '{:.60}' that is not supported", kind);
    }
    mutations.push_back({.output = mutations.size(), .input = static_cast<std::size_t>(input)});
  }
  return mutations;
}

// A strict export leaves them out of the graph, but Python's model expects them in a checkpoint.
void add_unread_state(const Payloads& payloads, Program& program) {
  std::set<std::string> taken;
  for (const Lifted& tensor : program.lifted) {
    taken.insert(tensor.name);
  }
  Graph& graph = *program.graph;
  for (Lifted& tensor : payloads.state()) {
    if (!taken.contains(tensor.name)) {
      concerning("tensor", tensor.name.substr(0, 200), [&] { payloads.describe(tensor); });
      for (Mutation& mutation : program.mutations) {
        mutation.input += mutation.input >= program.lifted.size() ? 1 : 0;
      }
      tensor.slot = graph.slot_count++;
      graph.inputs.insert(graph.inputs.begin() + std::ssize(program.lifted), tensor.slot);
      program.lifted.push_back(std::move(tensor));
    }
  }
}

FixedModes modes_of(const Graph& graph) {
  FixedModes modes;
  graph.for_each_node([&](const Node& node) {
    if (const std::optional<c10::OperatorHandle>& op = node.op) {
      modes.note(node.calls.empty() ? "" : node.calls.back().path, *op, [&](std::string_view name) {
        const std::optional<int> index = op->schema().argumentIndexWithName(name);
        return index && node.inputs[*index].kind == Argument::Kind::Constant
                   ? std::optional(node.inputs[*index].constant)
                   : std::nullopt;
      });
    }
  });
  return modes;
}

}  // namespace

Program::Program(ModelFile& file) {
  const std::string name = program_name_in(file.zip());
  const Json json = parse_json(file.zip().read(fmt::format("models/{}.json", name), kMaxGraphBytes),
                               kMaxGraphValues);
  if (const Json& version = json.at("schema_version"); version.at("major") != kSchemaVersion) {
    throw Malformed("its graph has the schema version {}.{}, and this libfsdp reads only {}.x",
                    integer_in(version.at("major")), integer_in(version.at("minor")),
                    kSchemaVersion);
  }
  const Json& module = json.at("graph_module");
  const Payloads payloads(file, name);
  GraphReader reader(read_lifted(module, payloads, lifted));
  graph = std::make_shared<Graph>(reader.read(module.at("graph")));
  classes = std::move(reader.classes);
  custom_function = std::move(reader.custom_function);
  mutations = mutations_in(module, lifted);
  modes = modes_of(*graph);
  const Signature& call = signature.emplace(json);
  if (graph->inputs.size() != lifted.size() + call.input_count() ||
      graph->outputs.size() != mutations.size() + call.output_count()) {
    throw Malformed("its signature doesn't fit its graph");
  }
  for (std::size_t i = 0; i < lifted.size(); ++i) {
    lifted[i].slot = graph->inputs[i];
  }
  add_unread_state(payloads, *this);
}

}  // namespace fsdp::detail::importing
