// The variables that each launcher gives its ranks.
#pragma once

#include <array>
#include <cstdint>

namespace peerheap::bootstrap {

/// Names of variables, of which the unused ones are null.
using Variables = std::array<const char*, 4>;

/// In each of the lists but the ids, the first variable that is set counts.
struct Launcher {
  enum class Kind : std::uint8_t {
    known,     ///< its variables are its own
    generic,   ///< several launchers, container hooks and scripts set these variables
    ours,      ///< its variables are meant for peerheap alone
    torchrun,  ///< it has those of a generic one, and replaces any that were there
    pals,      ///< the sizes are in a file
    srun,      ///< salloc's shell looks like one of its ranks
    pmix,      ///< it counts only if there is no other, since MPI sets its variables in any process that uses it
  };

  const char* name;
  Kind kind;
  Variables signs;  // any of which shows that it is there
  Variables rank;
  Variables size;
  Variables local_rank{};
  Variables local_size{};
  Variables machines{};
  Variables ids{};        // together they tell the job from others, and are equal on all its machines
  Variables local_ids{};  // more of them, which are equal only within a machine; with no id, its process is one
};

/// If two were set for a process at the same moment, the earlier one here is the one that started it.
inline constexpr auto launchers = std::to_array<Launcher>({
    {.name = "peerheap launch",
     .kind = Launcher::Kind::ours,
     .signs = {"PEERHEAP_SIZE", "PEERHEAP_RANK"},
     .rank = {"PEERHEAP_RANK"},
     .size = {"PEERHEAP_SIZE"},
     .local_size = {"PEERHEAP_SIZE"}},
    // The count of restarts is no id: each agent has its own.
    {.name = "torchrun",
     .kind = Launcher::Kind::torchrun,
     .signs = {"TORCHELASTIC_RUN_ID"},
     .rank = {"RANK"},
     .size = {"WORLD_SIZE"},
     .local_rank = {"LOCAL_RANK"},
     .local_size = {"LOCAL_WORLD_SIZE"},
     .ids = {"TORCHELASTIC_RUN_ID", "MASTER_PORT"},
     .local_ids = {"MASTER_ADDR"}},
    {.name = "Open MPI",
     .kind = Launcher::Kind::known,
     .signs = {"OMPI_COMM_WORLD_SIZE"},
     .rank = {"OMPI_COMM_WORLD_RANK"},
     .size = {"OMPI_COMM_WORLD_SIZE"},
     .local_rank = {"OMPI_COMM_WORLD_LOCAL_RANK"},
     .local_size = {"OMPI_COMM_WORLD_LOCAL_SIZE"},
     .ids = {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"}},
    {.name = "MPICH or Intel MPI",
     .kind = Launcher::Kind::known,
     .signs = {"MPI_LOCALRANKID"},
     .rank = {"PMI_RANK"},
     .size = {"PMI_SIZE"},
     .local_rank = {"MPI_LOCALRANKID"},
     .local_size = {"MPI_LOCALNRANKS"}},
    {.name = "MVAPICH",
     .kind = Launcher::Kind::known,
     .signs = {"MV2_COMM_WORLD_SIZE"},
     .rank = {"MV2_COMM_WORLD_RANK"},
     .size = {"MV2_COMM_WORLD_SIZE"},
     .local_rank = {"MV2_COMM_WORLD_LOCAL_RANK"},
     .local_size = {"MV2_COMM_WORLD_LOCAL_SIZE"}},
    {.name = "jsrun",
     .kind = Launcher::Kind::known,
     .signs = {"JSM_NAMESPACE_SIZE"},
     .rank = {"JSM_NAMESPACE_RANK"},
     .size = {"JSM_NAMESPACE_SIZE"},
     .local_rank = {"JSM_NAMESPACE_LOCAL_RANK"},
     .local_size = {"JSM_NAMESPACE_LOCAL_SIZE"},
     .ids = {"PMIX_NAMESPACE"}},
    // A job's id is unique only within one instance of Flux.
    {.name = "Flux",
     .kind = Launcher::Kind::known,
     .signs = {"FLUX_TASK_RANK"},
     .rank = {"FLUX_TASK_RANK"},
     .size = {"FLUX_JOB_SIZE"},
     .local_rank = {"FLUX_TASK_LOCAL_ID"},
     .machines = {"FLUX_JOB_NNODES"},
     .ids = {"FLUX_JOB_ID", "FLUX_JOB_ID_PATH"},
     .local_ids = {"FLUX_URI"}},
    // PALS itself sets no size. Users' scripts set the first of these.
    {.name = "PALS",
     .kind = Launcher::Kind::pals,
     .signs = {"PALS_RANKID"},
     .rank = {"PALS_RANKID"},
     .size = {"PALS_WORLD_SIZE", "PMI_SIZE"},
     .local_rank = {"PALS_LOCAL_RANKID"},
     .local_size = {"PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE"},
     .ids = {"PALS_APID"}},
    // A batch script has SLURM_PROCID and SLURM_NTASKS, and is no rank.
    {.name = "srun",
     .kind = Launcher::Kind::srun,
     .signs = {"SLURM_STEP_NUM_TASKS"},
     .rank = {"SLURM_PROCID"},
     .size = {"SLURM_STEP_NUM_TASKS"},
     .local_rank = {"SLURM_LOCALID"},
     .machines = {"SLURM_STEP_NUM_NODES"},
     .ids = {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
    {.name = "a PMI launcher",
     .kind = Launcher::Kind::generic,
     .signs = {"PMI_SIZE", "PMI_RANK"},
     .rank = {"PMI_RANK"},
     .size = {"PMI_SIZE"},
     .local_rank = {"PMI_LOCAL_RANK"},
     .local_size = {"PMI_LOCAL_SIZE", "MPI_LOCALNRANKS"}},
    {.name = "PyTorch's variables",
     .kind = Launcher::Kind::generic,
     .signs = {"WORLD_SIZE"},
     .rank = {"RANK"},
     .size = {"WORLD_SIZE"},
     .local_rank = {"LOCAL_RANK"},
     .local_size = {"LOCAL_WORLD_SIZE", "LOCAL_SIZE"},
     .ids = {"MASTER_PORT"},
     .local_ids = {"MASTER_ADDR"}},
    {.name = "a PMIx launcher",
     .kind = Launcher::Kind::pmix,
     .signs = {"PMIX_RANK"},
     .rank = {"PMIX_RANK"},
     .size = {}},
});

}  // namespace peerheap::bootstrap
