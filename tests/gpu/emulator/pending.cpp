#include "emulator.h"
ptx::Module ptx::parse(const std::string &) { throw Rejection{"the emulator is not written yet"}; }
uint64_t ptx::run(const Kernel &, const Launch &, const std::vector<Span> &) { return 0; }
