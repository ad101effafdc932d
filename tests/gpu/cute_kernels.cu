// Products whose every fragment, descriptor and swizzle comes from NVIDIA's CuTe, to hold the emulator against.
// Each computes C[64, 128] = A[64, 128] * B[128, 128]^T, with rows contiguous in all three.
#include <cuda.h>
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/tensor.hpp>

using namespace cute;
using GMMA::Major;

using Rows = _64;
using Columns = _128;
using Terms = _128;

extern __shared__ __align__(1024) char memory[];

template <class T, class Atom, class Lines>
__device__ auto tile(int offset, Lines lines) {
    return make_tensor(make_smem_ptr(reinterpret_cast<T *>(memory) + offset),
                       tile_to_shape(Atom{}, make_shape(lines, Terms{})));
}

template <class T, class Atom, class Lines>
__device__ auto filled(const T *input, int offset, Lines lines) {
    auto shared = tile<T, Atom>(offset, lines);
    CUTE_NO_UNROLL
    for (int n = threadIdx.x; n < lines * Terms{}; n += blockDim.x) shared(n / Terms{}, n % Terms{}) = input[offset + n];
    return shared;
}

__device__ auto result(float *output) {
    return make_tensor(make_gmem_ptr(output), Shape<Rows, Columns>{}, LayoutRight{});
}

template <class T, class Instruction, class Atom, class LoadLeft, class LoadRight>
__device__ void by_warps(const T *input, float *output) {
    auto a = filled<T, Atom>(input, 0, Rows{});
    auto b = filled<T, Atom>(input, Rows{} * Terms{}, Columns{});
    __syncthreads();
    auto mma = make_tiled_mma(Instruction{}, Layout<Shape<_2, _2>>{}, Tile<_32, _32, _16>{});
    auto mine = mma.get_slice(threadIdx.x);
    auto totals = mine.partition_fragment_C(result(output));
    clear(totals);
    CUTE_NO_UNROLL
    for (int step = 0; step < Terms{} / 16; step++) {
        auto a_step = local_tile(a, Shape<Rows, _16>{}, make_coord(0, step));
        auto b_step = local_tile(b, Shape<Columns, _16>{}, make_coord(0, step));
        auto left = mine.partition_fragment_A(a_step);
        auto right = mine.partition_fragment_B(b_step);
        auto to_left = make_tiled_copy_A(Copy_Atom<LoadLeft, T>{}, mma).get_slice(threadIdx.x);
        auto to_right = make_tiled_copy_B(Copy_Atom<LoadRight, T>{}, mma).get_slice(threadIdx.x);
        copy(Copy_Atom<LoadLeft, T>{}, to_left.partition_S(a_step), to_left.retile_D(left));
        copy(Copy_Atom<LoadRight, T>{}, to_right.partition_S(b_step), to_right.retile_D(right));
        gemm(mma, left, right, totals);
    }
    copy(totals, mine.partition_C(result(output)));
}

template <class Instruction, bool FROM_REGISTERS = false, class A, class B>
__device__ void multiply(A a, B b, float *output) {
    auto mma = make_tiled_mma(Instruction{});
    auto mine = mma.get_slice(threadIdx.x % 128);
    auto totals = mine.partition_fragment_C(result(output));
    auto left = mine.partition_fragment_A(a);
    if constexpr (FROM_REGISTERS) {
        copy(mine.partition_A(a), left);
        warpgroup_fence_operand(left);
    }
    clear(totals);
    warpgroup_fence_operand(totals);
    warpgroup_arrive();
    gemm(mma, left, mine.partition_fragment_B(b), totals);
    warpgroup_commit_batch();
    warpgroup_wait<0>();
    warpgroup_fence_operand(totals);
    copy(totals, mine.partition_C(result(output)));
}

template <class T, class Instruction, class Atom, bool FROM_REGISTERS = false>
__device__ void by_group(const T *input, float *output) {
    auto a = filled<T, Atom>(input, 0, Rows{});
    auto b = filled<T, Atom>(input, Rows{} * Terms{}, Columns{});
    cutlass::arch::fence_view_async_shared();
    cutlass::arch::NamedBarrier::sync(128, 1u);
    multiply<Instruction, FROM_REGISTERS>(a, b, output);
}

template <Major MAJOR>
using FromShared = SM90_64x128x16_F32F16F16_SS<MAJOR, MAJOR>;

// A group of producers, of which one thread copies boxes `WIDTH` terms wide, and a group of consumers.
template <class Atom, int WIDTH>
__device__ void by_roles(const CUtensorMap &left, const CUtensorMap &right, float *output) {
    using Barrier = cutlass::arch::ClusterTransactionBarrier;
    auto a = tile<half_t, Atom>(0, Rows{});
    auto b = tile<half_t, Atom>(Rows{} * Terms{}, Columns{});
    constexpr int BYTES = 2 * (Rows{} + Columns{}) * Terms{};
    auto *full = reinterpret_cast<uint64_t *>(memory + BYTES);
    if (threadIdx.x == 0) Barrier::init(full, 1);
    cutlass::arch::fence_barrier_init();
    __syncthreads();
    if (threadIdx.x >= 128) {
        cutlass::arch::warpgroup_reg_alloc<232>();
        Barrier::wait(full, 0);
        return multiply<FromShared<Major::K>>(a, b, output);
    }
    cutlass::arch::warpgroup_reg_dealloc<24>();
    if (threadIdx.x >= 32 || !elect_one_sync()) return;
    prefetch_tma_descriptor(&left);
    Barrier::arrive_and_expect_tx(full, BYTES);
    constexpr auto HINT = uint64_t(TMA::CacheHintSm90::EVICT_NORMAL);
    for (int term = 0; term < Terms{}; term += WIDTH) {
        SM90_TMA_LOAD_2D::copy(&left, full, HINT, &a(0, term), term, 0);
        SM90_TMA_LOAD_2D::copy(&right, full, HINT, &b(0, term), term, 0);
    }
}

#define KERNEL(name, T, body, ...) \
    extern "C" __global__ void name(const T *input, float *output) { body<T, __VA_ARGS__>(input, output); }

using Along = Layout<Shape<_8, _8>, Stride<_8, _1>>;
using Across = Layout<Shape<_8, _8>, Stride<_1, _8>>;
KERNEL(mma_f16, half_t, by_warps, SM80_16x8x16_F32F16F16F32_TN, Along, SM75_U32x4_LDSM_N, SM75_U32x1_LDSM_N)
KERNEL(mma_bf16, bfloat16_t, by_warps, SM80_16x8x16_F32BF16BF16F32_TN, Across, SM75_U16x8_LDSM_T, SM75_U16x4_LDSM_T)
KERNEL(registers_bf16, bfloat16_t, by_group, SM90_64x64x16_F32BF16BF16_RS<Major::K, Major::MN>,
       GMMA::Layout_MN_SW64_Atom<bfloat16_t>, true)

#define SWIZZLED(bytes, name, width)                                                                              \
    KERNEL(along_##bytes, half_t, by_group, FromShared<Major::K>, GMMA::Layout_K_##name##_Atom<half_t>)           \
    KERNEL(across_##bytes, half_t, by_group, FromShared<Major::MN>, GMMA::Layout_MN_##name##_Atom<half_t>)        \
    extern "C" __global__ __maxnreg__(128) void bulk_##bytes(                                                     \
        const __grid_constant__ CUtensorMap left, const __grid_constant__ CUtensorMap right, float *output) {     \
        by_roles<GMMA::Layout_K_##name##_Atom<half_t>, width>(left, right, output);                               \
    }

SWIZZLED(0, INTER, 8)
SWIZZLED(32, SW32, 16)
SWIZZLED(64, SW64, 32)
SWIZZLED(128, SW128, 64)
