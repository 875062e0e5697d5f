// The tuning file.
#include "tuning/tuning_file.hpp"

#include <fstream>

#include "base/os/process.hpp"
#include "base/text.hpp"
#include "bench/switch_points.hpp"
#include "environment.hpp"
#include "expect.hpp"
#include "ops/all_reduce/plan.hpp"
#include "peerheap/peerheap.hpp"

namespace peerheap::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using tuning::Tuning;

// As version 1 wrote it. Every later release must read this.
constexpr const char* first_version = R"(peerheap tuning 1
gpu NVIDIA H100 80GB HBM3
cpu Some Processor @ 2.00GHz
# link, ranks, operation, memory, and the most bytes for push and for one_shot
one_gpu 2 reduce_scatter symmetric 0 1099511627776
nvlink 8 all_reduce ordinary 49152 393216
pcie 4 all_gather symmetric 3072 1099511627776
pinned 3 all_to_all ordinary 1536 1099511627776
host 2 all_reduce symmetric 0 0
end
)";

constexpr const char* second_version = R"(peerheap tuning 2
gpu NVIDIA H100 80GB HBM3
cpu Some Processor @ 2.00GHz
# link, ranks, operation, memory, and each algorithm with the most bytes that it takes
one_gpu 2 reduce_scatter symmetric push=0 one_shot=max
nvlink 8 all_reduce ordinary push=49152 one_shot=393216 two_shot=max
pcie 4 all_gather symmetric push=3072 one_shot=max
pinned 3 all_to_all ordinary push=1536 one_shot=max
host 2 all_reduce symmetric push=0 one_shot=0 two_shot=max
end
)";

class TuningFile : public testing::Test {
 protected:
  ~TuningFile() override { fs::remove_all(folder); }

  void write(const std::string& contents) const {
    fs::create_directories(folder);
    std::ofstream(path, std::ios::binary) << contents;
  }

  /// What a communicator on the CPU then takes for an all-reduce of 100 floats, and what it has warned of.
  static std::pair<Algorithm, std::string> open() {
    std::string warnings;
    const auto comm = Communicator::from_threads(
        ThreadRanks(1), 0, {.memory = Memory::host, .on_warning = [&](const std::string& it) { warnings += it; }});
    std::vector<float> x(100);
    return {plan_all_reduce(comm, x, x).algorithm, warnings};
  }

  static std::string only_two_shot(const std::string& cpu) {
    return text("peerheap tuning 1\ncpu ", cpu, "\nhost 1 all_reduce ordinary 0 399\nend\n");
  }

  fs::path folder = fs::temp_directory_path() / os::random_token();
  fs::path path = folder / "tuning.txt";
  Environment environment{{"PEERHEAP_TUNING", path}};
};

TEST_F(TuningFile, ReadsTheFirstVersionAndWritesItAsTheSecond) {
  const Tuning tuning = Tuning::parse(first_version);
  EXPECT_EQ(tuning.format(), second_version);
  EXPECT_EQ(Tuning::parse(second_version).entries, tuning.entries);
  const Tuning::Key key{Link::nvlink, 8, Operation::all_reduce, false};
  EXPECT_EQ(tuning.choose(key, 49152), Algorithm::push);
  EXPECT_EQ(tuning.choose(key, 49153), Algorithm::one_shot);
  EXPECT_EQ(tuning.choose(key, 393217), Algorithm::two_shot);
  EXPECT_EQ(tuning.choose({Link::nvlink, 4, Operation::all_reduce, false}, 1), Algorithm::automatic);
}

TEST_F(TuningFile, GivesTheChoicesOfTheReleasedFile) {
  const Tuning released = tuning::read_tuning(PEERHEAP_RELEASED_FILES "/tuning-v1.txt").value_or(Tuning{});
  for (const Tuning& tuning : {released, Tuning::parse(released.format())}) {
    EXPECT_EQ(tuning.cpu, "AMD EPYC");
    for (const Operation operation : tuning::tuned_operations) {
      for (const bool symmetric : {false, true}) {
        const bool reduces_all = operation == Operation::all_reduce;
        const std::size_t push = symmetric && !reduces_all ? 8704 : 0;
        for (const std::size_t bytes :
             std::initializer_list<std::size_t>{0, 1, 8704, 8705, 139264, 139265, byte_limit}) {
          const Algorithm beyond = reduces_all && bytes > 139264 ? Algorithm::two_shot : Algorithm::one_shot;
          EXPECT_EQ(tuning.choose({Link::cpu, 2, operation, symmetric}, bytes),
                    bytes <= push ? Algorithm::push : beyond)
              << to_string(operation) << " of " << bytes;
        }
      }
    }
  }
}

TEST_F(TuningFile, TakesAlgorithmsInAnyOrderAndLeavesLargerSizesToThePlanner) {
  const Tuning tuning =
      Tuning::parse("peerheap tuning 2\ncpu A\nhost 2 all_reduce ordinary two_shot=8 push=16 two_shot=32\nend");
  const Tuning::Key key{Link::cpu, 2, Operation::all_reduce, false};
  EXPECT_EQ(tuning.choose(key, 8), Algorithm::two_shot);
  EXPECT_EQ(tuning.choose(key, 9), Algorithm::push);
  EXPECT_EQ(tuning.choose(key, 32), Algorithm::two_shot);
  EXPECT_EQ(tuning.choose(key, 33), Algorithm::automatic);
}

TEST_F(TuningFile, SwitchesHalfwayBetweenSizesAndNotForNoise) {
  const tool::Times times{{100, {3, 1}}, {200, {2, 1}}, {400, {2, 4}}, {800, {4.2, 4}}, {1600, {5, 9}}};
  EXPECT_EQ(tool::fastest_ranges({Algorithm::one_shot, Algorithm::push}, times),
            (std::vector<tuning::SizeRange>{{Algorithm::push, 300}, {Algorithm::one_shot, byte_limit}}));
}

TEST_F(TuningFile, ReadsWhatAnEditorMakesOfIt) {
  for (const std::string clean : {first_version, second_version}) {
    std::string edited = "\xEF\xBB\xBF\n";
    for (const char letter : clean) {
      edited += letter == '\n' ? std::string(" # mine\r\n\r\n")
                               : std::string(letter == ' ' ? 2 : 1, letter == ' ' ? '\t' : letter);
    }
    EXPECT_EQ(Tuning::parse(edited.substr(0, edited.size() - 4)).format(), second_version);
  }
}

TEST_F(TuningFile, NoticesEveryTruncation) {
  for (const std::string whole : {first_version, second_version}) {
    for (std::size_t length = 0; length < whole.size() - 1; ++length)
      EXPECT_THROW(Tuning::parse(whole.substr(0, length)), InvalidArgument) << length;
  }
}

TEST_F(TuningFile, IsUsedByCommunicators) {
  write(only_two_shot(os::cpu_model()));
  EXPECT_EQ(open(), std::pair(Algorithm::two_shot, std::string()));
}

TEST_F(TuningFile, IsIgnoredWithAWarningThatNamesTheCause) {
  EXPECT_THAT(open().second, HasSubstr("there is no such file"));
  const std::string start = text("peerheap tuning 1\ncpu ", os::cpu_model(), "\nhost 1 all_reduce ordinary 0 399\n");
  for (const auto& [contents, cause] : std::vector<std::pair<std::string, std::string>>{
           {only_two_shot("Another CPU"), "it was measured on Another CPU, and this is "},
           {"", "it is empty"},
           {std::string("\0\x7f{}", 4), "line 1: it does not start as a tuning file does"},
           {"peerheap tuning 3\nend", "it has version 3, and this release reads up to version 2"},
           {"peerheap tuning 2\nhost 1 all_gather ordinary two_shot=max", "all_gather has no algorithm \"two_shot\""},
           {"peerheap tuning 2\nhost 1 all_gather ordinary push = 8", "\"push\" is not ALGORITHM=BYTES"},
           {"peerheap tuning 2\nhost 1 all_gather ordinary push=8 one_shot=7", "\"7\" is not a number from 8"},
           {"peerheap tuning 1\nhost 1 all_reduce ordinary 0 399\nend", "does not name the hardware"},
           {start, "cut short"},
           {start + "end\nend", "line 5: it comes after the end"},
           {start + "host 1 all_reduce ordinary 0 1\nend", "line 4: an earlier line has the same case"},
           {start + "host 65 all_reduce ordinary 0 1\nend", "\"65\" is not a number from 1 to 64"},
           {start + "host 2 all_reduce ordinary 9 8\nend", "\"8\" is not a number from 9"},
           {start + "host 2 all_reduce ordinary 1K 2K\nend", "\"1K\" is not a number"},
           {start + "host 2 barrier ordinary 0 1\nend", "names no operation"},
           {start + "host 2 all_reduce other 0 1\nend", "neither symmetric nor ordinary"},
           {start + "wire 2 all_reduce ordinary 0 1\nend", "starts with a link"}}) {
    write(contents);
    const auto [algorithm, warning] = open();
    EXPECT_NE(algorithm, Algorithm::two_shot) << cause;
    EXPECT_THAT(warning, testing::AllOf(HasSubstr(path.string() + " is ignored: "), HasSubstr(cause)));
  }
  fs::remove(path);
  fs::create_directory(path);
  EXPECT_THAT(open().second, HasSubstr("not a small, plain file"));
}

TEST_F(TuningFile, IsWrittenWholeThroughALinkOrNotAtAll) {
  write("old");
  fs::permissions(path, fs::perms::owner_all);
  fs::create_symlink(path, folder / "link");
  tuning::write_tuning(folder / "link", Tuning::parse(first_version));
  EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_all);
  EXPECT_TRUE(fs::is_symlink(folder / "link"));
  EXPECT_EQ(tuning::read_tuning(path).value_or(Tuning{}).format(), second_version);
  fs::create_directories(folder / "taken/inside");
  expect_error<Error>([&] { tuning::write_tuning(folder / "taken", {}); }, {"cannot write "});
  EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 3);
}

}  // namespace
}  // namespace peerheap::test
