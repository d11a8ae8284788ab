// A stand-in for hiprtc, which builds the source for the CPU with the command STAND_IN_CXX. Its code
// object is the path of the result, in the folder STAND_IN_BUILD, where it is kept under a hash of its source.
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
  std::map<std::string, std::string> headers, symbols;
};

static std::string read(const std::string& path) {
  std::ifstream file(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

// Gives each `extern "C"` kernel of a preprocessed source an entry, which knows the sizes of its parameters.
static std::string entries(const std::string& source) {
  const std::string mark = "visibility(\"protected\")";
  std::string text = "\n";
  for (size_t at = 0; (at = source.find(mark, at)) != source.npos; at++) {
    const size_t line = source.rfind('\n', at);
    if (source.substr(line, at - line).find("extern \"C\"") == source.npos) continue;
    at = source.find_first_not_of(" \n", source.find("void", at) + 4);
    const std::string name = source.substr(at, source.find_first_of(" (", at) - at);
    if (const size_t open = source.rfind("\nnamespace ", at); open != source.npos && source.rfind('\n', line - 1) == open) {
      text += "using" + source.substr(open, source.find('{', open) - open) + ";\n";
    }
    text += "ANYSHMEM_ENTRY(" + name + ", ::" + name + ")\n";
  }
  return text;
}

// Makes each `extern __shared__` array a pointer to the scheduler's dynamic shared memory.
static std::string with_dynamic_arrays(const std::string& source) {
  return std::regex_replace(source, std::regex(R"(extern __shared__ (\w+) (\w+)\[\])"), "$1* const $2 = ($1*)::anyshmem::cpu::dynamic_shared_memory()");
}

extern "C" {

const char* hiprtcGetErrorString(int) { return "HIPRTC_ERROR_COMPILATION"; }
int hiprtcCreateProgram(Program** program, const char* source, const char* name, int count, const char** texts, const char** names) {
  *program = new Program{"#line 1 \"" + std::string(name) + "\"\n" + source, "", "", {}, {}};
  for (int i = 0; i < count; i++) (*program)->headers[names[i]] = texts[i];
  return 0;
}
int hiprtcAddNameExpression(Program* program, const char* name) {
  const std::string symbol = program->symbols[name] = std::to_string(program->symbols.size());
  return program->source += "\nANYSHMEM_ENTRY(" + symbol + ", " + name + ")", 0;
}
int hiprtcGetLoweredName(Program* program, const char* name, const char** symbol) { return *symbol = program->symbols.at(name).c_str(), 0; }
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

  const std::string own = stem + "/";
  auto compile = [&](const std::string& arguments) {
    const std::string command = getenv("STAND_IN_CXX") + defines + " -I. -I.. -include device.hpp " + arguments;
    int status = system(("cd '" + own + "' && " + command + " 2>log").c_str());
    program->log = read(own + "log");
    return status == 0;
  };
  std::filesystem::create_directory(own);
  std::ofstream(own + "module.cpp") << with_dynamic_arrays(program->source);
  for (auto& [name, text] : program->headers) std::ofstream(own + name) << with_dynamic_arrays(text);
  bool built = compile("-E -P -DANYSHMEM_LISTING module.cpp -o listing");
  std::ofstream(own + "module.cpp", std::ios::app) << entries(read(own + "listing"));
  built = built && compile("-shared module.cpp ../runtime.o '" + folder + "/libamdhip64.so.7'" + bitcode + " -o module.so");
  built = built && rename((own + "module.so").c_str(), program->code.c_str()) == 0;
  std::filesystem::remove_all(own);
  return built ? 0 : 6;
}
}
