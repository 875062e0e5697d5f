// The C API, for C99 and later, and for any language that can call C. docs/c-api.md is its guide.
//
// A function does what its namesake in the C++ API does, and the C++ header that each section names has the whole
// contract. No function throws. One that can fail returns a status, and `peerheap_last_error` then says why. A result
// comes back through the last parameter, which after a failure is 0 or NULL.
//
// Options may be NULL, and a member that is 0 has its default. Each `destroy` accepts NULL, is local, and does not
// wait.
#ifndef PEERHEAP_PEERHEAP_H
#define PEERHEAP_PEERHEAP_H

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Versions

/// It changes whenever a structure, a constant or a function's parameters do.
#define PEERHEAP_API_VERSION 1

/// The PEERHEAP_API_VERSION of the library that is loaded. A binding that has no header compares it with its own.
int peerheap_api_version(void);

/// The library's release, as "major.minor.patch". All ranks of a job must run the same one.
const char* peerheap_version(void);

// Errors: errors.hpp

typedef int peerheap_status;
enum {
  PEERHEAP_SUCCESS = 0,
  PEERHEAP_SYSTEM_ERROR = 1,      ///< the system, CUDA, NCCL or a callback of yours refused a request
  PEERHEAP_TIMEOUT = 2,           ///< a rank missed the deadline
  PEERHEAP_PEER_LOST = 3,         ///< a rank died, or left while another was waiting for it
  PEERHEAP_MISMATCH = 4,          ///< ranks made different calls
  PEERHEAP_INVALID_ARGUMENT = 5,  ///< the call was refused, or an all-to-all's splits did not fit
  PEERHEAP_OUT_OF_MEMORY = 6
};

typedef struct peerheap_error {
  peerheap_status status;
  int rank;               ///< the one that died, was late or disagreed; -1 if the error is about no one rank
  uint64_t sequence;      ///< which of the communicator's collectives it was, from 1; or 0
  const char* message;    ///< never NULL, and cut off at 4095 bytes
  const char* operation;  ///< such as "all_reduce"; or empty
} peerheap_error;

/// The error of this thread's last call that failed. It holds until the next one fails, or the thread ends.
const peerheap_error* peerheap_last_error(void);

// Types: data_type.hpp, reduce_op.hpp, algorithm.hpp. The values are not NCCL's.

typedef int peerheap_dtype;
enum {
  PEERHEAP_BYTE = 0,  ///< for every type that is copied and not reduced
  PEERHEAP_FLOAT16 = 1,
  PEERHEAP_BFLOAT16 = 2,
  PEERHEAP_FLOAT32 = 3,
  PEERHEAP_FLOAT64 = 4,
  PEERHEAP_INT32 = 5,
  PEERHEAP_INT64 = 6,
  PEERHEAP_INT8 = 7,
  PEERHEAP_INT16 = 8,
  PEERHEAP_UINT8 = 9,
  PEERHEAP_UINT16 = 10,
  PEERHEAP_UINT32 = 11,
  PEERHEAP_UINT64 = 12,
  PEERHEAP_FLOAT8_E4M3FN = 13,
  PEERHEAP_FLOAT8_E5M2 = 14,
  PEERHEAP_COMPLEX64 = 15,
  PEERHEAP_COMPLEX128 = 16
};

typedef int peerheap_reduce_op;
enum { PEERHEAP_SUM = 0, PEERHEAP_AVERAGE = 1, PEERHEAP_MIN = 2, PEERHEAP_MAX = 3, PEERHEAP_PRODUCT = 4 };

typedef int peerheap_algorithm;
enum {
  PEERHEAP_ALGORITHM_AUTOMATIC = 0,
  PEERHEAP_PUSH = 1,
  PEERHEAP_ONE_SHOT = 2,
  PEERHEAP_TWO_SHOT = 3,
  PEERHEAP_PIPELINED = 4,
  PEERHEAP_RING = 5
};

typedef int peerheap_reduce_order;
enum { PEERHEAP_ORDER_BY_RANK = 0, PEERHEAP_ORDER_ANY = 1 };

// Streams: stream.hpp

/// A `cudaStream_t`, or a CPU stream. On the CPU, NULL runs the call on the caller's thread, and it returns complete.
typedef struct CUstream_st* peerheap_stream;

/// A queue whose work runs in order on a thread of its own, for communicators on the CPU. Do not pass it to CUDA.
peerheap_status peerheap_cpu_stream_create(peerheap_stream* stream);
peerheap_status peerheap_cpu_stream_enqueue(peerheap_stream stream, void (*task)(void* user), void* user);
peerheap_status peerheap_cpu_stream_synchronize(peerheap_stream stream);
void peerheap_cpu_stream_destroy(peerheap_stream stream);

// Communicators: communicator.hpp, options.hpp

typedef struct peerheap_comm peerheap_comm;
typedef struct peerheap_thread_ranks peerheap_thread_ranks;

typedef int peerheap_memory;
enum {
  PEERHEAP_MEMORY_AUTOMATIC = 0,
  PEERHEAP_MEMORY_CUDA = 1,
  PEERHEAP_MEMORY_PINNED = 2,
  PEERHEAP_MEMORY_HOST = 3,
  PEERHEAP_MEMORY_NCCL = 4
};

typedef struct peerheap_comm_options {
  int64_t timeout_ms;
  peerheap_memory memory;
  bool has_gpu;  ///< whether `gpu` is set
  int gpu;
  int max_blocks;
  size_t workspace_bytes;
  bool no_dependent_launch;
  bool tolerate_exits;
  const char* host_id;

  /// They get `user`, on any thread, until this communicator and those split or shrunk from it are closed or destroyed.
  /// They must not use or destroy the communicator. Their arguments last only for the call. The defaults print to
  /// standard error.
  void (*on_error)(const peerheap_error* error, void* user);
  void (*on_warning)(const char* message, void* user);
  void* user;
} peerheap_comm_options;

/// Sends `bytes` from `mine` to all ranks, and fills `all` with each rank's in rank order. Returns 0 if it succeeds.
typedef int (*peerheap_all_gather_callback)(const void* mine, void* all, size_t bytes, void* user);

/// The ways to join. Each is collective.
peerheap_status peerheap_comm_from_env(const peerheap_comm_options* options, peerheap_comm** comm);
peerheap_status peerheap_comm_from_all_gather(int rank, int size, peerheap_all_gather_callback all_gather, void* user,
                                              const peerheap_comm_options* options, peerheap_comm** comm);
peerheap_status peerheap_comm_from_threads(const peerheap_thread_ranks* ranks, int rank,
                                           const peerheap_comm_options* options, peerheap_comm** comm);

/// `give_up` may be NULL. If it returns true, the call succeeds and `comm` gets NULL.
peerheap_status peerheap_comm_from_name(const char* name, int rank, int size, bool (*give_up)(void* user), void* user,
                                        const peerheap_comm_options* options, peerheap_comm** comm);

/// Where the threads of one process meet. It serves one communicator, and need not outlive it.
peerheap_status peerheap_thread_ranks_create(int size, peerheap_thread_ranks** ranks);
void peerheap_thread_ranks_destroy(peerheap_thread_ranks* ranks);

typedef struct peerheap_comm_info {
  int rank;
  int size;
  int machines;
  int gpu;  ///< the CUDA device; -1 on the CPU
  peerheap_memory memory;
} peerheap_comm_info;

peerheap_status peerheap_comm_get_info(const peerheap_comm* comm, peerheap_comm_info* info);
peerheap_status peerheap_comm_machine_of(const peerheap_comm* comm, int rank, int* machine);

/// A rank whose `color` is negative gets NULL. Collective.
peerheap_status peerheap_comm_split(peerheap_comm* comm, int color, int key, peerheap_comm** child);

/// A `timeout_ms` of 0 is the communicator's own. You still destroy `comm`, so give `survivors` another variable.
peerheap_status peerheap_comm_shrink(peerheap_comm* comm, int64_t timeout_ms, peerheap_comm** survivors);

/// These wait for the stream, or for all that the communicator has queued, and return its failure if it has one.
peerheap_status peerheap_comm_synchronize(peerheap_comm* comm, peerheap_stream stream);
peerheap_status peerheap_comm_synchronize_all(peerheap_comm* comm);

/// Returns the communicator's failure, if one is known by now. It does not wait.
peerheap_status peerheap_comm_check(const peerheap_comm* comm);

/// Changes this rank's deadline, also for operations that are queued or captured.
peerheap_status peerheap_comm_set_timeout(peerheap_comm* comm, int64_t timeout_ms);

/// Fails the communicator on all ranks, which ends every wait. Any thread may call it beside the others' calls.
peerheap_status peerheap_comm_abort(peerheap_comm* comm);

/// Waits for queued operations, leaves, and returns a failure that no call has returned. You still destroy `comm`.
peerheap_status peerheap_comm_close(peerheap_comm* comm);
void peerheap_comm_destroy(peerheap_comm* comm);

/// For Ctrl-C in a language binding. Calls `body` on this thread, and returns what it does. A call of peerheap's within
/// it that waits asks `should_stop` every 20 ms. Once that is true, a wait for a stream or a request returns early, and
/// may report success. An operation that runs on this thread ends only if `should_stop` also aborts its communicator.
peerheap_status peerheap_run_interruptibly(peerheap_status (*body)(void* user), bool (*should_stop)(void* user),
                                           void* user);

// Symmetric buffers: buffer.hpp

typedef struct peerheap_buffer peerheap_buffer;

/// Collective; blocks the host. The memory is uninitialised, and aligned to 256 bytes.
peerheap_status peerheap_buffer_create(peerheap_comm* comm, size_t bytes, peerheap_buffer** buffer);

/// This rank's copy. They give NULL and 0 for NULL.
void* peerheap_buffer_data(const peerheap_buffer* buffer);
size_t peerheap_buffer_size(const peerheap_buffer* buffer);

/// The address at which this rank reaches `rank`'s copy.
peerheap_status peerheap_buffer_peer(const peerheap_buffer* buffer, int rank, void** data);
void peerheap_buffer_destroy(peerheap_buffer* buffer);

// One rank by itself: local.hpp, nccl.hpp. A `gpu` of -1 is the CPU.

typedef struct peerheap_copy_options {
  const void* factor;
  bool factor_in_stream;
} peerheap_copy_options;

peerheap_status peerheap_copy(peerheap_comm* comm, const void* input, void* output, size_t count, peerheap_dtype dtype,
                              peerheap_stream stream, const peerheap_copy_options* options);

peerheap_status peerheap_current_gpu(int* gpu);
peerheap_status peerheap_set_current_gpu(int gpu);
peerheap_status peerheap_machine_fingerprint(uint64_t* fingerprint);
peerheap_status peerheap_nccl_function(const char* name, void** function);

peerheap_status peerheap_allocate_block(int gpu, size_t bytes, void** block);
void peerheap_free_block(void* block);

/// The first is collective, and blocks the host.
peerheap_status peerheap_make_symmetric(peerheap_comm* comm, void* block, size_t bytes);
peerheap_status peerheap_make_ordinary(peerheap_comm* comm, void* block);

// Collectives: all_reduce.hpp, collectives.hpp. Counts are in elements, and mean what they do in NCCL.

/// Must be the same on all ranks.
typedef struct peerheap_collective_options {
  peerheap_algorithm algorithm;
  int max_blocks;
  peerheap_reduce_order order;  ///< for all-reduce and reduce
} peerheap_collective_options;

peerheap_status peerheap_barrier(peerheap_comm* comm, peerheap_stream stream);

peerheap_status peerheap_all_reduce(peerheap_comm* comm, const void* input, void* output, size_t count,
                                    peerheap_dtype dtype, peerheap_reduce_op op, peerheap_stream stream,
                                    const peerheap_collective_options* options);

/// Only the root needs an `output`.
peerheap_status peerheap_reduce(peerheap_comm* comm, const void* input, void* output, size_t count,
                                peerheap_dtype dtype, peerheap_reduce_op op, int root, peerheap_stream stream,
                                const peerheap_collective_options* options);

peerheap_status peerheap_broadcast(peerheap_comm* comm, void* data, size_t count, peerheap_dtype dtype, int root,
                                   peerheap_stream stream, const peerheap_collective_options* options);

/// The same from the root's `input`, into every rank's `output`. The other ranks need no `input`.
peerheap_status peerheap_broadcast_from(peerheap_comm* comm, const void* input, void* output, size_t count,
                                        peerheap_dtype dtype, int root, peerheap_stream stream,
                                        const peerheap_collective_options* options);

/// `count` is that of one rank's shard. In the forms that end in `_v`, `counts` is a host array with one for each rank.
peerheap_status peerheap_all_gather(peerheap_comm* comm, const void* input, void* output, size_t count,
                                    peerheap_dtype dtype, peerheap_stream stream,
                                    const peerheap_collective_options* options);
peerheap_status peerheap_all_gather_v(peerheap_comm* comm, const void* input, void* output, const size_t* counts,
                                      peerheap_dtype dtype, peerheap_stream stream,
                                      const peerheap_collective_options* options);
peerheap_status peerheap_reduce_scatter(peerheap_comm* comm, const void* input, void* output, size_t count,
                                        peerheap_dtype dtype, peerheap_reduce_op op, peerheap_stream stream,
                                        const peerheap_collective_options* options);
peerheap_status peerheap_reduce_scatter_v(peerheap_comm* comm, const void* input, void* output, const size_t* counts,
                                          peerheap_dtype dtype, peerheap_reduce_op op, peerheap_stream stream,
                                          const peerheap_collective_options* options);

/// `count` is what each rank sends to each rank.
peerheap_status peerheap_all_to_all(peerheap_comm* comm, const void* input, void* output, size_t count,
                                    peerheap_dtype dtype, peerheap_stream stream,
                                    const peerheap_collective_options* options);

/// Both arrays have an entry for each rank, and lie where the data does: on a GPU, the kernel reads and writes them.
typedef struct peerheap_splits {
  const int64_t* sent;  ///< how many rows of the input, in rank order from its start, go to that rank
  int64_t* received;    ///< if not NULL, gets how many rows came from it
  size_t row_elements;  ///< by default 1
} peerheap_splits;

/// The counts are those of the whole arrays. What comes is packed at the start of the output, in rank order.
peerheap_status peerheap_all_to_all_with_splits(peerheap_comm* comm, const void* input, size_t input_count,
                                                void* output, size_t output_count, peerheap_dtype dtype,
                                                const peerheap_splits* splits, peerheap_stream stream,
                                                const peerheap_collective_options* options);

// Messages: messages.hpp, request.hpp

typedef struct peerheap_request peerheap_request;

/// As the peer of a receive.
#define PEERHEAP_ANY_SOURCE (-0x7FFFFFFF - 1)

peerheap_status peerheap_connect(peerheap_comm* comm, int peer);

/// These hold the stream until `data` may be overwritten, or has the message.
peerheap_status peerheap_send(peerheap_comm* comm, const void* data, size_t count, peerheap_dtype dtype, int peer,
                              int tag, peerheap_stream stream);
peerheap_status peerheap_recv(peerheap_comm* comm, void* data, size_t count, peerheap_dtype dtype, int peer, int tag,
                              peerheap_stream stream);

/// These run after the earlier work of `stream`, and beside its later work.
peerheap_status peerheap_isend(peerheap_comm* comm, const void* data, size_t count, peerheap_dtype dtype, int peer,
                               int tag, peerheap_stream stream, peerheap_request** request);
peerheap_status peerheap_irecv(peerheap_comm* comm, void* data, size_t count, peerheap_dtype dtype, int peer, int tag,
                               peerheap_stream stream, peerheap_request** request);

typedef int peerheap_direction;
enum { PEERHEAP_SEND = 1, PEERHEAP_RECV = 2 };

typedef struct peerheap_message {
  peerheap_direction direction;  ///< it has no default
  void* data;                    ///< a send only reads it
  size_t count;
  peerheap_dtype dtype;
  int peer;
  int tag;
  bool copy_engine;
  bool up_to;       ///< for a receive: takes a message of any length that fits
  int64_t* length;  ///< with `up_to`: if not NULL, gets that length in stream order
} peerheap_message;

/// Any number of sends and receives as one request. It copies `messages`.
peerheap_status peerheap_batch(peerheap_comm* comm, const peerheap_message* messages, size_t count,
                               peerheap_stream stream, peerheap_request** request);

/// Makes the later work of `stream` wait for the request.
peerheap_status peerheap_request_wait(const peerheap_request* request, peerheap_stream stream);
peerheap_status peerheap_request_done(const peerheap_request* request, bool* done);

/// Of the request's message `index`. They block the host if only the sender can tell.
peerheap_status peerheap_request_length(const peerheap_request* request, size_t index, size_t* length);
peerheap_status peerheap_request_source(const peerheap_request* request, size_t index, int* source);

/// Its messages go on.
void peerheap_request_destroy(peerheap_request* request);

// Dispatch and combine: experts.hpp

typedef struct peerheap_experts peerheap_experts;

typedef int peerheap_expert_layout;
enum { PEERHEAP_PACKED = 0, PEERHEAP_PADDED = 1 };

typedef struct peerheap_expert_options {
  int num_experts;
  int top_k;
  size_t hidden;
  size_t max_tokens;
  peerheap_dtype dtype;
  peerheap_expert_layout layout;
  size_t capacity;
  size_t alignment;  ///< by default 1
  bool fp8;
  int max_blocks;
} peerheap_expert_options;

typedef struct peerheap_experts_info {
  int first_expert;
  int local_experts;
  size_t capacity;
  size_t rows;
  size_t route_size;
  size_t workspace_bytes;
} peerheap_experts_info;

/// Collective; blocks the host.
peerheap_status peerheap_experts_create(peerheap_comm* comm, const peerheap_expert_options* options,
                                        peerheap_experts** experts);
peerheap_status peerheap_experts_get_info(const peerheap_experts* experts, peerheap_experts_info* info);
void peerheap_experts_destroy(peerheap_experts* experts);

/// Which part of a call to make.
typedef int peerheap_half;
enum { PEERHEAP_WHOLE = 0, PEERHEAP_BEGIN = 1, PEERHEAP_END = 2 };

/// The arrays have the sizes that the plan's options and info give.
typedef struct peerheap_routed {
  void* tokens;
  int32_t* offsets;
  int32_t* counts;
  int32_t* route;
  float* scales;  ///< only with `fp8`
} peerheap_routed;

peerheap_status peerheap_experts_dispatch(peerheap_experts* experts, const void* input, const int32_t* expert_ids,
                                          size_t tokens, const peerheap_routed* routed, peerheap_half half,
                                          peerheap_stream stream);

/// Without `weights`, all are 1.
peerheap_status peerheap_experts_combine(peerheap_experts* experts, const int32_t* route, const void* expert_output,
                                         const float* weights, void* output, size_t tokens, peerheap_half half,
                                         peerheap_stream stream);

// Halo exchange: halo.hpp

typedef struct peerheap_halo peerheap_halo;

typedef int peerheap_boundary;
enum { PEERHEAP_KEEP = 0, PEERHEAP_ZERO = 1, PEERHEAP_PERIODIC = 2 };

typedef struct peerheap_halo_axis {
  int ranks;  ///< that the axis is split over; by default 1
  size_t width;
  peerheap_boundary boundary;
} peerheap_halo_axis;

/// This rank's part of a field, with its padding. Each array has an entry for each axis.
typedef struct peerheap_field_layout {
  peerheap_dtype dtype;
  const size_t* shape;
  const size_t* strides;  ///< in elements; row-major if NULL
  size_t element_bytes;   ///< for elements that are several values of `dtype`
} peerheap_field_layout;

typedef struct peerheap_halo_options {
  bool corners;
  peerheap_algorithm algorithm;
  int max_blocks;
} peerheap_halo_options;

/// Collective; blocks the host. It copies its arrays.
peerheap_status peerheap_halo_create(peerheap_comm* comm, const peerheap_field_layout* fields, size_t field_count,
                                     const peerheap_halo_axis* axes, size_t axis_count,
                                     const peerheap_halo_options* options, peerheap_halo** halo);

/// An array of its layout's dtype. `count` lets a call refuse one that is too short.
typedef struct peerheap_field {
  void* data;
  size_t count;
} peerheap_field;

/// `fields` has an entry for each of the plan's layouts.
peerheap_status peerheap_halo_exchange(peerheap_halo* halo, const peerheap_field* fields, peerheap_stream stream);
peerheap_status peerheap_halo_begin(peerheap_halo* halo, const peerheap_field* fields, peerheap_stream stream);
peerheap_status peerheap_halo_end(peerheap_halo* halo, const peerheap_field* fields, peerheap_stream stream);
peerheap_status peerheap_halo_reverse(peerheap_halo* halo, const peerheap_field* fields, peerheap_stream stream);
void peerheap_halo_destroy(peerheap_halo* halo);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif
