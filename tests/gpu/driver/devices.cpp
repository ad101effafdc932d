// Devices and their contexts. The environment describes the machine, and is read at every call.
#include <pthread.h>

#include "driver.h"

int setting(const char *name, int otherwise) {
    const char *value = getenv((std::string("MOCK_CUDA_") + name).c_str());
    return value ? atoi(value) : otherwise;
}

int driver_version() { return setting("VERSION", 13000); }

// The machine's own numbers for the devices that CUDA_VISIBLE_DEVICES leaves, up to its first bad entry.
static std::vector<int> visible_devices() {
    std::vector<int> devices;
    int installed = setting("DEVICES", 0);
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    for (int number = 0; !list && number < installed; number++) devices.push_back(number);
    while (list) {
        char *end;
        long number = strncmp(list, "GPU-", 4) ? strtol(list, &end, 10) : strtol(list + 4, &end, 16) - 1;
        if (end == list || number < 0 || number >= installed) break;
        devices.push_back(number);
        list = strchr(list, ',');
        if (list) list++;
    }
    return devices;
}

void check_device(CUdevice device) {
    require(size_t(device) < visible_devices().size(), INVALID_DEVICE, "there is no such device");
}

static int installed_number(CUdevice device) {
    check_device(device);
    return visible_devices()[device];
}

int capability(CUdevice device) {
    return setting(("CAPABILITY_" + std::to_string(installed_number(device))).c_str(), 90);
}

int most_shared_bytes(CUdevice device) {
    switch (capability(device)) {
    case 70: return 96 << 10;
    case 75: return 64 << 10;
    case 80: case 87: return 163 << 10;
    case 90: case 100: case 103: case 110: return 227 << 10;
    default: return 99 << 10;
    }
}

static int attribute_of(CUdevice device, int attribute) {
    int chip = capability(device), shared = most_shared_bytes(device);
    switch (attribute) {
    case 1: case 2: case 3: return 1024;     // MAX_THREADS_PER_BLOCK, MAX_BLOCK_DIM_X and _Y
    case 4: return 64;                       // MAX_BLOCK_DIM_Z
    case 5: return INT32_MAX;                // MAX_GRID_DIM_X
    case 6: case 7: return 65535;            // MAX_GRID_DIM_Y and _Z
    case 8: return 48 << 10;                 // MAX_SHARED_MEMORY_PER_BLOCK
    case 10: return 32;                      // WARP_SIZE
    case 12: case 82: return 1 << 16;        // MAX_REGISTERS_PER_BLOCK and _PER_MULTIPROCESSOR
    case 13: case 36: return 1'000'000;      // CLOCK_RATE, MEMORY_CLOCK_RATE
    case 16: return setting("MULTIPROCESSORS", 4);
    case 17: case 18: case 20: return 0;     // KERNEL_EXEC_TIMEOUT, INTEGRATED, COMPUTE_MODE
    case 19: case 41: return 1;              // CAN_MAP_HOST_MEMORY, UNIFIED_ADDRESSING
    case 33: return 1 + installed_number(device);  // PCI_BUS_ID
    case 34: case 50: return 0;              // PCI_DEVICE_ID, PCI_DOMAIN_ID
    case 37: return 256;                     // GLOBAL_MEMORY_BUS_WIDTH
    case 38: return 256 << 10;               // L2_CACHE_SIZE: small, so that flushing it is quick
    case 39:
        return chip == 75 ? 1024 : shared == 99 << 10 || chip == 87 ? 1536 : 2048;  // MAX_THREADS_PER_MULTIPROCESSOR
    case 75: return chip / 10;               // COMPUTE_CAPABILITY_MAJOR
    case 76: return chip % 10;               // COMPUTE_CAPABILITY_MINOR
    case 81: return shared + (chip >= 80 ? 1024 : 0);  // MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
    case 97: return shared;                  // MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    case 115: return 1;                      // MEMORY_POOLS_SUPPORTED
    default: throw Refusal{INVALID_VALUE, "the mock has no device attribute " + std::to_string(attribute)};
    }
}

EXPORT CUresult cuInit(unsigned flags) {
    return api(__func__, [&] {
        require(flags == 0, INVALID_VALUE, "the flags must be 0");
        require(!visible_devices().empty(), NO_DEVICE, "the machine has no device");
        if (!driver().initialized) pthread_atfork(nullptr, nullptr, [] { driver().forked = true; });
        driver().initialized = true;
    }, false);
}

EXPORT CUresult cuDriverGetVersion(int *version) {
    return api(__func__, [&] { out(version) = driver_version(); }, false);
}

EXPORT CUresult cuDeviceGetCount(int *count) {
    return api(__func__, [&] { out(count) = visible_devices().size(); });
}

EXPORT CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    return api(__func__, [&] {
        check_device(ordinal);
        out(device) = ordinal;
    });
}

EXPORT CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    return api(__func__, [&] { snprintf(&out(name), length, "NVIDIA Mock %d", capability(device)); });
}

EXPORT CUresult cuDeviceGetPCIBusId(char *name, int length, CUdevice device) {
    return api(__func__, [&] { snprintf(&out(name), length, "0000:%02X:00.0", 1 + installed_number(device)); });
}

EXPORT CUresult cuDeviceGetUuid_v2(std::array<uint8_t, 16> *uuid, CUdevice device) {
    return api(__func__, [&] { out(uuid) = {0, 0, 0, uint8_t(1 + installed_number(device))}; });
}

EXPORT CUresult cuDeviceGetAttribute(int *value, int attribute, CUdevice device) {
    return api(__func__, [&] { out(value) = attribute_of(device, attribute); });
}

static thread_local std::vector<Context *> context_stack;

Context &healthy(Context &context) {
    require(context.retained, CONTEXT_IS_DESTROYED, "the context has been released or destroyed");
    require(!context.fault, context.fault, "");  // The fault's own complaint stays.
    return context;
}

static Context &top_context() {
    require(!context_stack.empty(), INVALID_CONTEXT, "this thread has no current context");
    return *context_stack.back();
}

Context &current_context() { return healthy(top_context()); }

static Context &primary_context(CUdevice device) {
    check_device(device);
    Context *&context = driver().primary[device];
    if (!context) context = new Context(device);
    return *context;
}

static Context *known_context(Context *context) {
    require(driver().objects.count(context), INVALID_CONTEXT, "that is no context");
    return &live(context);
}

static Context *retain(Context &context) {
    static uint64_t started = 0;
    if (!context.retained++) context.id = ++started;
    return &context;
}

static void let_go(Context &context) {
    require(context.retained, INVALID_CONTEXT, "the context is not retained");
    if (--context.retained) return;
    drain(context);
    free_memory_of(context);
    for (; context.streams.size() > 1; context.streams.pop_back()) context.streams.back()->destroy();
}

EXPORT CUresult cuDevicePrimaryCtxRetain(Context **context, CUdevice device) {
    return api(__func__, [&] { out(context) = retain(primary_context(device)); });
}

EXPORT CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    return api(__func__, [&] { let_go(primary_context(device)); });
}

EXPORT CUresult cuCtxCreate_v4(Context **context, void *, unsigned, CUdevice device) {
    return api(__func__, [&] {
        check_device(device);
        context_stack.push_back(out(context) = retain(*new Context(device)));
    });
}

EXPORT CUresult cuCtxDestroy_v2(Context *context) {
    return api(__func__, [&] {
        let_go(*known_context(context));
        if (!context_stack.empty() && context_stack.back() == context) context_stack.pop_back();
    });
}

EXPORT CUresult cuCtxGetId(Context *context, uint64_t *id) {
    return api(__func__, [&] { out(id) = (context ? *known_context(context) : top_context()).id; });
}

EXPORT CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    return api(__func__, [&] {
        out(flags) = 0;
        out(active) = primary_context(device).retained > 0;
    });
}

EXPORT CUresult cuCtxGetCurrent(Context **context) {
    return api(__func__, [&] { out(context) = context_stack.empty() ? nullptr : context_stack.back(); });
}

EXPORT CUresult cuCtxSetCurrent(Context *context) {
    return api(__func__, [&] {
        if (context) known_context(context);
        if (!context_stack.empty()) context_stack.pop_back();
        if (context) context_stack.push_back(context);
    });
}

EXPORT CUresult cuCtxPushCurrent_v2(Context *context) {
    return api(__func__, [&] { context_stack.push_back(known_context(context)); });
}

EXPORT CUresult cuCtxPopCurrent_v2(Context **context) {
    return api(__func__, [&] {
        Context &popped = top_context();
        if (context) *context = &popped;
        context_stack.pop_back();
    });
}

EXPORT CUresult cuCtxGetDevice(CUdevice *device) {
    return api(__func__, [&] { out(device) = top_context().device; });
}
