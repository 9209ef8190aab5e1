/* Kernels. A "device binary" is a shared object for the host that exports `KernelBody`s. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "runtime.h"

/* What follows the arguments on the device, so that a kernel that reads past them shows it. */
enum { SLACK = 64, JUNK = 0xA5 };

/* Called once per block with the packed arguments. `touch` makes a device address readable. */
typedef void (*KernelBody)(uint32_t block, const void *arguments,
                           void *(*touch)(const void *address, size_t size));

typedef struct {
    KernelBody body;
    int device;
} Function;

typedef struct {
    void *library;
    int device;
} Binary;

typedef struct {
    KernelBody body;
    uint32_t blocks;
    _Alignas(max_align_t) char arguments[];
} Launch;

/* hicann/runtime, binary_loader.cc, BinaryLoader::ParseLoadOptions. */
static aclError read_option(const aclrtBinaryLoadOption *option, uint32_t *magic) {
    if (option->type == ACL_RT_BINARY_LOAD_OPT_LAZY_LOAD) {
        REQUIRE(option->value.isLazyLoad <= 1, ACL_ERROR_RT_PARAM_INVALID, "lazy load is 0 or 1");
        return ACL_SUCCESS;
    }
    REQUIRE(option->type == ACL_RT_BINARY_LOAD_OPT_MAGIC, NOT_SIMULATED,
            "load option %d is not simulated", option->type);
    *magic = option->value.magic;
    REQUIRE(*magic == ACL_RT_BINARY_MAGIC_ELF_AICORE ||
                *magic == ACL_RT_BINARY_MAGIC_ELF_VECTOR_CORE ||
                *magic == ACL_RT_BINARY_MAGIC_ELF_CUBE_CORE,
            ACL_ERROR_RT_PARAM_INVALID, "%#x is not the magic of a binary", *magic);
    return ACL_SUCCESS;
}

aclError aclrtBinaryLoadFromData(const void *image, size_t size,
                                 const aclrtBinaryLoadOptions *options, aclrtBinHandle *handle) {
    TRY(check_context());
    REQUIRE(image && size > 0, ACL_ERROR_RT_PARAM_INVALID, "a binary is empty");
    uint32_t magic = 0;
    for (size_t i = 0; options && i < options->numOpt; i++)
        TRY(read_option(&options->options[i], &magic));
    /* The file stays open: dlopen would take the next file with this number for the same one. */
    int file = memfd_create("kernel", MFD_CLOEXEC);
    REQUIRE(file >= 0 && write(file, image, size) == (ssize_t)size, ACL_ERROR_RT_FILE_WRITE,
            "cannot store a binary");
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    void *library = dlopen(path, RTLD_NOW);
    if (!library) {
        close(file);
        return refuse(ACL_ERROR_RT_PARAM_INVALID, "cannot load the binary: %s", dlerror());
    }
    /* The magic chooses the kind of core (BinaryLoader::LoadFromData). A binary may name its own. */
    const uint32_t *wanted = dlsym(library, "magic");
    REQUIRE(!wanted || *wanted == magic, ACL_ERROR_RT_PARAM_INVALID,
            "the binary is for another kind of core than %#x", magic);
    Binary *binary = malloc(sizeof *binary);
    *binary = (Binary){library, current_device};
    *handle = binary;
    return ACL_SUCCESS;
}

aclError aclrtBinaryGetFunction(const aclrtBinHandle binary_handle, const char *name,
                                aclrtFuncHandle *handle) {
    const Binary *binary = binary_handle;
    KernelBody body = (KernelBody)dlsym(binary->library, name);
    REQUIRE(body, ACL_ERROR_RT_PARAM_INVALID, "the binary has no kernel %s", name);
    Function *function = malloc(sizeof *function);
    *function = (Function){body, binary->device};
    *handle = function;
    return ACL_SUCCESS;
}

static void run_blocks(const void *arguments) {
    const Launch *launch = arguments;
    for (uint32_t block = 0; block < launch->blocks; block++)
        launch->body(block, launch->arguments, touch);
}

aclError aclrtLaunchKernelWithHostArgs(aclrtFuncHandle handle, uint32_t blocks, aclrtStream stream,
                                       aclrtLaunchKernelCfg *config, void *arguments, size_t size,
                                       aclrtPlaceHolderInfo *placeholders,
                                       size_t placeholder_count) {
    const Function *function = handle;
    REQUIRE(function->device == current_device, ACL_ERROR_RT_STREAM_CONTEXT,
            "a kernel of device %d is launched on device %d", function->device, current_device);
    /* hicann/runtime, api_error.cc, LaunchKernelV2 and CheckArgs. */
    REQUIRE(blocks > 0 && arguments && size > 0, ACL_ERROR_RT_PARAM_INVALID,
            "a launch has no blocks or no arguments");
    REQUIRE((!config || config->numAttrs == 0) && placeholder_count == 0,
            NOT_SIMULATED, "launch attributes and placeholders are not simulated");

    Launch *launch = malloc(sizeof *launch + size + SLACK);
    /* A larger count is cut, with no error (aix_stars.cc, StreamLaunchKernelV2). */
    *launch = (Launch){.body = function->body, .blocks = (uint16_t)blocks};
    memset(launch->arguments + size, JUNK, SLACK);
    memcpy(launch->arguments, arguments, size);
    aclError status = submit(stream, run_blocks, launch, sizeof *launch + size + SLACK);
    free(launch);
    return status;
}

/* A kernel cannot touch this address, but it can tell that it was passed. */
aclError aclrtGetHardwareSyncAddr(void **address) {
    TRY(check_context());
    /* Only the A2 and A3 chips have one (hicann/runtime, api_c_kernel.cc, rtsGetHardwareSyncAddr). */
    const char *chip = aclrtGetSocName();
    REQUIRE(strncmp(chip, "Ascend910B", 10) == 0 || strncmp(chip, "Ascend910_93", 12) == 0,
            ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "%s has no address for its cores to meet at", chip);
    *address = (void *)(uintptr_t)(0xFF750000 + current_device);
    return ACL_SUCCESS;
}
