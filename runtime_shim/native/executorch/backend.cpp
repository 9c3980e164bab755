// The ExecuTorch backend "VkpteBackend", which plays the plan that `vkpte compile --embed` wrote.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/core/exec_aten/util/dim_order_util.h>
#include <executorch/runtime/core/exec_aten/util/tensor_util.h>

#include "vkpte.h"
extern "C" {
#include "../src/sha256.h"
}

namespace {

using namespace executorch::runtime;
using executorch::aten::SizesType;

constexpr std::string_view PLAN_SUFFIX = ".vkpte-plan"; // Its key starts with its SHA256.

// ExecuTorch gives named data only whole, so the last blob is kept for the reads that follow.
class HeldBlob {
  public:
    const FreeableBuffer *get(const NamedDataMap &map, std::string_view key) {
        if (data_ && key == key_) return &*data_;
        release();
        Result<FreeableBuffer> found = map.get_data(key);
        if (!found.ok()) return nullptr;
        key_ = key;
        return &data_.emplace(std::move(*found));
    }

    bool read(const NamedDataMap &map, std::string_view key, uint64_t offset, void *buffer,
              size_t size) {
        const FreeableBuffer *data = get(map, key);
        if (!data || offset > data->size() || size > data->size() - offset) return false;
        if (size) memcpy(buffer, static_cast<const char *>(data->data()) + offset, size);
        return true;
    }

    void release() { data_.reset(); }

  private:
    std::string key_;
    std::optional<FreeableBuffer> data_;
};

// The weights, arena and state that the delegates of one loaded .pte share.
struct Session {
    const void *identity;
    std::string plan_key;
    std::mutex mutex; // Guards the rest.
    vkpte_program *program = nullptr;
    std::set<std::string> users; // The `name` of each of its delegates.
    const NamedDataMap *map = nullptr;
    HeldBlob plan, weight;

    ~Session() { vkpte_close(program); }
};

// A session's exclusive use, with the caller's map: another method's may be gone by now.
class Turn {
  public:
    Turn(Session &session, const NamedDataMap *map) : session_(session), lock_(session.mutex) {
        session.map = map;
    }
    ~Turn() {
        session_.plan.release();
        session_.weight.release();
    }

  private:
    Session &session_;
    std::lock_guard<std::mutex> lock_;
};

struct Delegate {
    std::shared_ptr<Session> session;
    const NamedDataMap *map;
    const vkpte_method *method;
    std::string name; // ExecuTorch's method, and the blob's digest.
};

Error report(const Session &session, vkpte_status status) {
    if (status == VKPTE_OK) return Error::Ok;
    ET_LOG(Error, "vkpte: %s", vkpte_error(session.program));
    switch (status) {
    case VKPTE_BAD_INPUT: return Error::InvalidArgument;
    case VKPTE_BAD_FILE: return Error::InvalidProgram;
    case VKPTE_NO_MEMORY: return Error::MemoryAllocationFailed;
    case VKPTE_NEEDS_RESET:
        // A reset here would let the caller go on, unaware that the state is lost.
        ET_LOG(Error, "vkpte: to reset it, unload all of its methods and load them again");
        return Error::InvalidState;
    default: return Error::DelegateInvalidCompatibility;
    }
}

Error open(Session &session, const NamedDataMap *map) {
    Turn turn(session, map);
    const FreeableBuffer *plan = session.plan.get(*map, session.plan_key);
    ET_CHECK_OR_RETURN_ERROR(plan, InvalidProgram, "vkpte: the plan could not be read");
    vkpte_options options{};
    options.plan.size = plan->size();
    options.plan.context = options.weight_context = &session;
    options.plan.read = [](void *context, uint64_t offset, void *buffer, size_t size) {
        Session &own = *static_cast<Session *>(context);
        return own.plan.read(*own.map, own.plan_key, offset, buffer, size);
    };
    options.read_weight = [](void *context, const char *key, uint64_t offset, void *buffer,
                             size_t size) {
        Session &own = *static_cast<Session *>(context);
        return own.weight.read(*own.map, key, offset, buffer, size);
    };
    return report(session, vkpte_open(&options, &session.program));
}

struct EmbeddedPlan {
    const char *key;
    const void *identity; // The same for all methods of one loaded .pte.
};

// The plan is the first key of its .pte. With a .ptd, each method has a map of its own, which
// lists the .ptd's keys first; the key's address in the loaded .pte then stands for the load.
std::optional<EmbeddedPlan> find_plan(const NamedDataMap *map) {
    if (!map) return {};
    Result<uint32_t> count = map->get_num_keys();
    for (uint32_t i = 0; count.ok() && i < *count; i++) {
        Result<const char *> key = map->get_key(i);
        const char *suffix = key.ok() ? strchr(*key, '.') : nullptr;
        if (suffix && suffix == PLAN_SUFFIX)
            return EmbeddedPlan{*key, i ? static_cast<const void *>(*key) : map};
    }
    return {};
}

std::string hex_digest(const FreeableBuffer &blob) {
    Sha256 sha = sha256_begin(sha256_fastest());
    sha256_add(&sha, blob.data(), blob.size());
    uint8_t digest[DIGEST_BYTES];
    sha256_end(&sha, digest);
    char text[2 * DIGEST_BYTES + 1];
    for (size_t i = 0; i < DIGEST_BYTES; i++) snprintf(text + 2 * i, 3, "%02x", digest[i]);
    return text;
}

Error check_argument(const EValue &value, size_t position) {
    ET_CHECK_OR_RETURN_ERROR(value.isTensor() && value.toTensor().dim() <= VKPTE_MAX_RANK,
                             InvalidArgument, "vkpte: argument %zu is no tensor of up to %d axes",
                             position, VKPTE_MAX_RANK);
    auto order = value.toTensor().dim_order();
    ET_CHECK_OR_RETURN_ERROR(is_contiguous_dim_order(order.data(), order.size()), InvalidArgument,
                             "vkpte: argument %zu is not in the contiguous dim order", position);
    return Error::Ok;
}

vkpte_tensor view_of(const executorch::aten::Tensor &tensor) {
    vkpte_tensor view{};
    view.dtype = static_cast<vkpte_dtype>(tensor.scalar_type());
    view.rank = tensor.dim();
    std::copy(tensor.sizes().begin(), tensor.sizes().end(), view.shape);
    view.data = tensor.const_data_ptr();
    return view;
}

Error write_output(const vkpte_tensor &result, executorch::aten::Tensor &tensor, size_t position) {
    SizesType sizes[VKPTE_MAX_RANK];
    std::copy_n(result.shape, result.rank, sizes);
    bool suits = static_cast<int>(tensor.scalar_type()) == result.dtype &&
                 resize_tensor(tensor, ArrayRef<SizesType>(sizes, result.rank)) == Error::Ok &&
                 (tensor.const_data_ptr() || !tensor.nbytes());
    ET_CHECK_OR_RETURN_ERROR(suits, InvalidArgument,
                             "vkpte: output %zu has another type, or no room for the result",
                             position);
    if (tensor.nbytes()) memcpy(tensor.mutable_data_ptr(), result.data, tensor.nbytes());
    return Error::Ok;
}

class VkpteBackend final : public BackendInterface {
  public:
    // A missing device is reported by `init`, with its reason.
    bool is_available() const override { return true; }

    Result<DelegateHandle *> init(BackendInitContext &context, FreeableBuffer *processed,
                                  ArrayRef<CompileSpec>) const override {
        const NamedDataMap *map = context.get_named_data_map();
        std::optional<EmbeddedPlan> plan = find_plan(map);
        ET_CHECK_OR_RETURN_ERROR(plan, InvalidProgram,
                                 "vkpte: the file has no plan; run `vkpte compile --embed` on it");
        std::string digest = hex_digest(*processed);
        processed->Free();
        const char *caller = context.get_method_name();
        std::string name = std::string(caller ? caller : "") + " " + digest;

        std::lock_guard<std::mutex> lock(mutex_);
        std::shared_ptr<Session> session = session_without(*plan, name);
        if (!session) {
            session = std::make_shared<Session>();
            session->identity = plan->identity;
            session->plan_key = plan->key;
            ET_CHECK_OK_OR_RETURN_ERROR(open(*session, map));
            sessions_.push_front(session);
        }
        Turn turn(*session, map);
        const vkpte_method *method = vkpte_method_at(session->program, 0);
        for (size_t i = 1; method && digest != method->name; i++)
            method = vkpte_method_at(session->program, i);
        ET_CHECK_OR_RETURN_ERROR(method, InvalidProgram,
                                 "vkpte: the plan lacks this delegate; the file is damaged, or "
                                 "was changed after `vkpte compile --embed`");
        session->users.insert(name);
        return new Delegate{session, map, method, name};
    }

    Error execute(BackendExecutionContext &, DelegateHandle *handle,
                  Span<EValue *> args) const override {
        const Delegate &delegate = *static_cast<Delegate *>(handle);
        const vkpte_method &method = *delegate.method;
        size_t count = method.input_count + method.output_count;
        ET_CHECK_OR_RETURN_ERROR(args.size() == count, InvalidProgram,
                                 "vkpte: the delegate has %zu arguments, and its plan %zu",
                                 args.size(), count);
        std::vector<vkpte_tensor> inputs;
        for (size_t i = 0; i < count; i++) {
            ET_CHECK_OK_OR_RETURN_ERROR(check_argument(*args[i], i));
            if (i < method.input_count) inputs.push_back(view_of(args[i]->toTensor()));
        }
        Session &session = *delegate.session;
        Turn turn(session, delegate.map);
        const vkpte_tensor *results;
        vkpte_status status =
            vkpte_run(session.program, method.name, inputs.data(), inputs.size(), &results);
        Error error = report(session, status);
        for (size_t i = 0; error == Error::Ok && i < method.output_count; i++)
            error = write_output(results[i], args[method.input_count + i]->toTensor(), i);
        return error;
    }

    void destroy(DelegateHandle *handle) const override {
        std::unique_ptr<Delegate> delegate(static_cast<Delegate *>(handle));
        if (!delegate) return;
        std::lock_guard<std::mutex> lock(delegate->session->mutex);
        delegate->session->users.erase(delegate->name);
    }

  private:
    // The newest session of this load that lacks the delegate, so that a method which is loaded
    // twice has its state twice.
    std::shared_ptr<Session> session_without(const EmbeddedPlan &plan,
                                             const std::string &name) const {
        sessions_.remove_if([](const auto &each) { return each.expired(); });
        for (const auto &each : sessions_) {
            std::shared_ptr<Session> session = each.lock();
            if (!session || session->identity != plan.identity) continue;
            std::lock_guard<std::mutex> lock(session->mutex);
            if (!session->users.empty() && !session->users.count(name)) return session;
        }
        return nullptr;
    }

    mutable std::mutex mutex_;
    mutable std::list<std::weak_ptr<Session>> sessions_;
};

// It is never destroyed, since an app's static objects may unload their methods later.
[[maybe_unused]] const Error registered = register_backend({"VkpteBackend", new VkpteBackend});

} // namespace
