#include "state/checkpoint/save_job.h"

#include <chrono>

#include "compat/generator.h"
#include "state/values.h"

namespace fsdp::detail {
namespace {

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

[[noreturn]] void refuse_second(const std::string& name) {
  fail("two tensors would be saved as '{}'. Give their models or optimizers other names.", name);
}

}  // namespace

SaveJob::SaveJob(Session& session, const Subjects& subjects, const TrainingState& state,
                 const SaveOptions& options)
    : rank_(session.rank()),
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
      add_own(generator_key(name), bytes);
    }
    report_["values"] = add_values(options.rank_values, [&](const auto& key, const auto& tensor) {
      add_own(rank_value_key(key), tensor);
    });
    if (rank_ == 0) {
      manifest_.details["values"] = add_values(options.values, [&](const auto& key,
                                                                   const auto& tensor) {
        add(value_tensor_name(key), {.name = key, .type = TensorType::of(tensor), .local = tensor});
      });
    }
  });
}

// The copies of a mesh take turns, so that all ranks write alike.
void SaveJob::add(const std::string& name, const Item& item) {
  require_storable(name, item.type.dtype);
  const auto piece_of = [&](int writer, const Box& box) {
    Piece piece = Piece::of_rows(writer, item.type, item.type.rows());
    if (!piece.sizes.empty()) {
      std::ranges::copy(box.origin, piece.origin.begin());
      std::ranges::copy(box.sizes, piece.sizes.begin());
    }
    return piece;
  };
  std::vector<Piece> pieces;  // Only rank 0 lists the other ranks'.
  if (!item.is_cut() || item.type.bytes() == 0) {
    pieces.push_back(piece_of(0, {{0}, {item.type.rows().count}}));
  } else {
    const UnitGroups& groups = item.unit->groups();
    const auto copy = static_cast<int>((item.unit->id() + item.index) % groups.copies->size());
    const int first = rank_ == 0 ? 0 : groups.holders->rank();
    for (int holder = first; holder < (rank_ == 0 ? groups.holders->size() : first + 1); ++holder) {
      if (const Box box = item.part_of(holder); box.cells() > 0) {
        pieces.push_back(piece_of(groups.mesh.rank_of(copy, holder), box));
      }
    }
  }
  if (const auto own = std::ranges::find(pieces, rank_, &Piece::file); own != pieces.end()) {
    entries_.push_back({name, {item.type.dtype, own->sizes}, own->origin});
    tensors_.push_back(item.local_or_zeros());
  }
  if (rank_ == 0 &&
      !manifest_.catalog.tensors.try_emplace(name, item.type, as_runs(std::move(pieces))).second) {
    refuse_second(name);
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

void SaveJob::add_own(const std::string& key, const at::Tensor& tensor) {
  const std::string name = own_tensor_name(rank_, key);
  require_storable(name, tensor.scalar_type());
  entries_.push_back({name, TensorType::of(tensor)});
  tensors_.push_back(tensor);
  report_["tensors"][key] = json_of(entries_.back().type);
}

void SaveJob::take_snapshot() {
  for (at::Tensor& tensor : tensors_) {
    tensor = plain_copy(tensor, at::kCPU);
  }
}

void SaveJob::write(File file) {
  SafetensorsWriter writer(std::move(file), std::move(entries_), SafetensorsWriter::Kind::Pieces);
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    writer.append(i, std::exchange(tensors_[i], {}));
  }
  const Seal seal = writer.finish();
  report_.update({{"bytes", seal.bytes}, {"header_checksum", seal.header_checksum}});
}

void SaveJob::add_file(int rank, Json report) {
  const Seal seal{.bytes = report.at("bytes"), .header_checksum = report.at("header_checksum")};
  manifest_.catalog.files.push_back({piece_file_name(rank), seal});
  for (const auto& [key, type] : object_in(report.at("tensors"))) {
    if (manifest_.catalog.tensors.contains(own_tensor_name(rank, key))) {
      refuse_second(own_tensor_name(rank, key));
    }
  }
  add_details_of_next_rank(manifest_, {{"values", std::move(report.at("values"))},
                                       {"tensors", std::move(report.at("tensors"))}});
}

Manifest& SaveJob::finish(Peers& peers) {
  std::string report;
  peers.together([&] { report = report_.dump(); });
  const std::vector<std::string> reports = peers.exchange(report);
  peers.together([&] {
    for (int rank = 0; rank_ == 0 && rank < peers.size(); ++rank) {
      add_file(rank, Json::parse(reports[rank]));
    }
  });
  manifest_.saved_at = std::chrono::duration_cast<std::chrono::microseconds>(
                           std::chrono::system_clock::now().time_since_epoch())
                           .count();
  return manifest_;
}

}  // namespace fsdp::detail
