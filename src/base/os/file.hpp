#pragma once

#include <filesystem>
#include <string>

namespace peerheap::os {

/// Writes the whole file or leaves the old one, whose permissions it keeps. It makes missing folders. Throws Error.
void replace_file(const std::filesystem::path& path, const std::string& contents);

}  // namespace peerheap::os
