// Runs one job from standard input for emulation.py. Fails unless dispatch picks the instruction set named.
// After the job come its memory blocks, each as its pointer's place in the job, a size and the bytes. They go back
// on standard output.
#include <cstdio>
#include <cstring>

#include "dispatch.h"

int main(int, char** argv) {
  valid::Job job;
  const valid::InstructionSet best = valid::usable_instruction_sets()[0];
  if (strcmp(best.name, argv[1]) || fread(&job, sizeof job, 1, stdin) != 1) return 1;
  std::vector<std::vector<char>> blocks;
  for (size_t header[2]; fread(header, sizeof header, 1, stdin) == 1;) {
    char* data = blocks.emplace_back(header[1]).data();
    if (fread(data, 1, header[1], stdin) != header[1]) return 1;
    memcpy(reinterpret_cast<char*>(&job) + header[0], &data, sizeof data);
  }
  if (!best.run(job)) return 1;
  for (const auto& block : blocks) fwrite(block.data(), 1, block.size(), stdout);
}
