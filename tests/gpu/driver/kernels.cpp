// Libraries of PTX, their kernels, and launches.
#include <thread>

#include "driver.h"

// Roughly the emulator's own pace, so that code which repeats a kernel for a measured time ends in about that time.
constexpr uint64_t NANOSECONDS_PER_LAUNCH = 20'000, NANOSECONDS_PER_INSTRUCTION = 8;
constexpr int DEFAULT_SHARED_BYTES = 48 << 10;

struct Library;

// A CUkernel, which also serves as its own CUfunction.
struct Kernel : Object {
    Library *library;
    const ptx::Kernel *code;
    std::map<CUdevice, int> dynamic_shared_limits;

    int &dynamic_shared_limit(CUdevice device) {
        return dynamic_shared_limits.try_emplace(device, DEFAULT_SHARED_BYTES - code->static_shared_bytes)
            .first->second;
    }
};

struct Library : Object {
    ptx::Module module;
    std::vector<Kernel *> kernels;
};

static int newest_ptx_version() {
    int version = driver_version(), minor = version % 1000 / 10;
    if (version < 12000) return 70 + minor;
    if (version < 13000) return 80 + (minor <= 5 ? minor : minor - 1);  // CUDA 12.6 kept PTX 8.5.
    return 90 + minor;
}

static ptx::Module parsed(const void *text) {
    require(text, INVALID_VALUE, "the image is null");
    try {
        return ptx::parse(static_cast<const char *>(text));
    } catch (const ptx::Rejection &rejection) {
        fprintf(stderr, "mock CUDA: %s\n", rejection.message.c_str());
        throw Refusal{INVALID_PTX, rejection.message};
    }
}

// Libraries load lazily, so only a use on some device shows that the code does not suit it.
static Kernel &loaded_on(CUdevice device, Kernel *kernel) {
    const ptx::Module &module = live(kernel).library->module;
    require(module.only_for_target ? module.target == capability(device) : module.target <= capability(device),
            NO_BINARY_FOR_GPU, "the device cannot run the PTX's target");
    return *kernel;
}

EXPORT CUresult cuLibraryLoadData(Library **handle, const void *text, int *, void **, unsigned, int *, void **,
                                  unsigned) {
    return api(__func__, [&] {
        require(driver_version() >= 12000, NOT_SUPPORTED, "libraries came with CUDA 12");
        ptx::Module module = parsed(text);
        require(module.version <= newest_ptx_version(), UNSUPPORTED_PTX_VERSION, "the PTX is newer than the driver");
        std::this_thread::sleep_for(std::chrono::milliseconds(setting("COMPILE_MILLISECONDS", 0)));
        Library &library = *(out(handle) = new Library);
        library.module = module;
        for (const ptx::Kernel &code : library.module.kernels) {
            Kernel &kernel = *library.kernels.emplace_back(new Kernel);
            kernel.library = &library;
            kernel.code = &code;
        }
    });
}

// The driver does not promise to wait for the library's kernels, so any that are still to run will fault.
EXPORT CUresult cuLibraryUnload(Library *library) {
    return api(__func__, [&] {
        live(library);
        forbid_during_capture();
        for (Kernel *kernel : library->kernels) kernel->destroy();
        library->module = {};
        library->destroy();
    });
}

EXPORT CUresult cuLibraryGetKernel(Kernel **kernel, Library *library, const char *name) {
    return api(__func__, [&] {
        for (Kernel *candidate : live(library).kernels)
            if (candidate->code->name == name) return void(out(kernel) = candidate);
        throw Refusal{NOT_FOUND, std::string("the library has no kernel ") + name};
    });
}

EXPORT CUresult cuKernelGetFunction(Kernel **function, Kernel *kernel) {
    return api(__func__, [&] { out(function) = &loaded_on(current_context().device, kernel); });
}

static void set_attribute(Kernel &kernel, int attribute, int value, CUdevice device) {
    if (attribute == 9) return;  // PREFERRED_SHARED_MEMORY_CARVEOUT is a hint.
    require(attribute == 8, INVALID_VALUE, "the attribute cannot be set");
    require(value >= 0 && value + int64_t(kernel.code->static_shared_bytes) <= most_shared_bytes(device), INVALID_VALUE,
            "the device has less shared memory");
    kernel.dynamic_shared_limit(device) = value;
}

static int get_attribute(Kernel &kernel, int attribute, CUdevice device) {
    switch (attribute) {
    case 0: return kernel.code->most_threads;
    case 1: return kernel.code->static_shared_bytes;
    case 3: return kernel.code->local_bytes;
    case 4: return 32;  // NUM_REGS: the emulator allocates none.
    case 8: return kernel.dynamic_shared_limit(device);
    default: throw Refusal{INVALID_VALUE, "the mock has no function attribute " + std::to_string(attribute)};
    }
}

EXPORT CUresult cuKernelSetAttribute(int attribute, int value, Kernel *kernel, CUdevice device) {
    return api(__func__, [&] { set_attribute(loaded_on(device, kernel), attribute, value, device); });
}

EXPORT CUresult cuKernelGetAttribute(int *value, int attribute, Kernel *kernel, CUdevice device) {
    return api(__func__, [&] { out(value) = get_attribute(loaded_on(device, kernel), attribute, device); });
}

EXPORT CUresult cuFuncSetAttribute(Kernel *function, int attribute, int value) {
    return api(__func__, [&] { set_attribute(live(function), attribute, value, current_context().device); });
}

EXPORT CUresult cuFuncGetAttribute(int *value, int attribute, Kernel *function) {
    return api(__func__, [&] { out(value) = get_attribute(live(function), attribute, current_context().device); });
}

static void check_shape(const ptx::Kernel &code, ptx::Extent grid, ptx::Extent block) {
    constexpr ptx::Extent LARGEST_GRID{INT32_MAX, 65535, 65535}, LARGEST_BLOCK{1024, 1024, 64};
    for (int axis = 0; axis < 3; axis++) {
        require(grid[axis] >= 1 && grid[axis] <= LARGEST_GRID[axis], INVALID_VALUE, "the grid is empty or too large");
        require(block[axis] >= 1 && block[axis] <= LARGEST_BLOCK[axis], INVALID_VALUE,
                "the block is empty or too large");
    }
    require(block[0] * block[1] * block[2] <= code.most_threads, INVALID_VALUE, "the block has too many threads");
    require(!code.required_block[0] || block == code.required_block, INVALID_VALUE, "the block differs from .reqntid");
}

// Arguments come as a pointer to each, or in `extra` as one buffer with its size. They are copied at once.
static std::vector<uint8_t> packed_arguments(const ptx::Kernel &code, void **arguments, void **extra) {
    require(!arguments || !extra, INVALID_VALUE, "the arguments are given twice");
    require(arguments || extra || code.parameters.empty(), INVALID_VALUE, "the arguments are missing");
    std::vector<uint8_t> packed(code.parameter_bytes);
    if (extra) {
        std::map<uintptr_t, void *> entries;
        for (; *extra; extra += 2) entries[uintptr_t(extra[0])] = extra[1];
        require(entries[1] && out(static_cast<size_t *>(entries[2])) == packed.size(), INVALID_VALUE,
                "the buffer of arguments is missing, or has the wrong size");
        memcpy(packed.data(), entries[1], packed.size());
    } else {
        for (const ptx::Parameter &parameter : code.parameters)
            memcpy(&packed[parameter.offset], *arguments++, parameter.bytes);
    }
    return packed;
}

EXPORT CUresult cuLaunchKernel(Kernel *handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                               unsigned block_y, unsigned block_z, unsigned shared_bytes, Stream *stream_handle,
                               void **arguments, void **extra) {
    return api(__func__, [&] {
        Stream &stream = stream_of(stream_handle);
        Kernel &kernel = loaded_on(stream.context->device, handle);
        ptx::Launch launch{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes,
                           packed_arguments(*kernel.code, arguments, extra), capability(stream.context->device)};
        check_shape(*kernel.code, launch.grid, launch.block);
        require(shared_bytes <= unsigned(kernel.dynamic_shared_limit(stream.context->device)), INVALID_VALUE,
                "more dynamic shared memory than MAX_DYNAMIC_SHARED_SIZE_BYTES allows");
        enqueue(stream, [=](Context &context) {
            if (!driver().objects.count(handle))
                throw ptx::Fault{ptx::Fault::LAUNCH_FAILED, "a kernel ran after its library was unloaded"};
            uint64_t instructions = ptx::run(*handle->code, launch, memory_seen_by(context));
            context.nanoseconds += NANOSECONDS_PER_LAUNCH + instructions * NANOSECONDS_PER_INSTRUCTION;
        });
    });
}
