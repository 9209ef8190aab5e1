/* The HIP calls that devstreams makes, forwarded to the CUDA driver.
 *
 * The prototypes, numbers and limits are HIP's, so the ROCm backend runs unchanged and
 * asynchronously on an NVIDIA GPU. Streams, events and modules are CUDA's own handles, which lets
 * a CUDA build of torch share them. An attribute that is not translated aborts the process.
 * Sources are in ROCm/rocm-systems, under projects/clr/hipamd/src. */
#include <cuda.h>
#include <elf.h>
#include <hip/hip_runtime_api.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rules.h"

enum { LEAST_PRIORITY = 1, GREATEST_PRIORITY = -1, MAX_BATCH = 8192, MAX_LOW_STREAMS = 4096 };
enum { WALL_KILOHERTZ = 100000, GFX11_CLOCK_RATIO = 25 };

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

/* Torch's sleeping kernel counts the shader clock, but on gfx11 the far slower wall clock
 * (pytorch/pytorch, aten/src/ATen/cuda/Sleep.cu). Here the kernel's clock is given, so a gfx11 is
 * imitated by calling that the wall clock. */
hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int device) {
  bool is_wall = attribute == hipDeviceAttributeWallClockRate;
  bool is_gfx11 = getenv("HIP_ON_CUDA_GFX11") != NULL;
  CUdevice_attribute name = device_attribute(is_wall ? hipDeviceAttributeClockRate : attribute);
  hipError_t status = FORWARD(cuDeviceGetAttribute(value, name, device));
  if (status != hipSuccess) return status;
  if (is_wall && !is_gfx11) *value = WALL_KILOHERTZ;
  if (attribute == hipDeviceAttributeClockRate && is_gfx11) *value *= GFX11_CLOCK_RATIO;
  return hipSuccess;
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
  if (status == hipSuccess) note_stream((CUstream)*stream);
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

hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus *status,
                                      unsigned long long *id, hipGraph_t *graph,
                                      const hipGraphNode_t **nodes, size_t *count) {
  const CUgraphEdgeData *edges;
  return FORWARD(cuStreamGetCaptureInfo_v3(
      (CUstream)stream, (CUstreamCaptureStatus *)status, (cuuint64_t *)id, (CUgraph *)graph,
      (const CUgraphNode **)nodes, nodes ? &edges : NULL, count));
}

/* hip_graph.cpp, ihipStreamUpdateCaptureDependencies: it links no streams, and leaves out a node
 * that the stream already has. */
hipError_t hipStreamUpdateCaptureDependencies(hipStream_t stream, hipGraphNode_t *nodes,
                                              size_t count, unsigned flags) {
  if (flags != hipStreamAddCaptureDependencies) stop("this flag is not translated", flags);
  size_t i = 0;
  do {
    hipStreamCaptureStatus state;
    const hipGraphNode_t *own;
    size_t left = 0;
    hipError_t status = hipStreamGetCaptureInfo_v2(stream, &state, NULL, NULL, &own, &left);
    if (status != hipSuccess) return status;
    if (state != hipStreamCaptureStatusActive) return note(hipErrorIllegalState);
    if (count == 0) break;
    while (left && own[left - 1] != nodes[i]) left--;
    if (left) continue;
    status = FORWARD(cuStreamUpdateCaptureDependencies_v2(
        (CUstream)stream, (CUgraphNode *)&nodes[i], NULL, 1, CU_STREAM_ADD_CAPTURE_DEPENDENCIES));
    if (status != hipSuccess) return status;
  } while (++i < count);
  return hipSuccess;
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode) {
  return FORWARD(cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode *)mode));
}

hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
  hipError_t status = FORWARD(cuEventCreate((CUevent *)event, flags));
  if (status == hipSuccess) note_creation((CUevent)*event, flags);
  return status;
}

hipError_t hipEventDestroy(hipEvent_t event) {
  note_destruction((CUevent)event);
  return FORWARD(cuEventDestroy((CUevent)event));
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  hipError_t status = FORWARD(cuEventRecord((CUevent)event, (CUstream)stream));
  if (status == hipSuccess) note_record((CUevent)event, (CUstream)stream);
  return status;
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
  enter();
  if (!note_wait((CUstream)stream, (CUevent)event, "devstreams"))
    return note(hipErrorStreamCaptureIsolation);
  return FORWARD(cuStreamWaitEvent((CUstream)stream, (CUevent)event, flags));
}

/* hip_event.cpp, Event::elapsedTime: it refuses an event without timing, says whether the work is
 * done, and looks at no capture. */
hipError_t hipEventElapsedTime(float *milliseconds, hipEvent_t start, hipEvent_t end) {
  if (!start || !end || !is_timed((CUevent)start) || !is_timed((CUevent)end))
    return note(hipErrorInvalidHandle);
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  *milliseconds = 0;
  enter();
  cuThreadExchangeStreamCaptureMode(&mode);
  CUresult status = start == end ? cuEventQuery((CUevent)start)
                                 : cuEventElapsedTime(milliseconds, (CUevent)start, (CUevent)end);
  cuThreadExchangeStreamCaptureMode(&mode);
  return note((hipError_t)status);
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

/* CUDA leaves both at 0 for memory that it does not know. */
static hipError_t range_of(void *pointer, void **start, size_t *size) {
  CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                 CU_POINTER_ATTRIBUTE_RANGE_SIZE};
  void *values[] = {start, size};
  *start = NULL;
  *size = 0;
  return FORWARD(cuPointerGetAttributes(2, names, values, (CUdeviceptr)pointer));
}

/* hip_memory.cpp, ihipPointerGetAttributes: a range's size is cut to 32 bits. */
hipError_t hipDrvPointerGetAttributes(unsigned count, hipPointer_attribute *names, void **values,
                                      hipDeviceptr_t pointer) {
  void *start;
  size_t size;
  hipError_t status = range_of(pointer, &start, &size);
  for (unsigned i = 0; i < count; i++) {
    if (names[i] == HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR) *(void **)values[i] = start;
    else if (names[i] == HIP_POINTER_ATTRIBUTE_RANGE_SIZE) *(uint32_t *)values[i] = size;
    else stop("this pointer attribute is not translated", names[i]);
  }
  return status;
}

/* hip_memory.cpp, hipMemGetAddressRange: the size is whole, but the base is the address of shared
 * virtual memory, which need not be the host's for a registered range. */
hipError_t hipMemGetAddressRange(hipDeviceptr_t *base, size_t *size, hipDeviceptr_t pointer) {
  hipError_t status = range_of(pointer, base, size);
  *base = NULL;
  return status == hipSuccess && !*size ? note(hipErrorNotFound) : status;
}

SAME(hipHostRegisterPortable, CU_MEMHOSTREGISTER_PORTABLE);
SAME(hipHostRegisterMapped, CU_MEMHOSTREGISTER_DEVICEMAP);

hipError_t hipHostRegister(void *host, size_t size, unsigned flags) {
  return FORWARD(cuMemHostRegister(host, size, flags));
}

hipError_t hipHostUnregister(void *host) { return FORWARD(cuMemHostUnregister(host)); }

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
  /* hip_memory.cpp, ihipMemcpy3D_validate, which checks the node of a captured copy. */
  hipStreamCaptureStatus state = hipStreamCaptureStatusNone;
  if (stream && (dpitch >= INT32_MAX || spitch >= INT32_MAX)) hipStreamIsCapturing(stream, &state);
  if (state != hipStreamCaptureStatusNone) return note(hipErrorInvalidValue);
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

/* As the strictest releases of HIP: a long batch faults. hip_memory.cpp, hipMemcpyBatchAsync:
 * attributes and empty entries are refused, `failed` is needed, and a capture is ignored. */
hipError_t hipMemcpyBatchAsync(void **dsts, void **srcs, size_t *sizes, size_t count,
                               hipMemcpyAttributes *attributes, size_t *attribute_indices,
                               size_t attribute_count, size_t *failed, hipStream_t stream) {
  hipStreamCaptureStatus state = hipStreamCaptureStatusNone;
  if (stream) hipStreamIsCapturing(stream, &state);
  if (state != hipStreamCaptureStatusNone) stop("a batch would run now, outside its graph", count);
  if (count == 0 || !failed) return note(hipErrorInvalidValue);
  if (attributes || attribute_indices || attribute_count) return note(hipErrorNotSupported);
  if (count > MAX_BATCH) stop("a batch is too long", count);
  for (size_t i = 0; i < count; i++) {
    hipError_t status = hipMemcpyAsync(dsts[i], srcs[i], sizes[i], hipMemcpyDefault, stream);
    if (sizes[i] == 0) status = note(hipErrorInvalidValue);
    if (status != hipSuccess) {
      *failed = i;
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
  /* hip_module.cpp: hipModuleLaunchKernel and ihipLaunchKernel_validate. */
  if (gx > INT32_MAX || gy > 65536 || gz > 65536 || (parameters && extra))
    return note(hipErrorInvalidValue);
  if ((uint64_t)gx * bx > UINT32_MAX || (uint64_t)gy * by > UINT32_MAX ||
      (uint64_t)gz * bz > UINT32_MAX)
    return note(hipErrorInvalidConfiguration);
  /* ihipLaunchKernelCommand takes the list in this order alone. It ends in 0 for CUDA. */
  void *translated[5] = {0};
  if (extra) {
    if (extra[0] != HIP_LAUNCH_PARAM_BUFFER_POINTER || extra[2] != HIP_LAUNCH_PARAM_BUFFER_SIZE ||
        extra[4] != HIP_LAUNCH_PARAM_END)
      return note(hipErrorInvalidValue);
    memcpy(translated, extra, 4 * sizeof *extra);
  }
  /* HIP needs no permission for more than 48 KiB of shared memory. */
  if (shared > 48 * 1024)
    cuFuncSetAttribute((CUfunction)function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                       shared);
  return FORWARD(cuLaunchKernel((CUfunction)function, gx, gy, gz, bx, by, bz, shared,
                                (CUstream)stream, parameters, extra ? translated : NULL));
}
