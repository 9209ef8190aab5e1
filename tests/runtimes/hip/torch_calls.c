/* Torch's calls on events. A ROCm build makes them to HIP, so they are held to the same rules.
 *
 * This library is loaded before torch, which so finds these in place of the CUDA runtime's. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "rules.h"

static void *in_runtime(const char *name) {
  for (int major = 19; major >= 12; major--) {
    char file[32];
    snprintf(file, sizeof file, "libcudart.so.%d", major);
    void *runtime = dlopen(file, RTLD_LAZY | RTLD_NOLOAD);
    if (runtime) return dlsym(runtime, name);
  }
  fprintf(stderr, "hip_on_cuda: no CUDA runtime is loaded, for %s\n", name);
  abort();
}

#define REAL(name)                         \
  ({                                       \
    static __typeof__(name) *_Atomic real; \
    if (!real) real = in_runtime(#name);   \
    real;                                  \
  })

int cudaEventCreateWithFlags(CUevent *event, unsigned flags) {
  int status = REAL(cudaEventCreateWithFlags)(event, flags);
  if (!status) note_creation(*event, flags);
  return status;
}

int cudaEventRecord(CUevent event, CUstream stream) {
  int status = REAL(cudaEventRecord)(event, stream);
  if (!status) note_record(event, stream);
  return status;
}

int cudaEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
  int status = REAL(cudaEventRecordWithFlags)(event, stream, flags);
  /* An external record is a node, and is waited for after the capture has forgotten the event. */
  if (!status) note_record(event, flags == CU_EVENT_RECORD_EXTERNAL ? NULL : stream);
  return status;
}

int cudaStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  /* hip_stream.cpp, hipStreamWaitEvent_common: an external wait only adds a node. */
  if (flags != CU_EVENT_WAIT_EXTERNAL) note_wait(stream, event, "torch");
  return REAL(cudaStreamWaitEvent)(stream, event, flags);
}

int cudaEventQuery(CUevent event) {
  note_query(event, "torch");
  return REAL(cudaEventQuery)(event);
}

int cudaEventSynchronize(CUevent event) {
  note_query(event, "torch");
  return REAL(cudaEventSynchronize)(event);
}

int cudaEventDestroy(CUevent event) {
  note_destruction(event);
  return REAL(cudaEventDestroy)(event);
}

/* Up to ROCm 7.2, an interprocess handle is the name of some shared memory. A peer that has CUDA's
 * backend could not open such a handle, so this is on only where a test asks for it. */
static bool shares_by_name(void) { return getenv("HIP_ON_CUDA_NAMED_EVENTS") != NULL; }

/* hip_event_ipc.cpp, IPCEvent::GetHandle. */
int cudaIpcGetEventHandle(CUipcEventHandle *handle, CUevent event) {
  if (!shares_by_name()) return REAL(cudaIpcGetEventHandle)(handle, event);
  *handle = (CUipcEventHandle){0};
  snprintf(handle->reserved, sizeof handle->reserved, "/hip_%d_%p", getpid(), (void *)event);
  note_shared_by_name(event);
  return CUDA_SUCCESS;
}

/* IPCEvent::OpenHandle creates the memory if there is none, so any name gives a finished event. */
int cudaIpcOpenEventHandle(CUevent *event, CUipcEventHandle handle) {
  if (!shares_by_name()) return REAL(cudaIpcOpenEventHandle)(event, handle);
  return cuEventCreate(event, CU_EVENT_DISABLE_TIMING);
}
