"""The launcher's calls to the CUDA driver, as LLVM IR. Each function returns a `CUresult`.

A library is a text of PTX, which the driver compiles for any context that launches one of its kernels. No function
takes a lock: threads that race to load a library each do, and all but one unload theirs again.
"""

from typing import Final

SHARED_WITHOUT_ASKING: Final = 48 << 10
_MOST_SHARED: Final = 97  # CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
_SHARED_LIMIT: Final = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES

TYPES: Final = """
%library = type { ptr, ptr }  ; CUlibrary, PTX
%kernel = type { ptr, i64, ptr, ptr }  ; CUkernel, the devices that `allow` has seen, library, name
"""

LAUNCH: Final = "declare i32 @cuLaunchKernel(ptr, i32, i32, i32, i32, i32, i32, i32, ptr, ptr, ptr)"

ENCODE: Final = "declare i32 @cuTensorMapEncodeTiled(ptr, i32, i32, ptr, ptr, ptr, ptr, ptr, i32, i32, i32, i32)"

FIND: Final = """
declare i32 @cuInit(i32)
declare i32 @cuThreadExchangeStreamCaptureMode(ptr)
declare i32 @cuLibraryLoadData(ptr, ptr, ptr, ptr, i32, ptr, ptr, i32)
declare i32 @cuLibraryUnload(ptr)
declare i32 @cuLibraryGetKernel(ptr, ptr, ptr)

; A first call may come while a graph is being captured. Loading is no part of the graph, so it relaxes the rules.
define internal i32 @find(ptr %kernel) #0 {
entry:
  %mode = alloca i32
  %known = load atomic ptr, ptr %kernel acquire, align 8
  %is_known = icmp ne ptr %known, null
  br i1 %is_known, label %done, label %start
start:
  %started = call i32 @cuInit(i32 0)
  %has_started = icmp eq i32 %started, 0
  br i1 %has_started, label %look, label %done
look:
  store i32 2, ptr %mode  ; CU_STREAM_CAPTURE_MODE_RELAXED
  %relaxed = call i32 @cuThreadExchangeStreamCaptureMode(ptr %mode)
  %looking = call i32 @look_up(ptr %kernel)
  %restored = call i32 @cuThreadExchangeStreamCaptureMode(ptr %mode)
  br label %done
done:
  %status = phi i32 [0, %entry], [%started, %start], [%looking, %look]
  ret i32 %status
}

define internal i32 @look_up(ptr %kernel) #0 {
entry:
  %answer = alloca ptr
  %library_field = getelementptr %kernel, ptr %kernel, i64 0, i32 2
  %library = load ptr, ptr %library_field
  %name_field = getelementptr %kernel, ptr %kernel, i64 0, i32 3
  %name = load ptr, ptr %name_field
  %loaded = load atomic ptr, ptr %library acquire, align 8
  %is_loaded = icmp ne ptr %loaded, null
  br i1 %is_loaded, label %get, label %load
load:
  %field = getelementptr %library, ptr %library, i64 0, i32 1
  %text = load ptr, ptr %field
  %loading = call i32 @cuLibraryLoadData(ptr %answer, ptr %text, ptr null, ptr null, i32 0, ptr null, ptr null, i32 0)
  %has_loaded = icmp eq i32 %loading, 0
  br i1 %has_loaded, label %offer, label %done
offer:
  %own = load ptr, ptr %answer
  %outcome = cmpxchg ptr %library, ptr null, ptr %own acq_rel acquire
  %rival = extractvalue { ptr, i1 } %outcome, 0
  %won = extractvalue { ptr, i1 } %outcome, 1
  br i1 %won, label %get, label %yield
yield:
  %ignored = call i32 @cuLibraryUnload(ptr %own)
  br label %get
get:
  %handle = phi ptr [%loaded, %entry], [%own, %offer], [%rival, %yield]
  %getting = call i32 @cuLibraryGetKernel(ptr %answer, ptr %handle, ptr %name)
  %has_got = icmp eq i32 %getting, 0
  br i1 %has_got, label %keep, label %done
keep:
  %found = load ptr, ptr %answer
  store atomic ptr %found, ptr %kernel release, align 8
  br label %done
done:
  %status = phi i32 [%loading, %load], [%getting, %get], [0, %keep]
  ret i32 %status
}

define internal i32 @release(ptr %library) #0 {
entry:
  %handle = atomicrmw xchg ptr %library, ptr null acq_rel
  %is_loaded = icmp ne ptr %handle, null
  br i1 %is_loaded, label %unload, label %done
unload:
  %status = call i32 @cuLibraryUnload(ptr %handle)
  ret i32 %status
done:
  ret i32 0
}
"""

ALLOW: Final = f"""
declare i32 @cuCtxGetDevice(ptr)
declare i32 @cuDeviceGetAttribute(ptr, i32, i32)
declare i32 @cuKernelSetAttribute(i32, i32, ptr, i32)

; Raises the kernel's limit on shared memory to that of the current device, once for each device.
define internal i32 @allow(ptr %kernel, i32 %bytes) #0 {{
entry:
  %answer = alloca i32
  %is_little = icmp ule i32 %bytes, {SHARED_WITHOUT_ASKING}
  br i1 %is_little, label %done, label %locate
locate:
  %locating = call i32 @cuCtxGetDevice(ptr %answer)
  %is_located = icmp eq i32 %locating, 0
  br i1 %is_located, label %recall, label %done
recall:
  %device = load i32, ptr %answer
  %place = zext i32 %device to i64
  %shifted = shl i64 1, %place
  %has_bit = icmp ult i32 %device, 64
  %bit = select i1 %has_bit, i64 %shifted, i64 0
  %field = getelementptr %kernel, ptr %kernel, i64 0, i32 1
  %devices = load atomic i64, ptr %field acquire, align 8
  %own = and i64 %devices, %bit
  %is_allowed = icmp ne i64 %own, 0
  br i1 %is_allowed, label %done, label %ask
ask:
  %asking = call i32 @cuDeviceGetAttribute(ptr %answer, i32 {_MOST_SHARED}, i32 %device)
  %has_asked = icmp eq i32 %asking, 0
  br i1 %has_asked, label %raise, label %done
raise:
  %most = load i32, ptr %answer
  %handle = load atomic ptr, ptr %kernel acquire, align 8
  %raising = call i32 @cuKernelSetAttribute(i32 {_SHARED_LIMIT}, i32 %most, ptr %handle, i32 %device)
  %has_raised = icmp eq i32 %raising, 0
  br i1 %has_raised, label %note, label %done
note:
  %before = atomicrmw or ptr %field, i64 %bit release
  br label %done
done:
  %status = phi i32 [0, %entry], [%locating, %locate], [0, %recall], [%asking, %ask], [%raising, %raise], [0, %note]
  ret i32 %status
}}
"""
