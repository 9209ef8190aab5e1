/* Devices, their contexts, and what the process reports about itself. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

enum { CORE_COUNT = 24 };

static const char CANN_VERSION[] = "8.5.0";
static const char DRIVER_VERSION[] = "25.5.0";

typedef struct {
    atomic_bool active;
    atomic_bool peers[DEVICE_COUNT];
} Context;

static Context contexts[DEVICE_COUNT];

__thread int current_device = NO_DEVICE;

static aclError check_device(int device) {
    REQUIRE(device >= 0 && device < DEVICE_COUNT, ACL_ERROR_RT_INVALID_DEVICEID,
            "there is no device %d", device);
    return ACL_SUCCESS;
}

aclError check_context(void) {
    REQUIRE(current_device != NO_DEVICE, ACL_ERROR_RT_CONTEXT_NULL, "this thread has no context");
    return ACL_SUCCESS;
}

bool can_reach(int device, int owner) {
    return owner == device || (owner >= 0 && contexts[device].peers[owner]);
}

bool is_switched_on(const char *variable) {
    const char *value = getenv(variable);
    return value && atoi(value);
}

static bool old_chip;

__attribute__((constructor)) static void read_chip_from_environment(void) {
    old_chip = is_switched_on("CANN_SIM_NO_GRAPHS");
}

bool is_old_chip(void) { return old_chip; }

static char renamed_chip[32];

/* For tests: the chip's name from now on, or "" for its own. torch_npu keeps its first answer. */
void simRenameChip(const char *name) { strncpy(renamed_chip, name, sizeof renamed_chip - 1); }

const char *aclrtGetSocName(void) {
    return *renamed_chip ? renamed_chip : old_chip ? "Ascend310B1" : "Ascend910B1";
}

aclError aclsysGetCANNVersion(aclCANNPackageName name, aclCANNPackageVersion *version) {
    *version = (aclCANNPackageVersion){0};
    strcpy(version->version, name == ACL_PKG_NAME_DRIVER ? DRIVER_VERSION : CANN_VERSION);
    return ACL_SUCCESS;
}

aclError aclsysGetVersionStr(char *package, char *version) {
    strcpy(version, strcmp(package, "driver") == 0 ? DRIVER_VERSION : CANN_VERSION);
    return ACL_SUCCESS;
}

aclError aclrtGetSysParamOpt(aclSysParamOpt option, int64_t *value) {
    *value = 0;
    return ACL_SUCCESS;
}

aclError aclrtGetDeviceCount(uint32_t *count) {
    *count = DEVICE_COUNT;
    return ACL_SUCCESS;
}

aclError aclrtSetDevice(int32_t device) {
    TRY(check_device(device));
    if (current_device == NO_DEVICE)
        calm_release_threads();
    current_device = device;
    contexts[device].active = true;
    return ACL_SUCCESS;
}

/* torch_npu probes for a context with the two getters, so a miss there is not reported. */
aclError aclrtGetDevice(int32_t *device) {
    if (current_device == NO_DEVICE)
        return ACL_ERROR_RT_CONTEXT_NULL;
    *device = current_device;
    return ACL_SUCCESS;
}

aclError aclrtGetCurrentContext(aclrtContext *context) {
    if (current_device == NO_DEVICE)
        return ACL_ERROR_RT_CONTEXT_NULL;
    *context = &contexts[current_device];
    return ACL_SUCCESS;
}

aclError aclrtSetCurrentContext(aclrtContext context) {
    for (int device = 0; device < DEVICE_COUNT; device++)
        if (context == &contexts[device])
            return aclrtSetDevice(device);
    return refuse(ACL_ERROR_RT_CONTEXT_NULL, "%p is not a context", context);
}

aclError aclrtGetPrimaryCtxState(int32_t device, uint32_t *flags, int32_t *active) {
    TRY(check_device(device));
    *active = contexts[device].active;
    return ACL_SUCCESS;
}

aclError aclrtDeviceCanAccessPeer(int32_t *possible, int32_t device, int32_t peer) {
    TRY(check_device(device));
    TRY(check_device(peer));
    *possible = device != peer;
    return ACL_SUCCESS;
}

aclError aclrtDeviceEnablePeerAccess(int32_t peer, uint32_t flags) {
    TRY(check_context());
    TRY(check_device(peer));
    contexts[current_device].peers[peer] = true;
    return ACL_SUCCESS;
}

aclError aclGetDeviceCapability(uint32_t device, aclDeviceInfo info, int64_t *value) {
    *value = info == ACL_DEVICE_INFO_VECTOR_CORE_NUM ? 2 * CORE_COUNT : CORE_COUNT;
    return check_device(device);
}

aclError aclrtGetDeviceResLimit(int32_t device, aclrtDevResLimitType type, uint32_t *value) {
    *value = type == ACL_RT_DEV_RES_VECTOR_CORE ? 2 * CORE_COUNT : CORE_COUNT;
    return check_device(device);
}
