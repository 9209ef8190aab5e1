/* The HIP calls that devstreams makes, forwarded to the CUDA driver.
 *
 * The prototypes, numbers and limits are HIP's, so the ROCm backend runs unchanged and
 * asynchronously on an NVIDIA GPU. Streams, events and modules are CUDA's own handles, which lets
 * a CUDA build of torch share them. An attribute that is not translated aborts the process. */
#include <cuda.h>
#include <elf.h>
#include <hip/hip_runtime_api.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LEAST_PRIORITY = 1, GREATEST_PRIORITY = -1, MAX_BATCH = 8192, MAX_LOW_STREAMS = 4096 };

static _Noreturn void stop(const char *problem, long value) {
  fprintf(stderr, "hip_on_cuda: %s: %ld\n", problem, value);
  abort();
}

/* HIP numbers its errors as the CUDA driver does. */
#define SAME(hip, cuda) _Static_assert((int)hip == (int)cuda, #hip)
SAME(hipErrorInvalidValue, CUDA_ERROR_INVALID_VALUE);
SAME(hipErrorInvalidImage, CUDA_ERROR_INVALID_IMAGE);
SAME(hipErrorNoBinaryForGpu, CUDA_ERROR_NO_BINARY_FOR_GPU);
SAME(hipErrorInvalidHandle, CUDA_ERROR_INVALID_HANDLE);
SAME(hipErrorNotFound, CUDA_ERROR_NOT_FOUND);
SAME(hipErrorNotReady, CUDA_ERROR_NOT_READY);
SAME(hipErrorNotSupported, CUDA_ERROR_NOT_SUPPORTED);
SAME(hipErrorStreamCaptureUnsupported, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
SAME(hipStreamNonBlocking, CU_STREAM_NON_BLOCKING);
SAME(hipStreamCaptureStatusActive, CU_STREAM_CAPTURE_STATUS_ACTIVE);
SAME(hipStreamCaptureModeRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED);
SAME(HIP_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
     CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);

/* HIP has no contexts to manage: a new thread is on device 0. */
static void enter(void) {
  CUcontext context = NULL;
  if (cuCtxGetCurrent(&context) == CUDA_SUCCESS && context == NULL &&
      cuDevicePrimaryCtxRetain(&context, 0) == CUDA_SUCCESS)
    cuCtxSetCurrent(context);
}

/* As in HIP 7, a failure stays on its thread until it is taken. */
static _Thread_local hipError_t last_error;

static hipError_t note(hipError_t status) {
  if (status != hipSuccess && status != hipErrorNotReady) last_error = status;
  return status;
}

#define FORWARD(call) (enter(), note((hipError_t)(call)))

hipError_t hipGetLastError(void) {
  hipError_t error = last_error;
  last_error = hipSuccess;
  return error;
}

const char *hipGetErrorString(hipError_t error) {
  const char *text;
  return cuGetErrorString((CUresult)error, &text) == CUDA_SUCCESS ? text : "unknown error";
}

/* Devices */

static CUdevice_attribute device_attribute(hipDeviceAttribute_t attribute) {
  switch (attribute) {
    case hipDeviceAttributeClockRate: return CU_DEVICE_ATTRIBUTE_CLOCK_RATE;
    case hipDeviceAttributeMaxPitch: return CU_DEVICE_ATTRIBUTE_MAX_PITCH;
    case hipDeviceAttributeMaxThreadsPerBlock: return CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK;
    case hipDeviceAttributeMultiprocessorCount: return CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
    case hipDeviceAttributeWarpSize: return CU_DEVICE_ATTRIBUTE_WARP_SIZE;
    case hipDeviceAttributeMaxSharedMemoryPerBlock:
      return CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
    default: stop("this device attribute is not translated", attribute);
  }
}

hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int device) {
  return FORWARD(cuDeviceGetAttribute(value, device_attribute(attribute), device));
}

hipError_t hipDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = LEAST_PRIORITY;
  *greatest = GREATEST_PRIORITY;
  return hipSuccess;
}

/* Streams and events */

/* CUDA has no priority below the default, so the streams that have HIP's are remembered. */
static hipStream_t low_streams[MAX_LOW_STREAMS];
static int low_count;
static pthread_mutex_t low_lock = PTHREAD_MUTEX_INITIALIZER;

static int clamp(int priority) {
  if (priority > LEAST_PRIORITY) return LEAST_PRIORITY;
  return priority < GREATEST_PRIORITY ? GREATEST_PRIORITY : priority;
}

hipError_t hipStreamCreateWithPriority(hipStream_t *stream, unsigned flags, int priority) {
  priority = clamp(priority);
  hipError_t status = FORWARD(cuStreamCreateWithPriority((CUstream *)stream, flags, priority));
  if (status == hipSuccess && priority == LEAST_PRIORITY) {
    pthread_mutex_lock(&low_lock);
    if (low_count == MAX_LOW_STREAMS) stop("too many streams of low priority", low_count);
    low_streams[low_count++] = *stream;
    pthread_mutex_unlock(&low_lock);
  }
  return status;
}

hipError_t hipStreamGetPriority(hipStream_t stream, int *priority) {
  hipError_t status = FORWARD(cuStreamGetPriority((CUstream)stream, priority));
  *priority = clamp(*priority);
  pthread_mutex_lock(&low_lock);
  for (int i = 0; i < low_count; i++)
    if (low_streams[i] == stream) *priority = LEAST_PRIORITY;
  pthread_mutex_unlock(&low_lock);
  return status;
}

hipError_t hipStreamGetDevice(hipStream_t stream, hipDevice_t *device) {
  return FORWARD(cuStreamGetDevice((CUstream)stream, device));
}

hipError_t hipStreamQuery(hipStream_t stream) { return FORWARD(cuStreamQuery((CUstream)stream)); }

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *status) {
  return FORWARD(cuStreamIsCapturing((CUstream)stream, (CUstreamCaptureStatus *)status));
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode) {
  return FORWARD(cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode *)mode));
}

hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
  return FORWARD(cuEventCreate((CUevent *)event, flags));
}

hipError_t hipEventDestroy(hipEvent_t event) { return FORWARD(cuEventDestroy((CUevent)event)); }

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  return FORWARD(cuEventRecord((CUevent)event, (CUstream)stream));
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
  return FORWARD(cuStreamWaitEvent((CUstream)stream, (CUevent)event, flags));
}

/* Memory */

hipError_t hipPointerGetAttributes(hipPointerAttribute_t *attributes, const void *pointer) {
  unsigned type = 0;
  *attributes = (hipPointerAttribute_t){0};
  CUpointer_attribute names[] = {
      CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
      CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_HOST_POINTER};
  void *values[] = {&type, &attributes->device, &attributes->devicePointer,
                    &attributes->hostPointer};
  hipError_t status = FORWARD(cuPointerGetAttributes(4, names, values, (CUdeviceptr)pointer));
  attributes->type = type == CU_MEMORYTYPE_HOST     ? hipMemoryTypeHost
                     : type == CU_MEMORYTYPE_DEVICE ? hipMemoryTypeDevice
                                                    : hipMemoryTypeUnregistered;
  return status;
}

hipError_t hipPointerGetAttribute(void *value, hipPointer_attribute name, hipDeviceptr_t pointer) {
  hipPointerAttribute_t all;
  hipError_t status = hipPointerGetAttributes(&all, pointer);
  if (status != hipSuccess) return status;
  if (all.type == hipMemoryTypeUnregistered) return note(hipErrorInvalidValue);
  CUdeviceptr address = (CUdeviceptr)pointer;
  switch (name) {
    case HIP_POINTER_ATTRIBUTE_MEMORY_TYPE: *(unsigned *)value = all.type; return hipSuccess;
    case HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)value = all.device; return hipSuccess;
    case HIP_POINTER_ATTRIBUTE_DEVICE_POINTER:
      *(void **)value = all.devicePointer;
      return hipSuccess;
    case HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return FORWARD(cuPointerGetAttribute(value, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, address));
    case HIP_POINTER_ATTRIBUTE_RANGE_SIZE:
      return FORWARD(cuPointerGetAttribute(value, CU_POINTER_ATTRIBUTE_RANGE_SIZE, address));
    default: stop("this pointer attribute is not translated", name);
  }
}

hipError_t hipDrvPointerGetAttributes(unsigned count, hipPointer_attribute *names, void **values,
                                      hipDeviceptr_t pointer) {
  for (unsigned i = 0; i < count; i++) {
    // These two have the same numbers in CUDA.
    if (names[i] != HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR &&
        names[i] != HIP_POINTER_ATTRIBUTE_RANGE_SIZE)
      return note(hipErrorInvalidValue);
  }
  return FORWARD(
      cuPointerGetAttributes(count, (CUpointer_attribute *)names, values, (CUdeviceptr)pointer));
}

hipError_t hipHostGetDevicePointer(void **device, void *host, unsigned flags) {
  return FORWARD(cuMemHostGetDevicePointer((CUdeviceptr *)device, host, flags));
}

/* How CUDA's 2D copy must be told about `pointer`. */
static CUmemorytype memory_type(const void *pointer) {
  hipPointerAttribute_t attributes;
  hipPointerGetAttributes(&attributes, pointer);
  return attributes.type == hipMemoryTypeDevice ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
}

/* HIP leaves a copy of the wrong kind undefined. Here it is an error. */
static int is_kind(hipMemcpyKind kind, const void *dst, const void *src) {
  static const hipMemcpyKind kinds[2][2] = {{hipMemcpyHostToHost, hipMemcpyHostToDevice},
                                            {hipMemcpyDeviceToHost, hipMemcpyDeviceToDevice}};
  int from_device = memory_type(src) == CU_MEMORYTYPE_DEVICE;
  int to_device = memory_type(dst) == CU_MEMORYTYPE_DEVICE;
  return kind == hipMemcpyDefault || kind == kinds[from_device][to_device];
}

hipError_t hipMemcpyAsync(void *dst, const void *src, size_t bytes, hipMemcpyKind kind,
                          hipStream_t stream) {
  if (!is_kind(kind, dst, src)) return note(hipErrorInvalidMemcpyDirection);
  return FORWARD(cuMemcpyAsync((CUdeviceptr)dst, (CUdeviceptr)src, bytes, (CUstream)stream));
}

hipError_t hipMemcpy2DAsync(void *dst, size_t dpitch, const void *src, size_t spitch, size_t width,
                            size_t height, hipMemcpyKind kind, hipStream_t stream) {
  if (width > dpitch || width > spitch) return note(hipErrorInvalidPitchValue);
  if (!is_kind(kind, dst, src)) return note(hipErrorInvalidMemcpyDirection);
  CUDA_MEMCPY2D copy = {
      .srcMemoryType = memory_type(src),
      .srcHost = src,
      .srcDevice = (CUdeviceptr)src,
      .srcPitch = spitch,
      .dstMemoryType = memory_type(dst),
      .dstHost = dst,
      .dstDevice = (CUdeviceptr)dst,
      .dstPitch = dpitch,
      .WidthInBytes = width,
      .Height = height,
  };
  return FORWARD(cuMemcpy2DAsync(&copy, (CUstream)stream));
}

/* As the strictest releases of HIP: attributes are refused, and a long batch faults. */
hipError_t hipMemcpyBatchAsync(void **dsts, void **srcs, size_t *sizes, size_t count,
                               hipMemcpyAttributes *attributes, size_t *attribute_indices,
                               size_t attribute_count, size_t *failed, hipStream_t stream) {
  if (count == 0) return note(hipErrorInvalidValue);
  if (attributes || attribute_indices || attribute_count) return note(hipErrorNotSupported);
  if (count > MAX_BATCH) stop("a batch is too long", count);
  for (size_t i = 0; i < count; i++) {
    hipError_t status = hipMemcpyAsync(dsts[i], srcs[i], sizes[i], hipMemcpyDefault, stream);
    if (status != hipSuccess) {
      if (failed) *failed = i;
      return status;
    }
  }
  return hipSuccess;
}

/* Kernels. A cubin loads, so that a launch can be tested; AMD's code cannot run here. */

hipError_t hipModuleLoadData(hipModule_t *module, const void *image) {
  const Elf64_Ehdr *header = image;
  if (memcmp(image, ELFMAG, SELFMAG) == 0 && header->e_machine == EM_AMDGPU)
    return note(hipErrorNoBinaryForGpu);
  return FORWARD(cuModuleLoadData((CUmodule *)module, image));
}

hipError_t hipModuleUnload(hipModule_t module) { return FORWARD(cuModuleUnload((CUmodule)module)); }

hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
  return FORWARD(cuModuleGetFunction((CUfunction *)function, (CUmodule)module, name));
}

hipError_t hipFuncGetAttribute(int *value, hipFunction_attribute name, hipFunction_t function) {
  return FORWARD(cuFuncGetAttribute(value, (CUfunction_attribute)name, (CUfunction)function));
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz,
                                 unsigned bx, unsigned by, unsigned bz, unsigned shared,
                                 hipStream_t stream, void **parameters, void **extra) {
  if ((uint64_t)gx * bx > UINT32_MAX || (uint64_t)gy * by > UINT32_MAX ||
      (uint64_t)gz * bz > UINT32_MAX)
    return note(hipErrorInvalidConfiguration);
  /* The list has the same keys in both, but ends in 3 for HIP and in 0 for CUDA. */
  void *translated[5] = {0};
  for (int i = 0; extra && extra[i] != HIP_LAUNCH_PARAM_END; i += 2) {
    if (i == 4) stop("a launch's extra list does not end with HIP's mark", (long)extra[i]);
    translated[i] = extra[i];
    translated[i + 1] = extra[i + 1];
  }
  /* HIP needs no permission for more than 48 KiB of shared memory. */
  if (shared > 48 * 1024)
    cuFuncSetAttribute((CUfunction)function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared);
  return FORWARD(cuLaunchKernel((CUfunction)function, gx, gy, gz, bx, by, bz, shared,
                                (CUstream)stream, parameters, extra ? translated : NULL));
}
