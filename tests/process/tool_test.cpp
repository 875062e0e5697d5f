// The peerheap command, and the other launchers.
#include <csignal>

#include "base/text.hpp"
#include "process/command.hpp"

namespace peerheap::test {
namespace {

std::string small_bench() { return "peerheap bench all-reduce --memory host --sizes 64"; }

TEST(Launch, GivesEachRankItsNumberAndTheArgumentsAsTheyAre) {
  expect_outcome(
      R"(PEERHEAP_RANK=9 peerheap launch -n 3 -- sh -c 'echo "$PEERHEAP_RANK/$PEERHEAP_SIZE $0 $1 $2"' --help '[a,b]' --)",
      0, {"0/3 --help [a,b] --", "1/3 --help", "2/3 --help"});
}

TEST(Launch, RefusesBadArguments) {
  expect_outcome("peerheap launch -n 2 -- no-such-program", 127, {"cannot run no-such-program"});
  for (const auto& [arguments, phrase] : {std::pair("-n 0 -- true", "-n: \"0\" is not a number from 1 to 64"),
                                          {"--ranks=65 true", "--ranks: \"65\""},
                                          {"-n two -- true", "\"two\""},
                                          {"-n 2", "name the program"},
                                          {"-n 3 --machines 2,2 true", "--machines has 4 ranks, and must have 3"},
                                          {"--machines 2,0 true", "\"0\""},
                                          {"-n 2 --", "name the program"},
                                          {"-- true", "with -n"},
                                          {"-n", "-n needs a value"},
                                          {"-n2 --grace nan true", "--grace: \"nan\""},
                                          {"-n 2 --keep true", "no option --keep"},
                                          {"-n 2 --keep-going=no true", "--keep-going takes no value"}}) {
    expect_outcome(text("peerheap launch ", arguments), 2, {phrase});
  }
}

TEST(Launch, EndsItsOptionsAtTheProgram) {
  expect_outcome("peerheap launch -n1 sh -c 'echo got $0 $1' -n --help", 0, {"got -n --help"});
}

TEST(Command, ShowsItsUsage) {
  expect_outcome("peerheap --help", 0, {"launch", "info", "bench"});
  expect_outcome("peerheap launch -h", 0, {"-n, --ranks N", "--keep-going"});
  expect_outcome("peerheap bench --help", 0, {"--memory cuda|pinned|nccl|host", "--json"});
  expect_outcome("peerheap", 2, {"name a command"});
  expect_outcome("peerheap lunch", 2, {"there is no command lunch"});
  expect_outcome("peerheap info now", 2, {"takes no arguments"});
}

TEST(Launch, GivesSurvivorsAGraceAndThenEndsThem) {
  expect_outcome(R"(peerheap launch -n 3 --grace 1 -- sh -c '
      case $PEERHEAP_RANK in 0) exit 7;; 1) sleep 0.1; echo drained; exit 1;; 2) trap "" TERM; exec sleep 50;; esac')",
                 7, {"rank 0 exited with status 7", "drained", "rank 2 was killed by signal 9"});
}

TEST(Launch, LetsSurvivorsLiveIfAsked) {
  expect_outcome(
      "peerheap launch -n 2 --grace 0 --keep-going -- sh -c '[ $PEERHEAP_RANK = 1 ] || exit 3; sleep 0.3; echo lived'",
      3, {"lived"});
}

TEST(Launch, ForwardsSignals) {
  const Outcome outcome = shell(R"(peerheap launch -n 1 -- sh -c '
      trap "echo got USR1; kill -TERM $PPID" USR1; trap "echo got TERM; exit 5" TERM
      kill -USR1 $PPID; for i in $(seq 400); do sleep 0.05; done')");
  EXPECT_EQ(outcome.status, 5);
  EXPECT_THAT(outcome.output, testing::HasSubstr("got USR1\ngot TERM"));
}

// A process that was left behind would hold the pipe open, and then say so.
TEST(Launch, LeavesNoOrphans) {
  const Outcome grandchildren =
      shell(R"(peerheap launch -n 2 --grace 0.2 -- sh -c 'setsid sh -c "trap \"\" TERM; sleep 5; echo orphan" &')");
  EXPECT_EQ(std::pair(grandchildren.status, grandchildren.count("orphan")), std::pair(0, 0));
  const Outcome killed =
      shell("peerheap launch -n 1 -- sh -c 'kill -KILL $PPID; for i in $(seq 100); do sleep 0.05; done; echo orphan'");
  EXPECT_EQ(std::pair(killed.status, killed.count("orphan")), std::pair(128 + SIGKILL, 0));
}

TEST(Info, SaysWhichMemoryWorks) {
  expect_outcome("peerheap info", 0, {"host    usable", "cuda  ", "pinned  ", "64 ranks"});
}

TEST(Bench, PrintsATableOrJson) {
  expect_outcome(small_bench() + ",3K --sizes=8kib,2KB --ranks 3 --threads --dtype int64 --algorithm push,two_shot", 0,
                 {"int64 on 3 ranks (threads)", "64 B", "3 KiB", "8 KiB", "2 KiB", "push", "two_shot"});
  expect_outcome(small_bench() + " --json --algorithm push", 0,
                 {R"("version": 1)", R"("ranks_are": "processes")", R"("shared_gpu": false)", R"("bytes_sent": 128)"});
  expect_outcome("peerheap bench send-recv --memory host --sizes 0,200K,600K -n 3", 0,
                 {"two-way", "one-way", "eager", "buffered", "ring"});
  expect_outcome("peerheap bench put --memory host --sizes 1K", 0, {"put_signal"});
  expect_outcome(
      "peerheap bench halo --memory host --sizes 1K --algorithm push,one_shot --json", 0,
      {R"("shape": "contiguous")", R"("bytes_sent": 3072)", R"("payload_bytes": 2048)", R"("bytes_sent": 2064)"});
}

TEST(Bench, RefusesBadArguments) {
  expect_outcome(small_bench() + ",6", 1, {"6 bytes are not a whole number of float32"});
  expect_outcome("peerheap launch -n 1 -- " + small_bench() + " --ranks 2", 1, {"leave out --ranks"});
  for (const char* arguments : {",1Q", ",-4", ",", ",K", ",1iB", ",2000G", ",99999999999999999999", " --dtype byte",
                                " --algorithm 1", " --max-blocks -1", " put"}) {
    expect_outcome(small_bench() + arguments, 2, {"Add --help"});
  }
}

TEST(Jobs, JoinUnderTheVariablesOfTorchrunAndSlurm) {
  for (const char* variables : {"WORLD_SIZE=2 RANK=$r MASTER_ADDR=localhost MASTER_PORT=$$",
                                "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=$r SLURM_JOB_ID=$$ SLURM_STEP_ID=0"}) {
    expect_outcome(text("for r in 0 1; do ", variables, ' ', small_bench(), " & done; wait $! && wait"), 0,
                   {"on 2 ranks"});
  }
}

TEST(Tune, AddsToAFileThatLaterRunsLoad) {
  const std::string tune = "peerheap tune --memory host --sizes 1K,4K ";
  expect_outcome(
      text("d=$(mktemp -d); unset PEERHEAP_TUNING; export XDG_CONFIG_HOME=$d; ", tune, "-n 1 >/dev/null && ", tune,
           "-n 2 >/dev/null && f=$d/peerheap/tuning.txt && grep -c '^host [12] ' $f && peerheap info && ",
           "sed -i '/^host 2 all_gather symmetric/c host 2 all_gather symmetric push=99999' $f && ",
           "peerheap bench all-gather --memory host --sizes 64K; rm -r $d"),
      0, {"16\n", "16 cases in ", " push "});
}

TEST(Tune, LeavesAFileThatItCannotRead) {
  expect_outcome("f=$(mktemp); echo 'peerheap tuning 7' > $f; peerheap tune --output $f; s=$?; cat $f; rm $f; exit $s",
                 1, {"will not replace", "it has version 7", "\npeerheap tuning 7\n"});
  expect_outcome(
      "f=$(mktemp); (echo peerheap tuning 1; echo cpu Abacus; echo end) > $f; peerheap tune --memory host -n 1 "
      "--output $f; s=$?; rm $f; exit $s",
      1, {"will not replace", "it was measured on Abacus"});
  expect_outcome("peerheap tune", 1, {"there is no tuning file to write"});
}

TEST(Jobs, PretendToBeOnSeveralMachines) {
  expect_outcome(R"(peerheap launch --machines 1,2 -- sh -c 'echo $PEERHEAP_RANK $PEERHEAP_HOST_ID $NCCL_HOSTID')", 0,
                 {"0 machine-0 machine-0", "1 machine-1 machine-1", "2 machine-1 machine-1"});
  const std::string fake = text("PEERHEAP_NCCL_LIBRARY=", own_program().parent_path() / "libfake-nccl.so", ' ');
  for (const char* operation : {"all-reduce", "reduce-scatter", "halo"}) {
    expect_outcome(text(fake, "peerheap bench ", operation, " --memory host --sizes 1K --machines 1,2"), 0,
                   {"on 3 ranks", "on 2 machines", "Every run's result was checked"});
  }
}

TEST(Jobs, JoinUnderMpirun) {
  if (shell("mpirun --version | grep -q 'Open MPI'").status != 0) GTEST_SKIP() << "Open MPI is not installed";
  expect_outcome("mpirun --allow-run-as-root --oversubscribe -n 3 " + small_bench(), 0, {"on 3 ranks"});
}

TEST(Jobs, RunTheExampleInCUnderMpi) {
  if (shell("mpirun --version | grep -q 'Open MPI' && command -v example-c-mpi").status != 0)
    GTEST_SKIP() << "it needs Open MPI, and a build without sanitizers";
  expect_outcome(
      "mpirun --allow-run-as-root --oversubscribe -n 3 example-c-mpi", 0,
      {"rank 0: sum 3, message 20, row 2.75 0.25 0.75 1.25", "rank 2: sum 3, message 10, row 1.75 2.25 2.75 0.25"});
}

TEST(Jobs, JoinThroughADirectoryWithALongNameAndLeaveItEmpty) {
  expect_outcome(text("d=$(mktemp -d)/", std::string(200, 'x'), "; mkdir $d; TMPDIR=$d PEERHEAP_SOCKET_DIR=$d ",
                      small_bench(), " && rmdir $d $(dirname $d)"),
                 0, {"on 2 ranks"});
  expect_outcome("PEERHEAP_SOCKET_DIR=/no/such/place " + small_bench(), 1,
                 {"cannot open the socket directory /no/such/place"});
}

TEST(Jobs, JoinFromSeparateContainersWithNoSharedMemoryFolder) {
  const std::string apart =
      "unshare --map-root-user --net --ipc --mount --pid --fork sh -c "
      "'mount -t tmpfs -o ro tmpfs /dev/shm && exec example-all-reduce'";
  if (shell("PEERHEAP_SIZE=1 PEERHEAP_RANK=0 " + apart).count("rank 0: 1") != 1)
    GTEST_SKIP() << "namespaces are refused";
  expect_outcome("d=$(mktemp -d); PEERHEAP_SOCKET_DIR=$d peerheap launch -n 2 -- " + apart + " && rmdir $d", 0,
                 {"rank 0: 3", "rank 1: 3"});
  expect_outcome("PEERHEAP_TIMEOUT=0.5 peerheap launch -n 2 -- " + apart, 1, {"did not join", "PEERHEAP_SOCKET_DIR"});
}

TEST(Jobs, DoNotMeetEachOther) {
  EXPECT_EQ(shell(text(small_bench(), " & ", small_bench(), " -n 3; wait")).count("Every run's result was checked"), 2);
}

TEST(Jobs, NameARankThatNeverJoins) {
  const Outcome outcome = shell(
      "PEERHEAP_TIMEOUT=1 peerheap launch --grace 1 -n 3 -- sh -c '[ $PEERHEAP_RANK = 1 ] && exec sleep 50; exec " +
      small_bench() + "'");
  EXPECT_EQ(outcome.count("rank 1 did not join within 1 s"), 2) << outcome.output;
}

TEST(Jobs, NameARankThatEndsBeforeItJoins) {
  const Outcome outcome = shell("PEERHEAP_TIMEOUT=100 peerheap launch -n 3 -- sh -c '[ $PEERHEAP_RANK = 1 ] || exec " +
                                small_bench() + "'");
  EXPECT_EQ(outcome.count("rank 1 ended before it joined"), 2) << outcome.output;
}

TEST(Jobs, ReportARankThatRunsOutOfDescriptors) {
#if defined(__SANITIZE_ADDRESS__)
  GTEST_SKIP() << "UBSan, which runs beside ASan, needs descriptors of its own to check a vptr";
#endif
  const Outcome outcome = shell(
      "exec 3>&- 4>&- 5>&- 6>&- 7>&- 8>&- 9>&-; peerheap launch -n 6 -- sh -c '[ $PEERHEAP_RANK = 4 ] && ulimit -n 15; "
      "exec " +
      small_bench() + "'");
  EXPECT_EQ(outcome.count("failed on rank 4"), 6) << outcome.output;
  EXPECT_EQ(outcome.count("ulimit -n"), 6);
}

TEST(Examples, Run) {
  expect_outcome("PEERHEAP_MEMORY=host peerheap launch -n 3 -- example-all-reduce", 0, {"rank 0: 6", "rank 2: 6"});
  expect_outcome("PEERHEAP_MEMORY=host peerheap launch -n 3 -- example-custom-kernel", 0, {"rank 2 has all 3 shards"});
  expect_outcome("PEERHEAP_MEMORY=host peerheap launch -n 6 -- example-heat 47 100", 0,
                 {"iteration 100, residual", "@", "6 ranks on the CPU equals one rank's"});
  expect_outcome("PEERHEAP_MEMORY=host peerheap launch -n 4 -- example-heat 1", 1, {"wider than the interior"});
}

}  // namespace
}  // namespace peerheap::test
