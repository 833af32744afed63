#include "state/checkpoint/save_job.h"

#include <chrono>

#include "compat/generator.h"
#include "state/files/history.h"
#include "state/values.h"

namespace fsdp::detail {
namespace {

// All of them are in a checkpoint's way, since PyTorch's reader would take them for its pieces.
std::vector<std::string> safetensors_in(const fs::path& folder) {
  std::error_code absent;
  std::vector<std::string> names =
      fs::is_directory(folder, absent) ? names_in(folder) : std::vector<std::string>();
  std::erase_if(names, [](const std::string& name) { return !name.ends_with(kSafetensors); });
  return names;
}

at::Tensor checked_value(const std::string& key, const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_meta() ||
      find_by_storage(tensor) != nullptr) {
    fail("can't save value '{}': expected a dense tensor that is no part of a sharded model", key);
  }
  wait_for_values(tensor);
  return tensor.detach();
}

Json add_values(const Values& values,
                const std::function<void(const std::string&, const at::Tensor&)>& add_tensor) {
  Values plain;
  Json tensors = Json::array();
  for (const auto& [key, value] : values) {
    if (value.isTensor()) {
      add_tensor(key, checked_value(key, value.toTensor()));
      tensors.push_back(key);
    } else {
      plain[key] = value;
    }
  }
  return {{"plain", encode_values(plain)}, {"tensors", std::move(tensors)}};
}

Json positions_of(Peers& peers, const TrainingState& state) {
  Json positions = Json::object();
  for (const auto& [name, sampler] : state.samplers) {
    SamplerPosition at;
    peers.together([&] { at = sampler.get().position(); });
    positions[name] = {
        {"size", at.size}, {"seed", at.seed}, {"epoch", at.epoch}, {"samples", at.samples}};
    if (const auto texts = peers.distinct(positions[name].dump()); texts.size() > 1) {
      fail(
          "sampler '{}' is at {} on rank 0, but at {} on rank {}. Every rank must take the same "
          "batches.",
          name, texts[0].second, texts[1].second, texts[1].first);
    }
  }
  return positions;
}

}  // namespace

SaveJob::SaveJob(Session& session, const fs::path& folder, const Subjects& subjects,
                 const TrainingState& state, const SaveOptions& options)
    : rank_(session.rank()),
      keep_last_(options.keep_last),
      report_{{"tensors", Json::object()}},
      manifest_{.catalog = {}, .step = options.step} {
  Peers& peers = session.peers();
  std::map<std::string, OptimizerItems> optimizers;
  for (const auto& [name, optimizer] : state.optimizers) {
    optimizers[name] = collect_optimizer(session, optimizer, subjects.for_optimizers());
  }
  std::map<std::string, at::Tensor> random;
  Json shared = Json::object();
  for (const auto& [name, generator] : generators_of(state, session.device())) {
    random[name] = compat::generator_state(generator);
    shared[name] = {{"same_on_all_ranks", peers.agree_on(std::string(bytes_in(random[name])))}};
  }
  manifest_.details = {{"optimizers", Json::object()},
                       {"generators", shared},
                       {"samplers", positions_of(peers, state)}};

  peers.together([&] {
    for (const auto& [name, model] : subjects.models) {
      // A tied tensor goes in under each name, all of which PyTorch's reader looks for.
      std::vector<std::string>& keys = manifest_.models[name];
      for (const auto& [key, item] : model.keys) {
        add(model_tensor_name(name, key), model.items[item]);
        keys.push_back(key);
        if (const Item& each = model.items[item]; each.is_encoded()) {
          manifest_.details["codecs"][model_tensor_name(name, key)] =
              each.unit->precision().frozen_codec->name();
        }
      }
    }
    for (const auto& [name, items] : optimizers) {
      add_optimizer(name, items);
    }
    for (const auto& [name, bytes] : random) {
      add_own(generator_tensor_name(rank_, name), bytes);
    }
    report_["values"] = add_values(options.rank_values, [&](const auto& key, const auto& tensor) {
      add_own(rank_value_tensor_name(rank_, key), tensor);
    });
    if (rank_ == 0) {
      manifest_.details["values"] = add_values(
          options.values,
          [&](const auto& key, const auto& tensor) { add_own(value_tensor_name(key), tensor); });
      clear_leftovers_of_series(folder, options.step);
      staging_ = std::make_unique<Staging>(folder, kCheckpointFolder, safetensors_in(folder));
      folder_ = fs::absolute(folder);  // The working directory may change during the save.
    }
  });
  staging_folder_ = peers.exchange(staging_ ? staging_->path() : "").front();
}

// The copies of a mesh take turns, so that all ranks write alike.
void SaveJob::add(const std::string& name, const Item& item) {
  require_storable(name, item.type.dtype);
  Catalog::Tensor tensor{.type = item.type, .pieces = {}};
  const auto add_piece = [&](int writer, const Box& box) {
    Piece& piece = tensor.pieces.emplace_back(Piece::of_rows(writer, item.type, item.type.rows()));
    if (!piece.sizes.empty()) {
      std::ranges::copy(box.origin, piece.origin.begin());
      std::ranges::copy(box.sizes, piece.sizes.begin());
    }
    if (writer == rank_) {
      entries_.push_back({name, {item.type.dtype, piece.sizes}, piece.origin});
      tensors_.push_back(item.local_or_zeros());
    }
  };
  if (!item.is_cut() || item.type.bytes() == 0) {
    add_piece(0, {{0}, {item.type.rows().count}});
  } else {
    const MeshShape& mesh = item.unit->groups().mesh;
    const auto copy = static_cast<int>((item.unit->id() + item.index) % mesh.copies.size());
    for (int holder = 0; holder < mesh.holders.size(); ++holder) {
      if (const Box box = item.part_of(holder); box.cells() > 0) {
        add_piece(mesh.rank_of(copy, holder), box);
      }
    }
  }
  add_to_catalog(name, std::move(tensor));
}

void SaveJob::add_to_catalog(const std::string& name, Catalog::Tensor tensor) {
  if (rank_ == 0 && !manifest_.catalog.tensors.emplace(name, std::move(tensor)).second) {
    fail("two tensors would be saved as '{}'. Give their models or optimizers other names.", name);
  }
}

void SaveJob::add_optimizer(const std::string& name, const OptimizerItems& items) {
  manifest_.details["optimizers"][name] = json_of(items.outline);
  std::vector<std::string>& keys = manifest_.optimizers[name];
  for (const auto* const list : {&items.tensors, &items.scalars}) {
    for (const Item& item : *list) {
      add(optimizer_tensor_name(name, item.name), item);
      keys.push_back(item.name);
    }
  }
}

void SaveJob::add_own(const std::string& name, const at::Tensor& tensor) {
  require_storable(name, tensor.scalar_type());
  entries_.push_back({name, TensorType::of(tensor)});
  tensors_.push_back(tensor);
  report_["tensors"][name] = json_of(entries_.back().type);
}

void SaveJob::take_snapshot() {
  for (at::Tensor& tensor : tensors_) {
    tensor = plain_copy(tensor, at::kCPU);
  }
}

void SaveJob::run(Peers& peers) {
  std::string report;
  peers.together([&] {
    if (!is_present(staging_folder_)) {
      fail<CheckpointError>(
          "can't find '{}', which rank 0 has just made. All ranks must share the file system.",
          staging_folder_.string());
    }
    SafetensorsWriter writer(staging_folder_ / piece_file_name(rank_), std::move(entries_),
                             SafetensorsWriter::Kind::Pieces);
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      writer.append(i, std::exchange(tensors_[i], {}));
    }
    const Seal seal = writer.finish();
    report_.update({{"bytes", seal.bytes}, {"header_checksum", seal.header_checksum}});
    report = report_.dump();
  });
  const std::vector<std::string> reports = peers.exchange(report);
  peers.together([&] {
    if (rank_ == 0) {
      commit(reports);
    }
  });
}

void SaveJob::commit(const std::vector<std::string>& reports) {
  std::vector<std::string> files;
  Json& ranks = manifest_.details["ranks"] = Json::array();
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    const Json report = Json::parse(reports[rank]);
    const Seal seal{.bytes = report.at("bytes"), .header_checksum = report.at("header_checksum")};
    manifest_.catalog.files.push_back({files.emplace_back(piece_file_name(rank)), seal});
    ranks.push_back({{"values", report.at("values")}});
    for (const auto& [name, json] : object_in(report.at("tensors"))) {
      const TensorType type = type_in(json);
      add_to_catalog(name, {type, {Piece::of_rows(rank, type, type.rows())}});
    }
  }
  manifest_.saved_at = std::chrono::duration_cast<std::chrono::microseconds>(
                           std::chrono::system_clock::now().time_since_epoch())
                           .count();
  if (const auto file = first_incomplete(staging_folder_, manifest_.catalog.files)) {
    fail<CheckpointError>("'{}' was written, but rank 0 doesn't find it whole", file->string());
  }
  manifest_.sequence = next_sequence(folder_);
  staging_->commit(files, [&](const fs::path& path, const std::string& prefix) {
    write_manifest(path, manifest_, prefix);
  });
  if (keep_last_) {
    try {
      prune_series(folder_, manifest_.step, *keep_last_);
    } catch (const CheckpointError& error) {
      fail<CheckpointError>("'{}' is saved, but an older checkpoint could not be removed: {}",
                            folder_.string(), reason_of(error));
    }
  }
}

}  // namespace fsdp::detail
