#include "mailbox.h"

#include <cstdio>
#include <fstream>

#include "support.h"

namespace simulated {
namespace {
std::string Path(const std::string& name) { return Setting("MAILBOX", ".") + "/" + name; }

std::string Header(const std::string& subject, size_t bytes) {
  return subject + " of " + std::to_string(bytes) + " bytes";
}
}  // namespace

void Send(const std::string& name, const std::string& subject, const void* data, size_t bytes) {
  std::string path = Path(name), draft = path + ".draft";
  std::ofstream file(draft, std::ios::binary);
  file << Header(subject, bytes) << '\n';
  file.write(static_cast<const char*>(data), bytes);
  file.close();
  if (!file || std::rename(draft.c_str(), path.c_str())) Abort("it cannot write " + path + ".");
}

std::optional<Message> Receive(const std::string& name, const std::string& subject, size_t bytes) {
  std::ifstream file(Path(name), std::ios::binary);
  if (!file) return std::nullopt;
  std::string header;
  std::getline(file, header);
  if (header != Header(subject, bytes)) {
    Abort("the ranks disagree. This one called " + Header(subject, bytes) + ", and another " + header + ".");
  }
  Message message(bytes);
  file.read(message.data(), bytes);
  std::remove(Path(name).c_str());
  return message;
}

}  // namespace simulated
