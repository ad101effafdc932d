// Allocations, copies and fills.
#include "driver.h"

// Linux maps nothing near here, so host code that follows a device pointer crashes, as it would with a real GPU.
// An address is used once, has a wide gap on either side, and is aligned no better than is promised.
static uint64_t next_address = 0x2000'0000'0100;
constexpr uint64_t GAP = 1 << 20;
constexpr uint64_t NANOSECONDS_PER_TRANSFER = 1000, BYTES_PER_NANOSECOND = 8;

static size_t total_bytes() { return size_t(setting("MEMORY_MIB", 2048)) << 20; }

static size_t free_bytes(const Context &context) {
    size_t used = 0;
    for (auto &[address, allocation] : driver().allocations)
        if (allocation.context == &context && !allocation.on_host) used += allocation.span.size;
    return total_bytes() - std::min(used, total_bytes());
}

static uint64_t allocate(Context &context, size_t size, bool on_host) {
    require(size, INVALID_VALUE, "an allocation of 0 bytes");
    require(size <= (on_host ? total_bytes() : free_bytes(context)), OUT_OF_MEMORY, "the memory is full");
    auto *bytes = static_cast<uint8_t *>(aligned_alloc(256, (size + 255) / 256 * 256));
    require(bytes, OUT_OF_MEMORY, "the host's memory is full");
    memset(bytes, 0xFF, size);  // NaN in every floating-point type.
    uint64_t address = on_host ? uint64_t(bytes) : next_address;
    next_address += (size / GAP + 2) * GAP;
    driver().allocations[address] = {{address, size, bytes}, &context, on_host};
    return address;
}

static void check_freeable(uint64_t address, bool on_host) {
    auto found = driver().allocations.find(address);
    require(found != driver().allocations.end() && found->second.on_host == on_host, INVALID_VALUE,
            "no allocation of that kind starts at the address");
}

static void release(uint64_t address) {
    if (auto entry = driver().allocations.extract(address)) free(entry.mapped().span.bytes);
}

static void wait_and_release(uint64_t address, bool on_host) {
    current_context();
    if (!address) return;
    forbid_during_capture();
    check_freeable(address, on_host);
    Context &owner = *driver().allocations[address].context;
    drain(owner);
    release(address);
    healthy(owner);
}

void free_memory_of(const Context &context) {
    for (auto [address, allocation] : std::map(driver().allocations))
        if (allocation.context == &context) release(address);
}

std::vector<ptx::Span> memory_seen_by(const Context &context) {
    std::vector<ptx::Span> spans;
    for (auto &[address, allocation] : driver().allocations)
        if (allocation.on_host || allocation.context == &context) spans.push_back(allocation.span);
    return spans;
}

static const Allocation *holder_of(uint64_t address, size_t size = 1) {
    auto after = driver().allocations.upper_bound(address);
    if (after == driver().allocations.begin()) return nullptr;
    const Allocation &found = std::prev(after)->second;
    return size <= found.span.size && address - found.span.address <= found.span.size - size ? &found : nullptr;
}

// Asked when the work runs, by which time the memory may have been freed.
static uint8_t *bytes_at(uint64_t address, size_t size) {
    const Allocation *holder = holder_of(address, size);
    if (!holder) throw ptx::Fault{ptx::Fault::ILLEGAL_ADDRESS, "a copy or fill ran after its memory was freed"};
    return holder->span.bytes + (address - holder->span.address);
}

static void check_range(uint64_t address, size_t size) {
    require(holder_of(address, size), INVALID_VALUE, "the range is not inside one allocation");
}

static void transfer(Stream &stream, size_t size, std::function<void()> move) {
    enqueue(stream, [=](Context &context) {
        move();
        context.nanoseconds += NANOSECONDS_PER_TRANSFER + size / BYTES_PER_NANOSECOND;
    });
}

static void copy_on_device(uint64_t to, uint64_t from, size_t size, Stream &stream) {
    if (!size) return;
    check_range(to, size);
    check_range(from, size);
    transfer(stream, size, [=] { memmove(bytes_at(to, size), bytes_at(from, size), size); });
}

// Pageable memory is read before the call returns, but reaches the device only in the stream's order.
static void copy_to_device(uint64_t to, const void *from, size_t size, Stream &stream) {
    if (!size || holder_of(uint64_t(from))) return copy_on_device(to, uint64_t(from), size, stream);
    check_range(to, size);
    require(from, INVALID_VALUE, "the source is null");
    if (stream.capture) return transfer(stream, size, [=] { memcpy(bytes_at(to, size), from, size); });
    auto staged = std::make_shared<std::string>(static_cast<const char *>(from), size);
    transfer(stream, size, [=] { memcpy(bytes_at(to, size), staged->data(), size); });
}

// A copy to pageable memory is over when the call returns, even if the call is called asynchronous.
static void copy_to_host(void *to, uint64_t from, size_t size, Stream &stream) {
    if (!size || holder_of(uint64_t(to))) return copy_on_device(uint64_t(to), from, size, stream);
    check_range(from, size);
    require(to, INVALID_VALUE, "the destination is null");
    transfer(stream, size, [=] { memcpy(to, bytes_at(from, size), size); });
    if (!stream.capture) wait_for(stream);
}

static void fill(uint64_t to, uint32_t value, size_t width, size_t count, Stream &stream) {
    size_t size = width * count;
    if (!size) return;
    check_range(to, size);
    require(to % width == 0, INVALID_VALUE, "the address is not aligned to the element");
    transfer(stream, size, [=] {
        uint8_t *bytes = bytes_at(to, size);
        memcpy(bytes, &value, width);
        for (size_t done = width; done < size; done *= 2) memcpy(bytes + done, bytes, std::min(done, size - done));
    });
}

static void pointer_attribute(void *value, int attribute, uint64_t address, const Allocation &holder) {
    auto give = [&](auto answer) { out(static_cast<decltype(answer) *>(value)) = answer; };
    switch (attribute) {
    case 1: return give(holder.context);                                   // CONTEXT
    case 2: return give(!holder.context ? 0 : holder.on_host ? 1 : 2);     // MEMORY_TYPE
    case 3: return give(holder.context ? address : 0);                     // DEVICE_POINTER
    case 8: return give(0);                                                // IS_MANAGED
    case 9: return give(holder.context ? holder.context->device : -2);     // DEVICE_ORDINAL
    case 11: return give(holder.span.address);                             // RANGE_START_ADDR
    case 12: return give(holder.span.size);                                // RANGE_SIZE
    default: throw Refusal{INVALID_VALUE, "the mock has no pointer attribute " + std::to_string(attribute)};
    }
}

EXPORT CUresult cuPointerGetAttribute(void *value, int attribute, CUdeviceptr address) {
    return api(__func__, [&] {
        check_range(address, 1);
        pointer_attribute(value, attribute, address, *holder_of(address));
    });
}

// Unlike the call above, this one answers with blanks for memory that the driver does not know.
EXPORT CUresult cuPointerGetAttributes(unsigned count, int *attributes, void **values, CUdeviceptr address) {
    return api(__func__, [&] {
        const Allocation *holder = holder_of(address);
        for (unsigned n = 0; n < count; n++)
            pointer_attribute(values[n], attributes[n], address, holder ? *holder : Allocation{});
    });
}

EXPORT CUresult cuDeviceTotalMem_v2(size_t *total, CUdevice device) {
    return api(__func__, [&] {
        check_device(device);
        out(total) = total_bytes();
    });
}

EXPORT CUresult cuMemGetInfo_v2(size_t *available, size_t *total) {
    return api(__func__, [&] {
        out(available) = free_bytes(current_context());
        out(total) = total_bytes();
    });
}

EXPORT CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size) {
    return api(__func__, [&] {
        forbid_during_capture();
        out(address) = allocate(current_context(), size, false);
    });
}

EXPORT CUresult cuMemHostAlloc(void **address, size_t size, unsigned) {
    return api(__func__, [&] {
        forbid_during_capture();
        out(address) = reinterpret_cast<void *>(allocate(current_context(), size, true));
    });
}

EXPORT CUresult cuMemAllocHost_v2(void **address, size_t size) { return cuMemHostAlloc(address, size, 0); }

EXPORT CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *address, void *on_host, unsigned) {
    return api(__func__, [&] {
        check_range(uint64_t(on_host), 1);
        out(address) = uint64_t(on_host);
    });
}

EXPORT CUresult cuMemFree_v2(CUdeviceptr address) {
    return api(__func__, [&] { wait_and_release(address, false); });
}

EXPORT CUresult cuMemFreeHost(void *address) {
    return api(__func__, [&] { wait_and_release(uint64_t(address), true); });
}

EXPORT CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, Stream *stream) {
    return api(__func__, [&] { out(address) = size ? allocate(*stream_of(stream).context, size, false) : 0; });
}

EXPORT CUresult cuMemFreeAsync(CUdeviceptr address, Stream *handle) {
    return api(__func__, [&] {
        Stream &stream = stream_of(handle);
        check_freeable(address, false);
        // A graph's allocations keep their addresses from replay to replay.
        if (!stream.capture) enqueue(stream, [=](Context &) { release(address); });
    });
}

EXPORT CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t size) {
    return api(__func__, [&] {
        Stream &legacy = stream_of(nullptr);
        wait_for(legacy);
        copy_to_device(to, from, size, legacy);
        if (holder_of(uint64_t(from))) wait_for(legacy);
    });
}

EXPORT CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t size) {
    return api(__func__, [&] {
        copy_to_host(to, from, size, stream_of(nullptr));
        wait_for(stream_of(nullptr));
    });
}

EXPORT CUresult cuMemcpyDtoD_v2(CUdeviceptr to, CUdeviceptr from, size_t size) {
    return api(__func__, [&] { copy_on_device(to, from, size, stream_of(nullptr)); });
}

EXPORT CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t size, Stream *stream) {
    return api(__func__, [&] { copy_to_device(to, from, size, stream_of(stream)); });
}

EXPORT CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t size, Stream *stream) {
    return api(__func__, [&] { copy_to_host(to, from, size, stream_of(stream)); });
}

EXPORT CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t size, Stream *stream) {
    return api(__func__, [&] { copy_on_device(to, from, size, stream_of(stream)); });
}

#define MEMSETS(bits)                                                                                          \
    EXPORT CUresult cuMemsetD##bits##_v2(CUdeviceptr to, uint##bits##_t value, size_t count) {                 \
        return api(__func__, [&] { fill(to, value, bits / 8, count, stream_of(nullptr)); });                   \
    }                                                                                                          \
    EXPORT CUresult cuMemsetD##bits##Async(CUdeviceptr to, uint##bits##_t value, size_t count, Stream *stream) { \
        return api(__func__, [&] { fill(to, value, bits / 8, count, stream_of(stream)); });                    \
    }
MEMSETS(8)
MEMSETS(16)
MEMSETS(32)
