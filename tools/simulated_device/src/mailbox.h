// Messages between ranks. Each is a file in the folder SIMULATED_DEVICE_MAILBOX, so sending never blocks.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

namespace simulated {

using Message = std::vector<char>;

// `name` identifies the message among all ranks. `subject` says which operation sent it.
void Send(const std::string& name, const std::string& subject, const void* data, size_t bytes);

// Takes the message, if it has come. Aborts if its subject or size is not the expected one.
std::optional<Message> Receive(const std::string& name, const std::string& subject, size_t bytes);

}  // namespace simulated
