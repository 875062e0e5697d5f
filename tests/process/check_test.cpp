// `peerheap check`, on a sound library and on ones with a planted fault.
#include <unistd.h>

#include <fstream>

#include "base/os/process.hpp"
#include "base/text.hpp"
#include "process/command.hpp"

namespace peerheap::test {
namespace {

using testing::HasSubstr;
using testing::Not;

class Check : public testing::Test {
 protected:
  Check() { std::filesystem::create_directory(folder); }
  ~Check() override { std::filesystem::remove_all(folder); }

  [[nodiscard]] std::string in_folder(const std::string& command) const { return text("cd ", folder, " && ", command); }

  [[nodiscard]] std::string file(const char* name = "peerheap-check.html") const {
    std::ifstream in(folder / name);
    return {std::istreambuf_iterator<char>(in), {}};
  }

  std::filesystem::path folder = std::filesystem::temp_directory_path() / os::random_token();
};

TEST_F(Check, PassesOnTheCpuAndSaysThatThisProvesNothingOfGpus) {
  expect_outcome(in_folder("peerheap check --memory host"), 0,
                 {"passed   host memory, ordering", "passed   host memory, operations", "passed   host memory, race",
                  "the survivor named it after", "0 and 1", "peerheap works here", "nothing about GPUs"});
  EXPECT_THAT(file(), testing::AllOf(HasSubstr("peerheap works here"), HasSubstr("<polyline"), HasSubstr("<rect")));
}

TEST_F(Check, PrintsNothingButJsonAndMeasuresEveryPair) {
  expect_outcome(in_folder("peerheap check --memory host -n 3 --json --output 'a b.html' >out.json && python3 -c '"
                           "import json; it = json.load(open(\"out.json\"));"
                           "print(it[\"version\"], it[\"passed\"], [link[\"ranks\"] for link in it[\"links\"]])'"),
                 0, {"1 True [[0, 1], [0, 2], [1, 2]]"});
  EXPECT_THAT(file("a b.html"), HasSubstr("3 ranks"));
}

TEST_F(Check, RunsUnderALauncherAcrossMachines) {
  const auto fake_nccl = own_program().parent_path() / "libfake-nccl.so";
  expect_outcome(in_folder(text("PEERHEAP_MEMORY=host PEERHEAP_NCCL_LIBRARY=", fake_nccl,
                                " peerheap launch --machines 2,1 -- peerheap check --memory host")),
                 0, {"passed   host memory, operations", "links: measured 1", "the survivor named it", "works here"});
  EXPECT_THAT(file(), HasSubstr("3 ranks on 2 machines"));
}

TEST_F(Check, KeepsNamesOutOfTheReportAndAWarningsTextAsText) {
  std::array<char, 256> host{};
  ASSERT_EQ(gethostname(host.data(), host.size() - 1), 0);
  const std::string quoted = text("/home/ada99/<b>&.ada99.", host.data());
  const Outcome outcome = shell(in_folder(text("HOME=/home/ada99 USER=ada99 PEERHEAP_TUNING='", quoted,
                                               "' peerheap check --memory host --json >out.json")));
  EXPECT_EQ(outcome.status, 0) << outcome.output;
  EXPECT_THAT(file(), HasSubstr("Read the warnings"));
  EXPECT_THAT(file("out.json"), testing::AllOf(HasSubstr("<home>/<b>&.<user>.<host>"), Not(HasSubstr("ada99"))));
  EXPECT_THAT(file(), testing::AllOf(HasSubstr("&#60;b&#62;&#38;"), Not(HasSubstr("<b>")), Not(HasSubstr("ada99"))));
}

TEST_F(Check, RefusesBadArgumentsBeforeItRuns) {
  expect_outcome(in_folder("peerheap check -n 1"), 2, {"from 2 to 64"});
  expect_outcome(in_folder("peerheap check now"), 2, {"only options"});
  expect_outcome(in_folder("peerheap check --output ."), 1, {"not a plain file"});
  expect_outcome(in_folder("peerheap check --output ''"), 1, {"not a plain file"});
  expect_outcome(in_folder("peerheap check --output missing/report.html"), 1, {"folder is missing"});
  expect_outcome(in_folder("peerheap launch -n 1 -- peerheap check"), 1, {"two or more"});
  EXPECT_TRUE(std::filesystem::is_empty(folder));
}

TEST_F(Check, FailsIfNothingCouldBeChecked) {
  expect_outcome(in_folder("CUDA_VISIBLE_DEVICES= peerheap check --memory cuda"), 1,
                 {"skipped  cuda memory", "Do not trust"});
}

struct Plant {
  const char* fault;
  const char* check;
  const char* detail;
};

std::ostream& operator<<(std::ostream& out, const Plant& plant) { return out << plant.fault; }

// NOLINTNEXTLINE(misc-multiple-inheritance): this is how GoogleTest gives a fixture a parameter
class Planted : public Check, public testing::WithParamInterface<Plant> {};

TEST_P(Planted, IsFound) {
  const auto [fault, check, detail] = GetParam();
  const Outcome outcome =
      shell(in_folder(text("PEERHEAP_PLANT=", fault, " peerheap-planted check --memory host --deadline 20")));
  EXPECT_EQ(outcome.status, 1) << outcome.output;
  EXPECT_THAT(outcome.output, testing::ContainsRegex(text("failed   ", check, ": [^\n]*", detail)));
  EXPECT_THAT(file(), HasSubstr("Do not trust peerheap here"));
}

INSTANTIATE_TEST_SUITE_P(
    Faults, Planted,
    testing::Values(Plant{"wrong_sum", "host memory, operations", "a wrong value"},
                    Plant{"early_flag", "host memory, ordering", "a flag arrived before the data"},
                    Plant{"one_cell", "host memory, ordering", "overwritten before it had been read"},
                    Plant{"torn_packet", "host memory, ordering", "a packet arrived with its flag and the wrong data"},
                    Plant{"dead_link", "host memory, links", "rank 1"},
                    Plant{"wrong_large_sum", "host memory, race", "element 0 is"},
                    Plant{"one_rank_throws", "host memory, race", "bad_alloc"},
                    Plant{"hang", "host memory, links", "had not ended after 20 s"},
                    Plant{"crash_at_a_death", "a rank is killed", "crashed or hung"},
                    Plant{"unseen_death", "a rank is killed", "did not report a death"}),
    testing::PrintToStringParamName());

}  // namespace
}  // namespace peerheap::test
