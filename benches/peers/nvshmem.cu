// Times NVSHMEM's own calls as `anyshmem bench` times ours, and prints the same rows.
// benches/compare.py builds and runs it.
//
//   anyshmem run -n 2 -- nvshmem ID_FILE graph|calls OP,... BYTES...
//
// ID_FILE does not exist yet; the PEs share their unique id through it. There is no device code, so
// only the host library is linked.

#include <cuda_runtime.h>
#include <nvshmem_host.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <sstream>
#include <string>
#include <vector>

namespace {

void require(bool holds, const std::string &complaint) {
    if (holds) return;
    std::fprintf(stderr, "nvshmem: %s\n", complaint.c_str());
    std::_Exit(1);  // NVSHMEM's exit handler could wait for the other PEs.
}

#define CHECK(call)                                                        \
    do {                                                                   \
        const int status = (call);                                         \
        require(status == 0, #call " gave " + std::to_string(status));     \
    } while (false)

int launcher_variable(const char *name) {
    const char *value = std::getenv(name);
    require(value != nullptr, std::string(name) + " is not set; start this with `anyshmem run`");
    return std::atoi(value);
}

size_t element_count(const char *bytes) {
    char *rest = nullptr;
    const long long size = std::strtoll(bytes, &rest, 10);
    require(*rest == '\0' && size > 0 && size <= 1 << 30 && size % sizeof(float) == 0,
            std::string(bytes) + " is not a multiple of 4 bytes, up to 1 GiB");
    return size / sizeof(float);
}

nvshmemx_uniqueid_t share_id(const std::string &path, int rank) {
    nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
    char *bytes = reinterpret_cast<char *>(&id);
    if (rank == 0) {
        CHECK(nvshmemx_get_uniqueid(&id));
        // A link appears whole, and does not replace an older job's file.
        const std::string draft = path + ".draft";
        std::ofstream(draft, std::ios::binary).write(bytes, sizeof id);
        const bool linked = link(draft.c_str(), path.c_str()) == 0;
        unlink(draft.c_str());
        require(linked, "cannot create " + path + "; name a new file in an existing folder");
        return id;
    }
    for (int tries = 0; !std::ifstream(path, std::ios::binary).read(bytes, sizeof id); ++tries) {
        require(tries < 6000, "PE 0 did not write " + path + " within a minute");
        usleep(10000);
    }
    return id;
}

// Small whole numbers, whose sum is exact in any order.
float input(int rank, size_t index) { return float((index * 31 + rank * 17) % 13 + 1); }

// The median of batches of calls, each timed by events behind an untimed one, on the slowest PE.
double nanoseconds_per_call(const std::function<void()> &call, bool graph, cudaStream_t stream) {
    cudaEvent_t start, end;
    CHECK(cudaEventCreate(&start));
    CHECK(cudaEventCreate(&end));
    static float *times = static_cast<float *>(nvshmem_malloc(2 * sizeof(float)));
    const auto batches = [&](int calls, int count) {
        const auto queue = [&] { for (int i = 0; i < calls; ++i) call(); };
        cudaGraph_t captured;
        cudaGraphExec_t replay;
        if (graph) {
            CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
            queue();
            CHECK(cudaStreamEndCapture(stream, &captured));
            CHECK(cudaGraphInstantiateWithFlags(&replay, captured, 0));
        }
        std::vector<float> milliseconds(count);
        for (float &time : milliseconds) {
            for (cudaEvent_t event : {start, end}) {
                if (graph) CHECK(cudaGraphLaunch(replay, stream));
                else queue();
                CHECK(cudaEventRecord(event, stream));
            }
            CHECK(cudaStreamSynchronize(stream));
            CHECK(cudaEventElapsedTime(&time, start, end));
            CHECK(cudaMemcpyAsync(times, &time, sizeof time, cudaMemcpyHostToDevice, stream));
            nvshmemx_barrier_all_on_stream(stream);
            CHECK(nvshmemx_float_max_reduce_on_stream(NVSHMEM_TEAM_WORLD, times + 1, times, 1, stream));
            CHECK(cudaMemcpyAsync(&time, times + 1, sizeof time, cudaMemcpyDeviceToHost, stream));
            CHECK(cudaStreamSynchronize(stream));
        }
        if (graph) {
            CHECK(cudaGraphExecDestroy(replay));
            CHECK(cudaGraphDestroy(captured));
        }
        std::sort(milliseconds.begin(), milliseconds.end());
        return milliseconds[count / 2] * 1e6 / calls;
    };
    const double estimate = batches(1, 1);
    // Calls of many milliseconds vary too little to be worth seven batches.
    if (estimate > 5e7) return estimate;
    return batches(std::clamp<int>(8e6 / estimate, 1, 512), estimate > 5e6 ? 1 : 7);
}

void measure(const std::string &op, size_t count, bool graph, cudaStream_t stream) {
    const int rank = nvshmem_my_pe(), n_pes = nvshmem_n_pes();
    const size_t part = count / n_pes;
    if (op == "all_to_all" || op == "reduce_scatter") count = part * n_pes;
    if (count == 0) return;
    const size_t bytes = count * sizeof(float);
    // It overruns its scratch with more, and then gives wrong results or hangs.
    if (op == "reduce_scatter" && bytes > 256 << 10) {
        if (rank == 0) std::fprintf(stderr, "warning: NVSHMEM cannot reduce_scatter %zu bytes\n", bytes);
        return;
    }
    size_t results = op == "all_gather" ? count * n_pes : op == "reduce_scatter" ? part : count;
    auto *src = static_cast<float *>(nvshmem_malloc(bytes));
    auto *dst = static_cast<float *>(nvshmem_calloc(results, sizeof(float)));
    require(src != nullptr && dst != nullptr, "the symmetric heap is full");
    std::vector<float> host(std::max(count, results));
    for (size_t i = 0; i < count; ++i) host[i] = input(rank, i);
    CHECK(cudaMemcpyAsync(src, host.data(), bytes, cudaMemcpyHostToDevice, stream));
    nvshmemx_barrier_all_on_stream(stream);
    // nvshmem_malloc has a barrier on another stream, and two at once on one team can hang it.
    CHECK(cudaStreamSynchronize(stream));

    const nvshmem_team_t world = NVSHMEM_TEAM_WORLD;
    const auto sum = [&](size_t i) {
        float total = 0;
        for (int pe = 0; pe < n_pes; ++pe) total += input(pe, i);
        return total;
    };
    std::function<void()> call;
    std::function<float(size_t)> expected;
    if (op == "all_reduce_f32") {
        call = [&] { CHECK(nvshmemx_float_sum_reduce_on_stream(world, dst, src, count, stream)); };
        expected = sum;
    } else if (op == "reduce_scatter") {
        call = [&] { CHECK(nvshmemx_float_sum_reducescatter_on_stream(world, dst, src, part, stream)); };
        expected = [&](size_t i) { return sum(rank * part + i); };
    } else if (op == "all_to_all") {
        call = [&] { CHECK(nvshmemx_float_alltoall_on_stream(world, dst, src, part, stream)); };
        expected = [&](size_t i) { return input(i / part, rank * part + i % part); };
    } else if (op == "all_gather") {
        call = [&] { CHECK(nvshmemx_float_fcollect_on_stream(world, dst, src, count, stream)); };
        expected = [&](size_t i) { return input(i / count, i % count); };
    } else if (op == "broadcast") {
        call = [&] { CHECK(nvshmemx_float_broadcast_on_stream(world, dst, src, count, 0, stream)); };
        expected = [&](size_t i) { return input(0, i); };
    } else if (op == "put_bw") {
        call = [&] { if (rank == 0) nvshmemx_putmem_on_stream(dst, src, bytes, 1, stream); };
        expected = [&](size_t i) { return rank == 1 ? input(0, i) : 0; };
    } else {
        require(op == "barrier_all", op + " is not an operation");
        call = [&] { nvshmemx_barrier_all_on_stream(stream); };
        results = 0;
    }
    const double time = nanoseconds_per_call(call, graph, stream);

    CHECK(cudaMemcpyAsync(host.data(), dst, results * sizeof(float), cudaMemcpyDeviceToHost, stream));
    CHECK(cudaStreamSynchronize(stream));
    for (size_t i = 0; i < results; ++i) {
        if (host[i] == expected(i)) continue;
        std::fprintf(stderr, "warning: NVSHMEM's %s of %zu bytes gave %g, not %g, at element %zu of PE %d\n",
                     op.c_str(), bytes, host[i], expected(i), i, rank);
        break;
    }
    if (rank == 0) std::printf("%s,%zu,%.1f\n", op.c_str(), results ? bytes : 0, time);
    std::fflush(stdout);
    nvshmem_free(dst);
    nvshmem_free(src);
}

}  // namespace

int main(int argc, char **argv) {
    require(argc >= 5, "usage: nvshmem ID_FILE graph|calls OP,... BYTES...");
    std::vector<size_t> counts(argc - 4);
    std::transform(argv + 4, argv + argc, counts.begin(), element_count);
    const int rank = launcher_variable("ANYSHMEM_RANK");
    const int n_pes = launcher_variable("ANYSHMEM_N_PES");

    int gpus = 0;
    CHECK(cudaGetDeviceCount(&gpus));
    CHECK(cudaSetDevice(rank % gpus));
    cudaStream_t stream;
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));

    const nvshmemx_uniqueid_t id = share_id(argv[1], rank);
    nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
    CHECK(nvshmemx_set_attr_uniqueid_args(rank, n_pes, &id, &attributes));
    CHECK(nvshmemx_hostlib_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes));
    if (rank == 0) unlink(argv[1]);
    require(nvshmemx_init_status() >= NVSHMEM_STATUS_IS_INITIALIZED, "NVSHMEM did not start");
    require(nvshmemx_init_status() != NVSHMEM_STATUS_LIMITED_MPG, "PEs share a GPU without MPS");
    require(nvshmem_my_pe() == rank && nvshmem_n_pes() == n_pes, "NVSHMEM has other ranks");

    std::istringstream ops(argv[3]);
    for (std::string op; std::getline(ops, op, ',');) {
        for (const size_t count : counts) {
            measure(op, count, argv[2] == std::string("graph"), stream);
            if (op == "barrier_all") break;
        }
    }
    nvshmemx_hostlib_finalize();
}
