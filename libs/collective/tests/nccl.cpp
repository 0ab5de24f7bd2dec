// Stands in for libnccl.so and libcuda.so, with threads for processes and the host's memory for GPUs'.
// It is compiled against NVIDIA's own headers, and ends the process if a rule of NCCL's manual is broken.
//
// The index of a "GPU" chooses how its member misbehaves.

#include <cuda.h>
#include <nccl.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#define REQUIRE(rule) \
    if (!(rule)) fprintf(stderr, "line %d: not %s\n", __LINE__, #rule), abort()

enum Gpu { SOUND, REFUSES_TO_CONNECT, ADDS_WRONGLY, FAILS_AFTER_TRIAL };

struct Sum {
    std::vector<float> values;
    int arrived = 0;
};

struct Clique {
    int joined = 0;
    bool is_refused = false;
    std::map<int, Sum> sums;
};

struct CUstream_st {
    ncclComm* busy_with = nullptr;
};

struct ncclComm {
    Clique* clique;
    int size, gpu, sums = 0, polls_until_launch = 0;
    bool is_connected = false, is_aborted = false;
    ncclResult_t error = ncclSuccess;
    void* buffer = nullptr;
    ncclDataType_t type;
    CUstream stream = nullptr;
};

static std::mutex lock;
static std::vector<Clique*> cliques;
static int living;
static thread_local CUcontext current;

static int gpu_of(CUcontext context) { return (int)(size_t)context - 1; }

extern "C" {

int living_communicators() { return living; }

ncclResult_t ncclGetVersion(int* version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
const char* ncclGetErrorString(ncclResult_t) { return "an error"; }
const char* ncclGetLastError(ncclComm_t) { return "as the test wanted"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    std::lock_guard<std::mutex> held(lock);
    cliques.push_back(new Clique);
    memset(id->internal, (int)cliques.size(), sizeof id->internal);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t* given) {
    std::lock_guard<std::mutex> held(lock);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.magic = 0;
    REQUIRE(given->size <= sizeof config);
    memcpy(&config, given, given->size);
    REQUIRE(config.magic == NCCL_API_MAGIC && config.version >= NCCL_VERSION(2, 14, 0));
    REQUIRE(config.blocking == 0 && config.cgaClusterSize == NCCL_CONFIG_UNDEF_INT);
    REQUIRE(current && 0 <= rank && rank < size);
    REQUIRE(id.internal[0] > 0 && id.internal[NCCL_UNIQUE_ID_BYTES - 1] == id.internal[0]);
    *comm = new ncclComm{cliques.at(id.internal[0] - 1), size, gpu_of(current)};
    (*comm)->clique->is_refused |= gpu_of(current) == REFUSES_TO_CONNECT;
    (*comm)->clique->joined++, living++;
    return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
    std::lock_guard<std::mutex> held(lock);
    REQUIRE(!comm->is_aborted);
    if (comm->clique->is_refused) comm->error = ncclInvalidUsage;
    comm->is_connected = comm->clique->joined == comm->size;
    if (comm->polls_until_launch > 0 && --comm->polls_until_launch == 0) comm->stream->busy_with = comm;
    bool is_ready = comm->is_connected && comm->polls_until_launch == 0;
    *state = comm->error != ncclSuccess ? comm->error : is_ready ? ncclSuccess : ncclInProgress;
    return ncclSuccess;
}

// Until it is launched, its stream looks idle.
ncclResult_t ncclAllReduce(const void* source, void* target, size_t len, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t comm, cudaStream_t stream) {
    std::lock_guard<std::mutex> held(lock);
    REQUIRE(!comm->is_aborted && comm->is_connected && comm->error == ncclSuccess && !comm->buffer);
    REQUIRE(source == target && operation == ncclSum && (type == ncclFloat32 || type == ncclBfloat16));
    REQUIRE(stream && gpu_of(current) == comm->gpu);
    Sum& sum = comm->clique->sums[++comm->sums];
    REQUIRE(sum.arrived++ == 0 || sum.values.size() == len);
    sum.values.resize(len);
    for (size_t i = 0; i < len; i++)
        sum.values[i] += type == ncclFloat32 ? ((float*)target)[i] : (float)((__nv_bfloat16*)target)[i];
    if (comm->gpu == ADDS_WRONGLY) sum.values[len - 1]++;
    if (comm->gpu == FAILS_AFTER_TRIAL && comm->sums > 1) comm->error = ncclSystemError;
    comm->buffer = target, comm->type = type, comm->stream = stream, comm->polls_until_launch = 3;
    return ncclInProgress;
}

// The others are told nothing, as between the GPUs of one machine.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
    std::lock_guard<std::mutex> held(lock);
    REQUIRE(!comm->is_aborted);
    if (comm->stream) comm->stream->busy_with = nullptr;
    comm->is_aborted = true, living--;
    return ncclSuccess;
}

CUresult cuStreamQuery(CUstream stream) {
    std::lock_guard<std::mutex> held(lock);
    ncclComm* comm = stream->busy_with;
    if (!comm) return CUDA_SUCCESS;
    Sum& sum = comm->clique->sums[comm->sums];
    if (sum.arrived < comm->size) return CUDA_ERROR_NOT_READY;
    for (size_t i = 0; i < sum.values.size(); i++)
        if (comm->type == ncclFloat32) ((float*)comm->buffer)[i] = sum.values[i];
        else ((__nv_bfloat16*)comm->buffer)[i] = sum.values[i];
    comm->buffer = stream->busy_with = nullptr;
    return CUDA_SUCCESS;
}

// It could wait for ever.
CUresult cuStreamSynchronize(CUstream stream) {
    std::lock_guard<std::mutex> held(lock);
    REQUIRE(!stream->busy_with);
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned) { return *stream = new CUstream_st, CUDA_SUCCESS; }
CUresult cuStreamDestroy(CUstream stream) { return cuStreamSynchronize(stream); }
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) { return *value = 0, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* own, CUdevice gpu) { return *own = (CUcontext)(gpu + 1L), CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = current, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }
CUresult cuCtxSynchronize() { return CUDA_SUCCESS; }
CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) { return *address = (CUdeviceptr)malloc(bytes), CUDA_SUCCESS; }
CUresult cuMemFree(CUdeviceptr address) { return free((void*)address), CUDA_SUCCESS; }
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) { return memcpy(to, (void*)from, bytes), CUDA_SUCCESS; }
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream) {
    return memcpy((void*)to, from, bytes), CUDA_SUCCESS;
}
}
