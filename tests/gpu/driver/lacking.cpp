// The functions that PyCUDA links against and Loopwright never calls. Without them it cannot be imported.
#include "driver.h"

#define LACKING(name) \
    EXPORT CUresult name() { return api(__func__, [] { throw Refusal{NOT_SUPPORTED, "the mock lacks it"}; }); }

LACKING(cuArray3DCreate_v2) LACKING(cuArray3DGetDescriptor_v2) LACKING(cuArrayCreate_v2) LACKING(cuArrayDestroy)
LACKING(cuArrayGetDescriptor_v2) LACKING(cuCtxAttach) LACKING(cuCtxDetach)
LACKING(cuCtxDisablePeerAccess) LACKING(cuCtxEnablePeerAccess) LACKING(cuCtxGetApiVersion) LACKING(cuCtxGetCacheConfig)
LACKING(cuCtxGetLimit) LACKING(cuCtxGetSharedMemConfig) LACKING(cuCtxSetCacheConfig) LACKING(cuCtxSetLimit)
LACKING(cuCtxSetSharedMemConfig) LACKING(cuDeviceCanAccessPeer) LACKING(cuDeviceComputeCapability)
LACKING(cuDeviceGetByPCIBusId) LACKING(cuFuncSetBlockShape) LACKING(cuFuncSetCacheConfig) LACKING(cuFuncSetSharedSize)
LACKING(cuIpcCloseMemHandle) LACKING(cuIpcGetEventHandle) LACKING(cuIpcGetMemHandle) LACKING(cuIpcOpenEventHandle)
LACKING(cuIpcOpenMemHandle_v2) LACKING(cuLaunch) LACKING(cuLaunchGrid) LACKING(cuLaunchGridAsync)
LACKING(cuLinkAddData_v2) LACKING(cuLinkAddFile_v2) LACKING(cuLinkComplete) LACKING(cuLinkCreate_v2)
LACKING(cuLinkDestroy) LACKING(cuMemAllocManaged) LACKING(cuMemAllocPitch_v2) LACKING(cuMemGetAddressRange_v2)
LACKING(cuMemHostGetFlags) LACKING(cuMemHostRegister_v2) LACKING(cuMemHostUnregister) LACKING(cuMemcpy2DAsync_v2)
LACKING(cuMemcpy2DUnaligned_v2) LACKING(cuMemcpy2D_v2) LACKING(cuMemcpy3DAsync_v2) LACKING(cuMemcpy3DPeer)
LACKING(cuMemcpy3DPeerAsync) LACKING(cuMemcpy3D_v2) LACKING(cuMemcpyAtoA_v2) LACKING(cuMemcpyAtoD_v2)
LACKING(cuMemcpyAtoH_v2) LACKING(cuMemcpyDtoA_v2) LACKING(cuMemcpyHtoA_v2) LACKING(cuMemcpyPeer)
LACKING(cuMemcpyPeerAsync) LACKING(cuMemsetD2D16Async) LACKING(cuMemsetD2D16_v2) LACKING(cuMemsetD2D32Async)
LACKING(cuMemsetD2D32_v2) LACKING(cuMemsetD2D8Async) LACKING(cuMemsetD2D8_v2) LACKING(cuModuleGetFunction)
LACKING(cuModuleGetGlobal_v2) LACKING(cuModuleGetSurfRef) LACKING(cuModuleGetTexRef) LACKING(cuModuleLoad)
LACKING(cuModuleLoadData) LACKING(cuModuleLoadDataEx) LACKING(cuModuleUnload) LACKING(cuParamSetSize)
LACKING(cuParamSetTexRef) LACKING(cuParamSetf) LACKING(cuParamSeti) LACKING(cuParamSetv) LACKING(cuProfilerInitialize)
LACKING(cuProfilerStart) LACKING(cuProfilerStop) LACKING(cuStreamAttachMemAsync) LACKING(cuSurfRefGetArray)
LACKING(cuSurfRefSetArray) LACKING(cuTexRefCreate) LACKING(cuTexRefDestroy) LACKING(cuTexRefGetAddressMode)
LACKING(cuTexRefGetAddress_v2) LACKING(cuTexRefGetArray) LACKING(cuTexRefGetFilterMode) LACKING(cuTexRefGetFlags)
LACKING(cuTexRefGetFormat) LACKING(cuTexRefSetAddress2D_v3) LACKING(cuTexRefSetAddressMode)
LACKING(cuTexRefSetAddress_v2) LACKING(cuTexRefSetArray) LACKING(cuTexRefSetFilterMode) LACKING(cuTexRefSetFlags)
LACKING(cuTexRefSetFormat)
