// A stand-in for hiprtc, which builds the source for the CPU with g++. Its code object is the path of
// the result, in the folder STAND_IN_BUILD.
#include <sys/file.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <memory>
#include <regex>
#include <set>
#include <string>

#include "stand_in.hpp"

struct Program {
  std::string source, log, code;
  std::map<std::string, std::string> headers;
};

static std::string read(const std::string& path) {
  std::ifstream file(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

// Gives each kernel an entry that knows the sizes of its parameters.
static std::string entries(const std::string& source) {
  static const std::regex kernel(R"(__attribute__\(\(used\)\)\s+void\s+(\w+)\s*\()");
  std::string text;
  for (std::sregex_iterator at(source.begin(), source.end(), kernel), end; at != end; ++at) {
    text += at->format("extern \"C\" const stand_in::Entry $1_entry = stand_in::entry<$1>;\n");
  }
  return text;
}

extern "C" {

const char* hiprtcGetErrorString(int) { return "HIPRTC_ERROR_COMPILATION"; }
int hiprtcCreateProgram(Program** program, const char* source, const char* name, int count, const char** texts, const char** names) {
  *program = new Program{"#line 1 \"" + std::string(name) + "\"\n" + source, "", "", {}};
  for (int i = 0; i < count; i++) (*program)->headers[names[i]] = texts[i];
  return 0;
}
int hiprtcDestroyProgram(Program** program) { return delete *program, 0; }
int hiprtcGetProgramLogSize(Program* program, size_t* size) { return *size = program->log.size(), 0; }
int hiprtcGetProgramLog(Program* program, char* log) { return strcpy(log, program->log.c_str()), 0; }
int hiprtcGetCodeSize(Program* program, size_t* size) { return *size = program->code.size() + 1, 0; }
int hiprtcGetCode(Program* program, char* code) { return strcpy(code, program->code.c_str()), 0; }

int hiprtcCompileProgram(Program* program, int count, const char** list) {
  std::set<std::string> options(list, list + count);
  auto target = options.lower_bound("--offload-arch=gfx");
  if (target == options.end() || target->rfind("--offload-arch=gfx", 0)) return 6;
  if (setting("STAND_IN_HIP", 71400000) < 70000000 && target->find("gfx950") != std::string::npos) die("unknown processor");
  if (!options.count("-ffp-contract=off")) die("sums would be fused with products");

  const std::string folder = getenv("STAND_IN_BUILD");
  // The stand-in for the device bitcode is the stand-in library itself.
  std::string defines, bitcode, key = program->source;
  for (const std::string& option : options) {
    if (option.rfind("-D", 0) == 0) defines += " '" + option + "'";
    if (std::filesystem::path(option).extension() == ".bc") bitcode = " -Wl,--no-as-needed '" + std::filesystem::canonical(option).string() + "'";
  }
  for (auto& [name, text] : program->headers) key += text;
  const std::string stem = folder + "/module-" + std::to_string(std::hash<std::string>()(key + defines + bitcode));
  program->code = stem + ".so";
  // All PEs come here at once, and one build serves them.
  const std::unique_ptr<FILE, int (*)(FILE*)> lock(fopen((stem + ".lock").c_str(), "we"), fclose);
  if (!lock || flock(fileno(lock.get()), LOCK_EX)) die("cannot lock a module's build");
  if (access(program->code.c_str(), R_OK) == 0) return 0;

  const std::string own = stem + "-" + std::to_string(getpid());
  auto gxx = [&](const std::string& arguments) {
    int status = system(("g++ -std=c++17 " + arguments + " 2>'" + own + ".log'").c_str());
    program->log = read(own + ".log");
    return status == 0;
  };
  std::ofstream(own + ".cpp") << program->source;
  std::filesystem::create_directory(own);
  for (auto& [name, text] : program->headers) std::ofstream(own + "/" + name) << text;
  bool built = gxx("-E -D__HIPCC_RTC__" + defines + " -I'" + own + "' -include '" + folder + "/device.hpp' '" + own + ".cpp' -o '" + own + ".ii'");
  std::filesystem::remove_all(own);
  // Dynamic shared memory gets the most that a block can have.
  static const std::regex dynamic(R"(extern\s+static thread_local (\w+ \w+)\[\])");
  const std::string text = std::regex_replace(read(own + ".ii"), dynamic, "static thread_local $1[4096]");
  std::ofstream(own + ".ii") << text << entries(text);
  built = built && gxx("-O1 -w -shared -fPIC -fno-strict-aliasing -fwrapv -ffp-contract=off '" + own + ".ii' -o '" + own +
                       ".so' '" + folder + "/libamdhip64.so.7'" + bitcode);
  built = built && rename((own + ".so").c_str(), program->code.c_str()) == 0;
  for (const char* end : {".cpp", ".ii", ".log"}) unlink((own + end).c_str());
  return built ? 0 : 6;
}
}
