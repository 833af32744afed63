#include "state/model_load.h"

#include <ATen/ops/empty.h>

#include <map>
#include <memory>
#include <unordered_set>

#include "param/rows.h"
#include "support/hash.h"

namespace fsdp::detail {
namespace {

bool is_to_be_encoded(const Source& source, const std::string& key, const Item& item) {
  return item.is_encoded() && source.types().at(key).dtype != at::kByte;
}

Item as_in_source(Item item, const Source& source, const std::string& key) {
  item.type = is_to_be_encoded(source, key, item) ? item.built_type() : item.type;
  return item;
}

}  // namespace

ModelLoad::ModelLoad(const ModelState& model, Source& source, const Rename& rename)
    : source_(&source) {
  std::vector<std::vector<std::string>> keys_of(model.items.size());
  std::map<std::string, std::size_t> item_of;
  for (const auto& [name, item] : model.keys) {
    const std::string key = rename ? rename(name) : name;
    if (key.empty()) {
      continue;
    }
    if (item_of.emplace(key, item).first->second != item) {
      fail("the renaming gives both '{}' and '{}' the name '{}'", model.items[item_of[key]].name,
           name, key);
    }
    keys_of[item].push_back(key);
  }

  for (std::size_t i = 0; i < model.items.size(); ++i) {
    const Item& item = model.items[i];
    const std::string* first = nullptr;
    for (const std::string& key : keys_of[i]) {
      if (!source.types().contains(key)) {
        continue;
      }
      source.require_fit(key, as_in_source(item, source, key));
      if (first == nullptr) {
        first = &key;
        reads_.emplace_back(key, &item);
      } else if (!source.have_same_rows(*first, key, item.own_rows())) {
        fail("'{}' and '{}' are one tied tensor in the model, but differ in {}", *first, key,
             source.place_of(key));
      }
    }
    if (first == nullptr) {
      report_.missing.insert(report_.missing.end(), keys_of[i].begin(), keys_of[i].end());
    } else {
      require_writable(item);
    }
  }
  for (const auto& [key, type] : source.types()) {
    if (!item_of.contains(key)) {
      report_.unexpected.push_back(key);
    }
  }
}

void ModelLoad::apply() const {
  for (const auto& [key, item] : reads_) {
    if (is_to_be_encoded(*source_, key, *item)) {
      const TensorType type = item->built_type();
      const at::Tensor rows = at::empty(type.sizes_of_rows(item->own_rows().count),
                                        item->local.options().dtype(type.dtype));
      source_->read(key, item->own_rows().first, rows);
      item->unit->store(item->index, rows);
    } else {
      source_->read_part(key, item->own(), item->local);
    }
    // A file is read through the raw pointer, and a rank with no rows must count the write too.
    item->tensor.unsafeGetTensorImpl()->bump_version();
    set_history(item->tensor, stable_hash(key));
    if (const Managed* const managed = find_parameter(item->tensor)) {
      (*managed->unit)[managed->index].note_values();
    }
  }
}

void explain_partial_load(const std::function<void()>& changes) {
  try {
    changes();
  } catch (const CommError&) {
    throw;
  } catch (const std::exception& error) {
    fail<CheckpointError>("{}. That came after the checks, so the state is only partly loaded.",
                          reason_of(error));
  }
}

LoadReport load_model(Session& session, const ModelState& model, Source& source,
                      const LoadPretrainedOptions& options, const std::string& caller) {
  std::unique_ptr<ModelLoad> load;
  session.peers().together([&] {
    load = std::make_unique<ModelLoad>(model, source, options.rename);
    if (options.strict) {
      require_complete(load->report(), caller);
    }
  });
  session.finish_by_writing([&] { explain_partial_load([&] { load->apply(); }); });
  return load->report();
}

LoadReport load_dict(const ModelState& model, const StateDict& state, const LoadOptions& options,
                     const DictOrigin& origin) {
  std::unordered_set<std::string> managed;
  for (const auto& [name, i] : model.keys) {
    if (find_parameter(model.items[i].tensor) != nullptr) {
      managed.insert(name);
    }
  }
  const DictArgument argument(state, options, model.engine ? model.engine->rank() : 0);
  const std::string keys =
      argument.describe([&](const std::string& key) { return managed.contains(key); });
  Session session(model.engine, "calling " + origin.caller + model.description + keys);
  return load_model(session, model, *argument.source(session, origin), {.strict = options.strict},
                    origin.caller);
}

}  // namespace fsdp::detail
