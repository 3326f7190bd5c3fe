// A library that is preloaded into a command, and stops it once its shared libraries are ready. It then forks the
// command for each request. LibTorch takes a third of a second to load, and the tests run over a thousand commands.
//
// A request is a line in the FIFO that DALLE2_FORK_REQUESTS names. The line is a folder, whose file `arguments` has
// each argument followed by a zero byte. The command's output goes to the file `output` there. When the command has
// ended, the file `status` appears, with the status from waitpid. The server ends when the FIFO is closed.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>
#include <vector>

namespace {

// Returns only in a child, with the folder of its request.
std::string Serve(const std::string& fifo) {
  std::ifstream requests(fifo);
  for (std::string folder; std::getline(requests, folder);) {
    const pid_t child = fork();
    if (child == 0) return folder;
    int status = 0;
    if (child < 0 || waitpid(child, &status, 0) != child) std::abort();
    std::ofstream(folder + "/draft") << status;
    std::rename((folder + "/draft").c_str(), (folder + "/status").c_str());
  }
  _exit(0);
}

void RedirectOutput(const std::string& path) {
  const int output = open(path.c_str(), O_WRONLY | O_APPEND);
  dup2(output, STDOUT_FILENO);
  dup2(output, STDERR_FILENO);
  close(output);
}

std::vector<char*> ReadArguments(const std::string& path) {
  std::vector<char*> arguments;
  std::ifstream file(path);
  for (std::string argument; std::getline(file, argument, '\0');) arguments.push_back(strdup(argument.c_str()));
  arguments.push_back(nullptr);
  return arguments;
}

}  // namespace

// glibc's function of this name runs the program's own static constructors and then its `main`.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" int __libc_start_main(void* main, int /*argc*/, char** /*argv*/, void* init, void* fini, void* loader_fini,
                                 void* stack_end) {
  const char* variable = getenv("DALLE2_FORK_REQUESTS");
  if (variable == nullptr) std::abort();
  const std::string fifo = variable;
  // What the command starts, such as its ranks, starts as usual.
  unsetenv("DALLE2_FORK_REQUESTS");
  unsetenv("LD_PRELOAD");

  const std::string folder = Serve(fifo);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  RedirectOutput(folder + "/output");
  std::vector<char*> arguments = ReadArguments(folder + "/arguments");
  const auto start = reinterpret_cast<decltype(&__libc_start_main)>(dlsym(RTLD_NEXT, "__libc_start_main"));
  return start(main, static_cast<int>(arguments.size()) - 1, arguments.data(), init, fini, loader_fini, stack_end);
}
