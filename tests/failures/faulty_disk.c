/* Loaded with LD_PRELOAD, this makes chosen system calls fail as a shared file system's do. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

static char chosen_call[32], chosen_path[4096];
static int chosen_error, period;
static atomic_int seen, left, failures;

/* Fail every `every`-th `call` on a path that has `part` in it, `times` times in all. */
void fail(const char *call, const char *part, int error, int times, int every) {
    left = 0;
    snprintf(chosen_call, sizeof chosen_call, "%s", call);
    snprintf(chosen_path, sizeof chosen_path, "%s", part);
    chosen_error = error, period = every, seen = 0, failures = 0;
    left = times;
}

int failed(void) { return failures; }

static int fails(const char *call, const char *path) {
    if (left <= 0 || strcmp(call, chosen_call) || !strstr(path, chosen_path)) return 0;
    if (++seen % period || left-- <= 0) return 0;
    failures++;
    errno = chosen_error;
    return 1;
}

static int fails_on(const char *call, int file) {
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return left > 0 && readlink(link, path, sizeof path - 1) > 0 && fails(call, path);
}

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define LAST_ARGUMENT(before) \
    va_list rest;             \
    va_start(rest, before);   \
    void *last = va_arg(rest, void *); \
    va_end(rest)

int open(const char *path, int flags, ...) {
    LAST_ARGUMENT(flags);
    return fails("open", path) ? -1 : REAL(open)(path, flags, last);
}

int fcntl(int file, int command, ...) {
    LAST_ARGUMENT(command);
    if (command == F_OFD_SETLKW && fails_on("lock", file)) return -1;
    return REAL(fcntl)(file, command, last);
}

int flock(int file, int operation) {
    return fails_on("lock", file) ? -1 : REAL(flock)(file, operation);
}

ssize_t pread(int file, void *into, size_t size, off_t at) {
    return fails_on("read", file) ? -1 : REAL(pread)(file, into, size, at);
}

ssize_t writev(int file, const struct iovec *parts, int count) {
    return fails_on("write", file) ? -1 : REAL(writev)(file, parts, count);
}

int fsync(int file) { return fails_on("sync", file) ? -1 : REAL(fsync)(file); }

int rename(const char *from, const char *to) {
    return fails("rename", to) ? -1 : REAL(rename)(from, to);
}

int stat64(const char *path, struct stat64 *into) {
    return fails("stat", path) ? -1 : REAL(stat64)(path, into);
}

DIR *opendir(const char *path) { return fails("list", path) ? NULL : REAL(opendir)(path); }
