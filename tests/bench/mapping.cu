/* A program that knows nothing of weightfs: it maps a file, and gives it to cudaMemcpy in pieces.
 * Prints the seconds, after it has checked every byte.
 *
 * usage: bench-mapping FILE PIECE_BYTES */
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <err.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

static void check(cudaError_t result)
{
    if (result != cudaSuccess)
        errx(1, "%s", cudaGetErrorString(result));
}

int main(int argc, char **argv)
{
    size_t piece = argc == 3 ? strtoull(argv[2], nullptr, 10) : 0;
    if (!piece)
        errx(2, "usage: bench-mapping FILE PIECE_BYTES");
    int fd = open(argv[1], O_RDONLY | O_CLOEXEC);
    size_t size = lseek(fd, 0, SEEK_END);
    char *bytes = static_cast<char *>(mmap(nullptr, size, PROT_READ, MAP_SHARED, fd, 0));
    if (bytes == MAP_FAILED)
        err(1, "%s", argv[1]);
    char *there;
    check(cudaMalloc(&there, size));

    auto start = std::chrono::steady_clock::now();
    for (size_t at = 0; at < size; at += piece)
        check(
            cudaMemcpy(there + at, bytes + at, std::min(piece, size - at), cudaMemcpyHostToDevice));
    check(cudaDeviceSynchronize());
    std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;

    const size_t step = 16 << 20;
    char *back;
    check(cudaMallocHost(&back, step));
    for (size_t at = 0; at < size; at += step) {
        check(cudaMemcpy(back, there + at, std::min(step, size - at), cudaMemcpyDeviceToHost));
        if (memcmp(back, bytes + at, std::min(step, size - at)) != 0)
            errx(1, "%s: the bytes differ after %zu", argv[1], at);
    }
    printf("%.6f\n", seconds.count());
}
