// The frame around every call, the names of errors, and the `mock_` functions through which tests look inside.
#include "driver.h"

Driver &driver() {
    static Driver *state = new Driver;  // Never destroyed: finalizers call the driver while the process exits.
    return *state;
}

Object::Object() { driver().objects.insert(this); }

void Object::destroy() { driver().objects.erase(this); }

CUresult call(const char *name, bool needs_initialization, void (*body)(const void *), const void *closure) {
    Driver &state = driver();
    if (state.forked) return NOT_INITIALIZED;  // As with the real driver, a child forked after cuInit has no GPU.
    std::lock_guard<std::mutex> held(state.lock);
    state.calls[name]++;
    try {
        if (auto planted = state.planted.extract(name)) throw Refusal{planted.mapped(), "a test planted this failure"};
        require(state.initialized || !needs_initialization, NOT_INITIALIZED, "cuInit has not been called");
        body(closure);
        return SUCCESS;
    } catch (const Refusal &refusal) {
        if (!refusal.reason.empty()) state.complaint = name + (": " + refusal.reason);
        return refusal.result;
    }
}

static CUresult describe(int result, const char **words, bool by_name) {
    switch (result) {
    case SUCCESS: *words = by_name ? "CUDA_SUCCESS" : "no error"; return SUCCESS;
#define DESCRIPTION(name, code, text) case code: *words = by_name ? "CUDA_ERROR_" #name : text; return SUCCESS;
        RESULTS(DESCRIPTION)
    default: *words = nullptr; return INVALID_VALUE;
    }
}

EXPORT CUresult cuGetErrorName(int result, const char **name) { return describe(result, name, true); }

EXPORT CUresult cuGetErrorString(int result, const char **text) { return describe(result, text, false); }

EXPORT long mock_calls(const char *name) {
    std::lock_guard<std::mutex> held(driver().lock);
    return driver().calls[name];
}

EXPORT long mock_allocations() {
    std::lock_guard<std::mutex> held(driver().lock);
    return driver().allocations.size();
}

EXPORT const char *mock_complaint() { return driver().complaint.c_str(); }

EXPORT void mock_fail_next(const char *name, CUresult result) {
    std::lock_guard<std::mutex> held(driver().lock);
    driver().planted[name] = result;
}

// Finishes all work, and forgets faults and captures, so that one test's trouble does not fail the next.
EXPORT void mock_recover() {
    Driver &state = driver();
    std::lock_guard<std::mutex> held(state.lock);
    for (auto [device, context] : state.primary) {
        drain(*context);
        context->fault = SUCCESS;
        for (Stream *stream : context->streams) stream->capture = nullptr;
    }
    state.captures.clear();
    state.calls.clear();
    state.planted.clear();
    state.complaint.clear();
}
