/* What memory.c shares with virtual.c and copy.c. */
#pragma once

#include "runtime.h"

/* The owner of reserved addresses to which nothing has been mapped yet. */
enum { UNBOUND = -3 };

/* The smallest piece of virtual memory, as aclrtMemGetAllocationGranularity gives it. */
enum { GRANULE = 2 << 20 };

typedef struct Physical Physical;

/* An allocation, or a range of reserved addresses. */
typedef struct Block {
    struct Block *next;
    char *address, *bytes;
    size_t size;
    int owner;
    /* Whether it is the host's own memory, which has been registered. */
    bool registered;
    /* For reserved addresses, what is mapped to each granule. Otherwise NULL. */
    Physical **granules;
} Block;

extern pthread_mutex_t memory_lock;

char *map_pages(size_t size, int protection);

/* These need `memory_lock`. */
void add_block(Block block);
Block *find_block(const void *address);
void remove_block(Block *block);

/* Takes the bytes from their owner's capacity, and starts the first `junk` of a device's with junk. */
aclError take_bytes(char **bytes, size_t size, int owner, size_t junk);
void give_back_bytes(char *bytes, size_t size, int owner);

bool is_reserved(const void *address);
