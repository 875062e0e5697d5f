// What a process concludes from launchers' variables. tests/python/test_launchers.py starts real ones.
#include "environment.hpp"

#include <filesystem>
#include <fstream>

#include "bootstrap/job.hpp"
#include "expect.hpp"
#include "peerheap/peerheap.hpp"
#include "runtime/topology.hpp"

namespace peerheap::test {
namespace {

using namespace std::chrono_literals;
using bootstrap::Job;
using bootstrap::Layout;

Job job_of(const Environment& /*set*/) { return bootstrap::job_from_environment(); }

void expect_job(const Environment& set, const std::string& launcher, int rank, int size, Layout layout,
                int local_rank) {
  const Job job = job_of(set);
  EXPECT_EQ(std::tuple(job.launcher, job.rank, job.size, job.layout, job.local_rank),
            std::tuple(launcher, rank, size, layout, local_rank));
}

TEST(Environment, WithoutALauncherThereIsOneRank) {
  const Environment batch_script{{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "4"}};
  EXPECT_EQ(Communicator::from_env({.memory = Memory::host}).size(), 1);
  EXPECT_EQ(job_of({{"SLURM_STEP_NUM_TASKS", "1"}, {"SLURM_STEP_ID", "4294967290"}}).launcher, "") << "salloc's shell";
  EXPECT_EQ(job_of({{"PMIX_RANK", "0"}}).launcher, "") << "MPI_Init sets it in a process that runs alone";
}

TEST(Environment, TheInnermostLauncherCounts) {
  const Environment slurm{{"SLURM_STEP_NUM_TASKS", "2"}, {"SLURM_PROCID", "1"}, {"SLURM_JOB_ID", "5"}};
  EXPECT_EQ(bootstrap::job_from_environment().launcher, "srun");
  const Environment torchrun{{"WORLD_SIZE", "8"}, {"RANK", "3"}, {"MASTER_PORT", "1"}, {"TORCHELASTIC_RUN_ID", "none"}};
  const Job job = bootstrap::job_from_environment();
  EXPECT_EQ(std::tuple(job.launcher, job.rank, job.size), std::tuple("torchrun", 3, 8));
  const Environment restart{{"TORCHELASTIC_RESTART_COUNT", "1"}};
  EXPECT_EQ(bootstrap::job_from_environment().id, job.id) << "each agent counts its own restarts";
}

TEST(Environment, SaysThatAJobSpansMachinesAndWhereItsRootIs) {
  const auto expect = [](const Environment& /*set*/, int local_rank, const std::string& address) {
    const Job job = bootstrap::job_from_environment();
    EXPECT_EQ(std::pair(job.layout, job.local_rank), std::pair(Layout::several_machines, local_rank));
    EXPECT_THAT(bootstrap::root_address(job), testing::MatchesRegex(address));
  };
  {
    const Environment torchrun{
        {"WORLD_SIZE", "4"}, {"RANK", "3"}, {"LOCAL_WORLD_SIZE", "2"}, {"LOCAL_RANK", "1"}, {"MASTER_PORT", "29500"}};
    expect({{"MASTER_ADDR", "node1"}}, 1, "node1:29501");
    expect({{"MASTER_ADDR", "fd00::1"}}, 1, R"(\[fd00::1\]:29501)");
    expect({{"MASTER_ADDR", "node1"}, {"PEERHEAP_ROOT", "other:7"}}, 1, "other:7");
  }
  const Environment srun{
      {"SLURM_STEP_NUM_TASKS", "8"}, {"SLURM_PROCID", "6"}, {"SLURM_STEP_NUM_NODES", "2"}, {"SLURM_LOCALID", "2"}};
  expect({{"SLURM_STEP_NODELIST", "gpu[08-11,15]-ib,cpu1"}}, 2, "gpu08-ib:[23][0-9]{4}");
  expect({{"SLURM_STEP_NODELIST", "r[2,4]n[7],b"}}, 2, "r2n7:.*");
  expect({{"SLURM_STEP_NODELIST", "a,b"}}, 2, "a:.*");
  const Environment mpirun{{"OMPI_COMM_WORLD_SIZE", "4"},
                           {"OMPI_COMM_WORLD_RANK", "1"},
                           {"OMPI_COMM_WORLD_LOCAL_SIZE", "1"},
                           {"OMPI_COMM_WORLD_LOCAL_RANK", "0"}};
  expect({{"SLURM_JOB_NODELIST", "n[1-2]"}, {"SLURM_STEP_NODELIST", "n2"}}, 0, "n1:.*");
  expect({{"OMPI_MCA_orte_hnp_uri", "28.0;tcp://192.0.2.4,192.0.2.9:41123"}}, 0, "192.0.2.4:[23][0-9]{4}");
  expect_error<InvalidArgument>(
      [] { bootstrap::root_address(job_of({{"MASTER_ADDR", "localhost"}, {"MASTER_PORT", "1"}})); },
      {"set PEERHEAP_ROOT"});
}

TEST(Environment, MalformedVariablesAreNamed) {
  const auto refuses = [](const Environment& /*set*/, const std::string& phrase) {
    expect_error<InvalidArgument>([] { Communicator::from_env(); }, {phrase});
  };
  refuses({{"PEERHEAP_SIZE", "2x"}, {"PEERHEAP_RANK", "0"}}, "PEERHEAP_SIZE is \"2x\"");
  refuses({{"PEERHEAP_SIZE", "2"}, {"PEERHEAP_RANK", "2"}}, "PEERHEAP_RANK is \"2\"");
  refuses({{"PEERHEAP_SIZE", "4097"}, {"PEERHEAP_RANK", "0"}}, "1 to 4096 ranks");
  refuses({{"PEERHEAP_RANK", "0"}}, "PEERHEAP_SIZE is not");
  refuses({{"WORLD_SIZE", "2"}}, "RANK is not");
  refuses({{"PMI_ID", "1"}, {"MPI_LOCALRANKID", "1"}}, "PMI_SIZE is not");
  refuses({{"PEERHEAP_MEMORY", "gpu"}}, "PEERHEAP_MEMORY is \"gpu\"");
  for (const char* timeout : {"10s", "0", "-1", "nan", "inf", "1e99", "1,5"})
    refuses({{"PEERHEAP_TIMEOUT", timeout}}, "PEERHEAP_TIMEOUT");
}

TEST(Environment, TheTimeoutIsTenMinutesUnlessSet) {
  EXPECT_EQ(runtime::resolve_timeout({}), 10min);
  const Environment set{{"PEERHEAP_TIMEOUT", "2.5"}};
  EXPECT_EQ(runtime::resolve_timeout({}), 2500ms);
  EXPECT_EQ(runtime::resolve_timeout(1s), 1s);
  expect_error<InvalidArgument>([] { runtime::resolve_timeout(0s); });
  expect_error<InvalidArgument>([] { runtime::resolve_timeout(std::chrono::milliseconds::max()); });
}

TEST(Environment, KnowsEachLaunchersVariables) {
  constexpr Layout one = Layout::one_machine;
  constexpr Layout several = Layout::several_machines;
  expect_job({{"FLUX_TASK_RANK", "1"}, {"FLUX_JOB_SIZE", "2"}, {"FLUX_TASK_LOCAL_ID", "1"}, {"FLUX_JOB_NNODES", "1"}},
             "Flux", 1, 2, one, 1);
  expect_job({{"FLUX_TASK_RANK", "3"},
              {"FLUX_JOB_SIZE", "4"},
              {"FLUX_TASK_LOCAL_ID", "1"},
              {"FLUX_JOB_NNODES", "2"},
              {"PMI_RANK", "3"},
              {"PMI_SIZE", "4"}},
             "Flux", 3, 4, several, 1);
  expect_job({{"PALS_RANKID", "1"},
              {"PALS_LOCAL_RANKID", "1"},
              {"PALS_LOCAL_SIZE", "2"},
              {"PMI_RANK", "1"},
              {"PMI_SIZE", "2"}},
             "PALS", 1, 2, one, 1);
  expect_job({{"PMI_RANK", "2"}, {"PMI_SIZE", "4"}, {"MPI_LOCALRANKID", "0"}, {"MPI_LOCALNRANKS", "2"}},
             "MPICH or Intel MPI", 2, 4, several, 0);
  expect_job({{"MV2_COMM_WORLD_RANK", "1"}, {"MV2_COMM_WORLD_SIZE", "2"}, {"MV2_COMM_WORLD_LOCAL_SIZE", "2"}},
             "MVAPICH", 1, 2, one, 1);
  expect_job({{"JSM_NAMESPACE_RANK", "1"}, {"JSM_NAMESPACE_SIZE", "2"}, {"JSM_NAMESPACE_LOCAL_SIZE", "2"}}, "jsrun", 1,
             2, one, 1);
  expect_job({{"RANK", "1"}, {"WORLD_SIZE", "2"}, {"LOCAL_RANK", "-1"}, {"MASTER_ADDR", "localhost"}},
             "PyTorch's variables", 1, 2, one, 1);
  expect_job({{"RANK", "1"}, {"WORLD_SIZE", "4"}, {"LOCAL_RANK", "1"}, {"MASTER_ADDR", "node1"}}, "PyTorch's variables",
             1, 4, Layout::unknown, 1);

  const Environment srun{
      {"SLURM_STEP_NUM_TASKS", "4"}, {"SLURM_PROCID", "1"}, {"SLURM_LOCALID", "1"}, {"SLURM_STEP_NUM_NODES", "2"}};
  expect_job({{"PMI_RANK", "1"}, {"PMI_SIZE", "4"}}, "srun", 1, 4, several, 1);
  expect_job({{"PMIX_RANK", "1"}}, "srun", 1, 4, several, 1);
  expect_job({{"RANK", "1"}, {"WORLD_SIZE", "4"}, {"LOCAL_RANK", "1"}}, "srun", 1, 4, several,
             1);  // as enroot sets them
}

TEST(Environment, ReadsTheSizeOfAJobOfPalsFromItsFile) {
  const auto path = std::filesystem::temp_directory_path() / os::random_token();
  std::array<std::uint64_t, 20> header{5};
  header[10] = 8;  // ranks
  header[13] = 2;  // machines
  std::ofstream(path, std::ios::binary).write(reinterpret_cast<const char*>(header.data()), sizeof(header));
  const Environment pals{
      {"PALS_RANKID", "5"}, {"PALS_LOCAL_RANKID", "1"}, {"PALS_LOCAL_SIZE", "4"}, {"PALS_APINFO", path}};
  expect_job({}, "PALS", 5, 8, Layout::several_machines, 1);
  std::filesystem::remove(path);
  expect_error<InvalidArgument>([] { job_of({}); }, {"PALS_RANKID is set", "PALS_WORLD_SIZE"});
}

TEST(Environment, TellsJobsApart) {
  const auto differ = [](const Environment& /*set*/, const std::string& name) {
    const std::string first = job_of({{name, "1"}}).id;
    EXPECT_NE(first, job_of({{name, "2"}}).id) << name;
  };
  differ({{"PALS_RANKID", "0"}, {"PMI_SIZE", "2"}}, "PALS_APID");
  differ({{"FLUX_TASK_RANK", "0"}, {"FLUX_JOB_SIZE", "2"}, {"FLUX_JOB_ID", "f2"}}, "FLUX_URI");
  differ({{"RANK", "0"}, {"WORLD_SIZE", "2"}, {"MASTER_PORT", "1"}}, "PEERHEAP_JOB");
  differ(
      {{"RANK", "0"}, {"WORLD_SIZE", "2"}, {"MASTER_PORT", "1"}, {"SLURM_STEP_NUM_TASKS", "2"}, {"SLURM_PROCID", "0"}},
      "SLURM_STEP_ID");
}

TEST(Environment, NamesBothIfTwoLaunchersDisagree) {
  const Environment mpirun{{"OMPI_COMM_WORLD_SIZE", "2"}, {"OMPI_COMM_WORLD_RANK", "1"}};
  expect_error<InvalidArgument>([] { job_of({{"WORLD_SIZE", "1"}, {"RANK", "0"}}); },
                                {"OMPI_COMM_WORLD_SIZE=2", " WORLD_SIZE=1"});
  expect_error<InvalidArgument>([] { job_of({{"WORLD_SIZE", "2"}, {"RANK", "0"}}); },
                                {"OMPI_COMM_WORLD_RANK=1", " RANK=0"});
  EXPECT_EQ(job_of({{"WORLD_SIZE", "2"}}).launcher, "Open MPI");
  EXPECT_EQ(job_of({{"WORLD_SIZE", "1"}, {"PEERHEAP_RANK", "2"}, {"PEERHEAP_SIZE", "3"}}).size, 3);
}

}  // namespace
}  // namespace peerheap::test
