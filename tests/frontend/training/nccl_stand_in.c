/* Stands for libnccl on the receiving rank, with the signatures of nccl.h. The group's id is the path of a named pipe.
 * There the sender writes the arguments of each call, and then its data. A call that differs from the sender's fails. */

#include <stdint.h>
#include <stdio.h>

typedef struct { char internal[128]; } ncclUniqueId;

enum { JOIN, ALL_REDUCE, BROADCAST, INVALID_USAGE = 5, REMOTE_ERROR = 6 };
static const size_t TYPE_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

static int take(FILE *pipe, int64_t call, int64_t count, int64_t type, int64_t last, void *data) {
    int64_t sent[4];
    if (fread(sent, sizeof sent, 1, pipe) != 1) return REMOTE_ERROR;
    if (sent[0] != call || sent[1] != count || sent[2] != type || sent[3] != last) return INVALID_USAGE;
    if (data && fread(data, TYPE_BYTES[type], count, pipe) != (size_t)count) return REMOTE_ERROR;
    return 0;
}

int ncclCommInitRank(FILE **comm, int nranks, ncclUniqueId id, int rank) {
    *comm = fopen(id.internal, "rb");
    return *comm ? take(*comm, JOIN, nranks, 0, rank, NULL) : INVALID_USAGE;
}

int ncclAllReduce(const void *send, void *receive, size_t count, int type, int op, FILE *comm, void *stream) {
    return take(comm, ALL_REDUCE, count, type, op, receive);
}

int ncclBroadcast(const void *send, void *receive, size_t count, int type, int root, FILE *comm, void *stream) {
    return take(comm, BROADCAST, count, type, root, receive);
}

const char *ncclGetErrorString(int result) {
    return result == REMOTE_ERROR ? "remote process exited" : "invalid usage";
}
