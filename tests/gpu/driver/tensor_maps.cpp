// The descriptions of tensors that bulk copies follow, with the checks that cuda.h lists.
#include "driver.h"

EXPORT CUresult cuTensorMapEncodeTiled(void *encoded, unsigned type, unsigned rank, void *address,
                                       const uint64_t *extents, const uint64_t *strides, const uint32_t *box,
                                       const uint32_t *steps, unsigned interleave, unsigned swizzle, unsigned promotion,
                                       unsigned fill) {
    return api(__func__, [&] {
        constexpr uint8_t ELEMENT_BYTES[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2};
        require(capability(current_context().device) >= 90, NOT_SUPPORTED, "the device has no bulk copies");
        require(encoded && uintptr_t(encoded) % 64 == 0, INVALID_VALUE, "the map is not aligned to 64 bytes");
        require(rank >= 1 && rank <= 5, INVALID_VALUE, "the rank is not from 1 to 5");
        require(extents && strides && box && steps, INVALID_VALUE, "an array is null");
        require(address && uintptr_t(address) % 16 == 0, INVALID_VALUE, "the tensor is not aligned to 16 bytes");
        require(type < std::size(ELEMENT_BYTES) && !interleave && swizzle <= 3 && promotion <= 3 && !fill,
                NOT_SUPPORTED, "the mock lacks this kind of map");
        ptx::TensorMap map{ptx::TensorMap::SEAL, uint64_t(address)};
        map.rank = rank;
        map.strides[0] = map.element_bytes = ELEMENT_BYTES[type];
        map.swizzle_bytes = swizzle ? 16 << swizzle : 0;
        for (unsigned axis = 0; axis < rank; axis++) {
            require(extents[axis] >= 1 && extents[axis] <= 1ull << 32, INVALID_VALUE, "an extent is 0 or over 2^32");
            require(box[axis] >= 1 && box[axis] <= 256, INVALID_VALUE, "a side of the box is 0 or over 256");
            require(steps[axis] == 1, NOT_SUPPORTED, "the mock skips no elements");
            map.extents[axis] = extents[axis];
            map.box[axis] = box[axis];
            if (axis == 0) continue;
            uint64_t stride = map.strides[axis] = strides[axis - 1];
            require(stride % 16 == 0 && stride < 1ull << 40, INVALID_VALUE, "a stride is no multiple of 16 below 2^40");
            require(stride / extents[axis - 1] >= map.strides[axis - 1], INVALID_VALUE, "the axes overlap");
        }
        unsigned width = box[0] * map.element_bytes;
        require(width % 16 == 0, INVALID_VALUE, "the box's rows are no multiple of 16 bytes");
        require(!swizzle || width <= map.swizzle_bytes, INVALID_VALUE, "the box's rows are wider than the swizzle");
        static_assert(sizeof map <= 128);
        memcpy(memset(encoded, 0, 128), &map, sizeof map);
    });
}
