// The C API under MPI, on the CPU: a sum in symmetric memory, a message round a ring, and a halo exchange.
//
//   mpirun -n 4 build/bin/example-c-mpi
#include <mpi.h>
#include <peerheap/peerheap.h>
#include <stdio.h>

static void check(peerheap_status status) {
  if (status == PEERHEAP_SUCCESS) return;
  (void)fprintf(stderr, "%s\n", peerheap_last_error()->message);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

static int all_gather(const void* mine, void* all, size_t bytes, void* mpi) {
  return MPI_Allgather(mine, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE, *(MPI_Comm*)mpi);
}

static float sum_of_ranks(peerheap_comm* comm, int rank) {
  peerheap_buffer* buffer = NULL;
  check(peerheap_buffer_create(comm, sizeof(float), &buffer));
  float* x = peerheap_buffer_data(buffer);
  *x = (float)rank;
  check(peerheap_all_reduce(comm, x, x, 1, PEERHEAP_FLOAT32, PEERHEAP_SUM, NULL, NULL));
  const float sum = *x;
  peerheap_buffer_destroy(buffer);
  return sum;
}

static int32_t pass_on(peerheap_comm* comm, int rank, int size) {
  int32_t sent = 10 * rank;
  int32_t received = -1;
  const peerheap_message messages[] = {
      {.direction = PEERHEAP_SEND, .data = &sent, .count = 1, .dtype = PEERHEAP_INT32, .peer = (rank + 1) % size},
      {.direction = PEERHEAP_RECV,
       .data = &received,
       .count = 1,
       .dtype = PEERHEAP_INT32,
       .peer = PEERHEAP_ANY_SOURCE}};
  peerheap_request* request = NULL;
  check(peerheap_batch(comm, messages, 2, NULL, &request));
  check(peerheap_request_wait(request, NULL));
  peerheap_request_destroy(request);
  return received;
}

static void fill_halos(peerheap_comm* comm, int size, peerheap_field row) {
  const peerheap_field_layout layout = {.dtype = PEERHEAP_FLOAT64, .shape = &row.count};
  const peerheap_halo_axis axis = {.ranks = size, .width = 1, .boundary = PEERHEAP_PERIODIC};
  peerheap_halo* halo = NULL;
  check(peerheap_halo_create(comm, &layout, 1, &axis, 1, NULL, &halo));
  check(peerheap_halo_exchange(halo, &row, NULL));
  peerheap_halo_destroy(halo);
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm world = MPI_COMM_WORLD;
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(world, &rank);
  MPI_Comm_size(world, &size);

  const peerheap_comm_options options = {.timeout_ms = 60000, .memory = PEERHEAP_MEMORY_HOST};
  peerheap_comm* comm = NULL;
  check(peerheap_comm_from_all_gather(rank, size, all_gather, (void*)&world, &options, &comm));

  const float sum = sum_of_ranks(comm, rank);
  const int32_t message = pass_on(comm, rank, size);
  double row[] = {0, rank + 0.25, rank + 0.75, 0};  // with a halo cell at each end
  fill_halos(comm, size, (peerheap_field){row, 4});
  printf("rank %d: sum %g, message %d, row %g %g %g %g\n", rank, sum, message, row[0], row[1], row[2], row[3]);

  check(peerheap_comm_close(comm));
  peerheap_comm_destroy(comm);
  MPI_Finalize();
  return 0;
}
