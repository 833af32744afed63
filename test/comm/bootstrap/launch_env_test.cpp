#include "comm/bootstrap/launch_env.h"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <map>
#include <sstream>

namespace fsdp::detail {
namespace {

// From "A=1 B=2".
Launch launch_of(const std::string& assignments) {
  std::map<std::string, std::string> variables;
  std::istringstream words(assignments);
  for (std::string word; words >> word;) {
    variables[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  }
  return read_launch([&](const char* name) {
    return variables.contains(name) ? std::optional(variables[name]) : std::nullopt;
  });
}

std::string place_of(const std::string& assignments) {
  const Launch launch = launch_of(assignments);
  std::ostringstream text;
  text << launch.rank << '/' << launch.size << " local " << launch.local_rank << " at "
       << launch.host << ':' << launch.port << (launch.single_host ? "" : " across hosts");
  return text.str();
}

std::string srun(const std::string& more) {
  return "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1 SLURM_JOB_ID=7 " + more;
}

TEST_CASE("each launcher's environment") {
  REQUIRE(launch_of("").size == 1);
  REQUIRE(launch_of("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=7").size == 1);  // A batch script.
  REQUIRE(
      place_of("RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=9") ==
      "3/4 local 1 at a:9 across hosts");
  REQUIRE(place_of("RANK=1 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=9") ==
          "1/2 local 1 at localhost:9");
  REQUIRE(place_of("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK=2 "
                   "OMPI_COMM_WORLD_LOCAL_SIZE=3") == "2/3 local 2 at 127.0.0.1:29500");
  REQUIRE(place_of("PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2 MASTER_ADDR=a") ==
          "2/4 local 0 at a:29500 across hosts");
  REQUIRE(place_of(srun("SLURM_STEP_NODELIST=gpu[03-07,12]-ib,login")) ==
          "5/8 local 1 at gpu03-ib:15007 across hosts");
  REQUIRE(place_of(srun("SLURM_STEP_NUM_NODES=1 SLURM_STEP_ID=1")) ==
          "5/8 local 1 at 127.0.0.1:16004");
}

TEST_CASE("the innermost launcher decides") {
  const std::string store = " MASTER_ADDR=a MASTER_PORT=9";
  REQUIRE(launch_of(srun("RANK=0 WORLD_SIZE=2" + store)).size == 2);
  REQUIRE(launch_of(srun("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=3" + store)).size == 3);
  REQUIRE(launch_of(srun("PMI_RANK=5 PMI_SIZE=8" + store)).local_rank == 1);
  REQUIRE(launch_of(srun("WORLD_SIZE=8" + store)).rank == 5);
  REQUIRE(
      launch_of("RANK=0 WORLD_SIZE=2 TORCHELASTIC_USE_AGENT_STORE=True" + store).agent_owns_store);
}

TEST_CASE("the timeout comes in seconds") {
  REQUIRE(read_timeout([](const char*) { return "90"; }) == std::chrono::seconds(90));
  REQUIRE_FALSE(read_timeout([](const char*) { return std::nullopt; }));
  REQUIRE_THROWS_WITH(read_timeout([](const char*) { return "5m"; }),
                      Catch::Matchers::ContainsSubstring("FSDP_TIMEOUT is \"5m\""));
}

TEST_CASE("a malformed or missing variable is named") {
  const auto [assignments, message] = GENERATE(table<std::string, std::string>({
      {"RANK=0", "RANK is set but WORLD_SIZE is not"},
      {"WORLD_SIZE=2", "WORLD_SIZE is set but RANK is not"},
      {"RANK=2 WORLD_SIZE=2", "RANK is \"2\"; expected a whole number from 0 to 1"},
      {"RANK=0 WORLD_SIZE=two", "WORLD_SIZE is \"two\""},
      {"RANK=0 WORLD_SIZE=0", "WORLD_SIZE is \"0\""},
      {"RANK= WORLD_SIZE=2", "RANK is \"\""},
      {"RANK=1x WORLD_SIZE=2", "RANK is \"1x\""},
      {"RANK=0 WORLD_SIZE=99999999999", "WORLD_SIZE is \"99999999999\""},
      {"RANK=0 WORLD_SIZE=2 LOCAL_RANK=-1", "LOCAL_RANK is \"-1\""},
      {"RANK=0 WORLD_SIZE=2 MASTER_PORT=9", "MASTER_ADDR is not set"},
      {"RANK=0 WORLD_SIZE=2 MASTER_ADDR= MASTER_PORT=9", "MASTER_ADDR is empty"},
      {"RANK=0 WORLD_SIZE=2 MASTER_ADDR=a", "MASTER_PORT is not set"},
      {"RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=70000", "MASTER_PORT is \"70000\""},
      {"OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2",
       "MASTER_ADDR is not set"},
      {"SLURM_STEP_NUM_TASKS=2", "SLURM_PROCID is not"},
      {srun("SLURM_STEP_NODELIST=gpu[1-"), "SLURM_STEP_NODELIST is \"gpu[1-\""},
      {"FSDP_BACKEND=mpi", "FSDP_BACKEND is \"mpi\""},
  }));
  REQUIRE_THROWS_WITH(launch_of(assignments), Catch::Matchers::ContainsSubstring(message));
}

}  // namespace
}  // namespace fsdp::detail
