/* Preloaded into a worker and the programs that it starts. It appends what they open to the worker's log.
 *
 * An event is a letter, '+' for the worker's own process or '-' for another, a size, a time, an absolute path and a NUL.
 * events.py lists the letters. Every hook gives the real call's result and errno, and keeps no descriptor. Hooks may run
 * between vfork and exec, so they allocate only on the stack.
 */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#define __NO_INLINE__ 1 /* Older headers would define stat() themselves. */
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
#include <utime.h>

#define LOG_VARIABLE "NODEWISE_WATCH="
#define PRELOAD_VARIABLE "LD_PRELOAD="
#define LOG_LABEL "nodewise-reads"
#define LOG_NAME "/memfd:" LOG_LABEL
#define LOG_CLOEXEC 1 /* MFD_CLOEXEC, which older headers lack */
#define LONGEST_EVENT (2 * PATH_MAX + 64)
#define LONGEST_ARGUMENTS 16384
#define LIST(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Declares `real`, the function that this hook stands in for. */
#define NEXT(name)                 \
    static __typeof__(name) *real; \
    if (!real) real = dlsym(RTLD_NEXT, #name)

static char log_path[64]; /* It is empty while nothing is watched. */
static pid_t worker;
static const char *own_path;
static const char *search_path = ""; /* PATH, as this process got it */
int nodewise_notes_checks = 1;       /* The worker turns this off while it looks for files itself. */
static char purpose = 'y';           /* It is the event for a file that this program looks up, and finds. */
static int is_shell;

/* Unlike stat(), this passes none of our hooks. */
static int look_up(int folder, const char *path, void *about, int flags) {
    return syscall(SYS_newfstatat, folder, path, about, flags);
}

static int begins(const char *text, const char *start) { return !strncmp(text, start, strlen(start)); }

static int is_among(const char *text, const char *const *words) {
    for (; *words; words++)
        if (!strcmp(text, *words)) return 1;
    return 0;
}

static int has_any(const char *text, const char *const *parts) {
    for (; *parts; parts++)
        if (strstr(text, *parts)) return 1;
    return 0;
}

static void append(const char *events, size_t size) {
    /* A daemon may outlive its worker, whose process id then belongs to a stranger. */
    char name[sizeof LOG_NAME] = "";
    if (readlink(log_path, name, sizeof name - 1) < 0 || strcmp(name, LOG_NAME)) return;
    int log = syscall(SYS_openat, AT_FDCWD, log_path, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (log < 0) return;
    syscall(SYS_write, log, events, size);
    syscall(SYS_close, log);
}

/* Returns the size of the event. `folder` is what a relative path starts from, or -1 to leave the path as it is. */
static size_t spell(char *event, char kind, int folder, const char *path, const struct stat *about) {
    long long size = about ? about->st_size : -1;
    long long time = about ? about->st_mtim.tv_sec * 1000000000LL + about->st_mtim.tv_nsec : 0;
    size_t at = sprintf(event, "%c%c%lld %lld ", kind, getpid() == worker ? '+' : '-', size, time);
    if (path[0] != '/' && folder != -1) {
        char link[32];
        sprintf(link, "/proc/self/fd/%d", folder);
        ssize_t length = readlink(folder == AT_FDCWD ? "/proc/self/cwd" : link, event + at, PATH_MAX);
        if (length <= 0) return 0;
        at += length;
        event[at++] = '/';
    }
    size_t length = strnlen(path, PATH_MAX);
    memcpy(event + at, path, length);
    event[at + length] = 0;
    return at + length + 1;
}

static void note(char kind, int folder, const char *path, const struct stat *about) {
    char event[LONGEST_EVENT];
    append(event, spell(event, kind, folder, path, about));
}

/* This only spares the log the bulk of what cannot count. places.py has the whole rule. */
static int is_noise(const char *path) {
    if (strstr(path, "-packages/")) return getpid() == worker;
    if (begins(path, "/dev/")) return !begins(path, "/dev/shm/");
    return begins(path, "/proc/") || begins(path, "/sys/") || begins(path, "/lib") || begins(path, "/usr/lib") ||
           strstr(path, "/lib/python3.");
}

/* `caller` is the address that called the hook. The interpreter then holds no lock, so taking the GIL is safe. */
static int is_interpreter(void *caller) {
    static Dl_info python;
    Dl_info calling;
    if (!python.dli_fbase) {
        void *symbol = dlsym(RTLD_DEFAULT, "Py_IsInitialized");
        if (!symbol) dlerror();
        if (!symbol || !dladdr(symbol, &python)) return 0;
    }
    return dladdr(caller, &calling) && python.dli_fbase == calling.dli_fbase;
}

/* Whether Python is loading code, or searching its path for some. */
static int is_importing(void *caller) {
    static const char *const importers[] = {
        "_frozen_importlib_external", "importlib._bootstrap_external", "importlib.metadata", "importlib_metadata",
        "nodewise_snapshot", "pkg_resources", "pkgutil", "runpy", "site", "tokenize", "zipimport",
        "nodewise._tasks.fingerprint.source", NULL};
    if (!is_interpreter(caller)) return 0;
    int (*is_initialized)(void) = dlsym(RTLD_DEFAULT, "Py_IsInitialized");
    if (!is_initialized()) return 1;
    int (*ensure)(void) = dlsym(RTLD_DEFAULT, "PyGILState_Ensure");
    void (*release)(int) = dlsym(RTLD_DEFAULT, "PyGILState_Release");
    void *(*get_globals)(void) = dlsym(RTLD_DEFAULT, "PyEval_GetGlobals");
    void *(*get_item)(void *, const char *) = dlsym(RTLD_DEFAULT, "PyDict_GetItemString");
    int (*compare)(void *, const char *) = dlsym(RTLD_DEFAULT, "PyUnicode_CompareWithASCIIString");
    if (!ensure || !release || !get_globals || !get_item || !compare) return 0;
    int state = ensure();
    void *globals = get_globals();
    void *name = globals ? get_item(globals, "__name__") : NULL;
    int found = !globals; /* With no code running, it is about to run its script. */
    for (const char *const *importer = importers; name && *importer; importer++) found |= !compare(name, *importer);
    release(state);
    return found;
}

static int is_python_file(const char *path) {
    const char *ending = strrchr(path, '.');
    return ending && (!strcmp(ending, ".py") || !strcmp(ending, ".pyc"));
}

static int opened(int file, int folder, const char *path, int flags, void *caller) {
    int error = errno;
    if (!log_path[0] || (file < 0 && error != ENOENT) || flags & (O_PATH | O_DIRECTORY) || is_noise(path)) return file;
    int writes = (flags & O_ACCMODE) != O_RDONLY;
    struct stat about;
    if (file < 0) {
        if (!writes && !(is_python_file(path) && is_importing(caller))) note('r', folder, path, NULL);
    } else if (!fstat(file, &about) && S_ISREG(about.st_mode)) {
        char kind = 'r';
        if (writes && flags & O_APPEND) kind = 'a';
        else if (writes) kind = flags & O_CREAT && !about.st_size ? 'w' : 'u';
        else if (flags & O_CREAT && !about.st_size) kind = 'a'; /* It is a lock, as flock(1) opens one. */
        else if (is_python_file(path) && is_importing(caller)) kind = 'm';
        note(kind, folder, path, &about);
    }
    errno = error;
    return file;
}

#define CALLER __builtin_return_address(0)
#define TAKE_MODE                                                                           \
    va_list more;                                                                           \
    va_start(more, flags);                                                                  \
    int mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(more, int) : 0; \
    va_end(more)

#define HOOK_OPEN(suffix)                                                            \
    int open##suffix(const char *path, int flags, ...) {                             \
        NEXT(open##suffix);                                                          \
        TAKE_MODE;                                                                   \
        return opened(real(path, flags, mode), AT_FDCWD, path, flags, CALLER);       \
    }                                                                                \
    int openat##suffix(int folder, const char *path, int flags, ...) {               \
        NEXT(openat##suffix);                                                        \
        TAKE_MODE;                                                                   \
        return opened(real(folder, path, flags, mode), folder, path, flags, CALLER); \
    }                                                                                \
    int __open##suffix##_2(const char *path, int flags) {                            \
        NEXT(__open##suffix##_2);                                                    \
        return opened(real(path, flags), AT_FDCWD, path, flags, CALLER);             \
    }                                                                                \
    int __openat##suffix##_2(int folder, const char *path, int flags) {              \
        NEXT(__openat##suffix##_2);                                                  \
        return opened(real(folder, path, flags), folder, path, flags, CALLER);       \
    }                                                                                \
    int creat##suffix(const char *path, mode_t mode) {                               \
        NEXT(creat##suffix);                                                         \
        return opened(real(path, mode), AT_FDCWD, path, O_WRONLY | O_CREAT, CALLER); \
    }                                                                                \
    FILE *fopen##suffix(const char *path, const char *mode) {                        \
        NEXT(fopen##suffix);                                                         \
        return streamed(real(path, mode), path, mode, CALLER);                       \
    }                                                                                \
    FILE *freopen##suffix(const char *path, const char *mode, FILE *stream) {        \
        NEXT(freopen##suffix);                                                       \
        return streamed(real(path, mode, stream), path, mode, CALLER);               \
    }

static FILE *streamed(FILE *stream, const char *path, const char *mode, void *caller) {
    int flags = strchr(mode, '+') ? O_RDWR : O_RDONLY;
    if (mode[0] == 'w') flags = O_WRONLY | O_CREAT;
    if (mode[0] == 'a') flags = O_WRONLY | O_APPEND;
    if (path) opened(stream ? fileno(stream) : -1, AT_FDCWD, path, flags, caller);
    return stream;
}

HOOK_OPEN()
HOOK_OPEN(64)

static DIR *listed(DIR *listing, int folder, const char *path, void *caller) {
    int error = errno;
    struct stat about;
    if (log_path[0] && (listing || error == ENOENT) && !is_noise(path) && !is_importing(caller))
        note('d', folder, path, listing && !fstat(dirfd(listing), &about) ? &about : NULL);
    errno = error;
    return listing;
}

DIR *opendir(const char *path) {
    NEXT(opendir);
    return listed(real(path), AT_FDCWD, path, CALLER);
}

DIR *fdopendir(int folder) {
    NEXT(fdopendir);
    return listed(real(folder), folder, ".", CALLER);
}

static int is_on_search_path(const char *path) {
    const char *name = strrchr(path, '/');
    for (const char *entry = search_path; path[0] == '/' && *entry; entry += *entry == ':') {
        size_t length = strcspn(entry, ":");
        if (length == name - path && !strncmp(entry, path, length)) return 1;
        entry += length;
    }
    return 0;
}

/* Declares one of Python's functions. Each of these has been there since 3.9. */
#define PYTHON(type, name, ...)                   \
    static type (*name)(__VA_ARGS__);             \
    if (!name) name = dlsym(RTLD_DEFAULT, #name); \
    if (!name) return 'y'

/* What running Python code wants to know of a file. `_purpose` in events.py has the same rule, and explains it. */
static char purpose_in_python(void) {
    PYTHON(void *, PyFrame_GetBack, void *);
    PYTHON(void *, PyFrame_GetCode, void *);
    PYTHON(void *, PyEval_GetFrame, void);
    PYTHON(void *, PyObject_GetAttrString, void *, const char *);
    PYTHON(const char *, PyUnicode_AsUTF8, void *);
    PYTHON(void *, PyTuple_GetItem, void *, ssize_t);
    PYTHON(ssize_t, PyTuple_Size, void *);
    PYTHON(void, PyErr_Clear, void);
    PYTHON(void, Py_IncRef, void *);
    PYTHON(void, Py_DecRef, void *);
    PYTHON(int, PyGILState_Ensure, void);
    PYTHON(void, PyGILState_Release, int);
    int state = PyGILState_Ensure();
    int is_users = 0, stats = 0, accesses = 0, takes_time = 0, takes_a_field = 0;
    char called[16] = "stat";
    void *frame = PyEval_GetFrame();
    Py_IncRef(frame);
    while (frame) {
        void *code = PyFrame_GetCode(frame);
        void *file = PyObject_GetAttrString(code, "co_filename");
        void *function = PyObject_GetAttrString(code, "co_name");
        void *names = PyObject_GetAttrString(code, "co_names");
        const char *place = PyUnicode_AsUTF8(file);
        if (!place) { /* A path may be no UTF-8. */
            PyErr_Clear();
            place = "";
        }
        is_users = !has_any(place, LIST("-packages/", "/lib/python3.", "<frozen ", "/nodewise/_"));
        int is_go_between = !is_users && has_any(place, LIST("genericpath", "/pathlib"));
        if (is_go_between) snprintf(called, sizeof called, "%s", PyUnicode_AsUTF8(function));
        for (ssize_t at = 0; is_users && at < PyTuple_Size(names); at++) {
            const char *name = PyUnicode_AsUTF8(PyTuple_GetItem(names, at));
            stats |= is_among(name, LIST("stat", "lstat"));
            accesses |= !strcmp(name, "access");
            takes_time |= begins(name, "st_mtime") || begins(name, "st_ctime");
            takes_a_field |= begins(name, "st_");
        }
        void *back = is_go_between ? PyFrame_GetBack(frame) : NULL;
        void *spent[] = {names, function, file, code, frame};
        for (size_t at = 0; at < sizeof spent / sizeof *spent; at++) Py_DecRef(spent[at]);
        frame = back;
    }
    PyGILState_Release(state);
    if (!strcmp(called, "getsize")) return 'z';
    if (!is_users) return 'y';
    if (is_among(called, LIST("getmtime", "getctime"))) return 'j';
    if (is_among(called, LIST("exists", "isfile", "is_file"))) return 'q';
    if (stats && is_among(called, LIST("stat", "lstat"))) return takes_a_field && !takes_time ? 'z' : 'j';
    return accesses ? 'q' : 'y';
}

/* A shell asks whether a file exists, unless its code has one of the tests of size or time. */
static char purpose_of_shell(int count, char **words) {
    char script[LONGEST_ARGUMENTS] = "";
    const char *code = count > 2 && !strcmp(words[1], "-c") ? words[2] : script;
    struct stat about;
    if (code == script && count > 1 && !look_up(AT_FDCWD, words[1], &about, 0) && S_ISREG(about.st_mode)) {
        int file = syscall(SYS_openat, AT_FDCWD, words[1], O_RDONLY | O_CLOEXEC);
        syscall(SYS_read, file, script, sizeof script - 1);
        syscall(SYS_close, file);
    }
    if (has_any(code, LIST(" -nt ", " -ot "))) return 'j';
    return has_any(code, LIST("[ -s ", "! -s ", "&& -s ", "|| -s ", "test -s ")) ? 'z' : 'q';
}

/* A program that looks a file up and does not open it wants its size, unless we know better. */
static char purpose_of(const char *program, int count, char **words) {
    int wants_size = 0, wants_time = 0, has_format = 0;
    int is_ls = !strcmp(program, "ls"), is_stat = !strcmp(program, "stat");
    if (is_shell) return purpose_of_shell(count, words);
    if (begins(program, "python") || is_among(program, LIST("readlink", "realpath", "which", "rm", "mv", "ln", "chmod", "git")))
        return 'y';
    if (!strcmp(program, "date")) return 'j';
    if (!is_ls && !is_stat && !is_among(program, LIST("find", "test", "["))) return 'z';
    for (int at = 1; at < count; at++) {
        const char *word = words[at];
        int are_flags = is_ls && word[0] == '-' && word[1] != '-';
        has_format |= !!strchr(word, '%');
        wants_size |= is_among(word, LIST("-s", "-size", "-empty")) || has_any(word, LIST("%s", "%k")) ||
                      (are_flags && strpbrk(word, "sS"));
        wants_time |= is_among(word, LIST("-nt", "-ot", "-ls", "-mtime", "-mmin")) || begins(word, "-newer") ||
                      has_any(word, LIST("%y", "%Y", "%z", "%Z", "%t", "%T")) || (are_flags && strpbrk(word, "lgnot"));
    }
    if (wants_time || (is_stat && !has_format)) return 'j';
    return wants_size || is_stat ? 'z' : 'y';
}

static void note_found(int folder, const char *path, void *caller) {
    char kind = purpose == 'y' && is_interpreter(caller) ? purpose_in_python() : purpose;
    struct stat about;
    if (kind == 'y' || kind == 'q') return note(kind, folder, path, NULL);
    if (look_up(folder, path, &about, 0) || !S_ISREG(about.st_mode)) return;
    if (is_shell) note('q', folder, path, NULL);
    note(kind, folder, path, &about);
}

/* For calls that tell whether a file exists. A folder that does is known by what is read in it. */
static int checked(int status, int folder, const char *volatile path, const void *about, void *caller) {
    int error = errno;
    if (!log_path[0] || !nodewise_notes_checks || (status && error != ENOENT) || !path || !path[0]) return status;
    int is_code = (purpose == 'y' || is_shell) && is_python_file(path);
    int is_dull = !status && (is_code || (about && !S_ISREG(((const struct stat *)about)->st_mode)));
    if (!is_dull && !is_noise(path) && !is_on_search_path(path) && !is_importing(caller)) {
        if (status) note('n', folder, path, NULL);
        else note_found(folder, path, caller);
    }
    errno = error;
    return status;
}

/* Which of these glibc gives out by name depends on its age, so each has a system call to fall back on. */
#define HOOK_CHECK(name, parameters, arguments, otherwise, folder, about)                 \
    int name parameters {                                                                 \
        static int (*real) parameters, is_missing;                                        \
        if (!real && !is_missing && !(real = dlsym(RTLD_NEXT, #name))) {                  \
            is_missing = 1;                                                               \
            dlerror();                                                                    \
        }                                                                                 \
        return checked(real ? real arguments : (otherwise), folder, path, about, CALLER); \
    }

#define HOOK_STATS(suffix)                                                                                     \
    HOOK_CHECK(stat##suffix, (const char *path, struct stat##suffix *about), (path, about),                    \
               look_up(AT_FDCWD, path, about, 0), AT_FDCWD, about)                                             \
    HOOK_CHECK(lstat##suffix, (const char *path, struct stat##suffix *about), (path, about),                   \
               look_up(AT_FDCWD, path, about, AT_SYMLINK_NOFOLLOW), AT_FDCWD, about)                           \
    HOOK_CHECK(fstatat##suffix, (int at, const char *path, struct stat##suffix *about, int flags),             \
               (at, path, about, flags), look_up(at, path, about, flags), at, about)                           \
    HOOK_CHECK(__xstat##suffix, (int v, const char *path, struct stat##suffix *about), (v, path, about),       \
               look_up(AT_FDCWD, path, about, 0), AT_FDCWD, about)                                             \
    HOOK_CHECK(__lxstat##suffix, (int v, const char *path, struct stat##suffix *about), (v, path, about),      \
               look_up(AT_FDCWD, path, about, AT_SYMLINK_NOFOLLOW), AT_FDCWD, about)                           \
    HOOK_CHECK(__fxstatat##suffix, (int v, int at, const char *path, struct stat##suffix *about, int flags),   \
               (v, at, path, about, flags), look_up(at, path, about, flags), at, about)

#define HOOK_ACCESS(name, parameters, arguments, folder)                \
    int name parameters {                                               \
        NEXT(name);                                                     \
        return checked(real arguments, folder, path, NULL, CALLER);     \
    }

HOOK_STATS()
HOOK_STATS(64)
HOOK_ACCESS(access, (const char *path, int mode), (path, mode), AT_FDCWD)
HOOK_ACCESS(eaccess, (const char *path, int mode), (path, mode), AT_FDCWD)
HOOK_ACCESS(euidaccess, (const char *path, int mode), (path, mode), AT_FDCWD)
HOOK_ACCESS(faccessat, (int at, const char *path, int mode, int flags), (at, path, mode, flags), at)
#if __GLIBC_PREREQ(2, 28)
HOOK_ACCESS(statx, (int at, const char *path, int flags, unsigned mask, struct statx *about), (at, path, flags, mask, about), at)
#endif

/* For calls that make or alter a file without opening it. `from` is its earlier name, if it was renamed. */
static int made(int status, char kind, int from_folder, const char *from, int folder, const char *path) {
    if (status || !log_path[0] || !path) return status;
    int error = errno;
    char events[2 * LONGEST_EVENT];
    size_t size = from ? spell(events, 'f', from_folder, from, NULL) : 0;
    append(events, size + spell(events + size, kind, folder, path, NULL));
    errno = error;
    return status;
}

#define HOOK_MAKING(name, kind, parameters, arguments, ...) \
    int name parameters {                                   \
        NEXT(name);                                         \
        return made(real arguments, kind, __VA_ARGS__);     \
    }

HOOK_MAKING(rename, 't', (const char *from, const char *to), (from, to), AT_FDCWD, from, AT_FDCWD, to)
HOOK_MAKING(renameat, 't', (int a, const char *from, int b, const char *to), (a, from, b, to), a, from, b, to)
HOOK_MAKING(renameat2, 't', (int a, const char *from, int b, const char *to, unsigned f), (a, from, b, to, f), a, from, b, to)
HOOK_MAKING(link, 'w', (const char *from, const char *to), (from, to), 0, NULL, AT_FDCWD, to)
HOOK_MAKING(linkat, 'w', (int a, const char *from, int b, const char *to, int f), (a, from, b, to, f), 0, NULL, b, to)
HOOK_MAKING(symlink, 'w', (const char *from, const char *to), (from, to), 0, NULL, AT_FDCWD, to)
HOOK_MAKING(symlinkat, 'w', (const char *from, int b, const char *to), (from, b, to), 0, NULL, b, to)
HOOK_MAKING(utime, 'h', (const char *path, const struct utimbuf *times), (path, times), 0, NULL, AT_FDCWD, path)
HOOK_MAKING(utimensat, 'h', (int b, const char *path, const struct timespec t[2], int f), (b, path, t, f), 0, NULL, b, path)

static char *(*real_getenv)(const char *);

/* Each name is noted once, apart from those that share a slot. Allocators call this before our constructor has run. */
char *getenv(const char *name) {
    static unsigned noted[1024];
    unsigned hash = 1;
    size_t length = 0;
    for (; name[length]; length++) hash = hash * 31 + name[length];
    if (log_path[0] && noted[hash % 1024] != hash && !begins(name, "PYTHON")) {
        int error = errno;
        noted[hash % 1024] = hash;
        note('g', -1, name, NULL);
        errno = error;
    }
    if (real_getenv) return real_getenv(name);
    for (char **variable = environ; variable && *variable; variable++)
        if (!strncmp(*variable, name, length) && (*variable)[length] == '=') return *variable + length + 1;
    return NULL;
}

/* Returns whether it may exist. */
static int note_program(const char *path) {
    struct stat about;
    if (!strchr(path, '/')) note('p', -1, path, NULL);
    else if (!look_up(AT_FDCWD, path, &about, 0)) note('x', AT_FDCWD, path, &about);
    else return 0;
    return 1;
}

static int names_a_shell(const char *path) { return is_among(basename(path), LIST("bash", "sh", "dash", "zsh", "ksh")); }

/* If the program turns out to be one that we cannot watch, the files among these stand in for what it has used. */
static void note_arguments(const char *path, char *const *words) {
    if (!words || !words[0] || !words[1] || names_a_shell(path)) return;
    char event[LONGEST_EVENT + LONGEST_ARGUMENTS];
    struct stat now = {0};
    clock_gettime(CLOCK_REALTIME_COARSE, &now.st_mtim);
    size_t size = spell(event, 'v', AT_FDCWD, "", &now);
    for (size_t at = 0; size && words[at]; at++) {
        const char *word = at ? words[at] : basename(path);
        size_t length = strlen(word) + 1;
        if (size + length > sizeof event) break;
        event[size - 1] = '\x1f';
        memcpy(event + size, word, length);
        size += length;
    }
    append(event, size);
}

/* These carry the environment to a place where this library may be missing, or may not load. */
static int goes_elsewhere(const char *path) {
    static const char *const programs[] = {
        "apptainer", "singularity", "enroot", "ch-run", "shifter", "docker", "podman", "bwrap", "chroot",
        "srun", "sbatch", "salloc", "qsub", "bsub", "mpirun", "mpiexec", "ssh", NULL};
    return is_among(basename(path), programs);
}

static size_t count_of(char *const *variables) {
    size_t count = 0;
    while (variables && variables[count]) count++;
    return count;
}

typedef struct {
    char preload[2 * PATH_MAX];
    char log[sizeof LOG_VARIABLE + sizeof log_path];
} Additions;

/* The environment for a program, so that it is watched even if its parent gave it a clean one. */
static char *const *passed_on(const char *path, char *const *words, char *const *variables, char **copy, Additions *added) {
    if (!log_path[0]) return variables;
    int error = errno;
    const char *theirs = "";
    size_t count = 0;
    for (char *const *variable = variables; variable && *variable; variable++) {
        if (begins(*variable, PRELOAD_VARIABLE)) theirs = *variable + strlen(PRELOAD_VARIABLE);
        else if (!begins(*variable, LOG_VARIABLE)) copy[count++] = *variable;
    }
    if (strlen(theirs) >= PATH_MAX - sizeof PRELOAD_VARIABLE) return variables;
    const char *ours = strstr(theirs, own_path);
    int before = ours ? ours - theirs - (ours > theirs) : (int)strlen(theirs);
    int size = sprintf(added->preload, PRELOAD_VARIABLE "%.*s%s", before, theirs, ours ? ours + strlen(own_path) : "");
    int has_others = size > (int)strlen(PRELOAD_VARIABLE);
    if (note_program(path)) note_arguments(path, words);
    if (goes_elsewhere(path)) {
        note('e', -1, basename(path), NULL);
        if (has_others) copy[count++] = added->preload;
    } else {
        sprintf(added->preload + size, "%s%s", has_others ? ":" : "", own_path);
        sprintf(added->log, LOG_VARIABLE "%s", log_path);
        copy[count++] = added->preload;
        copy[count++] = added->log;
    }
    copy[count] = NULL;
    errno = error;
    return copy;
}

#define HOOK_EXEC(name, parameters, ...)                             \
    int name parameters {                                            \
        NEXT(name);                                                  \
        char *copy[count_of(variables) + 3];                         \
        Additions added;                                             \
        variables = passed_on(path, words, variables, copy, &added); \
        return real(__VA_ARGS__, variables);                         \
    }
#define EXEC_PARAMETERS (const char *path, char *const words[], char *const variables[])
#define SPAWN_PARAMETERS                                                                                    \
    (pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions, const posix_spawnattr_t *how, \
     char *const words[], char *const variables[])

HOOK_EXEC(execve, EXEC_PARAMETERS, path, words)
HOOK_EXEC(execvpe, EXEC_PARAMETERS, path, words)
HOOK_EXEC(posix_spawn, SPAWN_PARAMETERS, pid, path, actions, how, words)
HOOK_EXEC(posix_spawnp, SPAWN_PARAMETERS, pid, path, actions, how, words)

int execv(const char *path, char *const words[]) { return execve(path, words, environ); }
int execvp(const char *path, char *const words[]) { return execvpe(path, words, environ); }

/* AddressSanitizer otherwise refuses to start behind a preloaded library. */
const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }

static int note_library(struct dl_phdr_info *library, size_t size, void *unused) {
    const char *path = library->dlpi_name;
    struct stat about;
    if (strchr(path, '/') && !is_noise(path) && strcmp(path, own_path) && !look_up(AT_FDCWD, path, &about, 0))
        note('l', AT_FDCWD, path, &about);
    return 0;
}

/* The loader opens libraries behind our back. */
void nodewise_note_libraries(void) { dl_iterate_phdr(note_library, NULL); }

/* The worker calls this with the path of its log, or with an empty one to stop. */
void nodewise_watch(const char *path) {
    worker = getpid();
    snprintf(log_path, sizeof log_path, "%s", path);
}

/* conda's Python has no os.memfd_create, and an old libc has no function for it either. */
int nodewise_new_log(void) { return syscall(SYS_memfd_create, LOG_LABEL, LOG_CLOEXEC); }

/* A map inside a task calls this for what its own tasks have used. */
void nodewise_note(char kind, const char *path) {
    struct stat about;
    char event[LONGEST_EVENT];
    if (!log_path[0]) return;
    size_t size = spell(event, kind, -1, path, path[0] == '/' && !look_up(AT_FDCWD, path, &about, 0) ? &about : NULL);
    event[1] = '-';
    append(event, size);
}

/* An audit hook in Python would slow every call of id(). This one passes on only the event "open". */
static int hear(const char *event, void *arguments, void *listener) {
    if (!log_path[0] || strcmp(event, "open")) return 0;
    static void *(*call)(void *, void *);
    static void (*release)(void *);
    if (!call) {
        release = dlsym(RTLD_DEFAULT, "Py_DecRef");
        call = dlsym(RTLD_DEFAULT, "PyObject_CallObject");
    }
    void *result = call(listener, arguments);
    release(result);
    return result ? 0 : -1;
}

/* Call this with the GIL, and keep `listener` for good. */
void nodewise_hear_opens(void *listener) {
    int (*add_hook)(void *, void *) = dlsym(RTLD_DEFAULT, "PySys_AddAuditHook");
    if (add_hook) add_hook(hear, listener);
}

/* glibc gives a constructor the arguments of main. */
__attribute__((constructor)) static void start(int count, char **words, char **variables) {
    int error = errno;
    Dl_info self;
    dladdr(start, &self);
    own_path = self.dli_fname;
    real_getenv = dlsym(RTLD_NEXT, "getenv");
    static char copy[PATH_MAX]; /* A program that sets its title writes over its variables. */
    for (; variables && *variables; variables++) {
        if (begins(*variables, LOG_VARIABLE)) snprintf(log_path, sizeof log_path, "%s", *variables + strlen(LOG_VARIABLE));
        if (begins(*variables, "PATH=")) search_path = strncpy(copy, *variables + strlen("PATH="), sizeof copy - 1);
    }
    if (log_path[0]) {
        /* system() and popen() start their programs without the hooks above. */
        const char *program = (const char *)getauxval(AT_EXECFN);
        if (program && !begins(program, "/usr/bin/") && !begins(program, "/bin/")) note_program(program);
        if (count > 2 && !strcmp(words[1], "-c") && (strchr(words[2], '$') || strstr(words[2], "env")))
            note('c', -1, words[2], NULL);
        is_shell = count && names_a_shell(words[0]);
        if (count) purpose = purpose_of(basename(words[0]), count, words);
        nodewise_note_libraries();
    }
    errno = error;
}
