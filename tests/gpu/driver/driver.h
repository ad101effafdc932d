// The mock driver's objects, and the frame around each of its functions.
#pragma once

#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <set>

#include "../emulator/emulator.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

#define RESULTS(X)                                                                                                   \
    X(INVALID_VALUE, 1, "invalid argument")                                                                          \
    X(OUT_OF_MEMORY, 2, "out of memory")                                                                             \
    X(NOT_INITIALIZED, 3, "initialization error")                                                                    \
    X(NO_DEVICE, 100, "no CUDA-capable device is detected")                                                          \
    X(INVALID_DEVICE, 101, "invalid device ordinal")                                                                 \
    X(INVALID_CONTEXT, 201, "invalid device context")                                                                \
    X(NO_BINARY_FOR_GPU, 209, "no kernel image is available for execution on the device")                            \
    X(INVALID_PTX, 218, "a PTX JIT compilation failed")                                                              \
    X(UNSUPPORTED_PTX_VERSION, 222, "the provided PTX was compiled with an unsupported toolchain.")                  \
    X(INVALID_HANDLE, 400, "invalid resource handle")                                                                \
    X(ILLEGAL_STATE, 401, "the operation cannot be performed in the present state")                                  \
    X(NOT_FOUND, 500, "named symbol not found")                                                                      \
    X(NOT_READY, 600, "device not ready")                                                                            \
    X(ILLEGAL_ADDRESS, 700, "an illegal memory access was encountered")                                              \
    X(LAUNCH_OUT_OF_RESOURCES, 701, "too many resources requested for launch")                                       \
    X(CONTEXT_IS_DESTROYED, 709, "context is destroyed")                                                             \
    X(MISALIGNED_ADDRESS, 716, "misaligned address")                                                                 \
    X(LAUNCH_FAILED, 719, "unspecified launch failure")                                                              \
    X(NOT_SUPPORTED, 801, "operation not supported")                                                                 \
    X(STREAM_CAPTURE_UNSUPPORTED, 900, "operation not permitted when stream is capturing")                           \
    X(STREAM_CAPTURE_INVALIDATED, 901, "operation failed due to a previous error during capture")                    \
    X(STREAM_CAPTURE_UNMATCHED, 903, "the capture was not initiated in this stream")                                 \
    X(STREAM_CAPTURE_ISOLATION, 905, "dependency created on uncaptured work in another stream")                      \
    X(STREAM_CAPTURE_IMPLICIT, 906, "operation would make the legacy stream depend on a capturing blocking stream")  \
    X(CAPTURED_EVENT, 907, "operation not permitted on an event last recorded in a capturing stream")

enum CUresult {
    SUCCESS = 0,
#define ENUMERATOR(name, code, text) name = code,
    RESULTS(ENUMERATOR)
};

using CUdevice = int;
using CUdeviceptr = unsigned long long;

struct Refusal {
    CUresult result;
    std::string reason;
};

inline void require(bool holds, CUresult result, const char *reason) {
    if (!holds) throw Refusal{result, reason};
}

template <class T>
T &out(T *pointer) {
    require(pointer, INVALID_VALUE, "a pointer for a result is null");
    return *pointer;
}

// What a handle points to. None is ever deleted, so a stale handle never names a newer object.
struct Object {
    Object();
    virtual ~Object() = default;
    void destroy();
};

struct Context;

// Nothing runs until something waits for it, so that a missing wait shows every time.
using Action = std::function<void(Context &)>;

struct Work {
    Context *context;
    Action action;
    std::vector<std::shared_ptr<Work>> after;
    bool done = false, polled = false;
    uint64_t finished_at = 0;
};

enum CaptureMode { GLOBAL, THREAD_LOCAL, RELAXED };

struct Stream;

struct Graph : Object {
    std::vector<Action> actions;
    Stream *origin;
    CaptureMode mode;
    const void *thread;
    bool invalidated = false;
};

struct Stream : Object {
    Stream(Context *context, bool blocking) : context(context), blocking(blocking) {}
    Context *context;
    bool blocking;  // Whether it takes turns with the legacy stream.
    std::shared_ptr<Work> last;
    unsigned enqueued = 0;
    Graph *capture = nullptr;
};

struct Context : Object {
    explicit Context(CUdevice device) : device(device) {}
    CUdevice device;
    int retained = 0;
    uint64_t id = 0;  // It changes each time that the context starts.
    CUresult fault = SUCCESS;
    uint64_t nanoseconds = 0;
    Stream legacy{this, true};
    std::vector<Stream *> streams{&legacy};
};

struct Allocation {
    ptx::Span span;
    Context *context;
    bool on_host;
};

struct Driver {
    std::mutex lock;
    bool initialized = false, forked = false;
    std::set<Object *> objects;
    std::map<CUdevice, Context *> primary;
    std::map<uint64_t, Allocation> allocations;
    std::set<Graph *> captures;
    std::map<std::string, long> calls;
    std::map<std::string, CUresult> planted;
    std::string complaint;
};

Driver &driver();

template <class T>
T &live(T *handle) {
    require(driver().objects.count(handle) && dynamic_cast<T *>(static_cast<Object *>(handle)), INVALID_HANDLE,
            "the handle is destroyed, or of another kind");
    return *handle;
}

CUresult call(const char *name, bool needs_initialization, void (*body)(const void *), const void *closure);

// Runs the body of an exported function under the lock, and turns a Refusal into its result.
template <class Body>
CUresult api(const char *name, const Body &body, bool needs_initialization = true) {
    return call(
        name, needs_initialization, [](const void *closure) { (*static_cast<const Body *>(closure))(); }, &body);
}

// devices.cpp
int setting(const char *name, int otherwise);
int driver_version();
int capability(CUdevice device);
int most_shared_bytes(CUdevice device);
void check_device(CUdevice device);
Context &healthy(Context &context);
Context &current_context();

// streams.cpp
Stream &stream_of(Stream *handle);
void enqueue(Stream &stream, Action action);
void wait_for(Stream &stream);
void drain(Context &context);
void forbid_during_capture();

// memory.cpp
std::vector<ptx::Span> memory_seen_by(const Context &context);
void free_memory_of(const Context &context);
