// What the driver sees of the PTX emulator.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace ptx {

using Extent = std::array<uint32_t, 3>;

// Text that is not PTX, or that the emulator does not know.
struct Rejection {
    std::string message;
};

// What stops a kernel. The causes are the driver's error codes.
struct Fault {
    enum Cause { ILLEGAL_ADDRESS = 700, MISALIGNED_ADDRESS = 716, LAUNCH_FAILED = 719 } cause;
    std::string message;
};

struct Parameter {
    uint32_t offset, bytes;
};

struct Code;

struct Kernel {
    std::string name;
    std::vector<Parameter> parameters;
    uint32_t parameter_bytes = 0, static_shared_bytes = 0, local_bytes = 0;
    uint32_t most_threads = 1024, least_blocks = 1, most_registers = 255;
    Extent required_block{};  // Zeros if any will do.
    std::shared_ptr<Code> code;
};

struct Module {
    int version = 0;  // 80 for PTX 8.0.
    int target = 0;   // 90 for sm_90.
    bool only_for_target = false;  // As sm_90a is.
    std::vector<Kernel> kernels;
};

// An allocation, and where its bytes really are.
struct Span {
    uint64_t address = 0, size = 0;
    uint8_t *bytes = nullptr;
};

struct Launch {
    Extent grid, block;
    uint32_t dynamic_shared_bytes;
    std::vector<uint8_t> parameters;
    int capability;
};

// What the driver puts in a CUtensorMap. Axis 0 is the innermost.
struct TensorMap {
    static constexpr uint64_t SEAL = 0x70616D726F736E74;
    uint64_t seal, address, extents[5], strides[5];
    uint16_t box[5];
    uint8_t rank, element_bytes, swizzle_bytes;
};

Module parse(const std::string &text);

// Returns the number of instructions that the threads executed. `memory` is sorted by address.
uint64_t run(const Kernel &kernel, const Launch &launch, const std::vector<Span> &memory);

}  // namespace ptx
