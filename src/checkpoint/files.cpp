#include "checkpoint/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>

#include "base/json.h"

namespace onefit {
namespace {

[[noreturn]] void fail_with_errno(const char* action, const fs::path& path) {
  fail("Cannot ", action, " ", path.string(), ": ", std::strerror(errno), ".");
}

}  // namespace

File::File(fs::path path, int flags)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_with_errno("open", path_);
}

File::~File() { close(descriptor_); }

void File::read(int64_t offset, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(pread(descriptor_, into.data(), into.size(), offset));
    if (count < 0) fail_with_errno("read", path_);
    require(count > 0, path_.string(), " ends too early, at byte ", offset, "; download or copy it again.");
    into = into.subspan(count);
    offset += count;
  }
}

void File::write(int64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(pwrite(descriptor_, bytes.data(), bytes.size(), offset));
    if (count < 0) fail_with_errno("write", path_);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void File::sync() const {
  if (fsync(descriptor_) != 0 && errno != EINVAL) fail_with_errno("write", path_);
}

Draft::Draft(fs::path destination)
    : destination_(std::move(destination)),
      path_(destination_.parent_path() / concat(".", destination_.filename().string(), ".draft")) {
  fs::remove_all(path_);  // left by a run that was killed
}

Draft::~Draft() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

void Draft::publish() {
  if (is_directory(path_)) {
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(path_))
      File(entry.path(), O_RDONLY).sync();
  }
  File(path_, O_RDONLY).sync();
  if (!is_directory(path_) || !is_directory(destination_)) {
    fs::rename(path_, destination_);
  } else if (renameat2(AT_FDCWD, path_.c_str(), AT_FDCWD, destination_.c_str(), RENAME_EXCHANGE) != 0) {
    // Network file systems cannot exchange. The old folder steps aside and goes only when the new one has the name.
    const fs::path aside = concat(destination_.string(), ".replaced");
    fs::remove_all(aside);
    fs::rename(destination_, aside);
    fs::rename(path_, destination_);
    fs::remove_all(aside);
  }
  File(absolute(destination_).parent_path(), O_RDONLY).sync();
}

void prepare_folder(const fs::path& folder) {
  std::error_code error;
  create_directories(folder, error);
  require(!error, "Cannot create the folder ", folder.string(), ": ", error.message(), ".");
  const Draft probe(folder / concat("probe-", getpid()));
  const File file(probe.path(), O_WRONLY | O_CREAT);
}

void write_json(const fs::path& path, const Json& value) {
  Draft draft(path);
  const std::string text = value.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
  File(draft.path(), O_WRONLY | O_CREAT).write(0, std::as_bytes(std::span(text)));
  draft.publish();
}

}  // namespace onefit
