/* torch_npu's own threads. */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "runtime.h"

bool is_task_queue_thread(void) {
    char name[16];
    return prctl(PR_GET_NAME, name) == 0 && strcmp(name, "acl_thread") == 0;
}

static bool is_release_thread(const char *id) {
    char path[300], name[16] = "";
    snprintf(path, sizeof path, "/proc/self/task/%s/comm", id);
    FILE *file = fopen(path, "r");
    if (!file)
        return false;
    bool found = fgets(name, sizeof name, file) && strcmp(name, "release_thread\n") == 0;
    fclose(file);
    return found;
}

static void sleep_longer(int signal) { prctl(PR_SET_TIMERSLACK, 5000000); }

/* Each task queue has a thread that polls with sleeps of a microsecond (torch_npu's NPUQueue.cpp,
 * PopFromReleaseQueue). With a queue for each stream they would take every core of a small machine.
 * Only a thread itself may lengthen its sleeps, so each is sent a signal. */
void calm_release_threads(void) {
    if (!is_task_queue_thread() || !is_switched_on("PER_STREAM_QUEUE"))
        return;
    sigaction(SIGRTMAX, &(struct sigaction){.sa_handler = sleep_longer, .sa_flags = SA_RESTART}, 0);
    DIR *threads = opendir("/proc/self/task");
    for (struct dirent *entry; threads && (entry = readdir(threads));)
        if (is_release_thread(entry->d_name))
            tgkill(getpid(), atoi(entry->d_name), SIGRTMAX);
    if (threads)
        closedir(threads);
}
